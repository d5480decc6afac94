"""Matches a message's PID segment to a patient (clinical rule 1), and records its events."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.audit import record_audit
from agent.db.event_types import EventPayload
from agent.db.models import EventRecord, Patient, Study
from agent.db.patients import find_matching_patient, get_patient_identity
from agent.dicom.patient_identity import SEXES, PatientIdentity
from agent.network.hl7.message import NULL_VALUE, Segment
from agent.screening.events.service import PendingEvent, record_events, revert_events

# Other kinds of number, such as an insurer's, could equal someone else's Patient ID.
_RECORD_NUMBER_TYPES = ("", "MR", "MRN", "PI", "PT")
_MAX_ID_COUNT = 50


class NeedsReviewError(Exception):
    """The message cannot be applied automatically. The error's text is shown to the reviewer."""


@dataclass(frozen=True)
class MessageContext:
    """The transaction, author and batch of the events that one message records."""

    session: Session
    config: Config
    author: str
    batch: str

    def record_event(self, pending: PendingEvent) -> None:
        """Record and audit one event."""
        for event in record_events(
            self.session, self.config, [pending], self.author, batch=self.batch
        ):
            self._record_audit(f"recorded {event.kind.replace('_', ' ')}", event)

    def record_patient_event(self, patient: Patient, payload: EventPayload) -> None:
        """Record and audit an event of today about `patient`."""
        self.record_event(PendingEvent(payload, patient.id))

    def revert_events(self, events: list[EventRecord], reason: str) -> None:
        """Revert and audit `events`."""
        revert_events(self.session, self.config, events, self.author, reason, self.batch)
        for event in events:
            self._record_audit("undid an entry", event)

    def _record_audit(self, action: str, event: EventRecord) -> None:
        study = event.study_id and self.session.get_one(Study, event.study_id)
        record_audit(self.session, self.author, action, study or event.patient_id)


def strip_null_value(text: str) -> str:
    """Return `text`, or an empty string if it is the HL7 null value."""
    return "" if text == NULL_VALUE else text


def parse_identities(
    config: Config, id_segment: Segment, field: int, pid: Segment
) -> list[PatientIdentity]:
    """Return the demographics of `pid` with each record number in `field` of `id_segment`."""
    listener = config.hl7.listener
    issuer = config.node.issuer if listener is None or listener.issuer is None else listener.issuer
    # DICOM has the prefix before the suffix.
    name = "^".join(
        strip_null_value(pid.get_text(5, component))[:64] for component in (1, 2, 3, 5, 4)
    ).rstrip("^")
    identity = PatientIdentity(
        name=name, birth_date=pid.get_date(7), sex=SEXES.get(pid.get_text(8).upper()[:1])
    )
    identities = (
        identity.replace(
            id=strip_null_value(id_segment.get_text(field, 1, repetition)),
            issuer=id_segment.get_text(field, 4, repetition) or issuer,
        )
        for repetition in id_segment.get_repetitions(field)[:_MAX_ID_COUNT]
        if id_segment.get_text(field, 5, repetition).upper() in _RECORD_NUMBER_TYPES
    )
    return [candidate for candidate in identities if candidate.has_valid_id]


@dataclass(frozen=True)
class PatientMatch:
    """A patient record that has one of the message's record numbers."""

    record: Patient
    identity: PatientIdentity
    # Why the record may not be that of `identity`. Empty if they match.
    conflict: str = ""


def match_identities(session: Session, identities: list[PatientIdentity]) -> PatientMatch | None:
    """Return the best match for `identities`, or None if the node does not follow that patient."""
    matches, conflicts = [], []
    for identity in identities:
        query = select(Patient).filter_by(external_id=identity.id).order_by(Patient.id)
        rows = [
            row for row in session.scalars(query) if get_patient_identity(row).has_same_id(identity)
        ]
        if row := find_matching_patient(rows, identity):
            matches.append(PatientMatch(row, identity))
        elif rows:
            differences = " and ".join(get_patient_identity(rows[0]).find_differences(identity))
            conflict = (
                f"It has this patient's ID, but another {differences}"
                if differences
                else "Several patients have its ID"
            )
            conflicts.append(PatientMatch(rows[0], identity, conflict))
    if len({match.record.merged_into or match.record.id for match in matches}) > 1:
        return PatientMatch(
            matches[0].record, matches[0].identity, "Its IDs belong to several patients"
        )
    return next(iter(matches or conflicts), None)
