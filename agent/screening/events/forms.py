"""Records the events of a form on a patient's page, and reverts events from there."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.context import AppContext
from agent.db.audit import record_event_audits
from agent.db.event_log import EventLog, load_event_log
from agent.db.event_types import CorrectablePayload, FinalCategorySet, FollowUpEvent
from agent.db.models import EventRecord, Patient
from agent.db.patients import resolve_merged_patient
from agent.db.studies import get_patient_studies
from agent.reporting.text.events import format_event
from agent.screening.events.field_parser import (
    parse_follow_up_event,
    parse_outcome,
    parse_patient_values,
    validate_appointment_date,
    validate_reversal_reason,
    validate_text,
)
from agent.screening.events.impact_preview import preview_impact
from agent.screening.events.plan import EventPlan, has_outcome
from agent.screening.events.service import hash_values, record_events, revert_events
from agent.tabular.rows import DateOrder, TextFields
from cadcore.errors import InputError


class StaleFormError(InputError):
    """An event was recorded for the patient after the form was opened."""


class UnconfirmedError(InputError):
    """The form has warnings that the user has not confirmed. They are the error's text."""

    def __init__(self, warnings: Sequence[str]) -> None:
        super().__init__(" ".join(warnings))


@dataclass(frozen=True)
class FormFields(TextFields):
    """The text fields of a web form, by name."""

    cells: Mapping[str, str]
    date_order: DateOrder | None = None
    inferred_date_orders: Mapping[str, DateOrder] = field(default_factory=dict)


@dataclass(frozen=True)
class FormSubmission:
    """The metadata that is submitted with a form on a patient's page."""

    actor: str
    idempotency_key: str = ""
    # The patient's latest event when the page was rendered: an optimistic lock.
    last_event_id: int | None = None
    # The text of the warnings that the user has read.
    confirmed: str = ""
    # The event that this submission reverts or corrects, and the reason.
    reverted_event_id: int | None = None
    reason: str = ""


def submit_patient_form(
    context: AppContext,
    patient_id: int,
    kind: str | None,
    cells: dict[str, str],
    form: FormSubmission,
) -> None:
    """Record the events in the fields `cells`, and revert `form.reverted_event_id` if it is set.

    `kind` is `events`, `risk-factors` or `outcomes`, or None to revert only. Every refusal is an
    `InputError`.
    """
    batch = None
    if form.idempotency_key:
        batch = hash_values(form.idempotency_key, form.actor, kind, cells, form.reverted_event_id)
    with context.database.write() as session:
        if batch and session.scalar(select(EventRecord.id).filter_by(batch=batch).limit(1)):
            return
        log = load_event_log(session, patient_id)
        _check_not_stale(log, form.last_event_id)
        reverted = _get_reverted_events(log, form)
        plan = EventPlan()
        if kind:
            patient = resolve_merged_patient(session, session.get_one(Patient, patient_id))
            plan = _build_plan(
                session, context.config, patient, kind, FormFields(cells), log, reverted
            )
            if not plan.events:
                raise InputError("that is already recorded, so nothing was changed")
        impact = preview_impact(session, context.config, plan.events, reverted).get(patient_id)
        payload = plan.events[0].payload if plan.events and not reverted else None
        if (
            impact
            and impact.changes_nothing
            and isinstance(payload, FollowUpEvent)
            and payload.event != "contacted"
        ):
            raise InputError(
                f"'{format_event(payload)}' on that date would change nothing for this patient"
            )
        warnings = [*plan.questions, *(impact.warnings if impact else ())]
        if warnings and form.confirmed != " ".join(warnings):
            raise UnconfirmedError(warnings)
        batch = batch or secrets.token_hex(8)
        events = record_events(session, context.config, plan.events, form.actor, batch=batch)
        record_event_audits(session, form.actor, f"recorded {kind}", events)
        revert_events(session, context.config, reverted, form.actor, form.reason, batch)
        record_event_audits(session, form.actor, "undid an entry", reverted)


def is_correctable(event: EventRecord) -> bool:
    """Return whether the patient's page may revert `event`. A radiologist's needs the study's page."""
    payload = event.payload
    return isinstance(payload, CorrectablePayload) or (
        isinstance(payload, FinalCategorySet) and payload.imported
    )


def _check_not_stale(log: EventLog, last_event_id: int | None) -> None:
    if last_event_id is not None and log.events and log.events[-1].id > last_event_id:
        raise StaleFormError(
            f"since you opened the page, {log.events[-1].author} has recorded something for this "
            "patient. The page is now up to date; check it, and send your entry again"
        )


def _get_reverted_events(log: EventLog, form: FormSubmission) -> list[EventRecord]:
    """Return the event that `form` reverts as a list of one, or an empty list."""
    event_id = form.reverted_event_id
    if event_id is None:
        return []
    validate_reversal_reason(form.reason)
    events = [
        event for event in log.get_active_events() if event.id == event_id and is_correctable(event)
    ]
    if not events:
        raise InputError(f"entry {event_id} was already undone, or is a radiologist's")
    return events


def _build_plan(
    session: Session,
    config: Config,
    patient: Patient,
    kind: str,
    fields: FormFields,
    log: EventLog,
    corrected_events: Sequence[EventRecord],
) -> EventPlan:
    validate_text(fields, fields.cells)
    plan, today = EventPlan(), config.get_today()
    if kind == "risk-factors":
        values = parse_patient_values(fields, today, patient.birth_date)
        plan.add_patient_values(patient, patient.id, values)
    elif kind == "outcomes":
        outcome, day = parse_outcome(session, fields, today, patient)
        log = EventLog(tuple(event for event in log.events if event not in corrected_events))
        if not has_outcome(log, outcome, day):
            studies = get_patient_studies(session, patient.id)
            plan.add_outcome(session, patient, outcome, day, log, studies)
    elif kind == "events":
        payload, day = parse_follow_up_event(fields, today, patient)
        validate_appointment_date(fields, payload, day, today)
        # A correction keeps the link to the HL7 order or the letter, which the form does not show.
        for corrected in (event.payload for event in corrected_events):
            if isinstance(corrected, FollowUpEvent) and corrected.event == payload.event:
                payload = payload.replace(order=corrected.order, letter=corrected.letter)
        plan.add_follow_up_event(config, patient, payload, day)
    else:
        raise InputError(f"kind={kind!r} must be events, risk-factors or outcomes")
    return plan
