"""Creates a point-in-time backup of the database and the file store, as a tar file or a directory."""

import io
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, select, union
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.database import Database
from agent.db.models import ArtifactRecord, AuditRecord, Base, Job, PayloadRow, Result, Study
from agent.operations.backup import manifest, rotation
from agent.runtime.atomic_files import sync_directory, try_lock_file, write_durably
from agent.runtime.key_files import read_key_file
from agent.storage.file_store import SCRATCH_LOCK
from agent.storage.tombstones import TOMBSTONE_FILE_NAME, add_tombstones, load_tombstones
from cadcore.errors import InputError

_COPY_BATCH_SIZE = 1000


class BackupResult(NamedTuple):
    """A new backup, and the expired ones that were kept because they hold more than it does."""

    path: Path
    study_count: int
    kept_backups: Sequence[Path] = ()


def get_partial_tar_path(output_path: Path) -> Path:
    """Return the path of the tar file `output_path` until it is verified."""
    return output_path.with_name(f".{output_path.name}.part")


def create_tar_backup(context: AppContext, output_path: Path, actor: str) -> int:
    """Write and verify a tar file, and return its study count.

    The file holds the database as SQLite, whichever backend the node uses.
    """
    if output_path.exists():
        raise InputError(f"{output_path} already exists")
    _check_writable(context, output_path.parent)
    partial_path = get_partial_tar_path(output_path)
    with _create_snapshot(context, actor) as (snapshot, names, study_count):
        entries = {name: manifest.build_entry(snapshot / name) for name in names}
        try:
            partial_path.touch(0o600)
            with partial_path.open("wb") as file:
                with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                    manifest_member = tarfile.TarInfo(f"./{manifest.FILE_NAME}")
                    manifest_member.size = len(content := manifest.encode_manifest(entries))
                    archive.addfile(manifest_member, io.BytesIO(content))
                    for name in names:
                        archive.add(snapshot / name, f"./{name}")
                file.flush()
                os.fsync(file.fileno())
            _verify_tar(partial_path, entries)
            partial_path.replace(output_path)
            sync_directory(output_path.parent)
        finally:
            partial_path.unlink(missing_ok=True)
    return study_count


def _verify_tar(path: Path, entries: manifest.Manifest) -> None:
    with tarfile.open(path) as archive:
        checksums = {
            member.name[2:]: manifest.compute_checksum(file)
            for member in archive
            if (file := archive.extractfile(member))
        }
    if any(checksums.get(name) != entry.sha256 for name, entry in entries.items()):
        raise InputError(f"the backup written to {path.parent} fails checksum verification")


def create_directory_backup(context: AppContext, actor: str) -> BackupResult:
    """Add a backup to the backup directory, and delete expired ones.

    Each backup is self-contained. A file that is intact in the previous backup is hard-linked from it.
    """
    if (settings := context.config.backup) is None:
        raise InputError("give --out, or add [backup] to the configuration")
    _check_writable(context, directory := settings.directory)
    if (lock := try_lock_file(directory / rotation.LOCK_FILE_NAME)) is None:
        raise InputError(f"another backup to {directory} is in progress")
    file_store, partial_path = context.file_store, directory / rotation.PARTIAL_DIRECTORY_NAME
    with lock, ExitStack() as stack:
        shutil.rmtree(partial_path, ignore_errors=True)
        stack.callback(shutil.rmtree, partial_path, ignore_errors=True)
        previous_backup = next(reversed(rotation.list_backups(directory)), directory / ".none")
        previous_entries: manifest.Manifest = {}
        with suppress(InputError):
            previous_entries = manifest.read_manifest(previous_backup)
        with _create_snapshot(context, actor) as (snapshot, names, study_count):
            partial_path.mkdir(0o700)
            entries = {
                name: manifest.build_entry(snapshot / name, previous_entries.get(name))
                for name in names
            }
            for name, entry in entries.items():
                _link_or_copy_file(
                    snapshot / name,
                    partial_path / name,
                    entry,
                    previous_backup / name if previous_entries.get(name) == entry else None,
                )
            write_durably(partial_path / manifest.FILE_NAME, manifest.encode_manifest(entries))
            sequence_number = rotation.read_sequence_number(previous_backup) + 1
            write_durably(partial_path / rotation.SEQUENCE_FILE_NAME, b"%d\n" % sequence_number)
            os.sync()
            output_path = partial_path.rename(rotation.make_backup_path(directory))
            sync_directory(directory)
        add_tombstones(file_store, tombstones := load_tombstones(file_store), directory)
        kept_backups = rotation.delete_expired_backups(
            output_path, settings.retention_count, tombstones
        )
        if read_key_file(file_store.erasure_key_file):
            rotation.encrypt_backup_tombstones(file_store, directory)
    if kept_backups:
        with context.database.write() as session:
            kept_names = " ".join(path.name for path in kept_backups)
            record_audit(session, actor, audit_actions.BACKUPS_KEPT, detail=kept_names)
    return BackupResult(output_path, study_count, kept_backups)


