"""Imports the rows of a table, all or none, and reverts an import."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.context import AppContext
from agent.db.event_types import FollowUpEvent
from agent.db.models import EventRecord, ImportRecord
from agent.db.patients import find_patient, resolve_merged_patient
from agent.screening.events.field_parser import validate_reversal_reason, validate_text
from agent.screening.events.forms import FormFields
from agent.screening.events.impact_preview import get_event_patient_id, preview_impact
from agent.screening.events.service import PendingEvent, hash_values
from agent.screening.imports.queue import (
    ImportChunk,
    drain_import_queue,
    enqueue_chunks,
    hold_import_lock,
    serialize_chunks,
)
from agent.screening.imports.row_parser import IMPORT_SCHEMAS, RowParser, RowPlan
from agent.tabular.reader import ReadOptions, Worksheet, read_worksheet
from agent.tabular.rows import AmbiguousDateError, Row
from cadcore.errors import InputError

# The other headings of each column, separated by spaces.
_COLUMN_ALIASES = {
    "patient_id": "mrn id patientid pat_id patient_no patient_number medical_record_number hospital_number",
    "name": "patient_name full_name patientname",
    "family_name": "last_name surname lastname",
    "given_name": "first_name forename firstname",
    "birth_date": "dob d_o_b date_of_birth birthdate born",
    "sex": "gender",
    "enrolled_on": "enrolled enrolment_date enrollment_date date_enrolled",
    "pack_years": "packyears pack_yrs pack_year",
    "smoking": "smoking_status",
    "quit_date": "date_quit quit_on",
    "phone": "telephone tel phone_number mobile",
    "referrer": "referring_physician referring_provider referring_doctor ordering_provider gp pcp",
    "lung_rads": "lungrads category final_category final_lung_rads lung_rads_category",
    "accession": "accession_number accession_no",
    "date": "exam_date study_date scan_date event_date diagnosis_date date_of_diagnosis",
    "note": "notes comment comments",
    "nodule": "nodule_number",
}


@dataclass
class ImportResult:
    """The preview or the outcome of an import. With any `problems`, nothing was recorded."""

    row_count: int
    plans: list[RowPlan] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    ambiguous_dates: bool = False
    # The lines that a user must confirm. Each is also among the problems.
    unconfirmed: list[int] = field(default_factory=list)
    # Set once the import is recorded. `undo_import` takes it.
    import_id: int | None = None

    @property
    def changing_plans(self) -> list[RowPlan]:
        """The plans that have at least one event."""
        return [plan for plan in self.plans if plan.events]


def read_import(content: bytes, kind: str, options: ReadOptions) -> Worksheet:
    """Parse the CSV or Excel file `content` as a table for `IMPORT_SCHEMAS[kind]`."""
    schema = IMPORT_SCHEMAS[kind]
    aliases = {
        alias: name
        for name in (*schema.required, *schema.optional)
        for alias in _COLUMN_ALIASES.get(name, "").split()
    }
    return read_worksheet(content, schema.required, options, aliases)


def import_rows(
    context: AppContext,
    kind: str,
    rows: Sequence[Row],
    actor: str,
    preview: bool = False,
    idempotency_key: str = "",
    confirmed: Collection[int] = (),
    from_file: bool = False,
) -> ImportResult:
    """Record the events of `rows`, unless any row has a problem or `preview` is set.

    `confirmed` are the lines whose questions the user has confirmed. Rows that are sent again with
    the same `idempotency_key` change nothing, which is no error.
    """
    digest = hash_values(kind, *(sorted(row.cells.items()) for row in rows))
    batch = _make_batch(idempotency_key, actor, digest)
    with context.database.read() as session:
        earlier_imports = session.scalars(select(ImportRecord).filter_by(digest=digest)).all()
        for record in earlier_imports:
            if record.batch == batch:
                return ImportResult(len(rows), import_id=record.id)
        # An event without a date would be a new one on each day that its file is imported.
        is_imported = any(not record.undone_by for record in earlier_imports)
        if from_file and kind == "events" and is_imported:
            return ImportResult(
                len(rows), remarks=["This table was imported before, so it adds nothing."]
            )
        result = _build_import_plan(session, context.config, kind, rows, confirmed)
    events = [event for plan in result.plans for event in plan.events]
    if events and not (result.problems or preview):
        record = ImportRecord(
            batch=batch, kind=kind, row_count=len(rows), digest=digest, author=actor
        )
        result.import_id = _record_import(context, record, events)
    return result


def import_contacts(
    context: AppContext, patient_ids: Sequence[int], note: str, actor: str, idempotency_key: str
) -> None:
    """Record a contact of today with each of `patient_ids`, as one import that can be undone."""
    validate_text(FormFields({"note": note}), ["note"])
    payload, today = FollowUpEvent(event="contacted", note=note), context.config.get_today()
    with context.database.read() as session:
        records = (find_patient(session, f"#{patient_id}") for patient_id in patient_ids)
        events = [
            PendingEvent(payload, resolve_merged_patient(session, record).id, occurred_on=today)
            for record in records
        ]
    digest = hash_values("contacts", note, *patient_ids)
    batch = _make_batch(idempotency_key, actor, digest)
    record = ImportRecord(
        batch=batch, kind="events", row_count=len(events), digest=digest, author=actor
    )
    _record_import(context, record, events)


def undo_import(context: AppContext, import_id: int, actor: str, reason: str) -> int:
    """Revert the events of an import that are still active, and return their number."""
    validate_reversal_reason(reason)
    drain_import_queue(context)
    with context.database.read() as session:
        reverted_ids = select(EventRecord.reverted_event_id).where(
            EventRecord.reverted_event_id.is_not(None)
        )
        batch = select(ImportRecord.batch).filter_by(id=import_id).scalar_subquery()
        event_ids = session.scalars(
            select(EventRecord.id).where(
                EventRecord.batch == batch, EventRecord.id.not_in(reverted_ids)
            )
        ).all()
    template = ImportChunk(
        author=actor, action="undid an import", batch=secrets.token_hex(8), reason=reason
    )
    chunks = serialize_chunks(template, reverted_ids=event_ids)
    with hold_import_lock(context), context.database.write() as session:
        if (record := session.get(ImportRecord, import_id)) is None or record.undone_by:
            raise InputError(f"there is no import {import_id}, or it was already undone")
        record.undone_by = actor
        enqueue_chunks(session, chunks)
    return len(event_ids)


def _make_batch(idempotency_key: str, actor: str, digest: str) -> str:
    """Return a batch identifier, which is reproducible only with an `idempotency_key`."""
    return hash_values(idempotency_key, actor, digest) if idempotency_key else secrets.token_hex(8)


def _record_import(
    context: AppContext, record: ImportRecord, events: Sequence[PendingEvent]
) -> int:
    """Store `record` and its `events` unless its batch exists, and return the import's ID."""
    template = ImportChunk(
        author=record.author, action=f"recorded {record.kind}", batch=record.batch
    )
    chunks = serialize_chunks(template, events)
    with hold_import_lock(context), context.database.write() as session:
        # A repeated request may have been recorded while this one was being parsed.
        existing = select(ImportRecord.id).filter_by(digest=record.digest, batch=record.batch)
        if (import_id := session.scalar(existing)) is None:
            session.add(record)
            enqueue_chunks(session, chunks)
            session.flush()
            import_id = record.id
    return import_id


