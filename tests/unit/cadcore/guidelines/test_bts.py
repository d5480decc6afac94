"""Each row of BTS 2015, from baseline to discharge. Steps are months from the baseline."""

import pytest

from agent.reporting.text.reason_messages import format_reason
from tests.support.screening.nodule_histories import (
    assess_nodules,
    get_next_step,
    make_ground_glass,
    make_part_solid,
    make_solid,
    make_solid_of_volume,
)

THICK = {"slice_mm": 2.5}


def get_recommendation(*timelines, **options):
    return assess_nodules("bts", *timelines, **options).examination


@pytest.mark.parametrize(
    ("nodule", "steps"),
    [
        (make_solid(20, benign_calcification=True), [None]),
        (make_solid(20, kind="fat"), [None]),
        (make_solid(9.9, kind="juxtapleural"), [None]),
        (make_solid(10, kind="juxtapleural"), [3, 12, None]),
        (make_solid(7, juxtapleural=True), [None]),
        (make_solid(9, juxtapleural=True), [3, 12, None]),
        (make_solid_of_volume(79), [None]),
        (make_solid_of_volume(80), [3, 12, None]),
        (make_solid_of_volume(299, long=7.9, brock=0.2), [3, 12, None]),
        (make_solid_of_volume(300, long=7.9, brock=0.099), [3, 12, None]),
        (make_solid_of_volume(300, long=7.9, brock=0.1), ["work-up"]),
        (make_solid_of_volume(200, long=8, brock=0.1), ["work-up"]),
        (make_solid(4.5, long=4.9, **THICK), [None]),
        (make_solid(4.5, long=5, **THICK), [12, 24, None]),
        (make_solid(4.5, long=5.9, **THICK), [12, 24, None]),
        (make_solid(4.5, long=6, **THICK), [3, 12, 24, None]),
        (make_solid(7, slice_mm=1.25), [3, 12, None]),
        (make_solid(7, slice_mm=1.5), [3, 12, 24, None]),
        (make_solid(12, brock=0.2, herder_percent=9.9), [3, 12, None]),
        (make_ground_glass(4.9), [None]),
        (make_ground_glass(5), [3, 12, 24, 48, None]),
        (make_part_solid(12, 5, brock=0.099), [3, 12, 24, 48, None]),
        (make_part_solid(12, 5, brock=0.1), [3, "work-up"]),
        (make_part_solid(12, 5, suspicious=["spiculation"]), ["work-up"]),
    ],
)
def test_bts_follows_stable_nodule_to_discharge(nodule, steps):
    for scan_count, step in enumerate(steps):
        assert (
            get_next_step(get_recommendation(dict.fromkeys([0, *steps[:scan_count]], nodule)))
            == step
        )


@pytest.mark.parametrize(
    ("timeline", "step", "expected_text"),
    [
        (make_solid(12, brock=0.2), "work-up", "PET-CT"),
        (make_solid(12, herder_percent=10), "work-up", "biopsy"),
        (make_solid(12, herder_percent=70), "work-up", "biopsy"),
        (make_solid(12, herder_percent=70.1), "work-up", "Excision"),
        ({0: make_solid_of_volume(100), 3: make_solid_of_volume(124)}, 12, "CT"),
        ({0: make_solid_of_volume(100), 3: make_solid_of_volume(126)}, "work-up", "Work-up"),
        ({0: make_solid_of_volume(100), 6: make_solid_of_volume(130)}, 12, "CT"),
        ({0: make_solid_of_volume(100), 12: make_solid_of_volume(124)}, None, "Discharge"),
        ({0: make_solid_of_volume(100), "400d": make_solid_of_volume(200)}, "work-up", "Work-up"),
        (
            {0: make_solid_of_volume(100), "401d": make_solid_of_volume(200)},
            "work-up",
            "Biopsy or further CT",
        ),
        (
            {0: make_solid_of_volume(100), "600d": make_solid_of_volume(200)},
            "work-up",
            "Biopsy or further CT",
        ),
        ({0: make_solid_of_volume(100), 20: make_solid_of_volume(200)}, 32, "Consider discharge"),
        (
            {0: make_solid_of_volume(300, **THICK), 20: make_solid_of_volume(600, **THICK)},
            24,
            "no later than",
        ),
        (
            {0: make_solid_of_volume(300, **THICK), 24: make_solid_of_volume(600, **THICK)},
            36,
            "CT in 12",
        ),
        (
            {
                0: make_solid_of_volume(100),
                36: make_solid_of_volume(100),
                42: make_solid_of_volume(200),
            },
            "work-up",
            "Work-up",
        ),
        ({0: make_solid_of_volume(76), 2: make_solid_of_volume(84)}, None, "Discharge"),
        ({0: make_solid_of_volume(100), 1: make_solid_of_volume(100)}, 3, "CT"),
        (
            {
                0: make_solid_of_volume(100),
                3: make_solid_of_volume(100),
                10: make_solid_of_volume(100),
            },
            12,
            "CT",
        ),
        ({0: make_solid_of_volume(100), 12: make_solid_of_volume(100, reliable=False)}, 15, "CT"),
        ({0: make_ground_glass(8), 3: "absent"}, None, "Discharge"),
        ({0: make_ground_glass(8), 3: make_ground_glass(10)}, "work-up", "resection"),
        ({0: make_ground_glass(8), 48: make_ground_glass(9.9)}, 51, "CT"),
        ({0: make_ground_glass(12), 3: make_part_solid(12, 4)}, "work-up", "resection"),
    ],
)
def test_bts_next_step_depends_on_growth_and_risk(timeline, step, expected_text):
    result = get_recommendation(timeline)
    assert get_next_step(result) == step and expected_text in format_reason(result.action)


def test_bts_in_screening_recalls_within_a_year():
    assert get_next_step(get_recommendation(make_solid(4), screening=True)) == 12
    assert (
        get_next_step(
            get_recommendation(dict.fromkeys([0, 3, 12, 24], make_ground_glass(8)), screening=True)
        )
        == 36
    )


@pytest.mark.parametrize(
    ("nodule", "steps"),
    [
        (make_solid_of_volume(29), [None]),
        (make_solid_of_volume(30), [3, 12, None]),
        (make_solid_of_volume(48), [3, 12, None]),
        (make_solid_of_volume(48, **THICK), [3, 12, 24, None]),
        (make_solid_of_volume(48, juxtapleural=True), [3, 12, None]),
        (make_solid_of_volume(48, kind="juxtapleural"), [None]),
        (make_solid_of_volume(400, brock=0.1), ["work-up"]),
    ],
)
def test_bts_in_screening_rescans_new_solid_nodule_from_30_mm3(nodule, steps):
    for scan_count, step in enumerate(steps):
        timeline = {-12: "absent", **dict.fromkeys([0, *steps[:scan_count]], nodule)}
        assert get_next_step(assess_nodules("bts", timeline, screening=True).nodules[0]) == step


def test_bts_outside_screening_has_no_rule_for_new_nodule():
    assert get_next_step(get_recommendation({-12: "absent", 0: make_solid_of_volume(48)})) is None


def test_bts_in_screening_repeats_scan_with_coverage_gap():
    assert (
        get_next_step(get_recommendation(make_solid(4), screening=True, lungs_covered=False)) == 1
    )
