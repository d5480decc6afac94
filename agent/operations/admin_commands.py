"""Administrative commands. Each only updates the database, and the node's tasks do the work."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path

from sqlalchemy import ColumnElement, delete, func, select, true, update
from sqlalchemy.orm import Session, selectinload

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit, record_study_audits
from agent.db.event_log import load_event_log
from agent.db.event_types import PatientMerge
from agent.db.models import Job, PeerState, Study
from agent.db.patients import find_patient, resolve_merged_patient
from agent.db.peers import get_peer_state
from agent.db.studies import MAX_RECENT_AGE, find_study, is_recent
from agent.dicom.patient_identity import PatientIdentity
from agent.jobs.queue import request_analysis, request_bulk_reprocessing, request_reprocessing
from agent.jobs.state_machine import apply_job_event
from agent.operations.deliveries import get_destination
from agent.pipeline.priors.backfill import IS_BACKFILL, queue_backfill_jobs
from agent.runtime import clock
from agent.runtime.pluralize import format_count
from agent.screening.events.service import revert_events
from agent.screening.patient_merge import merge_records
from agent.tabular.reader import read_table
from cadcore.errors import InputError

_MAX_BACKFILL_SPAN = timedelta(days=40 * 366)
_MAX_REQUERIED_STUDIES = 20
_BULK_BATCH_SIZE = 2000


def retry_studies(context: AppContext, study_identifiers: Sequence[str], actor: str) -> int:
    """Requeue the given studies, and make all delayed jobs due. Return the study count.

    Without `study_identifiers`, requeue all failed studies and all quarantined files.
    """
    with context.database.write() as session:
        selected_studies = [find_study(session, identifier) for identifier in study_identifiers]
        studies = selected_studies or session.scalars(select(Study).filter_by(state="failed")).all()
        for study in studies:
            request_analysis(context.config, study, "remeasure", send=False)
            record_audit(session, actor, audit_actions.STUDY_RETRIED, study)
        is_delayed = Job.state.in_(("pending", "committing", "retrying")) & (
            Job.due_at > clock.get_time()
        )
        for job in session.scalars(select(Job).where(is_delayed)):
            apply_job_event(job, "hurried")
        session.execute(update(PeerState).values(next_at=0))
    if not study_identifiers:
        # Only files that came from the inbox. Those that fail again are quarantined again.
        for path in context.file_store.quarantine.glob("[0-9]*-*-*.dcm"):
            path.replace(context.file_store.inbox / path.name)
    return len(studies)


def cancel_lookups(context: AppContext, study_identifiers: Sequence[str], actor: str) -> int:
    """Cancel the failing lookups of the given studies, and return their count.

    Their results go on saying which priors were not used.
    """
    if not study_identifiers:
        raise InputError("--cancel needs the studies whose lookups are to be cancelled")
    with context.database.write() as session:
        cancelled_count = 0
        for identifier in study_identifiers:
            study = find_study(session, identifier)
            if (lookup := study.get_job("lookup")) and lookup.state == "retrying":
                apply_job_event(lookup, "cancelled")
                record_audit(session, actor, "cancelled lookup", study)
                cancelled_count += 1
    return cancelled_count


def reprocess_studies(
    context: AppContext, study_identifiers: Sequence[str], send: bool, actor: str
) -> int:
    """Requeue the given studies, or all if there are none, for analysis. Return their count.

    In a large selection only the recent studies query the archive again, and the others use their
    stored data. `send` also delivers the changed results of old studies.
    """
    with context.database.read() as session:
        study_query = select(Study.id, _build_unchanged_row_filter(context))
        study_query = study_query.where(Study.origin != "prior", Study.state != "ignored")
        selected = {find_study(session, identifier).id: False for identifier in study_identifiers}
        is_bulk_by_id = selected or dict(session.connection().execute(study_query).all())
    remaining_ids = set(is_bulk_by_id)
    is_small_selection = 0 < len(study_identifiers) <= _MAX_REQUERIED_STUDIES

    def reprocess_batch(session: Session, study_ids: Sequence[int]) -> None:
        query = select(Study).where(Study.id.in_(study_ids), ~Study.withdrawn)
        for study in session.scalars(query.options(selectinload(Study.jobs))).all():
            if study.origin == "prior":
                study.origin = "backfill"
            study.ignore_reason, study.has_no_lungs = None, False
            if study.ruled_purpose == "ignore":
                study.purpose, study.ruled_purpose = "screening", None
            # If `priors_queried_at` is None, the archive is queried when the job starts.
            recent = is_recent(context.config, study)
            should_query = is_small_selection or (recent and not study.purged_at)
            study.priors_queried_at = (
                None if should_query else study.priors_queried_at or study.received_at
            )
            request_reprocessing(context.config, study, send or recent)
            record_audit(session, actor, audit_actions.STUDY_REPROCESSED, study)

    def reprocess_in_bulk(session: Session, study_ids: Sequence[int]) -> None:
        remaining_ids.difference_update(
            queued := request_bulk_reprocessing(session, study_ids, send)
        )
        record_study_audits(session, actor, audit_actions.STUDY_REPROCESSED, queued)

    context.database.write_in_batches(
        [study_id for study_id in is_bulk_by_id if is_bulk_by_id[study_id]],
        reprocess_in_bulk,
        _BULK_BATCH_SIZE,
    )
    context.database.write_in_batches(sorted(remaining_ids), reprocess_batch)
    return len(is_bulk_by_id)


def _build_unchanged_row_filter(context: AppContext) -> ColumnElement[bool]:
    """Match the old studies whose own row reprocessing would not change, for a bulk update."""
    cutoff = datetime.combine(context.config.get_today() - MAX_RECENT_AGE, time.min)
    was_queried = (
        Study.priors_queried_at.is_not(None) if context.config.get_peers("archive") else true()
    )
    return (Study.acquired < cutoff) & was_queried & ~Study.has_no_lungs & ~Study.withdrawn


def set_paused(context: AppContext, ae_title: str, paused: bool, actor: str) -> None:
    """Pause or resume delivery to the destination `ae_title`."""
    get_destination(context.config, ae_title)
    with context.database.write() as session:
        state = get_peer_state(session, ae_title)
        state.paused = paused
        state.paused_at = (state.paused_at or clock.get_time()) if paused else None
        record_audit(session, actor, "paused" if paused else "resumed", detail=ae_title)


def queue_backfill(
    context: AppContext,
    days: tuple[date, date] | None,
    patient_table_path: Path | None,
    send: bool,
    actor: str,
) -> int:
    """Queue a query for each day in the inclusive range `days`, and for each patient in the table.

    Return the query count. `send` delivers the results of the studies that are found.
    """
    if not context.config.get_peers("archive"):
        raise InputError("backfill needs a peer with the role of archive")
    dates, patient_ids = [], []
    if days:
        if not timedelta(0) <= days[1] - days[0] <= _MAX_BACKFILL_SPAN:
            raise InputError(
                f"the first day ({days[0]}) must be before the last ({days[1]}), by at most 40 years"
            )
        dates = [str(days[0] + timedelta(offset)) for offset in range((days[1] - days[0]).days + 1)]
    if patient_table_path:
        for row in read_table(patient_table_path.read_bytes(), ["patient_id"]):
            if not PatientIdentity(id=row.get_text("patient_id")).has_valid_id:
                raise row.make_error("patient_id", "is empty or holds a wildcard")
            patient_ids.append(row.get_text("patient_id"))
    count = len(dates) + len(set(patient_ids))
    with context.database.write() as session:
        queue_backfill_jobs(session, "day", dates, send)
        queue_backfill_jobs(session, "patient", patient_ids, send)
        record_audit(session, actor, "queued backfill", detail=f"{count} searches")
    return count


def cancel_backfill(context: AppContext, actor: str) -> int:
    """Delete all backfill jobs, and return their count."""
    with context.database.write() as session:
        count = session.scalar(select(func.count()).where(IS_BACKFILL)) or 0
        session.execute(delete(Job).where(IS_BACKFILL))
        record_audit(session, actor, "cancelled backfill", detail=format_count(count, "task"))
    return count


def merge_patients(
    context: AppContext, duplicate: str, into: str, actor: str, confirmed: bool = False
) -> int:
    """Merge the record `duplicate` into `into`, and return the duplicate's database ID.

    `confirmed` allows the merge although their demographics conflict.
    """
    with context.database.write() as session:
        source = find_patient(session, duplicate)
        target = resolve_merged_patient(session, find_patient(session, into))
        merge_records(session, context.config, source, target, actor, confirmed)
    return source.id


def unmerge_patient(context: AppContext, duplicate: str, actor: str) -> None:
    """Revert the latest merge of the record `duplicate`."""
    with context.database.write() as session:
        source = find_patient(session, duplicate)
        merges = [
            event
            for event, _ in load_event_log(session, source.id).iter_events(PatientMerge)
            if event.patient_id == source.id
        ]
        if not merges:
            raise InputError(f"patient record #{source.id} is not merged into another")
        record_audit(session, actor, "unmerged", source.id, f"from patient {source.merged_into}")
        revert_events(session, context.config, merges[-1:], actor)
