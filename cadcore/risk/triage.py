"""Triage: from a probability to one of three risk classes, with rules that override any model."""

from dataclasses import dataclass

from cadcore.findings import Category, Change, LabelBasis, Triage
from cadcore.guidelines.rules import rank_category
from cadcore.reasons import Reason, filter_reasons, make_reason

SCREENING_THRESHOLDS = (0.01, 0.15)
FAST_DOUBLING_DAYS = 400


@dataclass(frozen=True)
class TriageInputs:
    """The inputs of the override rules."""

    lung_rads: Category
    change: Change = "baseline"
    doubling_time_days: int | None = None
    has_poor_segmentation: bool = False
    outside_training: Reason | None = None
    solid_and_stable_two_years: bool = False


def classify_risk(
    probability: float, thresholds: tuple[float, float], basis: LabelBasis, inputs: TriageInputs
) -> tuple[Triage, list[Reason]]:
    """Return the triage class, and the reasons if a rule overrode the low and high `thresholds`."""
    low, high = thresholds
    doubling = inputs.doubling_time_days
    if probability > high:
        if inputs.solid_and_stable_two_years:
            return "indeterminate", [make_reason("stable_two_years")]
        return "high_risk", []
    if inputs.change == "growing" and doubling is not None and doubling < FAST_DOUBLING_DAYS:
        return "high_risk", [make_reason("fast_doubling", days=FAST_DOUBLING_DAYS)]
    if probability >= low:
        return "indeterminate", []
    max_category: Category = "3" if basis == "outcomes" else "2"
    causes = filter_reasons(
        (inputs.change == "growing", make_reason("is_growing")),
        (inputs.has_poor_segmentation, make_reason("poor_outline")),
        *([(True, inputs.outside_training)] if inputs.outside_training else []),
        (
            rank_category(inputs.lung_rads) > rank_category(max_category),
            make_reason("category_too_high", category=inputs.lung_rads),
        ),
    )
    reasons = [make_reason("not_low_risk", cause=cause) for cause in causes]
    return ("indeterminate" if reasons else "low_risk"), reasons
