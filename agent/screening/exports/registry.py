"""Streams the registry tables as CSV or Excel.

For speed, stored findings are read as plain dictionaries. Their keys are those of the stored JSON,
which can differ from the attribute names of `Findings`.
"""

import codecs
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time
from functools import lru_cache
from tempfile import TemporaryFile
from types import SimpleNamespace
from typing import Any, get_args

from pydantic_core import to_json
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.batch_queries import query_grouped_by
from agent.db.event_log import load_event_logs
from agent.db.models import EventRecord, NoduleRow, Patient, Study
from agent.db.studies import load_raw_findings
from agent.reporting.text.reason_messages import format_reason
from agent.screening.status_text import format_patient_action, format_urgency
from agent.screening.worklist import WorklistFilter
from agent.tabular.writer import iter_csv_chunks, write_workbook
from cadcore.findings import Lobe
from cadcore.interpretations import ExaminationInterpretation
from cadcore.reasons import Reason

_PATIENT_COLUMNS = ("patient_id", "issuer", "name", "birth_date", "sex")
_STUDY_COLUMNS = ("study_uid", "accession", "date")
_MEASUREMENT_KEYS = (
    "volume_mm3",
    "long_axis_mm",
    "short_axis_mm",
    "mean_diameter_mm",
    "solid_core_mm",
    "mean_hu",
)
_NODULE_KEYS = (
    "number",
    "tracking_uid",
    "source",
    "confirmed",
    "type",
    "triage",
    "lung_rads",
    "change",
)
_LOCATION_KEYS = ("lobe_estimated", "other_lobe", "pleura_mm", "fissure_mm", "in_airway")
_CAVITY_KEYS = ("wall_mm", "mural_nodule_mm")
_TECHNIQUE_KEYS = ("kernel", "slice_mm", "kvp", "ctdi_vol_mgy", "contrast")
_DENSITY_KEYS = ("laa950_percent", "perc15_hu")
_REGION_SUFFIXES = {"lungs": ""} | {
    name: f"_{name}" for name in ("right_lung", "left_lung", *get_args(Lobe))
}
# Maps each export column to the `Patient` attribute that fills it.
_PATIENT_DETAIL_COLUMNS = {
    "scheduled_for": Patient.scheduled_for,
    "booking": Patient.appointment_status,
    "finding_due": Patient.finding_due,
    "last_contact": Patient.last_contact,
    "attempts": Patient.contact_attempts,
    "phone": Patient.phone,
    "address": Patient.address,
    "referrer": Patient.referrer,
    "enrolled_on": Patient.enrolled_on,
    "eligibility": Patient.eligibility,
    "eligibility_why": Patient.eligibility_reason,
    "smoking": Patient.smoking,
    "pack_years": Patient.pack_years,
    "quit_date": Patient.quit_date,
    "cancer_on": Patient.cancer_on,
    "stage": Patient.stage,
    "histology": Patient.histology,
}
# Maps each export column to the `Study` attribute that fills it.
_STATISTICS_COLUMNS = {
    "purpose": Study.purpose,
    "origin": Study.origin,
    "next_ct_due": Study.next_ct_due,
    "returned_on": Study.returned_on,
    "returned": Study.returned,
    "days_to_cancer": Study.days_to_cancer,
}
COLUMNS = {
    "examinations": (
        *_PATIENT_COLUMNS,
        *_STUDY_COLUMNS,
        "state",
        "lung_rads",
        "final_lung_rads",
        "nodules",
        "management",
        "due",
        "reason",
        *_TECHNIQUE_KEYS,
        "protocol_departures",
        "emphysema_grade",
        *(
            f"{measure}{suffix}"
            for suffix in _REGION_SUFFIXES.values()
            for measure in _DENSITY_KEYS
        ),
        *("guideline", "rule", "modifiers", "significant_finding", "exam_probability", "model"),
        *("advised_management", "advised_due", "category", *_STATISTICS_COLUMNS),
    ),
    "nodules": (
        *_PATIENT_COLUMNS,
        *_STUDY_COLUMNS,
        *_NODULE_KEYS,
        "side",
        "zone",
        "lobe",
        *_MEASUREMENT_KEYS,
        "probability",
        "doubling_time_days",
        "model",
        *_LOCATION_KEYS,
        "calcification",
        "fat",
        "cavity",
        *_CAVITY_KEYS,
        *(
            "guideline",
            "rule",
            "advised_management",
            "advised_due",
            "five_year_probability",
            "purpose",
        ),
    ),
    "patients": (
        *_PATIENT_COLUMNS,
        *(
            "number",
            "status",
            "management",
            "due",
            "category",
            "category_is_final",
            "why",
            "exit_reason",
        ),
        *_PATIENT_DETAIL_COLUMNS,
    ),
    "outcomes": (
        *_PATIENT_COLUMNS,
        *("number", "date", "diagnosis", "method", "nodule", "stage", "histology", "recorded_by"),
    ),
}
_BATCH_SIZE = 500


