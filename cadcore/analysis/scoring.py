"""Applies the models to one nodule on one scan, and the clinical rules to its history."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import cast

from cadcore.features.context import get_patient_features
from cadcore.findings import (
    Category,
    Change,
    Characteristic,
    Growth,
    Location,
    Measurement,
    NoduleType,
    ReaderValues,
    Recommendation,
    Risk,
    RiskFactors,
    Triage,
    round_half_up,
)
from cadcore.guidelines import GUIDELINES, suggestions
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import UNDATED, Examination, NoduleHistory, NoduleSnapshot
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.interpretations import NoduleInterpretation
from cadcore.models import load_models
from cadcore.reasons import Reason, make_reason
from cadcore.risk.brock import compute_brock_logit
from cadcore.risk.model import RiskModel
from cadcore.risk.nlst_mapping import build_history_steps, to_nlst_variables
from cadcore.risk.nodule_type import TypeEstimate, classify_nodule_type
from cadcore.risk.probability import RiskInputs, estimate_risk, to_reported_probability
from cadcore.risk.triage import TriageInputs, classify_risk
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation

TWO_YEARS_DAYS = 730


@dataclass(frozen=True)
class ScoredNodule:
    """A nodule's type, characteristics and risk from one scan alone."""

    segmentation: MeasuredSegmentation
    size: Measurement
    type: NoduleType
    characteristics: dict[str, Characteristic]
    risk_inputs: RiskInputs
    # As on a first scan.
    risk: Risk
    # Brock's probability for a nodule count of 1. A further nodule must not lower the advice.
    solitary_brock: float
    # The alternative type if the classification is close, with the core that it would then have.
    borderline: TypeEstimate | None = None
    location: Location | None = None

    def to_snapshot(
        self, day: date = UNDATED, interpretation: NoduleInterpretation | None = None
    ) -> NoduleSnapshot:
        """Return the guidelines' input for this scan, which was acquired on `day`."""
        size = self.size
        ratings = {name: value.rating for name, value in self.characteristics.items()}
        is_smooth = (
            max(ratings["spiculation"], ratings["lobulation"]) == 1 and ratings["margin"] >= 4
        )
        is_oval = size.long_axis_mm >= 1.3 * size.short_axis_mm
        location = self.location
        # A large vessel is as thick as a wall, so contact counts only at the lung's surface.
        on_wall = size.pleural_contact >= 0.15 and (
            location is None or (location.pleura_mm or 0) <= 1
        )
        on_fissure = location is not None and location.fissure_seen and location.fissure_mm == 0
        on_pleura = self.type == "solid" and size.cavity is None and (on_wall or on_fissure)
        return NoduleSnapshot(
            day=day,
            type=self.type,
            size=size,
            brock=self.solitary_brock,
            benign_calcification=is_calcified(size, self.characteristics),
            juxtapleural=on_pleura and is_smooth and is_oval and self.segmentation.reliable,
            spiculated=self.risk_inputs.variables.margin == "spiculated",
            interpretation=interpretation,
        )


@dataclass(frozen=True)
class TriageResult:
    """A nodule's Lung-RADS category and triage class, with their reasons."""

    # Triage needs the category under any guideline.
    lung_rads: Category
    rule: Reason | None
    triage: Triage
    triage_reasons: tuple[Reason, ...]
    # How the category could differ: with the borderline type, or if a suggestion is confirmed.
    caveats: tuple[Reason, ...]

    @property
    def reasons(self) -> tuple[Reason, ...]:
        """All reasons, in the order of the report."""
        category = make_reason("category", category=self.lung_rads, rule=self.rule)
        return category, *self.triage_reasons, *self.caveats


def is_calcified(size: Measurement, characteristics: Mapping[str, Characteristic]) -> bool:
    """Return whether the calcification pattern is benign and the nodule not strongly spiculated."""
    return size.benign_calcification and characteristics["spiculation"].rating < 4


