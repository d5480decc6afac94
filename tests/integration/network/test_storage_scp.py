"""What the DICOM listener does with each request, and where it replaces pynetdicom's code."""

import os
import re
import socket
import stat
from collections import Counter

import pytest
from pydicom import dcmread
from pynetdicom import AE, build_context, evt
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.sop_class import Verification
from sqlalchemy import select

from agent.db.models import Instance
from agent.demo.archive import LOOPBACK, send_datasets
from agent.network.dimse import pynetdicom_patches, storage_scp
from agent.runtime import limits
from agent.storage.file_store import FileStore
from tests.integration.network.helpers import start_receiver
from tests.support.dicom.small_series import make_small_series
from tests.support.environment import wait_until

CANNOT_UNDERSTAND = 0xC000
OUT_OF_RESOURCES = 0xA700
ASSOCIATE_ACCEPT_PDU = b"\2"
ABORT_PDU = b"\7"


@pytest.fixture
def image():
    return make_small_series()[0]


def wait_for_stored_path(live_node):
    (file_name,) = wait_until(lambda: live_node.query_rows(select(Instance.file)))
    return live_node.context.file_store.root / file_name


def open_association(live_node, image, **options):
    contexts = [build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)]
    return AE("PACS").associate(LOOPBACK, live_node.port, contexts, "PERINODE", **options)


@pytest.mark.parametrize(
    "attributes",
    [{"PixelData": bytes(100)}, {"Rows": 9000, "Columns": 9000}],
    ids=["truncated pixels", "oversized matrix"],
)
def test_storage_scp_refuses_damaged_object_and_leaves_no_file(live_node, image, attributes):
    image.update(attributes)
    assert send_datasets([image], start_receiver(live_node).port) == [CANNOT_UNDERSTAND]
    assert list(live_node.context.file_store.inbox.iterdir()) == []


def test_storage_scp_continues_after_damaged_object(live_node):
    damaged, intact = make_small_series(2)
    damaged.PixelData = bytes(100)
    assert send_datasets([damaged, intact], start_receiver(live_node).port) == [
        CANNOT_UNDERSTAND,
        0,
    ]
    assert dcmread(wait_for_stored_path(live_node)).SOPInstanceUID == intact.SOPInstanceUID


def test_storage_scp_never_uses_uid_as_path(live_node, image):
    image.StudyInstanceUID = image.SeriesInstanceUID = "../../../escaped"
    start_receiver(live_node).send(image)
    path = wait_for_stored_path(live_node).relative_to(live_node.context.file_store.root)
    assert re.fullmatch(r"studies/\w+/\w+/received/\w+\.dcm", str(path))


def test_storage_scp_stores_files_for_owner_only(live_node, image):
    start_receiver(live_node).send(image)
    file_path = wait_for_stored_path(live_node)
    paths = file_path, file_path.parent, live_node.context.file_store.root / "ledger.sqlite"
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o700, 0o600]


def test_storage_scp_syncs_instance_before_acknowledging(live_node, image, monkeypatch):
    synced_inodes, fsync = [], os.fsync

    def record_fsync(descriptor):
        fsync(descriptor)
        synced_inodes.append(os.fstat(descriptor).st_ino)

    start_receiver(live_node)
    monkeypatch.setattr(os, "fsync", record_fsync)
    live_node.send(image)
    synced_at_acknowledgement = list(synced_inodes)
    assert wait_for_stored_path(live_node).stat().st_ino in synced_at_acknowledgement
    assert live_node.context.file_store.inbox.stat().st_ino in synced_at_acknowledgement


def test_storage_scp_refuses_objects_only_while_disk_is_full(live_node, image, monkeypatch):
    start_receiver(live_node, storage={"min_free_gb": 0.001})
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "get_free_bytes", lambda _: 0)
        assert send_datasets([image], live_node.port) == [OUT_OF_RESOURCES]
    assert send_datasets([image], live_node.port) == [0]


def test_storage_scp_fragments_response_for_small_max_pdu(live_node, image):
    association, pdu_lengths = open_association(start_receiver(live_node), image, max_pdu=64), []
    association.bind(evt.EVT_PDU_RECV, lambda event: pdu_lengths.append(event.pdu.pdu_length))
    assert association.send_c_store(image).Status == 0
    association.release()
    assert max(pdu_lengths) <= 64


def test_storage_scp_buffers_large_object_on_disk(live_node, image, monkeypatch):
    image.PixelData = bytes(range(256)) * (44 << 10)
    in_memory_sizes, handle_c_store = [], storage_scp.handle_c_store

    def record_in_memory_size(event, *arguments):
        in_memory_sizes.append(event.request.DataSet.getbuffer().nbytes)
        return handle_c_store(event, *arguments)

    monkeypatch.setattr(storage_scp, "handle_c_store", record_in_memory_size)
    start_receiver(live_node).send(image)
    assert in_memory_sizes == [0]
    assert dcmread(wait_for_stored_path(live_node)).PixelData == image.PixelData


def test_storage_scp_aborts_object_over_size_limit(live_node, monkeypatch):
    oversized, normal = make_small_series(2)
    oversized.PixelData = bytes(40 << 20)
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 20 << 20)
    assert "Status" not in open_association(start_receiver(live_node), oversized).send_c_store(
        oversized
    )
    live_node.send(normal)
    assert dcmread(wait_for_stored_path(live_node)).SOPInstanceUID == normal.SOPInstanceUID


def test_storage_scp_uses_fast_paths(live_node, monkeypatch):
    """If pynetdicom renamed what these replace, it would use its own code without an error."""
    call_counts = Counter()

    def count_calls(name, function):
        return lambda *arguments: call_counts.update([name]) or function(*arguments)

    for name in ("_read_socket", "_serve_store", "encode_success_command"):
        monkeypatch.setattr(
            pynetdicom_patches, name, count_calls(name, getattr(pynetdicom_patches, name))
        )
    start_receiver(live_node).send(*make_small_series(20))
    assert call_counts["_read_socket"] >= 40
    assert min(call_counts["_serve_store"], call_counts["encode_success_command"]) >= 10


def request_association(port, ae_title_bytes):
    """Send a request with these 32 bytes of AE titles, and return the type of the response PDU."""
    request = A_ASSOCIATE()
    request.application_context_name = "1.2.840.10008.3.1.1.1"
    request.calling_ae_title, request.called_ae_title = "PACS", "PERINODE"
    (context := build_context(Verification)).context_id = 1
    request.presentation_context_definition_list = [context]
    request.maximum_length_received, request.implementation_class_uid = 16384, "1.2.3"
    encoded = A_ASSOCIATE_RQ(request).encode()
    with socket.create_connection((LOOPBACK, port), timeout=30) as connection:
        connection.sendall(encoded[:10] + ae_title_bytes + encoded[42:])
        return connection.recv(1)


def test_storage_scp_accepts_ae_titles_padded_with_nul(live_node):
    ae_title_bytes = b"PERINODE".ljust(16, b"\0") + b"PACS".ljust(16, b"\0")
    assert (
        request_association(start_receiver(live_node).port, ae_title_bytes) == ASSOCIATE_ACCEPT_PDU
    )


def test_storage_scp_aborts_and_logs_invalid_request(live_node, caplog):
    assert request_association(start_receiver(live_node).port, b"\1" * 32) == ABORT_PDU
    wait_until(lambda: "what it sent is not valid DICOM" in caplog.text)