def stream_export(
    context: AppContext,
    table_name: str,
    extension: str,
    since: date | None,
    until: date | None,
    actor: str,
    patient_filter: WorklistFilter | None = None,
) -> Iterator[bytes]:
    """Audit the export, and yield the table `table_name` in chunks, as `extension` csv or xlsx.

    `since` and `until` limit examinations, nodules and outcomes. `patient_filter` limits patients.
    """
    first_date, last_date = since or date.min, until or date.max
    if table_name == "patients":
        patient_filter = patient_filter or WorklistFilter("all")
        query: Any = (
            select(Patient.id, Patient.id)
            .where(patient_filter.view_condition)
            .order_by(*patient_filter.sort_columns)
        )
    elif table_name == "outcomes":
        surviving_id = func.coalesce(Patient.merged_into, Patient.id)
        outcome_patient_ids = (
            select(EventRecord.patient_id)
            .filter_by(kind="outcome")
            .where(EventRecord.occurred_on.between(first_date, last_date))
        )
        query = (
            select(surviving_id.label("surviving_id"), surviving_id)
            .where(Patient.id.in_(outcome_patient_ids))
            .distinct()
            .order_by("surviving_id")
        )
    else:
        query = (
            select(Study.id, Study.patient_id)
            .where(Study.state.not_in(("ignored", "prior")))
            .order_by(Study.id)
        )
        if since or until:
            query = query.where(
                Study.acquired.between(
                    datetime.combine(first_date, time.min), datetime.combine(last_date, time.max)
                )
            )
    with context.database.read() as session:
        id_pairs = session.connection().execute(query).all()
    with context.database.write() as session:
        detail = f"{since or 'first'} to {until or 'last'}"
        record_audit(
            session,
            actor,
            f"exported {table_name}",
            detail=detail,
            patient_ids=(patient_id for _, patient_id in id_pairs),
        )
    rows = _iter_rows(
        context, table_name, [row_id for row_id, _ in id_pairs], first_date, last_date
    )
    del id_pairs
    if extension == "csv":
        # Without the byte-order mark, Excel misreads every name that is not ASCII.
        yield codecs.BOM_UTF8
        yield from (chunk.encode() for chunk in iter_csv_chunks(rows))
        return
    with TemporaryFile(dir=context.file_store.root) as file:
        write_workbook(rows, file)
        file.seek(0)
        while chunk := file.read(1 << 16):
            yield chunk


def _iter_rows(
    context: AppContext, table_name: str, row_ids: Sequence[int], first_date: date, last_date: date
) -> Iterator[Sequence[Any]]:
    """Yield the header and the rows, with no transaction open between batches."""
    yield COLUMNS[table_name]
    for start in range(0, len(row_ids), _BATCH_SIZE):
        batch = row_ids[start : start + _BATCH_SIZE]
        with context.database.read() as session:
            if table_name in ("patients", "outcomes"):
                patients_by_id = query_grouped_by(session, select(Patient), Patient.id, batch)
                patients = [
                    patient for patient_id in batch for patient in patients_by_id[patient_id]
                ]
                rows = [
                    *(
                        map(_build_patient_row, patients)
                        if table_name == "patients"
                        else _iter_outcome_rows(session, patients, first_date, last_date)
                    )
                ]
            else:
                rows = [*_iter_study_rows(session, table_name, batch)]
        yield from rows


def _get_identity_cells(patient: Any) -> tuple[Any, ...]:
    return patient.external_id, patient.issuer, patient.name, patient.birth_date, patient.sex


def _build_patient_row(patient: Patient) -> Sequence[Any]:
    return (
        *_get_identity_cells(patient),
        *(
            patient.id,
            format_urgency(patient),
            format_patient_action(patient),
            patient.due,
        ),
        *(
            patient.category,
            patient.category_is_final,
            patient.status_explanation,
            patient.exit_reason,
        ),
        *(getattr(patient, column.key) for column in _PATIENT_DETAIL_COLUMNS.values()),
    )


def _iter_outcome_rows(
    session: Session, patients: Sequence[Patient], first_date: date, last_date: date
) -> Iterator[Sequence[Any]]:
    patient_ids = [patient.id for patient in patients]
    logs = load_event_logs(session, patient_ids)
    nodules = query_grouped_by(session, select(NoduleRow), NoduleRow.patient_id, patient_ids)
    for patient in patients:
        nodule_numbers = {nodule.tracking_uid: nodule.number for nodule in nodules[patient.id]}
        for event, outcome in logs[patient.id].get_outcomes():
            if first_date <= event.occurred_on <= last_date:
                outcome_cells = (
                    outcome.diagnosis,
                    outcome.method,
                    nodule_numbers.get(outcome.tracking_uid),
                    outcome.stage,
                    outcome.histology,
                )
                yield (
                    *_get_identity_cells(patient),
                    patient.id,
                    event.occurred_on,
                    *outcome_cells,
                    event.author,
                )


