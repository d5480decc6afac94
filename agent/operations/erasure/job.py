"""The erasure job, and the functions that enqueue it and run it immediately.

The job's arguments record its progress:

1. What to erase: a `patient_id` or `study_id` (database IDs), identities that are `unregistered`,
   or the `erasure_times` of the tombstones that a restore must apply.
2. The `identities` and `revisions` that may remain in other patients' studies.
3. Nothing, so that no identifier is left when the SQLite files are cleaned.
"""

import logging
import secrets
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.models import Job, Patient, Study
from agent.db.patients import get_patient_identity, get_record_ids, resolve_merged_patient
from agent.dicom.patient_identity import PatientIdentity, split_search_terms
from agent.jobs.runner import enqueue_job, lock_job_type, run_job
from agent.operations.erasure.misfiled_data import (
    erase_misfiled_data,
    find_misfiled_revisions,
    list_misfiled_identities,
)
from agent.operations.erasure.sqlite_remnants import remove_sqlite_remnants
from agent.operations.erasure.unindexed_files import (
    delete_unindexed_files,
    list_unindexed_series,
)
from agent.pipeline.invalidation import remove_study
from agent.pipeline.priors.backfill import delete_backfill_jobs
from agent.runtime import clock
from agent.screening.imports.queue import drain_import_queue
from agent.storage.file_store import hash_uid
from agent.storage.tombstones import Tombstones, add_tombstones, hash_patient, load_tombstones

log = logging.getLogger(__name__)

_WITHDRAWAL_POLL_SECONDS = 60


def erase_patient(context: AppContext, patient: Patient, actor: str) -> int:
    """Erase `patient` and all records merged with it. Return the study count."""
    with context.database.read() as session:
        records, study_uids = _load_patient_records(session, patient.id)
    search_texts = [*study_uids, *_list_identifiers([*map(get_patient_identity, records)])]
    arguments = {"patient_id": patient.id, "actor": actor}
    _run_erasure(context, f"patient {patient.id}", arguments, search_texts)
    return len(study_uids)


def erase_study(context: AppContext, study: Study, actor: str) -> None:
    """Erase `study`, and requeue the studies that were compared with it."""
    _run_erasure(context, f"study {study.id}", {"study_id": study.id, "actor": actor}, [study.uid])


def find_unregistered_identities(context: AppContext, external_id: str) -> list[PatientIdentity]:
    """Return the identities in stored data that have the Patient ID `external_id`, if no record has."""
    with context.database.read() as session:
        if session.scalar(select(Patient.id).filter_by(external_id=external_id).limit(1)):
            return []
    return [
        identity
        for identity in _list_stored_identities(context)
        if identity.has_valid_id and identity.id == external_id
    ]


def erase_identities(
    context: AppContext, identities: Sequence[PatientIdentity], actor: str
) -> None:
    """Erase the data of `identities`, which have no patient record."""
    arguments = {"unregistered": _dump_identities(identities), "actor": actor}
    _run_erasure(
        context, f"misfiled {secrets.token_hex(4)}", arguments, _list_identifiers(identities)
    )


def has_pending_erasure(context: AppContext) -> bool:
    """Return whether any erasure job is incomplete."""
    with context.database.read() as session:
        return session.scalar(select(Job.id).filter_by(kind="erasure").limit(1)) is not None


def enqueue_restored_erasures(session: Session, tombstones: Tombstones, actor: str) -> None:
    """Queue the erasure of what `tombstones` match. They must be in the data directory's file."""
    if tombstones:
        # The times select the tombstones without putting their unkeyed hashes into the database.
        arguments = {"erasure_times": sorted(set(tombstones.values())), "actor": actor}
        enqueue_job(session, "erasure", f"restore {secrets.token_hex(4)}", arguments)


