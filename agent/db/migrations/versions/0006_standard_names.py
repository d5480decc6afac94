"""Tables and columns take the names of the ORM models, and stored sentences become reason codes.

Constraints, indexes and sequences are renamed with their tables and columns. Values under CHECK
constraints and the keys of stored JSON keep their strings. Import no product code here.
"""

import json
import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_TABLE_NAMES = {
    "attention": "review_items",
    "entries": "events",
    "evidence": "artifacts",
    "import_parts": "import_chunks",
    "work": "jobs",
}
# By the old name of the table.
_COLUMN_NAMES = {
    "patients": {
        "attempts": "contact_attempts",
        "proven": "labeled_nodules",
        "eligibility_why": "eligibility_reason",
        "eligibility_by": "eligibility_criteria",
        "task": "next_action",
        "attention": "review_reason",
        "booking": "appointment_status",
        "why": "status_explanation",
        "from_study": "source_study_id",
        "from_entry": "source_event_id",
        "latest_study": "latest_study_id",
        "standing_changes_on": "status_expires_on",
    },
    "studies": {
        "filed_under": "original_patient_id",
        "ignored_because": "ignore_reason",
        "shows_no_lungs": "has_no_lungs",
        "foreign_objects": "foreign_object_count",
        "other_objects": "other_object_count",
        "looked_up_at": "priors_queried_at",
        "measured": "measured_study",
        "judged_at": "findings_built_at",
        "category_with_finds": "category_with_detections",
        "confirmed_nodules": "confirmed_nodule_count",
        "unconfirmed_nodules": "unconfirmed_nodule_count",
        "unmatched_nodules": "unmatched_nodule_count",
        "unanalysed_marks": "unprocessed_annotation_count",
        "decidable_mark_count": "decidable_annotation_count",
        "has_doubtful_prior": "has_ambiguous_prior",
        "has_doubtful_date": "has_date_conflict",
        "raised_at": "category_raised_at",
        "worsened_at": "findings_worsened_at",
    },
    "observations": {
        "made_by": "model_identity",
        "also_known_as": "alias_uids",
    },
    "entries": {
        "content": "payload",
        "happened_on": "occurred_on",
        "retracts": "reverted_event_id",
        "key": "idempotency_key",
    },
    "imports": {
        "rows": "row_count",
    },
    "messages": {
        "doubt": "review_reason",
    },
    "results": {
        "released": "is_signed",
    },
}
# The indexes whose names do not follow from their table and columns.
_INDEX_NAMES = {
    "ix_messages_doubtful": "ix_messages_pending",
    "ix_studies_figures": "ix_studies_statistics",
}
_SQLITE_CONSTRAINT_NAME = re.compile(r"(?<=CONSTRAINT )\"?(\w+)\"?")
_IGNORE_CODES = {
    "the study has no chest CT": "no_chest_ct",
    "a rule in the configuration": "configuration_rule",
    "its images were rejected": "images_rejected",
    "its images were moved to another study": "images_moved",
    "the archive has moved it to another patient": "moved_by_archive",
}


def upgrade() -> None:
    """Rename the schema's objects, then convert the sentences in `studies`."""
    connection = op.get_bind()
    for old_table in sorted({*_TABLE_NAMES, *_COLUMN_NAMES}):
        table = _TABLE_NAMES.get(old_table, old_table)
        if table != old_table:
            op.rename_table(old_table, table)
        for old_column, column in _COLUMN_NAMES.get(old_table, {}).items():
            op.execute(f'ALTER TABLE {table} RENAME COLUMN "{old_column}" TO {column}')
        if connection.dialect.name == "sqlite":
            _rename_sqlite_objects(connection, old_table, table)
        else:
            _rename_postgresql_objects(connection, old_table, table)
    _convert_reason_sentences(connection)


def _get_object_name(old_name: str, old_table: str) -> str:
    """Return the new name of a constraint or index, which has the form `prefix_table_suffix`."""
    if old_name in _INDEX_NAMES:
        return _INDEX_NAMES[old_name]
    match = re.fullmatch(rf"(pk|fk|uq|ck|ix)_{old_table}(?:_(\w+))?", old_name)
    if match is None:
        return old_name
    prefix, suffix = match.groups()
    table = _TABLE_NAMES.get(old_table, old_table)
    suffix = _COLUMN_NAMES.get(old_table, {}).get(suffix, suffix)
    return "_".join(filter(None, (prefix, table, suffix)))


