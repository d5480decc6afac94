"""Derives a study's state and its review items."""

from collections.abc import Iterator, Sequence

from sqlalchemy.orm import Session

from agent.db.models import Job, ReviewItem, Study, StudyState
from agent.reporting.text.reason_messages import format_reason
from cadcore.guidelines.follow_up import ReviewReason
from cadcore.guidelines.rules import rank_category

_UNPROCESSED_ANNOTATION_TEXT = "an annotation that was not analysed awaits a radiologist"


def compute_study_state(study: Study, jobs: Sequence[Job], decided: bool) -> tuple[StudyState, str]:
    """Return the state of `study` and its explanation.

    `decided` is whether a radiologist has accepted or rejected anything on it.
    """
    analysis = next((job for job in jobs if job.kind == "analysis"), None)
    error = analysis.error if analysis else ""
    if study.ignore_reason:
        return "ignored", format_reason(study.ignore_reason)
    if study.origin == "prior":
        return "prior", ""
    if analysis and analysis.state == "failed":
        return "failed", error
    if study.findings_built_at is None:
        arriving = (
            "images are arriving" if study.last_image_at else "the annotated CT has not arrived"
        )
        return "waiting", error or arriving
    if study.refusal:
        return "refused", error or study.refusal
    incomplete = study.decidable_annotation_count or (
        study.unprocessed_annotation_count and not study.final_category
    )
    state: StudyState = (
        "done"
        if study.confirmed_nodule_count or study.final_category or decided
        else "awaiting_flags"
    )
    return state, error or (_UNPROCESSED_ANNOTATION_TEXT if incomplete else "")


def iter_review_reasons(
    study: Study, jobs: Sequence[Job], is_latest_screening: bool, last_event_at: float
) -> Iterator[ReviewReason]:
    """Yield the reasons to review `study` that a final category or a later screening resolves.

    `undecided.find_undecided_kinds` yields the others. `last_event_at` is when the patient's last
    follow-up event was recorded.
    """
    if any(job.state == "held" for job in jobs):
        yield "held"
    if study.final_category or study.state == "ignored":
        return
    if study.category_raised_at and study.category_raised_at > last_event_at:
        yield "raised"
    if study.origin != "live" or not (
        is_latest_screening or study.purpose == "incidental" or study.has_date_conflict
    ):
        return
    if study.state == "refused" or study.state == "failed":
        yield study.state
    elif (
        study.state == "awaiting_flags"
        and study.purpose == "screening"
        and not study.undecided_uids
    ):
        yield "awaiting_flags"
    if study.unconfirmed_nodule_count and not study.signed:
        yield "finds"
    if study.has_ambiguous_prior:
        yield "doubtful_prior"
    if study.has_date_conflict:
        yield "doubtful_date"
    if study.foreign_object_count:
        yield "other_patient"
    if study.unmatched_nodule_count and not study.signed:
        yield "unmatched"


def is_contradicted(study: Study, signed_at: float | None) -> bool:
    """Return whether the findings have worsened since the final category was set at `signed_at`."""
    if (
        not (study.final_category and signed_at and study.findings_worsened_at)
        or study.state == "ignored"
    ):
        return False
    is_higher = rank_category(study.category) > rank_category(study.final_category)
    return study.findings_worsened_at > signed_at and bool(
        is_higher or study.unprocessed_annotation_count
    )


def sync_review_items(
    session: Session, study: Study, kinds: set[ReviewReason], rows: Sequence[ReviewItem]
) -> None:
    """Add and delete review items, so that the existing `rows` of `study` become `kinds`."""
    for row in rows:
        if row.kind not in kinds:
            session.delete(row)
    stored_kinds = {row.kind for row in rows}
    session.add_all(
        ReviewItem(study_id=study.id, kind=kind) for kind in sorted(kinds - stored_kinds)
    )
