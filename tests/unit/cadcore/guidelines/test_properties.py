"""Properties of every guideline over generated histories. docs/guidelines.md lists the exceptions."""

from datetime import date

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import compute_due_date
from cadcore.guidelines.rules import rank_category
from tests.support.screening.nodule_histories import (
    assess_nodules,
    classify_timeline,
    get_scan_date,
    make_ground_glass,
    make_history,
    make_part_solid,
    make_solid,
)

for_each_guideline = pytest.mark.parametrize("guideline", GUIDELINES)
half_example_count = settings(max_examples=settings.default.max_examples // 2)
TYPES = st.sampled_from(["solid", "part_solid", "non_solid"])
SLICES_MM = st.sampled_from([0.625, 1.25, 2.5, 5.0])
OPTIONS = st.fixed_dictionaries(
    {
        "screening": st.booleans(),
        "interpretation": st.sampled_from([{}, {"risk": "low"}, {"risk": "high"}]),
    }
)
STEP_DOWN_RULES = {
    "a 4A that is stable or smaller after 3 months",
    "a 3 that is stable or smaller after 6 months",
}
TIMES = st.sets(st.sampled_from([1, 3, 6, 9, 12, 16, 18, 24, 36, 60]), max_size=3).map(
    lambda later_months: [0, *sorted(later_months)]
)


def make_mm_strategy(low, high):
    return st.integers(round(10 * low), round(10 * high)).map(lambda tenths: tenths / 10)


DIAMETERS_MM = make_mm_strategy(3, 10) | make_mm_strategy(3, 35)
RISES_MM = make_mm_strategy(0, 1) | make_mm_strategy(0, 5)


def make_nodule(nodule_type, mm, core_mm, **attributes):
    mm = round(mm, 1)
    if nodule_type == "part_solid":
        return make_part_solid(mm, round(min(core_mm, mm - 0.5), 1), **attributes)
    return (make_solid if nodule_type == "solid" else make_ground_glass)(mm, **attributes)


@st.composite
def generate_timeline(draw, slices_mm=SLICES_MM):
    """Draw one nodule whose size and core vary from scan to scan. It may be new."""
    nodule_type, mm, core_mm = draw(TYPES), draw(DIAMETERS_MM), draw(make_mm_strategy(2, 9))
    steps_mm = st.just(0) | make_mm_strategy(-1, 2)
    timeline = {-12: "absent"} if draw(st.booleans()) else {}
    for month in draw(TIMES):
        timeline[month] = make_nodule(nodule_type, mm, core_mm, slice_mm=draw(slices_mm))
        mm, core_mm = max(mm + draw(steps_mm), 3), max(core_mm + draw(steps_mm), 2)
    return timeline


def replace_last(timeline, nodule):
    return timeline | {max(timeline): timeline[max(timeline)] | nodule}


def get_recommendation(guideline, timeline, options):
    return assess_nodules(guideline, timeline, **options).nodules[0]


def get_deadline(recommendation):
    return date.min if recommendation.work_up else recommendation.due or date.max


def is_no_milder(worse, better):
    has_no_lower_category = rank_category(worse.category) >= rank_category(better.category)
    return has_no_lower_category and get_deadline(worse) <= get_deadline(better)


def is_fleischner_12_month_scan(recommendation):
    """At high risk, under 6 mm is due at 12 months, and 6 to 8 mm at 18 after its first CT."""
    return recommendation.rule.values.get("name") == "solid, under 6 mm, at high risk"


def is_no_milder_on_own_schedule(worse, better):
    """For two different pasts: a scan can be on time for `worse`, and too early for `better`."""
    if better.rule.code == "too_early" or is_fleischner_12_month_scan(better):
        return (
            rank_category(worse.category) >= rank_category(better.category)
            and worse.due is not None
        )
    return is_no_milder(worse, better)


@for_each_guideline
@half_example_count
@given(timeline=generate_timeline(), rise_mm=RISES_MM, options=OPTIONS)
def test_guideline_is_no_milder_for_larger_nodule_on_last_scan(
    guideline, timeline, rise_mm, options
):
    last = timeline[max(timeline)]
    larger = replace_last(timeline, make_nodule(last["type"], last["mm"] + rise_mm, last["core"]))
    better, worse = (get_recommendation(guideline, case, options) for case in (timeline, larger))
    assert is_no_milder(worse, better) or is_fleischner_12_month_scan(better)


@for_each_guideline
@half_example_count
@given(
    nodule_type=TYPES,
    mm=DIAMETERS_MM,
    rise_mm=RISES_MM,
    times=TIMES,
    slice_mm=SLICES_MM,
    options=OPTIONS,
)
def test_guideline_is_no_milder_for_larger_stable_nodule(
    guideline, nodule_type, mm, rise_mm, times, slice_mm, options
):
    nodules = [
        make_nodule(nodule_type, diameter_mm, 0.4 * diameter_mm, slice_mm=slice_mm)
        for diameter_mm in (mm, mm + rise_mm)
    ]
    better, worse = (
        get_recommendation(guideline, dict.fromkeys(times, nodule), options) for nodule in nodules
    )
    assert is_no_milder_on_own_schedule(worse, better)


@for_each_guideline
@half_example_count
@given(timeline=generate_timeline(), rise_mm=RISES_MM, options=OPTIONS)
def test_guideline_is_no_milder_for_larger_core_on_last_scan(guideline, timeline, rise_mm, options):
    last = timeline[max(timeline)]
    if last["type"] == "solid":
        timeline = {
            month: nodule if nodule == "absent" else nodule | make_ground_glass(nodule["mm"])
            for month, nodule in timeline.items()
        }
        last = timeline[max(timeline)]
    core_mm = max(last["core"] + rise_mm, 2)
    denser = replace_last(timeline, make_nodule("part_solid", last["mm"], core_mm))
    better, worse = (get_recommendation(guideline, case, options) for case in (timeline, denser))
    assert is_no_milder(worse, better)


@given(mm=DIAMETERS_MM, core_mm=make_mm_strategy(2, 12), is_new=st.booleans())
def test_lung_rads_ranks_solid_no_lower_than_part_solid(mm, core_mm, is_new):
    part_solid, past = make_nodule("part_solid", mm, core_mm), {-12: "absent"} if is_new else {}
    better, worse = (
        get_recommendation("lung_rads", past | {0: nodule}, {})
        for nodule in (part_solid, make_solid(mm))
    )
    core_mm = part_solid["core"]
    # In these cells the published table ranks the part-solid nodule higher.
    if is_new:
        is_exception = mm < 4 or (6 <= mm < 8 and core_mm >= 4)
    else:
        is_exception = (mm < 8 and core_mm >= 6) or (mm < 15 and core_mm >= 8)
    assert (rank_category(worse.category) < rank_category(better.category)) == is_exception


@for_each_guideline
@half_example_count
@given(
    nodule_type=TYPES,
    mm=DIAMETERS_MM,
    times=TIMES,
    rates=st.lists(make_mm_strategy(0, 1) | make_mm_strategy(0, 6), min_size=2, max_size=2),
    slice_mm=SLICES_MM,
    options=OPTIONS,
)
@example(nodule_type="solid", mm=5, times=[0, 12, 15], rates=[1.3, 1.6], slice_mm=1.25, options={})
def test_guideline_is_no_milder_for_faster_growth(
    guideline, nodule_type, mm, times, rates, slice_mm, options
):
    slower, faster = (
        {
            month: make_nodule(nodule_type, diameter_mm, 0.4 * diameter_mm, slice_mm=slice_mm)
            for month in times
            for diameter_mm in [mm + rate * month / 12]
        }
        for rate in sorted(rates)
    )
    better, worse = (get_recommendation(guideline, case, options) for case in (slower, faster))
    # Lung-RADS steps a nodule down once its growth has had a follow-up CT without new growth.
    if guideline == "lung_rads" and worse.rule.values.get("name") in STEP_DOWN_RULES:
        earlier = [
            get_recommendation(guideline, dict(list(faster.items())[:count]), options)
            for count in range(1, len(times) + 1)
        ]
        assert max(rank_category(result.category) for result in earlier) >= rank_category(
            better.category
        )
    else:
        assert is_no_milder_on_own_schedule(worse, better)


@for_each_guideline
@half_example_count
@given(timeline=generate_timeline(), options=OPTIONS)
def test_guideline_is_no_milder_for_other_slice_thickness(guideline, timeline, options):
    thin = {
        month: nodule if nodule == "absent" else nodule | {"slice_mm": 1.0}
        for month, nodule in timeline.items()
    }
    expected, actual = (get_recommendation(guideline, case, options) for case in (thin, timeline))
    assert rank_category(actual.category) >= rank_category(expected.category)
    # The scan on which thin slices first give a work-up gives at least a CT to confirm it.
    earlier = {month: thin[month] for month in list(thin)[:-1]}
    had_work_up = 0 in earlier and get_recommendation(guideline, earlier, options).work_up
    if expected.work_up and not had_work_up:
        assert get_deadline(actual) <= compute_due_date(get_scan_date(max(timeline)), 3)


@for_each_guideline
@half_example_count
@given(timeline=generate_timeline(), data=st.data(), options=OPTIONS)
def test_correction_equal_to_segmenter_changes_nothing(guideline, timeline, data, options):
    months = data.draw(st.sets(st.sampled_from([month for month in timeline if month >= 0])))
    corrected = timeline | {
        month: timeline[month] | {"corrected": timeline[month]} for month in months
    }
    assert classify_timeline(corrected) == classify_timeline(timeline)
    assert assess_nodules(guideline, corrected, **options) == assess_nodules(
        guideline, timeline, **options
    )


@for_each_guideline
@half_example_count
@given(timeline=generate_timeline(), options=OPTIONS)
def test_rule_figures_equal_reported_figures(guideline, timeline, options):
    values = get_recommendation(guideline, timeline, options).rule.values
    size, (_, growth) = make_history(timeline).snapshots[-1].size, classify_timeline(timeline)
    expected = {
        "diameter_mm": size.mean_diameter_mm,
        "long_axis_mm": size.long_axis_mm,
        "core_mm": size.solid_core_mm,
        "volume_mm3": size.volume_mm3,
        "growth_mm": growth and growth.diameter_mm,
        "core_growth_mm": growth and growth.solid_core_mm,
        "doubling_days": growth and growth.doubling_time_days,
    }
    for name in expected.keys() & values.keys():
        assert values[name] == expected[name] >= 0, name
