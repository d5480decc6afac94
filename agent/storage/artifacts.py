"""Writes and reads the artifacts that outlive a scan's purge: anatomy, detections and patches.

Each is derived from the scan, so one that is missing or damaged reads as None. The caller rebuilds
it while the images are on disk, and otherwise does without it.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.db.json_schemas import PATCH_SCHEMA, VersionedSchema
from agent.db.models import ArtifactKind, ArtifactRecord, Study
from agent.runtime.atomic_files import make_directory, write_durably
from agent.storage.file_store import FileStore
from cadcore.imaging.geometry import Point, Volume

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ArtifactFile:
    """An artifact on disk. Only a patch has a `position`, in patient millimetres."""

    study_uid: str
    kind: ArtifactKind
    series_uid: str | None
    path: Path
    position: Point | None = None


class ArtifactFormat(Generic[T]):
    """Reads and writes files of `schema`, and keeps the last `cache_size` records in memory."""

    def __init__(self, schema: VersionedSchema[T], cache_size: int) -> None:
        self._schema = schema
        self._load_cached = lru_cache(cache_size)(self._load_file)

    def _load_file(self, path: Path, *_cache_key: int) -> T:
        return self._schema.load(path.read_text(encoding="utf-8"))

    def read(self, path: Path) -> T | None:
        """Return the record at `path`, or None if the file is missing, unreadable or damaged."""
        try:
            status = path.stat()
            return self._load_cached(path, status.st_ino, status.st_size, status.st_mtime_ns)
        except FileNotFoundError:
            return None
        except MemoryError:
            raise
        except Exception as error:  # Each decoder raises its own exception types.
            log.warning("The derived file %s is unusable (%s)", path, type(error).__name__)
            return None

    def read_or_build(self, path: Path, build_record: Callable[[], T]) -> T:
        """Return the record at `path`. If there is none, write that of `build_record` durably."""
        if (record := self.read(path)) is None:
            record = build_record()
            make_directory(path.parent)
            write_durably(path, self._schema.dump(record).encode())
        return record


# A nodule's capture shows each of its patches several times.
PATCH_FORMAT = ArtifactFormat(PATCH_SCHEMA, cache_size=4)


def get_patch_file_name(fingerprint: str, position: Point) -> str:
    """Return the name of the patch at `position` in a scan. Positions in one 2 mm cell share it."""
    cell = np.rint(np.divide(position, 2)).astype(int).tolist()
    return f"patch-{hashlib.sha256(f'{fingerprint} {cell}'.encode()).hexdigest()[:24]}.json"


def get_artifact_paths(artifacts: Iterable[ArtifactFile], kind: str, series_uid: str) -> list[Path]:
    """Return the paths of the `artifacts` of `kind` that belong to `series_uid` or to no series."""
    return [
        artifact.path
        for artifact in artifacts
        if artifact.kind == kind and artifact.series_uid in (series_uid, None)
    ]


def read_patches(paths: Iterable[Path]) -> list[Volume]:
    """Return the pixels of each patch file of `paths` that is readable."""
    return [patch.scan for path in paths if (patch := PATCH_FORMAT.read(path))]


@dataclass(frozen=True)
class PatchReader:
    """Returns a study's pixels around a position, from its nearest readable patch."""

    artifacts: Sequence[ArtifactFile]

    def __call__(self, study_uid: str, position: Point) -> Volume | None:
        patches = [
            (math.dist(artifact.position, position), artifact.path)
            for artifact in self.artifacts
            if artifact.study_uid == study_uid and artifact.position
        ]
        for _, path in sorted(patches, key=lambda pair: round(pair[0])):
            if patch := PATCH_FORMAT.read(path):
                return patch.scan if patch.scan.grid.contains(position) else None
        return None


def load_artifact_files(
    session: Session, file_store: FileStore, study_uids: Collection[str]
) -> list[ArtifactFile]:
    """Return the artifacts of the studies `study_uids`, newest first."""
    query = select(Study.uid, ArtifactRecord).join(ArtifactRecord).where(Study.uid.in_(study_uids))
    return [
        ArtifactFile(uid, row.kind, row.series_uid, file_store.root / row.file, row.position_mm)
        for uid, row in session.execute(query.order_by(ArtifactRecord.id.desc()))
    ]
