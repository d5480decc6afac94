"""The manifest of a backup: the size and checksum of each file."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from agent.storage import tombstones
from cadcore.errors import InputError

FILE_NAME = "manifest.json"
DATABASE_FILE_NAME = "ledger.sqlite"
BACKUP_PATH_PATTERN = re.compile(
    rf"{re.escape(DATABASE_FILE_NAME)}|{re.escape(tombstones.TOMBSTONE_FILE_NAME)}|(inbox|studies)(/[^./][^/]*)+"
)


class ManifestEntry(NamedTuple):
    """The record of one file. `size` is in bytes."""

    size: int
    sha256: str
    # The source file's mtime, which shows that it is unchanged without reading it.
    modified_ns: int


Manifest = dict[str, ManifestEntry]


def compute_checksum(file: Any) -> str:
    """Return the SHA-256 of the binary `file` in hexadecimal."""
    return hashlib.file_digest(file, "sha256").hexdigest()


def build_entry(path: Path, previous_entry: ManifestEntry | None = None) -> ManifestEntry:
    """Return the entry for `path`, reusing `previous_entry` if its size and mtime still match."""
    stat = path.stat()
    if previous_entry and (previous_entry.size, previous_entry.modified_ns) == (
        stat.st_size,
        stat.st_mtime_ns,
    ):
        return previous_entry
    with path.open("rb") as file:
        return ManifestEntry(stat.st_size, compute_checksum(file), stat.st_mtime_ns)


def is_intact(path: Path, entry: ManifestEntry) -> bool:
    """Return whether `path` exists with the size and checksum of `entry`."""
    return path.is_file() and build_entry(path)[:2] == entry[:2]


def list_backup_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files in `directory` that belong in a backup."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(
        filter(
            BACKUP_PATH_PATTERN.fullmatch,
            (path.relative_to(directory).as_posix() for path in paths),
        )
    )


def encode_manifest(manifest: Manifest) -> bytes:
    """Serialize `manifest` as JSON."""
    return json.dumps({"version": 1, "files": manifest}).encode()


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest in `directory`, ignoring paths that do not belong in a backup."""
    try:
        files = json.loads((directory / FILE_NAME).read_bytes())["files"]
        return {
            name: ManifestEntry(*entry)
            for name, entry in files.items()
            if BACKUP_PATH_PATTERN.fullmatch(name)
        }
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"the backup's {FILE_NAME} is missing or damaged") from None


def verify_backup(directory: Path) -> None:
    """Raise `InputError` unless every file in the manifest of `directory` is intact."""
    if damaged_names := [
        name
        for name, entry in read_manifest(directory).items()
        if not is_intact(directory / name, entry)
    ]:
        raise InputError(
            f"the backup lacks or has damaged {len(damaged_names):,} of its files, such as {damaged_names[0]}"
        )
