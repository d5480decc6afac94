"""The backup job, for the daily backup and for `perinode backup`."""

from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from agent.config import BackupConfig, Config
from agent.context import AppContext
from agent.db.models import Job
from agent.jobs.runner import enqueue_job, lock_job_type, run_job
from agent.operations.alarms import get_last_backup_time
from agent.operations.backup.create import (
    BackupResult,
    create_directory_backup,
    create_tar_backup,
    get_partial_tar_path,
)
from agent.runtime import clock

_SCHEDULED_KEY = "scheduled"
_MANUAL_KEY = "manual"
# A backup that is dated further ahead than this was made while the clock was wrong.
_CLOCK_TOLERANCE_SECONDS = 300


def enqueue_scheduled_backup(context: AppContext) -> None:
    """Queue the daily backup if it is due. No state but the last backup's time is involved."""
    with context.database.read() as session:
        is_queued = session.scalar(select(Job.id).filter_by(kind="backup", key=_SCHEDULED_KEY))
        if is_queued or not _is_backup_due(session, context.config):
            return
    with context.database.write() as session:
        if _is_backup_due(session, context.config):
            enqueue_job(session, "backup", _SCHEDULED_KEY, {"actor": context.config.node.ae_title})


def _is_backup_due(session: Session, config: Config) -> bool:
    if config.backup is None:
        return False
    last_backup_at = get_last_backup_time(session)
    return (
        last_backup_at is None
        or last_backup_at < _get_last_scheduled_time(config, config.backup)
        or last_backup_at > clock.get_time() + _CLOCK_TOLERANCE_SECONDS
    )


def _get_last_scheduled_time(config: Config, settings: BackupConfig) -> float:
    """Return the latest occurrence of `backup.at` in the node's time zone, in Unix seconds."""
    now = config.get_datetime()
    today, yesterday = (
        datetime.combine(now.date() - timedelta(days), settings.at, now.tzinfo).timestamp()
        for days in (0, 1)
    )
    return today if today <= now.timestamp() else yesterday


def run_backup_job(context: AppContext, job: Job) -> None:
    """Make the backup of `job`, unless its tar file is complete or `[backup]` has been removed."""
    arguments = job.arguments or {}
    output_path = Path(arguments["output_path"]) if "output_path" in arguments else None
    is_needed = not output_path.exists() if output_path else context.config.backup is not None
    if is_needed:
        _create_backup(context, output_path, arguments["actor"])


def run_manual_backup(context: AppContext, output_path: Path | None, actor: str) -> BackupResult:
    """Back up to the tar file `output_path`, or else to the backup directory.

    If this process is killed, the node makes the backup. An error is raised, and not retried.
    """
    arguments = {"actor": actor} | (
        {"output_path": str(output_path.absolute())} if output_path else {}
    )
    results = []

    def create_backup(_context: AppContext, _job: Job) -> None:
        results.append(_create_backup(context, output_path, actor))

    with lock_job_type(context, "backup"):
        with context.database.write() as session:
            _cancel_manual_backup(session)
            job = enqueue_job(session, "backup", _MANUAL_KEY, arguments)
        try:
            run_job(context, job, create_backup)
        except Exception:
            with suppress(SQLAlchemyError), context.database.write() as session:
                _cancel_manual_backup(session)
            raise
        if output_path is None:
            with context.database.write() as session:
                session.execute(delete(Job).filter_by(kind="backup", key=_SCHEDULED_KEY))
    return results[0]


def _cancel_manual_backup(session: Session) -> None:
    if job := session.scalar(select(Job).filter_by(kind="backup", key=_MANUAL_KEY)):
        if output_path := (job.arguments or {}).get("output_path"):
            with suppress(OSError):
                get_partial_tar_path(Path(output_path)).unlink()
        session.delete(job)
        session.flush()


def _create_backup(context: AppContext, output_path: Path | None, actor: str) -> BackupResult:
    if output_path:
        return BackupResult(output_path, create_tar_backup(context, output_path, actor))
    return create_directory_backup(context, actor)