def _link_or_copy_file(
    source: Path, target: Path, entry: manifest.ManifestEntry, previous_copy: Path | None
) -> None:
    """Hard-link `previous_copy`, or else copy `source`. Either way, verify the file against `entry`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not every file system has hard links.
    with suppress(OSError):
        if previous_copy and manifest.is_intact(previous_copy, entry):
            target.hardlink_to(previous_copy)
            return
    shutil.copy(source, target)
    if not manifest.is_intact(target, entry):
        raise InputError(
            f"the file {source.name} has changed on disk, or its copy fails checksum verification"
        )


def _check_writable(context: AppContext, directory: Path) -> None:
    if not os.access(directory, os.W_OK):
        raise InputError(f"{directory} does not exist, or this user may not write to it")
    if directory.resolve().is_relative_to(context.file_store.root.resolve()):
        raise InputError(f"the backup directory {directory} must be outside the data directory")


@contextmanager
def _create_snapshot(context: AppContext, actor: str) -> Iterator[tuple[Path, list[str], int]]:
    """Yield a snapshot directory, its file names and its study count.

    If the context exits without an error, record a verified backup.
    """
    with context.database.write() as session:
        record_audit(session, actor, "backed up")
    with context.file_store.open_scratch_directory() as snapshot:
        with _open_consistent_view(context, snapshot) as connection:
            study_count = connection.scalar(select(func.count(Study.id))) or 0
            database_copy = Database(f"sqlite:///{snapshot / manifest.DATABASE_FILE_NAME}")
            database_copy.migrate(snapshot)
            copy_rows(connection, database_copy)
            with database_copy.write() as session:
                # A restored node must not repeat this backup.
                session.execute(delete(Job).filter_by(kind="backup"))
            database_copy.engine.dispose()
        names = manifest.list_backup_files(snapshot)
        # An erasure deletes the scratch directories, which would silently drop the earlier links.
        if not (snapshot / SCRATCH_LOCK).exists():
            raise InputError("an erasure has interrupted the backup; make it again")
        yield snapshot, names, study_count
    with context.database.write() as session:
        record_audit(session, actor, audit_actions.BACKUP_VERIFIED)


@contextmanager
def _open_consistent_view(context: AppContext, snapshot: Path) -> Iterator[Connection]:
    """Hard-link the file store into `snapshot`, and yield a connection that sees the same instant.

    Files are immutable, so links made under the write lock form a snapshot. The lock is held only for
    a second pass, over the studies that changed during the first, full pass.
    """
    file_store = context.file_store
    with context.database.read() as session:
        last_audit_id, last_payload_id, last_artifact_id = (
            session.scalar(func.max(table.id)) or 0
            for table in (AuditRecord, PayloadRow, ArtifactRecord)
        )
    # The inbox comes first: a file leaves it only after it is linked under its study.
    for directory in (file_store.inbox, file_store.studies):
        _link_tree(directory, file_store.root, snapshot)

    changed_study_ids: Any = union(
        select(AuditRecord.study_id).where(AuditRecord.id > last_audit_id),
        select(Result.study_id).join(PayloadRow).where(PayloadRow.id > last_payload_id),
        select(ArtifactRecord.study_id).where(ArtifactRecord.id > last_artifact_id),
    )
    with ExitStack() as stack:
        with context.database.write() as session:
            uids = session.scalars(select(Study.uid).where(Study.id.in_(changed_study_ids))).all()
            for directory in (file_store.inbox, *map(file_store.get_study_directory, uids)):
                _link_tree(directory, file_store.root, snapshot)
            # Copied as it is stored, so that entries survive even if their key is unreadable.
            with suppress(FileNotFoundError):
                content = (file_store.root / TOMBSTONE_FILE_NAME).read_bytes()
                write_durably(snapshot / TOMBSTONE_FILE_NAME, content)
            connection = stack.enter_context(context.database.read()).connection()
            # SQLite and PostgreSQL both take their snapshot at the first read.
            connection.scalar(func.max(AuditRecord.id).select())
        yield connection


def _link_tree(directory: Path, root: Path, snapshot: Path) -> None:
    for parent, _, names in os.walk(directory):
        target = snapshot / Path(parent).relative_to(root)
        target.mkdir(parents=True, exist_ok=True)
        for name in set(names) - {existing_path.name for existing_path in target.iterdir()}:
            try:
                if not name.startswith("."):
                    (target / name).hardlink_to(Path(parent, name))
            except FileNotFoundError:
                continue


def copy_rows(
    connection: Connection,
    target: Database,
    before_commit: Callable[[Session], None] | None = None,
) -> None:
    """Copy all tables from `connection` into the empty `target`. Both must have the current schema.

    `before_commit` runs in the same transaction.
    """
    with target.write() as session:
        for table in Base.metadata.sorted_tables:
            for rows in (
                connection.execute(select(table), execution_options={"yield_per": _COPY_BATCH_SIZE})
                .mappings()
                .partitions()
            ):
                session.execute(table.insert(), [dict(row) for row in rows])
            if not target.is_sqlite and "id" in table.columns:
                sequence = func.pg_get_serial_sequence(table.name, "id")
                session.execute(select(func.setval(sequence, func.max(table.c.id))))
        if before_commit:
            before_commit(session)
