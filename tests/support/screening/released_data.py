"""The data directories that earlier releases wrote, and those releases' API responses.

That of 0.2.0, at schema `0002`, has studies in each state, all but the last one purged, a merge,
decisions, events, an outcome, accounts, an undelivered result and a site's model.

That of 0.3.0, at schema `0003`, was written under `hold_for_review` and has no images left. Each
Patient ID names a case: SIGNED, FLEISCHNER, HELD, CORRECTED, SUPERSEDED (corrected after its
signature), GROWING (two signed studies), REFUSED and UNDECIDED (signed, incidental, one detection).
"""

import json
import shutil
from datetime import datetime

from alembic import command
from sqlalchemy import MetaData, create_engine, func, select

from agent.db import accounts
from agent.db.database import Database, make_alembic_config
from agent.db.models import User
from agent.runtime import clock
from tests.support.caching import get_cache_path, memoize_on_disk
from tests.support.environment import RELEASES
from tests.support.web_client import create_client

WRITE_TIME = datetime(2027, 1, 5, 21)


def extract_archive(name):
    """Return the run's shared directory with the content of the archive `name`. Do not change it."""
    key = "release", name, (RELEASES / name).stat().st_mtime_ns
    directory = get_cache_path("directory", key)
    memoize_on_disk(lambda: shutil.unpack_archive(RELEASES / name, directory), key)
    return directory


def unpack_release_0_2_0(node):
    """Make it the data directory of `node`, set the clock to `WRITE_TIME`, and return its records."""
    clock.set_time(WRITE_TIME)
    shutil.copytree(extract_archive("0002.tar.xz"), node.directory / "data")
    recorded = json.loads((RELEASES / "0002.json").read_text())
    # A cancer closes the referral that 0.2.0 gave as this patient's exit reason.
    recorded["api"]["/api/v1/patients/2"]["exit_reason"] = "Lung cancer: screening has ended"
    return recorded


def unpack_release_0_3_0(node):
    """Make it the data directory of `node`, set the clock to its time, and return its records."""
    recorded = json.loads((RELEASES / "0003.json").read_text())
    clock.set_time(datetime.fromisoformat(recorded["written_at"]))
    shutil.copytree(extract_archive("0003.tar.xz"), node.directory / "data")
    return recorded


def copy_to_postgresql(node, url, revision):
    """Copy the unmigrated SQLite database of `node`, at schema `revision`, to the one at `url`."""
    source = create_engine(f"sqlite:///{node.directory}/data/ledger.sqlite")
    target, metadata = Database(url).engine, MetaData()
    with source.connect() as reader, target.begin() as writer:
        command.upgrade(make_alembic_config(writer, None), revision)
        metadata.reflect(reader)
        for table in metadata.sorted_tables:
            rows = reader.execute(select(table)).mappings().all()
            if rows and table.name != "alembic_version":
                writer.execute(table.insert(), list(map(dict, rows)))
                if "id" in table.c:
                    sequence = func.pg_get_serial_sequence(table.name, "id")
                    writer.execute(select(func.setval(sequence, func.max(table.c.id))))
    source.dispose()
    target.dispose()


def select_expected_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: select_expected_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected))
    return actual


def assert_recorded_api_responses(context, recorded):
    with context.database.write() as session:
        token = accounts.create_token(session.scalars(select(User).filter_by(name="admin")).one())
    client = create_client(context)
    for path, expected in recorded["api"].items():
        response = client.get(path, headers={"Authorization": f"Bearer {token}"})
        assert select_expected_keys(response.json(), expected) == expected, path
