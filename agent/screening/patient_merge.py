"""Merges two patient records on request."""

from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.audit import record_audit
from agent.db.event_types import PatientMerge
from agent.db.models import Patient
from agent.db.patients import get_patient_identity, get_record_ids
from agent.screening.events.service import PendingEvent, record_events
from cadcore.errors import InputError


class MergeConflictError(InputError):
    """The records' demographics conflict, so the merge must be confirmed."""


def _describe_record(row: Patient) -> str:
    born = row.birth_date or "on an unknown day"
    return f"#{row.id} is {row.name or 'unnamed'}, {row.sex or 'sex unknown'}, born {born}"


def merge_records(
    session: Session, config: Config, source: Patient, target: Patient, author: str, confirmed: bool
) -> None:
    """Merge `source` into `target`. Raise `MergeConflictError` on a conflict, unless `confirmed`."""
    if source.merged_into is not None or source is target:
        raise InputError(f"record #{source.id} is already merged, or is the target itself")
    if len(get_record_ids(session, source.id)) > 1:
        raise InputError(f"other records are merged into #{source.id}; merge the other way round")
    if (
        conflicts := get_patient_identity(source).find_conflicts(get_patient_identity(target))
    ) and not confirmed:
        descriptions = "; ".join(map(_describe_record, (source, target)))
        raise MergeConflictError(f"the records differ in {' and '.join(conflicts)}: {descriptions}")
    record_events(
        session, config, [PendingEvent(PatientMerge(target_id=target.id), source.id)], author
    )
    record_audit(session, author, "merged", source.id, f"into patient {target.id}")
