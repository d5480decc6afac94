"""A dry run of the follow-up status, with events that are not yet recorded or reverted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.event_log import EventLog, load_event_logs
from agent.db.event_types import FinalCategorySet, FollowUpEvent, Outcome
from agent.db.models import EventRecord, Patient, Study
from agent.db.studies import get_scan_day, get_studies_by_patient
from agent.reporting.text.findings import format_next_action
from agent.runtime import clock
from agent.runtime.pluralize import format_count
from agent.screening.events.service import PendingEvent
from agent.screening.follow_up.inputs import build_pathway_inputs
from cadcore.guidelines.follow_up import FollowUpStatus, compute_follow_up_status


class ImpactPreview(NamedTuple):
    """The effect of some events on one patient's follow-up status."""

    # One for each follow-up that is postponed or closed.
    warnings: list[str]
    changes_nothing: bool


def preview_impact(
    session: Session,
    config: Config,
    pending_events: Sequence[PendingEvent],
    reverted_events: Sequence[EventRecord] = (),
) -> dict[int, ImpactPreview]:
    """Return by patient ID the effect of recording `pending_events` and of `reverted_events`."""
    added: dict[int, list[EventRecord]] = defaultdict(list)
    # The IDs sort after those of all recorded events.
    for event_id, event in enumerate(pending_events, 2**40):
        if isinstance(event.payload, FollowUpEvent | Outcome | FinalCategorySet):
            record = EventRecord(
                id=event_id,
                study_id=event.study_id,
                payload=event.payload,
                recorded_at=clock.get_time(),
            )
            record.occurred_on = event.occurred_on or config.get_today()
            added[get_event_patient_id(session, event)].append(record)
    patient_ids = {*added, *(get_event_patient_id(session, event) for event in reverted_events)}
    reverted_ids = {event.id for event in reverted_events}
    logs = load_event_logs(session, patient_ids)
    studies = get_studies_by_patient(session, patient_ids)
    results = {}
    for patient_id in patient_ids:
        remaining = [record for record in logs[patient_id].events if record.id not in reverted_ids]
        before, after = (
            _compute_status(studies[patient_id], log, config)
            for log in (logs[patient_id], EventLog((*remaining, *added[patient_id])))
        )
        warnings = [*_iter_status_warnings(before, after)]
        warnings += [
            text
            for record in added[patient_id]
            for text in _iter_outcome_warnings(record, before, studies[patient_id])
        ]
        results[patient_id] = ImpactPreview(
            warnings, _get_comparison_key(before) == _get_comparison_key(after)
        )
    return results


def get_event_patient_id(session: Session, event: PendingEvent | EventRecord) -> int:
    """Return the database ID of the surviving patient that `event` is about."""
    if event.study_id:
        return session.get_one(Study, event.study_id).patient_id
    patient_id = event.patient if isinstance(event, PendingEvent) else event.patient_id
    assert isinstance(patient_id, int)
    return session.get_one(Patient, patient_id).merged_into or patient_id


def _compute_status(studies: Sequence[Study], log: EventLog, config: Config) -> FollowUpStatus:
    exams, events = build_pathway_inputs(studies, log, config)
    return compute_follow_up_status(list(exams.values()), events, config.get_today())


def _get_comparison_key(status: FollowUpStatus) -> object:
    action = status.next_action
    return (
        action and (action.due, action.action),
        status.exit,
        status.scheduled_for,
        status.finding_due,
    )


def _iter_status_warnings(before: FollowUpStatus, after: FollowUpStatus) -> Iterator[str]:
    old_action, new_action = before.next_action, after.next_action
    if old_action and (new_action is None or (old_action.work_up and not new_action.work_up)):
        replacement = (
            f" Next is, by {new_action.due}: {format_next_action(new_action)}."
            if new_action
            else ""
        )
        yield (
            f"It closes what is due by {old_action.due}: "
            f"{format_next_action(old_action)}.{replacement}"
        )
    elif old_action and new_action and new_action.due > old_action.due:
        yield (
            f"It moves the due date from {old_action.due} to {new_action.due}: "
            f"{format_next_action(new_action)}."
        )
    if before.finding_due and not after.finding_due:
        yield "It closes the follow-up of a significant finding."


def _iter_outcome_warnings(
    event: EventRecord, before: FollowUpStatus, studies: Sequence[Study]
) -> Iterator[str]:
    """Yield the effects of an outcome that appear only once the findings are rebuilt."""
    if not isinstance(outcome := event.payload, Outcome):
        return
    action = before.next_action
    later_scan_count = sum(get_scan_day(study) > event.occurred_on for study in studies)
    if outcome.diagnosis == "cancer" and later_scan_count:
        scans = format_count(later_scan_count, "scan")
        yield f"It takes the category and probability from {scans} after {event.occurred_on}."
    if (
        outcome.diagnosis == "benign"
        and action
        and (action.work_up or action.category not in ("1", "2"))
    ):
        yield "A benign nodule needs no early scan or work-up from then on."
