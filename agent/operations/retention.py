"""Purges expired images, trims the decoded-slice cache, and removes files left by a crash."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session, aliased

from agent.context import AppContext
from agent.db.models import ArtifactRecord, Instance, Job, PayloadRow, Result, Study
from agent.db.studies import UPLOAD_SENDER_PREFIX, load_stored_headers, pack_headers
from agent.jobs.runner import enqueue_job
from agent.operations.maintenance_jobs import run_pending_jobs
from agent.runtime import clock, limits
from agent.runtime.atomic_files import try_lock_file
from agent.storage.file_store import SCRATCH_LOCK
from agent.storage.tombstones import remove_erased_directories

log = logging.getLogger(__name__)

_DAY_SECONDS = 86_400
_ABANDONED_SECONDS = 3600


def enqueue_purges(context: AppContext) -> None:
    """Queue a purge job for each expired study, and delete the files that a crash has left."""

    def enqueue_batch(session: Session, study_ids: Sequence[int]) -> None:
        for study_id in study_ids:
            enqueue_job(session, "purge", str(study_id))

    remove_abandoned_scratch(context, _ABANDONED_SECONDS)
    remove_erased_directories(context.file_store, context.database)
    context.database.write_in_batches(_find_expired_studies(context), enqueue_batch)


def purge_expired(context: AppContext) -> None:
    """Queue the purge jobs, and run them in this thread."""
    enqueue_purges(context)
    run_pending_jobs(context, "purge", run_purge_job)


def trim_decoded_cache(context: AppContext) -> None:
    """Evict the oldest decoded slices beyond `MAX_DECODED_BYTES`, or all if the disk is low."""
    remaining_bytes = 0 if context.is_low_on_disk else limits.MAX_DECODED_BYTES
    with suppress(FileNotFoundError):
        directories = sorted(
            context.file_store.decoded_root.iterdir(), key=lambda path: -path.stat().st_mtime
        )
        for directory in directories:
            remaining_bytes -= _get_directory_size(directory, directory.stat().st_mtime_ns)
            if remaining_bytes < 0:
                shutil.rmtree(directory, ignore_errors=True)


@lru_cache(256)
def _get_directory_size(directory: Path, _changed_at: int) -> int:
    return sum(path.stat().st_size for path in directory.iterdir())


def remove_abandoned_scratch(context: AppContext, min_age_seconds: float) -> None:
    """Delete unlocked scratch directories and partial inbox files of at least `min_age_seconds`."""
    for directory in context.file_store.list_scratch_directories():
        with suppress(FileNotFoundError):
            if _is_abandoned(directory, min_age_seconds) and (
                lock := try_lock_file(directory / SCRATCH_LOCK)
            ):
                with lock:
                    shutil.rmtree(directory)
    for partial_path in context.file_store.inbox.glob(".*.part"):
        if _is_abandoned(partial_path, min_age_seconds):
            partial_path.unlink(missing_ok=True)


def _is_abandoned(path: Path, min_age_seconds: float = _ABANDONED_SECONDS) -> bool:
    return path.exists() and time.time() - path.stat().st_mtime >= min_age_seconds


def _find_expired_studies(context: AppContext, study_id: int | None = None) -> list[int]:
    retention_seconds, related_study = (
        context.config.storage.retention_days * _DAY_SECONDS,
        aliased(Study),
    )
    unfinished = Job.deadline.is_not(None) | (Job.state == "failed")
    age = clock.get_time() - Study.last_image_at
    query = select(Study.id).where(
        Study.purged_at.is_(None),
        # Uploaded priors cannot be retrieved again from an archive.
        ~(Study.sender.startswith(UPLOAD_SENDER_PREFIX) & (Study.origin == "prior")),
        (age > retention_seconds) | ((Study.state == "ignored") & (age > _DAY_SECONDS)),
        ~exists().where(
            related_study.patient_id == Study.patient_id,
            Job.study_id == related_study.id,
            unfinished,
            (Job.kind != "delivery") | (related_study.id == Study.id),
        ),
    )
    with context.database.read() as session:
        return list(
            session.scalars(query if study_id is None else query.where(Study.id == study_id))
        )


def run_purge_job(context: AppContext, job: Job) -> None:
    """Delete the images of the study whose database ID is the key of `job`, if it is still expired.

    Findings, annotations and retained artifacts stay. The rows are deleted before the files.
    """
    study_id = int(job.key or 0)
    with context.database.write() as session:
        if _find_expired_studies(context, study_id):
            expired = session.get_one(Study, study_id)
            headers = () if expired.ignore_reason else load_stored_headers(session, expired)
            expired.purged_headers = pack_headers(
                header for header in headers if header.kind == "ct"
            )
            expired.purged_at = clock.get_time()
            session.execute(delete(Instance).filter_by(study_id=study_id, kind="ct"))
    # Take the write lock again, so that no image is indexed while files are deleted.
    with context.database.write() as session:
        # If images have arrived since, the study's next purge deletes the remaining files too.
        if (study := session.get(Study, study_id)) is None or study.purged_at is None:
            return
        referenced_files = {
            *session.scalars(select(Instance.file).filter_by(study_id=study_id)),
            *session.scalars(select(ArtifactRecord.file).filter_by(study_id=study_id)),
            *session.scalars(select(PayloadRow.file).join(Result).filter_by(study_id=study_id)),
        }
        received_directory = context.file_store.get_received_directory(study.uid)
        study_directory = context.file_store.get_study_directory(study.uid)
        for path in list(filter(Path.is_file, study_directory.rglob("*"))):
            # A worker may have just written a file that has no row yet.
            is_deletable = path.parent == received_directory or _is_abandoned(path)
            if is_deletable and context.file_store.get_relative_path(path) not in referenced_files:
                path.unlink()
        for directory in (
            context.file_store.get_cache_directory(study.uid),
            context.file_store.get_decoded_directory(study.uid),
        ):
            shutil.rmtree(directory, ignore_errors=True)
    log.info("Purged the images of study %d", study_id)
