"""Fat, bands and consolidation are told from nodules by their attenuation and shape."""

import numpy as np
import pytest

from cadcore.analysis.opacity_pattern import classify_opacity_pattern
from cadcore.imaging.geometry import Grid, Volume

GRID = Grid.from_centre((0, 0, 0), 1.0, (90, 90, 90))
POSITIONS = GRID.compute_positions()


def make_ellipsoid(radii_mm):
    return np.linalg.norm(POSITIONS / radii_mm, axis=-1) <= 1


def classify_drawn_opacity(mask, hu):
    noise = np.random.default_rng(0).normal(0, 25, GRID.shape)
    scan = Volume((np.where(mask, hu, -850) + noise).astype(np.int16), GRID)
    return classify_opacity_pattern(scan, Volume(mask, GRID).crop_to_foreground())


@pytest.mark.parametrize(
    ("radii_mm", "hu", "expected_pattern"),
    [
        ((10, 10, 10), -74, "fat"),
        ((10, 10, 10), 30, None),
        ((10, 10, 10), 0, None),
        ((10, 10, 10), -500, None),
        # The mean of a small solid nodule can be that of fat, by partial volume.
        ((2.5, 2.5, 2.5), -74, None),
        ((28, 10, 2.5), 20, "band"),
        ((15, 8, 7), 20, None),
        ((35, 28, 25), 30, None),
    ],
)
def test_pattern_of_ellipsoid(radii_mm, hu, expected_pattern):
    assert classify_drawn_opacity(make_ellipsoid(radii_mm), hu) == expected_pattern


def test_part_solid_nodule_with_mean_attenuation_of_fat_is_not_fat():
    hu = np.where(POSITIONS[..., 0] < 3, 40, -400)
    assert classify_drawn_opacity(make_ellipsoid((10, 10, 10)), hu) is None


def test_crescent_along_the_pleura_is_consolidation():
    shell = make_ellipsoid((43, 43, 43)) & ~make_ellipsoid((28, 28, 28))
    assert classify_drawn_opacity(shell & (POSITIONS[..., 1] > 0), 10) == "consolidation"
