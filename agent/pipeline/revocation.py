"""Decides which revisions are wrong, as opposed to outdated, from their study's present state."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.event_types import SignOff
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import EventRecord, Patient, Result, RevocationReason, Study
from agent.db.patients import resolve_merged_patient
from agent.db.studies import load_raw_findings, load_stored_headers
from agent.dicom.series_selection import partition_study_objects
from agent.reporting.text.reason_messages import format_reason

# These go into withdrawals and the audit trail, so they name no patient and no finding.
REVOCATION_TEXTS: dict[RevocationReason, str] = {
    "wrong_patient": "it was reported under the wrong patient",
    "images_removed": "its images were rejected or moved to another study",
    "wrong_prior": "it includes a scan that was rejected or is another patient's",
    "signature_reverted": "its signature was undone",
}


def find_revocation_reason(
    session: Session, config: Config, study: Study, result: Result
) -> RevocationReason | None:
    """Return why no destination may hold `result`, a revision of `study`, or None if one may."""
    if any(_is_other_patient(session, study, record_id) for record_id in _get_record_ids(result)):
        return "wrong_patient"
    findings = load_raw_findings(result.findings)
    # The one valid revision of a withdrawn study is the refusal that says so.
    if study.withdrawn and findings.get("refusal") != format_reason(study.ignore_reason):
        return "images_removed"
    if any(
        patient_id != study.patient_id or is_withdrawn
        for patient_id, is_withdrawn in _load_included_studies(session, result, findings)
    ):
        return "wrong_prior"
    # Without the hold, the unsigned revision that follows is the correction.
    if config.analysis.hold_for_review and _is_signature_reverted(session, study, result):
        return "signature_reverted"
    return None


def _get_record_ids(result: Result) -> set[int]:
    """Return the patient records that the objects of `result` name, its history PDFs included."""
    pdf_ids = (payload.sources["patient_id"] for payload in result.payloads if payload.sources)
    return set(filter(None, (result.patient_id, *pdf_ids)))


def _load_included_studies(
    session: Session, result: Result, findings: dict[str, Any]
) -> list[tuple[int, bool]]:
    """Return `patient_id` and `withdrawn` of each prior in `findings`, and each study in a history PDF."""
    prior_uids = [
        prior["study_uid"] for prior in findings.get("priors", ()) if not prior.get("unusable")
    ]
    source_ids = [
        int(key) for row in result.payloads if row.sources for key in row.sources["digests"]
    ]
    if not (prior_uids or source_ids):
        return []
    query = select(Study.patient_id, Study.withdrawn)
    rows = session.execute(query.where(Study.uid.in_(prior_uids) | Study.id.in_(source_ids)))
    return [(patient_id, is_withdrawn) for patient_id, is_withdrawn in rows]


def get_included_patient_ids(session: Session, result: Result) -> set[int]:
    """Return each patient record that `result` names, or of which it shows a study."""
    studies = _load_included_studies(session, result, load_raw_findings(result.findings))
    return _get_record_ids(result) | {patient_id for patient_id, _ in studies}


def _is_other_patient(session: Session, study: Study, patient_id: int) -> bool:
    """Return whether the record `patient_id` is neither the patient of `study` nor merged into it."""
    if patient_id == study.patient_id:
        return False
    patient = session.get(Patient, patient_id)
    return patient is None or resolve_merged_patient(session, patient).id != study.patient_id


def _is_signature_reverted(session: Session, study: Study, result: Result) -> bool:
    """Return whether `result` is signed, and each event that could be its signature is reverted."""
    if not result.is_signed:
        return False
    study_events = session.scalars(select(EventRecord).filter_by(study_id=study.id)).all()
    reverted_ids = {event.reverted_event_id for event in study_events}
    events = [event for event in study_events if isinstance(event.payload, SignOff)]
    if not any(event.id in reverted_ids for event in events):
        return False
    # The findings of a revision that 0.2.0 wrote may hold no signature.
    if signature := FINDINGS_SCHEMA.load(result.findings).signature:
        events = [
            event
            for event in events
            if datetime.fromtimestamp(event.recorded_at, UTC) == signature.at
        ]
    return bool(events) and all(event.id in reverted_ids for event in events)


def revoke_wrong_results(
    session: Session, config: Config, study: Study, results: Iterable[Result]
) -> list[Result]:
    """Revoke those of `results`, the revisions of `study`, that have become wrong. Return them."""
    revoked = []
    for result in results:
        if not result.revocation and (
            reason := find_revocation_reason(session, config, study, result)
        ):
            _revoke_result(session, config, study, result, reason)
            revoked.append(result)
    return revoked


def revoke_results_of_removed_series(
    session: Session, config: Config, study: Study, results: Sequence[Result]
) -> None:
    """Revoke those of `results` whose series has left `study`, while other images have remained.

    This loads all headers of `study`, so it is not part of `find_revocation_reason`.
    """
    if not results:
        return
    images = partition_study_objects(load_stored_headers(session, study)).images
    series_uids = {header.series.series_uid for header in images}
    for result in results:
        if series_uids and result.series_uid not in (None, *series_uids):
            _revoke_result(session, config, study, result, "images_removed")


def _revoke_result(
    session: Session, config: Config, study: Study, result: Result, reason: RevocationReason
) -> None:
    result.revocation = reason
    detail = f"revision {result.revision}, since {REVOCATION_TEXTS[reason]}"
    record_audit(session, config.node.ae_title, audit_actions.RESULT_REVOKED, study, detail)
