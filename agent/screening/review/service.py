"""Records a radiologist's decisions on a study as events, each of which sends a revised result."""

from dataclasses import dataclass
from datetime import date

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.audit import record_audit
from agent.db.event_log import load_event_log
from agent.db.event_types import (
    AnnotationDismissed,
    ConflictResolution,
    DifferentPatient,
    EventPayload,
    ExaminationInterpreted,
    FinalCategorySet,
    MaskCorrection,
    MatchCorrection,
    MatchPosition,
    NoduleDecided,
    NoduleInterpreted,
    PatientMerge,
    PurposeSet,
    ReviewPayload,
    ScanDateSet,
    SeedAdded,
    SignOff,
)
from agent.db.models import EventRecord, Patient, Study
from agent.db.patients import find_same_id_patients
from agent.db.studies import load_findings
from agent.jobs.queue import request_analysis
from agent.pipeline.content_hash import compute_signature_digest
from agent.runtime import limits
from agent.screening.events.service import PendingEvent, record_events, revert_events
from agent.screening.patient_merge import merge_records
from cadcore.analysis.clinical_context import Verdict
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM, Category, Nodule, Purpose, ReaderValues
from cadcore.imaging.geometry import Point
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation


def get_study_nodule(study: Study, nodule_number: int) -> Nodule:
    """Return the nodule `nodule_number` of the study's findings, or raise `InputError`."""
    if findings := load_findings(study):
        for nodule in findings.nodules:
            if nodule.number == nodule_number:
                return nodule
    raise InputError(f"study {study.id} no longer has a nodule {nodule_number}")


def compute_study_digest(study: Study) -> str:
    """Return the digest that a signature of the study's findings covers, or "" if it has none."""
    findings = load_findings(study)
    return compute_signature_digest(findings) if findings else ""


def check_findings_unchanged(study: Study, expected_digest: str) -> None:
    """Raise `InputError` if an analysis is pending, or the digest is not `expected_digest`."""
    if study.has_pending_job("analysis") or expected_digest != compute_study_digest(study):
        raise InputError(
            "the findings have changed since you opened the page; go back and read them again"
        )


def _validate_reader_values(values: ReaderValues, nodule: Nodule) -> None:
    long_axis_mm = values.long_axis_mm
    short_axis_mm = values.short_axis_mm
    solid_core_mm = values.solid_core_mm
    for name, length_mm in (
        ("long axis", long_axis_mm),
        ("short axis", short_axis_mm),
        ("solid core", solid_core_mm),
    ):
        if length_mm is not None and not 1 <= length_mm <= MAX_NODULE_SIZE_MM:
            raise InputError(
                f"the {name} must be from 1 to {MAX_NODULE_SIZE_MM:g} mm, got {length_mm:g}"
            )
    if (long_axis_mm is None) != (short_axis_mm is None) or (short_axis_mm or 0) > (
        long_axis_mm or 0
    ):
        raise InputError(
            f"give both axes, the longer one first; got long_axis_mm={long_axis_mm} and short_axis_mm={short_axis_mm}"
        )
    if solid_core_mm and values.type in ("solid", "non_solid"):
        raise InputError(
            f"only a part-solid nodule has a solid core of its own, got type={values.type!r}"
        )
    measurement = nodule.measurement
    if solid_core_mm and measurement and solid_core_mm > (long_axis_mm or measurement.long_axis_mm):
        raise InputError(
            f"the solid core cannot be larger than the nodule's long axis, got {solid_core_mm:g} mm"
        )
    measured_type = nodule.history[-1].type
    if values.type == "part_solid" and measured_type != "part_solid" and not solid_core_mm:
        raise InputError("give the solid core too, since it decides a part-solid nodule's category")


def load_study_decisions(session: Session, study: Study) -> list[EventRecord]:
    """Return the study's active decision events, and its patient's merges."""
    events = load_event_log(session, study.patient_id).get_active_events()
    return [
        event
        for event in events
        if isinstance(event.payload, PatientMerge)
        or (
            event.study_id == study.id
            and isinstance(event.payload, ReviewPayload | ConflictResolution | SignOff)
        )
    ]


