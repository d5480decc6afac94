"""Solid cores that are drawn into a real scan, whose later copy may have another protocol."""

import numpy as np
import pytest
from scipy import ndimage

from cadcore.imaging.geometry import Grid, Volume
from tests.integration.tracking.helpers import (
    CURRENT_YEAR,
    PRIOR_YEAR,
    compare_scans,
    make_scan,
    segment_with_fissures_of,
)
from tests.support.dicom.real_scans import load_real_scan
from tests.support.scan_transforms import find_clear_positions, simulate_kernel

GROUND_GLASS_HU = -560
SOLID_HU = 30
# The nodule's diameter, and its core on the prior and on the current scan, in mm.
NODULES = {
    "core grows": (20, 3, 5.5),
    "gains 5 mm core": (20, 0, 5),
    "gains 7 mm core": (17, 0, 7),
    "gains 3 mm core": (14, 0, 3),
    "keeps its core": (16, 5, 5),
    "stays ground glass": (14, 0, 0),
}
PROTOCOLS = [
    "sharp and noisy",
    pytest.param("same", marks=pytest.mark.long),
    pytest.param("thicker", marks=pytest.mark.long),
]


def draw_sphere(volume, centre, diameter_mm, hu):
    """With partial volume and the scanner's blur. Denser vessels stay visible."""
    region = volume.crop_around(centre, diameter_mm / 2 + 4)
    offsets = np.linspace(-0.4, 0.4, 5)[:, None] * region.grid.steps[0]
    distances = np.linalg.norm(
        region.grid.compute_positions()[..., None, :] + offsets - centre, axis=-1
    )
    fraction = np.clip(0.5 + (diameter_mm / 2 - distances) / region.grid.spacing[1], 0, 1).mean(-1)
    fraction = ndimage.gaussian_filter(fraction, (0.3, 0.5, 0.5))
    region.voxels[...] = region.voxels + fraction * np.maximum(hu - region.voxels, 0)


def draw_nodules(scan, positions, core_index):
    volume = Volume(scan.voxels.copy(), scan.grid)
    for position, sizes in zip(positions, NODULES.values(), strict=True):
        draw_sphere(volume, position, sizes[0], GROUND_GLASS_HU)
        if sizes[core_index]:
            draw_sphere(volume, position, sizes[core_index], SOLID_HU)
    return volume


def merge_slice_pairs(volume):
    count, grid = len(volume.voxels) // 2, volume.grid
    voxels = (volume.voxels[0 : 2 * count : 2] + volume.voxels[1 : 2 * count : 2]) // 2
    steps = grid.steps * np.array([[2], [1], [1]])
    return Volume(voxels, Grid(grid.origin + grid.steps[0] / 2, steps, voxels.shape))


@pytest.fixture(scope="module", params=PROTOCOLS)
def nodules(data, request):
    """By name. The scan has 1.25 mm slices."""
    scan, anatomy = load_real_scan(data, "0010")
    generator = np.random.default_rng(0)
    positions = find_clear_positions(scan, anatomy, len(NODULES), generator)
    prior, current = (draw_nodules(scan, positions, index) for index in (1, 2))
    if request.param == "thicker":
        current = merge_slice_pairs(current)
    elif request.param == "sharp and noisy":
        current = simulate_kernel(current, 1.5, 60, generator)
    current_anatomy = (
        anatomy if request.param == "same" else segment_with_fissures_of(current, anatomy)
    )
    findings = compare_scans(
        make_scan(prior, PRIOR_YEAR, positions, anatomy=anatomy),
        make_scan(current, CURRENT_YEAR, anatomy=current_anatomy),
    )
    return dict(zip(NODULES, findings.nodules, strict=True))


@pytest.mark.parametrize("name", ["core grows", "gains 5 mm core", "gains 7 mm core"])
def test_core_of_4_mm_or_more_that_grew_is_4b(nodules, name):
    assert nodules[name].lung_rads == "4B"
    assert nodules[name].change in ("growing", "uncertain")


def test_new_7_mm_core_is_confirmed_growth(nodules):
    assert nodules["gains 7 mm core"].change == "growing"


def test_new_3_mm_core_is_4a(nodules):
    assert nodules["gains 3 mm core"].lung_rads == "4A"


@pytest.mark.parametrize("name", ["keeps its core", "stays ground glass"])
def test_unchanged_subsolid_nodule_is_stable(nodules, name):
    assert (nodules[name].change, nodules[name].lung_rads) == ("stable", "2")
