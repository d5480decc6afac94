"""Writes the audit trail."""

from collections.abc import Iterable, Sequence

from sqlalchemy import insert, literal, select
from sqlalchemy.orm import Session

from agent.db.models import AuditRecord, AuditSubject, EventRecord, Study


def record_audit(
    session: Session,
    actor: str,
    action: str,
    subject: Study | int | None = None,
    detail: str = "",
    patient_ids: Iterable[int] = (),
) -> None:
    """Add an audit row.

    `subject` is a study or a patient's database ID. `patient_ids` are those in a list or an export.
    """
    subject_patient_id, study_id = (
        (subject.patient_id, subject.id) if isinstance(subject, Study) else (subject, None)
    )
    row = AuditRecord(
        actor=actor, action=action, patient_id=subject_patient_id, study_id=study_id, detail=detail
    )
    session.add(row)
    if included_ids := set(patient_ids):
        session.flush()
        rows = [{"patient_id": patient_id, "audit_id": row.id} for patient_id in included_ids]
        session.connection().execute(insert(AuditSubject), rows)


def record_study_audits(
    session: Session, actor: str, action: str, study_ids: Sequence[int]
) -> None:
    """Add an audit row for each of `study_ids`, in one statement."""
    rows = select(literal(actor), literal(action), Study.patient_id, Study.id)
    columns = ("actor", "action", "patient_id", "study_id")
    session.execute(insert(AuditRecord).from_select(columns, rows.where(Study.id.in_(study_ids))))


def record_event_audits(
    session: Session, actor: str, action: str, events: Sequence[EventRecord]
) -> None:
    """Add one audit row for each patient and each study that `events` are about."""
    for patient_id in sorted({event.patient_id for event in events if event.patient_id}):
        record_audit(session, actor, action, patient_id)
    for study_id in sorted({event.study_id for event in events if event.study_id}):
        record_audit(session, actor, action, session.get_one(Study, study_id))