def find_ambiguous_patients(session: Session, study: Study) -> list[Patient]:
    """Return the same-ID patients whose studies need a decision before they can serve as priors."""
    if (findings := load_findings(study)) is None:
        return []
    ambiguous_ids = {
        prior.unusable.values.get("patient") for prior in findings.priors if prior.unusable
    }
    return [
        session.get_one(Patient, patient_id)
        for patient_id in find_same_id_patients(session, study.patient_id)
        if patient_id in ambiguous_ids
    ]


@dataclass(frozen=True)
class ReviewService:
    """Records the decisions of `author` on `study`, within the write transaction of `session`."""

    session: Session
    config: Config
    study: Study
    author: str
    # The form's key, which makes a repeated submission record nothing.
    idempotency_key: str = ""

    def add_seed(self, position: Point) -> None:
        """Add a seed at `position`, in patient millimetres."""
        self._record_decision(SeedAdded(position_mm=position), "flagged a point")

    def record_verdict(self, nodule_number: int, verdict: Verdict) -> None:
        """Record a nodule as accepted, rejected or treated."""
        nodule = get_study_nodule(self.study, nodule_number)
        decision = NoduleDecided(tracking_uid=nodule.tracking_uid, verdict=verdict)
        self._record_decision(
            decision,
            "decided on a nodule",
            f"{nodule_number}: {verdict}",
            self._find_latest_study_with(nodule),
        )

    def record_nodule_interpretation(
        self,
        nodule_number: int,
        interpretation: NoduleInterpretation,
        values: ReaderValues | None = None,
    ) -> None:
        """Record a nodule's interpretation, and `values` that override its measurements."""
        nodule = get_study_nodule(self.study, nodule_number)
        if values:
            _validate_reader_values(values, nodule)
        payload = NoduleInterpreted(
            tracking_uid=nodule.tracking_uid, interpretation=interpretation, values=values
        )
        self._record_decision(
            payload, "corrected a nodule", str(nodule_number), self._find_latest_study_with(nodule)
        )

    def correct_mask(self, correction: MaskCorrection) -> None:
        """Record the edited masks of a nodule."""
        self._record_decision(correction, "corrected an outline", correction.operation)

    def record_examination_interpretation(self, interpretation: ExaminationInterpretation) -> None:
        """Record the interpretation of the whole examination."""
        self._record_decision(
            ExaminationInterpreted(interpretation=interpretation), "interpreted the examination"
        )

    def _find_latest_study_with(self, nodule: Nodule) -> Study:
        """Return the latest study that measures `nodule`, from which a decision on it applies."""
        study_uids = [timepoint.study_uid for timepoint in nodule.history if timepoint.measurement]
        if not study_uids:
            raise InputError(f"no scan shows nodule {nodule.number}")
        return self.session.scalars(select(Study).filter_by(uid=study_uids[-1])).one()

    def resolve_annotation(self, source_study: Study, position: Point, force: bool) -> None:
        """Dismiss an unprocessed annotation of `source_study`, or measure it anyway if `force`."""
        findings = load_findings(self.study)
        annotations = findings.unanalysed if findings else ()
        if (source_study.uid, position) not in [
            (annotation.marked_on, annotation.marked_at_mm) for annotation in annotations
        ]:
            raise InputError(f"the annotation at {position} mm no longer awaits a decision")
        if force:
            self._record_decision(
                SeedAdded(position_mm=position, force=True),
                "insisted on a mark",
                target_study=source_study,
            )
        else:
            self._record_decision(
                AnnotationDismissed(position_mm=position),
                "dismissed a mark",
                target_study=source_study,
            )

    def correct_match(self, nodule_number: int, match_study: Study, position: Point | None) -> None:
        """Record the nodule's `position` on `match_study`, or its absence if `position` is None."""
        nodule = get_study_nodule(self.study, nodule_number)
        if match_study.patient_id != self.study.patient_id:
            raise InputError(f"studies {self.study.id} and {match_study.id} are not of one patient")
        anchor = next(
            (
                timepoint
                for timepoint in reversed(nodule.history)
                if timepoint.measurement and timepoint.study_uid != match_study.uid
            ),
            None,
        )
        if anchor is None or anchor.position_mm is None:
            raise InputError(
                f"no other scan shows nodule {nodule_number}; reject it, or annotate the right position"
            )
        expected_position = next(
            (
                timepoint.position_mm
                for timepoint in nodule.history
                if timepoint.study_uid == match_study.uid
            ),
            None,
        )
        match_position = position or expected_position or nodule.position_mm
        positions = (
            MatchPosition(study_uid=anchor.study_uid, position_mm=anchor.position_mm),
            MatchPosition(
                study_uid=match_study.uid, position_mm=match_position, absent=position is None
            ),
        )
        correction = MatchCorrection(tracking_uid=nodule.tracking_uid, positions=positions)
        self._record_decision(correction, "corrected a match", str(nodule_number))

    def sign(self, category: Category | None, has_s: bool, expected_digest: str) -> None:
        """Set the final category and sign the findings, if their digest is `expected_digest`."""
        final = FinalCategorySet(category=category, has_s=has_s and category is not None)
        log = load_event_log(self.session, self.study.patient_id)
        sign_off = SignOff(findings_digest=compute_study_digest(self.study), final=final)
        last_event = [
            (event.author, event.payload) for event in log.events if event.study_id == self.study.id
        ][-1:]
        if last_event == [(self.author, sign_off)] and self.study.has_pending_job("analysis"):
            return  # A repeated submission.
        check_findings_unchanged(self.study, expected_digest)
        has_category_changed = final != log.get_final_categories().get(
            self.study.id, FinalCategorySet(category=None)
        )
        payloads: list[EventPayload] = [final, sign_off] if has_category_changed else [sign_off]
        pending_events = [PendingEvent(payload, study_id=self.study.id) for payload in payloads]
        if record_events(
            self.session, self.config, pending_events, self.author, self.idempotency_key, send=True
        ):
            record_audit(self.session, self.author, "signed", self.study, f"final category {final}")

    def set_purpose(self, purpose: Purpose) -> None:
        """Set the study's purpose, which selects its guideline."""
        self._record_decision(PurposeSet(purpose=purpose), "set the purpose", purpose)

    def set_scan_date(self, day: date) -> None:
        """Override the study's scan date with `day`."""
        if not (self.study.patient.birth_date or date.min) <= day <= self.config.get_today():
            raise InputError(
                f"the scan date must lie between the patient's birth and today, got {day}"
            )
        self._record_decision(ScanDateSet(day=day), "stated the date")

    def resolve_ambiguous_patient(self, patient_id: int, same_patient: bool) -> None:
        """Merge the record `patient_id` into the study's patient, or record that they differ."""
        ambiguous_patient = next(
            (
                candidate
                for candidate in find_ambiguous_patients(self.session, self.study)
                if candidate.id == patient_id
            ),
            None,
        )
        if ambiguous_patient is None:
            raise InputError(f"record #{patient_id} no longer awaits a decision")
        if same_patient:
            merge_records(
                self.session, self.config, ambiguous_patient, self.study.patient, self.author, True
            )
        else:
            self._record_decision(
                DifferentPatient(other_patient_id=patient_id),
                "refused a prior",
                f"of patient {patient_id}",
            )

    def revert_decision(self, event_id: int) -> None:
        """Revert the decision `event_id`."""
        event = next(
            (
                candidate
                for candidate in load_study_decisions(self.session, self.study)
                if candidate.id == event_id
            ),
            None,
        )
        if event is None:
            raise InputError(
                f"event_id={event_id} is already undone, or is not a decision on this study"
            )
        reverted = [event]
        if isinstance(event.payload, SignOff):
            # The final category that was recorded with a signature is reverted with it.
            events = load_event_log(self.session, self.study.patient_id).get_active_events()
            reverted += [
                candidate
                for candidate in events
                if candidate.batch == event.batch and candidate.kind == "final_category"
            ]
        revert_events(self.session, self.config, reverted, self.author)
        record_audit(self.session, self.author, "undid a decision", self.study, f"event {event.id}")

    def _record_decision(
        self,
        payload: EventPayload,
        action: str,
        detail: str = "",
        target_study: Study | None = None,
    ) -> None:
        study = target_study or self.study
        if (
            isinstance(payload, ReviewPayload)
            and len(load_study_decisions(self.session, study)) >= limits.MAX_STUDY_SEEDS
        ):
            raise InputError(
                f"study {study.id} has reached the limit of {limits.MAX_STUDY_SEEDS} annotations and decisions"
            )
        pending_events = [PendingEvent(payload, study_id=study.id)]
        if record_events(
            self.session, self.config, pending_events, self.author, self.idempotency_key, send=True
        ):
            record_audit(self.session, self.author, action, study, detail)
        if study is not self.study:
            request_analysis(self.config, self.study, "rejudge", send=True)
