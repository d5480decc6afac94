"""Parses the text fields of a web form or of a table's row into typed events.

Each function raises `CellError` for an invalid field.
"""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Any, get_args

from sqlalchemy.orm import Session

from agent.db.event_types import (
    CancerStage,
    Diagnosis,
    DiagnosisMethod,
    FinalCategorySet,
    FollowUpEvent,
    LeavingReason,
    Outcome,
    PatientDetail,
    RiskFactor,
)
from agent.db.models import Patient
from agent.db.nodules import get_patient_nodules
from agent.tabular.rows import CellError, TextFields
from cadcore.findings import Category
from cadcore.guidelines.eligibility import Smoking
from cadcore.guidelines.follow_up import PathwayEventKind

MAX_APPOINTMENT_INTERVAL = timedelta(2 * 366)
MAX_FIELD_LENGTHS = {
    "note": 2000,
    "name": 200,
    "phone": 60,
    "address": 300,
    "referrer": 200,
    "histology": 200,
}
MAX_REASON_LENGTH = 500
PATIENT_VALUE_FIELDS = (*get_args(RiskFactor), *get_args(PatientDetail))
_DEFAULT_MAX_FIELD_LENGTH = 200
_MIN_DATE = date(1890, 1, 1)
_INVALID_APPOINTMENT = "must be the day of the appointment, within the next two years"
_METHODS: dict[str, DiagnosisMethod] = {
    **{method: method for method in get_args(DiagnosisMethod)},
    "follow up": "follow-up",
    "surgery": "resection",
}
_DIAGNOSES: dict[str, Diagnosis] = {"cancer": "cancer", "malignant": "cancer", "benign": "benign"}
_STAGES: dict[str, CancerStage] = {
    f"{prefix}{spelling.lower()}": stage
    for prefix in ("", "stage ")
    for stage in get_args(CancerStage)
    for spelling in (
        stage,
        re.sub("^(IV|I+)", lambda match: "4" if match[0] == "IV" else str(len(match[0])), stage),
    )
}
_SMOKING_STATUSES: dict[str, Smoking] = {
    **{f"{name}{noun}": name for noun in ("", " smoker") for name in get_args(Smoking)},
    "ex": "former",
    "ex-smoker": "former",
}
_EVENT_KINDS: dict[str, PathwayEventKind] = {
    kind.replace("_", separator): kind for separator in "_ " for kind in get_args(PathwayEventKind)
}
_LEAVING_REASONS: dict[str, LeavingReason] = {name: name for name in get_args(LeavingReason)}
_FINAL_CATEGORIES = {
    f"{prefix}{category.lower()}{suffix}": FinalCategorySet(
        category=category, has_s=bool(suffix), imported=True
    )
    for suffix in ("", "s", " s", "-s", "/s")
    for prefix in ("", "lung-rads ")
    for category in get_args(Category)
}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!|SPILL!|#+)|Err:\d+")


def validate_text(fields: TextFields, names: Iterable[str]) -> None:
    """Refuse any of the fields `names` that is too long, binary, or a spreadsheet's error value."""
    for name in names:
        text = fields.get_text(name)
        if _SPREADSHEET_ERROR.fullmatch(text):
            raise fields.make_error(name, f"is {text}, a spreadsheet's error; correct its formula")
        max_length = MAX_FIELD_LENGTHS.get(name, _DEFAULT_MAX_FIELD_LENGTH)
        if len(text) > max_length or "\0" in text:
            raise fields.make_error(
                name, f"is over the limit of {max_length} characters, or is not text"
            )


def validate_reversal_reason(reason: str) -> None:
    """Refuse an empty or overlong `reason` for reverting events. Its form field is `why`."""
    if not 0 < len(reason.strip()) <= MAX_REASON_LENGTH or "\0" in reason:
        raise CellError(
            None, "why", f"must say, in up to {MAX_REASON_LENGTH} characters, why it is undone"
        )


