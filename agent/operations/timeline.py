"""The processing history and delivery state of a study, and turnaround times."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import groupby
from statistics import quantiles

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, joinedload

from agent.config import Config
from agent.db import audit_actions
from agent.db.models import AuditRecord, Job, PeerState, Result, Study
from agent.db.studies import get_latest_result
from agent.network.peers import build_destinations
from agent.pipeline.outbox import DELIVERED_STATES
from agent.runtime import clock
from agent.runtime.pluralize import format_count

STUDY_NOT_FOUND_TEXT = (
    "No study with that accession number has reached the node. Check that the PACS forwards it, "
    "and look in the log for a rejected association or a refused object."
)
_MAX_STUDIES = 10
_MAX_AUDIT_ROWS = 2000
_GROUPING_WINDOW_SECONDS = 300
_OUTCOME_TEXTS = {
    "ignored": "It is ignored",
    "failed": "It has failed",
    "refused": "It was refused",
}
_AUDIT_ACTION_TEXTS = {
    audit_actions.INSTANCES_RECEIVED: "Received from {actor}",
    audit_actions.INSTANCES_RETRIEVED: "Retrieved from {actor}",
    audit_actions.STUDY_RETRIED: "Retried by {actor}",
    audit_actions.STUDY_REPROCESSED: "Reprocessed by {actor}",
    audit_actions.STUDY_REASSIGNED: "Moved to another patient",
    audit_actions.RESULT_DELIVERED: "Delivered",
    audit_actions.RESULT_REVOKED: "Revoked",
    audit_actions.RESULT_RESENT: "Resent by {actor}",
    audit_actions.RESULT_REDIRECTED: "Redirected by {actor}",
    audit_actions.RESULT_DROPPED: "Dropped by {actor}",
}


@dataclass(frozen=True)
class StudyTimeline:
    """A study's current state as text (`answer`), and its events as (timestamp, text) in order."""

    study: Study
    answer: str
    events: Sequence[tuple[float, str]]


def find_timelines(session: Session, config: Config, identifier: str) -> list[StudyTimeline]:
    """Return the timelines for an accession number, a Study Instance UID or a database ID (`#12`)."""
    identifier = identifier.strip()
    condition: ColumnElement[bool] = Study.accession.in_((identifier, identifier.upper())) | (
        Study.uid == identifier
    )
    if identifier[:1] == "#" and identifier[1:].isdecimal() and len(identifier) < 10:
        condition = Study.id == int(identifier[1:])
    studies = session.scalars(
        select(Study).where(condition).order_by(Study.id.desc()).limit(_MAX_STUDIES)
    ).all()
    return [
        StudyTimeline(
            study,
            " ".join(_describe_study_state(session, config, study)),
            sorted(_iter_timeline_events(session, study), key=lambda event: event[0]),
        )
        for study in studies
        if identifier
    ]


