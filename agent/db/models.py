"""The ORM models. Times are Unix seconds. A change here needs a migration."""

from collections.abc import Iterable
from datetime import date, datetime
from typing import Annotated, Any, Literal, get_args

from sqlalchemy import (
    JSON,
    CheckConstraint,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
    event,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from agent.db.event_types import EVENT_PAYLOAD_SCHEMA, EventPayload
from agent.db.json_schemas import (
    PRIOR_SEARCH_SCHEMA,
    REASON_SCHEMA,
    RECOMMENDATION_SCHEMA,
    VersionedSchema,
)
from agent.dicom.header import InstanceKind
from agent.dicom.patient_identity import Sex, split_search_terms
from agent.runtime import clock
from cadcore.analysis.clinical_context import PriorSearchResult
from cadcore.findings import Category, GuidelineName, Presence, Recommendation
from cadcore.guidelines.eligibility import Criteria, Eligibility, Smoking
from cadcore.guidelines.follow_up import AppointmentStatus, ExitReason, ReviewReason
from cadcore.imaging.geometry import Point
from cadcore.reasons import Reason

StudyState = Literal["waiting", "awaiting_flags", "done", "refused", "failed", "ignored", "prior"]
Origin = Literal["live", "backfill", "prior"]
StudyPurpose = Literal["screening", "incidental", "ignore"]
RevocationReason = Literal["wrong_patient", "images_removed", "wrong_prior", "signature_reverted"]
ArtifactKind = Literal["lung_map", "patch", "search"]
UserRole = Literal["coordinator", "radiologist", "admin", "sender"]
# The row of such a job has a key and arguments, and is deleted when the job succeeds.
MaintenanceJobType = Literal["backfill", "import", "purge", "erasure", "backup"]
JobType = Literal["lookup", "analysis", "history", "delivery", MaintenanceJobType]
JOB_STATES: dict[JobType, tuple[str, ...]] = {
    "lookup": ("idle", "queued", "retrying"),
    "analysis": ("idle", "measuring", "judging", "rendering", "failed"),
    "history": ("idle", "drawing"),
    "delivery": ("held", "pending", "sent", "committing", "committed", "superseded", "dropped"),
    **dict.fromkeys(get_args(MaintenanceJobType), ("queued", "retrying")),
}

PrimaryKey = Annotated[int, mapped_column(primary_key=True)]
Timestamp = Annotated[float, mapped_column(default=clock.get_time)]
DefaultEmpty = Annotated[str, mapped_column(default="")]
DefaultZero = Annotated[int, mapped_column(default=0)]
DefaultFalse = Annotated[bool, mapped_column(default=False)]
_AUTOINCREMENT = {"sqlite_autoincrement": True}


def _make_foreign_key(table: str) -> Any:
    return mapped_column(ForeignKey(f"{table}.id", ondelete="CASCADE"), index=True)


def _format_in_clause(column: str, values: Iterable[str]) -> str:
    return f"{column} IN ({', '.join(map(repr, values))})"


def _make_enum_check(column: str, literal: Any) -> CheckConstraint:
    return CheckConstraint(_format_in_clause(column, get_args(literal)), name=column)


def _make_partial_index_options(condition: str) -> dict[str, Any]:
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


class _VersionedJson(TypeDecorator[Any]):
    """A text column that holds one record of a `VersionedSchema`."""

    impl = Text
    cache_ok = True

    def __init__(self, schema: VersionedSchema[Any]) -> None:
        super().__init__()
        self.schema = schema

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        """Serialize `value` for the database."""
        return None if value is None else self.schema.dump(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        """Deserialize `value` from the database."""
        return None if value is None else self.schema.load(value)


class Base(DeclarativeBase):
    """The declarative base, with the naming convention of constraints and indexes."""

    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map = {
        str: Text,
        Literal: Text,
        float: Double,
        dict[str, int]: JSON,
        list[str]: JSON,
    }


class Patient(Base):
    """A patient record. One Patient ID may have several, if birth dates or sexes conflict."""

    __tablename__ = "patients"
    __table_args__ = (
        Index(None, "urgency", "due"),
        _make_enum_check("sex", Sex),
        _make_enum_check("review_reason", ReviewReason),
        _AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    external_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[DefaultEmpty]
    name: Mapped[DefaultEmpty]
    birth_date: Mapped[date | None]
    sex: Mapped[Sex | None]
    merged_into: Mapped[int | None] = mapped_column(index=True)
    # The normalized name and ID that a search matches.
    search_key: Mapped[DefaultEmpty]
    # When to fetch the priors for a scan that has been ordered.
    priors_due_at: Mapped[float | None] = mapped_column(index=True)
    # Only `screening.follow_up` writes the rest: a summary of the events, then the status.
    enrolled_on: Mapped[date | None]
    pack_years: Mapped[float | None]
    family_history: Mapped[bool | None]
    emphysema: Mapped[bool | None]
    smoking: Mapped[Smoking | None]
    quit_date: Mapped[date | None]
    phone: Mapped[str | None]
    address: Mapped[str | None]
    referrer: Mapped[str | None] = mapped_column(index=True)
    last_contact: Mapped[date | None]
    # Contacts since the last scan or appointment.
    contact_attempts: Mapped[DefaultZero]
    # The date of the first cancer diagnosis.
    cancer_on: Mapped[date | None] = mapped_column(index=True)
    stage: Mapped[str | None]
    histology: Mapped[str | None]
    # For each nodule with an outcome: its probability, its triage class, and whether it was cancer.
    labeled_nodules: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    eligibility: Mapped[Eligibility | None]
    eligibility_reason: Mapped[DefaultEmpty]
    eligibility_criteria: Mapped[Criteria | None] = mapped_column(index=True)
    urgency: Mapped[int | None]
    due: Mapped[date | None]
    next_action: Mapped[DefaultEmpty]
    category: Mapped[str | None]
    category_is_final: Mapped[DefaultFalse]
    work_up: Mapped[DefaultFalse]
    review_reason: Mapped[ReviewReason | None]
    scheduled_for: Mapped[date | None]
    appointment_status: Mapped[AppointmentStatus | None]
    finding_due: Mapped[date | None]
    exit: Mapped[ExitReason | None]
    exit_reason: Mapped[str | None]
    status_explanation: Mapped[DefaultEmpty]
    source_study_id: Mapped[int | None]
    source_event_id: Mapped[int | None]
    latest_study_id: Mapped[int | None]
    status_expires_on: Mapped[date | None] = mapped_column(index=True)


@event.listens_for(Patient, "before_insert")
@event.listens_for(Patient, "before_update")
def _update_search_key(_mapper: object, _connection: object, patient: Patient) -> None:
    patient.search_key = " ".join(split_search_terms(f"{patient.name or ''} {patient.external_id}"))


class Study(Base):
    """A DICOM study, with its latest findings and the columns derived from them."""

    __tablename__ = "studies"
    __table_args__ = (
        # Covers the statistics queries. In the table, these columns follow the large `findings`.
        Index(
            "ix_studies_statistics",
            *("acquired", "patient_id", "purpose", "origin", "state", "category_with_detections"),
            *("category", "final_category", "first_result_at", "last_image_at"),
        ),
        Index(None, "next_ct_due", "returned", "patient_id"),
        _make_enum_check("state", StudyState),
        _make_enum_check("origin", Origin),
        _make_enum_check("purpose", StudyPurpose),
        _make_enum_check("ruled_purpose", StudyPurpose),
        *(
            _make_enum_check(name, Category)
            for name in ("category", "category_with_detections", "final_category")
        ),
        _AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    uid: Mapped[str] = mapped_column(unique=True)
    patient_id: Mapped[int] = _make_foreign_key("patients")
    # The patient that the images name. It differs from `patient_id` only after a merge.
    original_patient_id: Mapped[int]
    # None if the study is undated, or its date is implausible.
    acquired: Mapped[datetime | None] = mapped_column(index=True)
    study_date: Mapped[datetime | None]
    accession: Mapped[str] = mapped_column(default="", index=True)
    description: Mapped[DefaultEmpty]
    sender: Mapped[DefaultEmpty]
    purpose: Mapped[StudyPurpose] = mapped_column(default="screening")
    # The purpose that the configured rules gave when the images arrived.
    ruled_purpose: Mapped[StudyPurpose | None]
    origin: Mapped[Origin]
    ignore_reason: Mapped[Reason | None] = mapped_column(_VersionedJson(REASON_SCHEMA))
    has_no_lungs: Mapped[DefaultFalse]
    # Its images were rejected, or moved to another study.
    withdrawn: Mapped[DefaultFalse]
    foreign_object_count: Mapped[DefaultZero]
    received_at: Mapped[float] = mapped_column(default=clock.get_time, index=True)
    last_image_at: Mapped[float | None]
    other_object_count: Mapped[DefaultZero]
    priors_queried_at: Mapped[float | None]
    prior_search: Mapped[PriorSearchResult | None] = mapped_column(
        _VersionedJson(PRIOR_SEARCH_SCHEMA)
    )
    # How many images the archive holds of each series.
    expected_images: Mapped[dict[str, int]] = mapped_column(default=dict)
    # The series that were retrieved successfully, each with the archive's count at that time.
    fetched_series: Mapped[dict[str, int]] = mapped_column(default=dict)
    purged_at: Mapped[float | None]
    purged_headers: Mapped[bytes | None] = mapped_column(deferred=True)
    # The measure stage's result for the scan as a whole, with the selected series, as JSON.
    measured_study: Mapped[str | None] = mapped_column(deferred=True)
    fingerprint: Mapped[str | None]
    # The latest findings, sent or not, followed by the columns that lists read from them.
    findings: Mapped[str | None] = mapped_column(deferred=True)
    findings_built_at: Mapped[float | None]
    refusal: Mapped[str | None]
    provisional: Mapped[Recommendation | None] = mapped_column(
        _VersionedJson(RECOMMENDATION_SCHEMA)
    )
    after_work_up: Mapped[Recommendation | None] = mapped_column(
        _VersionedJson(RECOMMENDATION_SCHEMA)
    )
    guideline: Mapped[GuidelineName | None]
    # These two are Lung-RADS categories, even if screening follows another guideline.
    category: Mapped[str | None]
    category_with_detections: Mapped[str | None]
    lungs_covered: Mapped[DefaultFalse]
    # For the drift monitor.
    scanner: Mapped[str | None]
    slice_mm: Mapped[float | None]
    ctdi_vol_mgy: Mapped[float | None]
    confirmed_nodule_count: Mapped[DefaultZero]
    unconfirmed_nodule_count: Mapped[DefaultZero]
    unmatched_nodule_count: Mapped[DefaultZero]
    unprocessed_annotation_count: Mapped[DefaultZero]
    # `follow_up.nodule_summary` derives these from the findings. First, lists of Tracking UIDs.
    undecided_uids: Mapped[list[str]] = mapped_column(default=list)
    uncertain_growth_uids: Mapped[list[str]] = mapped_column(default=list)
    followed_uids: Mapped[list[str]] = mapped_column(default=list)
    measured_uids: Mapped[list[str]] = mapped_column(default=list)
    # The unprocessed annotations that have a position, at which a radiologist can decide on them.
    decidable_annotation_count: Mapped[DefaultZero]
    has_opacity: Mapped[DefaultFalse]
    max_probability: Mapped[float | None]
    # Orders the reading queue. None after an upgrade, until these columns have been derived.
    risk_score: Mapped[float | None] = mapped_column(default=0.0)
    has_ambiguous_prior: Mapped[DefaultFalse]
    has_date_conflict: Mapped[DefaultFalse]
    category_raised_at: Mapped[float | None]
    # When its findings last gained a nodule, a higher category or an unprocessed annotation.
    findings_worsened_at: Mapped[float | None]
    signed: Mapped[DefaultFalse]
    first_result_at: Mapped[float | None]
    # Only `screening.follow_up` writes these.
    state: Mapped[StudyState] = mapped_column(default="waiting", index=True)
    reason: Mapped[DefaultEmpty]
    final_category: Mapped[str | None]
    has_s: Mapped[DefaultFalse]
    next_ct_due: Mapped[date | None]
    # The date of the follow-up scan, and whether it was in time. None if none was expected.
    returned_on: Mapped[date | None]
    returned: Mapped[bool | None]
    # Days to the patient's first cancer diagnosis, if that came within a year.
    days_to_cancer: Mapped[int | None]

    patient: Mapped[Patient] = relationship()
    jobs: Mapped[list["Job"]] = relationship(
        primaryjoin="and_(Job.study_id == Study.id, Job.kind != 'delivery')",
        passive_deletes="all",
    )

    @property
    def has_unsigned_findings(self) -> bool:
        """Whether the study has findings that no radiologist has signed."""
        return self.findings_built_at is not None and not self.signed

    def get_job(self, kind: JobType) -> "Job | None":
        """Return the study's job of type `kind`, or None. Delivery jobs are not included."""
        return next((job for job in self.jobs if job.kind == kind), None)

    def has_pending_job(self, kind: JobType) -> bool:
        """Return whether the study's job of type `kind` has a due time."""
        return (job := self.get_job(kind)) is not None and job.due_at is not None


class Instance(Base):
    """A received DICOM instance: its file and its parsed header."""

    __tablename__ = "instances"
    __table_args__ = (_make_enum_check("kind", InstanceKind),)

    uid: Mapped[str] = mapped_column(primary_key=True)
    study_id: Mapped[int] = _make_foreign_key("studies")
    series_uid: Mapped[str] = mapped_column(index=True)
    kind: Mapped[InstanceKind]
    file: Mapped[str]
    header: Mapped[str]


class NoduleRow(Base):
    """A patient's nodule, with a number that is issued once."""

    __tablename__ = "nodules"
    __table_args__ = (UniqueConstraint("patient_id", "number"),)

    id: Mapped[PrimaryKey]
    patient_id: Mapped[int] = _make_foreign_key("patients")
    tracking_uid: Mapped[str]
    number: Mapped[int]


class ObservationRow(Base):
    """A nodule on the scan `study_id`, as measured for that study or a later `measured_for_id`."""

    __tablename__ = "observations"
    __table_args__ = (_make_enum_check("presence", Presence),)

    id: Mapped[PrimaryKey]
    nodule_id: Mapped[int] = _make_foreign_key("nodules")
    study_id: Mapped[int] = _make_foreign_key("studies")
    measured_for_id: Mapped[int] = _make_foreign_key("studies")
    model_identity: Mapped[str]
    presence: Mapped[Presence]
    x: Mapped[float]
    y: Mapped[float]
    z: Mapped[float]
    volume_mm3: Mapped[int | None]
    mass_mg: Mapped[float | None]
    long_axis_mm: Mapped[float | None]
    short_axis_mm: Mapped[float | None]
    mean_diameter_mm: Mapped[float | None]
    solid_core_mm: Mapped[float | None]
    mean_hu: Mapped[float | None]
    # Its annotation was removed. The row stays, so that a new one there gets the same number.
    withdrawn: Mapped[DefaultFalse]
    alias_uids: Mapped[list[str]] = mapped_column(default=list)
    # The mask, the features and all other fields as JSON. None if 0.2.0 measured it.
    details: Mapped[str | None] = mapped_column(deferred=True)

    nodule: Mapped[NoduleRow] = relationship()

    @property
    def position_mm(self) -> Point:
        """The position in patient coordinates."""
        return self.x, self.y, self.z


class ArtifactRecord(Base):
    """A file that is retained after its scan is purged."""

    __tablename__ = "artifacts"
    __table_args__ = (_make_enum_check("kind", ArtifactKind), _AUTOINCREMENT)

    id: Mapped[PrimaryKey]
    study_id: Mapped[int] = _make_foreign_key("studies")
    kind: Mapped[ArtifactKind]
    # The key of its stack. None if 0.2.0 wrote it for a series that cannot be identified.
    series_uid: Mapped[str | None] = mapped_column(index=True)
    file: Mapped[str]
    # The centre of a patch, in patient millimetres.
    x: Mapped[float | None]
    y: Mapped[float | None]
    z: Mapped[float | None]

    @property
    def position_mm(self) -> Point | None:
        """The centre of a patch, or None for other kinds."""
        return None if self.x is None else (self.x, self.y or 0.0, self.z or 0.0)


class EventRecord(Base):
    """A user event. It is immutable, and only an erasure deletes it."""

    __tablename__ = "events"
    __table_args__ = (
        CheckConstraint(
            _format_in_clause(
                "kind", (model.model_fields["kind"].default for model in get_args(EventPayload))
            ),
            "kind",
        ),
        # An event about a study has no patient, so that it follows the study to another one.
        CheckConstraint("(patient_id IS NULL) <> (study_id IS NULL)", "subject"),
        _AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    patient_id: Mapped[int | None] = _make_foreign_key("patients")
    study_id: Mapped[int | None] = _make_foreign_key("studies")
    kind: Mapped[str]
    payload: Mapped[EventPayload] = mapped_column(_VersionedJson(EVENT_PAYLOAD_SCHEMA))
    author: Mapped[str]
    occurred_on: Mapped[date]
    recorded_at: Mapped[Timestamp]
    # Shared by the events of one form, import, message or API call.
    batch: Mapped[str] = mapped_column(index=True)
    # An event that is submitted again with the same key is recorded once.
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    reverted_event_id: Mapped[int | None] = mapped_column(unique=True)


class ImportRecord(Base):
    """An imported table. Its events share its `batch`."""

    __tablename__ = "imports"
    __table_args__ = (_AUTOINCREMENT,)

    id: Mapped[PrimaryKey]
    batch: Mapped[str]
    kind: Mapped[str]
    row_count: Mapped[int]
    # The hash of its cells, which identifies a file that is imported again.
    digest: Mapped[str] = mapped_column(index=True)
    author: Mapped[str]
    at: Mapped[Timestamp]
    undone_by: Mapped[str | None]


class ImportChunkRow(Base):
    """A queued chunk of an import, or of its reversal, that is not yet in the event log."""

    __tablename__ = "import_chunks"
    __table_args__ = (_AUTOINCREMENT,)

    id: Mapped[PrimaryKey]
    content: Mapped[bytes]


class MessageRow(Base):
    """The part of an HL7 message about one patient. Its `key` is the `batch` of its events."""

    __tablename__ = "messages"
    __table_args__ = (
        Index("ix_messages_pending", "id", **_make_partial_index_options("review_reason <> ''")),
        _AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    patient_id: Mapped[int] = _make_foreign_key("patients")
    # A merge names two patients, and erasing either one deletes the message.
    other_patient_id: Mapped[int] = _make_foreign_key("patients")
    key: Mapped[str] = mapped_column(unique=True)
    sender: Mapped[str]
    at: Mapped[Timestamp]
    # Empty if the message changed nothing and needs no review.
    text: Mapped[str] = mapped_column(deferred=True)
    # Why the message awaits review. Empty if it does not.
    review_reason: Mapped[str]

    patient: Mapped[Patient] = relationship(foreign_keys="MessageRow.patient_id")


class ReviewItem(Base):
    """A reason for which a study awaits a person. Only `screening.follow_up` writes these."""

    __tablename__ = "review_items"
    __table_args__ = (UniqueConstraint("study_id", "kind"), _make_enum_check("kind", ReviewReason))

    id: Mapped[PrimaryKey]
    study_id: Mapped[int] = _make_foreign_key("studies")
    kind: Mapped[ReviewReason]
    since: Mapped[Timestamp]

    study: Mapped[Study] = relationship()


class Result(Base):
    """An immutable revision of a study's findings, as it was reported."""

    __tablename__ = "results"
    __table_args__ = (UniqueConstraint("study_id", "revision"),)

    id: Mapped[PrimaryKey]
    study_id: Mapped[int] = _make_foreign_key("studies")
    revision: Mapped[int]
    # The CT series that it refers to. 0.2.0 did not record it.
    series_uid: Mapped[str | None]
    findings: Mapped[str] = mapped_column(deferred=True)
    # A radiologist has signed it, so it may pass the hold for review.
    is_signed: Mapped[DefaultFalse]
    # The patient record that its objects name. That record may have been deleted since.
    patient_id: Mapped[int | None]
    # Set once, when it turns out to be wrong. It is then withdrawn, and never sent again.
    revocation: Mapped[RevocationReason | None] = mapped_column(Text)
    at: Mapped[Timestamp]

    payloads: Mapped[list["PayloadRow"]] = relationship(
        order_by="PayloadRow.id", passive_deletes="all"
    )


class PayloadRow(Base):
    """A rendered file of a revision. Only DICOM objects have UIDs."""

    __tablename__ = "payloads"
    __table_args__ = (_AUTOINCREMENT,)

    id: Mapped[PrimaryKey]
    result_id: Mapped[int] = _make_foreign_key("results")
    name: Mapped[str]
    media_type: Mapped[str]
    file: Mapped[str]
    sop_class: Mapped[str | None]
    sop_uid: Mapped[str | None] = mapped_column(unique=True)
    # Of a history PDF: the patient and the studies that it shows (`outbox.describe_sources`).
    sources: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    series_uid: Mapped[str | None]


class Job(Base):
    """A queued task. Only `jobs.state_machine` changes its state."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("payload_id", "destination"),
        UniqueConstraint("kind", "key"),
        Index(
            "ix_jobs_once",
            "study_id",
            "kind",
            unique=True,
            **_make_partial_index_options("kind <> 'delivery'"),
        ),
        Index(
            "ix_jobs_queue",
            "kind",
            "priority",
            "due_at",
            **_make_partial_index_options("due_at IS NOT NULL"),
        ),
        Index(
            "ix_jobs_deadline", "deadline", **_make_partial_index_options("deadline IS NOT NULL")
        ),
        CheckConstraint(
            " OR ".join(
                f"kind = '{kind}' AND {_format_in_clause('state', states)}"
                for kind, states in JOB_STATES.items()
            ),
            "state",
        ),
        _AUTOINCREMENT,
    )

    id: Mapped[PrimaryKey]
    # NULL for a maintenance job, which must not read it.
    study_id: Mapped[int] = mapped_column(
        ForeignKey("studies.id", ondelete="CASCADE"), index=True, nullable=True
    )
    kind: Mapped[JobType]
    state: Mapped[str]
    # None while the job is not runnable.
    due_at: Mapped[float | None]
    deadline: Mapped[float | None]
    attempts: Mapped[DefaultZero]
    error: Mapped[DefaultEmpty]
    # The lowest value runs first.
    priority: Mapped[DefaultZero]
    # Incremented by each job event: an optimistic lock, so that a stale run records nothing.
    version: Mapped[DefaultZero]
    # Whether its result is sent to the destinations.
    send: Mapped[DefaultFalse]
    payload_id: Mapped[int | None] = mapped_column(ForeignKey("payloads.id", ondelete="CASCADE"))
    destination: Mapped[str | None]
    # Set before a payload is sent, and cleared only if that attempt is known not to have stored it.
    may_be_stored: Mapped[DefaultFalse]
    # Of a maintenance job: its identity among those of its type, and its handler's input.
    key: Mapped[str | None]
    arguments: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))

    payload: Mapped[PayloadRow | None] = relationship()


class PeerState(Base):
    """A peer's pause, retry backoff and last errors."""

    __tablename__ = "peers"

    ae_title: Mapped[str] = mapped_column(primary_key=True)
    paused: Mapped[DefaultFalse]
    paused_at: Mapped[float | None]
    failures: Mapped[DefaultZero]
    next_at: Mapped[float] = mapped_column(default=0.0)
    store_error: Mapped[DefaultEmpty]
    query_error: Mapped[DefaultEmpty]
    # The day of the archive's last complete poll.
    polled_on: Mapped[date | None]


class User(Base):
    """An account of the web application or the API."""

    __tablename__ = "users"
    __table_args__ = (_make_enum_check("role", UserRole),)

    id: Mapped[PrimaryKey]
    name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    password_hash: Mapped[str | None]
    token_digest: Mapped[str | None] = mapped_column(unique=True)
    # Changing it revokes every web session of this user.
    session_key: Mapped[str]


class AuditRecord(Base):
    """A row of the audit trail. It names patients by database ID only, and survives their erasure."""

    __tablename__ = "audit"

    id: Mapped[PrimaryKey]
    at: Mapped[Timestamp] = mapped_column(index=True)
    actor: Mapped[str] = mapped_column(index=True)
    action: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[int | None] = mapped_column(index=True)
    study_id: Mapped[int | None]
    detail: Mapped[DefaultEmpty]


class AuditSubject(Base):
    """A patient that an audited list or export included."""

    __tablename__ = "audit_subjects"

    patient_id: Mapped[int] = mapped_column(primary_key=True)
    audit_id: Mapped[int] = mapped_column(primary_key=True)
