"""The behaviour that every `Destination` has: the real clients against servers, and the fake."""

from dataclasses import replace

import pydicom
import pytest

from agent.demo.archive import LOOPBACK
from agent.network.dimse.storage_scp import StorageScp
from agent.network.interfaces import (
    FILE_MISSING,
    Refused,
    Stored,
    TransferAbortedError,
    UnreachableError,
)
from agent.network.peers import build_destinations
from agent.pipeline.payloads import write_message
from tests.integration.network.helpers import PATIENT_SEGMENT, write_dicom_payload
from tests.integration.network.scripted_peers import (
    ScriptedDicomwebServer,
    ScriptedDimseServer,
    create_scripted_mllp_server,
)
from tests.support.environment import wait_until
from tests.support.peers.dicomweb import make_dicomweb_settings
from tests.support.peers.hl7 import get_fields, make_message
from tests.support.simulation.memory_peers import InMemoryDestination, MemoryPeer

DICOM_PROTOCOLS = ["memory DICOM", "C-STORE", "STOW-RS"]
HL7_PROTOCOLS = ["memory HL7", "MLLP"]

on_each_protocol = pytest.mark.parametrize("protocol", [*DICOM_PROTOCOLS, *HL7_PROTOCOLS])
on_each_commitment_protocol = pytest.mark.parametrize("protocol", ["memory DICOM", "C-STORE"])


@pytest.fixture
def peer():
    return MemoryPeer()


@pytest.fixture
def create_destination(protocol, live_node, peer):
    """A function that returns a client of `peer`. Set `peer.is_reachable` before calling it."""

    def create_destination(commitment=False):
        port = live_node.pacs_port
        if protocol in HL7_PROTOCOLS:
            settings = {"hl7": {"destinations": [{"name": "RIS", "host": LOOPBACK, "port": port}]}}
            server = create_scripted_mllp_server(peer, port)
        elif protocol == "STOW-RS":
            settings = make_dicomweb_settings(live_node)
            server = ScriptedDicomwebServer(peer, live_node.port, port)
        else:
            settings = {"pacs": {"commitment": commitment}}
            server = ScriptedDimseServer(peer, live_node.port, port)
        destination = build_destinations(live_node.configure(**settings).context.config)[-1]
        if protocol.startswith("memory"):
            return InMemoryDestination(peer, destination.name, destination.outputs, commitment)
        if peer.is_reachable:
            live_node.resources.enter_context(server)
        return destination

    return create_destination


def write_hl7_payload(directory):
    text = make_message("ORU^R01", PATIENT_SEGMENT)
    return write_message(get_fields(text, "MSH")[0][10], text, directory / "payloads")


@pytest.fixture
def payloads(protocol, tmp_path):
    if protocol in HL7_PROTOCOLS:
        return [write_hl7_payload(tmp_path) for _ in range(3)]
    return [write_dicom_payload(tmp_path, name) for name in ("sr", "seg", "gsps")]


def assert_peer_holds(peer, payloads):
    """A repeated HL7 message counts once, because it has the same control ID."""
    expected = [
        pydicom.dcmread(payload.path) if payload.sop_uid else payload.path.read_bytes().decode()
        for payload in payloads
    ]
    assert [*peer.objects.values(), *dict.fromkeys(peer.hl7_messages)] == expected


@on_each_protocol
def test_destination_check_stores_nothing(create_destination, peer):
    assert create_destination().check()
    assert peer.store_requests == []


@on_each_protocol
def test_destination_stores_each_payload_once(create_destination, peer, payloads):
    assert list(create_destination().send([*payloads, payloads[0]])) == [Stored()] * 4
    assert peer.store_requests == [payload.name for payload in (*payloads, payloads[0])]
    assert_peer_holds(peer, payloads)


@on_each_protocol
def test_destination_stops_at_payload_that_may_not_be_sent(create_destination, peer, payloads):
    outcomes = create_destination().send(payloads, lambda payload: payload != payloads[1])
    assert list(outcomes) == [Stored()]
    assert_peer_holds(peer, payloads[:1])


@on_each_protocol
def test_destination_refuses_missing_file_and_continues(create_destination, peer, payloads):
    payloads[0].path.unlink()
    assert list(create_destination().send(payloads)) == [FILE_MISSING, Stored(), Stored()]
    assert_peer_holds(peer, payloads[1:])


@on_each_protocol
def test_destination_refuses_other_media_type_and_continues(
    protocol, create_destination, peer, payloads, tmp_path
):
    write_other = write_dicom_payload if protocol in HL7_PROTOCOLS else write_hl7_payload
    other = write_other(tmp_path)
    unknown = replace(other, media_type="application/x-unknown", sop_class=None)
    outcomes = create_destination().send([other, unknown, payloads[0]])
    assert list(map(type, outcomes)) == [Refused, Refused, Stored]
    assert peer.store_requests == [payloads[0].name]


@pytest.mark.parametrize(
    ("protocol", "key"),
    [(protocol, "name") for protocol in (*DICOM_PROTOCOLS, *HL7_PROTOCOLS)]
    + [(protocol, "sop_uid") for protocol in DICOM_PROTOCOLS],
)
def test_destination_continues_after_refusal_by_peer(create_destination, peer, payloads, key):
    peer.refused_payloads = {getattr(payloads[1], key)}
    destination = create_destination()
    first, second, third = destination.send(payloads)
    assert (first, third) == (Stored(), Stored())
    assert destination.name in second.cause
    assert peer.store_requests == [payload.name for payload in payloads]
    assert_peer_holds(peer, payloads[::2])


@on_each_protocol
def test_destination_raises_if_peer_is_unreachable(create_destination, peer, payloads):
    peer.is_reachable = False
    destination = create_destination()
    with pytest.raises(UnreachableError, match=destination.name):
        destination.check()
    with pytest.raises(UnreachableError, match=destination.name):
        next(destination.send(payloads))


@on_each_protocol
def test_destination_raises_for_payload_that_peer_aborts(create_destination, peer, payloads):
    peer.store_limit = 1
    destination = create_destination()
    outcomes = destination.send(payloads)
    assert next(outcomes) == Stored()
    with pytest.raises(TransferAbortedError, match=destination.name):
        next(outcomes)
    assert_peer_holds(peer, payloads[:1])


@on_each_commitment_protocol
def test_destination_with_commitment_reports_committed_and_failed_objects(
    create_destination, live_node, peer, payloads
):
    peer.loss_count, reports = 1, []

    def record_report(*report):
        reports.append(report)

    destination = create_destination(commitment=True)
    assert list(destination.send(payloads[:2])) == [Stored(awaits_commitment=True)] * 2
    with StorageScp(live_node.context.config, None, record_report).listen():
        destination.request_commitment(payloads, record_report)
        wait_until(lambda: reports)
    lost_uid, stored_uid, unsent_uid = (payload.sop_uid for payload in payloads)
    assert reports == [("PACS", [stored_uid], [lost_uid, unsent_uid])]


@on_each_commitment_protocol
def test_destination_commitment_raises_if_peer_is_unreachable(create_destination, peer, payloads):
    peer.is_reachable = False
    with pytest.raises(UnreachableError, match="PACS"):
        create_destination(commitment=True).request_commitment(payloads, None)
