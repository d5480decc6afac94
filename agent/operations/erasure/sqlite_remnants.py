"""Removes deleted content from the SQLite database file and its write-ahead log."""

import mmap
import time
from collections.abc import Sequence
from pathlib import Path

from agent.context import AppContext
from cadcore.errors import InputError

_CHECKPOINT_TIMEOUT_SECONDS = 60


def remove_sqlite_remnants(context: AppContext, search_texts: Sequence[str] | None) -> None:
    """Remove all copies of deleted rows, rewriting the database only if it has one of `search_texts`.

    SQLite zeroes deleted content, but the WAL keeps old pages, and a page may keep a row that moved.
    With None, the database is always rewritten. A process whose other threads use the database
    must pass None, because closing a file drops all of the process's locks on it.
    """
    if not context.database.is_sqlite:
        return
    _truncate_wal(context)
    if search_texts is not None and not _database_contains(context, search_texts):
        return
    with context.database.engine.connect() as connection:
        # VACUUM's temporary copy must stay on the data directory's volume.
        quoted_directory = str(context.file_store.root.resolve()).replace("'", "''")
        connection.exec_driver_sql(f"PRAGMA temp_store_directory = '{quoted_directory}'")
        try:
            connection.exec_driver_sql("VACUUM")
        finally:
            connection.exec_driver_sql("PRAGMA temp_store_directory = ''")
    _truncate_wal(context)


def _database_contains(context: AppContext, texts: Sequence[str]) -> bool:
    context.database.engine.dispose()
    with (
        Path(str(context.database.engine.url.database)).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return any(content.find(text.encode()) >= 0 for text in texts if text)


def _truncate_wal(context: AppContext) -> None:
    deadline = time.monotonic() + _CHECKPOINT_TIMEOUT_SECONDS
    with context.database.engine.connect() as connection:
        connection.detach()
        # Each attempt blocks writers, so it must not wait long for a reader.
        connection.exec_driver_sql("PRAGMA busy_timeout=100")
        while connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            if time.monotonic() > deadline:
                raise InputError(
                    "the rows are erased, but a read transaction kept copies in the database's write-ahead "
                    f"log for over {_CHECKPOINT_TIMEOUT_SECONDS} s; the node tries again"
                )
            time.sleep(0.2)
