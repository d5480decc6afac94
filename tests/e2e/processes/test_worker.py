"""`Worker` with a real process, and tasks that load no model."""

import multiprocessing

import pytest

from agent.config import AnalysisConfig
from agent.jobs.errors import WorkerUnavailableError
from agent.pipeline.analysis import workers
from agent.pipeline.analysis.workers import Worker, WorkerError
from tests.support.fault_injection import run_fault_task


@pytest.fixture(scope="module")
def worker():
    """Each test uses the process that the one before has started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "run_task", run_fault_task)
        worker = Worker(AnalysisConfig(timeout_seconds=3))
        yield worker
        worker.close()


@pytest.mark.parametrize(
    ("task", "expected_error"),
    [
        ("kill", "the analysis killed its worker"),
        ("hang", "the analysis took over 3 s"),
        ("freeze", "the analysis took over 3 s"),
    ],
)
def test_worker_replaces_process_after_fault(worker, task, expected_error):
    process_id = worker.run("get_process_id")
    with pytest.raises(WorkerError, match=expected_error):
        worker.run(task)
    assert process_id not in [child.pid for child in multiprocessing.active_children()]
    assert worker.run("get_process_id") != process_id


def test_worker_reuses_process(worker):
    assert worker.run("get_process_id") == worker.run("get_process_id")


def test_closed_worker_starts_no_process():
    worker = Worker(AnalysisConfig())
    worker.close()
    with pytest.raises(WorkerUnavailableError, match="the node is stopping"):
        worker.run("warm_up", None)
