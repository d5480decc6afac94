"""A thread blocks or dies: `status` reports it, and the node recovers."""

import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from agent.operations import alarms
from agent.pipeline.analysis.workers import WorkerError
from agent.runtime import clock
from tests.integration.operations.helpers import (
    assert_recovery,
    get_problem_text,
    send_annotated_study,
)
from tests.support.environment import wait_until
from tests.support.node_base import InProcessWorker

SR_ONLY = {"outputs": ["sr"]}


def test_blocked_worker_is_reported_and_blocks_no_other_study(live_node, monkeypatch):
    blocked, timed_out, run_task = threading.Event(), threading.Event(), InProcessWorker.run

    def block_first_measurement(worker, task, *arguments):
        if task == "measure" and not blocked.is_set():
            blocked.set()
            timed_out.wait()
            raise WorkerError("the analysis timed out")
        return run_task(worker, task, *arguments)

    monkeypatch.setattr(InProcessWorker, "run", block_first_measurement)
    live_node.start(pacs=SR_ONLY, analysis={"workers": 2}).running.callback(timed_out.set)
    first = send_annotated_study(live_node, PatientID="A")
    wait_until(blocked.is_set)
    second = send_annotated_study(live_node, PatientID="B")
    wait_until(lambda: live_node.get_results(second))
    with monkeypatch.context() as patch:
        for worker_number in (1, 2):
            patch.setattr(
                live_node.heartbeats.register(f"analysis {worker_number}", 0),
                "timeout_seconds",
                0.1,
            )
        wait_until(lambda: "s, on study 1" in get_problem_text(live_node))
    timed_out.set()
    assert_recovery(live_node, first, second)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_dead_thread_is_reported_and_restarted(live_node, monkeypatch):
    def exit_thread(*_):
        raise SystemExit

    monkeypatch.setattr(alarms, "_FAILING_SECONDS", 0)
    live_node.start(pacs=SR_ONLY)
    with monkeypatch.context() as patch:
        patch.setattr(live_node.inbox, "drain_after_burst", exit_thread)
        wait_until(lambda: "its run was aborted (SystemExit)" in get_problem_text(live_node))
        images = send_annotated_study(live_node)
    assert_recovery(live_node, images)


def test_locked_database_is_reported_and_loses_nothing(live_node, cli):
    database_path = live_node.start(pacs=SR_ONLY).context.file_store.root / "ledger.sqlite"
    with closing(sqlite3.connect(database_path, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        images = send_annotated_study(live_node)
        clock.set_time(clock.get_datetime() + timedelta(seconds=6))
        assert "database may be locked" in cli("status", *live_node.config_option, fails=True)
    assert_recovery(live_node, images)
