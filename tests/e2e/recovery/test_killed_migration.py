"""A schema migration is atomic, even if its process is killed."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.screening.released_data import (
    assert_recorded_api_responses,
    unpack_release_0_2_0,
)

# Takes the database's path, and the start of the statement after which it kills itself.
MIGRATION_SCRIPT = """
import os, pathlib, signal, sqlalchemy, sys
from agent.db.database import Database

path, statement = sys.argv[1:]
database = Database(f"sqlite:///{path}")

# With so small a cache, the changes reach the disk before the commit.
@sqlalchemy.event.listens_for(database.engine, "connect")
def shrink_cache(connection, _):
    connection.execute("PRAGMA cache_size=2")

@sqlalchemy.event.listens_for(database.engine, "after_cursor_execute")
def kill_process(_connection, _cursor, sql, *_):
    if sql.strip().startswith(statement):
        os.kill(os.getpid(), signal.SIGKILL)

database.migrate(pathlib.Path(path).parent)
"""


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize(
    "statement", ["INSERT INTO entries", "DROP TABLE studies", "DROP TABLE jobs", "UPDATE alembic"]
)
def test_migration_loses_nothing_when_killed(node, statement):
    recorded, path = unpack_release_0_2_0(node), node.directory / "data" / "ledger.sqlite"
    original_dump = dump_database(path)
    process = subprocess.run([sys.executable, "-c", MIGRATION_SCRIPT, path, statement])
    assert process.returncode == -signal.SIGKILL
    assert dump_database(path) == original_dump
    assert_recorded_api_responses(node.configure().context, recorded)
