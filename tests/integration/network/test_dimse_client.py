"""The DIMSE clients against peers that stall, or that respond with unusual statuses."""

import socket
import threading

import pytest
from pynetdicom import build_context
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find

from agent.demo.archive import LOOPBACK, MemoryArchive
from agent.dicom.results.content import make_dataset
from agent.network.dimse.associations import open_association
from agent.network.interfaces import Stored, TransferAbortedError, UnreachableError
from agent.network.peers import build_archives, build_destinations
from tests.integration.network.helpers import write_dicom_payload
from tests.support.dicom.small_series import make_small_series
from tests.support.environment import wait_until


@pytest.mark.parametrize("status", [0xB007, 0x0111], ids=["warning", "duplicate"])
def test_dimse_destination_counts_warning_and_duplicate_as_stored(live_node, tmp_path, status):
    class FixedStatusArchive(MemoryArchive):
        def store(self, event):
            return status

    live_node.configure().start_pacs(FixedStatusArchive)
    (destination,) = build_destinations(live_node.context.config)
    assert list(destination.send([write_dicom_payload(tmp_path)])) == [Stored()]


def test_dimse_archive_times_out_if_peer_never_responds(live_node):
    config = live_node.configure(pacs={"timeout_seconds": 0.5}).context.config
    expected = f"PACS at {LOOPBACK}:{live_node.pacs_port} does not answer"
    with (
        socket.create_server((LOOPBACK, live_node.pacs_port)),
        pytest.raises(UnreachableError, match=expected),
    ):
        build_archives(config, None)[0].find_studies(patient_id="A")


def test_dimse_destination_times_out_if_peer_stalls_inside_object(live_node, tmp_path):
    finished = threading.Event()

    def forward_handshake_and_stall(server):
        pacs_address = LOOPBACK, live_node.pacs_port
        with server.accept()[0] as client, socket.create_connection(pacs_address) as pacs:
            pacs.sendall(client.recv(65536))
            client.sendall(pacs.recv(65536))
            client.recv(50)
            finished.wait(60)

    with socket.create_server((LOOPBACK, 0)) as server:
        settings = {"port": server.getsockname()[1], "timeout_seconds": 2}
        live_node.configure(pacs=settings).start_pacs()
        live_node.resources.callback(finished.set)
        threading.Thread(target=forward_handshake_and_stall, args=[server], daemon=True).start()
        (destination,) = build_destinations(live_node.context.config)
        with pytest.raises(TransferAbortedError, match="PACS did not answer"):
            list(destination.send([write_dicom_payload(tmp_path)]))


def test_association_reactor_cannot_consume_query_match(live_node):
    live_node.pacs.add([*make_small_series(days_ago=365), *make_small_series(days_ago=730)])
    live_node.configure().start_pacs()
    config = live_node.context.config
    query = make_dataset(QueryRetrieveLevel="STUDY", PatientID="PHANTOM-1")
    with open_association(config.node, config.peers[0], [build_context(Find)]) as association:
        responses = association.send_c_find(query, Find)
        wait_until(lambda: association.dimse.peek_msg()[1])
        # pynetdicom's reactor thread makes this call when it misses the request to pause.
        association.dimse.get_msg(block=False)
        assert sum(match is not None for _, match in responses) == 2
