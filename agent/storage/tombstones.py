"""Hashes of erased studies and patients.

They are stored in a file, so that they can be newer than a restored database. Each line has a hash,
the erasure time and a period. The hash is encrypted with AES-SIV, unless 0.3.0 or a node without
a key wrote it. Unlike a keyed hash, that lets the node find an erased study's directories.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from sqlalchemy import select

from agent.db.database import Database
from agent.db.models import Study
from agent.dicom.patient_identity import PatientIdentity
from agent.runtime.atomic_files import write_durably
from agent.runtime.key_files import read_key_file
from agent.storage.file_store import FileStore, hash_uid

TOMBSTONE_FILE_NAME = "erasures.txt"
_UNKEYED_LENGTH = len(hash_uid(""))
# From the hash of a Study Instance UID or of a patient to its erasure time in Unix seconds.
Tombstones = Mapping[str, float]


class TombstoneFile(NamedTuple):
    """The content of a tombstone file, as one key can read it."""

    tombstones: Tombstones
    # The entries that another key has encrypted, as they are stored.
    undecryptable: Mapping[str, float]
    has_unkeyed_entries: bool


def hash_patient(identity: PatientIdentity) -> str:
    """Return the tombstone key of a patient: a hash of the Patient ID and the birth date."""
    return hash_uid(f"patient {identity.id} {identity.known_birth_date}")


def read_tombstone_file(file_store: FileStore, directory: Path | None = None) -> TombstoneFile:
    """Read the tombstone file of `directory`, by default the data directory. It may be missing."""
    path = (directory or file_store.root) / TOMBSTONE_FILE_NAME
    if not path.exists():
        return TombstoneFile({}, {}, False)
    return _parse_tombstones(path.read_bytes(), read_key_file(file_store.erasure_key_file))


def load_tombstones(file_store: FileStore, directory: Path | None = None) -> Tombstones:
    """Return the readable tombstones in `directory`, by default the data directory."""
    return read_tombstone_file(file_store, directory).tombstones


def _create_cipher(key: bytes) -> AESSIV:
    return AESSIV(hashlib.sha512(key).digest())


@lru_cache(4)
def _parse_tombstones(content: bytes, key: bytes | None) -> TombstoneFile:
    """Parse `content`, skipping the lines that a crash of 0.3.0 has truncated."""
    lines = (line.split() for line in content.decode().splitlines())
    entries = {fields[0]: float(fields[1]) for fields in lines if fields[2:] == ["."]}
    cipher = _create_cipher(key) if key else None
    tombstones: dict[str, float] = {}
    undecryptable = {}
    for stored_hash, erased_at in entries.items():
        if digest := _decrypt_hash(stored_hash, cipher):
            tombstones[digest] = max(erased_at, tombstones.get(digest, 0))
        else:
            undecryptable[stored_hash] = erased_at
    return TombstoneFile(tombstones, undecryptable, _UNKEYED_LENGTH in map(len, entries))


def _decrypt_hash(stored_hash: str, cipher: AESSIV | None) -> str | None:
    if len(stored_hash) == _UNKEYED_LENGTH:
        return stored_hash
    try:
        return cipher.decrypt(bytes.fromhex(stored_hash), None).hex() if cipher else None
    except (InvalidTag, ValueError):
        return None


def add_tombstones(
    file_store: FileStore, tombstones: Tombstones, directory: Path | None = None
) -> None:
    """Durably add those of `tombstones` that are newer than the ones in `directory`.

    `directory` defaults to the data directory. If there is a key, unkeyed entries are encrypted.
    """
    directory, key = directory or file_store.root, read_key_file(file_store.erasure_key_file)
    with _lock_directory(directory):
        known = read_tombstone_file(file_store, directory)
        newer = {
            digest: erased_at
            for digest, erased_at in tombstones.items()
            if erased_at > known.tombstones.get(digest, 0)
        }
        if not (newer or (key and known.has_unkeyed_entries)):
            return
        entries = {**known.tombstones, **newer}
        if key:
            cipher = _create_cipher(key)
            entries = {
                cipher.encrypt(bytes.fromhex(digest), None).hex(): erased_at
                for digest, erased_at in entries.items()
            }
        lines = (
            f"{stored_hash} {erased_at!r} .\n"
            for stored_hash, erased_at in {**known.undecryptable, **entries}.items()
        )
        write_durably(directory / TOMBSTONE_FILE_NAME, "".join(lines).encode())


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize the writers of the tombstone file. NFS needs a writable file for that."""
    descriptor = os.open(directory / ".erasures.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def was_erased(
    file_store: FileStore,
    study_uid: str,
    identity: PatientIdentity | None = None,
    acquired: datetime | None = None,
) -> bool:
    """Return whether the study was erased.

    With `identity`, this includes any study of an erased patient `acquired` before the erasure.
    """
    tombstones = load_tombstones(file_store)
    erased_at = tombstones.get(hash_patient(identity)) if identity else None
    return hash_uid(study_uid) in tombstones or bool(
        erased_at and (acquired is None or acquired.date() <= date.fromtimestamp(erased_at))
    )


def remove_erased_directories(file_store: FileStore, database: Database) -> None:
    """Remove the directories that a worker recreated after their study was erased."""
    leftovers = {
        digest: directories
        for digest in load_tombstones(file_store)
        if (
            directories := [
                directory
                for directory in file_store.get_study_directories(digest)
                if directory.exists()
            ]
        )
    }
    if leftovers and not leftovers.keys() <= _load_study_hashes(database):
        # The write lock prevents a study from being indexed again during the removal.
        with database.write():
            for digest in leftovers.keys() - _load_study_hashes(database):
                for directory in leftovers[digest]:
                    shutil.rmtree(directory, ignore_errors=True)


def _load_study_hashes(database: Database) -> set[str]:
    with database.read() as session:
        uids: Iterable[str] = session.scalars(select(Study.uid))
        return set(map(hash_uid, uids))
