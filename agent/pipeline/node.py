"""The running node: the Storage SCP, and the periodic tasks that run each step's due jobs."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from agent.config import AnalysisConfig, Config
from agent.context import AppContext
from agent.db.models import Job
from agent.jobs.errors import EXPECTED_ERRORS, describe_exception
from agent.jobs.queue import get_current_job, select_due_jobs
from agent.jobs.runner import build_job_task
from agent.jobs.scheduler import PeriodicTask, TaskScheduler
from agent.network.dimse.storage_scp import StorageScp
from agent.network.interfaces import AcceptCallback, Archive, Destination
from agent.network.peers import build_archives, build_destinations
from agent.pipeline.analysis.dispatcher import JobDispatcher
from agent.pipeline.analysis.job import AnalysisJob
from agent.pipeline.analysis.workers import Worker
from agent.pipeline.delivery.job import deliver_results, record_commitment
from agent.pipeline.intake.inbox import Inbox
from agent.pipeline.priors.backfill import BackfillHandler
from agent.pipeline.priors.job import PriorLookupJob, record_lookup_failure
from agent.pipeline.priors.poll import poll_archives
from agent.pipeline.priors.prefetch import prefetch_priors
from agent.runtime import clock
from agent.runtime.heartbeats import Heartbeat, HeartbeatRegistry

log = logging.getLogger(__name__)

TASK_INTERVAL_SECONDS = 0.2
_MAX_CONCURRENT_LOOKUPS = 4
# For tasks that retrieve studies, which is slow with some archives.
_RETRIEVAL_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Backends:
    """Factories for the parts of a node that open sockets, or start processes or threads."""

    build_archives: Callable[[Config, AcceptCallback], Sequence[Archive]] = build_archives
    build_destinations: Callable[[Config], Sequence[Destination]] = build_destinations
    create_worker: Callable[[AnalysisConfig], Worker] = Worker
    # Takes the thread count and the prefix of the threads' names.
    create_executor: Callable[[int, str], Executor] = ThreadPoolExecutor


class Node:
    """Runs the pipeline. All state is in the database and the file store, so a restart resumes it."""

    def __init__(
        self,
        context: AppContext,
        heartbeats: HeartbeatRegistry,
        maintenance_tasks: Sequence[PeriodicTask],
        backends: Backends,
    ) -> None:
        self.context, self._maintenance_tasks = context, maintenance_tasks
        self.inbox = Inbox(context, create_executor=backends.create_executor)
        self._heartbeats, self.scheduler = heartbeats, TaskScheduler(context, heartbeats)
        self._destinations = backends.build_destinations(context.config)
        self._archives = backends.build_archives(context.config, self.inbox.accept)
        self._lookup_job = PriorLookupJob(context, self.inbox, self._archives)
        self._backfill = BackfillHandler(context, self.inbox, self._archives)
        self._workers = [
            backends.create_worker(context.config.analysis)
            for _ in range(context.config.analysis.workers)
        ]
        self._lookup_executor = backends.create_executor(_MAX_CONCURRENT_LOOKUPS, "lookup")
        self._dispatcher = JobDispatcher(context, self.inbox.drain)
        self._lookup_patient_ids: set[int] = set()
        self._stopping = self.scheduler.stopping
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        config = self.context.config
        with ExitStack() as stack:
            on_commitment = partial(record_commitment, self.context)
            heartbeat = self._heartbeats.register("DICOM listener", 30)
            stack.enter_context(
                StorageScp(
                    config,
                    self.inbox.accept,
                    on_commitment,
                    heartbeat.record_progress,
                    self.context.transfers.record_close,
                ).listen()
            )
            stack.callback(self._stop)
            self.scheduler.start(self.build_tasks())
            self._exit_stack = stack.pop_all()
        log.info(
            "%s is listening on %s:%d", config.node.ae_title, config.node.host, config.node.port
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def build_tasks(self) -> list[PeriodicTask]:
        """Build the periodic tasks, in the order in which a study passes through them."""
        config = self.context.config
        retrieval_arguments = self.context, self.inbox, self._archives
        peer_timeouts = [peer.timeout_seconds for peer in config.peers]
        peer_timeouts += [peer.timeout_seconds for peer in config.hl7.destinations]
        job_notifier = self.context.database.job_notifier
        tasks = [
            PeriodicTask(
                "intake",
                lambda heartbeat: self.inbox.drain_after_burst(heartbeat.record_progress),
                TASK_INTERVAL_SECONDS,
                notifier=self.context.transfers.close_notifier,
            ),
            PeriodicTask(
                "lookup of priors",
                self._dispatch_lookups,
                TASK_INTERVAL_SECONDS,
                notifier=job_notifier,
                job_type="lookup",
            ),
            *(
                # `status` reports a slow worker well before its timeout kills it.
                PeriodicTask(
                    f"analysis {worker_number}",
                    partial(self._run_analysis_jobs, worker),
                    TASK_INTERVAL_SECONDS,
                    max(60, config.analysis.timeout_seconds / 3),
                    job_notifier,
                )
                for worker_number, worker in enumerate(self._workers, 1)
            ),
            *(
                PeriodicTask(
                    f"delivery to {destination.name}",
                    partial(deliver_results, self.context, destination),
                    TASK_INTERVAL_SECONDS,
                    60 + 5 * max(peer_timeouts),
                    job_notifier,
                    job_type="delivery",
                )
                for destination in self._destinations
            ),
            build_job_task(
                self.context,
                "backfill",
                "backfill",
                self._backfill.run_job,
                _RETRIEVAL_TIMEOUT_SECONDS,
                self._backfill.may_run,
            ),
            PeriodicTask(
                "prefetch",
                lambda _: prefetch_priors(*retrieval_arguments),
                1,
                _RETRIEVAL_TIMEOUT_SECONDS,
            ),
            *self._maintenance_tasks,
        ]
        if config.poll:
            tasks.append(
                PeriodicTask(
                    "polling",
                    partial(poll_archives, *retrieval_arguments),
                    config.poll.interval_seconds,
                    _RETRIEVAL_TIMEOUT_SECONDS,
                )
            )
        return tasks

    def _stop(self) -> None:
        self.scheduler.stop()
        self._lookup_executor.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _dispatch_lookups(self, _: Heartbeat) -> None:
        with self.context.database.read() as session:
            query = select_due_jobs("lookup").order_by(Job.attempts, Job.priority, Job.due_at)
            due_jobs = session.execute(query.limit(50)).all()
        for job, patient_id in due_jobs:
            # One lookup per patient at a time, because two would retrieve the same prior.
            if (
                patient_id not in self._lookup_patient_ids
                and len(self._lookup_patient_ids) < _MAX_CONCURRENT_LOOKUPS
            ):
                self._lookup_patient_ids.add(patient_id)
                self._lookup_executor.submit(self._run_lookup, job, patient_id)

    def _run_lookup(self, claimed_job: Job, patient_id: int) -> None:
        try:
            self._lookup_job.run(claimed_job)
        except Exception as error:
            cause = describe_exception(error, self.context)
            if not clock.wait_for_event(self._stopping, 2):
                log.warning(
                    "The lookup for study %d failed: %s",
                    claimed_job.study_id,
                    cause,
                    exc_info=not isinstance(error, EXPECTED_ERRORS),
                )
                with self.context.database.write(run_hooks=False) as session:
                    if job := get_current_job(session, claimed_job):
                        record_lookup_failure(job, cause)
        finally:
            self._lookup_patient_ids.discard(patient_id)

    def _run_analysis_jobs(self, worker: Worker, heartbeat: Heartbeat) -> None:
        while not self._stopping.is_set():
            if not self.context.config.analysis.scheduler:
                worker.prepare()
            with self._dispatcher.claim_job() as claim:
                if claim is None:
                    return
                heartbeat.record_progress(f"study {claim.job.study_id}")
                analysis = AnalysisJob(self.context, worker, claim.job, self.inbox.drain)
                if analysis.run(claim.transfer_state):
                    self._dispatcher.reset_speculation(claim.job)
