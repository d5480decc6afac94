"""Retrieves a patient's priors when a scan is ordered, before it arrives."""

import logging
from collections.abc import Sequence
from datetime import date

from sqlalchemy import select, update

from agent.context import AppContext
from agent.db.models import Patient, Study
from agent.network.interfaces import Archive
from agent.pipeline.priors.query import PriorQuery
from agent.pipeline.priors.retrieve import RetrievalSink
from agent.runtime import clock

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 3600


def prefetch_priors(context: AppContext, inbox: RetrievalSink, archives: Sequence[Archive]) -> None:
    """Retrieve the priors of the next due patient. A failure is retried until the appointment.

    This only saves time: the scan's own lookup retrieves whatever is missing, or raises an alarm.
    """
    due_patients = select(Patient).where(Patient.priors_due_at <= clock.get_time())
    with context.database.read() as session:
        patient = session.scalar(due_patients.order_by(Patient.priors_due_at).limit(1))
    if patient is None or context.is_low_on_disk:
        return
    is_upcoming = (patient.scheduled_for or date.min) >= context.config.get_today()
    retry_at = clock.get_time() + _RETRY_DELAY_SECONDS if is_upcoming else None
    # The retry is scheduled first, so that an exception neither blocks other patients nor loops.
    _reschedule_prefetch(context, patient.id, patient.priors_due_at, retry_at)
    ordered_study = Study(uid="", patient_id=patient.merged_into or patient.id)
    (query := PriorQuery(context, inbox, archives, ordered_study)).run()
    if query.failures:
        log.warning(
            "The priors of patient %d were not prefetched: %s", patient.id, query.failures[0]
        )
    elif retry_at:
        _reschedule_prefetch(context, patient.id, retry_at, None)


def _reschedule_prefetch(
    context: AppContext, patient_id: int, expected_due_at: float | None, due_at: float | None
) -> None:
    """Set `priors_due_at` to `due_at`, unless a new order has changed it from `expected_due_at`."""
    statement = update(Patient).filter_by(id=patient_id, priors_due_at=expected_due_at)
    with context.database.write() as session:
        session.execute(statement.values(priors_due_at=due_at))
