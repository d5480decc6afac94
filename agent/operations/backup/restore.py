"""Restores a backup into an empty data directory and database.

One transaction commits the rows, with a job for the erasures that were made after the backup. A
marker file keeps the node from starting if the restore is interrupted before that commit.
"""

import os
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.database import Database
from agent.db.models import Base, Study
from agent.operations.backup import manifest
from agent.operations.backup.create import copy_rows
from agent.operations.backup.restore_state import was_restored
from agent.operations.erasure.job import (
    enqueue_restored_erasures,
    find_erased_records,
    run_erasure_job,
)
from agent.operations.maintenance_jobs import run_pending_jobs
from agent.operations.retention import remove_abandoned_scratch
from agent.runtime.atomic_files import make_directory, write_durably
from agent.storage.file_store import FileStore
from agent.storage.tombstones import (
    TOMBSTONE_FILE_NAME,
    Tombstones,
    add_tombstones,
    read_tombstone_file,
)
from cadcore.errors import InputError


class RestoreResult(NamedTuple):
    """The count of restored studies, and of patients and studies that later erasures removed."""

    study_count: int
    erased_count: int


def restore_backup(
    context: AppContext,
    backup_path: Path,
    tombstone_directories: Sequence[Path] = (),
    actor: str = "restore",
    ignore_undecryptable: bool = False,
) -> RestoreResult:
    """Verify and restore the tar file or directory `backup_path`, migrating it to the current schema.

    Erasures made after the backup are applied again. Their tombstones are read from
    `tombstone_directories`, the backup's parent, the data directory and the backup directory. One
    that the erasure key cannot decrypt is an error, unless `ignore_undecryptable` is true.
    """
    file_store, settings = context.file_store, context.config.backup
    if missing := [str(directory) for directory in tombstone_directories if not directory.is_dir()]:
        raise InputError(f"{missing[0]} is not a directory")
    with context.database.read() as session:
        is_committed = file_store.restore_marker.exists() and was_restored(session)
        if not is_committed and any(
            session.scalar(select(select(table).exists())) for table in Base.metadata.sorted_tables
        ):
            raise InputError(
                f"the database is not empty; restore into a new data directory, not {file_store.root}"
            )
    erased_count = 0
    remove_abandoned_scratch(context, 0)
    if not is_committed:
        search_directories = [*tombstone_directories, backup_path.parent, file_store.root]
        if settings:
            search_directories.append(settings.directory)
        erased_count = _restore_files_and_rows(
            context, backup_path, search_directories, actor, ignore_undecryptable
        )
    context.update_expired_statuses()
    run_pending_jobs(context, "erasure", run_erasure_job)
    file_store.restore_marker.unlink()
    with context.database.read() as session:
        return RestoreResult(session.scalar(select(func.count(Study.id))) or 0, erased_count)


def _restore_files_and_rows(
    context: AppContext,
    backup_path: Path,
    search_directories: Sequence[Path],
    actor: str,
    ignore_undecryptable: bool,
) -> int:
    """Move the files in and commit the rows. Return the count of the records to erase."""
    file_store, marker = context.file_store, context.file_store.restore_marker
    if is_repeated := marker.exists():
        for name in marker.read_text().splitlines():
            (file_store.root / name).unlink(missing_ok=True)
    write_durably(marker, b"")
    with file_store.open_scratch_directory() as staging_directory:
        try:
            backup_database = _stage_backup(backup_path, staging_directory)
            backup_tombstones = _merge_tombstones(
                file_store, [staging_directory], ignore_undecryptable
            )
            all_tombstones = _merge_tombstones(file_store, search_directories, ignore_undecryptable)
        except InputError:
            if not is_repeated:
                marker.unlink()
            raise
        later_tombstones = {
            digest: erased_at
            for digest, erased_at in all_tombstones.items()
            if erased_at > backup_tombstones.get(digest, 0)
        }
        add_tombstones(file_store, {**backup_tombstones, **later_tombstones})
        _move_files(file_store, staging_directory)

        def record_restore(session: Session) -> None:
            record_audit(session, actor, audit_actions.BACKUP_RESTORED)
            enqueue_restored_erasures(session, later_tombstones, actor)

        with backup_database.read() as session:
            erased_count = sum(map(len, find_erased_records(session, later_tombstones)))
            copy_rows(session.connection(), context.database, record_restore)
        backup_database.engine.dispose()
    return erased_count


