"""Backfill, imports, purges, erasures and backups become jobs, which need no study.

Import no product code here.
"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_JOB_STATES = {
    "lookup": ("idle", "queued", "retrying"),
    "analysis": ("idle", "measuring", "judging", "rendering", "failed"),
    "history": ("idle", "drawing"),
    "delivery": ("held", "pending", "sent", "committing", "committed", "superseded", "dropped"),
    **dict.fromkeys(("backfill", "import", "purge", "erasure", "backup"), ("queued", "retrying")),
}


def upgrade() -> None:
    """Add a key and arguments to `jobs`, and never reuse the ID of a deleted one."""
    state_check = " OR ".join(
        f"kind = '{kind}' AND state IN ({', '.join(map(repr, states))})"
        for kind, states in _JOB_STATES.items()
    )
    with op.batch_alter_table("jobs", table_kwargs={"sqlite_autoincrement": True}) as table:
        table.alter_column("study_id", existing_type=sa.Integer(), nullable=True)
        table.add_column(sa.Column("key", sa.Text()))
        table.add_column(sa.Column("arguments", sa.JSON()))
        table.create_unique_constraint(op.f("uq_jobs_kind_key"), ["kind", "key"])
        table.drop_constraint(op.f("ck_jobs_state"), type_="check")
        table.create_check_constraint(op.f("ck_jobs_state"), state_check)
    # An import that an earlier release left unfinished is due at once.
    op.execute(
        "INSERT INTO jobs (kind, state, key, due_at, attempts, error, priority, version, send) "
        "SELECT 'import', 'queued', 'queue', 0, 0, '', 0, 0, false FROM import_chunks LIMIT 1"
    )
