"""Queues a purge job for each study whose images an interrupted purge has left on disk.

Import no product code here.
"""

import hashlib

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    """Queue the purged studies that have more received files than instance rows."""
    data_directory = op.get_context().config.attributes["data_directory"]  # type: ignore[union-attr]
    connection = op.get_bind()
    purged_studies = sa.text(
        "SELECT id, uid, (SELECT count(*) FROM instances WHERE study_id = studies.id) "
        "FROM studies WHERE purged_at IS NOT NULL"
    )
    for study_id, uid, instance_count in connection.execute(purged_studies).all():
        digest = hashlib.sha256(uid.encode()).hexdigest()[:32]
        received_files = data_directory.glob(f"studies/{digest[:2]}/{digest[2:]}/received/*")
        if len(list(received_files)) > instance_count:
            connection.execute(
                sa.text(
                    "INSERT INTO jobs (kind, state, key, due_at, attempts, error, priority, version, send) "
                    "VALUES ('purge', 'queued', :key, 0, 0, '', 0, 0, false)"
                ),
                {"key": str(study_id)},
            )