def _iter_timeline_events(session: Session, study: Study) -> Iterator[tuple[float, str]]:
    yield study.received_at, f"The first object came from {study.sender}"
    for timestamp, description in (
        (study.last_image_at, "The last image came"),
        (study.priors_queried_at, "The archives were last asked for priors"),
        (study.findings_built_at, "It was last analysed"),
        (study.purged_at, "Its images were purged"),
    ):
        if timestamp:
            yield timestamp, description
    for result in session.scalars(select(Result).filter_by(study_id=study.id)):
        suffix = ", signed" if result.is_signed else ""
        yield result.at, f"Revision {result.revision} was made{suffix}"
    # Filter by patient first, since that column is indexed.
    audit_query = select(AuditRecord).where(
        AuditRecord.patient_id.in_((study.patient_id, study.original_patient_id))
    )
    audit_query = audit_query.filter_by(study_id=study.id).where(
        AuditRecord.action.in_(_AUDIT_ACTION_TEXTS)
    )
    records = session.scalars(audit_query.order_by(AuditRecord.id).limit(_MAX_AUDIT_ROWS))
    # A scan is indexed in many batches, which are shown as one event.
    for (action, actor, _), group in groupby(
        records, lambda record: (record.action, record.actor, record.at // _GROUPING_WINDOW_SECONDS)
    ):
        group_records = list(group)
        details = [record.detail for record in group_records if record.detail]
        if action in (audit_actions.INSTANCES_RECEIVED, audit_actions.INSTANCES_RETRIEVED):
            details = [
                format_count(
                    sum(int(re.sub(r"\D", "", detail) or 0) for detail in details), "object"
                )
            ]
        text = _AUDIT_ACTION_TEXTS[action].format(actor=actor)
        yield group_records[-1].at, f"{text}: {', '.join(details)}" if details else text


def _describe_study_state(session: Session, config: Config, study: Study) -> Iterator[str]:
    result = get_latest_result(session, study)
    lookup = study.get_job("lookup")
    analysis = study.get_job("analysis")
    if study.state in _OUTCOME_TEXTS:
        yield f"{_OUTCOME_TEXTS[study.state]}: {study.reason}."
        if study.state == "failed":
            yield "Retry it."
    elif study.state == "prior":
        yield "It came only as a prior, and those get no result. Send it, or reprocess it."
    elif analysis and analysis.due_at:
        yield f"Its analysis waits or runs, at {analysis.state}{analysis.error and f' ({analysis.error})'}."
    elif study.state == "waiting":
        yield f"It waits: {study.reason}."
    elif result is None:
        yield "It was analysed, and has no annotation to report on."
        yield "A result follows a reader's annotation or signature."
    if lookup and lookup.due_at:
        yield f"The archives have not yet answered about its priors{lookup.error and f' ({lookup.error})'}."
    if result and result.revocation:
        yield f"Revision {result.revision} is revoked, and is being withdrawn wherever it was sent."
    elif result:
        yield from _describe_deliveries(session, config, study, result)


def _describe_deliveries(
    session: Session, config: Config, study: Study, result: Result
) -> Iterator[str]:
    deliveries: dict[str, list[Job]] = {
        destination.name: [] for destination in build_destinations(config)
    }
    configured_names, revision = set(deliveries), f"Revision {result.revision}"
    for job in session.scalars(
        select(Job).filter_by(study_id=study.id, kind="delivery").options(joinedload(Job.payload))
    ):
        if job.payload and job.payload.result_id == result.id:
            deliveries.setdefault(str(job.destination), []).append(job)
    if config.node.silent or not deliveries:
        yield (
            "The node is in silent mode." if config.node.silent else "The node has no destination."
        )
    for name, jobs in deliveries.items():
        states = {job.state for job in jobs} - set(DELIVERED_STATES)
        peer = session.get(PeerState, name)
        error = next((job.error for job in jobs if job.error), peer.store_error if peer else "")
        if not jobs:
            yield f"{revision} was not queued for {name}, as with an old study or in silent mode. Resend it."
        elif not states:
            yield f"{revision} has reached {name}."
        elif "held" in states:
            yield f"{revision} is held from {name} until a radiologist signs it."
        elif "pending" not in states:
            yield f"{revision} was dropped for {name}."
        elif name not in configured_names:
            yield f"{revision} waits for {name}: it is no longer a destination."
        elif peer and peer.paused:
            yield f"{revision} waits for {name}: it is paused."
        elif error:
            yield f"{revision} waits for {name}: {error}."
        else:
            yield f"{revision} waits for {name}."


@dataclass(frozen=True)
class Turnaround:
    """The turnaround times of the studies whose first result was made on `day`."""

    day: date
    study_count: int
    median_seconds: float
    p90_seconds: float


def compute_turnaround(session: Session, config: Config, days: int = 30) -> list[Turnaround]:
    """Return the turnaround for each of the last `days` days.

    It is the time from a live study's last image or annotation before its first result, to that result.
    """
    zone, since = config.node.time_zone, clock.get_time() - timedelta(days).total_seconds()
    last_input_at = select(func.max(AuditRecord.at)).where(
        AuditRecord.patient_id == Study.patient_id,
        AuditRecord.study_id == Study.id,
        AuditRecord.action.not_in((audit_actions.RESULT_DELIVERED, audit_actions.STUDY_FETCHED))
        & ~AuditRecord.action.startswith(audit_actions.VIEW_PREFIX),
        AuditRecord.at <= Study.first_result_at,
    )
    query = select(Study.first_result_at, last_input_at.scalar_subquery()).where(
        Study.received_at > since, Study.origin == "live"
    )
    durations_by_day = defaultdict(list)
    for result_at, input_at in session.execute(query):
        if result_at and input_at:
            durations_by_day[datetime.fromtimestamp(result_at, zone).date()].append(
                result_at - input_at
            )
    rows = []
    for day, durations in sorted(durations_by_day.items()):
        # The list is doubled because `quantiles` needs at least two values.
        deciles = quantiles(durations * 2, n=10, method="inclusive")
        rows.append(Turnaround(day, len(durations), deciles[4], deciles[8]))
    return rows
