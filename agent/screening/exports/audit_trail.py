"""Queries and exports the audit trail, filtered by patient, user, action and date."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import Any

from sqlalchemy import Select, select, union
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.models import AuditRecord, AuditSubject, Patient
from agent.db.patients import (
    DATABASE_ID_PATTERN,
    find_patient,
    get_record_ids,
    resolve_merged_patient,
)

_BATCH_SIZE = 2000


@dataclass(frozen=True)
class AuditFilter:
    """Conditions on audit records. An empty or None field matches every record."""

    patient_id: int | None = None
    user: str = ""
    action: str = ""
    since: date | None = None
    until: date | None = None

    def build_query(self, context: AppContext, session: Session) -> Select[Any]:
        """Return a query for the matching records, including those of merged patient records."""
        query, time_zone = select(AuditRecord), context.config.node.time_zone
        if self.patient_id:
            patient = session.get(Patient, self.patient_id)
            record_ids = (
                get_record_ids(session, resolve_merged_patient(session, patient).id)
                if patient
                else [self.patient_id]
            )
            direct_matches = select(AuditRecord.id).where(AuditRecord.patient_id.in_(record_ids))
            bulk_matches = select(AuditSubject.audit_id).where(
                AuditSubject.patient_id.in_(record_ids)
            )
            query = query.where(AuditRecord.id.in_(union(direct_matches, bulk_matches)))
        if self.user:
            query = query.filter_by(actor=self.user)
        if self.action:
            query = query.filter_by(action=self.action)
        if self.since:
            query = query.where(AuditRecord.at >= _to_timestamp(self.since, time.min, time_zone))
        if self.until:
            query = query.where(AuditRecord.at <= _to_timestamp(self.until, time.max, time_zone))
        return query


def _to_timestamp(day: date, time_of_day: time, time_zone: Any) -> float:
    return datetime.combine(
        min(max(day, date(1971, 1, 1)), date(9000, 1, 1)), time_of_day, time_zone
    ).timestamp()


def resolve_patient_id(session: Session, reference: str) -> int:
    """Return the database ID for a Patient ID or `#number`, which may be of an erased patient."""
    return (
        int(reference[1:])
        if DATABASE_ID_PATTERN.fullmatch(reference)
        else find_patient(session, reference).id
    )


def iter_audit_rows(context: AppContext, audit_filter: AuditFilter) -> Iterator[Sequence[object]]:
    """Yield the header and the matching rows, with no transaction open between batches."""
    yield "time", "actor", "action", "patient", "study", "detail"
    last_id = 0
    while True:
        with context.database.read() as session:
            query = (
                audit_filter.build_query(context, session)
                .where(AuditRecord.id > last_id)
                .order_by(AuditRecord.id)
            )
            records = session.scalars(query.limit(_BATCH_SIZE)).all()
        if not records:
            return
        for record in records:
            last_id = record.id
            yield (
                datetime.fromtimestamp(record.at, UTC).isoformat(timespec="seconds"),
                record.actor,
                record.action,
                record.patient_id or audit_filter.patient_id,
                record.study_id,
                record.detail,
            )
