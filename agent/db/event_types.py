"""Payloads of user events. Forms, spreadsheets, the API, HL7 and the CLI all parse into these.

Each `kind` and each alias is a stored string. This module imports no ORM code.
"""

from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from agent.db.json_schemas import VersionedSchema
from agent.dicom.patient_identity import PatientIdentity
from cadcore.analysis.clinical_context import Verdict
from cadcore.base_model import FrozenModel
from cadcore.findings import Category, Purpose, ReaderValues
from cadcore.guidelines.follow_up import PathwayEventKind
from cadcore.imaging.geometry import Point, Volume
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation

Diagnosis = Literal["cancer", "benign"]
DiagnosisMethod = Literal["biopsy", "resection", "follow-up", "registry", "other"]
CancerStage = Literal[
    "0", "I", "IA", "IA1", "IA2", "IA3", "IB", "II", "IIA", "IIB",
    "III", "IIIA", "IIIB", "IIIC", "IV", "IVA", "IVB",
]  # fmt: skip
LeavingReason = Literal["declined", "moved", "no longer eligible", "died", "lost"]
LetterKind = Literal["result", "reminder", "overdue", "referrer"]
PatientDetail = Literal["phone", "address", "referrer", "smoking", "quit_date"]
MaskEditOperation = Literal["tighter", "looser", "cut", "redraw", "split", "join"]
RiskFactor = Literal["pack_years", "family_history", "emphysema"]


class Enrolment(FrozenModel):
    """A roster row, with the demographics that it gave."""

    kind: Literal["enrolment"] = "enrolment"
    identity: Annotated[PatientIdentity, Field(alias="person")]
    enrolled_on: date | None = None
    # Restored by a reversal. None if this row created the patient.
    previous_identity: Annotated[PatientIdentity | None, Field(alias="was")] = None


class DemographicsChanged(FrozenModel):
    """A change of demographics by the registration system."""

    kind: Literal["demographics"] = "demographics"
    identity: Annotated[PatientIdentity, Field(alias="person")]
    previous_identity: Annotated[PatientIdentity, Field(alias="was")]


class ExternalPrior(FrozenModel):
    """A study imported from media. Reverting this event removes the study."""

    kind: Literal["outside_prior"] = "outside_prior"
    study_uid: str
    day: date | None
    # The identity in the uploaded files, and whether a user had to confirm the mismatch.
    media_identity: Annotated[PatientIdentity, Field(alias="labelled")]
    confirmed: bool


class RiskFactorsChanged(FrozenModel):
    """New values of a patient's risk factors."""

    kind: Literal["risk_factors"] = "risk_factors"
    # None clears what was recorded.
    values: dict[RiskFactor, bool | float | None]


class DetailsChanged(FrozenModel):
    """New values of a patient's contact details or smoking status."""

    kind: Literal["details"] = "details"
    # None clears what was recorded. A date is in ISO form.
    values: dict[PatientDetail, str | None]


class FollowUpEvent(FrozenModel):
    """A step of the follow-up pathway, such as a contact, an appointment or an exit."""

    kind: Literal["event"] = "event"
    event: PathwayEventKind
    note: str = ""
    reason: LeavingReason | None = None
    letter: LetterKind | None = None
    # The identifiers of the HL7 order that scheduled the scan, as (kind, value) pairs.
    order: tuple[tuple[str, str], ...] = ()


class Outcome(FrozenModel):
    """A diagnosis. A later one for the same nodule and date corrects it."""

    kind: Literal["outcome"] = "outcome"
    diagnosis: Diagnosis
    method: DiagnosisMethod
    tracking_uid: str | None = None
    stage: CancerStage | None = None
    histology: str = ""


class PatientMerge(FrozenModel):
    """Merges the event's patient into the patient with database ID `target_id`."""

    kind: Literal["merge"] = "merge"
    target_id: Annotated[int, Field(alias="into")]


class FinalCategorySet(FrozenModel):
    """A study's final Lung-RADS category and S modifier. A `category` of None clears it."""

    kind: Literal["final_category"] = "final_category"
    category: Category | None
    has_s: bool = False
    # True if it came from an import or a message, not from a radiologist on the study page.
    imported: bool = False

    def __str__(self) -> str:
        modifier = "S" if self.has_s else ""
        return f"{self.category}{modifier}" if self.category else "none"