def parse_date(
    fields: TextFields,
    name: str,
    today: date,
    birth_date: date | None = None,
    max_days_ahead: int = 0,
) -> date | None:
    """Return the date in the field `name`, from `birth_date` to `max_days_ahead` after `today`."""
    day = fields.parse_date(name)
    if day and day > today + timedelta(max_days_ahead):
        position = "too far in the future" if max_days_ahead else "in the future"
        raise fields.make_error(name, f"is {day}, which is {position}")
    if day and day < (birth_date or _MIN_DATE):
        lower_bound = "the patient was born" if birth_date else _MIN_DATE.year
        raise fields.make_error(name, f"is {day}, which is before {lower_bound}")
    return day


def parse_patient_values(
    fields: TextFields, today: date, birth_date: date | None
) -> dict[str, Any]:
    """Return the stated risk factors and details. `unknown` gives None, which clears a value."""
    values = {
        "pack_years": fields.parse_number("pack_years", 0, 400),
        "family_history": fields.parse_bool("family_history"),
        "emphysema": fields.parse_bool("emphysema"),
        "smoking": fields.parse_choice("smoking", _SMOKING_STATUSES),
        "quit_date": parse_date(fields, "quit_date", today, birth_date),
        **{
            name: fields.get_text(name) if fields.has_value(name) else None
            for name in ("phone", "address", "referrer")
        },
    }
    return {
        name: value
        for name, value in values.items()
        if value is not None or fields.get_text(name).lower() == "unknown"
    }


def parse_final_category(fields: TextFields) -> FinalCategorySet:
    """Return the category in the field `lung_rads`."""
    if (final := fields.parse_choice("lung_rads", _FINAL_CATEGORIES)) is None:
        raise fields.make_error("lung_rads", "is empty")
    return final


def parse_outcome(
    session: Session, fields: TextFields, today: date, patient: Patient
) -> tuple[Outcome, date]:
    """Return an outcome of `patient` and its date. A nodule number becomes its Tracking UID."""
    day = parse_date(fields, "date", today, patient.birth_date)
    diagnosis = fields.parse_choice("diagnosis", _DIAGNOSES)
    method = fields.parse_choice("method", _METHODS)
    if diagnosis is None:
        raise fields.make_error("diagnosis", "is empty")
    if method is None:
        raise fields.make_error("method", "is empty")
    if day is None:
        raise fields.make_error("date", "is empty")
    tracking_uid = None
    if (nodule_number := fields.parse_number("nodule", 1)) is not None:
        nodules = get_patient_nodules(session, patient.id)
        uids = (nodule.tracking_uid for nodule in nodules if nodule.number == nodule_number)
        if (tracking_uid := next(uids, None)) is None:
            raise fields.make_error(
                "nodule", f"is {nodule_number:g}, but the patient has no such nodule"
            )
    stage = fields.parse_choice("stage", _STAGES)
    if stage and diagnosis == "benign":
        raise fields.make_error("stage", "is given, but the diagnosis is benign")
    outcome = Outcome(
        diagnosis=diagnosis,
        method=method,
        tracking_uid=tracking_uid,
        stage=stage,
        histology=fields.get_text("histology"),
    )
    return outcome, day


def parse_follow_up_event(
    fields: TextFields, today: date, patient: Patient
) -> tuple[FollowUpEvent, date]:
    """Return a follow-up event and its date, by default `today` unless it is an appointment.

    An appointment's date may be past, as in a table that is imported again. Call
    `validate_appointment_date` before recording it.
    """
    if (kind := fields.parse_choice("event", _EVENT_KINDS)) is None:
        raise fields.make_error("event", "is empty")
    if kind == "scheduled":
        day = fields.parse_date("date")
    else:
        day = parse_date(fields, "date", today, patient.birth_date) or today
    reason = fields.parse_choice("reason", _LEAVING_REASONS)
    if reason and kind != "left":
        raise fields.make_error("reason", "is given, but the patient is not leaving")
    if day is None:
        raise fields.make_error("date", _INVALID_APPOINTMENT)
    return FollowUpEvent(event=kind, note=fields.get_text("note"), reason=reason), day


def validate_appointment_date(
    fields: TextFields, event: FollowUpEvent, day: date, today: date
) -> None:
    """Refuse a `scheduled` event whose `day` is past, or beyond `MAX_APPOINTMENT_INTERVAL`."""
    if event.event == "scheduled" and not today <= day <= today + MAX_APPOINTMENT_INTERVAL:
        raise fields.make_error("date", _INVALID_APPOINTMENT)
