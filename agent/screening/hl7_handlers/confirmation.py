"""Manual confirmation of a report's category that could not be recorded automatically."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.audit import record_audit
from agent.db.event_log import load_event_log
from agent.db.event_types import FinalCategorySet
from agent.db.models import MessageRow, Study, User
from agent.db.patients import resolve_merged_patient
from agent.db.studies import get_patient_studies, get_scan_day
from agent.network.hl7.message import parse_message
from agent.screening.events.service import PendingEvent, record_events
from agent.screening.hl7_handlers.dispatcher import resolve_message
from agent.screening.hl7_handlers.oru import (
    find_reported_studies,
    get_current_category,
    split_reports,
)
from agent.screening.hl7_handlers.patient_matching import match_identities, parse_identities
from agent.screening.hl7_handlers.report_text import get_report_text
from cadcore.errors import InputError
from cadcore.guidelines.rules import rank_category


@dataclass(frozen=True)
class CandidateStudy:
    """A study that a pending report may be about."""

    study: Study

    @property
    def summary(self) -> str:
        """The date, accession number and categories. A confirmation must quote it, to detect staleness."""
        study = self.study
        parts = (
            f"CT of {get_scan_day(study)}",
            study.accession and f"accession {study.accession}",
            study.final_category and f"final {study.final_category}{'S' if study.has_s else ''}",
            study.category_with_detections and f"provisional {study.category_with_detections}",
            study.unprocessed_annotation_count and "with an annotation that was not analysed",
        )
        return ", ".join(part for part in parts if isinstance(part, str) and part)


@dataclass(frozen=True)
class PendingReport:
    """The decoded text of an ORU message that awaits review, and the studies it may be about."""

    text: str
    # Empty if the patient's identity is ambiguous.
    candidates: Sequence[CandidateStudy]
    report_count: int


def load_pending_report(session: Session, config: Config, row: MessageRow) -> PendingReport | None:
    """Return the report in `row`, or None if `row` holds another type of message."""
    message = parse_message(row.text)
    if message.header.get_text(9) != "ORU":
        return None
    reports, pid = split_reports(message), message.get_segment("PID")
    text = "\n\n".join(get_report_text(group) for groups in reports for group in groups)
    match = match_identities(session, parse_identities(config, pid, 3, pid))
    if match is None or match.conflict:
        return PendingReport(text, (), len(reports))
    studies = get_patient_studies(session, resolve_merged_patient(session, row.patient).id)
    studies = [study for study in studies if study.state != "ignored"]
    studies = find_reported_studies(message.split_groups("OBR"), studies) or studies
    return PendingReport(text, [CandidateStudy(study) for study in studies], len(reports))


def confirm_category(
    session: Session,
    config: Config,
    row: MessageRow,
    user: User,
    *,
    study_id: int,
    final: FinalCategorySet,
    expected_summary: str,
) -> None:
    """Record `final` for `study_id` as `user`, and resolve `row` if it holds no other report.

    Raise `InputError` if the study's summary is no longer `expected_summary`, or if `final` would
    lower a radiologist's own category and `user` is not a radiologist.
    """
    report = load_pending_report(session, config, row) if row.review_reason else None
    if report is None:
        raise InputError(f"message_id={row.id} is not a report that awaits confirmation")
    candidate = next((option for option in report.candidates if option.study.id == study_id), None)
    if candidate is None:
        raise InputError(f"study_id={study_id} is not a scan that message {row.id} may be about")
    if candidate.summary != expected_summary:
        raise InputError(
            f"the category of study_id={study_id} has changed since you opened the page; reload it"
        )
    study = candidate.study
    previous = load_event_log(session, study.patient_id).get_final_categories().get(study.id)
    is_signed = previous is not None and not previous.imported
    is_lower = rank_category(final.category) < rank_category(study.final_category)
    if is_signed and is_lower and user.role != "radiologist":
        raise InputError(f"only a radiologist can lower the signed final category {previous}")
    details = f"{final} from message {row.id}, was {get_current_category(study) or 'none'}"
    record_events(session, config, [PendingEvent(final, study_id=study.id)], user.name)
    record_audit(session, user.name, "confirmed a report's category", study, details)
    if report.report_count == 1:
        resolve_message(session, row, user.name)
