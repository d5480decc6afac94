"""Selects a free worker's next analysis: due live jobs, then speculative ones, then bulk ones."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session, selectinload

from agent.context import AppContext
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Job, Study
from agent.db.studies import get_studies_by_patient, get_study_sort_key
from agent.jobs.queue import IS_LIVE, has_due_job, select_due_jobs
from agent.network.transfer_tracker import TransferState
from agent.pipeline.analysis.job import mark_job_failed
from agent.runtime import clock
from cadcore.errors import InputError

# The interval between speculative runs on a study while its slices arrive.
_SPECULATION_INTERVAL_SECONDS = 0.5


class ClaimedJob(NamedTuple):
    """An analysis job that one worker holds."""

    job: Job
    patient_id: int
    # The state of the patient's transfers if the job is speculative, that is, not yet due.
    transfer_state: TransferState | None = None


def _select_first_study(session: Session, due_job: Job, patient_id: int) -> Study:
    """Return the study to analyse first. A later one precedes, since it issued the nodule numbers."""
    studies = get_studies_by_patient(session, [patient_id], selectinload(Study.jobs))[patient_id]
    study = session.get_one(Study, due_job.study_id)
    later_studies = [
        candidate
        for candidate in studies
        if get_study_sort_key(candidate) > get_study_sort_key(study) and candidate.findings_built_at
    ]
    return next(
        (
            candidate
            for candidate in reversed(later_studies)
            if candidate.has_pending_job("analysis")
        ),
        study,
    )


class JobDispatcher:
    """Assigns analysis jobs to workers. `index_inbox` indexes the instances received so far."""

    def __init__(self, context: AppContext, index_inbox: Callable[[], None]) -> None:
        self._context, self._index_inbox = context, index_inbox
        self._busy_patient_ids: set[int] = set()
        # By job ID, the inputs of the last speculative run.
        self._speculated_inputs: dict[int, tuple[object, ...]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def claim_job(self) -> Iterator[ClaimedJob | None]:
        """Yield the next job, or None. No other worker gets a job of the same patient meanwhile."""
        with self._lock:
            transfer_states = self._context.transfers.get_states()
            is_due = has_due_job(self._context.database, "analysis")
            claim = (self._find_due_job(IS_LIVE) if is_due else None) or self._find_speculative_job(
                transfer_states
            )
            if is_due and claim is None and TransferState.RECEIVING not in transfer_states.values():
                claim = self._find_due_job(~IS_LIVE)
            if claim:
                self._busy_patient_ids.add(claim.patient_id)
        try:
            yield claim
        finally:
            if claim:
                self._busy_patient_ids.discard(claim.patient_id)

    def reset_speculation(self, job: Job) -> None:
        """Allow another speculative run of `job`, although its inputs have not changed."""
        self._speculated_inputs.pop(job.id, None)

    def _find_due_job(self, condition: ColumnElement[bool]) -> ClaimedJob | None:
        is_patient_free = Study.patient_id.not_in(list(self._busy_patient_ids))
        query = (
            select_due_jobs("analysis")
            .where(condition, is_patient_free)
            .order_by(Job.priority, Job.due_at)
        )
        with self._context.database.read() as session:
            for due_job, patient_id in session.execute(query.limit(100)).all():
                try:
                    if job := self._get_ready_job(
                        _select_first_study(session, due_job, patient_id)
                    ):
                        return ClaimedJob(job, patient_id)
                except DATABASE_UNAVAILABLE_ERRORS:
                    raise
                except Exception as error:
                    mark_job_failed(self._context, due_job, error)
        return None

    def _get_ready_job(self, study: Study) -> Job | None:
        """Return the due analysis of `study`. It waits for the first lookup, up to `priors.wait_seconds`."""
        now, analysis, lookup = clock.get_time(), study.get_job("analysis"), study.get_job("lookup")
        lookup_due_at = lookup.due_at if lookup and lookup.state == "queued" else None
        if lookup_due_at and now < lookup_due_at + self._context.config.priors.wait_seconds:
            return None
        return analysis if analysis and analysis.due_at and analysis.due_at <= now else None

    def _find_speculative_job(self, transfer_states: dict[str, TransferState]) -> ClaimedJob | None:
        """Return a job once for each change of its study, its lookup or its transfer state."""
        waiting_jobs = self._load_waiting_jobs(transfer_states) if transfer_states else {}
        if any(
            claim.transfer_state != TransferState.RECEIVING
            for claim in self._filter_changed_jobs(waiting_jobs)
        ):
            # The last slices may not have been indexed yet.
            self._index_inbox()
            waiting_jobs = self._load_waiting_jobs(transfer_states)
        claim = max(
            self._filter_changed_jobs(waiting_jobs),
            key=lambda candidate: candidate.transfer_state or 0,
            default=None,
        )
        self._speculated_inputs = {
            candidate.job.id: inputs
            if candidate is claim
            else self._speculated_inputs.get(candidate.job.id, ())
            for candidate, inputs in waiting_jobs.items()
        }
        return claim

    def _filter_changed_jobs(
        self, waiting_jobs: dict[ClaimedJob, tuple[object, ...]]
    ) -> list[ClaimedJob]:
        return [
            claim
            for claim, inputs in waiting_jobs.items()
            if self._speculated_inputs.get(claim.job.id) != inputs
            and claim.patient_id not in self._busy_patient_ids
        ]

    def _load_waiting_jobs(
        self, transfer_states: dict[str, TransferState]
    ) -> dict[ClaimedJob, tuple[object, ...]]:
        """Return the jobs of incoming studies that await measurement, each with its current inputs.

        A patient has one transfer state, because a prior may still be arriving.
        """
        waiting_jobs: dict[ClaimedJob, tuple[object, ...]] = {}
        incoming_studies = select(Study.patient_id, Study.uid).where(Study.uid.in_(transfer_states))
        query = select(Job, Study.patient_id).join(Study, Study.id == Job.study_id)
        query = query.where(
            Study.uid.in_(transfer_states), Job.state == "measuring", Job.error == ""
        )
        with self._context.database.read() as session:
            for job, patient_id in session.execute(query.order_by(Job.due_at)).all():
                # The job of a study that cannot be read is marked failed once it is due.
                with suppress(ValueError, InputError):
                    if (study := _select_first_study(session, job, patient_id)).id == job.study_id:
                        patient_rows = session.execute(
                            incoming_studies.where(Study.patient_id == patient_id)
                        )
                        transfer_state = min(transfer_states[row.uid] for row in patient_rows)
                        lookup = study.get_job("lookup")
                        step = (
                            clock.get_monotonic_time() // _SPECULATION_INTERVAL_SECONDS
                            if transfer_state == TransferState.RECEIVING
                            else job.version
                        )
                        inputs = step, lookup and lookup.version, transfer_state
                        waiting_jobs[ClaimedJob(job, patient_id, transfer_state)] = inputs
        return waiting_jobs