class SignOff(FrozenModel):
    """A radiologist's signature, valid only for the findings with `findings_digest`."""

    kind: Literal["release"] = "release"
    # None in a sign-off of 0.2.0, whose result has `is_signed` set instead.
    findings_digest: Annotated[str | None, Field(alias="seen")] = None
    final: FinalCategorySet = FinalCategorySet(category=None)


class NoduleDecided(FrozenModel):
    """A radiologist's acceptance or rejection of a nodule."""

    kind: Literal["decision"] = "decision"
    tracking_uid: str
    verdict: Verdict


class NoduleInterpreted(FrozenModel):
    """A radiologist's interpretation of a nodule. It replaces an earlier one on the same study."""

    kind: Literal["nodule_interpretation"] = "nodule_interpretation"
    tracking_uid: str
    interpretation: NoduleInterpretation
    values: ReaderValues | None = None


class EditedMask(FrozenModel):
    """A mask that a radiologist edited, and a point inside it."""

    position_mm: Point
    mask: Annotated[Volume, Field(alias="outline")]


class MaskCorrection(FrozenModel):
    """The complete new mask, or two after a split, so that it is independent of the model."""

    kind: Literal["outline"] = "outline"
    tracking_uid: str
    operation: Annotated[MaskEditOperation, Field(alias="how")]
    parts: tuple[EditedMask, ...]
    # Each part is a separate nodule, regardless of the segmenter's output.
    is_separate: Annotated[bool, Field(alias="apart")]


class ExaminationInterpreted(FrozenModel):
    """A radiologist's interpretation of the examination as a whole."""

    kind: Literal["interpretation"] = "interpretation"
    interpretation: ExaminationInterpretation


class SeedAdded(FrozenModel):
    """A point at which a radiologist requests a segmentation. `force` skips the nodule check."""

    kind: Literal["flag"] = "flag"
    position_mm: Point
    force: Annotated[bool, Field(alias="insisted")] = False


class AnnotationDismissed(FrozenModel):
    """A radiologist's dismissal of the unprocessed annotation at `position_mm`."""

    kind: Literal["dismissal"] = "dismissal"
    position_mm: Point


class MatchPosition(FrozenModel):
    """A nodule's position, or its absence, on one study."""

    study_uid: str
    position_mm: Point
    absent: bool = False


class MatchCorrection(FrozenModel):
    """Overrides the automatic match of one nodule on the studies in `positions`."""

    kind: Literal["match"] = "match"
    tracking_uid: str
    positions: Annotated[tuple[MatchPosition, ...], Field(alias="places")]


class PurposeSet(FrozenModel):
    """Overrides the purpose that the configured rules gave a study."""

    kind: Literal["purpose"] = "purpose"
    purpose: Purpose


class ScanDateSet(FrozenModel):
    """Overrides the acquisition date in a study's headers."""

    kind: Literal["scan_date"] = "scan_date"
    day: date


class DifferentPatient(FrozenModel):
    """States that `other_patient_id`, which has the same Patient ID, is a different person."""

    kind: Literal["different_patient"] = "different_patient"
    other_patient_id: Annotated[int, Field(alias="other")]


class Reversal(FrozenModel):
    """Reverts the event that the row's `reverted_event_id` names."""

    kind: Literal["retraction"] = "retraction"
    reason: str = ""


CorrectablePayload = (
    Enrolment
    | RiskFactorsChanged
    | DetailsChanged
    | FollowUpEvent
    | Outcome
    | DemographicsChanged
    | ExternalPrior
)
ReviewPayload = (
    NoduleDecided
    | NoduleInterpreted
    | MaskCorrection
    | SeedAdded
    | AnnotationDismissed
    | MatchCorrection
)
ConflictResolution = ExaminationInterpreted | PurposeSet | ScanDateSet | DifferentPatient
EventPayload = (
    CorrectablePayload
    | PatientMerge
    | FinalCategorySet
    | SignOff
    | ReviewPayload
    | ConflictResolution
    | Reversal
)
EVENT_PAYLOAD_SCHEMA: VersionedSchema[EventPayload] = VersionedSchema(
    Annotated[EventPayload, Field(discriminator="kind")]
)
