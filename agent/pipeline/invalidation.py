"""Requeues the affected studies when a study is reassigned, withdrawn, removed or redated."""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.event_log import load_event_log
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import EventRecord, Job, NoduleRow, Patient, PayloadRow, Result, Study
from agent.db.nodules import move_nodules
from agent.db.patients import get_patient_identity, resolve_merged_patient
from agent.db.studies import is_recent, load_stored_headers
from agent.dicom.dates import resolve_scan_date
from agent.dicom.header import read_dataset
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.series_selection import partition_study_objects
from agent.jobs.queue import cancel_job, get_later_studies, request_analysis
from agent.network.hl7.retraction import parse_patient_identity
from agent.pipeline.outbox import is_withdrawal, load_deliveries, reconcile_deliveries
from agent.pipeline.revocation import get_included_patient_ids
from agent.screening.follow_up.change_tracking import mark_patient_changed
from agent.storage.file_store import FileStore
from cadcore.findings import Findings
from cadcore.reasons import Reason


def requeue_corrected_studies(session: Session, config: Config, studies: Iterable[Study]) -> None:
    """Queue a new measurement of `studies`, whose results may be wrong.

    A result that is already known to be wrong is withdrawn now, without waiting for a worker.
    The new revision is sent if the study is recent or, whatever its age, has had a delivery.
    """
    for study in studies:
        delivery_id = session.scalar(
            select(Job.id).filter_by(study_id=study.id, kind="delivery").limit(1)
        )
        send = delivery_id is not None or is_recent(config, study)
        request_analysis(config, study, "remeasure", send, config.analysis.debounce_seconds)
        reconcile_deliveries(session, config, study)


def move_study(session: Session, config: Config, study: Study, patient: Patient) -> None:
    """Reassign `study` and its nodules to `patient`, and requeue the studies of both patients."""
    previous_patient_id, original_patient_id = study.patient_id, study.original_patient_id
    study.original_patient_id = patient.id
    study.patient_id = resolve_merged_patient(session, patient).id
    if study.patient_id == previous_patient_id:
        return
    move_nodules(session, previous_patient_id, study.patient_id, [study.id])
    study.priors_queried_at = study.prior_search = None
    cancel_job(study, "lookup")
    requeue_corrected_studies(
        session, config, get_later_studies(session, [previous_patient_id, study.patient_id])
    )
    # An ignored study is not requeued, and may have had a result.
    reconcile_deliveries(session, config, study)
    # Delete the original patient record if nothing references it: a misfiled object created it.
    session.execute(
        delete(Patient).where(
            Patient.id == original_patient_id,
            Patient.merged_into.is_(None),
            ~exists().where(Study.patient_id == original_patient_id),
            ~exists().where(EventRecord.patient_id == original_patient_id),
            ~exists().where(NoduleRow.patient_id == original_patient_id),
            ~select(Patient.id).filter_by(merged_into=original_patient_id).correlate(None).exists(),
        )
    )


def withdraw_study(session: Session, config: Config, study: Study, reason: Reason) -> None:
    """Exclude `study` for `reason`, and replace any result of it with one that gives the reason."""
    study.withdrawn, study.ignore_reason = True, reason
    cancel_job(study, "lookup")
    requeue_corrected_studies(
        session, config, [study, *get_later_studies(session, [study.patient_id], study)]
    )
    # The history PDF of an earlier study may show it too.
    for remaining_study in get_later_studies(session, [study.patient_id]):
        reconcile_deliveries(session, config, remaining_study)


def remove_study(session: Session, config: Config, study: Study) -> None:
    """Delete the rows and files of `study`, and requeue the studies that had it as a prior."""
    later_studies = get_later_studies(session, [study.patient_id], study)
    FileStore(config.data_dir).remove_study(study.uid)
    for affected_study in later_studies:
        affected_study.priors_queried_at = None
    requeue_corrected_studies(session, config, later_studies)
    session.flush()
    mark_patient_changed(session, study.patient_id)
    session.execute(delete(Study).filter_by(id=study.id))


def recompute_scan_date(session: Session, config: Config, study: Study) -> None:
    """Resolve the date of `study` again, after a user has set it or reverted that event."""
    stated_date = load_event_log(session, study.patient_id).get_stated_scan_date(study.id)
    images = partition_study_objects(load_stored_headers(session, study)).images
    study.acquired = resolve_scan_date(images, config.get_today(), stated_date).acquired
    affected_studies = get_later_studies(session, [study.patient_id])
    for affected_study in affected_studies:
        affected_study.priors_queried_at = None
    requeue_corrected_studies(session, config, affected_studies)


def list_revision_identities(
    session: Session, file_store: FileStore
) -> list[tuple[int, PatientIdentity]]:
    """Return the ID of each revision that holds data of another patient than its study's, with that patient.

    A revision may be listed several times, and with its study's own patient too.
    """
    query = select(Result).join(Study, Study.id == Result.study_id)
    is_suspect = Result.revocation.is_not(None) | (Result.patient_id != Study.original_patient_id)
    pairs = []
    for result in session.scalars(query.where(is_suspect)).all():
        records = select(Patient).where(Patient.id.in_(get_included_patient_ids(session, result)))
        identities = [get_patient_identity(record) for record in session.scalars(records)]
        # A record that only a misfiled study had is deleted, so the files are the only source.
        identities += filter(None, (_read_identity(file_store, row) for row in result.payloads))
        pairs += [(result.id, identity) for identity in dict.fromkeys(identities)]
    return pairs


def _read_identity(file_store: FileStore, row: PayloadRow) -> PatientIdentity | None:
    # pydicom raises many types of exception for a damaged file.
    with suppress(Exception):
        content = (file_store.root / row.file).read_bytes()
        if row.sop_uid:
            return PatientIdentity.from_dataset(read_dataset(content))
        return parse_patient_identity(content)
    return None


def erase_revision(session: Session, config: Config, file_store: FileStore, result_id: int) -> bool:
    """Delete the files and findings of a wrong revision, once it has been withdrawn. It is idempotent.

    Returns False while a withdrawal is pending, unless the node is in silent mode. The row stays,
    so that its revision number is not issued again.
    """
    if (result := session.get(Result, result_id)) is None:
        return True
    study = session.get_one(Study, result.study_id)
    reconcile_deliveries(session, config, study)
    if not result.revocation:
        result.revocation = "wrong_patient"
        requeue_corrected_studies(session, config, [study])
    withdrawals = [
        delivery
        for delivery in filter(is_withdrawal, load_deliveries(session, study))
        if delivery.arguments == {"revision": result.revision}
    ]
    if not config.node.silent and any(job.state == "pending" for job in withdrawals):
        return False
    for row in result.payloads:
        (file_store.root / row.file).unlink(missing_ok=True)
    acquired = FINDINGS_SCHEMA.load(result.findings).acquired
    result.findings = FINDINGS_SCHEMA.dump(
        Findings(study_uid=study.uid, acquired=acquired, refusal="this revision was erased")
    )
    result.patient_id = None
    for withdrawal in withdrawals:
        session.delete(withdrawal)
    session.flush()
    session.execute(delete(PayloadRow).filter_by(result_id=result.id))
    session.expire(result, ["payloads"])
    return True
