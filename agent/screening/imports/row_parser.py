"""Resolves the rows of a table to patients, and parses them into typed events."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.batch_queries import query_grouped_by
from agent.db.event_log import EventLog, load_event_logs
from agent.db.event_types import Enrolment, FinalCategorySet, FollowUpEvent
from agent.db.models import Patient, Study
from agent.db.patients import (
    DATABASE_ID_PATTERN,
    find_patient,
    get_patient_identity,
    resolve_merged_patient,
)
from agent.db.studies import get_scan_day, get_studies_by_patient
from agent.dicom.patient_identity import PatientIdentity, match_names
from agent.screening.events.field_parser import (
    PATIENT_VALUE_FIELDS,
    parse_date,
    parse_final_category,
    parse_follow_up_event,
    parse_outcome,
    parse_patient_values,
    validate_appointment_date,
    validate_text,
)
from agent.screening.events.plan import EventPlan, FieldChange, has_outcome
from agent.screening.events.service import PendingEvent
from agent.tabular.rows import SEXES, Row
from cadcore.errors import InputError

_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+|\d+[.,]0+", re.I)
_FOOTER = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|count)\b.*|\W+", re.I)
_MAX_ENROLMENT_DAYS_AHEAD = 366
_IDENTITY_LABELS = {"name": "Name", "birth_date": "Birth date", "sex": "Sex"}


@dataclass(kw_only=True)
class RowPlan(EventPlan):
    """The events of the row at `line`, with what the preview shows beside them."""

    line: int
    # The ID and name of the patient that the row was resolved to.
    patient: str = ""
    remarks: list[str] = field(default_factory=list)
    # One for each follow-up that the row postpones or closes.
    warnings: list[str] = field(default_factory=list)


class RowParser:
    """Parses the `rows` of one table. It only reads, so its plans are also the preview."""

    def __init__(self, session: Session, config: Config, rows: Sequence[Row]) -> None:
        self._session = session
        self._config = config
        self._today = config.get_today()
        self._external_ids = {row.get_text("patient_id") for row in rows}
        padded_ids = {padded for text in self._external_ids for padded in _pad_with_zeros(text)}
        self._patients_by_external_id = query_grouped_by(
            session,
            select(Patient).order_by(Patient.id),
            Patient.external_id,
            self._external_ids | padded_ids,
        )
        # The line and the value of the first row about each subject. A later row must agree.
        self._first_rows: dict[object, tuple[int, object]] = {}

    def parse_row(self, schema: "ImportSchema", row: Row) -> RowPlan:
        """Return the plan for `row`, or raise `CellError`."""
        validate_text(row, (*schema.required, *schema.optional))
        external_id = row.require_text("patient_id")
        if not self._patients_by_external_id[external_id]:
            if _ROUNDED_ID.fullmatch(external_id):
                raise row.make_error(
                    "patient_id",
                    f"is {external_id}, which a spreadsheet has made a number; keep IDs as text",
                )
            if _FOOTER.fullmatch(external_id) or not row.has_value("patient_id"):
                raise row.make_error(
                    "patient_id", f"is {external_id!r}, which is no patient; remove that row"
                )
        plan = RowPlan(line=row.line)
        schema.parse(self, row, plan)
        return plan

    def parse_roster_row(self, row: Row, plan: RowPlan) -> None:
        """Add to `plan` a new patient's enrolment, or the changes to an existing one."""
        name_parts = row.get_text("family_name"), row.get_text("given_name")
        identity = PatientIdentity(
            id=row.get_text("patient_id"),
            issuer=row.get_text("issuer"),
            name=row.get_text("name") or "^".join(name_parts).rstrip("^"),
            birth_date=parse_date(row, "birth_date", self._today),
            sex=row.parse_choice("sex", SEXES),
        )
        if not identity.has_valid_id:
            raise row.make_error("patient_id", "holds a wildcard")
        enrolled_on = parse_date(
            row, "enrolled_on", self._today, identity.birth_date, _MAX_ENROLMENT_DAYS_AHEAD
        )
        plan.patient = _format_label(identity)
        values = parse_patient_values(row, self._today, identity.birth_date)
        subject = identity.id, identity.issuer
        if self._is_duplicate(row, plan, subject, (identity, enrolled_on, values)):
            return
        if (record := self._find_roster_record(row, identity)) is None:
            plan.questions += self._check_id_format(identity.id)
            identity = identity.apply_default_issuer(self._config.node.issuer)
            plan.add_event(
                PendingEvent(Enrolment(identity=identity, enrolled_on=enrolled_on), identity),
                FieldChange("New patient", "", _format_demographics(identity)),
            )
            if enrolled_on:
                plan.changes.append(FieldChange("Enrolled on", "", str(enrolled_on)))
            plan.add_patient_values(Patient(), identity, values)
            return
        patient = resolve_merged_patient(self._session, record)
        previous = get_patient_identity(patient)
        stated = {name: value for name, value in identity if value and name in _IDENTITY_LABELS}
        current = previous.replace(**stated) if patient is record else previous
        plan.questions += self._check_identity_change(row, patient, previous, current)
        changes = [
            FieldChange(
                label, str(getattr(previous, name) or ""), str(getattr(current, name) or "")
            )
            for name, label in _IDENTITY_LABELS.items()
        ]
        day = enrolled_on or patient.enrolled_on or self._today
        changes.append(FieldChange("Enrolled on", str(patient.enrolled_on or ""), str(day)))
        if changes := [change for change in changes if change.old != change.new]:
            enrolment = Enrolment(
                identity=current, enrolled_on=enrolled_on, previous_identity=previous
            )
            plan.add_event(PendingEvent(enrolment, patient.id), *changes)
        plan.add_patient_values(patient, patient.id, values)

    def parse_risk_factor_row(self, row: Row, plan: RowPlan) -> None:
        """Add to `plan` the risk factors and details that differ from the recorded ones."""
        patient = self._resolve_patient(row, plan)
        values = parse_patient_values(row, self._today, patient.birth_date)
        if not self._is_duplicate(row, plan, patient.id, values):
            plan.add_patient_values(patient, patient.id, values)

    def parse_final_category_row(self, row: Row, plan: RowPlan) -> None:
        """Add to `plan` the final category of the study with the row's accession number or date."""
        patient = self._resolve_patient(row, plan)
        day, accession = row.parse_date("date"), row.get_text("accession")
        final = parse_final_category(row)
        if not (day or accession):
            raise row.make_error("date", "is empty, and there is no `accession`")
        studies = [
            study
            for study in self._studies[patient.id]
            if (
                study.accession == accession
                if accession
                else day in (get_scan_day(study), study.study_date and study.study_date.date())
            )
        ]
        if len(studies) != 1:
            problem = f"matches {len(studies)} of the patient's scans, not one"
            raise row.make_error("accession" if accession else "date", problem)
        (study,) = studies
        finals = self._logs[patient.id].get_final_categories()
        previous = finals.get(study.id, FinalCategorySet(category=None))
        if self._is_duplicate(row, plan, study.id, final) or str(previous) == str(final):
            return
        if (provisional := study.category_with_detections) not in (None, final.category):
            plan.remarks.append(
                f"the signed report says {final.category}, and Perinode {provisional}"
            )
        if previous.category and not previous.imported:
            plan.questions.append(f"It replaces a radiologist's final {previous} with {final}.")
        previous_text = str(previous) if previous.category else ""
        plan.add_event(
            PendingEvent(final, study_id=study.id),
            FieldChange(f"Final category of {get_scan_day(study)}", previous_text, str(final)),
        )

    def parse_outcome_row(self, row: Row, plan: RowPlan) -> None:
        """Add to `plan` the row's outcome, unless it is already recorded."""
        patient = self._resolve_patient(row, plan)
        outcome, day = parse_outcome(self._session, row, self._today, patient)
        log, subject = self._logs[patient.id], (patient.id, outcome.tracking_uid, day)
        if not (has_outcome(log, outcome, day) or self._is_duplicate(row, plan, subject, outcome)):
            plan.add_outcome(self._session, patient, outcome, day, log, self._studies[patient.id])

    def parse_event_row(self, row: Row, plan: RowPlan) -> None:
        """Add to `plan` the row's follow-up event, unless an equal one is recorded for that date."""
        patient = self._resolve_patient(row, plan)
        payload, day = parse_follow_up_event(row, self._today, patient)
        is_recorded = any(
            (event.occurred_on, recorded) == (day, payload)
            for event, recorded in self._logs[patient.id].iter_events(FollowUpEvent)
        )
        if not (is_recorded or self._is_duplicate(row, plan, (patient.id, day, payload), None)):
            validate_appointment_date(row, payload, day, self._today)
            plan.add_follow_up_event(self._config, patient, payload, day)

    def _is_duplicate(self, row: Row, plan: RowPlan, subject: object, value: object) -> bool:
        """Return whether an earlier row has `subject`. Raise `CellError` if its `value` differs."""
        first_line, first_value = self._first_rows.setdefault(subject, (row.line, value))
        if first_value != value:
            raise row.make_error(
                "patient_id", f"is also on line {first_line}, which says otherwise"
            )
        if first_line != row.line:
            plan.remarks.append(f"it repeats line {first_line}")
        return first_line != row.line

    def _resolve_patient(self, row: Row, plan: RowPlan) -> Patient:
        external_id = row.get_text("patient_id")
        candidates = self._patients_by_external_id[external_id]
        try:
            record = find_patient(
                self._session, external_id, row.get_text("issuer") or None, candidates
            )
        except InputError as error:
            hint = "; one has it with leading zeros" if self._has_padded_id(external_id) else ""
            raise row.make_error("patient_id", f"is {external_id!r}, but {error}{hint}") from None
        patient = resolve_merged_patient(self._session, record)
        plan.patient = _format_label(get_patient_identity(patient))
        # Users also write a Patient ID with a leading `#`.
        if DATABASE_ID_PATTERN.fullmatch(external_id):
            plan.questions.append(f"{external_id} is taken as the database ID of {plan.patient}.")
        return patient

    def _has_padded_id(self, external_id: str) -> bool:
        return any(map(self._patients_by_external_id.get, _pad_with_zeros(external_id)))

    @cached_property
    def _patient_ids(self) -> set[int]:
        """The database IDs of all surviving patients that the rows may name."""
        records = [
            record for text in self._external_ids for record in self._patients_by_external_id[text]
        ]
        for text in filter(DATABASE_ID_PATTERN.fullmatch, self._external_ids):
            if record := self._session.get(Patient, int(text[1:])):
                records.append(record)
        return {resolve_merged_patient(self._session, record).id for record in records}

    @cached_property
    def _logs(self) -> dict[int, EventLog]:
        return load_event_logs(self._session, self._patient_ids)

    @cached_property
    def _studies(self) -> dict[int, list[Study]]:
        return get_studies_by_patient(self._session, self._patient_ids)

    def _find_roster_record(self, row: Row, identity: PatientIdentity) -> Patient | None:
        """Return the record of `identity`. A row without an issuer matches an ID of any issuer."""
        same_id = [
            record
            for record in self._patients_by_external_id[identity.id]
            if get_patient_identity(record).has_same_id(identity)
        ]
        if not same_id and self._has_padded_id(identity.id):
            raise row.make_error(
                "patient_id",
                "is known only with leading zeros, which a spreadsheet may have dropped",
            )
        matches = [
            record
            for record in same_id
            if not get_patient_identity(record).find_conflicts(identity)
        ] or same_id
        if identity.issuer:
            matches = [record for record in matches if record.issuer == identity.issuer] or matches
        if len(matches) > 1:
            raise row.make_error(
                "patient_id", "belongs to several patients; add `issuer` or `birth_date`"
            )
        return matches[0] if matches else None

    def _check_identity_change(
        self, row: Row, patient: Patient, previous: PatientIdentity, current: PatientIdentity
    ) -> Iterator[str]:
        """Yield a question if `current` may be another person, or raise if scans contradict it."""
        has_scans = bool(self._studies[patient.id])
        conflicts = [name for name in previous.find_conflicts(current) if name != "name"]
        if conflicts and has_scans:
            raise row.make_error(
                "patient_id",
                f"belongs to a patient whose scans show another {' and '.join(conflicts)}",
            )
        is_renamed = match_names(previous.name, current.name) is False
        if (conflicts or is_renamed) and (has_scans or patient.enrolled_on):
            yield (
                f"It changes {_format_demographics(previous)} into "
                f"{_format_demographics(current)}. Check the ID."
            )

    @cached_property
    def _usual_id_format(self) -> tuple[bool, int]:
        """Whether nearly all IDs of the table hold a digit, and the width of the zero-padded ones."""
        ids = self._external_ids
        digit_count = sum(bool(re.search(r"\d", text)) for text in ids)
        widths = Counter(len(text) for text in ids if text.isdecimal() and text[0] == "0")
        return digit_count >= max(4, 0.8 * len(ids)), max(widths, key=widths.__getitem__, default=0)

    def _check_id_format(self, external_id: str) -> Iterator[str]:
        """Yield a question for each way in which `external_id` is unlike the table's other IDs."""
        expects_digit, width = self._usual_id_format
        if expects_digit and not re.search(r"\d", external_id):
            yield f"The ID {external_id!r} is unlike the table's others."
        if external_id.isdecimal() and external_id[0] != "0" and len(external_id) < width:
            yield (
                f"The ID {external_id} is shorter than the table's others, "
                "and may have lost leading zeros."
            )


