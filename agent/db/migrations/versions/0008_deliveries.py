"""Records what each destination may hold, and under which patient each revision was rendered.

Import no product code here.
"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_REASSIGNMENT_PREFIX = "from patient "


def upgrade() -> None:
    """Add the columns, and derive them from the jobs and from the audit trail."""
    op.add_column(
        "jobs", sa.Column("may_be_stored", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("results", sa.Column("patient_id", sa.Integer()))
    op.add_column("results", sa.Column("revocation", sa.Text()))
    op.add_column("payloads", sa.Column("sources", sa.JSON()))
    op.execute(
        "UPDATE jobs SET may_be_stored = TRUE WHERE kind = 'delivery' "
        "AND (state IN ('sent', 'committing', 'committed') OR attempts > 0)"
    )
    op.execute(
        "UPDATE results SET patient_id = "
        "(SELECT original_patient_id FROM studies WHERE studies.id = results.study_id)"
    )
    connection = op.get_bind()
    # Newest first, so that each revision ends with the patient of the first reassignment after it.
    reassignments = connection.execute(
        sa.text(
            "SELECT study_id, at, detail FROM audit WHERE action = 'corrected' ORDER BY id DESC"
        )
    ).all()
    for study_id, reassigned_at, detail in reassignments:
        if (patient_id := detail.removeprefix(_REASSIGNMENT_PREFIX)) == detail:
            continue
        connection.execute(
            sa.text(
                "UPDATE results SET patient_id = :patient_id "
                "WHERE study_id = :study_id AND at < :reassigned_at"
            ),
            {"patient_id": int(patient_id), "study_id": study_id, "reassigned_at": reassigned_at},
        )
