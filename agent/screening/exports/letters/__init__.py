"""Renders letters from site-editable templates. Each printed letter is recorded as a contact."""

import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import PageBreak, SimpleDocTemplate, Spacer
from sqlalchemy import select

from agent.config import Config
from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.batch_queries import query_grouped_by
from agent.db.event_log import load_event_logs
from agent.db.event_types import FollowUpEvent, LetterKind
from agent.db.models import Patient, Study
from agent.db.studies import get_scan_day
from agent.reporting.text import events as events_text
from agent.reporting.text.findings import format_long_date
from agent.runtime import limits
from agent.screening.events.service import PendingEvent, record_events
from agent.screening.exports.pdf_fonts import BODY_STYLE, MUTED_COLOUR, can_print, make_paragraph
from agent.screening.follow_up.undecided import UNDECIDED_KINDS
from agent.screening.status_text import format_patient_action
from cadcore.errors import InputError

TEMPLATE_DIRECTORY = Path(__file__).parent
_BODY_STYLE = ParagraphStyle("letter", BODY_STYLE, fontSize=11, leading=16, spaceAfter=11)
_LETTERHEAD_STYLE = ParagraphStyle("head", _BODY_STYLE, fontName="Bold", fontSize=14, spaceAfter=2)
_REFERENCE_STYLE = ParagraphStyle("aside", _BODY_STYLE, fontSize=9, textColor=MUTED_COLOUR)


@dataclass
class LetterBatch:
    """The letters of one kind for several patients, before they are printed."""

    kind: LetterKind
    # Tuples of patient, address and text.
    composed: list[tuple[Patient, str, str]] = field(default_factory=list)
    # Tuples of patient and the reason for having no letter.
    skipped: list[tuple[Patient, str]] = field(default_factory=list)