def score_nodule(
    segmentation: MeasuredSegmentation,
    model: RiskModel,
    factors: RiskFactors,
    context: Mapping[str, float] | None = None,
    size: Measurement | None = None,
    location: Location | None = None,
    preferred_type: NoduleType | None = None,
    reader_values: ReaderValues | None = None,
) -> ScoredNodule:
    """Score a nodule on one scan. `context` has further features, by name.

    `size` and `reader_values`, from a reader's mask and report, replace the segmenter's.
    A borderline type yields to `preferred_type`, that of the unchanged nodule on another scan.
    """
    features = segmentation.features | segmentation.network_features
    features |= {**get_patient_features(factors), **(context or {})}
    size = size or segmentation.measurement
    smoothed_features = {**features, **segmentation.smoothed_features}
    types = classify_nodule_type(
        model.characteristics_model, smoothed_features, segmentation.measurement
    )
    (nodule_type, core_mm), *alternatives = sorted(
        types, key=lambda estimate: estimate.type != preferred_type
    )
    if reader_values and reader_values.long_axis_mm and reader_values.short_axis_mm:
        short_mm, long_mm = sorted((reader_values.long_axis_mm, reader_values.short_axis_mm))
        mean_mm = round_half_up((long_mm + short_mm) / 2, 1)
        size = size.replace(
            long_axis_mm=long_mm, short_axis_mm=short_mm, mean_diameter_mm=mean_mm, calipers=None
        )
    if reader_values and reader_values.type:
        # If no automatic type has such a core, use the densest part that was measured.
        dense_mm = (
            0
            if reader_values.type == "non_solid"
            else size.solid_core_mm or size.faint_core_mm or 0
        )
        nodule_type, alternatives = reader_values.type, []
        core_mm = next(
            (estimate.core_mm for estimate in types if estimate.type == nodule_type), dense_mm
        )
    if reader_values and reader_values.solid_core_mm:
        nodule_type, alternatives = reader_values.type or "part_solid", []
        core_mm = reader_values.solid_core_mm
    diameter_mm = size.mean_diameter_mm
    size = size.replace(
        solid_core_mm=diameter_mm if nodule_type == "solid" else min(core_mm, diameter_mm)
    )
    characteristics = model.characteristics_model.predict_characteristics(features)
    variables = to_nlst_variables(size, nodule_type, characteristics, factors, location)
    if margin := reader_values and reader_values.margin:
        # NLST, from which the probability is learned, did not tell lobulated from smooth.
        variables = variables._replace(margin="smooth" if margin == "lobulated" else margin)
    calcified = is_calcified(size, characteristics)
    is_spiculated = variables.margin == "spiculated"
    brock = _compute_brock(size, nodule_type, is_spiculated, factors)
    solitary_brock = _compute_brock(
        size, nodule_type, is_spiculated, factors.replace(nodule_count=1)
    )
    member_outputs = model.compute_member_outputs(features, variables, calcified)
    risk_inputs = RiskInputs(
        variables, factors, brock, member_outputs, model.domain.check_domain(features, size)
    )
    benign = make_reason("step_benign", sign="benign_calcium") if calcified else None
    risk = estimate_risk(load_models().outcome, model, risk_inputs, benign=benign)
    borderline = next(iter(alternatives), None)
    return ScoredNodule(
        segmentation,
        size,
        nodule_type,
        characteristics,
        risk_inputs,
        risk,
        solitary_brock,
        borderline,
        location,
    )


def _compute_brock(
    size: Measurement, nodule_type: NoduleType, is_spiculated: bool, factors: RiskFactors
) -> float:
    logit = compute_brock_logit(size.long_axis_mm, nodule_type, is_spiculated, factors)
    return float(to_reported_probability(logit))


def apply_history(
    scored: ScoredNodule, model: RiskModel, view: HistoryView, change: Change | None = None
) -> ScoredNodule:
    """Return `scored` with the probability that the nodule has on the last scan of `view`."""
    sign = view.get_benign_sign()
    benign = make_reason("step_benign", sign=sign) if sign in ("fat", "benign_calcium") else None
    history_steps = build_history_steps(view.snapshots, change)
    return replace(
        scored,
        risk=estimate_risk(load_models().outcome, model, scored.risk_inputs, history_steps, benign),
    )


def classify_nodule(
    scored: ScoredNodule,
    model: RiskModel,
    history: NoduleHistory | None = None,
    lung_rads: Recommendation | None = None,
    change: Change = "baseline",
    growth: Growth | None = None,
) -> TriageResult:
    """Assign the category and triage class. Without `history`, the scan counts as a baseline.

    Without `lung_rads`, the category is computed as if there were no other nodule.
    """
    history = history or NoduleHistory([scored.to_snapshot()])
    lung_rads = lung_rads or _assess_in_isolation(history)
    category, (*earlier, snapshot) = cast(Category, lung_rads.category), history.snapshots
    caveats = list(suggestions.get_nodule_suggestions(history, category))
    if borderline := scored.borderline:
        retyped = replace(
            snapshot,
            type=borderline.type,
            size=snapshot.size.replace(solid_core_mm=borderline.core_mm),
        )
        borderline_category = _assess_in_isolation(
            replace(history, snapshots=[*earlier, retyped])
        ).category
        if borderline_category != category == _assess_in_isolation(history).category:
            caveats.append(
                make_reason("borderline_type", type=borderline.type, category=borderline_category)
            )
    two_year_changes = [
        size_change
        for size_change in snapshot.changes.values()
        if size_change.days >= TWO_YEARS_DAYS
    ]
    inputs = TriageInputs(
        lung_rads=category,
        change=change,
        doubling_time_days=growth.doubling_time_days if growth else None,
        has_poor_segmentation=not scored.segmentation.reliable,
        outside_training=scored.risk.outside_training,
        solid_and_stable_two_years=(
            scored.type == "solid"
            and change == "stable"
            and any(
                not size_change.enlarged and size_change.diameter_mm <= GROWTH_MM
                for size_change in two_year_changes
            )
        ),
    )
    triage, reasons = classify_risk(
        scored.risk.probability, model.thresholds, model.label_basis, inputs
    )
    if triage == "high_risk" and category in ("1", "2", "3"):
        reasons.append(make_reason("class_above_category", category=category))
    return TriageResult(category, lung_rads.rule, triage, tuple(reasons), tuple(caveats))


def _assess_in_isolation(history: NoduleHistory) -> Recommendation:
    examination = Examination(history.snapshots[-1].day, [history])
    return GUIDELINES["lung_rads"].assess(examination).nodules[0]
