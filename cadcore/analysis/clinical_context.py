"""What is known of an examination apart from its images."""

from dataclasses import dataclass, field
from datetime import date
from typing import Literal, NamedTuple

from cadcore.base_model import FrozenModel
from cadcore.findings import GuidelineName, PriorStudy, Purpose, ReaderValues, RiskFactors
from cadcore.guidelines.interface import FinalCategory
from cadcore.imaging.geometry import Point
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation
from cadcore.reasons import Reason, make_reason

MIN_SCREENING_AGE = 35
Verdict = Literal["accept", "reject", "treated"]


class NoduleDecision(NamedTuple):
    """A radiologist's verdict on a nodule in one study. A later event has a higher `event_id`."""

    event_id: int
    study_uid: str
    tracking_uid: str
    verdict: Verdict


class AnnotationDismissal(NamedTuple):
    """A radiologist's statement that an unprocessed annotation is not a nodule."""

    event_id: int
    study_uid: str
    position_mm: Point


class InterpretationRecord(NamedTuple):
    """A radiologist's interpretation of a nodule on one study."""

    study_uid: str
    tracking_uid: str
    interpretation: NoduleInterpretation
    values: ReaderValues | None = None


class BenignOutcome(NamedTuple):
    """A work-up that found a nodule benign on `day`."""

    day: date
    # None where the examination before it reported no nodule.
    tracking_uid: str | None


class PriorSearchResult(FrozenModel):
    """The result of the search for the patient's priors."""

    # Why the list of priors may be incomplete.
    unchecked: Reason | None = None
    unusable: tuple[PriorStudy, ...] = ()
    notes: tuple[Reason, ...] = ()


@dataclass(frozen=True)
class ClinicalContext:
    """The patient's data, the site's guideline and the radiologists' input for one examination."""

    factors: RiskFactors = field(default_factory=RiskFactors)
    purpose: Purpose = "screening"
    purpose_reason: Reason = field(default_factory=lambda: make_reason("purpose_assumed"))
    has_lung_cancer: bool = False
    prior_search: PriorSearchResult = field(default_factory=PriorSearchResult)
    decisions: tuple[NoduleDecision, ...] = ()
    dismissals: tuple[AnnotationDismissal, ...] = ()
    guideline: GuidelineName = "lung_rads"
    final_category: str | None = None
    # The signed report carries the modifier S.
    final_has_modifier_s: bool = False
    earlier_finals: tuple[FinalCategory, ...] = ()
    interpretation: ExaminationInterpretation = field(default_factory=ExaminationInterpretation)
    # In the order in which they were recorded.
    nodule_interpretations: tuple[InterpretationRecord, ...] = ()
    benign_outcomes: tuple[BenignOutcome, ...] = ()

    @property
    def exemption(self) -> Reason | None:
        """Why the patient gets no probability, class or guideline, if that is so."""
        if self.has_lung_cancer:
            return make_reason("has_lung_cancer")
        return get_age_exemption(self.factors)


def get_age_exemption(factors: RiskFactors) -> Reason | None:
    """Return the reason for exemption if the patient is under `MIN_SCREENING_AGE`."""
    is_too_young = factors.age is not None and factors.age < MIN_SCREENING_AGE
    return make_reason("under_age", years=MIN_SCREENING_AGE) if is_too_young else None
