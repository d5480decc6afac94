"""Injects crashes, a full disk and database errors into commits and file operations."""

import errno
import io
import os
import sqlite3
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from sqlalchemy.engine.default import DefaultDialect

from agent.storage.file_store import FileStore

# A read-only database, too many connections, a shutdown, and a server that is starting.
OUTAGE_SQLSTATES = ("25006", "53300", "57P01", "57P03")
_DISK_FULL_SQLSTATE = "53100"


class SimulatedCrash(BaseException):
    """The process was killed."""


@dataclass
class Fault:
    """One fault, which follows `skip_count` fault points of its `operation`.

    Each commit and each file operation has one fault point before it, and one after it.
    """

    # "crash", or "error": ENOSPC from a file operation, and an outage from a commit.
    kind: str
    # "commit", "file" or "any".
    operation: str = "any"
    skip_count: int = 0


class FaultInjector:
    """Set `fault`, `is_disk_full` or `is_database_down`. They apply only within `activate`."""

    def __init__(self):
        self.fault = None
        self.is_disk_full = self.is_database_down = False
        # The database has space of its own, so a full disk fails no commit.
        self.has_database_space = False
        # A killed process runs no `finally` block, so every operation fails until this is reset.
        self.has_crashed = False
        self.on_crash = lambda: None
        self.is_active = False
        self.injected_count = self.commit_count = 0

    @contextmanager
    def activate(self, is_active=True):
        """Apply the faults within the block or, without `is_active`, exempt it from them."""
        was_active, self.is_active = self.is_active, is_active
        try:
            yield
        finally:
            self.is_active = was_active

    def crash(self):
        """Mark the process as killed, and return the exception that unwinds it."""
        if not self.has_crashed:
            self.has_crashed = True
            with self.activate(False):
                self.on_crash()
        return SimulatedCrash()

    def _is_error_due(self, operation):
        """Pass a fault point. Raise `SimulatedCrash`, or return whether the operation must fail."""
        if self.has_crashed:
            raise SimulatedCrash
        if (fault := self.fault) is None or fault.operation not in ("any", operation):
            return False
        fault.skip_count -= 1
        if fault.skip_count >= 0:
            return False
        self.fault = None
        self.injected_count += 1
        if fault.kind == "crash":
            raise self.crash()
        return True

    def _make_database_error(self, dialect, is_disk_full=False):
        if dialect.name == "sqlite":
            error = sqlite3.OperationalError(
                "database or disk is full" if is_disk_full else "database is locked"
            )
            error.sqlite_errorcode = sqlite3.SQLITE_FULL if is_disk_full else sqlite3.SQLITE_BUSY
            error.sqlite_errorname = "SQLITE_FULL" if is_disk_full else "SQLITE_BUSY"
            return error
        sqlstate = OUTAGE_SQLSTATES[self.injected_count % len(OUTAGE_SQLSTATES)]
        fields = {
            "S": "ERROR",
            "C": _DISK_FULL_SQLSTATE if is_disk_full else sqlstate,
            "M": "fault",
        }
        return dialect.loaded_dbapi.ProgrammingError(fields)

    def wrap_file_function(self, function, is_allocating, is_write=lambda *_, **__: True):
        """Return `function` with fault points around the calls for which `is_write` is true."""

        def call_with_faults(*arguments, **keywords):
            if not (self.is_active and is_write(*arguments, **keywords)):
                return function(*arguments, **keywords)
            if self._is_error_due("file") or (self.is_disk_full and is_allocating(*arguments)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            result = function(*arguments, **keywords)
            if self.fault and self.fault.kind == "crash":
                self._is_error_due("file")
            return result

        return call_with_faults

    def wrap_commit(self, commit):
        """Return `commit` with fault points. An error after it models a lost response."""

        def commit_with_faults(dialect, connection):
            self.commit_count += 1
            if not self.is_active:
                return commit(dialect, connection)
            is_full = self.is_disk_full and not self.has_database_space
            if self._is_error_due("commit") or is_full:
                connection.rollback()
                raise self._make_database_error(dialect, is_full)
            commit(dialect, connection)
            if self._is_error_due("commit"):
                raise self._make_database_error(dialect)

        return commit_with_faults

    def wrap_execute(self, execute):
        """Return `execute`, which fails after a crash and while the database is down."""

        def execute_with_faults(dialect, cursor, statement, *arguments):
            if self.is_active and self.has_crashed:
                raise SimulatedCrash
            # SQLite's lock is polled in real time, so its outage starts at the next statement.
            if self.is_active and self.is_database_down and not statement.startswith("BEGIN"):
                raise self._make_database_error(dialect)
            return execute(dialect, cursor, statement, *arguments)

        return execute_with_faults


def _is_new_path(path, *_):
    return not os.path.lexists(path)


def _has_write_mode(file, mode="r", *_, **__):
    return not isinstance(file, int) and not set(mode).isdisjoint("wax")


def _has_create_flag(_path, flags, *_, **__):
    return bool(flags & os.O_CREAT)


@contextmanager
def inject_faults():
    """Yield a `FaultInjector` that controls this process's commits and file operations."""
    injector, get_free_bytes = FaultInjector(), FileStore.get_free_bytes
    wrap = injector.wrap_file_function
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", wrap(os.link, lambda *_: True))
        patch.setattr(os, "mkdir", wrap(os.mkdir, _is_new_path))
        patch.setattr(os, "open", wrap(os.open, _is_new_path, _has_create_flag))
        patch.setattr(io, "open", wrap(io.open, _is_new_path, _has_write_mode))
        for name in ("unlink", "rmdir", "rename", "replace", "fsync"):
            patch.setattr(os, name, wrap(getattr(os, name), lambda *_: False))
        patch.setattr(DefaultDialect, "do_commit", injector.wrap_commit(DefaultDialect.do_commit))
        patch.setattr(
            DefaultDialect, "do_execute", injector.wrap_execute(DefaultDialect.do_execute)
        )
        patch.setattr(
            FileStore,
            "get_free_bytes",
            lambda file_store: 0 if injector.is_disk_full else get_free_bytes(file_store),
        )
        yield injector
