"""Checks typed events against a patient's record, and collects those that would change it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple, get_args

from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.event_log import EventLog
from agent.db.event_types import (
    DetailsChanged,
    FollowUpEvent,
    Outcome,
    PatientDetail,
    RiskFactor,
    RiskFactorsChanged,
)
from agent.db.models import Patient, Study
from agent.db.nodules import get_patient_nodules
from agent.db.studies import get_scan_day
from agent.dicom.patient_identity import PatientIdentity
from agent.reporting.text.events import format_event
from agent.screening.events.service import PendingEvent


class FieldChange(NamedTuple):
    """A line of a preview: what changes, and its old and new value as text."""

    label: str
    old: str
    new: str


@dataclass
class EventPlan:
    """The events that one form or one row would record. Building it writes nothing."""

    events: list[PendingEvent] = field(default_factory=list)
    changes: list[FieldChange] = field(default_factory=list)
    # A user must confirm each of these before the events are recorded.
    questions: list[str] = field(default_factory=list)

    def add_event(self, event: PendingEvent, *changes: FieldChange) -> None:
        """Add `event`, with the `changes` that the preview shows for it."""
        self.events.append(event)
        self.changes += changes

    def add_patient_values(
        self, patient: Patient, subject: int | PatientIdentity, values: dict[str, Any]
    ) -> None:
        """Add events about `subject` for those of `values` that differ from the row `patient`."""
        changed = {name: value for name, value in values.items() if value != getattr(patient, name)}
        self.changes += [
            FieldChange(name, format_event(getattr(patient, name)), format_event(value))
            for name, value in changed.items()
        ]
        if factors := {name: changed[name] for name in get_args(RiskFactor) if name in changed}:
            self.add_event(PendingEvent(RiskFactorsChanged(values=factors), subject))
        if details := {
            name: changed[name] and str(changed[name])
            for name in get_args(PatientDetail)
            if name in changed
        }:
            self.add_event(PendingEvent(DetailsChanged(values=details), subject))

    def add_outcome(
        self,
        session: Session,
        patient: Patient,
        outcome: Outcome,
        day: date,
        log: EventLog,
        studies: Sequence[Study],
    ) -> None:
        """Add `outcome`, and question a second cancer by one method or a date before all scans."""
        uid = outcome.tracking_uid
        replaced_text = ""
        for event, recorded in log.get_outcomes():
            if (event.occurred_on, recorded.tracking_uid) == (day, uid):
                replaced_text = format_event(recorded)
            elif _may_be_same_cancer(recorded, outcome):
                self.questions.append(
                    f"A cancer by {outcome.method} is already recorded for {event.occurred_on}. "
                    "To mend that one, correct or undo it."
                )
        label = f"Outcome of {day}"
        if uid:
            first_scan_day = min(map(get_scan_day, studies), default=day)
            if day < first_scan_day:
                self.questions.append(
                    f"The date lies before the patient's first scan, of {first_scan_day}."
                )
            nodules = get_patient_nodules(session, patient.id)
            label += f", nodule {next(row.number for row in nodules if row.tracking_uid == uid)}"
        self.add_event(
            PendingEvent(outcome, patient.id, occurred_on=day),
            FieldChange(label, replaced_text, format_event(outcome)),
        )

    def add_follow_up_event(
        self, config: Config, patient: Patient, event: FollowUpEvent, day: date
    ) -> None:
        """Add `event`, and question a loss to follow-up after too few contact attempts."""
        expected_count = config.screening.attempts_before_lost
        if event.reason == "lost" and patient.contact_attempts < expected_count:
            self.questions.append(
                f"Of {expected_count} expected attempts to reach the patient, "
                f"{patient.contact_attempts} are recorded."
            )
        self.add_event(
            PendingEvent(event, patient.id, occurred_on=day),
            FieldChange(f"Event of {day}", "", format_event(event)),
        )


def has_outcome(log: EventLog, outcome: Outcome, day: date) -> bool:
    """Return whether `outcome` on `day` is among the current outcomes of `log`."""
    return any(
        (event.occurred_on, recorded) == (day, outcome) for event, recorded in log.get_outcomes()
    )


def _may_be_same_cancer(first: Outcome, second: Outcome) -> bool:
    uids = {first.tracking_uid, second.tracking_uid} - {None}
    are_cancers = first.diagnosis == second.diagnosis == "cancer"
    return are_cancers and first.method == second.method and len(uids) <= 1
