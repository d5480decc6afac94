"""Checks that the database, the file store, the tombstones and the backups belong together."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.models import AuditRecord, Study
from agent.operations.alarms import Alarm
from agent.operations.backup import rotation
from agent.operations.backup.restore_state import was_restored
from agent.runtime.atomic_files import try_lock_file
from agent.runtime.key_files import create_key_file, read_key_file
from agent.storage.file_store import FileStore
from agent.storage.tombstones import (
    TOMBSTONE_FILE_NAME,
    add_tombstones,
    load_tombstones,
    read_tombstone_file,
)
from cadcore.errors import InputError

log = logging.getLogger(__name__)


def require_matching_database(context: AppContext) -> None:
    """Raise `InputError` if the database has no study, although files or backups show that it had."""
    file_store, settings = context.file_store, context.config.backup
    with context.database.read() as session:
        if session.scalar(select(Study.id).limit(1)):
            return
        inventory = rotation.Inventory(frozenset(), session.scalar(func.max(AuditRecord.id)) or 0)
        # A person has chosen this state over that of any later backup.
        is_restored = was_restored(session)
    remedy = (
        "check that its volume is mounted and that `database_url` is right, or run "
        "`perinode restore`. To start as a new site, move"
    )
    if _has_indexed_files(file_store):
        raise InputError(
            f"the database has no study, but {file_store.studies} has; {remedy} that directory away"
        )
    if settings and not is_restored:
        tombstones = load_tombstones(file_store)
        for path in reversed(rotation.list_backups(settings.directory)):
            if rotation.read_inventory(path).exceeds(inventory, tombstones):
                raise InputError(
                    f"the database has no study, and less than the backup {path}; "
                    f"{remedy} the backups away"
                )


def _has_indexed_files(file_store: FileStore) -> bool:
    """Return whether a study that was not erased has a result, or an instance that left the inbox."""
    tombstones = load_tombstones(file_store)
    unindexed_inodes = {
        path.stat().st_ino
        for path in (*file_store.inbox.iterdir(), *file_store.quarantine.glob("*"))
    }

    def is_indexed(directory: Path) -> bool:
        paths = (*directory.glob("received/*"), *directory.glob("outbox/*/*"))
        return any(path.stat().st_ino not in unindexed_inodes for path in paths)

    return any(
        directory.parent.name + directory.name not in tombstones and is_indexed(directory)
        for directory in file_store.studies.glob("*/*")
    )


def prepare_tombstones(context: AppContext) -> None:
    """Create the erasure key if that is possible, and encrypt every unkeyed tombstone with it.

    Raises `InputError` if the data directory has tombstones that the key cannot decrypt.
    """
    file_store, key_file = context.file_store, context.file_store.erasure_key_file
    if read_tombstone_file(file_store).undecryptable:
        raise InputError(
            f"{file_store.root / TOMBSTONE_FILE_NAME} cannot be decrypted with erasure_key_file="
            f"{key_file}; put the original key there, readable by this user. If it is lost, "
            f"delete {TOMBSTONE_FILE_NAME}: erased studies may then be retrieved again"
        )
    if key_file and not key_file.exists():
        # The systemd unit cannot write beside the configuration. `status` reports unkeyed entries.
        with suppress(OSError):
            create_key_file(key_file)
    if read_key_file(key_file) is None:
        return
    try:
        if read_tombstone_file(file_store).has_unkeyed_entries:
            add_tombstones(file_store, {})
        directory = context.config.backup.directory if context.config.backup else None
        if (
            directory
            and directory.is_dir()
            and (lock := try_lock_file(directory / rotation.LOCK_FILE_NAME))
        ):
            with lock:
                rotation.encrypt_backup_tombstones(file_store, directory)
    except OSError as error:
        log.warning("The tombstones could not all be encrypted: %s", error.strerror)


def check_stored_data(context: AppContext, session: Session) -> Iterator[Alarm]:
    """Yield alarms for unkeyed tombstones, and for expired backups that rotation has kept."""
    file_store, settings = context.file_store, context.config.backup
    if read_tombstone_file(file_store).has_unkeyed_entries:
        yield Alarm(
            "erasure",
            "key",
            f"{TOMBSTONE_FILE_NAME} is not encrypted, so a Patient ID can be guessed from it",
            "Create the file of erasure_key_file as the IT guide shows, and restart the node",
        )
    kept_query = select(AuditRecord.detail).filter_by(action=audit_actions.BACKUPS_KEPT)
    kept_names = (session.scalar(kept_query.order_by(AuditRecord.id.desc()).limit(1)) or "").split()
    if settings and (
        names := [name for name in kept_names if (settings.directory / name).exists()]
    ):
        yield Alarm(
            "backup",
            "rotation",
            f"Expired backups are kept, since they hold more than the database: {', '.join(names)}",
            "Restore the latest of them, or delete them if nothing is missing",
        )
