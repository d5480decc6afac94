"""Migration 0008 derives what each destination holds, and whom each revision names."""

import sqlite3
from contextlib import closing

from alembic import command
from sqlalchemy import create_engine, select

from agent.db.database import make_alembic_config
from agent.db.models import Job, Result, Study
from agent.pipeline.outbox import DELIVERED_STATES
from tests.support.screening.released_data import unpack_release_0_3_0


def upgrade_released_database(node, revision):
    unpack_release_0_3_0(node)
    path = node.directory / "data" / "ledger.sqlite"
    engine = create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        command.upgrade(make_alembic_config(connection, path.parent), revision)
    engine.dispose()
    return path


def test_migration_marks_delivered_payloads_as_stored(node):
    unpack_release_0_3_0(node)
    deliveries = node.configure().query_rows(select(Job).filter_by(kind="delivery"))
    assert any(job.may_be_stored for job in deliveries)
    for job in deliveries:
        assert job.may_be_stored == (job.state in DELIVERED_STATES or job.attempts > 0)


def test_migration_gives_a_revision_the_patient_before_a_later_reassignment(node):
    with (
        closing(sqlite3.connect(upgrade_released_database(node, "0007"))) as connection,
        connection,
    ):
        result_id, study_id, at = connection.execute(
            "SELECT id, study_id, at FROM results"
        ).fetchone()
        connection.executemany(
            "INSERT INTO audit (at, actor, action, study_id, detail) "
            "VALUES (?, 'PACS', 'corrected', ?, ?)",
            [(at + offset, study_id, f"from patient {900 + offset}") for offset in (-1, 1, 2)],
        )
    assert node.configure().query_rows(select(Result.patient_id).filter_by(id=result_id)) == [901]
    other_results = select(Result.patient_id == Study.original_patient_id).join(
        Study, Study.id == Result.study_id
    )
    assert set(node.query_rows(other_results.where(Study.id != study_id))) == {True}