def _rename_postgresql_objects(connection: sa.Connection, old_table: str, table: str) -> None:
    """Rename the constraints, the indexes and the ID sequence of `table`."""
    constraints = f"SELECT conname FROM pg_constraint WHERE conrelid = '{table}'::regclass"
    indexes = (
        "SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid "
        f"WHERE indrelid = '{table}'::regclass"
    )
    # Renaming a constraint also renames its index, so the indexes are listed afterwards.
    for query, statement in (
        (constraints, f"ALTER TABLE {table} RENAME CONSTRAINT {{}} TO {{}}"),
        (indexes, "ALTER INDEX {} RENAME TO {}"),
    ):
        for old_name in connection.scalars(sa.text(query)).all():
            if (name := _get_object_name(old_name, old_table)) != old_name:
                op.execute(statement.format(old_name, name))
    if table != old_table:
        sequence = connection.scalar(sa.select(sa.func.pg_get_serial_sequence(table, "id")))
        op.execute(f"ALTER SEQUENCE {sequence} RENAME TO {table}_id_seq")


def _rename_sqlite_objects(connection: sa.Connection, old_table: str, table: str) -> None:
    """Rename the constraints and indexes of `table` by recreating them, as SQLite requires."""
    query = sa.text(
        "SELECT name, sql FROM sqlite_master WHERE tbl_name = :table AND sql IS NOT NULL"
    )
    statements: dict[str, str] = dict(connection.execute(query, {"table": table}).all())
    old_definition = statements.pop(table)
    definition = _SQLITE_CONSTRAINT_NAME.sub(
        lambda match: _get_object_name(match[1], old_table), old_definition
    )
    is_recreated = definition != old_definition
    if is_recreated:
        _recreate_sqlite_table(connection, table, definition)
    for old_name, statement in statements.items():
        name = _get_object_name(old_name, old_table)
        if is_recreated or name != old_name:
            op.execute(f"DROP INDEX IF EXISTS {old_name}")
            connection.exec_driver_sql(statement.replace(old_name, name, 1))


def _recreate_sqlite_table(connection: sa.Connection, table: str, definition: str) -> None:
    """Copy `table` into a new one with the CREATE TABLE statement `definition`, without indexes."""
    last_id = connection.scalar(sa.text(f"SELECT seq FROM sqlite_sequence WHERE name = '{table}'"))
    connection.exec_driver_sql(f"CREATE TABLE new_{table} {definition[definition.index('(') :]}")
    op.execute(f"INSERT INTO new_{table} SELECT * FROM {table}")
    op.drop_table(table)
    op.rename_table(f"new_{table}", table)
    # The copy's counter is its highest ID, which would let SQLite reissue the IDs of erased rows.
    if last_id is not None:
        op.execute(f"DELETE FROM sqlite_sequence WHERE name = '{table}'")
        op.execute(f"INSERT INTO sqlite_sequence VALUES ('{table}', {last_id})")


def _wrap_content(content: dict[str, Any]) -> str:
    return json.dumps({"version": 1, "content": content}, separators=(",", ":"))


def _convert_ignore_reason(sentence: str) -> str:
    """Return the stored `Reason` for `sentence`. A sentence without a code is kept as text."""
    if code := _IGNORE_CODES.get(sentence):
        return _wrap_content({"code": code, "values": {}})
    return _wrap_content({"code": "text", "values": {"text": sentence}})


def _convert_failure(reason: dict[str, Any] | None, code: str) -> dict[str, Any] | None:
    """Replace a `text` reason, which meant that a query or a retrieval failed, with `code`."""
    if not reason or reason["code"] != "text":
        return reason
    if reason["values"]["text"] == "it was erased here":
        return {"code": "erased", "values": {}}
    return {"code": code, "values": {"cause": reason["values"]["text"]}}


def _convert_prior_search(stored: str) -> str:
    document = json.loads(stored)
    search = document.get("content", document)
    search["unchecked"] = _convert_failure(search.get("unchecked"), "query_failed")
    for prior in search.get("unusable", ()):
        prior["unusable"] = _convert_failure(prior.get("unusable"), "retrieval_failed")
    return _wrap_content(search)


def _convert_reason_sentences(connection: sa.Connection) -> None:
    """Replace the sentences in `ignore_reason` and `prior_search` of `studies` with reason codes."""
    studies = sa.table("studies", *map(sa.column, ("id", "ignore_reason", "prior_search")))
    for column, pattern, convert_value in (
        (studies.c.ignore_reason, "_%", _convert_ignore_reason),
        (studies.c.prior_search, '%"text"%', _convert_prior_search),
    ):
        rows = connection.execute(sa.select(studies.c.id, column).where(column.like(pattern)))
        for study_id, stored in rows.all():
            update = studies.update().where(studies.c.id == study_id)
            connection.execute(update.values({column: convert_value(stored)}))
