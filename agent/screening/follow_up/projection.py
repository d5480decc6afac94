"""Recomputes the derived columns and review items of patients from their studies and events."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.batch_queries import iter_batches, query_grouped_by
from agent.db.event_log import EventLog, load_event_logs
from agent.db.event_types import (
    AnnotationDismissed,
    FinalCategorySet,
    FollowUpEvent,
    NoduleDecided,
    SignOff,
)
from agent.db.models import Job, Patient, ReviewItem, Study
from agent.db.patients import find_patients_with_pending_messages
from agent.db.studies import get_study_sort_key, load_findings
from agent.screening.follow_up.inputs import build_pathway_inputs
from agent.screening.follow_up.nodule_summary import store_nodule_summary
from agent.screening.follow_up.patient_projection import (
    store_event_summary,
    store_follow_up_status,
    store_returns,
)
from agent.screening.follow_up.study_projection import (
    compute_study_state,
    is_contradicted,
    iter_review_reasons,
    sync_review_items,
)
from agent.screening.follow_up.undecided import find_undecided_kinds
from cadcore.guidelines.follow_up import (
    URGENT_REVIEW_REASONS,
    ActionSource,
    ReviewReason,
    Urgency,
    compute_follow_up_status,
)


def find_expired_statuses(session: Session, config: Config) -> Sequence[int]:
    """Return the IDs of the patients whose status is stale by date or by eligibility criteria."""
    criteria = config.screening.eligibility
    expired = select(Patient.id).where(Patient.status_expires_on <= config.get_today())
    # Two ranges, since the index would not serve `!=`.
    has_other_criteria = (Patient.eligibility_criteria < criteria) | (
        Patient.eligibility_criteria > criteria
    )
    return session.scalars(expired.union(select(Patient.id).where(has_other_criteria))).all()


def mark_status_failed(session: Session, patient_id: int, config: Config) -> None:
    """Mark a patient whose status cannot be computed, without reading any row. It expires tomorrow."""
    session.execute(
        update(Patient)
        .filter_by(id=patient_id)
        .values(
            review_reason="failed",
            urgency=func.coalesce(Patient.urgency, int(Urgency.FAILED)),
            status_explanation="An internal error keeps this from being brought up to date",
            status_expires_on=config.get_today() + timedelta(1),
            eligibility_criteria=config.screening.eligibility,
        ),
        execution_options={"synchronize_session": False},
    )


def update_follow_up_statuses(
    session: Session, patient_ids: Collection[int], config: Config
) -> None:
    """Recompute the study states, review items and follow-up status of each of `patient_ids`."""
    today = config.get_today()
    pending_ids = find_patients_with_pending_messages(session) if patient_ids else set()
    for batch in iter_batches(patient_ids):
        studies_by_patient = query_grouped_by(
            session, select(Study).order_by(Study.id), Study.patient_id, batch
        )
        logs = load_event_logs(session, batch)
        study_ids = [study.id for studies in studies_by_patient.values() for study in studies]
        notable_jobs = select(Job).where(Job.state.in_(("failed", "held")) | (Job.error != ""))
        jobs = query_grouped_by(session, notable_jobs, Job.study_id, study_ids)
        review_items = query_grouped_by(session, select(ReviewItem), ReviewItem.study_id, study_ids)
        for patient in session.scalars(select(Patient).where(Patient.id.in_(batch))).all():
            log = logs[patient.id]
            studies = sorted(studies_by_patient[patient.id], key=get_study_sort_key)
            _update_study_states(studies, log, jobs)
            exams, events = build_pathway_inputs(studies, log, config)
            screenings = [study for study, exam in exams.items() if not exam.incidental]
            waiting_studies = _update_review_items(
                session, studies, screenings, log, jobs, review_items
            )
            is_merged = patient.merged_into is not None
            status = compute_follow_up_status(
                list(exams.values()), events, today, waiting_studies, is_merged
            )
            if status.review_reason and not (status.next_action or status.exit):
                study_id = waiting_studies[status.review_reason].id
                status = replace(status, source=ActionSource("study", study_id))
            is_less_urgent = status.urgency is None or status.urgency > Urgency.DUE_SOON
            if patient.id in pending_ids and is_less_urgent:
                status = replace(status, urgency=Urgency.DUE_SOON)
            store_event_summary(patient, studies, log, events)
            store_returns(studies, exams, log)
            store_follow_up_status(patient, status, studies, log, config)


def _update_study_states(
    studies: Sequence[Study], log: EventLog, jobs: Mapping[int, Sequence[Job]]
) -> None:
    """Set the final category and the state of each of `studies`. `jobs` are by study ID."""
    finals, interpretations = log.get_final_categories(), log.get_interpretations()
    decided_ids = {
        event.study_id
        for event in log.get_active_events()
        if isinstance(event.payload, NoduleDecided | AnnotationDismissed)
    }
    for study in studies:
        if study.risk_score is None:
            store_nodule_summary(study, load_findings(study))
        final = finals.get(study.id)
        study.final_category = final.category if final else None
        is_significant = study.id in interpretations and interpretations[study.id].significant
        study.has_s = bool(is_significant or (final and final.has_s))
        study.state, study.reason = compute_study_state(
            study, jobs[study.id], study.id in decided_ids
        )


def _update_review_items(
    session: Session,
    studies: Sequence[Study],
    screenings: Sequence[Study],
    log: EventLog,
    jobs: Mapping[int, Sequence[Job]],
    review_items: Mapping[int, Sequence[ReviewItem]],
) -> dict[ReviewReason, Study]:
    """Synchronize the review items of `studies`. `jobs` and `review_items` are by study ID.

    Return, for each reason that counts for the worklist, the latest study that has it.
    """
    signed_at = {
        event.study_id: event.recorded_at
        for event in log.get_active_events()
        if isinstance(event.payload, FinalCategorySet | SignOff)
    }
    last_event_at = max(
        (event.recorded_at for event, _ in log.iter_events(FollowUpEvent)), default=0
    )
    waiting_studies: dict[ReviewReason, Study] = {}
    for index, study in enumerate(studies):
        is_latest = study in screenings[-1:]
        reasons = set(iter_review_reasons(study, jobs[study.id], is_latest, last_event_at))
        reasons.update(find_undecided_kinds(study, studies[index + 1 :], log))
        if "refused" in reasons and study in screenings:
            # The refusal already lists the patient, and names the cause.
            reasons.discard("unanalysed")
        if is_contradicted(study, signed_at.get(study.id)):
            reasons.add("contradicted")
        sync_review_items(session, study, reasons, review_items[study.id])
        if study not in screenings:
            reasons = reasons.intersection(URGENT_REVIEW_REASONS)
        waiting_studies |= dict.fromkeys(reasons, study)
    return waiting_studies