def _iter_study_rows(
    session: Session, table_name: str, study_ids: Sequence[int]
) -> Iterator[Sequence[Any]]:
    query = select(
        *(Patient.external_id, Patient.issuer, Patient.name, Patient.birth_date, Patient.sex),
        *(Patient.latest_study_id, Patient.next_action, Patient.exit_reason, Patient.due),
        *(Study.id, Study.uid, Study.accession, Study.acquired, Study.state, Study.reason),
        *(Study.category, Study.category_with_detections, Study.final_category, Study.has_s),
        *(Study.findings, *_STATISTICS_COLUMNS.values()),
    )
    query = query.join(Study.patient).where(Study.id.in_(study_ids)).order_by(Study.id)
    names = query.selected_columns.keys()
    for values in session.connection().execute(query).all():
        # Attribute access on SQLAlchemy's `Row` is slow.
        row = SimpleNamespace(**dict(zip(names, values, strict=True)))
        findings = load_raw_findings(row.findings)
        common_cells = (
            *_get_identity_cells(row),
            row.uid,
            row.accession,
            row.acquired and row.acquired.date(),
        )
        if table_name == "nodules":
            yield from (
                (*common_cells, *_build_nodule_cells(nodule, findings), row.purpose)
                for nodule in findings["nodules"]
            )
            continue
        headline = findings.get("final") or findings.get("with_finds") or {}
        due = (findings.get("final") or findings.get("provisional") or {}).get("due")
        advised_cells = (
            _format_stored_reason(headline.get("action")) or None,
            due and date.fromisoformat(due),
        )
        # An event or an outcome may have changed the follow-up since the latest report.
        current_cells = (
            (row.next_action or row.exit_reason, row.due)
            if row.id == row.latest_study_id
            else advised_cells
        )
        yield (
            *common_cells,
            *(row.state, row.category_with_detections, row.final_category),
            sum(
                bool(nodule["confirmed"] and nodule["measurement"])
                for nodule in findings["nodules"]
            ),
            *(*current_cells, row.reason, *_build_scan_cells(findings)),
            *(headline.get("guideline"), _format_stored_reason(headline.get("rule"))),
            "S" if row.has_s else "",
            ExaminationInterpretation(**findings.get("interpretation", {})).significant,
            *(findings.get("exam_probability"), findings.get("models", {}).get("risk")),
            *(*advised_cells, row.final_category or row.category),
            *(getattr(row, column.key) for column in _STATISTICS_COLUMNS.values()),
        )


def _format_stored_reason(reason: dict[str, Any] | None) -> str:
    return _format_reason_json(to_json(reason)) if reason else ""


@lru_cache(maxsize=5000)
def _format_reason_json(reason: bytes) -> str:
    return format_reason(Reason.model_validate_json(reason))


def _build_scan_cells(findings: dict[str, Any]) -> list[Any]:
    technique, emphysema = (findings.get(key) or {} for key in ("technique", "emphysema"))
    regions = emphysema.get("regions", {})
    return [
        *map(technique.get, _TECHNIQUE_KEYS),
        "; ".join(map(_format_stored_reason, technique.get("departures", ()))),
        emphysema.get("grade"),
        *[
            regions.get(region, {}).get(measure)
            for region in _REGION_SUFFIXES
            for measure in _DENSITY_KEYS
        ],
    ]


def _build_nodule_cells(nodule: dict[str, Any], findings: dict[str, Any]) -> list[Any]:
    location, measurement, risk, growth, recommendation = (
        nodule.get(key) or {}
        for key in ("location", "measurement", "risk", "growth", "recommendation")
    )
    return [
        *(nodule[name] for name in _NODULE_KEYS),
        *(location.get(name) for name in ("side", "zone", "lobe")),
        *(measurement.get(name) for name in _MEASUREMENT_KEYS),
        risk.get("probability"),
        growth.get("doubling_time_days"),
        findings["models"].get("risk"),
        *(location.get(name) for name in _LOCATION_KEYS),
        *(measurement.get(name) for name in ("calcification", "fat")),
        *((measurement.get("cavity") or {}).get(name) for name in ("kind", *_CAVITY_KEYS)),
        recommendation.get("guideline"),
        *(_format_stored_reason(recommendation.get(name)) for name in ("rule", "action")),
        recommendation.get("due") and date.fromisoformat(recommendation["due"]),
        risk.get("five_year_probability"),
    ]
