"""Finds and deletes a patient's objects and revisions in the studies of other patients."""

import shutil
from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.json_schemas import HEADER_SCHEMA
from agent.db.models import AuditRecord, Instance, Patient, PayloadRow, Result, Study
from agent.db.patients import get_patient_identity
from agent.db.studies import load_stored_headers, pack_headers
from agent.dicom.header import Header
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.series_selection import partition_study_objects
from agent.jobs.queue import get_later_studies, request_history_pdf, request_lookup
from agent.operations.erasure.unindexed_files import matches_any_identity
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA
from agent.pipeline.invalidation import (
    erase_revision,
    list_revision_identities,
    remove_study,
    requeue_corrected_studies,
)
from agent.pipeline.priors.backfill import queue_backfill_jobs
from agent.storage.file_store import FileStore


def list_misfiled_identities(session: Session, file_store: FileStore) -> set[PatientIdentity]:
    """Return a superset of the identities that are stored in another patient's study."""
    identities = {identity for _, identity in list_revision_identities(session, file_store)}
    identities.update(identity for _, identity in _list_non_image_identities(session))
    for study_id in _find_mixed_study_ids(session):
        study = session.get_one(Study, study_id)
        identities.update(header.series.patient for header in load_stored_headers(session, study))
    return identities


def find_misfiled_revisions(
    session: Session, file_store: FileStore, identities: Sequence[PatientIdentity]
) -> list[tuple[int, int]]:
    """Return the study ID and number of each wrong revision that names or shows one of `identities`.

    Call it before their records are deleted. SQLite may reissue the database ID of a result.
    """
    results = (
        session.get_one(Result, result_id)
        for result_id, identity in list_revision_identities(session, file_store)
        if matches_any_identity(identity, identities)
    )
    return sorted({(result.study_id, result.revision) for result in results})


def erase_misfiled_data(
    context: AppContext,
    identities: Sequence[PatientIdentity],
    known_revisions: Sequence[tuple[int, int]],
) -> bool:
    """Delete `known_revisions`, and whatever names one of `identities` in other patients' studies.

    Returns False if a revision remains, because a destination has yet to be sent its withdrawal.
    """
    file_store = context.file_store
    with context.database.read() as session:
        study_ids = _find_mixed_study_ids(session) | {
            study_id
            for study_id, identity in _list_non_image_identities(session)
            if matches_any_identity(identity, identities)
        }
        current_revisions = find_misfiled_revisions(session, file_store, identities)
    revisions: dict[int, list[int]] = {}
    for study_id, revision_number in (*known_revisions, *current_revisions):
        revisions.setdefault(study_id, []).append(revision_number)
    is_complete = True
    for study_id in sorted(study_ids | revisions.keys()):
        with context.database.write() as session:
            if study := session.get(Study, study_id):
                is_complete &= _erase_from_study(
                    context, session, study, identities, revisions.get(study_id, [])
                )
    return is_complete


def _find_mixed_study_ids(session: Session) -> set[int]:
    """Return the studies whose images may name, or may have named, more than one patient."""
    reassigned_ids = select(AuditRecord.study_id).filter_by(action=audit_actions.STUDY_REASSIGNED)
    # Rejected objects are stored, but not counted as foreign.
    rejecting_ids = select(Instance.study_id).filter_by(kind="rejection")
    query = select(Study.id).where(
        (Study.foreign_object_count > 0)
        | Study.id.in_(reassigned_ids)
        | Study.id.in_(rejecting_ids)
    )
    return set(session.scalars(query))


def _list_non_image_identities(session: Session) -> set[tuple[int, PatientIdentity]]:
    """Return the study and identity of each annotation, which joins its images whomever it names."""
    rows = session.execute(select(Instance.study_id, Instance.header).where(Instance.kind != "ct"))
    return {(study_id, HEADER_SCHEMA.load(header).series.patient) for study_id, header in rows}


