"""A larger, denser or faster-growing nodule never gets a lower probability, over generated histories."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cadcore.findings import RiskFactors
from cadcore.models import load_models
from cadcore.risk.nlst_mapping import build_history_steps
from cadcore.risk.outcome import NlstVariables
from cadcore.risk.probability import RiskInputs, estimate_risk
from tests.support.screening.nodule_histories import (
    make_ground_glass,
    make_history,
    make_part_solid,
    make_solid,
    make_solid_of_volume,
)

MODELS = load_models()
NODULE_FACTORIES = st.sampled_from(
    [
        make_solid,
        make_ground_glass,
        lambda mm, **attributes: make_part_solid(mm, mm / 3, **attributes),
    ]
)
DIAMETERS_MM = st.integers(40, 450).map(lambda tenths: tenths / 10)
INTERVALS_MONTHS = st.sampled_from([1, 3, 6, 12, 24])
SLICES_MM = st.sampled_from([1.0, 1.0, 2.5, 5.0])
DIAMETER_RATIOS = (0.7, 0.85, 0.95, 1, 1.05, 1.09, 1.13, 1.2, 1.35, 1.7, 2.5)


def estimate_history_risk(appearances, change=None):
    size, nodule_type = appearances[-1].size, appearances[-1].type
    variables = NlstVariables(size.long_axis_mm, size.short_axis_mm, nodule_type, "smooth", "upper")
    inputs = RiskInputs(variables, RiskFactors(), 0.05, np.zeros(5), None)
    return estimate_risk(
        MODELS.outcome, MODELS.risk, inputs, build_history_steps(appearances, change)
    )


def estimate_probability(timeline):
    return estimate_history_risk(make_history(timeline).snapshots).probability


def assert_non_decreasing(values):
    assert list(values) == sorted(values)


@st.composite
def draw_priors(draw):
    """Return 1 to 4 prior scans, the next scan's month, the nodule factory and the last diameter."""
    make_nodule, diameter_mm = draw(NODULE_FACTORIES), draw(DIAMETERS_MM)
    timeline, month = ({0: "absent"}, 12) if draw(st.booleans()) else ({}, 0)
    for _ in range(draw(st.integers(1, 4))):
        diameter_mm = round(diameter_mm * draw(st.sampled_from([1, 1, 0.85, 1.05, 1.1, 1.3])), 1)
        timeline[month] = make_nodule(diameter_mm, slice_mm=draw(SLICES_MM))
        month += draw(INTERVALS_MONTHS)
    return timeline, month, make_nodule, diameter_mm


@given(draw_priors(), SLICES_MM)
def test_probability_is_monotone_in_current_size(priors, slice_mm):
    timeline, month, make_nodule, diameter_mm = priors
    nodules = (make_nodule(round(diameter_mm * r, 1), slice_mm=slice_mm) for r in DIAMETER_RATIOS)
    assert_non_decreasing([estimate_probability(timeline | {month: nodule}) for nodule in nodules])


@given(draw_priors(), st.sampled_from([1.08, 1.1, 1.15, 1.3, 2]))
def test_probability_after_growth_is_at_least_that_without_prior(priors, ratio):
    timeline, month, make_nodule, diameter_mm = priors
    current = make_nodule(round(diameter_mm * ratio, 1))
    appearances = make_history(timeline | {month: current}).snapshots
    assume(appearances[-1].change in ("growing", "uncertain"))
    grown, first = map(estimate_history_risk, (appearances, make_history({0: current}).snapshots))
    assert grown.probability >= first.probability
    assert (grown.five_year_probability or 0) >= (first.five_year_probability or 0)


@given(draw_priors(), st.sampled_from([1.1, 1.15, 1.3]))
def test_probability_orders_shrinking_stable_uncertain_and_growing(priors, ratio):
    timeline, month, make_nodule, diameter_mm = priors
    history = make_history(timeline | {month: make_nodule(round(diameter_mm * ratio, 1))})
    *earlier, grown = history.snapshots
    assume(grown.change == "growing")
    unconfirmed = {index: replace(item, enlarged=False) for index, item in grown.changes.items()}
    risks = [
        estimate_history_risk([*earlier, replace(grown, changes=unconfirmed)], change)
        for change in ("shrinking", "stable", "uncertain")
    ]
    assert_non_decreasing(
        [item.probability for item in (*risks, estimate_history_risk([*earlier, grown]))]
    )


