"""The database engine, its transactions and its migration."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.orm import Session

from agent.db.drivers.errors import classify_driver_error
from agent.db.drivers.postgresql import create_postgresql_engine, disable_timeouts
from agent.db.models import Job
from agent.runtime import clock
from agent.runtime.notifier import Notifier
from cadcore.errors import InputError

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
WRITE_BATCH_SIZE = 50
_ADVISORY_LOCK_KEY = 0x50455249
_BUSY_TIMEOUT_SECONDS = 10
_LOCK_POLL_MILLISECONDS = 8
# Batched transactions hold the write lock for this long, and then release it for the pause.
_BATCH_DURATION_SECONDS = 0.12
_BATCH_PAUSE_SECONDS = 0.02
K = TypeVar("K")


@dataclass(frozen=True)
class TransactionHooks:
    """Callbacks by which a higher layer updates derived rows in every write transaction."""

    after_flush: Callable[[Session], None]
    before_commit: Callable[[Session], None]


class Database:
    """A SQLite or PostgreSQL database, with snapshot reads and serialized writes."""

    def __init__(self, url: str, hooks: TransactionHooks | None = None) -> None:
        self._hooks = hooks
        # Notified after each commit that added or changed a job.
        self.job_notifier = Notifier()
        self.engine = _create_engine(url)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        event.listen(self.engine, "handle_error", classify_driver_error, retval=True)
        # This also runs at exit, since closing the last connection checkpoints SQLite's log.
        weakref.finalize(self, self.engine.dispose)

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a session on one consistent snapshot. It blocks no writer."""
        with Session(self.engine, expire_on_commit=False, autoflush=False) as session:
            session.connection().exec_driver_sql(
                "BEGIN"
                if self.is_sqlite
                else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
            )
            yield session

    @contextmanager
    def write(self, run_hooks: bool = True) -> Iterator[Session]:
        """Yield a session that holds the write lock, so that read-modify-write is safe.

        With `run_hooks=False` no derived row is updated, as when recording that this update fails.
        """
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            event.listen(session, "after_flush", self._on_flush)
            self._acquire_write_lock(session.connection())
            yield session
            if run_hooks:
                self._run_commit_hook(session)
        if session.info.get("has_job_changes"):
            self.job_notifier.notify()

    def run_batched_transactions(self, callback: Callable[[Session], bool]) -> None:
        """Repeat `callback` until it returns False, in transactions too short to starve a writer."""
        while True:
            with self.write() as session:
                deadline = clock.get_monotonic_time() + _BATCH_DURATION_SECONDS
                while (has_more := callback(session)) and clock.get_monotonic_time() < deadline:
                    self._run_commit_hook(session)
            if not has_more:
                return
            clock.sleep(_BATCH_PAUSE_SECONDS)

    def write_in_batches(
        self,
        keys: Sequence[K],
        write: Callable[[Session, Sequence[K]], None],
        batch_size: int = WRITE_BATCH_SIZE,
    ) -> None:
        """Call `write` for each slice of `batch_size` of `keys`, in batched transactions."""
        starts = iter(range(0, len(keys), batch_size))

        def write_next_batch(session: Session) -> bool:
            if (start := next(starts, None)) is not None:
                write(session, keys[start : start + batch_size])
            return start is not None

        if keys:
            self.run_batched_transactions(write_next_batch)

    def _on_flush(self, session: Session, _flush_context: object) -> None:
        if any(isinstance(row, Job) for row in (*session.new, *session.dirty)):
            session.info["has_job_changes"] = True
        if self._hooks:
            self._hooks.after_flush(session)

    def _run_commit_hook(self, session: Session) -> None:
        if self._hooks:
            self._hooks.before_commit(session)

    def _acquire_write_lock(self, connection: Connection) -> None:
        if not self.is_sqlite:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})")
            return
        # SQLite's busy handler backs off, and would miss the pauses between batched transactions.
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        connection.exec_driver_sql(f"PRAGMA busy_timeout={_LOCK_POLL_MILLISECONDS}")
        try:
            while True:
                try:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    return
                except OperationalError as error:
                    if "locked" not in str(error.orig) or time.monotonic() > deadline:
                        raise
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * _BUSY_TIMEOUT_SECONDS}")

    def migrate(self, data_directory: Path) -> None:
        """Upgrade the schema in one transaction. Some migrations convert files in `data_directory`."""
        scripts = (MIGRATIONS_DIRECTORY / "versions").glob("0*.py")
        revisions = sorted(path.name.split("_")[0] for path in scripts)
        try:
            with self.engine.connect() as connection:
                current = None
                if inspect(connection).has_table("alembic_version"):
                    current = connection.scalar(text("SELECT version_num FROM alembic_version"))
        except DBAPIError as error:
            raise InputError(f"the database cannot be opened: {error.orig}") from None
        if current not in (None, *revisions):
            raise InputError(
                f"the database has schema {current}, which a newer release wrote; "
                f"this release reads up to {revisions[-1]}"
            )
        if current == revisions[-1]:
            return
        from alembic import command

        with self.engine.connect() as connection:
            if self.is_sqlite:
                # To alter a table SQLite drops it, which would delete every row that refers to it.
                connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
            else:
                disable_timeouts(connection)
            try:
                self._acquire_write_lock(connection)
                command.upgrade(make_alembic_config(connection, data_directory), "head")
                connection.commit()
            finally:
                connection.invalidate()


def _create_engine(url: str) -> Engine:
    # The URL may hold a password, so no message quotes it.
    try:
        parsed_url = make_url(url)
    except (ArgumentError, ValueError):
        raise InputError("`database_url` is not a SQLite or PostgreSQL URL") from None
    # Statement parameters hold names and IDs, and must stay out of logged errors.
    options = {"hide_parameters": True, "max_overflow": 60}
    if parsed_url.get_backend_name() in ("postgres", "postgresql"):
        try:
            return create_postgresql_engine(parsed_url, _BUSY_TIMEOUT_SECONDS, **options)
        except ModuleNotFoundError:
            raise InputError("a PostgreSQL `database_url` needs the `postgres` extra") from None
    if parsed_url.get_backend_name() != "sqlite" or not parsed_url.database:
        raise InputError("`database_url` is not a SQLite or PostgreSQL URL")
    Path(parsed_url.database).touch(0o600)
    engine = create_engine(parsed_url, connect_args={"timeout": _BUSY_TIMEOUT_SECONDS}, **options)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def make_alembic_config(connection: Connection, data_directory: Path) -> Any:
    """Return the Alembic configuration that runs the migrations on `connection`."""
    import alembic.config

    attributes = {"connection": connection, "data_directory": data_directory}
    config = alembic.config.Config(attributes=attributes)
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    return config


def _configure_sqlite(connection: Any, _record: Any) -> None:
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
