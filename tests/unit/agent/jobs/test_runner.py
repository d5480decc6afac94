"""Maintenance jobs end in success, or stay queued with their error and a backoff."""

import pytest
from sqlalchemy import select

from agent.db.models import Job
from agent.jobs.runner import build_job_task, enqueue_job, lock_job_type
from agent.runtime import clock
from agent.runtime.heartbeats import HeartbeatRegistry


@pytest.fixture
def context(node):
    return node.configure().context


def enqueue_purges(context, *keys):
    with context.database.write() as session:
        for key in keys:
            enqueue_job(session, "purge", key, {"name": key})


def run_purges(context, handler):
    task = build_job_task(context, "purge", "purge", handler, 60)
    task.callback(HeartbeatRegistry().register("purge", 60))
    with context.database.read() as session:
        return session.scalars(select(Job)).all()


def test_job_runs_once_per_key_and_is_deleted(context):
    enqueue_purges(context, "a", "b", "a")
    names = []
    assert run_purges(context, lambda _, job: names.append(job.arguments["name"])) == []
    assert names == ["a", "b"]


def test_failing_job_backs_off_and_blocks_no_other(context):
    def fail_on_first_key(_, job):
        if job.key == "a":
            raise OSError(28, "No space left on device")

    delays = []
    for _ in range(4):
        enqueue_purges(context, "a", "b")
        (job,) = run_purges(context, fail_on_first_key)
        delays.append(round(job.due_at - clock.get_time()))
        clock.sleep(delays[-1] + 0.01)
    assert (job.key, job.error, delays) == ("a", "No space left on device", [1, 2, 4, 8])


def test_unfinished_job_is_due_after_its_delay(context):
    enqueue_purges(context, "a")
    (job,) = run_purges(context, lambda *_: 30)
    assert (job.state, round(job.due_at - clock.get_time())) == ("queued", 30)


def test_task_skips_jobs_while_a_command_holds_the_lock(context):
    enqueue_purges(context, "a")
    with lock_job_type(context, "purge"):
        assert len(run_purges(context, lambda *_: None)) == 1
