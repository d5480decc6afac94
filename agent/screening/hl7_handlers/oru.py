"""ORU messages: a signed report gives the final Lung-RADS, unless that could lower care."""

from collections.abc import Sequence

from agent.db.event_log import load_event_log
from agent.db.event_types import FinalCategorySet
from agent.db.models import Patient, Study
from agent.db.studies import get_patient_studies, get_scan_day
from agent.dicom.results import codes
from agent.network.hl7.message import APPLICATION, Message
from agent.screening.events.service import PendingEvent
from agent.screening.hl7_handlers.categories import (
    find_highest_category,
    has_lung_rads_name,
    rank_mention,
    read_category,
)
from agent.screening.hl7_handlers.patient_matching import MessageContext, NeedsReviewError
from agent.screening.hl7_handlers.report_text import get_report_text
from cadcore.guidelines.rules import rank_category

_FINAL_STATUSES = {"F", "C"}


def split_reports(message: Message) -> list[list[Message]]:
    """Return the OBR groups of each report in `message`.

    An addendum often has an OBR of its own, with the report's identifiers or with none.
    """
    reports: list[tuple[set[str], list[Message]]] = []
    for group in message.split_groups("OBR"):
        identifiers = {*_get_study_uids(group), *_get_accession_numbers(group)}
        matching = (
            report for report in reversed(reports) if not identifiers or identifiers & report[0]
        )
        if report := next(matching, None):
            report[0].update(identifiers)
            report[1].append(group)
        else:
            reports.append((identifiers, [group]))
    return [groups for _, groups in reports]


def find_reported_studies(groups: Sequence[Message], studies: Sequence[Study]) -> list[Study]:
    """Return those of `studies` whose UID or accession number is in one of `groups`."""
    uids = {uid for group in groups for uid in _get_study_uids(group)}
    numbers = {number for group in groups for number in _get_accession_numbers(group)}
    return [study for study in studies if study.uid in uids or study.accession in numbers]


def get_current_category(study: Study) -> str | None:
    """Return the most urgent of the final and the provisional categories of `study`."""
    return max(
        (study.final_category, study.category, study.category_with_detections), key=rank_category
    )


def handle_report(context: MessageContext, patient: Patient, groups: Sequence[Message]) -> None:
    """Record the category of the report in `groups`, or raise `NeedsReviewError` (clinical rule 10)."""
    statuses = [_get_statuses(group) for group in groups]
    if not any(statuses):
        return
    text = "\n".join(map(get_report_text, groups))
    studies = find_reported_studies(groups, get_patient_studies(context.session, patient.id))
    if not any(group_statuses and group_statuses <= _FINAL_STATUSES for group_statuses in statuses):
        _check_unsigned_report(text, studies)
        return
    if not (studies or has_lung_rads_name(text)):
        return
    final = read_category(text)
    if len(studies) != 1:
        raise NeedsReviewError(
            f"The report's accession number and study UID fit {len(studies)} of the patient's scans"
        )
    (study,) = studies
    if final is None:
        if study.purpose == "screening" and study.origin != "prior":
            raise NeedsReviewError(
                f"The report on the scan of {get_scan_day(study)} states no Lung-RADS category"
            )
        return
    if not all(group_statuses <= _FINAL_STATUSES for group_statuses in statuses):
        raise NeedsReviewError(f"The report says {final}, but a part of it is not signed")
    previous = load_event_log(context.session, patient.id).get_final_categories().get(study.id)
    if previous and previous.category:
        if str(previous) == str(final):
            return
        is_correction = previous.imported and any(
            "C" in group_statuses for group_statuses in statuses
        )
        is_lower = (
            rank_category(final.category) < rank_category(previous.category)
            or previous.has_s > final.has_s
        )
        if is_lower or not is_correction:
            raise NeedsReviewError(
                f"The report says {final}, but the scan of {get_scan_day(study)} has a final {previous}"
            )
    if objection := _find_objection(final, study):
        raise NeedsReviewError(
            f"The report says {final}, but the scan of {get_scan_day(study)} {objection}"
        )
    context.record_event(PendingEvent(final, study_id=study.id))


def _find_objection(final: FinalCategorySet, study: Study) -> str:
    """Return how `final` could lower the care that the findings of `study` ask for, or ""."""
    if rank_category(final.category) < rank_category(
        current_category := get_current_category(study)
    ):
        return f"has Lung-RADS {current_category}"
    if rank_category(final.category) >= rank_category("4B"):
        return ""
    # A final category would close these, and neither has a category to compare it with.
    if study.unprocessed_annotation_count and not study.final_category:
        return "has an annotation that was not analysed"
    if current_category is None and (
        study.confirmed_nodule_count or study.unconfirmed_nodule_count
    ):
        return "has nodules that are not followed by Lung-RADS"
    return ""


def _check_unsigned_report(text: str, studies: Sequence[Study]) -> None:
    """Raise `NeedsReviewError` if `text` names a category above the final one of any of `studies`."""
    for study in (study for study in studies if study.final_category):
        if rank_mention(category := find_highest_category(text)) > rank_category(
            study.final_category
        ):
            raise NeedsReviewError(
                f"The report is not signed and names {category}, but the scan of {get_scan_day(study)}"
                f" has a final {study.final_category}"
            )


def _get_statuses(group: Message) -> set[str]:
    """Return OBR-25 or else each OBX-11. The set is empty if `group` has no text of its sender's."""
    observations = [
        segment for segment in group.get_segments("OBX") if segment.get_text(18) != APPLICATION
    ]
    if not observations and (group.get_segments("OBX") or not group.get_segments("NTE")):
        return set()
    return (
        {group.get_segment("OBR").get_text(25)} - {""}
        or {segment.get_text(11) for segment in observations}
        or {""}
    )


def _get_study_uids(group: Message) -> set[str]:
    uids = {
        segment.get_text(5)
        for segment in group.get_segments("OBX")
        if segment.get_text(3) == codes.STUDY.value
    }
    return {*uids, group.get_segment("ZDS").get_text(1), group.get_segment("IPC").get_text(3)} - {
        ""
    }


def _get_accession_numbers(group: Message) -> set[str]:
    request = group.get_segment("OBR")
    # Senders without OBR-18 use an order's number as the accession number.
    return {request.get_text(18)} - {""} or {request.get_text(3), request.get_text(2)} - {""}