def _erase_from_study(
    context: AppContext,
    session: Session,
    study: Study,
    identities: Sequence[PatientIdentity],
    revision_numbers: Sequence[int],
) -> bool:
    """Delete the objects of `identities` and the given revisions. Return whether none remains."""
    config = context.config
    patient = session.get_one(Patient, study.original_patient_id)
    if matches_any_identity(get_patient_identity(patient), identities):
        # The patient was sent again after the erasure, or this is another record with the same ID.
        return True
    results = select(Result.id).filter_by(study_id=study.id)
    outcomes = [
        erase_revision(session, config, context.file_store, result_id)
        for result_id in session.scalars(results.where(Result.revision.in_(revision_numbers))).all()
    ]
    headers = load_stored_headers(session, study)
    erased_uids = _select_erased_uids(headers, identities)
    remaining = partition_study_objects(
        header for header in headers if header.sop_uid not in erased_uids
    )
    has_erased_images = any(
        header.kind == "ct" and header.sop_uid in erased_uids for header in headers
    )
    has_erased_measurement = study.measured_study is not None and matches_any_identity(
        MEASURED_STUDY_SCHEMA.load(study.measured_study).series.patient, identities
    )
    if not remaining.images and (has_erased_images or has_erased_measurement):
        # The study has moved, but its corrected images have not arrived. It gets no tombstone.
        if all(outcomes):
            record_audit(session, config.node.ae_title, "erased", study, "1 misfiled study")
            if study.origin != "prior" and not study.withdrawn and config.get_peers("archive"):
                queue_backfill_jobs(session, "study", [study.uid], send=study.origin == "live")
            remove_study(session, config, study)
        return all(outcomes)
    if has_erased_measurement:
        study.measured_study = None
    if erased_uids:
        _delete_objects(context, session, study, headers, erased_uids)
        study.foreign_object_count = len(remaining.mismatched)
        if study.origin != "prior" and not study.withdrawn:
            # The archive may have corrected copies.
            request_lookup(config, study)
    has_deleted_files = _delete_unreferenced_files(session, context.file_store, study)
    # Requeuing also discards a run in progress, whose files have just been deleted.
    is_interrupted = has_deleted_files and study.has_pending_job("analysis")
    if (erased_uids or has_erased_measurement or is_interrupted) and (
        study.measured_study or study.findings_built_at or study.has_pending_job("analysis")
    ):
        requeue_corrected_studies(session, config, [study])
    if erased_uids:
        requeue_corrected_studies(
            session, config, get_later_studies(session, [study.patient_id], study)
        )
    if has_deleted_files and study.has_pending_job("history"):
        request_history_pdf(study, send=False)
    return all(outcomes)


def _select_erased_uids(
    headers: Sequence[Header], identities: Sequence[PatientIdentity]
) -> set[str]:
    """Return the objects of `identities`, and those that their rejection notes keep excluded."""
    erased = [
        header for header in headers if matches_any_identity(header.series.patient, identities)
    ]
    return {header.sop_uid for header in erased} | {
        uid
        for header in erased
        if header.kind == "rejection"
        for uid in header.referenced_instances
    }


def _delete_objects(
    context: AppContext, session: Session, study: Study, headers: Sequence[Header], uids: set[str]
) -> None:
    """Delete the rows, purged headers and caches of the objects `uids`, but not their files."""
    indexed_uids = set(session.scalars(select(Instance.uid).filter_by(study_id=study.id)))
    session.execute(delete(Instance).where(Instance.uid.in_(uids & indexed_uids)))
    if study.purged_headers:
        study.purged_headers = pack_headers(
            header for header in headers if header.kind == "ct" and header.sop_uid not in uids
        )
    file_store = context.file_store
    shutil.rmtree(file_store.get_cache_directory(study.uid), ignore_errors=True)
    shutil.rmtree(file_store.get_decoded_directory(study.uid), ignore_errors=True)


def _delete_unreferenced_files(session: Session, file_store: FileStore, study: Study) -> bool:
    """Delete the received and rendered files that have no row. Return whether there were any."""
    referenced_files = {
        *session.scalars(select(Instance.file).filter_by(study_id=study.id)),
        *session.scalars(select(PayloadRow.file).join(Result).filter_by(study_id=study.id)),
    }
    paths = [
        path
        for directory in (
            file_store.get_received_directory(study.uid),
            file_store.get_outbox_directory(study.uid),
        )
        for path in directory.rglob("*")
        if path.is_file() and file_store.get_relative_path(path) not in referenced_files
    ]
    for path in paths:
        path.unlink(missing_ok=True)
    return bool(paths)
