"""Files that hold a secret key, such as that of the tombstones."""

import secrets
from contextlib import suppress
from pathlib import Path

from agent.runtime.atomic_files import create_pending_file, sync_directory

_MIN_KEY_LENGTH = 32


def create_key_file(path: Path) -> None:
    """Write a random key to `path`, readable by its owner and group, unless the file exists."""
    with create_pending_file(path.parent, [f"{secrets.token_hex(32)}\n".encode()]) as pending_file:
        pending_file.path.chmod(0o640)
        pending_file.sync()
        # Unlike a rename, a link cannot replace the key that another process has just written.
        with suppress(FileExistsError):
            path.hardlink_to(pending_file.path)
    sync_directory(path.parent)


def read_key_file(path: Path | None) -> bytes | None:
    """Return the key in `path`, or None if the file is missing, unreadable or too short."""
    try:
        key = path.read_bytes().strip() if path else b""
    except (FileNotFoundError, PermissionError):
        return None
    return key if len(key) >= _MIN_KEY_LENGTH else None
