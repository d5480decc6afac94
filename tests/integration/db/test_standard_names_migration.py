"""Migration 0006 renames every schema object, and converts sentences to reason codes."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import inspect, select

from agent.db.database import Database
from agent.db.models import Base, Study
from cadcore.reasons import make_reason
from tests.support.screening.released_data import unpack_release_0_3_0


def get_object_names(engine):
    """Return the names of all constraints, indexes and sequences of the declared tables."""
    inspector = inspect(engine)
    names = set(inspector.get_sequence_names()) if engine.name == "postgresql" else set()
    for table in Base.metadata.tables:
        objects = (
            inspector.get_pk_constraint(table),
            *inspector.get_foreign_keys(table),
            *inspector.get_unique_constraints(table),
            *inspector.get_check_constraints(table),
            *inspector.get_indexes(table),
        )
        names.update(schema_object["name"] for schema_object in objects)
    return names


def assert_migration_gives_declared_names(migrated_url, declared_url, data_directory):
    migrated, declared = Database(migrated_url), Database(declared_url)
    migrated.migrate(data_directory)
    Base.metadata.create_all(declared.engine)
    assert "fk_jobs_study_id" in get_object_names(declared.engine)
    assert get_object_names(migrated.engine) == get_object_names(declared.engine)


def update_released_database(node, statement, *parameters):
    unpack_release_0_3_0(node)
    connection = sqlite3.connect(node.directory / "data" / "ledger.sqlite")
    with closing(connection), connection:
        connection.execute(statement, parameters)


def test_migration_gives_declared_names_in_sqlite(tmp_path):
    urls = (f"sqlite:///{tmp_path / name}" for name in ("migrated", "declared"))
    assert_migration_gives_declared_names(*urls, tmp_path)


def test_migration_gives_declared_names_in_postgresql(postgres, tmp_path):
    assert_migration_gives_declared_names(
        postgres.create_database(), postgres.create_database(), tmp_path
    )


def test_migration_keeps_id_counter_of_renamed_table(node):
    update_released_database(node, "UPDATE sqlite_sequence SET seq = 900 WHERE name = 'entries'")
    with node.configure().context.database.engine.connect() as connection:
        counters = dict(connection.exec_driver_sql("SELECT name, seq FROM sqlite_sequence").all())
    assert counters["events"] == 900
    assert counters.keys() <= Base.metadata.tables.keys()


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("its images were rejected", make_reason("images_rejected")),
        ("another sentence", make_reason("text", text="another sentence")),
    ],
)
def test_migration_converts_ignore_sentence_to_reason(node, sentence, expected):
    update_released_database(node, "UPDATE studies SET ignored_because = ? WHERE id = 1", sentence)
    assert node.configure().query_rows(select(Study.ignore_reason).filter_by(id=1)) == [expected]
