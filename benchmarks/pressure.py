"""The node under load: a large import, many slow connections, and oversized inputs."""

import re
import resource
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import repeat
from pathlib import Path

from pydicom import uid
from pynetdicom.dsutils import encode

from agent.db.audit import record_audit
from agent.demo.archive import LOOPBACK
from agent.runtime import limits
from benchmarks.nodes import create_node_without_detector
from benchmarks.timing import IGNORE_ALL_RULE, format_duration, make_full_series, time_call
from tests.support.dicom.files import save_datasets
from tests.support.factories import make_ct_series
from tests.support.peers.dimse import make_deflate_bomb, store_raw
from tests.support.peers.orthanc import run_storescu

_ROW_COUNT = 50_000
_SLOW_CLIENT_COUNT = 500
_CHUNK_BYTES = 1 << 19


def benchmark_import_lock(directory):
    """Yield the longest wait for the write lock while another process imports or reverts a roster."""
    live_node = create_node_without_detector(directory).configure()
    rows = (f"{n:08},Name{n}^Given,1960-01-01,F,{n % 60}" for n in range(_ROW_COUNT))
    (directory / "roster.csv").write_text(
        "\n".join(["patient_id,name,birth_date,sex,pack_years", *rows])
    )
    for operation, arguments in (
        ("import", "import roster roster.csv"),
        ("undoing", "undo-import 1 --reason slip"),
    ):
        command = [
            sys.executable,
            "-m",
            "agent",
            *arguments.split(),
            "--config",
            live_node.config_file,
        ]
        start, max_wait = time.perf_counter(), 0
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                request_time = time.perf_counter()
                with live_node.context.database.write() as session:
                    record_audit(session, "benchmark", "wrote")
                max_wait = max(max_wait, time.perf_counter() - request_time)
                time.sleep(0.02)
        assert process.returncode == 0
        duration = format_duration(time.perf_counter() - start)
        yield (
            f"The longest wait of a write during the {operation} of {_ROW_COUNT:,} rows, which took {duration}",
            format_duration(max_wait),
            "0.5 s",
        )


@contextmanager
def _run_slow_clients(port):
    """Run clients that each send one byte a second, and reconnect when they are disconnected."""
    stop, connections = threading.Event(), [None] * _SLOW_CLIENT_COUNT

    def send_bytes():
        while not stop.is_set():
            for index, connection in enumerate(connections):
                try:
                    connection.send(b"\1")
                except (OSError, AttributeError):
                    connection and connection.close()
                    with suppress(OSError):
                        connections[index] = socket.create_connection(
                            (LOOPBACK, port), 2, ("127.0.0.9", 0)
                        )
            stop.wait(1)

    (thread := threading.Thread(target=send_bytes)).start()
    yield
    stop.set()
    thread.join()


def benchmark_resource_limits(directory):
    """Yield receive times under load, and the time and memory that oversized objects take."""
    live_node = create_node_without_detector(directory)
    with live_node.running:
        node = live_node.configure(pacs={"roles": ["sender"]}, rules=[IGNORE_ALL_RULE]).spawn()
        live_node.wait_until_listening()
        time.sleep(15)
        series, baseline_times, loaded_times = (
            save_datasets(make_full_series(), directory / "ct"),
            [],
            [],
        )
        for _ in range(3):
            baseline_times.append(
                time_call(lambda: run_storescu(live_node.port, "PERINODE", series), 3)
            )
            with _run_slow_clients(live_node.port):
                loaded_times.append(
                    time_call(lambda: run_storescu(live_node.port, "PERINODE", series), 3)
                )
        yield (
            f"Receive 300 slices beside {_SLOW_CLIENT_COUNT} slow unknown peers",
            format_duration(min(loaded_times)),
            f"{format_duration(min(baseline_times))} without them",
        )
        resource.prlimit(node.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        bomb, start = make_deflate_bomb(), time.perf_counter()
        chunks = [
            bomb[offset : offset + _CHUNK_BYTES] for offset in range(0, len(bomb), _CHUNK_BYTES)
        ]
        assert store_raw(live_node.port, uid.DeflatedExplicitVRLittleEndian, chunks) == 0xC000
        yield (
            "Refuse 4 MB that would unpack to 4 GiB",
            format_duration(time.perf_counter() - start),
            "2 s",
        )
        sent_sizes = []
        endless = (
            sent_sizes.append(_CHUNK_BYTES) or chunk for chunk in repeat(bytes(_CHUNK_BYTES))
        )
        assert store_raw(live_node.port, uid.ExplicitVRLittleEndian, endless) is None
        yield (
            "An endless object is cut off after",
            f"{sum(sent_sizes) >> 20:,} MiB",
            f"{limits.MAX_OBJECT_BYTES >> 20:,} MiB, and what is in flight",
        )

        def store_large_object(image):
            del image.PixelData
            start = encode(image, False, True) + struct.pack(
                "<HH2sHL", 0x7FE0, 0x10, b"OW", 0, 200 * _CHUNK_BYTES
            )
            return store_raw(
                live_node.port, uid.ExplicitVRLittleEndian, [start, *[bytes(_CHUNK_BYTES)] * 200]
            )

        with ThreadPoolExecutor(48) as pool:
            assert set(pool.map(store_large_object, make_ct_series()[:48])) == {0}
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{node.pid}/status").read_text())[1])
        yield (
            "The node's peak memory, after all that and 48 objects of 100 MiB at once",
            f"{peak / 1000:.0f} MB",
            "1 GB",
        )
