"""Runs the node's periodic tasks with APScheduler, and records their heartbeats.

APScheduler schedules by the wall clock and knows nothing of commits. So a supervisor thread
reschedules tasks after the clock was set back, and a thread for each notifier wakes its tasks.
"""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.executors.base import BaseExecutor, run_job
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from agent.context import AppContext
from agent.db.models import JobType
from agent.jobs.errors import EXPECTED_ERRORS, describe_exception
from agent.jobs.queue import has_due_job, reset_future_timestamps
from agent.runtime import clock
from agent.runtime.heartbeats import Heartbeat, HeartbeatRegistry
from agent.runtime.notifier import Notifier

log = logging.getLogger(__name__)
# APScheduler logs every run, and tracebacks that might quote patient data.
_library_log = logging.getLogger(f"{__name__}.apscheduler")
_library_log.setLevel(logging.CRITICAL)

CLOCK_TASK_NAME = "clock"
_SUPERVISOR_INTERVAL_SECONDS = 0.5
_MIN_RETRY_DELAY_SECONDS = 2
# Jobs that are due later than these delays are made due. After a jump, only a retry has a longer
# delay, and an early retry is harmless.
_MAX_JOB_DELAY_AT_START_SECONDS = 9 * 3600
_MAX_JOB_DELAY_AFTER_JUMP_SECONDS = 5
_MIN_BACKWARD_JUMP_SECONDS = 2
_MIN_REPORTED_JUMP_SECONDS = 300
_JUMP_REPORT_DURATION_SECONDS = 600


class PeriodicTask(NamedTuple):
    """A function that runs again `interval_seconds` after each run has ended."""

    name: str
    # A long run records its progress on the heartbeat that it receives.
    callback: Callable[[Heartbeat], object]
    interval_seconds: float
    # How long a run may take without recording progress, before `status` reports it.
    timeout_seconds: float = 60
    # A notification starts the next run immediately, unless the last one failed.
    notifier: Notifier | None = None
    # If set, `callback` is called only while a job of this type is due.
    job_type: JobType | None = None

    @property
    def retry_delay_seconds(self) -> float:
        """The delay after a failed run."""
        return max(self.interval_seconds, _MIN_RETRY_DELAY_SECONDS)


class _DelayTrigger(BaseTrigger):  # type: ignore[misc]
    """Fires after a delay. `IntervalTrigger` would list every run missed in a jump of the clock."""

    def __init__(self, delay_seconds: float) -> None:
        self._delay = timedelta(seconds=delay_seconds)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + self._delay if previous_fire_time else now


class _DaemonThreadExecutor(BaseExecutor):  # type: ignore[misc]
    """Runs jobs in one daemon thread. A `ThreadPoolExecutor` would block the exit of the process."""

    def start(self, scheduler: Any, alias: str) -> None:
        super().start(scheduler, alias)
        self._submissions: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._run_submissions, name=alias, daemon=True).start()

    def shutdown(self, wait: bool = True) -> None:
        self._submissions.put(None)

    def _do_submit_job(self, job: Any, run_times: list[datetime]) -> None:
        self._submissions.put((job, run_times))

    def _run_submissions(self) -> None:
        for job, run_times in iter(self._submissions.get, None):
            events = run_job(job, "default", run_times, _library_log.name)
            self._run_job_success(job.id, events)


