"""Enqueues, cancels and selects jobs. Pipeline steps enqueue jobs here and never call each other."""

from collections.abc import Collection, Sequence
from itertools import chain

from sqlalchemy import Select, bindparam, case, select, update
from sqlalchemy.orm import Session, selectinload

from agent.config import Config
from agent.db.database import Database
from agent.db.models import Job, JobType, PeerState, Study
from agent.db.studies import get_studies_by_patient, get_study_sort_key, is_recent
from agent.jobs.state_machine import (
    STATE_TIMEOUT_SECONDS,
    AnalysisChange,
    apply_job_event,
    create_job,
)
from agent.runtime import clock
from cadcore.analysis.clinical_context import PriorSearchResult
from cadcore.reasons import make_reason

# Added to the priority of backfill and reprocessing. The rest is the scan date's ordinal, negated.
_BULK_PRIORITY_OFFSET = 10**7
IS_LIVE = Job.priority <= 0
_DUE_JOB_QUERY = (
    select(Job.id).filter_by(kind=bindparam("kind")).where(Job.due_at <= bindparam("now")).limit(1)
)


def has_due_job(database: Database, job_type: JobType) -> bool:
    """Return whether a job of `job_type` is due, by a prebuilt query that is cheap enough to poll."""
    with database.engine.connect() as connection:
        return (
            connection.scalar(_DUE_JOB_QUERY, {"kind": job_type, "now": clock.get_time()})
            is not None
        )


def select_due_jobs(job_type: JobType) -> Select[Job, int]:
    """Return a query for the due jobs of `job_type`, each with its patient's database ID."""
    query = select(Job, Study.patient_id).join(Study, Study.id == Job.study_id)
    return query.where(Job.kind == job_type, Job.due_at <= clock.get_time())


def get_current_job(session: Session, claimed_job: Job) -> Job | None:
    """Reload `claimed_job`, or return None if it is stale: changed or deleted since it was read."""
    job = session.get(Job, claimed_job.id)
    if job is None or (job.study_id, job.version) != (claimed_job.study_id, claimed_job.version):
        return None
    return job


def reset_future_timestamps(session: Session, max_delay_seconds: float) -> None:
    """Reset timestamps that lie in the future because the clock was set back.

    Jobs that are due more than `max_delay_seconds` from now become due immediately.
    """
    now = clock.get_time()
    future_jobs = session.scalars(select(Job).where(Job.due_at > now + max_delay_seconds)).all()
    for job in future_jobs:
        job.due_at, job.deadline = now, now + STATE_TIMEOUT_SECONDS[job.state]
    session.execute(update(PeerState).where(PeerState.next_at > now).values(next_at=now))
    affected_studies = select(Study).where(
        (Study.received_at > now) | Study.id.in_([job.study_id for job in future_jobs][:2000])
    )
    for study in session.scalars(affected_studies).all():
        for name in ("received_at", "last_image_at", "priors_queried_at"):
            setattr(study, name, getattr(study, name) and min(getattr(study, name), now))


def _ensure_job(study: Study, job_type: JobType) -> Job:
    """Return the job of `job_type` for `study`, created if needed, with its priority updated."""
    if (job := study.get_job(job_type)) is None:
        study.jobs.append(job := create_job(job_type, send=False))
    # Lower values run first: live studies before bulk ones, and then the newest.
    date_ordinal = study.acquired.toordinal() if study.acquired else 0
    job.priority = (0 if study.origin == "live" else _BULK_PRIORITY_OFFSET) - date_ordinal
    return job


def request_analysis(
    config: Config, study: Study, change: AnalysisChange, send: bool, delay_seconds: float = 0
) -> None:
    """Queue an analysis of `study` in `delay_seconds`, unless it was only retrieved as a prior.

    With `send`, its result is delivered.
    """
    if study.origin != "prior":
        job = _ensure_job(study, "analysis")
        job.send = job.send or send
        apply_job_event(
            job,
            change,
            delay_seconds,
            is_bulk=not (send and study.origin == "live") and not is_recent(config, study),
        )


def request_reprocessing(config: Config, study: Study, send: bool) -> None:
    """Queue a new measurement of `study` behind the live studies, unless one is already pending."""
    was_pending = study.has_pending_job("analysis")
    request_analysis(config, study, "remeasure", send)
    if (job := study.get_job("analysis")) and not was_pending and job.priority <= 0:
        job.priority += _BULK_PRIORITY_OFFSET


def request_bulk_reprocessing(
    session: Session, study_ids: Collection[int], send: bool
) -> Sequence[int]:
    """Queue the reprocessing of many old studies in one statement.

    Only studies whose analysis is idle are queued. Returns their database IDs.
    """
    template = create_job("analysis")
    apply_job_event(template, "remeasure", is_bulk=True)
    idle_jobs = (
        update(Job).filter_by(kind="analysis", state="idle").where(Job.study_id.in_(study_ids))
    )
    statement = idle_jobs.values(
        {
            name: getattr(template, name)
            for name in ("state", "due_at", "deadline", "attempts", "error")
        }
    ).values(
        version=Job.version + 1,
        send=Job.send | send,
        priority=case((IS_LIVE, Job.priority + _BULK_PRIORITY_OFFSET), else_=Job.priority),
    )
    return session.connection().scalars(statement.returning(Job.study_id)).all()


def request_lookup(config: Config, study: Study) -> None:
    """Queue a query for the priors of `study`, if an archive is configured."""
    if config.get_peers("archive"):
        apply_job_event(_ensure_job(study, "lookup"), "requested")
        if study.priors_queried_at is None:
            search = study.prior_search or PriorSearchResult()
            study.prior_search = search.replace(unchecked=make_reason("archive_late"))


def request_history_pdf(study: Study, send: bool) -> None:
    """Queue the history PDF of `study`. With `send`, it is delivered even if its revision is not."""
    job = _ensure_job(study, "history")
    job.send = job.send or send
    apply_job_event(job, "requested")


def cancel_job(study: Study, job_type: JobType) -> None:
    """Cancel the job of `job_type` for `study`, if there is one."""
    if job := study.get_job(job_type):
        apply_job_event(job, "cancelled")


def get_later_studies(
    session: Session, patient_ids: Collection[int], after: Study | None = None
) -> list[Study]:
    """Return the patients' studies that may have `after` as a prior, or all of them without `after`."""
    studies = get_studies_by_patient(session, patient_ids, selectinload(Study.jobs))
    return [
        study
        for study in chain.from_iterable(studies.values())
        if after is None
        or (
            study is not after
            and (study.acquired is None or get_study_sort_key(study) >= get_study_sort_key(after))
        )
    ]


def requeue_studies(
    config: Config, studies: Collection[Study], change: AnalysisChange, send: bool = False
) -> None:
    """Queue an analysis of `studies`, because an input of their results has changed.

    Recent studies are resent and, with `send`, so is every live study that has had a result.
    """
    delay_seconds = config.analysis.debounce_seconds if change == "remeasure" and not send else 0
    for study in studies:
        is_resend_requested = send and study.origin == "live" and study.first_result_at is not None
        request_analysis(
            config, study, change, is_resend_requested or is_recent(config, study), delay_seconds
        )
