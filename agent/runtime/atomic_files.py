"""Atomic and durable file writes, temporary files and file locks."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

# A temporary file of one slice stays in memory, and a larger one spills to disk.
MAX_IN_MEMORY_BYTES = 3 * 1024**2


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path` atomically with mode 0600, and fsync the file and its directory."""
    with create_pending_file(path.parent, [content]) as pending_file:
        pending_file.sync()
        pending_file.publish(path.name)


def prefetch_file(path: Path) -> None:
    """Ask the kernel to read `path` into the page cache. Errors are ignored."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def write_cache_file(path: Path, *content: bytes | memoryview) -> None:
    """Write `content` atomically without fsync. Do nothing if the directory is deleted meanwhile."""
    with (
        suppress(FileNotFoundError),
        create_pending_file(make_directory(path.parent), content) as pending_file,
    ):
        pending_file.path.replace(path)


@dataclass(frozen=True)
class PendingFile:
    """A fully written file that still has its temporary name."""

    path: Path
    descriptor: int

    def sync(self) -> None:
        """Flush the content to disk."""
        os.fsync(self.descriptor)

    def publish(self, name: str) -> None:
        """Rename the file to `name` in the same directory, and fsync the directory."""
        self.path.replace(self.path.with_name(name))
        sync_directory(self.path.parent)

    def evict_from_page_cache(self) -> None:
        """Free the file's pages for reuse, since a virtual machine allocates new pages slowly."""
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def create_pending_file(
    directory: Path, content: Iterable[bytes | memoryview]
) -> Iterator[PendingFile]:
    """Write `content` to a temporary name in `directory`. Delete it on exit unless it was renamed."""
    path = directory / f".{secrets.token_hex(8)}.part"
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines(content)
            file.flush()
            yield PendingFile(path, file.fileno())
    finally:
        path.unlink(missing_ok=True)


def make_directory(directory: Path) -> Path:
    """Create `directory` and its missing parents durably with mode 0700, and return it."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync_directory(directory.parent)
    return directory


def create_temp_file(directory: Path) -> IO[bytes]:
    """Return an unnamed temporary file, which leaves nothing in `directory` after a crash."""
    return SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=str(directory))


def try_lock_file(path: Path, shared: bool = False) -> IO[str] | None:
    """Lock `path` and return the open file, which holds the lock until it is closed.

    A `shared` lock blocks until it is granted. An exclusive lock returns None if it is unavailable.
    """
    lock = path.open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


class DirectoryCache(MutableMapping[str, str]):
    """A mapping with one file for each key, written without fsync.

    Keys become file names, so they must never come from a peer.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def __getitem__(self, key: str) -> str:
        try:
            return (self.directory / f"{key}.json").read_text(encoding="utf-8")
        except FileNotFoundError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, text: str) -> None:
        write_cache_file(self.directory / f"{key}.json", text.encode())

    def __delitem__(self, key: str) -> None:
        (self.directory / f"{key}.json").unlink()

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in sorted(self.directory.glob("*.json")))

    def __len__(self) -> int:
        return sum(1 for _ in self)
