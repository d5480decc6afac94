"""Brock's published values, and the rules between a probability and its class."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from cadcore.findings import RiskFactors
from cadcore.reasons import make_reason
from cadcore.risk.brock import compute_brock_logit, list_assumptions
from cadcore.risk.triage import SCREENING_THRESHOLDS, TriageInputs, classify_risk

SOLID = "solid"
PART_SOLID = "part_solid"
NON_SOLID = "non_solid"


@pytest.mark.parametrize(
    ("size", "nodule_type", "spiculated", "factors", "logit"),
    [
        (4, SOLID, False, (62, "male", False, 4, False, False), -6.7892),
        (8, PART_SOLID, True, (65, "female", True, 1, False, False), -1.5528),
        (15, SOLID, True, (70, "male", True, 2, True, True), -0.2545),
        (10, NON_SOLID, False, (55, "female", False, 3, False, False), -3.3045),
    ],
)
def test_brock_matches_worked_examples(size, nodule_type, spiculated, factors, logit):
    risk_factors = RiskFactors(**dict(zip(RiskFactors.model_fields, factors, strict=False)))
    assert compute_brock_logit(size, nodule_type, spiculated, risk_factors) == pytest.approx(
        logit, abs=1e-4
    )
    assert list_assumptions(risk_factors) == ()


def test_brock_lists_assumption_for_each_unknown_factor():
    assert len(list_assumptions(RiskFactors())) == 6


def test_brock_uses_defaults_for_unknown_factors():
    assert expit(compute_brock_logit(4, SOLID, False, RiskFactors())) == pytest.approx(
        0.0021, abs=1e-4
    )


@given(
    st.floats(0, 1),
    st.builds(
        TriageInputs,
        st.sampled_from(["1", "2", "3", "4A", "4B"]),
        st.sampled_from(["baseline", "new", "stable", "growing", "uncertain"]),
        st.none() | st.integers(20, 2000),
        st.booleans(),
        st.none() | st.just(make_reason("unlike_training")),
        st.booleans(),
    ),
)
def test_triage_departs_from_thresholds_only_with_reason(probability, inputs):
    for scaled_probability in (probability, probability / 100):
        triage, reasons = classify_risk(scaled_probability, SCREENING_THRESHOLDS, "ratings", inputs)
        threshold_class = (
            "low_risk"
            if scaled_probability < 0.01
            else "high_risk"
            if scaled_probability > 0.15
            else "indeterminate"
        )
        assert bool(reasons) == (triage != threshold_class)
        if triage == "low_risk":
            assert inputs.lung_rads in "12" and inputs.change != "growing"
            assert not (inputs.has_poor_segmentation or inputs.outside_training)


@pytest.mark.parametrize(
    ("probability", "basis", "inputs", "triage"),
    [
        (0.005, "ratings", TriageInputs("3"), "indeterminate"),
        (0.005, "outcomes", TriageInputs("3"), "low_risk"),
        (0.005, "outcomes", TriageInputs("4A"), "indeterminate"),
        (0.01, "ratings", TriageInputs("2"), "indeterminate"),
        (0.15, "ratings", TriageInputs("4A"), "indeterminate"),
        (
            0.4,
            "ratings",
            TriageInputs("4B", "stable", solid_and_stable_two_years=True),
            "indeterminate",
        ),
        (0.03, "ratings", TriageInputs("4A", "growing", 399), "high_risk"),
        (0.03, "ratings", TriageInputs("4A", "growing", 400), "indeterminate"),
    ],
)
def test_triage_applies_override_rules(probability, basis, inputs, triage):
    assert classify_risk(probability, SCREENING_THRESHOLDS, basis, inputs)[0] == triage