def compose_letters(
    context: AppContext, kind: LetterKind, patient_ids: Sequence[int]
) -> LetterBatch:
    """Render the letter `kind` for each patient who can have one, and record nothing."""
    if len(patient_ids) > limits.MAX_LETTERS:
        raise InputError(
            f"at most {limits.MAX_LETTERS} letters are printed at once; select fewer patients"
        )
    with context.database.read() as session:
        patients_by_id = query_grouped_by(session, select(Patient), Patient.id, patient_ids)
        patients = [
            patient
            for patient_id in dict.fromkeys(patient_ids)
            for patient in patients_by_id[patient_id]
        ]
        latest_studies = query_grouped_by(
            session, select(Study), Study.id, [patient.latest_study_id for patient in patients]
        )
        logs = load_event_logs(session, list(patients_by_id))
    letters = LetterBatch(kind)
    template_directories = [*filter(None, [context.config.screening.letters]), TEMPLATE_DIRECTORY]
    templates = SandboxedEnvironment(
        loader=jinja2.FileSystemLoader(template_directories, "utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    for patient in patients:
        study = next(iter(latest_studies[patient.latest_study_id]), None)
        if reason := _get_skip_reason(kind, patient, study, context.config):
            letters.skipped.append((patient, reason))
            continue
        interpretation = logs[patient.id].get_interpretations().get(study and study.id)
        variables = _build_template_variables(patient, study, context.config) | {
            "finding": interpretation.significant if interpretation else ""
        }
        try:
            text = templates.get_template(f"{kind}.txt").render(variables)
        except (jinja2.TemplateError, UnicodeDecodeError) as error:
            raise InputError(f"the template {kind}.txt cannot be used: {error}") from None
        recipient_lines = (
            (patient.referrer,) if kind == "referrer" else (variables["name"], patient.address)
        )
        if can_print(text + (address := "\n".join(filter(None, recipient_lines)))):
            letters.composed.append((patient, address, text))
        else:
            letters.skipped.append(
                (patient, "this machine has no font for some characters; install the Noto fonts")
            )
    return letters


def _get_skip_reason(
    kind: LetterKind, patient: Patient, study: Study | None, config: Config
) -> str | None:
    """Return why `patient` must not get the letter `kind`, or None."""
    today = config.get_today()
    if kind == "referrer" and not patient.merged_into:
        is_held = config.analysis.hold_for_review and study and study.has_unsigned_findings
        return "the latest scan is not signed" if is_held else None
    if patient.exit:
        return f"the patient is out of the programme ({patient.exit_reason})"
    if not patient.name:
        return "the patient has no name"
    if kind == "result" and patient.review_reason == "contradicted":
        return "later evidence contradicts the final category"
    is_negative = study is not None and study.final_category in ("1", "2")
    if kind == "result" and is_negative and patient.review_reason in UNDECIDED_KINDS:
        return "a finding that could need follow-up awaits a radiologist"
    if kind == "result":
        return None if study and study.final_category else "the latest scan has no final category"
    if patient.due is None:
        return "nothing is due"
    if kind == "overdue":
        if patient.appointment_status == "in_time":
            return "a scan is booked"
        return None if patient.due < today else "nothing is overdue"
    if patient.work_up:
        return "a work-up is open, and not a scan"
    return (
        "the scan is already overdue"
        if patient.due < today and patient.appointment_status != "in_time"
        else None
    )


def _build_template_variables(
    patient: Patient, study: Study | None, config: Config
) -> dict[str, Any]:
    family, *given = (patient.name.split("=")[0] or patient.name).split("^")
    # Chinese, Japanese and Korean names begin with the family name.
    is_family_first = any(unicodedata.east_asian_width(character) == "W" for character in family)
    return {
        "name": " ".join(
            filter(None, (family, *given[:2]) if is_family_first else (*given[:2], family))
        ),
        "patient_id": patient.external_id,
        "birth_date": format_long_date(patient.birth_date),
        "referrer": patient.referrer,
        "scan_date": format_long_date(get_scan_day(study) if study else None),
        "category": study and study.final_category,
        "significant_finding": bool(study and study.final_category and study.has_s),
        "next_step": format_patient_action(patient),
        "due": format_long_date(patient.due),
        "work_up": patient.work_up,
        "appointment": format_long_date(
            patient.scheduled_for if patient.appointment_status != "missed" else None
        ),
        "programme": config.screening.name,
        "phone": config.screening.phone,
    }


def print_letters(
    context: AppContext, letters: LetterBatch, actor: str, idempotency_key: str = ""
) -> bytes:
    """Return `letters` as one PDF, and record them as contacts once for each `idempotency_key`."""
    if not letters.composed:
        reason = letters.skipped[0][1] if letters.skipped else "no patient is selected"
        raise InputError(f"no letter can be written: {reason}")
    story: list[Any] = []
    for patient, address, text in letters.composed:
        story += [make_paragraph(context.config.screening.name, _LETTERHEAD_STYLE)]
        story += [
            make_paragraph(
                f"{format_long_date(context.config.get_today())}  ·  ID {patient.external_id}",
                _REFERENCE_STYLE,
            )
        ]
        story += [Spacer(0, 36), make_paragraph(address, _BODY_STYLE), Spacer(0, 28)]
        story += [
            *(
                make_paragraph(paragraph.strip(), _BODY_STYLE)
                for paragraph in text.split("\n\n")
                if paragraph.strip()
            ),
            PageBreak(),
        ]
    buffer, title = io.BytesIO(), events_text.LETTER_TITLES[letters.kind]
    SimpleDocTemplate(buffer, pagesize=A4, title=title, topMargin=56).build(story)
    patient_ids = [patient.id for patient, *_ in letters.composed]
    contact = FollowUpEvent(event="contacted", letter=letters.kind)
    with context.database.write() as session:
        record_events(
            session,
            context.config,
            [PendingEvent(contact, patient_id) for patient_id in patient_ids],
            actor,
            idempotency_key,
        )
        record_audit(session, actor, "printed letters", detail=title, patient_ids=patient_ids)
    return buffer.getvalue()
