"""Transaction hooks that recompute the follow-up status of the patients that a write changed."""

from itertools import chain
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import PassiveFlag, Session
from sqlalchemy.orm.attributes import get_history

from agent.config import Config
from agent.db.batch_queries import iter_batches
from agent.db.models import EventRecord, Job, Patient, Study
from agent.screening.follow_up.projection import update_follow_up_statuses

_STUDY_INPUT_COLUMNS = (
    *("patient_id", "acquired", "study_date", "purpose", "origin"),
    *("ignore_reason", "findings_built_at", "category_raised_at", "foreign_object_count"),
)


def track_changes(session: Session) -> None:
    """Record in `session.info` the patients and studies that a flush has changed."""
    patient_ids, study_ids = (
        session.info.setdefault(key, set()) for key in ("patients", "studies")
    )
    for row in chain(session.new, session.dirty):
        if isinstance(row, Study) and (
            _get_changed_values(row, *_STUDY_INPUT_COLUMNS) or _has_first_image(row)
        ):
            patient_ids |= {row.patient_id, *_get_changed_values(row, "patient_id")}
        elif isinstance(row, Patient) and (
            row in session.new or _get_changed_values(row, "merged_into", "birth_date")
        ):
            patient_ids |= {row.id, *_get_changed_values(row, "merged_into")}
        elif isinstance(row, EventRecord):
            patient_ids |= {row.patient_id}
            study_ids |= {row.study_id}
        elif isinstance(row, Job) and (
            {"failed", "held"} & {*_get_changed_values(row, "state")}
            or (row.kind == "analysis" and any(_get_changed_values(row, "error")))
        ):
            study_ids.add(row.study_id)


def mark_patient_changed(session: Session, patient_id: int) -> None:
    """Request an update of `patient_id` at the commit, for a change that no tracked row shows."""
    session.info.setdefault("patients", set()).add(patient_id)


def _get_changed_values(row: object, *names: str) -> list[Any]:
    """Return the old and the new values of those of the attributes `names` that have changed."""
    histories = (get_history(row, name, PassiveFlag.PASSIVE_NO_INITIALIZE) for name in names)
    return [value for history in histories for value in (*history.added, *history.deleted)]


def _has_first_image(study: Study) -> bool:
    return None in _get_changed_values(study, "last_image_at")


def update_changed_patients(session: Session, config: Config) -> None:
    """Recompute the derived state of the tracked patients. It runs before each commit."""
    session.flush()
    patient_ids: set[int | None] = session.info.pop("patients", set())
    for batch in iter_batches(session.info.pop("studies", set()) - {None}):
        patient_ids.update(session.scalars(select(Study.patient_id).where(Study.id.in_(batch))))
    # An event of a merged record applies to the patient that it was merged into.
    for merged in iter_batches(set(patient_ids)):
        patient_ids.update(
            session.scalars(select(Patient.merged_into).where(Patient.id.in_(merged)))
        )
    update_follow_up_statuses(
        session, [patient_id for patient_id in patient_ids if patient_id], config
    )