@given(NODULE_FACTORIES, DIAMETERS_MM, INTERVALS_MONTHS, SLICES_MM, SLICES_MM)
def test_probability_is_monotone_in_increase_since_prior(
    make_nodule, diameter_mm, months, prior_slice_mm, slice_mm
):
    current = make_nodule(diameter_mm, slice_mm=slice_mm)
    priors = (make_nodule(diameter_mm / r, slice_mm=prior_slice_mm) for r in DIAMETER_RATIOS)
    assert_non_decreasing([estimate_probability({0: prior, months: current}) for prior in priors])


@given(
    NODULE_FACTORIES,
    st.integers(8, 40),
    st.lists(st.sampled_from([3, 6, 12]), min_size=2, max_size=4),
)
def test_probability_is_monotone_in_steady_growth_rate(make_nodule, diameter_mm, intervals_months):
    months = [0, *itertools.accumulate(intervals_months)]

    def make_timeline(yearly_volume_ratio):
        return {
            month: make_nodule(diameter_mm * yearly_volume_ratio ** ((month - months[-1]) / 36))
            for month in months
        }

    ratios = (1, 1.08, 1.13, 1.2, 1.28, 1.4, 1.7, 2.5)
    assert_non_decreasing([estimate_probability(make_timeline(ratio)) for ratio in ratios])


@given(NODULE_FACTORIES, DIAMETERS_MM, st.sampled_from([1.1, 1.2, 1.5]))
def test_probability_is_monotone_in_shortness_of_interval(make_nodule, diameter_mm, ratio):
    prior, current = make_nodule(diameter_mm), make_nodule(diameter_mm * ratio)
    assert_non_decreasing([estimate_probability({0: prior, m: current}) for m in (36, 12, 6, 1)])


@given(draw_priors(), SLICES_MM)
def test_probability_is_monotone_in_core_size(priors, slice_mm):
    timeline, month, _, diameter_mm = priors
    nodules = [
        make_ground_glass(diameter_mm, slice_mm=slice_mm),
        *(
            make_part_solid(diameter_mm, round(fraction * diameter_mm, 1), slice_mm=slice_mm)
            for fraction in (0.2, 0.35, 0.5, 0.7, 0.9)
        ),
    ]
    assert_non_decreasing([estimate_probability(timeline | {month: nodule}) for nodule in nodules])


@given(DIAMETERS_MM, st.sampled_from([1, 1.1, 1.3]), INTERVALS_MONTHS)
def test_probability_is_monotone_in_type_density(diameter_mm, ratio, months):
    ground_glass, part_solid, solid = (
        estimate_probability({0: make(diameter_mm), months: make(diameter_mm * ratio)})
        for make in (make_ground_glass, lambda mm: make_part_solid(mm, 2), make_solid)
    )
    assert ground_glass <= min(part_solid, solid)
    # NLST puts the odds of a stable part-solid nodule 0.1% above those of a solid one.
    assert part_solid <= 1.001 * solid + 0.0001


@pytest.mark.parametrize("stable_months", [(0,), (0, 12), (0, 12, 24, 36)])
@pytest.mark.parametrize("prior_mm3", [100, 500, 3300, 20_000])
def test_growth_of_29_percent_raises_odds(prior_mm3, stable_months):
    timeline = dict.fromkeys(stable_months, make_solid_of_volume(prior_mm3))
    timeline[stable_months[-1] + 12] = make_solid_of_volume(1.29 * prior_mm3)
    drivers = estimate_history_risk(make_history(timeline).snapshots).drivers
    assert math.prod(driver.odds_ratio for driver in drivers if driver.aspect == "change") > 1


def test_sustained_growth_within_error_of_last_interval_is_not_stability():
    prior_volumes_mm3 = {0: 400, 12: 520}
    priors = {month: make_solid_of_volume(mm3) for month, mm3 in prior_volumes_mm3.items()}
    sustained, stopped = make_solid_of_volume(590), make_solid_of_volume(520)
    assert estimate_probability(priors | {18: sustained}) > estimate_probability({0: sustained})
    assert estimate_probability(priors | {24: stopped}) < estimate_probability({0: stopped})