def _build_import_plan(
    session: Session, config: Config, kind: str, rows: Sequence[Row], confirmed: Collection[int]
) -> ImportResult:
    schema, parser = IMPORT_SCHEMAS[kind], RowParser(session, config, rows)
    result = ImportResult(len(rows))
    known_columns = {*schema.required, *schema.optional, "issuer", ""}
    if unknown_columns := dict.fromkeys(
        name for row in rows for name in row.cells if name not in known_columns
    ):
        result.remarks.append(f"These columns are not read: {', '.join(unknown_columns)}.")
    for row in rows:
        try:
            result.plans.append(plan := parser.parse_row(schema, row))
        except InputError as error:
            result.problems.append(str(error))
            result.ambiguous_dates |= isinstance(error, AmbiguousDateError)
            continue
        result.remarks += [f"Line {row.line}: {remark}." for remark in plan.remarks]
        if plan.questions and row.line not in confirmed:
            result.unconfirmed.append(row.line)
            result.problems.append(f"line {row.line} needs confirming: {' '.join(plan.questions)}")
    events = [event for plan in result.plans for event in plan.events]
    if impacts := preview_impact(session, config, events):
        # A patient's warnings are shown on that patient's last row.
        for plan in reversed(result.changing_plans):
            if impact := impacts.pop(get_event_patient_id(session, plan.events[0]), None):
                plan.warnings = impact.warnings
    result.remarks += [
        f"Line {plan.line}: {text}" for plan in result.plans for text in plan.warnings
    ]
    return result
