"""Orders the backups in the backup directory, and deletes those that a new one makes redundant."""

import re
import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from agent.db.studies import UPLOAD_SENDER_PREFIX
from agent.operations.backup import manifest
from agent.runtime import clock
from agent.runtime.atomic_files import write_durably
from agent.storage.file_store import FileStore, hash_uid
from agent.storage.tombstones import (
    TOMBSTONE_FILE_NAME,
    Tombstones,
    add_tombstones,
    read_tombstone_file,
)
from cadcore.errors import InputError

LOCK_FILE_NAME = ".lock"
PARTIAL_DIRECTORY_NAME = ".partial"
# Holds a number that orders the backups, since their names come from a clock that may be wrong.
SEQUENCE_FILE_NAME = "sequence.txt"
_BACKUP_NAME_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d{6}\.\d{3}Z")


class Inventory(NamedTuple):
    """What a database holds, as far as is needed to tell that another one has lost records."""

    # Without uploaded studies, which an undo deletes with no tombstone.
    study_hashes: frozenset[str]
    # Audit rows are never deleted, so this also grows at a site that has only imported tables.
    last_audit_id: int

    def exceeds(self, other: "Inventory", tombstones: Tombstones) -> bool:
        """Return whether this has records that `other` lacks, and that no erasure explains."""
        return self.last_audit_id > other.last_audit_id or bool(
            self.study_hashes - other.study_hashes - tombstones.keys()
        )


def _format_backup_name(time: datetime) -> str:
    return f"{time.strftime('%Y-%m-%dT%H%M%S.%f')[:-3]}Z"


def make_backup_path(directory: Path) -> Path:
    """Return an unused path in `directory` for a backup that is made now."""
    time = clock.get_datetime(UTC)
    while (path := directory / _format_backup_name(time)).exists():
        time += timedelta(milliseconds=1)
    return path


def read_sequence_number(backup_path: Path) -> int:
    """Return the backup's sequence number, or 0 if it has none because 0.3.0 made it."""
    try:
        return int((backup_path / SEQUENCE_FILE_NAME).read_text())
    except (FileNotFoundError, ValueError):
        return 0


def list_backups(directory: Path) -> list[Path]:
    """Return the backups in `directory`, oldest first.

    Those without a sequence number are ordered by name, and a future-dated one counts as oldest.
    """
    current_name = _format_backup_name(clock.get_datetime(UTC))
    return sorted(
        (path for path in directory.glob("*") if _BACKUP_NAME_PATTERN.fullmatch(path.name)),
        key=lambda path: (read_sequence_number(path), path.name <= current_name, path.name),
    )


def read_inventory(backup_path: Path) -> Inventory:
    """Return the inventory of a backup of any release. It is empty if the database is lost."""
    if (path := backup_path / manifest.DATABASE_FILE_NAME).exists():
        uri = f"{path.resolve().as_uri()}?immutable=1"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                studies = connection.execute("SELECT uid, sender, origin FROM studies").fetchall()
                (last_audit_id,) = connection.execute("SELECT max(id) FROM audit").fetchone()
        except sqlite3.OperationalError as error:
            # An I/O or permission error does not show that the backup is damaged.
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise InputError(f"{path} cannot be read: {error}") from None
        except sqlite3.DatabaseError:
            pass
        else:
            hashes = (
                hash_uid(uid)
                for uid, sender, origin in studies
                if not (origin == "prior" and sender.startswith(UPLOAD_SENDER_PREFIX))
            )
            return Inventory(frozenset(hashes), last_audit_id or 0)
    return Inventory(frozenset(), 0)


def delete_expired_backups(
    new_backup: Path, retention_count: int, tombstones: Tombstones
) -> list[Path]:
    """Delete the backups beyond `retention_count`, unless they hold more than `new_backup`.

    Returns the expired backups that are kept for that reason.
    """
    directory, inventory = new_backup.parent, read_inventory(new_backup)
    older_backups = [path for path in list_backups(directory) if path != new_backup]
    kept_backups = []
    for path in older_backups[: max(0, len(older_backups) + 1 - retention_count)]:
        if read_inventory(path).exceeds(inventory, tombstones):
            kept_backups.append(path)
        else:
            # Rename first, so that a partly deleted directory is not listed as a backup.
            shutil.rmtree(path.rename(directory / PARTIAL_DIRECTORY_NAME))
    return kept_backups


def encrypt_backup_tombstones(file_store: FileStore, directory: Path) -> None:
    """Encrypt the unkeyed tombstones in `directory` and in each backup in it. A key must exist."""
    add_tombstones(file_store, {}, directory)
    for path in list_backups(directory):
        if read_tombstone_file(file_store, path).has_unkeyed_entries:
            # A backup with a damaged manifest cannot be restored in any case.
            with suppress(InputError):
                _encrypt_manifested_tombstones(file_store, path)


def _encrypt_manifested_tombstones(file_store: FileStore, backup_path: Path) -> None:
    """The manifest omits the file while it changes, so the backup verifies after a crash too."""
    entries = manifest.read_manifest(backup_path)
    entries.pop(TOMBSTONE_FILE_NAME, None)
    write_durably(backup_path / manifest.FILE_NAME, manifest.encode_manifest(entries))
    add_tombstones(file_store, {}, backup_path)
    entries[TOMBSTONE_FILE_NAME] = manifest.build_entry(backup_path / TOMBSTONE_FILE_NAME)
    write_durably(backup_path / manifest.FILE_NAME, manifest.encode_manifest(entries))
