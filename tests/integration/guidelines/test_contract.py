"""What every guideline must do."""

import math
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError

from agent.reporting.text.reason_messages import format_reason
from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import Examination
from cadcore.guidelines.rules import rank_category
from tests.support.screening.nodule_histories import (
    REPEATABILITY,
    START_DATE,
    assess_nodules,
    get_scan_date,
    make_ground_glass,
    make_history,
    make_part_solid,
    make_solid,
)

for_each_guideline = pytest.mark.parametrize("guideline", GUIDELINES)
DIAMETERS_MM = st.integers(30, 350).map(lambda tenths: tenths / 10)
NODULE_FACTORIES = st.sampled_from(
    [make_solid, make_ground_glass, lambda mm: make_part_solid(mm, round(mm * 0.4, 1))]
)
TIMES = st.sets(st.sampled_from([1, 3, 6, 9, 12, 15, 24, 36, 60]), max_size=3).map(
    lambda later_months: [0, *sorted(later_months)]
)


def make_timeline(make_nodule, mm, times, yearly_mm=0.0):
    return {month: make_nodule(round(mm + yearly_mm * month / 12, 1)) for month in times}


def make_timelines_strategy(times):
    timeline = st.builds(
        make_timeline,
        NODULE_FACTORIES,
        DIAMETERS_MM,
        st.just(times),
        st.sampled_from([0, 0, 0.6, 1, 3]),
    )
    return st.lists(timeline, min_size=1, max_size=3)


TIMELINES = TIMES.flatmap(make_timelines_strategy)


def compute_severity(guideline, *timelines, by_date=False):
    """Use `by_date` only for equal pasts: otherwise the due dates are not comparable."""
    result = assess_nodules(guideline, *timelines).examination
    urgency = -result.due.toordinal() if by_date and result.due else 0
    return result.work_up, rank_category(result.category), result.due is not None, urgency


@for_each_guideline
@given(timelines=TIMELINES)
def test_guideline_gives_complete_recommendation_in_any_nodule_order(guideline, timelines):
    result = assess_nodules(guideline, *timelines).examination
    reversed_result = assess_nodules(guideline, *timelines[::-1]).examination
    assert result.guideline == guideline
    assert format_reason(result.rule) and format_reason(result.action)
    assert result.due is None or result.due > get_scan_date(max(timelines[0]))
    assert (reversed_result.category, reversed_result.due) == (result.category, result.due)


@for_each_guideline
def test_guideline_gives_no_recommendation_without_nodules(guideline):
    assert assess_nodules(guideline).examination is None


@for_each_guideline
def test_guideline_omits_due_date_for_undated_scan(guideline):
    dated = Examination(START_DATE, [make_history({0: make_solid(35)})])
    result = GUIDELINES[guideline].assess(dated).examination
    assert result.due <= get_scan_date(3)
    assert GUIDELINES[guideline].assess(replace(dated, day=None)).examination == result.replace(
        due=None
    )


@for_each_guideline
def test_recommendation_rejects_unknown_category(guideline):
    result = assess_nodules(guideline, make_solid(35)).examination
    with pytest.raises(ValidationError, match="no category '9Z'"):
        result.model_copy(update={"category": "9Z"})


@for_each_guideline
@given(
    make_nodule=NODULE_FACTORIES, sizes=st.lists(DIAMETERS_MM, min_size=2, max_size=2), times=TIMES
)
def test_guideline_is_monotone_in_size(guideline, make_nodule, sizes, times):
    smaller, larger = (
        compute_severity(guideline, make_timeline(make_nodule, mm, times), by_date=len(times) == 1)
        for mm in sorted(sizes)
    )
    assert larger >= smaller


@for_each_guideline
@given(make_nodule=NODULE_FACTORIES, mm=DIAMETERS_MM, times=TIMES)
def test_guideline_is_no_milder_for_new_nodule(guideline, make_nodule, mm, times):
    timeline = make_timeline(make_nodule, mm, times)
    assert compute_severity(guideline, {-12: "absent", **timeline}) >= compute_severity(
        guideline, timeline
    )


@for_each_guideline
@given(
    make_nodule=NODULE_FACTORIES,
    mm=DIAMETERS_MM,
    times=TIMES,
    rates=st.lists(st.floats(0, 6), min_size=2, max_size=2),
)
def test_guideline_is_monotone_in_growth_rate(guideline, make_nodule, mm, times, rates):
    slower, faster = (
        compute_severity(guideline, make_timeline(make_nodule, mm, times, rate))
        for rate in sorted(rates)
    )
    assert faster >= slower


@for_each_guideline
@given(timelines=TIMELINES)
def test_guideline_is_no_milder_with_added_nodule(guideline, timelines):
    assume(len(timelines) > 1)
    by_date = len(timelines[0]) == 1
    assert compute_severity(guideline, *timelines, by_date=by_date) >= compute_severity(
        guideline, *timelines[1:], by_date=by_date
    )


@for_each_guideline
@given(timelines=TIMELINES, months=st.integers(1, 24))
def test_guideline_escalates_on_identical_scan_only_by_a_rule_about_elapsed_time(
    guideline, timelines, months
):
    last_month = max(timelines[0])
    repeated = [timeline | {last_month + months: timeline[last_month]} for timeline in timelines]
    rule = format_reason(assess_nodules(guideline, *repeated).examination.rule)
    # A core escalates once it persists. BTS decides on slow growth only at 12 months.
    is_time_rule = "persists" in rule or "doubling in 400 to 600 days" in rule
    assert (
        compute_severity(guideline, *repeated) <= compute_severity(guideline, *timelines)
        or is_time_rule
    )


@for_each_guideline
@given(
    make_nodule=NODULE_FACTORIES,
    mm=st.floats(4, 18),
    slice_mm=st.sampled_from([1.0, 2.5]),
    noise=st.lists(st.floats(-0.45, 0.45), min_size=2, max_size=5),
)
def test_guideline_ignores_noise_within_repeatability(guideline, make_nodule, mm, slice_mm, noise):
    measurements = [
        make_history({0: make_nodule(mm * factor) | {"slice_mm": slice_mm}}).snapshots[0].size
        for factor in (0.9, 1, 1.1)
    ]
    error = min(
        REPEATABILITY.get_log_limits(size, size, mass)[1]
        for size in measurements
        for mass in (False, True)
    )
    timeline = {
        12 * year: make_nodule(mm * math.exp(fraction * error / 3)) | {"slice_mm": slice_mm}
        for year, fraction in enumerate(noise)
    }
    assert "growing" not in [snapshot.change for snapshot in make_history(timeline).snapshots]
    assert (
        not {"growth_mm", "doubling_days"}
        & assess_nodules(guideline, timeline).examination.rule.values.keys()
    )
