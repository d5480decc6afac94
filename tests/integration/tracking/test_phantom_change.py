"""Phantom nodules that change as cancers do, and scans that differ while their nodules do not."""

from dataclasses import replace

import numpy as np
import pytest

from agent.demo.phantom import Lesion
from tests.integration.tracking.helpers import (
    CURRENT_YEAR,
    PRIOR_YEAR,
    compare_scans,
    make_scan,
    segment_with_fissures_of,
)
from tests.support.caching import segment_chest_cached
from tests.support.factories import UPPER, make_phantom, scan_phantom
from tests.support.scan_transforms import simulate_kernel

ADJACENT_POSITION = (UPPER[0], UPPER[1] + 18, UPPER[2])


def make_cyst(wall_mm, *other_lesions):
    return [Lesion(UPPER, 24, core_mm=24 - 2 * wall_mm, core_hu=-960), *other_lesions]


# The prior's lesions, the current ones, and the expected change, type and category.
LESION_CHANGES = {
    "grows to one side": (
        [Lesion(UPPER, 5)],
        [Lesion(ADJACENT_POSITION, 20)],
        "growing",
        "solid",
        "4B",
    ),
    "turns solid": ([Lesion(UPPER, 12, -560, 5)], [Lesion(UPPER, 12)], "growing", "solid", "4B"),
    "gains a core": (
        [Lesion(UPPER, 14, -560)],
        [Lesion(UPPER, 14, -560, 5.5)],
        "growing",
        "part_solid",
        "4B",
    ),
    "cavitates": (
        [Lesion(UPPER, 10)],
        [Lesion(UPPER, 16, core_mm=10, core_hu=-950)],
        "growing",
        "solid",
        "4B",
    ),
    # Lung-RADS counts growth only above 1.5 mm.
    "is small and doubles": ([Lesion(UPPER, 4.2)], [Lesion(UPPER, 5.3)], "growing", "solid", "2"),
    # A 4B nodule that shrinks below 8 mm is followed as category 3.
    "shrinks to a scar": ([Lesion(UPPER, 16)], [Lesion(UPPER, 5)], "shrinking", "solid", "3"),
    "keeps its core": (
        [Lesion(UPPER, 14, -560, 5)],
        [Lesion(UPPER, 14, -560, 5)],
        "stable",
        "part_solid",
        "2",
    ),
    "thickens its wall": (make_cyst(1.3), make_cyst(2.8), "growing", "solid", "4B"),
    "gains a mural nodule": (
        make_cyst(1.3),
        make_cyst(1.3, Lesion((UPPER[0] + 17, *UPPER[1:]), 7)),
        "growing",
        "solid",
        "4B",
    ),
}


def test_cached_phantom_matches_uncached_phantom():
    phantom = make_phantom([Lesion(UPPER, 10)])
    np.testing.assert_array_equal(scan_phantom(phantom, 5, 1.0).voxels, phantom.scan(5, 1.0).voxels)


def make_phantom_scan(lesions, year, is_annotated):
    phantom = make_phantom(lesions, table_mm=(0, 0, 30 * (year - PRIOR_YEAR)))
    seeds = [phantom.to_scan_position(lesions[0].position)] if is_annotated else []
    volume = scan_phantom(phantom, 1.0, 0.8, seed=year)
    if year == PRIOR_YEAR:
        return make_scan(volume, year, seeds)
    lesion_free = scan_phantom(replace(phantom, lesions=()), 1.0, 0.8, seed=year)
    return make_scan(
        volume,
        year,
        seeds,
        anatomy=segment_with_fissures_of(volume, segment_chest_cached(lesion_free)),
    )


@pytest.mark.parametrize("annotated_scan", ["prior", "current"])
@pytest.mark.parametrize("name", LESION_CHANGES)
def test_tracking_follows_nodule_through_change(name, annotated_scan):
    prior_lesions, current_lesions, *expected = LESION_CHANGES[name]
    prior = make_phantom_scan(prior_lesions, PRIOR_YEAR, annotated_scan == "prior")
    current = make_phantom_scan(current_lesions, CURRENT_YEAR, annotated_scan == "current")
    (nodule,) = compare_scans(prior, current).nodules
    assert [nodule.change, nodule.type, nodule.lung_rads] == expected
    assert nodule.measurement.mean_diameter_mm == pytest.approx(
        current_lesions[0].diameter_mm, abs=1.2
    )


def test_tracking_finds_no_core_in_sharpened_noisy_ground_glass():
    phantom = make_phantom([Lesion(UPPER, 16, -480)])
    volume = phantom.scan(1.0, 0.7)
    sharpened = simulate_kernel(volume, 2.0, 90, np.random.default_rng(0))
    prior = make_scan(volume, PRIOR_YEAR, [phantom.to_scan_position(UPPER)])
    (nodule,) = compare_scans(prior, make_scan(sharpened, CURRENT_YEAR)).nodules
    assert (nodule.change, nodule.type, nodule.lung_rads) == ("stable", "non_solid", "2")
