"""Enqueues and runs maintenance jobs: backfill, imports, purges, erasures and backups.

Such work spans the database and files, so its job is committed first and deleted last. The node
resumes a job that a crash or an error has interrupted, whichever process started it. A handler
must therefore be idempotent.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.models import Job, MaintenanceJobType
from agent.jobs.errors import EXPECTED_ERRORS, describe_exception
from agent.jobs.queue import get_current_job
from agent.jobs.scheduler import PeriodicTask
from agent.jobs.state_machine import apply_job_event, compute_retry_delay, create_job
from agent.runtime import clock
from agent.runtime.atomic_files import try_lock_file
from agent.runtime.heartbeats import Heartbeat

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1
_LOCK_POLL_SECONDS = 0.1
_MAX_JOBS_PER_RUN = 100
# Returns None once the job is complete, or else the seconds after which it is called again.
JobHandler = Callable[[AppContext, Job], float | None]


def enqueue_job(
    session: Session,
    job_type: MaintenanceJobType,
    key: str,
    arguments: dict[str, Any] | None = None,
    delay_seconds: float = 0,
    is_bulk: bool = False,
) -> Job:
    """Return the job of `job_type` with `key`, and queue it unless it exists.

    An existing job keeps its arguments and its backoff. `is_bulk` selects the long deadline.
    """
    if (job := session.scalar(select(Job).filter_by(kind=job_type, key=key))) is None:
        session.add(job := create_job(job_type, key=key, arguments=arguments))
        job.deadline = None
        apply_job_event(job, "requested", delay_seconds, is_bulk=is_bulk)
        session.flush()
    return job


def get_job_lock_path(context: AppContext, job_type: MaintenanceJobType) -> Path:
    """Return the file that a process locks while it runs a job of `job_type`."""
    return context.file_store.root / f"{job_type}.lock"


@contextmanager
def lock_job_type(context: AppContext, job_type: MaintenanceJobType) -> Iterator[None]:
    """Wait for and hold the lock under which jobs of `job_type` run, in any process."""
    while (lock := try_lock_file(get_job_lock_path(context, job_type))) is None:
        clock.sleep(_LOCK_POLL_SECONDS)
    with lock:
        yield


def run_job(context: AppContext, job: Job, handler: JobHandler) -> bool:
    """Call `handler` once and record the outcome, under the caller's `lock_job_type`.

    Returns whether the job is complete. An error schedules a retry, and is raised again.
    """
    try:
        delay_seconds = handler(context, job)
    except Exception as error:
        cause = describe_exception(error, context)
        # Without the database the job stays due, and the periodic task backs off instead.
        with suppress(SQLAlchemyError), context.database.write(run_hooks=False) as session:
            if current := get_current_job(session, job):
                apply_job_event(current, "failed", compute_retry_delay(current.attempts), cause)
        raise
    with context.database.write() as session:
        if current := get_current_job(session, job):
            if delay_seconds is None:
                session.delete(current)
            else:
                current.deadline = None
                apply_job_event(current, "continued", delay_seconds)
    return delay_seconds is None


def build_job_task(
    context: AppContext,
    name: str,
    job_type: MaintenanceJobType,
    handler: JobHandler,
    timeout_seconds: float,
    may_run: Callable[[], bool] = lambda: True,
) -> PeriodicTask:
    """Build the periodic task that runs the due jobs of `job_type`, each for up to `timeout_seconds`.

    A due job waits while `may_run` returns False.
    """
    return PeriodicTask(
        name,
        partial(_run_due_jobs, context, job_type, handler, may_run),
        _POLL_INTERVAL_SECONDS,
        timeout_seconds,
        context.database.job_notifier,
        job_type,
    )


def _run_due_jobs(
    context: AppContext,
    job_type: MaintenanceJobType,
    handler: JobHandler,
    may_run: Callable[[], bool],
    heartbeat: Heartbeat,
) -> None:
    """Run due jobs in order of priority, unless a command is running one of this type."""
    for _ in range(_MAX_JOBS_PER_RUN):
        if not may_run() or (lock := try_lock_file(get_job_lock_path(context, job_type))) is None:
            return
        with lock:
            query = select(Job).filter_by(kind=job_type).where(Job.due_at <= clock.get_time())
            with context.database.read() as session:
                job = session.scalar(query.order_by(Job.priority, Job.due_at).limit(1))
            if job is None:
                return
            try:
                run_job(context, job, handler)
            except Exception as error:
                with context.database.read() as session:
                    if get_current_job(session, job):
                        # The failure was not recorded, so only this task's own backoff applies.
                        raise
                log.warning(
                    "The %s job %d will be retried: %s",
                    job_type,
                    job.id,
                    describe_exception(error, context),
                    exc_info=not isinstance(error, EXPECTED_ERRORS),
                )
        heartbeat.record_progress()
