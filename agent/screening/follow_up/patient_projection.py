"""Stores a patient's event summary and follow-up status in the columns that every output reads."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, get_args

from agent.config import Config
from agent.db.event_log import EventLog
from agent.db.event_types import (
    DetailsChanged,
    FollowUpEvent,
    PatientDetail,
    RiskFactor,
    RiskFactorsChanged,
)
from agent.db.models import Patient, Study
from agent.db.patients import get_patient_identity
from agent.db.studies import get_scan_day
from agent.reporting.text import findings as findings_text
from agent.reporting.text.reason_messages import format_reason
from agent.runtime.pluralize import format_count
from agent.screening.follow_up.labeled_nodules import find_labeled_nodules
from cadcore.guidelines.eligibility import assess_eligibility
from cadcore.guidelines.follow_up import (
    URGENT_REVIEW_REASONS,
    FollowUpStatus,
    PathwayEvent,
    ScreeningExam,
)

# A follow-up scan counts as a return for this long after its due date.
RETURN_GRACE_PERIOD = timedelta(days=90)
_AWAITS_DECISION = "A radiologist must decide whether follow-up is needed"
_EXEMPTING_EXIT_REASONS = ("died", "no longer eligible")


def store_event_summary(
    patient: Patient, studies: Sequence[Study], log: EventLog, events: Sequence[PathwayEvent]
) -> None:
    """Set the columns of `patient` that summarize its events and outcomes."""
    values: dict[str, Any] = dict.fromkeys((*get_args(RiskFactor), *get_args(PatientDetail)))
    # The values of merged records come first, so that this record's own override them.
    for record in sorted(
        log.get_active_events(), key=lambda record: record.patient_id == patient.id
    ):
        if isinstance(record.payload, RiskFactorsChanged | DetailsChanged):
            values |= record.payload.values.items()
    values["quit_date"] = values["quit_date"] and date.fromisoformat(values["quit_date"])
    for name, value in values.items():
        setattr(patient, name, value)
    patient.enrolled_on = next((event.day for event in events if event.kind == "enrolled"), None)
    analysed_studies = [study for study in studies if study.state not in ("ignored", "prior")]
    patient.latest_study_id = analysed_studies[-1].id if analysed_studies else None
    contacts = [event.day for event in events if event.kind == "contacted"]
    patient.last_contact = max(contacts, default=None)
    patient.contact_attempts = _count_contact_attempts(analysed_studies, log)
    outcomes = log.get_outcomes()
    cancers = [(record, outcome) for record, outcome in outcomes if outcome.diagnosis == "cancer"]
    patient.cancer_on = cancers[0][0].occurred_on if cancers else None
    # A resection often stages what a biopsy found.
    patient.stage = next((outcome.stage for _, outcome in reversed(cancers) if outcome.stage), None)
    patient.histology = next(
        (outcome.histology for _, outcome in reversed(cancers) if outcome.histology), None
    )
    labeled_nodules = find_labeled_nodules(analysed_studies, outcomes) if outcomes else []
    patient.labeled_nodules = [
        [labeled.nodule["risk"]["probability"], labeled.nodule["triage"], labeled.is_cancer]
        for labeled in labeled_nodules
        if labeled.nodule["risk"]
    ] or None


def _count_contact_attempts(studies: Sequence[Study], log: EventLog) -> int:
    """Count the contacts since the last scan or appointment, apart from result letters."""
    last_scan, count = max(map(get_scan_day, studies), default=date.min), 0
    for event, payload in log.iter_events(FollowUpEvent):
        if payload.event == "scheduled":
            count = 0
        elif (
            payload.event == "contacted"
            and payload.letter not in ("result", "referrer")
            and event.occurred_on >= last_scan
        ):
            count += 1
    return count


def store_returns(
    studies: Sequence[Study], exams: Mapping[Study, ScreeningExam], log: EventLog
) -> None:
    """Set the adherence columns of each of `studies`.

    No return is expected after a death, a loss of eligibility, a referral or a cancer.
    """
    exemption_days = [
        event.occurred_on
        for event in log.get_active_events()
        if (
            isinstance(event.payload, FollowUpEvent)
            and (
                event.payload.reason in _EXEMPTING_EXIT_REASONS
                or event.payload.event in ("referred", "treated")
            )
        )
    ]
    cancer_on = min(
        (
            event.occurred_on
            for event, outcome in log.get_outcomes()
            if outcome.diagnosis == "cancer"
        ),
        default=date.max,
    )
    for study in studies:
        exam = exams.get(study)
        action = exam.next_action if exam and not exam.incidental else None
        study.next_ct_due = study.returned_on = study.returned = None
        study.days_to_cancer = (
            days if 0 <= (days := (cancer_on - get_scan_day(study)).days) <= 365 else None
        )
        if exam and action and not action.work_up:
            study.next_ct_due, last_day = action.due, action.due + RETURN_GRACE_PERIOD
            return_days = (
                later.day
                for later in exams.values()
                if later.day > exam.day
                and action.is_fulfilled_by(later, is_same_purpose=not later.incidental)
            )
            study.returned_on = next(return_days, None)
            has_returned = study.returned_on is not None and study.returned_on <= last_day
            is_exempt = cancer_on <= last_day or any(
                exam.day <= day <= last_day for day in exemption_days
            )
            study.returned = (
                None if exam.backfilled or (is_exempt and not has_returned) else has_returned
            )


def store_follow_up_status(
    patient: Patient,
    status: FollowUpStatus,
    studies: Sequence[Study],
    log: EventLog,
    config: Config,
) -> None:
    """Set the follow-up and eligibility columns of `patient` from `status`."""
    action, source = status.next_action, status.source
    patient.due, patient.next_action = (
        (action.due, findings_text.format_next_action(action)) if action else (None, "")
    )
    if status.review_reason in URGENT_REVIEW_REASONS and not (action or status.exit):
        patient.next_action = _AWAITS_DECISION
    patient.category = action.category if action else None
    patient.category_is_final = bool(action and action.final)
    patient.work_up = bool(action and action.work_up)
    patient.urgency = None if status.urgency is None else int(status.urgency)
    patient.scheduled_for, patient.appointment_status = status.scheduled_for, status.booking
    patient.review_reason, patient.finding_due = status.review_reason, status.finding_due
    study = next((study for study in studies if source == ("study", study.id)), None)
    event = next((event for event in log.events if source == ("entry", event.id)), None)
    patient.source_study_id = study.id if study else None
    patient.source_event_id = event.id if event else None
    patient.exit = status.exit
    patient.exit_reason = status.exit and findings_text.EXITS[status.exit]
    if event and isinstance(event.payload, FollowUpEvent) and (reason := event.payload.reason):
        attempts = format_count(patient.contact_attempts, "attempt")
        suffix = f" after {attempts}" if reason == "lost" else ""
        patient.exit_reason = f"{patient.exit_reason}: {reason}{suffix}"
    if study:
        patient.status_explanation = f"From the CT of {get_scan_day(study)}"
    elif event:
        patient.status_explanation = f"From {event.author}'s entry for {event.occurred_on}"
    else:
        patient.status_explanation = (
            patient.exit_reason or "Not on the roster, and no screening CT has been analysed"
        )
    criteria = patient.eligibility_criteria = config.screening.eligibility
    next_scan = (
        max(action.due, status.scheduled_for or action.due)
        if action and not action.work_up
        else None
    )
    assessment = assess_eligibility(
        criteria,
        config.get_today(),
        get_patient_identity(patient).known_birth_date,
        patient.smoking,
        patient.pack_years,
        patient.quit_date,
        next_scan,
    )
    patient.eligibility = assessment.eligibility
    patient.eligibility_reason = format_reason(assessment.reason)
    patient.status_expires_on = min(
        filter(None, (status.changes_on, assessment.changes_on)), default=None
    )
