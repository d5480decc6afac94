"""The shipped outcome model: monotonicity, the effect of history, and additive drivers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from agent.reporting.text import findings as findings_text
from cadcore.findings import RiskFactors
from cadcore.guidelines.history_view import HistoryView
from cadcore.models import load_models
from cadcore.reasons import make_reason
from cadcore.risk.nlst_mapping import build_history_steps
from cadcore.risk.outcome import ChangeTerms, NlstVariables, combine_examination_probabilities
from cadcore.risk.probability import RiskInputs, estimate_risk
from tests.support.screening.nodule_histories import (
    make_ground_glass,
    make_history,
    make_part_solid,
    make_solid,
    make_solid_of_volume,
)

MODELS = load_models()
SIZES = st.floats(2, 120)
CHANGES = [
    ChangeTerms(),
    ChangeTerms(new=1),
    ChangeTerms(stable=1),
    ChangeTerms(uncertain=1),
    ChangeTerms(growing=1),
]
NODULES = st.builds(
    NlstVariables,
    SIZES,
    st.none() | SIZES,
    st.sampled_from([None, "solid", "part_solid", "non_solid", "other"]),
    st.sampled_from([None, "smooth", "poorly_defined", "spiculated"]),
    st.sampled_from([None, "upper", "middle", "lower"]),
    st.sampled_from(CHANGES),
)


def estimate_timeline_risk(timeline, image=(0.0,) * 5, benign=None, **factors):
    history = make_history(timeline)
    current = history.snapshots[-1]
    variables = NlstVariables(
        current.size.long_axis_mm, current.size.short_axis_mm, current.type, "smooth", "upper"
    )
    inputs = RiskInputs(variables, RiskFactors(**factors), 0.05, np.array(image), None)
    return estimate_risk(
        MODELS.outcome, MODELS.risk, inputs, build_history_steps(history.snapshots), benign
    )


def estimate_probabilities(*timelines):
    return [estimate_timeline_risk(timeline).probability for timeline in timelines]


def is_strictly_increasing(values):
    return list(values) == sorted(set(values))


@given(NODULES, st.floats(1, 3))
def test_outcome_model_is_monotone_in_size_growth_density_and_spiculation(variables, factor):
    unmodified, stable, *worse = MODELS.outcome.predict_logits(
        [
            variables,
            variables._replace(change_terms=ChangeTerms(stable=1)),
            variables._replace(long_axis_mm=variables.long_axis_mm * factor),
            variables._replace(change_terms=ChangeTerms(growing=1)),
            variables._replace(change_terms=variables.change_terms._replace(denser=1)),
            variables._replace(margin="spiculated"),
        ]
    )
    assert stable <= unmodified <= min(worse) + 1e-9


@given(st.lists(st.floats(0.0001, 0.99), min_size=2, max_size=9))
def test_examination_probability_is_monotone_in_nodule_count(probabilities):
    def combine_probabilities(subset):
        return combine_examination_probabilities(np.array(subset), np.zeros(len(subset), int))[0]

    assert (
        combine_probabilities(probabilities)
        >= max(combine_probabilities(probabilities[1:]), *probabilities) - 1e-12
    )
    assert combine_probabilities(probabilities[:1]) == pytest.approx(probabilities[0])


def test_nodule_probability_ignores_nodule_count():
    alone, among = (
        estimate_timeline_risk({0: make_solid(11)}, nodule_count=count) for count in (1, 12)
    )
    assert alone.probability == among.probability


@given(
    st.sampled_from([make_solid, make_ground_glass, lambda mm: make_part_solid(mm, mm / 3)]),
    st.sets(st.integers(1, 30), min_size=1, max_size=3).map(sorted),
    st.floats(5, 30),
    st.lists(st.floats(0, 3), min_size=2, max_size=2).map(sorted),
)
def test_probability_is_monotone_in_growth_rate(make_nodule, times, mm, increases_mm):
    slower, faster = estimate_probabilities(
        *(
            {
                **dict.fromkeys([0, *times[:-1]], make_nodule(mm - increase_mm)),
                times[-1]: make_nodule(mm),
            }
            for increase_mm in increases_mm
        )
    )
    assert faster >= slower


def estimate_after_prior(prior):
    return estimate_timeline_risk({0: prior, 12: make_solid(9)}).probability


def test_probability_of_new_nodule_is_between_twice_stable_and_grown():
    stable, new, grown = map(estimate_after_prior, (make_solid(9), "absent", make_solid(6)))
    assert 2 * stable < new < grown


def test_probability_with_unknown_prior_is_between_stable_and_grown():
    stable, uncertain, grown = map(estimate_after_prior, (make_solid(9), "unknown", make_solid(6)))
    assert stable < uncertain < grown


def test_probability_falls_with_duration_of_stability():
    later = estimate_probabilities(
        *({0: make_solid(9), month: make_solid(9)} for month in (24, 12, 6, 3))
    )
    assert is_strictly_increasing([*later, estimate_timeline_risk({0: make_solid(9)}).probability])


def test_probability_ignores_stability_of_one_week():
    risk = estimate_timeline_risk({0: make_solid(9), "7d": make_solid(9)})
    assert risk.probability == estimate_timeline_risk({0: make_solid(9)}).probability
    assert "too soon to tell after 7 days" in findings_text.format_risk_contributions(risk)


def test_probability_falls_less_for_stable_ground_glass():
    def compute_stability_ratio(nodule):
        baseline, stable = estimate_probabilities({0: nodule}, {0: nodule, 12: nodule})
        return stable / baseline

    assert compute_stability_ratio(make_ground_glass(9)) > compute_stability_ratio(make_solid(9))


def test_five_year_probability_is_given_only_for_subsolid_nodule():
    ground_glass = estimate_timeline_risk({0: make_ground_glass(9)})
    assert ground_glass.five_year_probability > ground_glass.probability
    assert estimate_timeline_risk({0: make_solid(9)}).five_year_probability is None


def test_probability_rises_with_growth_that_only_volumetry_detects():
    timelines = (
        {0: make_solid_of_volume(mm3), 12: make_solid_of_volume(300)}
        for mm3 in (300, 230, 190, 150)
    )
    assert is_strictly_increasing(estimate_probabilities(*timelines))


GROWN = {0: make_solid(6), 12: make_solid(9)}
GROWN_THEN_STABLE = GROWN | {15: make_solid(9)}


def test_probability_retains_growth_after_three_stable_months():
    baseline, paused, grown = estimate_probabilities({0: make_solid(9)}, GROWN_THEN_STABLE, GROWN)
    assert baseline < paused < grown


def test_drivers_name_growth_and_later_stability():
    text = findings_text.format_risk_contributions(estimate_timeline_risk(GROWN_THEN_STABLE))
    assert "grew from 6.0 to 9.0 mm in 1 year" in text and "unchanged for 3 months so far" in text


@pytest.fixture(
    params=[None, make_reason("step_benign", sign="benign_calcium")], ids=["plain", "benign"]
)
def benign_reason(request):
    return request.param


@pytest.fixture
def risk(benign_reason):
    timeline = {0: make_part_solid(8, 2), 12: make_part_solid(11, 5), 15: make_part_solid(11, 5)}
    return estimate_timeline_risk(
        timeline, (0.3,) * 5, benign_reason, age=70, sex="female", emphysema=True
    )


def test_drivers_sum_to_probability(risk):
    log_odds = sum(math.log(driver.odds_ratio) for driver in risk.drivers)
    assert logit(risk.base_rate) + log_odds == pytest.approx(logit(risk.probability), abs=0.005)


def test_drivers_are_sorted_by_magnitude(risk):
    magnitudes = [abs(math.log(driver.odds_ratio)) for driver in risk.drivers]
    assert magnitudes == sorted(magnitudes, reverse=True)


def test_drivers_name_risk_factors(risk):
    assert all(
        text in findings_text.format_risk_contributions(risk)
        for text in ("age 70", "emphysema", "upper lobe")
    )


def test_interval_contains_probability(risk):
    assert risk.interval[0] < risk.probability < risk.interval[1]


def test_probability_is_minimal_only_with_benign_sign(risk, benign_reason):
    assert (risk.probability == 0.001) == bool(benign_reason)


@pytest.mark.parametrize(("current_mm", "expected"), [(10, "benign_calcium"), (15, None)])
def test_benign_sign_of_calcium_ends_with_growth(current_mm, expected):
    prior, current = (make_solid(mm, benign_calcification=True) for mm in (10, current_mm))
    assert HistoryView(make_history({0: prior, 12: current}), 2).get_benign_sign() == expected
