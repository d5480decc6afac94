"""Applies `analysis.hold_for_review` to documents that are downloaded or written to a file."""

from typing import Any

from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.models import Patient, Study
from agent.db.studies import get_latest_result, get_patient_studies, load_findings
from agent.screening.exports.fhir import build_fhir_bundle
from agent.screening.history import PatientHistory, load_patient_history
from cadcore.errors import InputError

WITHHELD_NEXT_STEP = (
    "The next step is left out, since an examination has not been released by a radiologist."
)


class HeldResultError(InputError):
    """The requested document would hold findings that await a signature."""


def load_released_history(session: Session, config: Config, patient: Patient) -> PatientHistory:
    """Return the history of `patient` without the findings that are held for review."""
    return load_patient_history(session, patient, only_signed=config.analysis.hold_for_review)


def build_released_bundle(session: Session, config: Config, study: Study) -> dict[str, Any]:
    """Return the FHIR bundle of `study`.

    Raises `HeldResultError` if its findings are held for review, and `InputError` if it has none.
    """
    if (findings := load_findings(study)) is None:
        raise InputError(f"study {study.id} has not been analysed")
    held_ids = [
        candidate.id
        for candidate in (study, *get_patient_studies(session, study.patient_id))
        if config.analysis.hold_for_review and candidate.has_unsigned_findings
    ]
    if study.id in held_ids:
        raise HeldResultError(
            f"study {study.id} is not signed, and analysis.hold_for_review is true"
        )
    result = get_latest_result(session, study)
    return build_fhir_bundle(study, findings, result, include_status=not held_ids)
