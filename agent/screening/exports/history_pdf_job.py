"""The history job: renders a patient's PDF outside any lock, and queues it with a study's result."""

import logging
import shutil
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Job, Study
from agent.db.studies import get_latest_result, load_findings, load_stored_headers
from agent.dicom.series_selection import partition_study_objects
from agent.jobs.errors import EXPECTED_ERRORS, describe_exception
from agent.jobs.queue import get_current_job, request_history_pdf, select_due_jobs
from agent.jobs.state_machine import apply_job_event, compute_retry_delay
from agent.network.interfaces import Payload
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA
from agent.pipeline.outbox import (
    build_payload_rows,
    describe_sources,
    get_output_destinations,
    queue_payload,
    reconcile_deliveries,
)
from agent.pipeline.payloads import write_dicom
from agent.screening.exports.released import load_released_history
from agent.screening.history import create_patch_reader
from cadcore.errors import InputError

log = logging.getLogger(__name__)

_MAX_JOBS_PER_RUN = 20


class _Document(NamedTuple):
    """A rendered PDF, with the revision that it belongs to and its `PayloadRow.sources`."""

    revision: int
    payload: Payload
    sources: dict[str, Any]


def enqueue_history_pdf(context: AppContext, session: Session, patient_id: int, actor: str) -> None:
    """Queue the history PDF for delivery with the patient's latest study that has a result."""
    if context.config.node.silent or not context.config.get_peers("destination"):
        raise InputError(
            "nothing can be sent: node.silent is true, or no peer has the role `destination`"
        )
    reported_studies = (
        select(Study).filter_by(patient_id=patient_id).where(Study.first_result_at.is_not(None))
    )
    if (study := session.scalar(reported_studies.order_by(Study.acquired.desc()).limit(1))) is None:
        raise InputError(f"patient #{patient_id} has no study with a result to store the PDF in")
    request_history_pdf(study, send=True)
    record_audit(session, actor, "sent history", study)


def run_history_pdf_jobs(context: AppContext) -> None:
    """Run the history jobs that are due. A failed one is retried with exponential backoff."""
    query = select_due_jobs("history").order_by(Job.attempts, Job.priority)
    with context.database.read() as session:
        due_jobs = session.scalars(query.limit(_MAX_JOBS_PER_RUN)).all()
    for due_job in due_jobs:
        try:
            _submit_document(context, due_job, _render_document(context, due_job))
        except DATABASE_UNAVAILABLE_ERRORS:
            raise
        except Exception as error:
            cause = describe_exception(error, context)
            log.warning(
                "The history of study %d could not be rendered: %s",
                due_job.study_id,
                cause,
                exc_info=not isinstance(error, EXPECTED_ERRORS),
            )
            with context.database.write(run_hooks=False) as session:
                if job := get_current_job(session, due_job):
                    apply_job_event(job, "failed", compute_retry_delay(job.attempts), cause)


def _render_document(context: AppContext, due_job: Job) -> _Document | None:
    """Write the Encapsulated PDF object, or return None if there is no valid revision to attach it to."""
    # Imported lazily, because most sites never render this PDF.
    from agent.dicom.results.capture import build_pdf_document
    from agent.dicom.results.source_images import ResultContext
    from agent.screening.exports.pdf import render_history_pdf

    with context.database.read() as session:
        study = session.get_one(Study, due_job.study_id)
        findings, result = load_findings(study), get_latest_result(session, study)
        if not (findings and result) or result.revocation:
            return None
        # The study may also hold another patient's images, or its own may have moved to another study.
        series = (
            MEASURED_STUDY_SCHEMA.load(study.measured_study).series
            if study.measured_study
            else partition_study_objects(load_stored_headers(session, study)).images[-1].series
        )
        history = load_released_history(session, context.config, study.patient)
        patch_reader = create_patch_reader(
            session, context.file_store, [patient_study.uid for patient_study, _ in history.studies]
        )
        sources = describe_sources(study, [source for source, shown in history.studies if shown])
    result_context = ResultContext(findings, series, revision=result.revision)
    dataset = build_pdf_document(
        result_context, render_history_pdf(history, patch_reader, context.config.get_today())
    )
    payload = write_dicom("pdf", dataset, context.file_store.make_revision_path(study.uid))
    return _Document(result.revision, payload, sources)


def _submit_document(context: AppContext, due_job: Job, document: _Document | None) -> None:
    """Attach `document` to the result and finish the job, or discard it if the job is stale."""
    with context.database.write() as session:
        job = get_current_job(session, due_job)
        study = session.get_one(Study, job.study_id) if job else None
        result = get_latest_result(session, study) if study else None
        if not (job and study and result and document) or result.revision != document.revision:
            if document:
                shutil.rmtree(document.payload.path.parent, ignore_errors=True)
            elif job and (result is None or result.revocation):
                # `send` stays set, so the next valid revision requests the PDF again.
                apply_job_event(job, "drawn")
            return
        # The PDF is sent if its revision has a delivery job, or if a user requested it.
        delivery_jobs = select(Job.id).where(
            Job.payload_id.in_([row.id for row in result.payloads])
        )
        should_send = job.send or session.scalar(delivery_jobs.limit(1))
        (row,) = build_payload_rows(context.file_store, [document.payload])
        row.sources, job.send = document.sources, False
        result.payloads.append(row)
        apply_job_event(job, "drawn")
        session.flush()
        for name in _list_recipients(context.config) if should_send else ():
            queue_payload(session, study, row, name)
        reconcile_deliveries(session, context.config, study)


def _list_recipients(config: Config) -> list[str]:
    """Return the destinations with the output `pdf` or, if there is none, all DICOM destinations."""
    names = [destination.name for destination in get_output_destinations(config, "pdf")]
    return names or [peer.ae_title for peer in config.get_peers("destination")]
