"""The Brock (PanCan) full model with spiculation, McWilliams 2013."""

import math

from cadcore.findings import NoduleType, RiskFactors
from cadcore.reasons import Code, Reason, make_reason

PATIENT_FACTORS = ("age", "sex", "family_history", "emphysema")
_TYPE_TERM = {"solid": 0.0, "part_solid": 0.377, "non_solid": -0.1276}

# For each factor: its weight, its centre, its default value, and the reason code for that default.
_FACTORS: dict[str, tuple[float, float, float, Code]] = {
    "age": (0.0287, 62, 62, "assumed_age"),
    "sex": (0.6011, 0, 0.5, "assumed_sex"),
    "upper_lobe": (0.6581, 0, 0.5, "assumed_upper_lobe"),
    "nodule_count": (-0.0824, 4, 4, "assumed_nodule_count"),
    "family_history": (0.2961, 0, 0, "assumed_family_history"),
    "emphysema": (0.2953, 0, 0, "assumed_emphysema"),
}


def compute_brock_logit(
    long_axis_mm: float, nodule_type: NoduleType, spiculated: bool, factors: RiskFactors
) -> float:
    """Return the Brock model's logit of malignancy. Unknown `factors` take their default values."""
    size = 1 / math.sqrt(long_axis_mm / 10) - 1.58113883
    logit = -6.7892 - 5.3854 * size + _TYPE_TERM[nodule_type] + (0.7729 if spiculated else 0.0)
    return logit + sum(
        weight * (_get_factor_value(factors, name) - centre)
        for name, (weight, centre, *_) in _FACTORS.items()
    )


def compute_patient_terms(factors: RiskFactors) -> dict[str, float]:
    """Return the logit contribution of each known patient factor, relative to its default value."""
    return {
        name: _FACTORS[name][0] * (_get_factor_value(factors, name) - _FACTORS[name][2])
        for name in PATIENT_FACTORS
        if getattr(factors, name) is not None
    }


def _get_factor_value(factors: RiskFactors, name: str) -> float:
    value = getattr(factors, name)
    return (
        _FACTORS[name][2] if value is None else float(value == "female" if name == "sex" else value)
    )


def list_assumptions(factors: RiskFactors) -> tuple[Reason, ...]:
    """Return a reason for each unknown factor, which names its default value."""
    return tuple(
        make_reason(code) for name, (*_, code) in _FACTORS.items() if getattr(factors, name) is None
    )
