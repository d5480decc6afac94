"""Moves a record's studies and nodules to the patient that it is merged into, or back."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.models import Patient, Study
from agent.db.nodules import move_nodules
from agent.jobs.queue import get_later_studies
from agent.pipeline.invalidation import requeue_corrected_studies


def reassign_studies(
    session: Session, config: Config, source: Patient, target_id: int | None
) -> None:
    """Move the studies of `source` to `target_id`, or back to `source` if that is None.

    The row of `source` stays, with its events, so that the merge can be reverted.
    """
    old_patient_id, new_patient_id = source.merged_into or source.id, target_id or source.id
    source.merged_into = target_id
    studies = session.scalars(select(Study).filter_by(original_patient_id=source.id)).all()
    for study in studies:
        study.patient_id = new_patient_id
    move_nodules(session, old_patient_id, new_patient_id, {study.id for study in studies})
    affected = get_later_studies(session, [old_patient_id, new_patient_id])
    for study in affected:
        study.priors_queried_at = None
    requeue_corrected_studies(session, config, affected)
