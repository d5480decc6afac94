"""The upgrade keeps pending backfill tasks as jobs, and resumes the lookups that were abandoned."""

from alembic import command
from sqlalchemy import create_engine, text

from agent.db.database import make_alembic_config


def upgrade_rows(directory, insert_statement, query):
    """Run `insert_statement` on schema 0006, upgrade, and return the rows of `query`."""
    engine = create_engine(f"sqlite:///{directory / 'ledger.sqlite'}")
    with engine.begin() as connection:
        command.upgrade(make_alembic_config(connection, directory), "0006")
        connection.execute(text(insert_statement))
        command.upgrade(make_alembic_config(connection, directory), "head")
        rows = connection.execute(text(query)).all()
    engine.dispose()
    return rows


def test_upgrade_turns_backfill_tasks_into_jobs(tmp_path):
    rows = upgrade_rows(
        tmp_path,
        "INSERT INTO backfill_tasks (kind, value, send, failures, error) VALUES "
        "('day', '2020-01-02', 1, 0, ''), ('study', '1.2.3', 0, 5, 'refused')",
        "SELECT kind, key, state, send, attempts, error FROM jobs ORDER BY priority",
    )
    assert rows == [
        ("backfill", "study:1.2.3", "retrying", False, 5, "refused"),
        ("backfill", "day:2020-01-02", "queued", True, 0, ""),
    ]


def test_upgrade_resumes_only_abandoned_lookups(tmp_path):
    rows = upgrade_rows(
        tmp_path,
        "INSERT INTO jobs (study_id, kind, state, attempts, error, priority, version, send) VALUES "
        "(1, 'lookup', 'idle', 14, '', 0, 0, 0), (2, 'lookup', 'idle', 0, '', 0, 0, 0)",
        "SELECT state, due_at IS NOT NULL FROM jobs ORDER BY study_id",
    )
    assert rows == [("retrying", True), ("idle", False)]
