"""Studies get a summary of their nodules, and review items the kind `uncertain_growth`.

The summary is derived from the stored findings when the data directory is next opened.
"""

from datetime import date

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_UID_COLUMNS = ("undecided_uids", "uncertain_growth_uids", "followed_uids", "measured_uids")
_REVIEW_KINDS = (
    "'contradicted', 'raised', 'unanalysed', 'unconfirmed', 'uncertain_growth', 'doubtful_prior', "
    "'doubtful_date', 'other_patient', 'awaiting_flags', 'refused', 'failed', 'unmatched', "
    "'finds', 'held'"
)


def upgrade() -> None:
    for column in (
        *(sa.Column(name, sa.JSON, nullable=False, server_default="[]") for name in _UID_COLUMNS),
        sa.Column("decidable_mark_count", sa.Integer, nullable=False, server_default="0"),
        sa.Column("has_opacity", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("max_probability", sa.Double),
        sa.Column("risk_score", sa.Double, server_default="0"),
    ):
        op.add_column("studies", column)
    _replace_kind_constraints()
    count_refused_annotations = sa.text(
        "UPDATE studies SET unanalysed_marks = 1 "
        "WHERE refusal IS NOT NULL AND origin = 'live' AND measured LIKE :pattern"
    )
    op.execute(count_refused_annotations.bindparams(pattern='%"marked":true%'))
    op.execute(
        "UPDATE studies SET risk_score = NULL "
        "WHERE confirmed_nodules + unconfirmed_nodules + unanalysed_marks > 0"
    )
    expire_status = sa.text(
        "UPDATE patients SET standing_changes_on = :day "
        "WHERE id IN (SELECT patient_id FROM studies WHERE risk_score IS NULL)"
    )
    op.execute(expire_status.bindparams(day=date(1970, 1, 1)))


def _replace_kind_constraints() -> None:
    connection = op.get_bind()
    is_sqlite = connection.dialect.name == "sqlite"
    # SQLite recreates the table, which would let it reissue the IDs of erased patients.
    select_last_id = sa.text("SELECT seq FROM sqlite_sequence WHERE name = 'patients'")
    last_patient_id = connection.scalar(select_last_id) if is_sqlite else None
    for table_name, column_name in (("patients", "attention"), ("attention", "kind")):
        options = {"sqlite_autoincrement": table_name == "patients"}
        with op.batch_alter_table(table_name, table_kwargs=options) as table:
            table.drop_constraint(op.f(f"ck_{table_name}_{column_name}"), type_="check")
            table.create_check_constraint(column_name, f"{column_name} IN ({_REVIEW_KINDS})")
    if last_patient_id:
        op.execute("DELETE FROM sqlite_sequence WHERE name = 'patients'")
        restore_last_id = sa.text("INSERT INTO sqlite_sequence VALUES ('patients', :last_id)")
        op.execute(restore_last_id.bindparams(last_id=last_patient_id))
