"""Keeps a second node off a database, even one with another data directory or on another machine."""

from pathlib import Path
from typing import IO

from sqlalchemy import Connection

from agent.db.database import Database
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.runtime.atomic_files import try_lock_file
from cadcore.errors import InputError

_ADVISORY_LOCK_KEY = 0x4E4F4445


class DatabaseNodeLock:
    """A file lock beside a SQLite database, or an advisory lock of one PostgreSQL session."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._file: IO[str] | None = None
        self._connection: Connection | None = None

    def acquire(self) -> None:
        """Take the lock, or raise `InputError`. Repeat it to renew one that a lost session held."""
        if self._database.is_sqlite:
            path = Path(f"{self._database.engine.url.database}.lock")
            self._file = self._file or try_lock_file(path)
            is_held = self._file is not None
        else:
            is_held = self._try_advisory_lock()
        if not is_held:
            raise InputError("another node is already running on this database")

    def release(self) -> None:
        """Release the lock, if it is held."""
        if self._file:
            self._file.close()
        if self._connection:
            # Returning it to the pool would keep the session, and with it the lock.
            self._connection.invalidate()
            self._connection.close()
        self._file = self._connection = None

    def _try_advisory_lock(self) -> bool:
        try:
            self._connection = self._connection or self._database.engine.connect()
            query = f"SELECT pg_try_advisory_lock({_ADVISORY_LOCK_KEY})"
            is_held = bool(self._connection.exec_driver_sql(query).scalar())
            self._connection.commit()
        except DATABASE_UNAVAILABLE_ERRORS:
            self.release()
            raise
        return is_held
