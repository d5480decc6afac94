"""A write-ahead queue that records many events in short transactions.

An import job is stored with the chunks and deleted with the last, so any process can finish them.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from typing import Annotated

from pydantic import Field
from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.context import AppContext
from agent.db.audit import record_event_audits
from agent.db.batch_queries import query_grouped_by
from agent.db.database import WRITE_BATCH_SIZE
from agent.db.event_types import EVENT_PAYLOAD_SCHEMA
from agent.db.json_schemas import VersionedSchema
from agent.db.models import EventRecord, ImportChunkRow, Job, Patient, Study
from agent.dicom.patient_identity import PatientIdentity
from agent.jobs.runner import enqueue_job, get_job_lock_path
from agent.runtime.atomic_files import try_lock_file
from agent.screening.events.service import PendingEvent, record_events, revert_events
from cadcore.base_model import FrozenModel

# Chunks are recorded in one order, so one job stands for all of them.
_JOB_KEY = "queue"


class ImportChunk(FrozenModel):
    """The events that one transaction records or reverts."""

    author: str
    action: str
    batch: str
    # Each event's serialized payload, patient, study ID and date.
    events: Annotated[
        tuple[tuple[str, int | PatientIdentity | None, int | None, date | None], ...],
        Field(alias="planned"),
    ] = ()
    reverted_ids: Annotated[tuple[int, ...], Field(alias="undone")] = ()
    reason: str = ""


IMPORT_CHUNK_SCHEMA: VersionedSchema[ImportChunk] = VersionedSchema(ImportChunk)


def serialize_chunks(
    template: ImportChunk, events: Sequence[PendingEvent] = (), reverted_ids: Sequence[int] = ()
) -> list[bytes]:
    """Split the events into compressed copies of `template`. Call it outside the write lock."""
    rows = [
        (EVENT_PAYLOAD_SCHEMA.dump(event.payload), event.patient, event.study_id, event.occurred_on)
        for event in events
    ]
    chunks = (
        template.replace(
            events=tuple(rows[start : start + WRITE_BATCH_SIZE]),
            reverted_ids=tuple(reverted_ids[start : start + WRITE_BATCH_SIZE]),
        )
        for start in range(0, len(rows) + len(reverted_ids), WRITE_BATCH_SIZE)
    )
    return [zlib.compress(IMPORT_CHUNK_SCHEMA.dump(chunk).encode(), 1) for chunk in chunks]


def enqueue_chunks(session: Session, chunks: Sequence[bytes]) -> None:
    """Store serialized `chunks` in the queue."""
    if chunks:
        session.connection().execute(
            insert(ImportChunkRow), [{"content": chunk} for chunk in chunks]
        )
        enqueue_job(session, "import", _JOB_KEY)


@contextmanager
def hold_import_lock(context: AppContext) -> Iterator[None]:
    """Reserve the chunks that the block enqueues for this process, and record them at its end."""
    with try_lock_file(get_job_lock_path(context, "import"), shared=True) or ExitStack():
        yield
        drain_import_queue(context)


def resume_abandoned_imports(context: AppContext) -> None:
    """Record the chunks that a killed process left in the queue."""
    with context.database.read() as session:
        has_chunks = session.scalar(select(ImportChunkRow.id).limit(1))
    if has_chunks and (lock := try_lock_file(get_job_lock_path(context, "import"))):
        with lock:
            drain_import_queue(context)


def run_import_job(context: AppContext, _job: Job) -> None:
    """Record the queued chunks. This is the node's handler of import jobs."""
    drain_import_queue(context)


def drain_import_queue(context: AppContext) -> None:
    """Record every queued chunk, oldest first."""

    def record_next_chunk(session: Session) -> bool:
        if row := session.scalar(select(ImportChunkRow).order_by(ImportChunkRow.id).limit(1)):
            _record_chunk(
                session,
                context.config,
                IMPORT_CHUNK_SCHEMA.load(zlib.decompress(row.content).decode()),
                row.id,
            )
            session.delete(row)
        else:
            session.execute(delete(Job).filter_by(kind="import"))
        return row is not None

    context.database.run_batched_transactions(record_next_chunk)


def _record_chunk(session: Session, config: Config, chunk: ImportChunk, chunk_id: int) -> None:
    """Record `chunk`, skipping whatever was erased or reverted after it was enqueued."""
    pending_events = [
        PendingEvent(EVENT_PAYLOAD_SCHEMA.load(payload), patient, study_id, day)
        for payload, patient, study_id, day in chunk.events
    ]
    patients = query_grouped_by(
        session,
        select(Patient),
        Patient.id,
        [event.patient for event in pending_events if isinstance(event.patient, int)],
    )
    studies = query_grouped_by(
        session,
        select(Study),
        Study.id,
        [event.study_id for event in pending_events if event.study_id],
    )
    pending_events = [
        event
        for event in pending_events
        if isinstance(event.patient, PatientIdentity)
        or event.patient in patients
        or event.study_id in studies
    ]
    events = record_events(
        session,
        config,
        pending_events,
        chunk.author,
        f"{chunk.batch} {chunk_id}",
        batch=chunk.batch,
    )
    if chunk.reverted_ids:
        reverted_ids = select(EventRecord.reverted_event_id).where(
            EventRecord.reverted_event_id.in_(chunk.reverted_ids)
        )
        events += session.scalars(
            select(EventRecord).where(
                EventRecord.id.in_(chunk.reverted_ids), EventRecord.id.not_in(reverted_ids)
            )
        )
        revert_events(session, config, events, chunk.author, chunk.reason, chunk.batch)
    record_event_audits(session, chunk.author, chunk.action, events)