class TaskScheduler:
    """Runs each periodic task in a thread of its own. `run_once` runs one synchronously."""

    def __init__(self, context: AppContext, heartbeats: HeartbeatRegistry) -> None:
        self.stopping = threading.Event()
        self._context = context
        self._heartbeats = heartbeats
        self._scheduler = BackgroundScheduler(
            timezone=UTC, logger=_library_log, job_defaults={"misfire_grace_time": None}
        )
        self._tasks_by_id: dict[str, PeriodicTask] = {}
        # The IDs of the tasks that were notified since their last run started.
        self._notified_ids: set[str] = set()
        self._clock_offset_seconds = clock.get_time() - clock.get_monotonic_time()
        self._jumped_at = 0.0
        # If set, the clock task resets future timestamps: at first, those of an earlier process.
        self._max_job_delay_seconds: float | None = _MAX_JOB_DELAY_AT_START_SECONDS

    def start(self, tasks: Sequence[PeriodicTask]) -> None:
        """Start running `tasks`, and the clock task, in the background."""
        for index, task in enumerate((*tasks, self.build_clock_task())):
            task_id = f"{task.name} ({index})"
            self._tasks_by_id[task_id] = task
            self._get_heartbeat(task)
            self._scheduler.add_executor(_DaemonThreadExecutor(), task_id)
            trigger = _DelayTrigger(task.interval_seconds)
            self._scheduler.add_job(
                self._run_scheduled, trigger, args=(task_id,), id=task_id, executor=task_id
            )
        self._scheduler.add_listener(self._on_run_finished, EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
        self.write_heartbeats()
        notification_counts = {
            task.notifier: task.notifier.notification_count for task in tasks if task.notifier
        }
        self._scheduler.start()
        for arguments in notification_counts.items():
            threading.Thread(
                target=self._forward_notifications, args=arguments, name="notifier", daemon=True
            ).start()
        threading.Thread(target=self._run_supervisor, name="supervisor", daemon=True).start()

    def stop(self) -> None:
        """Start no further run. Runs in progress are not awaited."""
        self.stopping.set()
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)

    def build_clock_task(self) -> PeriodicTask:
        """Build the task that reports a jump of the clock, and makes postponed jobs due again."""
        return PeriodicTask(CLOCK_TASK_NAME, self._check_clock, _SUPERVISOR_INTERVAL_SECONDS)

    def run_once(self, task: PeriodicTask) -> float:
        """Run `task` once in this thread, and return the seconds until its next run.

        A run that fails leaves the database as it was, and its heartbeat records the cause.
        """
        heartbeat = self._get_heartbeat(task)
        try:
            if task.job_type is None or has_due_job(self._context.database, task.job_type):
                task.callback(heartbeat)
            heartbeat.record_progress()
        except Exception as error:
            cause = describe_exception(error, self._context)
            if cause != heartbeat.error and not self.stopping.is_set():
                is_expected = isinstance(error, EXPECTED_ERRORS)
                log.warning("The %s must wait: %s", task.name, cause, exc_info=not is_expected)
            heartbeat.record_failure(cause)
            return task.retry_delay_seconds
        return task.interval_seconds

    def has_failed(self, task: PeriodicTask) -> bool:
        """Return whether the latest run of `task` raised an error."""
        return bool(self._get_heartbeat(task).error)

    def write_heartbeats(self) -> None:
        """Write the heartbeat file. If that fails, `status` reports it as missing or stale."""
        with suppress(OSError):
            self._heartbeats.write(self._context.file_store.root)

    def _get_heartbeat(self, task: PeriodicTask) -> Heartbeat:
        return self._heartbeats.register(task.name, task.interval_seconds + task.timeout_seconds)

    def _run_scheduled(self, task_id: str) -> float:
        self._notified_ids.discard(task_id)
        return 0 if self.stopping.is_set() else self.run_once(self._tasks_by_id[task_id])

    def _on_run_finished(self, event: Any) -> None:
        """Schedule the next run, counted from the end of the one that `event` reports."""
        task = self._tasks_by_id[event.job_id]
        if event.exception is not None:
            # `run_once` handles every `Exception`, so this is one such as `SystemExit`.
            cause = f"its run was aborted ({type(event.exception).__name__})"
            log.error("The %s is started again: %s", task.name, cause)
            self._get_heartbeat(task).record_failure(cause)
            self._schedule_run(event.job_id, task.retry_delay_seconds)
            return
        self._schedule_run(event.job_id, event.retval)
        # APScheduler skips a run that becomes due during another, so its wake-up is repeated.
        if event.job_id in self._notified_ids and not self.has_failed(task):
            self._schedule_run(event.job_id, 0)

    def _schedule_run(self, task_id: str, delay_seconds: float) -> None:
        next_run_time = datetime.now(UTC) + timedelta(seconds=delay_seconds)
        # `stop` removes the jobs.
        with suppress(JobLookupError):
            self._scheduler.modify_job(task_id, next_run_time=next_run_time)

    def _forward_notifications(self, notifier: Notifier, notification_count: int) -> None:
        """Wake the tasks of `notifier` for each notification after `notification_count`."""
        while not self.stopping.is_set():
            notifier.wait(notification_count, _SUPERVISOR_INTERVAL_SECONDS)
            if notifier.notification_count == notification_count:
                continue
            notification_count = notifier.notification_count
            for task_id, task in self._tasks_by_id.items():
                if task.notifier is notifier and not self.has_failed(task):
                    self._notified_ids.add(task_id)
                    self._schedule_run(task_id, 0)

    def _run_supervisor(self) -> None:
        """Write the heartbeats, and reschedule the tasks that a backward jump of the clock delays."""
        heartbeat = self._heartbeats.register("supervisor", 30)
        while not self.stopping.wait(_SUPERVISOR_INTERVAL_SECONDS):
            for job in self._scheduler.get_jobs():
                delay_seconds = (job.next_run_time - datetime.now(UTC)).total_seconds()
                if delay_seconds > self._tasks_by_id[job.id].retry_delay_seconds + 1:
                    self._schedule_run(job.id, 0)
            heartbeat.record_progress()
            self.write_heartbeats()

    def _check_clock(self, _: Heartbeat) -> None:
        monotonic_time = clock.get_monotonic_time()
        offset_seconds = clock.get_time() - monotonic_time
        jump_seconds = offset_seconds - self._clock_offset_seconds
        self._clock_offset_seconds = offset_seconds
        heartbeat = self._heartbeats.register("time", 60)
        if abs(jump_seconds) > _MIN_REPORTED_JUMP_SECONDS:
            self._jumped_at = monotonic_time
            direction = "forward" if jump_seconds > 0 else "back"
            heartbeat.activity = f"{direction} by {clock.format_duration(abs(jump_seconds))}"
            log.warning("The clock jumped %s", heartbeat.activity)
        is_jump_recent = monotonic_time - self._jumped_at < _JUMP_REPORT_DURATION_SECONDS
        heartbeat.record_progress(heartbeat.activity if is_jump_recent else "")
        if jump_seconds < -_MIN_BACKWARD_JUMP_SECONDS:
            self._max_job_delay_seconds = _MAX_JOB_DELAY_AFTER_JUMP_SECONDS
        if self._max_job_delay_seconds is not None:
            with self._context.database.write() as session:
                reset_future_timestamps(session, self._max_job_delay_seconds)
            self._max_job_delay_seconds = None
