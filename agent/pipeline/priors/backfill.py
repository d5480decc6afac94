"""Backfill: retrieves old studies from the archives, at a limited rate and in the configured hours.

A job's key is its kind and its value: `day:` and an ISO date, `patient:` and a Patient ID, or
`study:` and a Study Instance UID. The first two are searches, which queue jobs of the third kind.
"""

import logging
from collections.abc import Collection, Sequence
from datetime import date
from typing import Literal

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.batch_queries import query_grouped_by
from agent.db.models import Job
from agent.jobs.queue import get_current_job, has_due_job
from agent.jobs.state_machine import BULK_TIMEOUT_SECONDS, apply_job_event, create_job
from agent.network.interfaces import Archive, PeerError
from agent.pipeline.priors.discovered_studies import (
    find_local_study,
    is_erased_study,
    is_screening_study,
    retrieve_and_enqueue,
)
from agent.pipeline.priors.retrieve import RetrievalSink
from agent.runtime import clock

log = logging.getLogger(__name__)

BackfillKind = Literal["day", "patient", "study"]
IS_BACKFILL = Job.kind == "backfill"
# The studies that one search has found are retrieved before the next search.
_STUDY_PRIORITY = 0
_SEARCH_PRIORITY = 1
# After a failure no job runs for this long, so a failing archive is not asked once for each job.
_FAILURE_PAUSE_SECONDS = 60
_DEADLINE_STEP_SECONDS = 86_400


def queue_backfill_jobs(
    session: Session, kind: BackfillKind, values: Collection[str], send: bool
) -> None:
    """Queue a job for each of `values`: ISO dates, Patient IDs or study UIDs, according to `kind`.

    A job that is already queued becomes due. With `send`, results are delivered.
    """
    keys = [f"{kind}:{value}" for value in dict.fromkeys(values)]
    queued_jobs = query_grouped_by(session, select(Job).where(IS_BACKFILL), Job.key, keys)
    priority = _STUDY_PRIORITY if kind == "study" else _SEARCH_PRIORITY
    for key in keys:
        (job,) = queued_jobs[key] or [create_job("backfill", key=key, priority=priority)]
        job.send, job.deadline = send or bool(job.send), None
        apply_job_event(job, "requested", is_bulk=True)
        session.add(job)


def count_backfill_jobs(session: Session) -> dict[str, int]:
    """Return the number of jobs under the keys `study` and `search`, omitting a count of zero."""
    query = select(Job.priority, func.count()).where(IS_BACKFILL).group_by(Job.priority)
    return {
        "study" if priority == _STUDY_PRIORITY else "search": job_count
        for priority, job_count in session.execute(query)
    }


def delete_backfill_jobs(
    session: Session, study_uids: Collection[str], patient_ids: Collection[str]
) -> None:
    """Delete the jobs that name one of `study_uids` or `patient_ids`."""
    keys = [
        *(f"study:{study_uid}" for study_uid in study_uids),
        *(f"patient:{patient_id}" for patient_id in patient_ids),
    ]
    session.execute(delete(Job).where(IS_BACKFILL, Job.key.in_(keys)))


class BackfillHandler:
    """Runs backfill jobs against `archives`."""

    def __init__(
        self, context: AppContext, inbox: RetrievalSink, archives: Sequence[Archive]
    ) -> None:
        self._context, self._inbox, self._archives = context, inbox, archives
        self._study_interval_seconds = 3600 / context.config.backfill.studies_per_hour
        self._next_run_at = 0.0

    def may_run(self) -> bool:
        """Return whether the hour, the rate and the disk allow a job, and no analysis is due."""
        start, end = self._context.config.backfill.hours
        now = self._context.config.get_datetime().time()
        is_within_hours = start <= now < end if start < end else not end <= now < start
        # No delay is longer than this, unless the clock was set back.
        max_delay_seconds = max(_FAILURE_PAUSE_SECONDS, self._study_interval_seconds)
        is_delayed = 0 < self._next_run_at - clock.get_time() <= max_delay_seconds
        return (
            bool(self._archives)
            and is_within_hours
            and not (is_delayed or self._context.is_low_on_disk)
            and not has_due_job(self._context.database, "analysis")
        )

    def run_job(self, context: AppContext, job: Job) -> None:
        """Retrieve the study that `job` names, or queue the studies that its search finds."""
        kind, _, value = str(job.key).partition(":")
        study_uids = []
        try:
            if kind == "study":
                self._retrieve_study(value, job.send)
            else:
                study_uids = self._find_study_uids(kind, value)
        except PeerError:
            self._next_run_at = clock.get_time() + _FAILURE_PAUSE_SECONDS
            raise
        with context.database.write() as session:
            # It may have been cancelled meanwhile.
            if get_current_job(session, job):
                queue_backfill_jobs(session, "study", study_uids, job.send)
            # A backfill may take months, so a waiting job is late only if no other job succeeds.
            deadline = clock.get_time() + BULK_TIMEOUT_SECONDS
            session.connection().execute(
                update(Job)
                .where(IS_BACKFILL, Job.state == "queued")
                .where(Job.deadline < deadline - _DEADLINE_STEP_SECONDS)
                .values(deadline=deadline)
            )

    def _retrieve_study(self, study_uid: str, send: bool) -> None:
        study = find_local_study(self._context, study_uid)
        if study and study.origin != "prior" and study.findings_built_at and not send:
            return
        self._next_run_at = clock.get_time() + self._study_interval_seconds
        for archive in self._archives:
            for match in archive.find_studies(study_uid=study_uid):
                if match.uid == study_uid:
                    retrieve_and_enqueue(
                        self._context, self._inbox, archive, match, "backfill", send
                    )
                    return
        log.warning("Backfill skips a study that the archives no longer list")

    def _find_study_uids(self, kind: str, value: str) -> list[str]:
        """Return the studies of the day or the patient `value`, oldest first."""
        if kind == "day":
            day = date.fromisoformat(value)
            matches = [
                match
                for archive in self._archives
                for match in archive.find_studies(days=(day, day))
                if is_screening_study(self._context.config, match)
            ]
        else:
            matches = [
                match
                for archive in self._archives
                for match in archive.find_studies(patient_id=value)
                if match.patient.id == value and match.may_contain_ct
            ]
        matches.sort(key=lambda match: str(match.date))
        return [match.uid for match in matches if not is_erased_study(self._context, match)]
