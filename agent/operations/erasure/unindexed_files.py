"""Finds and deletes a patient's files in the inbox and the quarantine."""

import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.db.models import Instance, Study
from agent.db.studies import find_study_by_uid
from agent.dicom.header import SeriesAttributes, read_header
from agent.dicom.lenient_parsing import lenient_parsing
from agent.dicom.patient_identity import PatientIdentity
from agent.storage.file_store import FileStore
from cadcore.errors import InputError

_SEARCHED_PREFIX_BYTES = 1 << 16


def matches_any_identity(candidate: PatientIdentity, identities: Sequence[PatientIdentity]) -> bool:
    """Return whether `candidate` has the ID of one of `identities`, and no conflict with it."""
    return any(
        identity.has_same_id(candidate) and not identity.find_conflicts(candidate)
        for identity in identities
    )


def list_unindexed_series(file_store: FileStore) -> list[SeriesAttributes]:
    """Return the series attributes of each readable file in the inbox and the quarantine."""
    return [series for path in _iter_paths(file_store) if (series := _read_series(path))]


def delete_unindexed_files(
    session: Session,
    file_store: FileStore,
    study_uids: Collection[str],
    identities: Sequence[PatientIdentity],
) -> None:
    """Delete the files of `study_uids` and `identities`. `session` must hold the write lock."""
    for path in _iter_paths(file_store):
        with suppress(FileNotFoundError):
            if (series := _read_series(path)) is None:
                if _contains_identifier(path, study_uids, identities):
                    path.unlink()
            elif series.study_uid in study_uids or matches_any_identity(series.patient, identities):
                _delete_uncommitted_links(session, file_store, series.study_uid, path)
                path.unlink()


def _delete_uncommitted_links(
    session: Session, file_store: FileStore, study_uid: str, path: Path
) -> None:
    """Delete the link to `path` that an interrupted indexing has left in a study's directory."""
    if find_study_by_uid(session, study_uid) is None:
        file_store.remove_study(study_uid)
    elif path.stat().st_nlink > 1:
        query = select(Instance.file).join(Study).where(Study.uid == study_uid)
        indexed_files = set(session.scalars(query))
        for link in file_store.get_received_directory(study_uid).glob("*"):
            if file_store.get_relative_path(link) not in indexed_files and link.samefile(path):
                link.unlink()


def _iter_paths(file_store: FileStore) -> Iterator[Path]:
    """Yield the inbox's files first, since one may move to the quarantine meanwhile."""
    yield from list(file_store.inbox.iterdir())
    yield from list(file_store.quarantine.glob("*"))


@lenient_parsing
def _read_series(path: Path) -> SeriesAttributes | None:
    try:
        return read_header(path).series
    except (InputError, FileNotFoundError):
        return None


def _contains_identifier(
    path: Path, study_uids: Collection[str], identities: Sequence[PatientIdentity]
) -> bool:
    with path.open("rb") as file:
        prefix = file.read(_SEARCHED_PREFIX_BYTES)
    id_elements = (
        element for identity in identities for element in _encode_patient_id_elements(identity.id)
    )
    return any(text in prefix for text in (*(uid.encode() for uid in study_uids), *id_elements))


def _encode_patient_id_elements(patient_id: str) -> list[bytes]:
    """Encode the Patient ID element in implicit and explicit VR, so that no longer ID matches."""
    value = patient_id.encode()
    length = len(value) + len(value) % 2
    return [
        b"\x10\0\x20\0" + size + value
        for size in (struct.pack("<I", length), struct.pack("<2sH", b"LO", length))
    ]
