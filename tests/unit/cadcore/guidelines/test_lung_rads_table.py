"""Lung-RADS agrees with the table of v2022, written out here, on a grid of nodules and changes."""

import itertools

import pytest

from tests.support.screening.nodule_histories import (
    assess_nodules,
    make_ground_glass,
    make_part_solid,
    make_solid,
)

# By lesion and state: the size in mm from which each category applies.
TABLE = {
    ("solid", "baseline"): {0: "2", 6: "3", 8: "4A", 15: "4B"},
    ("solid", "new"): {0: "2", 4: "3", 6: "4A", 8: "4B"},
    ("solid", "growing"): {0: "4A", 8: "4B"},
    ("core", "baseline"): {0: "3", 6: "4A", 8: "4B"},
    ("core", "new"): {0: "4A", 4: "4B"},
    ("core", "growing"): {0: "4A", 4: "4B"},
    # The table has no such row. This is the reading in docs/guidelines.md.
    ("core", "ground glass growing"): {0: "4A", 8: "4B"},
    ("non_solid", "baseline"): {0: "2", 30: "3"},
    ("non_solid", "new"): {0: "2", 30: "3"},
    ("non_solid", "growing"): {0: "2", 30: "3"},
}
PART_SOLID_UNDER_6_MM = {"baseline": "2", "new": "3"}
STEP_DOWN = {"2": "2", "3": "2", "4A": "3", "4B": "4B"}
GROWTH_MM = 1.5

DIAMETERS_MM = [3, 3.9, 4, 5.9, 6, 7.9, 8, 10, 14.9, 15, 20, 29.9, 30, 35]
CORES_MM = [2, 3.9, 4, 5.9, 6, 7.9, 8, 12]
NODULES = [
    *map(make_solid, DIAMETERS_MM),
    *map(make_ground_glass, DIAMETERS_MM),
    *(make_part_solid(mm, core) for mm in DIAMETERS_MM for core in CORES_MM if core <= mm - 2),
]
SLICE_PAIRS_MM = [(1, 1), (0.625, 1.25), (2.5, 1)]


def lookup_category(nodule, state):
    lesion, mm = nodule["type"], nodule["mm"]
    if lesion == "part_solid":
        if mm < 6 and state in PART_SOLID_UNDER_6_MM:
            return PART_SOLID_UNDER_6_MM[state]
        lesion, mm = "core", nodule["core"]
    row = TABLE[lesion, state]
    return row[max(limit for limit in row if limit <= mm)]


def get_category(timeline):
    return assess_nodules("lung_rads", timeline, screening=True).examination.category


def get_follow_up_category(prior, current, slices_mm):
    prior_mm, current_mm = slices_mm
    return get_category({0: prior | {"slice_mm": prior_mm}, 12: current | {"slice_mm": current_mm}})


def resize_nodule(nodule, mm):
    mm = round(mm, 1)
    return nodule | {"mm": mm, "core": mm if nodule["type"] == "solid" else nodule["core"]}


def test_lung_rads_matches_table_for_baseline_and_new_nodule():
    for nodule in NODULES:
        assert get_category({0: nodule}) == lookup_category(nodule, "baseline"), nodule
        assert get_category({0: "absent", 12: nodule}) == lookup_category(nodule, "new"), nodule


@pytest.mark.parametrize("slices_mm", SLICE_PAIRS_MM)
def test_lung_rads_matches_table_for_stable_nodule(slices_mm):
    for nodule in NODULES:
        expected = STEP_DOWN[lookup_category(nodule, "baseline")]
        assert get_follow_up_category(nodule, nodule, slices_mm) == expected, nodule


@pytest.mark.parametrize("slices_mm", SLICE_PAIRS_MM)
def test_lung_rads_matches_table_for_growing_nodule(slices_mm):
    for nodule, rise_mm in itertools.product(NODULES, [GROWTH_MM + 0.1, 4]):
        prior = resize_nodule(nodule, nodule["mm"] - rise_mm)
        if prior["mm"] < max(2, prior["core"]):
            continue
        state = "ground glass growing" if nodule["type"] == "part_solid" else "growing"
        expected = lookup_category(nodule, state)
        assert get_follow_up_category(prior, nodule, slices_mm) == expected, (prior, nodule)


@pytest.mark.parametrize("slices_mm", SLICE_PAIRS_MM)
def test_lung_rads_matches_table_for_new_or_growing_core(slices_mm):
    for nodule in (nodule for nodule in NODULES if nodule["type"] == "part_solid"):
        priors = [make_ground_glass(nodule["mm"])]
        if (core_mm := round(nodule["core"] - GROWTH_MM - 0.1, 1)) >= 2:
            priors.append(make_part_solid(nodule["mm"], core_mm))
        for prior in priors:
            expected = lookup_category(nodule, "growing")
            assert get_follow_up_category(prior, nodule, slices_mm) == expected, (prior, nodule)
