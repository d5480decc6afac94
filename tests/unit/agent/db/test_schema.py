"""The migrations and the ORM models describe one schema."""

import re

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, inspect

from agent.db.models import Base


def get_check_constraints(engine):
    inspector = inspect(engine)
    return {
        (constraint["name"], re.sub(r"\s", "", constraint["sqltext"]))
        for table in Base.metadata.tables
        for constraint in inspector.get_check_constraints(table)
    }


def test_migrations_create_the_declared_tables(node):
    with node.configure().context.database.engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_migrations_create_the_declared_check_constraints(node):
    Base.metadata.create_all(declared := create_engine("sqlite://"))
    migrated = node.configure().context.database.engine
    assert get_check_constraints(migrated) == get_check_constraints(declared) != set()


def test_database_of_newer_release_is_refused(node, cli):
    with node.configure().context.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert "a newer release wrote" in cli("status", *node.config_option, fails=True)