def _stage_backup(backup_path: Path, staging_directory: Path) -> Database:
    """Copy the backup to `staging_directory`, verify it, and return its migrated database."""
    if not backup_path.exists():
        raise InputError(f"{backup_path} does not exist")
    (_copy_backup_directory if backup_path.is_dir() else _extract_tar)(
        backup_path, staging_directory
    )
    if not (staging_directory / manifest.DATABASE_FILE_NAME).exists():
        raise InputError(f"{backup_path} contains no database ({manifest.DATABASE_FILE_NAME})")
    if (staging_directory / manifest.FILE_NAME).exists():
        manifest.verify_backup(staging_directory)
    backup_database = Database(f"sqlite:///{staging_directory / manifest.DATABASE_FILE_NAME}")
    backup_database.migrate(staging_directory)
    return backup_database


def _merge_tombstones(
    file_store: FileStore, directories: Sequence[Path], ignore_undecryptable: bool
) -> Tombstones:
    """Return the latest tombstone for each hash in `directories`."""
    merged: dict[str, float] = {}
    for directory in directories:
        content = read_tombstone_file(file_store, directory)
        if content.undecryptable and not ignore_undecryptable:
            location = "the backup" if directory.parent == file_store.scratch else directory
            raise InputError(
                f"{TOMBSTONE_FILE_NAME} in {location} cannot be decrypted with erasure_key_file="
                f"{file_store.erasure_key_file}; put the original key there. If it is lost, add "
                "--without-erasure-key, and erase those patients again"
            )
        for digest, erased_at in content.tombstones.items():
            merged[digest] = max(erased_at, merged.get(digest, 0))
    return merged


def _move_files(file_store: FileStore, staging_directory: Path) -> None:
    """Move the staged files into the file store, after listing the new ones in the marker file."""
    names = [
        path.relative_to(staging_directory).as_posix()
        for path in (*staging_directory.glob("inbox/*"), *staging_directory.glob("studies/**/*"))
        if path.is_file()
    ]
    new_names = (name for name in names if not (file_store.root / name).exists())
    write_durably(file_store.restore_marker, "\n".join(new_names).encode())
    for name in names:
        (staging_directory / name).chmod(0o600)
        make_directory((file_store.root / name).parent)
        shutil.move(staging_directory / name, file_store.root / name)
    os.sync()


def _copy_backup_directory(backup_path: Path, directory: Path) -> None:
    manifest.read_manifest(backup_path)
    for name in (manifest.FILE_NAME, *manifest.list_backup_files(backup_path)):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(backup_path / name, directory / name)


def _extract_tar(backup_path: Path, directory: Path) -> None:
    """Extract only regular files with expected paths, so that none is written outside `directory`."""
    try:
        with tarfile.open(backup_path) as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                is_backup_file = (
                    name == manifest.FILE_NAME or manifest.BACKUP_PATH_PATTERN.fullmatch(name)
                )
                if is_backup_file and member.isfile() and (source := archive.extractfile(member)):
                    (directory / name).parent.mkdir(parents=True, exist_ok=True)
                    with (directory / name).open("wb") as file:
                        shutil.copyfileobj(source, file)
            # tarfile treats EOF as the end of the archive, and a 0.2.0 backup has no manifest that
            # would reveal truncation. So require the end-of-archive block.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
    except (tarfile.TarError, EOFError):
        raise InputError(f"{backup_path} is truncated, or is not a backup") from None
