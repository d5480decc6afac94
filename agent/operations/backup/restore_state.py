"""Tells how far a restore has come, from its marker file and its audit row."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.models import AuditRecord
from cadcore.errors import InputError


def was_restored(session: Session) -> bool:
    """Return whether a restore has committed the rows of this database."""
    query = select(AuditRecord.id).filter_by(action=audit_actions.BACKUP_RESTORED)
    return session.scalar(query.limit(1)) is not None


def require_complete_restore(context: AppContext) -> None:
    """Raise `InputError` if a restore was interrupted before its commit. After it, jobs do the rest."""
    if (marker := context.file_store.restore_marker).exists():
        with context.database.read() as session:
            if not was_restored(session):
                raise InputError(
                    f"a restore into {context.file_store.root} was interrupted; "
                    "run the same `perinode restore` command again"
                )
        marker.unlink()
