"""The running node, with its default settings, on real scans that arrive as a scanner sends them.

python -m benchmarks.turnaround SERIES...

The first series is sent in each transfer syntax, and is also the one for the throughput.
"""

import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
from pynetdicom import build_context

from agent.demo.archive import LOOPBACK, MemoryArchive, find_free_port
from agent.demo.synthetic_dicom import build_annotation_sr
from agent.network.dimse.associations import create_application_entity
from agent.network.dimse.pynetdicom_patches import OUTGOING_HANDLERS
from agent.pipeline.offline import analyze
from benchmarks.real_series import DEFAULT_SERIES, SYNTAXES, copy_series
from benchmarks.timing import (
    format_duration,
    measure_memory,
    run_in_temp_directory,
    time_call,
    time_command,
    write_table,
)
from cadcore.imaging.geometry import as_point
from tests.support.dicom.files import save_datasets
from tests.support.environment import wait_until
from tests.support.factories import make_ct_series
from tests.support.live_node import LiveNode
from tests.support.peers.orthanc import run_storescu
from tests.support.web_client import PASSWORD, add_users, post_form

_SLICES_PER_SECOND = 30


class _TimingArchive(MemoryArchive):
    stored_at = 0.0
    result_count = 0

    def store(self, event):
        status = super().store(event)
        self.stored_at, self.result_count = time.perf_counter(), self.result_count + 1
        return status


@contextmanager
def _run_node(directory, workers=1):
    directory.mkdir(exist_ok=True)
    live_node = LiveNode(directory)
    with live_node.resources, live_node.running:
        live_node.configure(analysis={"workers": workers}, web={"port": find_free_port()})
        live_node.start_pacs(_TimingArchive)
        live_node.process = live_node.spawn()
        live_node.wait_until_listening()
        # The worker has started once it has answered for a study.
        live_node.send(*make_ct_series())
        live_node.wait_until_idle()
        yield live_node


def _send_at_scanner_rate(live_node, images, rate=_SLICES_PER_SECOND):
    """Send `images` at `rate` per second, and return the time of the last acknowledgement."""
    context = build_context(images[0].SOPClassUID, images[0].file_meta.TransferSyntaxUID)
    association = create_application_entity("PACS", 30).associate(
        LOOPBACK, live_node.port, [context], "PERINODE", evt_handlers=list(OUTGOING_HANDLERS)
    )
    start = time.perf_counter()
    for index, image in enumerate(images):
        time.sleep(max(0, start + index / rate - time.perf_counter()))
        assert association.send_c_store(image).Status == 0
    end_time = time.perf_counter()
    association.release()
    return end_time


def _time_until_stored(live_node, action):
    """Return the seconds from `action` to the last stored result. `action` may return a later start time."""
    initial_count, start = live_node.pacs.result_count, time.perf_counter()
    start = action() or start
    wait_until(lambda: live_node.pacs.result_count > initial_count)
    live_node.wait_until_idle()
    return live_node.pacs.stored_at - start


def _time_study(live_node, client, series, syntax, patient_id):
    """Return the seconds for a scan, an annotation on it and a rejection on the web, and the nodule count."""
    live_node.pacs.objects.clear()
    live_node.pacs.add(copy_series(series, patient_id, syntax, days_ago=365))
    images = copy_series(series, patient_id, syntax)
    scan_seconds = _time_until_stored(live_node, partial(_send_at_scanner_rate, live_node, images))
    findings = live_node.wait_for_findings(images)
    assert [prior.unusable for prior in findings.priors] == [None]
    assert len(live_node.get_results(images)) == 1
    nodule = next(iter(findings.nodules), None)
    # Without a detection, the annotation is in the chest wall, and is rejected.
    position = nodule.position_mm if nodule else images[50].ImagePositionPatient
    annotation_seconds = _time_until_stored(
        live_node, partial(live_node.send, build_annotation_sr(images, [as_point(position)]))
    )
    if nodule is None:
        return scan_seconds, annotation_seconds, float("nan"), 0

    def reject_nodule():
        page = f"/studies/{live_node.get_study(images).id}/nodules/{nodule.number}"
        response = post_form(client, page, decision="reject")
        assert response.status_code == 303, response.text

    return (
        scan_seconds,
        annotation_seconds,
        _time_until_stored(live_node, reject_nodule),
        len(findings.nodules),
    )


def benchmark_turnaround(directory, every_series):
    """Yield the latencies and the memory for each series."""
    with _run_node(directory) as live_node:
        add_users(live_node.context)
        client = httpx.Client(base_url=f"http://{LOOPBACK}:{live_node.context.config.web.port}")
        post_form(client, "/sign-in", name="radiologist", password=PASSWORD)
        for series in every_series:
            for syntax in SYNTAXES if series is every_series[0] else ["plain"]:
                *times, detection_count = _time_study(
                    live_node, client, series, syntax, f"{series.name} {syntax}"
                )
                images = [
                    *copy_series(series, "P", syntax, 365),
                    *(current := copy_series(series, "P", syntax)),
                ]
                files = save_datasets(images, directory / f"{series.name} {syntax}")
                times.append(time_command("analyze", files, "--out", directory / "out"))
                times.append(
                    time_call(partial(analyze, [files], directory / "out"), 1, warm_up=False)
                )
                yield (
                    f"{series.name}, {len(current)} slices of {current[0].SliceThickness:.3g} mm, {syntax}",
                    f"{detection_count:.0f}",
                    *(format_duration(duration) if duration > 0 else "" for duration in times),
                    *measure_memory(live_node.process),
                )


def benchmark_throughput(directory, series, count=8):
    """Yield the studies per hour with one and with two workers."""
    copies = [
        save_datasets(copy_series(series, f"P{n}"), directory / f"series-{n}") for n in range(count)
    ]
    for workers in (1, 2):
        with _run_node(directory / str(workers), workers) as live_node:
            live_node.pacs.objects.clear()
            start = time.perf_counter()
            for item in copies:
                run_storescu(live_node.port, "PERINODE", item)
            wait_until(live_node.is_idle, 600)
            assert sum(item.Modality == "SR" for item in live_node.pacs.objects.values()) == count
            yield str(workers), f"{3600 * count / (live_node.pacs.stored_at - start):,.0f}"


if __name__ == "__main__":
    series_directories = list(map(Path, sys.argv[1:])) or [DEFAULT_SERIES]
    header = (
        "Scan",
        "Detections",
        "Last slice",
        "Late annotation",
        "Correction",
        "`analyze`",
        "In Python",
    )
    rows = run_in_temp_directory(partial(benchmark_turnaround, every_series=series_directories))
    write_table("turnaround", (*header, "Worker's peak", "Node"), rows)
    rows = run_in_temp_directory(partial(benchmark_throughput, series=series_directories[0]))
    write_table("throughput", ("Workers", "Studies an hour"), rows)
