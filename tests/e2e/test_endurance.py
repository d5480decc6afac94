"""Kills and long runs of `perinode serve`. They are short by default, and complete with `--long`."""

import contextlib
import gc
import os
import random
import sys
import threading
import time
import tracemalloc
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from sqlalchemy import select

from agent.db.models import Instance
from agent.db.studies import get_latest_result
from agent.demo.archive import send_datasets
from tests.support.environment import wait_until
from tests.support.factories import make_annotation_sr, make_ct_series

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")

RESULT_OBJECT_COUNT = 4
WARM_UP_STUDY_COUNT = 2
MAX_STUDY_COUNT = 10
LRU_CACHE_TYPE = type(lru_cache(len))
# A phantom's pixels are 2,900 kB.
MAX_RETAINED_KB_PER_STUDY = 300


class PersistentSender(threading.Thread):
    """Sends studies as a PACS does: it repeats what was not acknowledged, and nothing else."""

    def __init__(self, live_node, max_backlog):
        super().__init__(daemon=True)
        self._node, self._max_backlog = live_node, max_backlog
        self.studies, self.acknowledged_uids, self.stopping = [], set(), threading.Event()

    def run(self):
        while not self.stopping.is_set():
            images = make_ct_series(PatientID=f"P{len(self.studies)}")
            self.studies.append(images)
            self._send_study([make_annotation_sr(images), *images])
            while not self.stopping.wait(1.5) and self._get_backlog() >= self._max_backlog:
                pass

    def _send_study(self, pending):
        while pending:
            with contextlib.suppress(ConnectionError, AttributeError, RuntimeError):
                if not any(send_datasets(pending[:8], self._node.port)):
                    self.acknowledged_uids.update(dataset.SOPInstanceUID for dataset in pending[:8])
                    del pending[:8]
            time.sleep(0.05)

    def _get_backlog(self):
        return len(self.studies) - len(self._node.pacs.objects) / RESULT_OBJECT_COUNT


def wait_for_delivery(pacs):
    """Return as soon as the PACS stores an object. Random kills would seldom hit that moment."""
    object_count, deadline = len(pacs.objects), time.monotonic() + 90
    while len(pacs.objects) == object_count and time.monotonic() < deadline:
        time.sleep(0.002)


def test_sigkill_loses_and_duplicates_nothing(live_node, request):
    kill_count, max_backlog = (200, 12) if request.config.getoption("--long") else (3, 2)
    live_node.configure(analysis={"patience_seconds": 600}).start_pacs()
    sender, generator = PersistentSender(live_node, max_backlog), random.Random(0)
    sender.start()
    for start_count in range(1, kill_count + 1):
        process = live_node.spawn()
        live_node.wait_until_listening(start_count)
        if start_count % 3 == 0:
            wait_for_delivery(live_node.pacs)
        time.sleep(generator.uniform(0, (0.02, 2, 4.5)[start_count % 3]))
        process.kill()
        process.wait()
    sender.stopping.set()
    live_node.spawn()
    sender.join(120)
    wait_until(live_node.is_idle, 900)

    files = {row.uid: row.file for row in live_node.query_rows(select(Instance))}
    assert sender.acknowledged_uids <= set(files)
    assert all((live_node.context.file_store.root / file).exists() for file in files.values())
    for images in sender.studies:
        with live_node.context.database.read() as session:
            result = get_latest_result(session, live_node.get_study(images))
            expected_uids = sorted(payload.sop_uid for payload in result.payloads)
        delivered_uids = sorted(
            dataset.SOPInstanceUID
            for modality in ("SR", "SEG", "OT")
            for dataset in live_node.get_results(images, modality)
        )
        assert (result.revision, delivered_uids) == (1, expected_uids)
    print(f"{kill_count} kills, {len(sender.studies)} studies, {len(files)} instances")


class ResourceUsage(NamedTuple):
    resident_mb: float
    file_count: int


def read_resource_usage(pid):
    page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return ResourceUsage(page_count * 4096 / 1e6, len(list(Path(f"/proc/{pid}/fd").iterdir())))


def read_worker_usage(node_pid):
    """Return the usage of the node's largest child process."""
    children = Path(f"/proc/{node_pid}/task").glob("*/children")
    pids = [int(pid) for path in children for pid in path.read_text().split()]
    return max(map(read_resource_usage, pids), default=ResourceUsage(0, 0))


def analyze_new_patient(live_node, index):
    images = make_ct_series(PatientID=f"P{index}")
    assert len(live_node.analyze([make_annotation_sr(images), *images]).nodules) == 1
    live_node.pacs.objects.clear()


def clear_bounded_caches():
    """The product's LRU caches grow with each study until they are full."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("agent.")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, LRU_CACHE_TYPE) and value.cache_info().maxsize is not None:
            value.cache_clear()


def is_growing_with_every_study(samples, tolerance):
    """A leak shows in every step. One-off allocations and new connections of the database pool end."""
    return all(np.diff(samples) > tolerance)


def test_node_retains_no_memory_or_files_per_study(live_node):
    """It traces Python's and NumPy's allocations, because resident memory is too noisy for a few studies."""
    live_node.start()
    for index in range(WARM_UP_STUDY_COUNT):
        analyze_new_patient(live_node, index)
    retained_kb, file_counts = [], []
    tracemalloc.start()
    try:
        for index in range(WARM_UP_STUDY_COUNT, MAX_STUDY_COUNT):
            analyze_new_patient(live_node, index)
            clear_bounded_caches()
            gc.collect()
            retained_kb.append(tracemalloc.get_traced_memory()[0] / 1000)
            file_counts.append(read_resource_usage(os.getpid()).file_count)
            leaks_memory = is_growing_with_every_study(retained_kb, MAX_RETAINED_KB_PER_STUDY)
            leaks_files = is_growing_with_every_study(file_counts, 0)
            if not (leaks_memory or leaks_files):
                break
    finally:
        tracemalloc.stop()
    print("kB:", *map(round, retained_kb), "files:", *file_counts)
    assert not leaks_memory, retained_kb
    assert not leaks_files, file_counts


@pytest.mark.long
def test_serve_keeps_resident_memory_and_files_flat_over_500_studies(live_node):
    live_node.configure().start_pacs()
    process, samples = live_node.spawn(), []
    live_node.wait_until_listening()
    for index in range(1, 501):
        analyze_new_patient(live_node, index)
        if index % 50 == 0:
            samples.append((*read_resource_usage(process.pid), *read_worker_usage(process.pid)))
            print("node: {:.0f} MB, {} files; worker: {:.0f} MB, {} files".format(*samples[-1]))
    for first, last, allowance in zip(samples[1], samples[-1], (30, 8, 60, 4), strict=True):
        assert last <= first + allowance
    assert samples[-1][0] < 300
