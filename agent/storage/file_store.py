"""Paths in the data directory. Names come from hashes and counters, never from a peer's input."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agent.runtime import clock
from agent.runtime.atomic_files import make_directory, try_lock_file

SCRATCH_LOCK = ".lock"


def hash_uid(uid: str) -> str:
    """Return the 32 hexadecimal digits that stand for `uid` in file names and tombstones."""
    return hashlib.sha256(uid.encode()).hexdigest()[:32]


class FileStore:
    """The layout of the data directory `data_dir`, which is created if it is missing."""

    def __init__(self, data_dir: Path, erasure_key_file: Path | None = None) -> None:
        self.root = make_directory(data_dir)
        # Outside the data directory, so that it is not copied with the tombstones.
        self.erasure_key_file = erasure_key_file
        # Acknowledged instances that are not indexed in the database yet.
        self.inbox = make_directory(data_dir / "inbox")
        self.quarantine = data_dir / "unreadable"
        # Temporary files that can be recreated, such as an upload that awaits its confirmation.
        self.scratch = data_dir / "scratch"
        self.decoded_root = data_dir / "cache" / "decoded"
        self.studies = make_directory(data_dir / "studies")
        # Exists while a restore is incomplete, and lists the files that it may have added.
        self.restore_marker = data_dir / "restore.incomplete"

    def get_study_directories(self, digest: str) -> tuple[Path, Path, Path]:
        """Return a study's main, cache and decoded-slice directories, by the hash of its UID."""
        shard = Path(digest[:2], digest[2:])
        return self.studies / shard, self.root / "cache" / shard, self.decoded_root / digest

    def get_study_directory(self, study_uid: str) -> Path:
        """Return the directory that holds the study's instances, artifacts and results."""
        return self.get_study_directories(hash_uid(study_uid))[0]

    def get_received_directory(self, study_uid: str) -> Path:
        """Return the directory of the study's received instances."""
        return self.get_study_directory(study_uid) / "received"

    def get_artifact_directory(self, study_uid: str) -> Path:
        """Return the directory of the study's artifacts, which are retained after its purge."""
        return self.get_study_directory(study_uid) / "evidence"

    def get_cache_directory(self, study_uid: str) -> Path:
        """Return the directory of the study's cached analysis stages."""
        return self.get_study_directories(hash_uid(study_uid))[1]

    def get_decoded_directory(self, study_uid: str) -> Path:
        """Return the directory of the study's decompressed slices."""
        return self.get_study_directories(hash_uid(study_uid))[2]

    def get_outbox_directory(self, study_uid: str) -> Path:
        """Return the directory of the study's rendered results."""
        return self.get_study_directory(study_uid) / "outbox"

    def make_revision_path(self, study_uid: str) -> Path:
        """Return a unique path in the study's outbox for a revision. The directory is not created."""
        return (
            self.get_outbox_directory(study_uid)
            / f"{int(clock.get_time() * 1e9)}-{secrets.token_hex(4)}"
        )

    def remove_study(self, study_uid: str) -> None:
        """Delete every directory of the study."""
        for directory in self.get_study_directories(hash_uid(study_uid)):
            if directory.exists():
                shutil.rmtree(directory)

    def create_scratch_directory(self) -> Path:
        """Create and return a scratch directory with a random name."""
        return make_directory(self.scratch / secrets.token_hex(8))

    @contextmanager
    def open_scratch_directory(self) -> Iterator[Path]:
        """Yield a temporary directory, locked so that the cleanup can tell it from a crash's leftover."""
        directory = self.create_scratch_directory()
        try:
            with try_lock_file(directory / SCRATCH_LOCK, shared=True) or ExitStack():
                yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def list_scratch_directories(self) -> list[Path]:
        """Return all scratch directories, including those that 0.2.0 could leave."""
        return [
            *self.scratch.glob("*"),
            *self.root.glob(".backup-*"),
            *self.root.glob(".restore-*"),
        ]

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the data directory, as it is stored in the database."""
        return path.relative_to(self.root).as_posix()

    def get_free_bytes(self) -> int:
        """Return the free space of the data directory's file system."""
        return shutil.disk_usage(self.root).free
