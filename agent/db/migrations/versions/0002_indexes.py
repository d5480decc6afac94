"""Indexes for the programme's figures and for the queue of studies."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    columns = """patient_id acquired purpose origin state lung_rads confirmed_lung_rads
        final_lung_rads first_result_at last_image_at"""
    op.create_index("ix_studies_figures", "studies", columns.split())
    due = sa.text("due_at IS NOT NULL")
    op.create_index(
        "ix_studies_queue",
        "studies",
        ["origin", "acquired"],
        sqlite_where=due,
        postgresql_where=due,
    )
