"""The public schemas of patients and histories, for the API and `perinode report`."""

from datetime import UTC, date, datetime

from agent.db.event_types import CancerStage, Diagnosis, DiagnosisMethod, LeavingReason, LetterKind
from agent.db.models import Patient, ReviewItem, StudyState
from agent.dicom.patient_identity import Sex
from agent.reporting.json_schema import PublicFindings, PublicModel, to_public_findings
from agent.reporting.text import findings as findings_text
from agent.screening.history import PatientHistory
from cadcore.guidelines.eligibility import Eligibility, Smoking
from cadcore.guidelines.follow_up import AppointmentStatus, PathwayEventKind, ReviewReason

# The column of `Patient` for each field of `PublicPatient` that has another name.
_PATIENT_COLUMNS = {
    "number": "id",
    "patient_id": "external_id",
    "task": "next_action",
    "attention": "review_reason",
    "why": "status_explanation",
    "from_study": "source_study_id",
    "from_entry": "source_event_id",
    "booking": "appointment_status",
    "attempts": "contact_attempts",
    "eligibility_why": "eligibility_reason",
}


class PublicPatient(PublicModel):
    """A patient's demographics, risk factors and follow-up status."""

    number: int
    patient_id: str
    status: str | None
    issuer: str
    name: str
    birth_date: date | None
    sex: Sex | None
    pack_years: float | None
    family_history: bool | None
    emphysema: bool | None
    due: date | None
    task: str
    category: str | None
    category_is_final: bool
    attention: ReviewReason | None
    scheduled_for: date | None
    exit_reason: str | None
    why: str
    # The database ID of the study or the event that the follow-up status comes from.
    from_study: int | None
    from_entry: int | None
    booking: AppointmentStatus | None
    finding_due: date | None
    last_contact: date | None
    attempts: int
    phone: str | None
    referrer: str | None
    smoking: Smoking | None
    quit_date: date | None
    eligibility: Eligibility | None
    eligibility_why: str


class PublicStudy(PublicModel):
    """A study, with its findings if it has any that may be shown."""

    number: int
    study_uid: str
    state: StudyState
    findings: PublicFindings | None


class PublicEvent(PublicModel):
    """A follow-up event. `entry` is its ID, and `by` its author."""

    event: PathwayEventKind
    date: date
    note: str
    reason: LeavingReason | None
    letter: LetterKind | None
    entry: int
    by: str


class PublicOutcome(PublicModel):
    """A diagnosis. `entry` is the ID of its event, and `by` its author."""

    diagnosis: Diagnosis
    method: DiagnosisMethod
    date: date
    tracking_uid: str | None
    stage: CancerStage | None
    histology: str
    entry: int
    by: str


class PublicHistory(PublicPatient):
    """A patient with all studies, follow-up events and outcomes."""

    studies: list[PublicStudy]
    events: list[PublicEvent]
    outcomes: list[PublicOutcome]


class PublicReviewItem(PublicModel):
    """A reason for which a study awaits a person."""

    kind: ReviewReason
    what: str
    since: datetime
    patient: int
    study_uid: str


def to_public_patient(patient: Patient) -> PublicPatient:
    """Convert `patient` to the API's schema."""
    values = {
        name: getattr(patient, _PATIENT_COLUMNS.get(name, name))
        for name in PublicPatient.model_fields.keys() - {"status"}
    }
    status = None if patient.urgency is None else findings_text.URGENCIES[patient.urgency]
    return PublicPatient.model_validate(values | {"status": status})


def to_public_history(history: PatientHistory) -> PublicHistory:
    """Convert `history` to the API's schema."""
    return PublicHistory(
        **dict(to_public_patient(history.patient)),
        studies=[
            PublicStudy(
                number=study.id,
                study_uid=study.uid,
                state=study.state,
                findings=to_public_findings(findings) if findings else None,
            )
            for study, findings in history.studies
        ],
        events=[
            PublicEvent(
                **event.model_dump(exclude={"kind"}),
                date=record.occurred_on,
                by=record.author,
                entry=record.id,
            )
            for record, event in history.events
        ],
        outcomes=[
            PublicOutcome(
                **outcome.model_dump(exclude={"kind"}),
                date=record.occurred_on,
                by=record.author,
                entry=record.id,
            )
            for record, outcome in history.outcomes
        ],
    )


def to_public_review_item(row: ReviewItem) -> PublicReviewItem:
    """Convert the review item `row` to the API's schema."""
    return PublicReviewItem(
        kind=row.kind,
        what=findings_text.REVIEW_REASONS[row.kind],
        since=datetime.fromtimestamp(round(row.since), UTC),
        patient=row.study.patient_id,
        study_uid=row.study.uid,
    )