def find_erased_records(session: Session, tombstones: Tombstones) -> tuple[set[int], set[int]]:
    """Return the database IDs of the patients, and of other patients' studies, in `tombstones`."""
    patient_ids = {
        # Erasing a record erases those that are merged with it.
        resolve_merged_patient(session, patient).id
        for patient in session.scalars(select(Patient)).all()
        if hash_patient(get_patient_identity(patient)) in tombstones
    }
    studies = session.execute(select(Study.id, Study.uid, Study.patient_id))
    return patient_ids, {
        study_id
        for study_id, uid, patient_id in studies
        if hash_uid(uid) in tombstones and patient_id not in patient_ids
    }


def _run_erasure(
    context: AppContext, key: str, arguments: dict[str, Any], search_texts: Sequence[str]
) -> None:
    with lock_job_type(context, "erasure"):
        with context.database.write() as session:
            job = enqueue_job(session, "erasure", key, arguments)
        run_job(context, job, partial(run_erasure_job, search_texts=search_texts))


def run_erasure_job(
    context: AppContext, job: Job, search_texts: Sequence[str] | None = None
) -> float | None:
    """Run the remaining steps of `job`. Return a delay while a withdrawal needs the patient's ID.

    `search_texts` is passed to `remove_sqlite_remnants`.
    """
    arguments = job.arguments or {}
    if "erasure_times" in arguments:
        _enqueue_matching_erasures(context, job, **arguments)
    elif "study_id" in arguments:
        _delete_study(context, job, **arguments)
    elif "patient_id" in arguments:
        arguments = _delete_patient(context, job, **arguments)
    elif "unregistered" in arguments:
        arguments = _delete_unregistered_patient(context, job, **arguments)
    if "identities" in arguments:
        identities = _load_identities(arguments["identities"])
        if not erase_misfiled_data(context, identities, arguments["revisions"]):
            return _WITHDRAWAL_POLL_SECONDS
        with context.database.write() as session:
            _save_arguments(session, job, {})
    # An operation that is using one of these fails, and can be repeated.
    for directory in context.file_store.list_scratch_directories():
        shutil.rmtree(directory, ignore_errors=True)
    remove_sqlite_remnants(context, search_texts)
    return None


def _save_arguments(session: Session, job: Job, arguments: dict[str, Any]) -> dict[str, Any]:
    session.get_one(Job, job.id).arguments = arguments
    return arguments


def _delete_patient(context: AppContext, job: Job, patient_id: int, actor: str) -> dict[str, Any]:
    """Delete the patient's records and studies, and return the job's next arguments."""
    drain_import_queue(context)
    with context.database.write() as session:
        records, study_uids = _load_patient_records(session, patient_id)
        if not records:
            return _save_arguments(session, job, {})
        record_ids = [record.id for record in records]
        identities = [get_patient_identity(record) for record in records]
        valid_identities = [identity for identity in identities if identity.has_valid_id]
        # Delete the files first: after an interruption, the rows still identify them.
        _delete_files(context, session, study_uids, valid_identities)
        arguments = _build_misfiled_arguments(context, session, valid_identities)
        session.execute(delete(Patient).where(Patient.id.in_(record_ids)))
        record_audit(session, actor, "erased", record_ids[0], f"{len(study_uids)} studies")
        return _save_arguments(session, job, arguments)


def _delete_unregistered_patient(
    context: AppContext, job: Job, unregistered: list[str], actor: str
) -> dict[str, Any]:
    identities = _load_identities(unregistered)
    with context.database.write() as session:
        _delete_files(context, session, [], identities)
        record_audit(session, actor, "erased", detail="misfiled data")
        return _save_arguments(
            session, job, _build_misfiled_arguments(context, session, identities)
        )


def _build_misfiled_arguments(
    context: AppContext, session: Session, identities: Sequence[PatientIdentity]
) -> dict[str, Any]:
    return {
        "identities": _dump_identities(identities),
        "revisions": find_misfiled_revisions(session, context.file_store, identities),
    }


def _delete_study(context: AppContext, job: Job, study_id: int, actor: str) -> None:
    with context.database.write() as session:
        if study := session.get(Study, study_id):
            _delete_files(context, session, [study.uid], [])
            record_audit(session, actor, "erased", study, "1 study")
            remove_study(session, context.config, study)
        _save_arguments(session, job, {})


