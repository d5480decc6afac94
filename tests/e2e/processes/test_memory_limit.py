"""`perinode serve` with 1 GiB of memory receives inputs that would not fit into it."""

import re
import resource
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import uid
from pynetdicom.dsutils import encode

from agent.demo.archive import LOOPBACK, find_free_port, send_datasets
from tests.support.dicom.small_series import make_small_series
from tests.support.live_node import LiveNode
from tests.support.peers.dimse import make_deflate_bomb, store_raw

CHUNK_BYTES = 1 << 19
MAX_PEAK_MEMORY_KB = 450_000


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LiveNode(tmp_path_factory.mktemp("memory")) as node:
        # With a scheduler that is down, the node starts no worker process.
        analysis = {"quiet_seconds": 600, "scheduler": f"tcp://{LOOPBACK}:{find_free_port()}"}
        process = node.configure(pacs={"roles": ["sender"]}, analysis=analysis).spawn()
        node.wait_until_listening()
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        yield SimpleNamespace(port=node.port, process_id=process.pid)


def assert_service_is_unharmed(service):
    status = Path(f"/proc/{service.process_id}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) < MAX_PEAK_MEMORY_KB
    assert send_datasets(make_small_series(), service.port) == [0]


def test_serve_refuses_deflate_bomb_within_memory_limit(service):
    bomb = make_deflate_bomb()
    chunks = [bomb[start : start + CHUNK_BYTES] for start in range(0, len(bomb), CHUNK_BYTES)]
    assert store_raw(service.port, uid.DeflatedExplicitVRLittleEndian, chunks) == 0xC000
    assert_service_is_unharmed(service)


def test_serve_accepts_concurrent_large_objects_within_memory_limit(service):
    def store_with_large_pixel_data(image):
        del image.PixelData
        pixel_header = struct.pack("<HH2sHL", 0x7FE0, 0x10, b"OW", 0, 100 * CHUNK_BYTES)
        chunks = [encode(image, False, True), pixel_header, *[bytes(CHUNK_BYTES)] * 100]
        return store_raw(service.port, uid.ExplicitVRLittleEndian, chunks)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(store_with_large_pixel_data, make_small_series(12))) == [0] * 12
    assert_service_is_unharmed(service)
