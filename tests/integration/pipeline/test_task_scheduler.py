"""`TaskScheduler` with its real threads: intervals, wake-ups, failures and jumps of the clock."""

import queue
import threading
from datetime import datetime, timedelta

import pytest
from apscheduler.schedulers import base as apscheduler_base

from agent.jobs import scheduler as scheduler_module
from agent.jobs.scheduler import PeriodicTask, TaskScheduler
from agent.runtime.heartbeats import HeartbeatRegistry
from agent.runtime.notifier import Notifier
from tests.support.environment import wait_until

TIMEOUT_SECONDS = 30
# No test waits this long, so only a notification can start a second run.
LONG_INTERVAL_SECONDS = 600


@pytest.fixture
def scheduler(live_node):
    scheduler = TaskScheduler(live_node.configure().context, HeartbeatRegistry())
    yield scheduler
    scheduler.stop()


def test_scheduler_runs_task_at_start_and_on_notification(scheduler):
    runs, notifier = queue.SimpleQueue(), Notifier()
    scheduler.start([PeriodicTask("task", runs.put, LONG_INTERVAL_SECONDS, notifier=notifier)])
    assert runs.get(timeout=TIMEOUT_SECONDS).name == "task"
    with pytest.raises(queue.Empty):
        runs.get(timeout=0.2)
    notifier.notify()
    assert runs.get(timeout=TIMEOUT_SECONDS).name == "task"


def test_scheduler_repeats_task_that_was_notified_during_its_run(scheduler):
    runs, notifier, may_finish = queue.SimpleQueue(), Notifier(), threading.Event()

    def run_until_released(heartbeat):
        runs.put(heartbeat)
        may_finish.wait(TIMEOUT_SECONDS)

    scheduler.start(
        [PeriodicTask("task", run_until_released, LONG_INTERVAL_SECONDS, notifier=notifier)]
    )
    runs.get(timeout=TIMEOUT_SECONDS)
    notifier.notify()
    with pytest.raises(queue.Empty):
        runs.get(timeout=0.2)
    may_finish.set()
    assert runs.get(timeout=TIMEOUT_SECONDS)


def test_scheduler_ignores_notification_after_failed_run(scheduler):
    runs, notifier = [], Notifier()

    def fail_run(heartbeat):
        runs.append(heartbeat)
        raise OSError("disk full")

    task = PeriodicTask("task", fail_run, LONG_INTERVAL_SECONDS, notifier=notifier)
    scheduler.start([task])
    wait_until(lambda: scheduler.has_failed(task), TIMEOUT_SECONDS)
    notifier.notify()
    scheduler.stopping.wait(0.2)
    assert [heartbeat.error for heartbeat in runs] == ["disk full"]


@pytest.mark.parametrize("jump_days", [-365, 365])
def test_scheduler_keeps_running_tasks_after_clock_jump(scheduler, monkeypatch, jump_days):
    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(jump_days)

    runs = []
    scheduler.start([PeriodicTask("task", runs.append, 0.05)])
    wait_until(lambda: runs, TIMEOUT_SECONDS)
    for module in (apscheduler_base, scheduler_module):
        monkeypatch.setattr(module, "datetime", ShiftedDatetime)
    run_count = len(runs)
    assert wait_until(lambda: len(runs) > run_count + 3, TIMEOUT_SECONDS)


def test_scheduler_stop_does_not_wait_for_run_and_ends_its_thread(scheduler):
    threads, may_finish = queue.SimpleQueue(), threading.Event()

    def run_until_released(_):
        threads.put(threading.current_thread())
        may_finish.wait(2 * TIMEOUT_SECONDS)

    scheduler.start([PeriodicTask("task", run_until_released, 0.05)])
    thread = threads.get(timeout=TIMEOUT_SECONDS)
    scheduler.stop()
    assert thread.daemon and thread.is_alive()
    may_finish.set()
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive() and threads.empty()
