"""A nodule's probability of malignancy, as additive logit steps from a base rate."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from cadcore.base_model import Array
from cadcore.findings import Risk, RiskContribution, RiskFactors
from cadcore.reasons import Reason, make_reason
from cadcore.risk.brock import compute_patient_terms, list_assumptions
from cadcore.risk.model import RiskModel
from cadcore.risk.nlst_mapping import HistorySteps
from cadcore.risk.outcome import NlstVariables, OutcomeModel

# The base rate is the probability of this nodule.
REFERENCE_NODULE = NlstVariables(6.0, 6.0, "solid", "smooth", "lower")
# NLST recorded no calcified nodules, so a rule caps a benign pattern or fat at this probability.
BENIGN_PROBABILITY = 0.001
_MIN_LOGIT_DELTA = 0.0005


@dataclass(frozen=True)
class RiskInputs:
    """The inputs of `estimate_risk` from one scan, and the patient's risk factors."""

    variables: NlstVariables
    factors: RiskFactors
    brock: float
    # For each member of the image model: its logit adjustment or, if trained on outcomes, its own logit.
    image: Array
    outside_training: Reason | None


class _LogitStep(NamedTuple):
    aspect: str
    reason: Reason
    logit_delta: float


def to_reported_probability(logits: Array | float) -> Array:
    """Convert `logits` to probabilities, rounded to four decimals and clipped to 0.0001 to 0.99."""
    return np.asarray(special.expit(logits).round(4).clip(0.0001, 0.99))


def compute_baseline_logit(
    outcome: OutcomeModel, variables: NlstVariables, factors: RiskFactors
) -> float:
    """Return the outcome model's logit for `variables`, plus the terms for the patient's `factors`."""
    return float(outcome.predict_logits([variables])[0]) + sum(
        compute_patient_terms(factors).values()
    )


def estimate_risk(
    outcome: OutcomeModel,
    model: RiskModel,
    inputs: RiskInputs,
    history_steps: HistorySteps = (),
    benign: Reason | None = None,
) -> Risk:
    """Return the probability of malignancy, its 95% interval, and the contribution of each input.

    `benign` is the reason for a benign sign, which caps the probability at `BENIGN_PROBABILITY`.
    """
    variables, image = inputs.variables, inputs.image
    history_steps = () if model.uses_change_features else history_steps
    stages, candidates = _build_baseline_stages(variables), [variables]
    for candidate_terms, reason in history_steps:
        candidates = [variables._replace(change_terms=terms) for terms in candidate_terms]
        stages.append(
            ("change", candidates[int(outcome.predict_logits(candidates).argmax())], reason)
        )
    rows = outcome.build_rows([REFERENCE_NODULE, *(stage for _, stage, _ in stages)])
    logits = rows @ outcome.weights
    steps = [
        _LogitStep(aspect, stage_reason, logit_delta)
        for (aspect, _, stage_reason), logit_delta in zip(stages, np.diff(logits), strict=True)
    ]
    steps += [
        _LogitStep(
            "risk factors",
            make_reason("step_factor", factor=name, value=getattr(inputs.factors, name)),
            logit_delta,
        )
        if name in ("age", "sex")
        else _LogitStep("risk factors", make_reason("step_history", factor=name), logit_delta)
        for name, logit_delta in compute_patient_terms(inputs.factors).items()
    ]
    if model.label_basis == "outcomes":
        baseline_logit = compute_baseline_logit(outcome, variables, inputs.factors)
        start = image.mean() + model.base_weight * baseline_logit
        steps = [step for step in steps if step.aspect == "change"]
    else:
        start = logits[0]
        steps.append(_LogitStep("appearance", make_reason("step_image"), image.mean()))
    logit = start + sum(step.logit_delta for step in steps)
    if benign and logit > (limit := special.logit(BENIGN_PROBABILITY)):
        steps.append(_LogitStep("benign sign", benign, limit - logit))
        logit = limit
    # Each member of the image model omits one fold, so their variance is the grouped jackknife's.
    variance = rows[-1] @ outcome.covariance @ rows[-1] + image.var() * (len(image) - 1)
    low, probability, high = to_reported_probability(
        logit + 1.96 * math.sqrt(variance) * np.arange(-1, 2)
    )
    later_logit = (outcome.build_rows(candidates) @ outcome.later_weights).max()
    later_probability = special.expit(later_logit + logit - logits[-1])
    is_subsolid = variables.type != "solid" and model.label_basis == "ratings"
    return Risk(
        probability=probability,
        interval=(low, high),
        five_year_probability=round(1 - (1 - probability) * (1 - later_probability), 4)
        if is_subsolid
        else None,
        brock=inputs.brock,
        base_rate=round(special.expit(start), 6),
        drivers=tuple(
            RiskContribution(
                aspect=step.aspect,
                told=step.reason,
                odds_ratio=float(f"{math.exp(step.logit_delta):.4g}"),
            )
            for step in sorted(steps, key=lambda step: -abs(step.logit_delta))
            if abs(step.logit_delta) >= _MIN_LOGIT_DELTA or step.aspect == "change"
        ),
        assumed=list_assumptions(inputs.factors),
        outside_training=inputs.outside_training,
    )


def _build_baseline_stages(variables: NlstVariables) -> list[tuple[str, NlstVariables, Reason]]:
    """Return the stages that change `REFERENCE_NODULE` into `variables`, one variable at a time."""
    sized = REFERENCE_NODULE._replace(
        long_axis_mm=variables.long_axis_mm, short_axis_mm=variables.short_axis_mm
    )
    typed = sized._replace(type=variables.type)
    return [
        (
            "size",
            sized,
            make_reason(
                "step_size", long_mm=variables.long_axis_mm, short_mm=variables.short_axis_mm
            ),
        ),
        ("type", typed, make_reason("step_type", type=variables.type)),
        (
            "margin",
            typed._replace(margin=variables.margin),
            make_reason("step_margin", margin=variables.margin),
        ),
        ("lobe", variables, make_reason("step_lobe", level=variables.level or "unknown")),
    ]