def _pad_with_zeros(external_id: str) -> list[str]:
    """Return a numeric `external_id` with one to ten leading zeros."""
    return ["0" * count + external_id for count in range(1, 11)] if external_id.isdecimal() else []


def _format_label(identity: PatientIdentity) -> str:
    return f"{identity.id} {identity.name}".strip()


def _format_demographics(identity: PatientIdentity) -> str:
    birth = f"born {identity.birth_date}" if identity.birth_date else ""
    return ", ".join(filter(None, (identity.name or "no name", birth, identity.sex)))


class ImportSchema(NamedTuple):
    """A kind of import: its title, its columns, and the method that parses its rows."""

    title: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    parse: Callable[[RowParser, Row, RowPlan], None]


IMPORT_SCHEMAS = {
    "roster": ImportSchema(
        "Roster",
        ("patient_id",),
        (
            "name",
            "family_name",
            "given_name",
            "birth_date",
            "sex",
            "enrolled_on",
            *PATIENT_VALUE_FIELDS,
        ),
        RowParser.parse_roster_row,
    ),
    "risk-factors": ImportSchema(
        "Risk factors and details",
        ("patient_id",),
        PATIENT_VALUE_FIELDS,
        RowParser.parse_risk_factor_row,
    ),
    "final-categories": ImportSchema(
        "Final Lung-RADS",
        ("patient_id", "lung_rads"),
        ("date", "accession"),
        RowParser.parse_final_category_row,
    ),
    "outcomes": ImportSchema(
        "Outcomes",
        ("patient_id", "diagnosis", "method", "date"),
        ("nodule", "stage", "histology"),
        RowParser.parse_outcome_row,
    ),
    "events": ImportSchema(
        "Events", ("patient_id", "event"), ("date", "note", "reason"), RowParser.parse_event_row
    ),
}
