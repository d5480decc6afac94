"""Calcification and calipers of a given mask."""

import numpy as np
import pytest

from cadcore.imaging.geometry import Grid, Volume
from cadcore.segmentation.calipers import measure_calipers
from cadcore.segmentation.measurements import measure_nodule
from tests.support.factories import make_sphere


def compute_radii(scan, centre=(0.2, -0.3, 0.1)):
    return np.linalg.norm(scan.grid.compute_positions() - centre, axis=-1)


CALCIUM_CENTRES = [(3.6, 0, 0), (-1.8, 3.2, 0), (-1.8, -3.2, 0), (0, 0, 4.5), (0, 0, -4.5)]


@pytest.mark.parametrize(
    ("pattern", "make_calcium_mask", "hu"),
    [
        ("complete", lambda scan: compute_radii(scan) < 7, 700),
        ("central", lambda scan: compute_radii(scan) < 3.8, 700),
        ("concentric", lambda scan: np.abs(compute_radii(scan) - 4.3) < 0.9, 700),
        (
            "popcorn",
            lambda scan: (
                np.min([compute_radii(scan, centre) for centre in CALCIUM_CENTRES], axis=0) < 2.3
            ),
            900,
        ),
        ("other", lambda scan: compute_radii(scan, (4, 0, 0)) < 2.8, 700),
        ("other", lambda scan: compute_radii(scan) < 1.2, 900),
        ("none", lambda scan: compute_radii(scan) < 7, 230),
    ],
)
def test_calcification_pattern_is_classified(pattern, make_calcium_mask, hu):
    scan = make_sphere(14)
    scan.voxels[make_calcium_mask(scan)] = hu
    assert (
        measure_nodule(
            scan, Volume(compute_radii(scan) < 7, scan.grid).crop_to_foreground()
        ).calcification
        == pattern
    )


@pytest.mark.parametrize(
    ("blood_hu", "hu", "pattern"),
    [(45, 420, "complete"), (380, 420, "none"), (380, 900, "complete")],
)
def test_calcification_must_exceed_blood_attenuation(blood_hu, hu, pattern):
    scan = make_sphere(10, hu)
    mask = Volume(compute_radii(scan) < 5, scan.grid).crop_to_foreground()
    assert measure_nodule(scan, mask, blood_hu).calcification == pattern


def make_ellipsoid(radii, slice_mm=1.0):
    grid = Grid.from_centre((0, 0, 0), (slice_mm, 0.7, 0.7), (int(40 / slice_mm), 50, 50))
    return Volume(np.linalg.norm(grid.compute_positions() / radii, axis=-1) < 1, grid)


@pytest.mark.parametrize(
    ("radii", "slice_mm", "planes", "axes"),
    [
        ((10, 5, 5), 1, {"axial"}, (20, 10)),
        ((5, 5, 6.5), 1, {"axial"}, (10, 10)),
        ((5, 5, 12), 1, {"coronal", "sagittal"}, (24, 10)),
        ((4, 6, 12), 1, {"coronal", "sagittal"}, (24, None)),
        ((5, 5, 12), 2.5, {"axial"}, (10, 10)),
        ((2.5, 2.5, 4.6), 3, {"axial"}, (5, 5)),
    ],
)
def test_calipers_leave_axial_plane_only_on_thin_slices(radii, slice_mm, planes, axes):
    calipers = measure_calipers(make_ellipsoid(radii, slice_mm))
    assert calipers.plane in planes
    for length, ends, expected_mm in zip(
        (calipers.long_mm, calipers.short_mm),
        (calipers.long_ends, calipers.short_ends),
        axes,
        strict=True,
    ):
        assert np.linalg.norm(np.subtract(*ends)) == pytest.approx(length, abs=0.05)
        assert expected_mm is None or length == pytest.approx(expected_mm, abs=0.8)