def _delete_files(
    context: AppContext,
    session: Session,
    study_uids: Collection[str],
    identities: Sequence[PatientIdentity],
) -> None:
    """Delete the files of `study_uids` and `identities`, and prevent their retrieval."""
    _record_tombstones(context, [*map(hash_uid, study_uids), *map(hash_patient, identities)])
    delete_unindexed_files(session, context.file_store, study_uids, identities)
    for uid in study_uids:
        context.file_store.remove_study(uid)
    delete_backfill_jobs(session, study_uids, [identity.id for identity in identities])


def _enqueue_matching_erasures(
    context: AppContext, job: Job, erasure_times: list[float], actor: str
) -> None:
    """Queue an erasure of each patient and study whose tombstone has one of `erasure_times`."""
    drain_import_queue(context)
    tombstones = {
        digest: erased_at
        for digest, erased_at in load_tombstones(context.file_store).items()
        if erased_at in erasure_times
    }
    identities = [
        identity
        for identity in _list_stored_identities(context)
        if identity.has_valid_id and hash_patient(identity) in tombstones
    ]
    with context.database.write() as session:
        unindexed_uids = {
            series.study_uid
            for series in list_unindexed_series(context.file_store)
            if hash_uid(series.study_uid) in tombstones
        }
        delete_unindexed_files(session, context.file_store, unindexed_uids, [])
        patient_ids, study_ids = find_erased_records(session, tombstones)
        for subject, record_ids in (("patient", patient_ids), ("study", study_ids)):
            for record_id in sorted(record_ids):
                arguments = {f"{subject}_id": record_id, "actor": actor}
                enqueue_job(session, "erasure", f"{subject} {record_id}", arguments)
        if identities:
            arguments = {"unregistered": _dump_identities(identities), "actor": actor}
            enqueue_job(session, "erasure", f"misfiled {job.id}", arguments)
        _save_arguments(session, job, {})


def _load_patient_records(session: Session, patient_id: int) -> tuple[list[Patient], Sequence[str]]:
    """Return the records that are merged with `patient_id`, the survivor first, and their study UIDs."""
    if (patient := session.get(Patient, patient_id)) is None:
        return [], []
    record_ids = get_record_ids(session, resolve_merged_patient(session, patient).id)
    study_uids = session.scalars(select(Study.uid).where(Study.patient_id.in_(record_ids))).all()
    return [session.get_one(Patient, record_id) for record_id in record_ids], study_uids


def _list_stored_identities(context: AppContext) -> list[PatientIdentity]:
    """Return the identities in the data that is not indexed under its own patient."""
    with context.database.read() as session:
        identities = list_misfiled_identities(session, context.file_store)
    identities |= {series.patient for series in list_unindexed_series(context.file_store)}
    return sorted(identities, key=str)


def _list_identifiers(identities: Sequence[PatientIdentity]) -> list[str]:
    return [
        text
        for identity in identities
        for text in (identity.id, identity.name, " ".join(split_search_terms(identity.name)))
    ]


def _dump_identities(identities: Sequence[PatientIdentity]) -> list[str]:
    return [identity.model_dump_json() for identity in identities]


def _load_identities(stored: Sequence[str]) -> list[PatientIdentity]:
    return [PatientIdentity.model_validate_json(text) for text in stored]


def _record_tombstones(context: AppContext, digests: Sequence[str]) -> None:
    """Record `digests`, also in the backup directory, which survives the loss of the data directory."""
    file_store = context.file_store
    known = load_tombstones(file_store)
    # A repeated erasure must be the later one, even if the clock was set back since the first.
    tombstones = {digest: max(clock.get_time(), known.get(digest, 0) + 1) for digest in digests}
    add_tombstones(file_store, tombstones)
    if context.config.backup:
        try:
            add_tombstones(file_store, tombstones, context.config.backup.directory)
        except OSError as error:
            log.warning(
                "The erasure reaches the backup directory with the next backup: %s", error.strerror
            )
