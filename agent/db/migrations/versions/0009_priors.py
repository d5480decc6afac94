"""Backfill tasks become jobs, abandoned lookups resume, and each archive has a last polled day.

Import no product code here.
"""

import time

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_DAY_SECONDS = 86_400


def upgrade() -> None:
    """Move the rows of `backfill_tasks` to `jobs`, and drop that table."""
    now = time.time()
    op.get_bind().execute(
        sa.text(
            """INSERT INTO jobs
            (kind, state, key, due_at, deadline, attempts, error, priority, version, send, may_be_stored)
            SELECT 'backfill', CASE WHEN failures > 0 THEN 'retrying' ELSE 'queued' END,
                kind || ':' || value, id, :deadline, failures, error,
                CASE WHEN kind = 'study' THEN 0 ELSE 1 END, 0, send, false
            FROM backfill_tasks ORDER BY id"""
        ).bindparams(sa.bindparam("deadline", now + 30 * _DAY_SECONDS, sa.Double()))
    )
    op.drop_table("backfill_tasks")
    # A lookup that has succeeded or was cancelled has no attempts, so these were abandoned.
    op.get_bind().execute(
        sa.text(
            """UPDATE jobs SET state = 'retrying', due_at = 1, deadline = :deadline
            WHERE kind = 'lookup' AND state = 'idle' AND attempts > 0"""
        ),
        {"deadline": now + _DAY_SECONDS},
    )
    op.add_column("peers", sa.Column("polled_on", sa.Date()))
