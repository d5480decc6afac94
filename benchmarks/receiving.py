"""Receiving a real series from storescu, compared with Orthanc, in a loopback-only namespace."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from sqlalchemy import func, select

from agent.db.models import Instance
from agent.demo.archive import find_free_port
from benchmarks.nodes import create_node_without_detector
from benchmarks.real_series import DEFAULT_SERIES, copy_series
from benchmarks.timing import format_comparison_row, time_call
from tests.support.dicom.files import save_datasets
from tests.support.peers.orthanc import run_orthanc, run_storescu, wrap_in_network_namespace

_ROUND_COUNT = 12


def benchmark_receiving(directory):
    """Yield the median time to receive and index a series, with Orthanc's."""
    command = wrap_in_network_namespace(sys.executable, "-m", __name__, directory)
    node_seconds, orthanc_seconds = json.loads(subprocess.check_output(command))
    yield format_comparison_row(
        "Receive a real series, synced and indexed", "Orthanc", node_seconds, orthanc_seconds
    )


def _measure_receiving(directory):
    live_node = create_node_without_detector(directory)
    with (
        live_node.resources,
        live_node.running,
        run_orthanc(directory, find_free_port(), live_node.port) as pacs,
    ):

        def send_to_node(series, total):
            run_storescu(live_node.port, "PERINODE", series)
            while live_node.query_rows(select(func.count(Instance.uid))) != [total]:
                time.sleep(0.01)

        def send_to_orthanc(series, total):
            run_storescu(pacs.port, "PACS", series)
            assert json.loads(pacs.request("/statistics"))["CountInstances"] == total

        live_node.configure(pacs={"roles": ["sender"]}, analysis={"quiet_seconds": 1.5}).spawn()
        live_node.wait_until_listening()
        time.sleep(10)
        times = {send_to_node: [], send_to_orthanc: []}
        for run in range(1, _ROUND_COUNT + 2):
            series = save_datasets(
                images := copy_series(DEFAULT_SERIES, f"P{run}"), directory / f"series-{run}"
            )
            for send in (
                (send_to_node, send_to_orthanc) if run % 2 else (send_to_orthanc, send_to_node)
            ):
                os.sync()
                times[send].append(
                    time_call(partial(send, series, len(images) * run), 1, warm_up=False)
                )
                # The node analyses what it has received, which must not slow Orthanc's run.
                live_node.wait_until_idle()
    return [statistics.median(durations[1:]) for durations in times.values()]


if __name__ == "__main__":
    print(json.dumps(_measure_receiving(Path(sys.argv[1]))))
