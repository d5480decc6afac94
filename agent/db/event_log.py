"""Reads the append-only log of user events."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.db.batch_queries import iter_batches, query_grouped_by
from agent.db.event_types import ExaminationInterpreted, FinalCategorySet, Outcome, ScanDateSet
from agent.db.models import EventRecord, Patient, Study
from cadcore.interpretations import ExaminationInterpretation

C = TypeVar("C")


@dataclass(frozen=True)
class EventLog:
    """A patient's events in recorded order, including those of merged records and of studies."""

    events: tuple[EventRecord, ...]

    def get_active_events(self) -> list[EventRecord]:
        """Return the events that are neither reverted nor reversals."""
        reverted_ids = {event.reverted_event_id for event in self.events}
        return [
            event
            for event in self.events
            if event.id not in reverted_ids and event.reverted_event_id is None
        ]

    def iter_events(self, payload_type: type[C]) -> Iterator[tuple[EventRecord, C]]:
        """Yield each active event whose payload is a `payload_type`, with that payload."""
        return (
            (event, event.payload)
            for event in self.get_active_events()
            if isinstance(event.payload, payload_type)
        )

    def get_stated_scan_date(self, study_id: int) -> date | None:
        """Return the scan date that a user last stated for `study_id`, or None."""
        days = [
            payload.day
            for event, payload in self.iter_events(ScanDateSet)
            if event.study_id == study_id
        ]
        return days[-1] if days else None

    def get_final_categories(self) -> dict[int | None, FinalCategorySet]:
        """Return the latest final category by study ID."""
        return {event.study_id: final for event, final in self.iter_events(FinalCategorySet)}

    def get_interpretations(self) -> dict[int | None, ExaminationInterpretation]:
        """Return the latest examination interpretation by study ID."""
        return {
            event.study_id: payload.interpretation
            for event, payload in self.iter_events(ExaminationInterpreted)
        }

    def get_outcomes(self) -> list[tuple[EventRecord, Outcome]]:
        """Return the outcomes, oldest first. The last one for a nodule and date replaces the others."""
        latest = {
            (outcome.tracking_uid, event.occurred_on): (event, outcome)
            for event, outcome in self.iter_events(Outcome)
        }
        return sorted(latest.values(), key=lambda pair: pair[0].occurred_on)


def load_event_log(session: Session, patient_id: int) -> EventLog:
    """Load the event log of one patient."""
    return load_event_logs(session, [patient_id])[patient_id]


def load_event_logs(session: Session, patient_ids: Collection[int]) -> dict[int, EventLog]:
    """Load the event log of each of `patient_ids`, in a few queries."""
    merged = query_grouped_by(session, select(Patient), Patient.merged_into, patient_ids)
    record_ids = {
        patient_id: [patient_id, *(row.id for row in merged[patient_id])]
        for patient_id in patient_ids
    }
    by_record = query_grouped_by(
        session, select(EventRecord), EventRecord.patient_id, set(chain(*record_ids.values()))
    )
    events = {
        patient_id: [event for record_id in ids for event in by_record[record_id]]
        for patient_id, ids in record_ids.items()
    }
    for batch in iter_batches(patient_ids):
        query = (
            select(Study.patient_id, EventRecord)
            .join(EventRecord)
            .where(Study.patient_id.in_(batch))
        )
        rows: Iterable[Any] = session.execute(query)
        for patient_id, event in rows:
            events[patient_id].append(event)
    return {
        patient_id: EventLog(tuple(sorted(patient_events, key=lambda event: event.id)))
        for patient_id, patient_events in events.items()
    }
