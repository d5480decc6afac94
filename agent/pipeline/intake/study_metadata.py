"""Derives a study's patient, date and purpose from its own images, and from no other object."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.event_log import load_event_log
from agent.db.models import Patient, Study
from agent.db.patients import find_or_add_patient, get_patient_identity
from agent.db.studies import load_stored_headers
from agent.dicom.dates import resolve_scan_date
from agent.dicom.header import Header
from agent.dicom.series_selection import partition_study_objects
from agent.dicom.stack_builder import is_axial_slice, list_slices
from agent.jobs.queue import cancel_job, request_lookup
from agent.pipeline.invalidation import move_study, withdraw_study
from agent.pipeline.purpose import classify_purpose, match_purpose_rule
from agent.runtime import clock
from cadcore.errors import InputError
from cadcore.reasons import make_reason

_MAX_DUPLICATE_COUNT = 5


def update_study_metadata(
    session: Session,
    config: Config,
    study: Study,
    new_headers: Sequence[Header],
    sender: str,
    is_live: bool,
) -> None:
    """Update `study` after `new_headers` were indexed. A resend with a corrected patient moves it."""
    original_patient = session.get_one(Patient, study.original_patient_id)
    is_new_study = study.last_image_at is None
    if images := [header for header in new_headers if header.kind == "ct"]:
        study.last_image_at, study.purged_at = clock.get_time(), None
        study.has_no_lungs = study.withdrawn = False
    known_identity, issuer = get_patient_identity(original_patient), config.get_issuer(sender)
    # In the common case, more slices of the same patient, the stored headers need not be loaded.
    is_continuation = not (is_new_study or study.foreign_object_count) and all(
        header.kind != "rejection"
        and header.series.patient.apply_default_issuer(issuer) == known_identity
        for header in new_headers
    )
    contents = partition_study_objects(
        images if is_continuation else load_stored_headers(session, study)
    )
    if not is_continuation:
        study.foreign_object_count = len(contents.mismatched)
        if study.last_image_at and not contents.images and not study.withdrawn:
            withdraw_study(session, config, study, make_reason("images_rejected"))
    if not contents.images or (
        is_continuation and not any(map(is_axial_slice, list_slices(contents.images[:1])))
    ):
        return
    series = contents.images[-1].series
    if images and (
        series.patient.has_valid_id
        or (known_identity.id, known_identity.name) != (series.patient.id, series.patient.name)
    ):
        patient = find_or_add_patient(session, config, series.patient, sender, rename=is_live)
        if patient is not original_patient:
            record_audit(
                session,
                sender,
                audit_actions.STUDY_REASSIGNED,
                study,
                f"from patient {original_patient.id}",
            )
            move_study(session, config, study, patient)
    stated_date = (
        None
        if is_new_study
        else load_event_log(session, study.patient_id).get_stated_scan_date(study.id)
    )
    study.acquired = resolve_scan_date(contents.images, config.get_today(), stated_date).acquired
    study.study_date, study.accession = series.study_date, series.accession
    study.scanner = ", ".join(filter(None, (series.station, series.scanner_model)))[:100] or sender
    study.description = series.description or series.series_description
    for ct_series in {
        header.series.series_uid: header.series
        for header in contents.matching
        if header.kind == "ct"
    }.values():
        study.ruled_purpose = match_purpose_rule(config, ct_series, sender) or study.ruled_purpose
    if study.ruled_purpose == "ignore":
        study.ignore_reason = make_reason("configuration_rule")
        cancel_job(study, "analysis")
    elif study.findings_built_at is None:
        # The findings stage decides, but a study that fails before it must not enrol its patient.
        study.purpose = classify_purpose(
            series, stated_purpose=None, rule_purpose=study.ruled_purpose, is_enrolled=False
        ).purpose
    if is_new_study and is_live and study.acquired:
        _request_duplicate_lookups(session, config, study)


def _request_duplicate_lookups(session: Session, config: Config, study: Study) -> None:
    """Query the archive about other patients' studies of this time, which `study` may be a resend of."""
    duplicates = select(Study.id).filter_by(
        acquired=study.acquired, ignore_reason=None, origin="live"
    )
    duplicates = duplicates.where(Study.patient_id != study.patient_id).order_by(Study.id.desc())
    for duplicate_id in session.scalars(duplicates.limit(_MAX_DUPLICATE_COUNT)).all():
        # A corrupt row of another patient must not fail the indexing of `study`.
        with suppress(ValueError, InputError):
            duplicate = session.get_one(Study, duplicate_id)
            if duplicate.expected_images and not duplicate.has_pending_job("lookup"):
                request_lookup(config, duplicate)
