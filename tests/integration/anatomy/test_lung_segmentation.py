"""Lung segmentation and coverage on phantoms. Fissures are traced only where a test reads them."""

import numpy as np
import pytest
from scipy import ndimage

from cadcore.analysis import warm_up
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.anatomy.lobes import locate_nodule
from cadcore.errors import InputError
from tests.integration.anatomy.helpers import (
    compute_lung_litres,
    copy_plain_scan,
    get_plain_anatomy,
    get_plain_scan,
)
from tests.support.caching import segment_chest_cached
from tests.support.factories import UPPER, make_phantom, make_volume


def add_table(hu, x, y, z):
    hu[(y > 121) & (y < 175) & (abs(x) < 200)] = -880
    hu[(abs(y - 122) < 2) | (abs(y - 175) < 2)] = 200


def add_arms_and_blanket(hu, x, y, z):
    hu[(abs(np.hypot(x / 215, y / 135) - 1) < 0.1) & (hu < -950)] = -900
    hu[np.hypot(abs(x) - 195, y) < 32] = 40


def add_bowel_gas(hu, x, y, z):
    hu[(np.hypot((x - 70) / 1.5, y) < 25) & (z < -118)] = -1000
    stool = (np.hypot(x + 70, y) < 28) & (z < -112)
    hu[stool] = np.random.default_rng(0).normal(-850, 150, stool.sum())


def dilate_trachea(hu, x, y, z):
    hu[(np.hypot(x, y) < 16) & (z > 40)] = -1000


def join_lungs(hu, x, y, z):
    hu[(abs(x) < 45) & (abs(y + 55) < 14) & (z > 10) & (z < 55)] = -850


def add_emphysema(hu, x, y, z):
    lung = (hu < -780) & (hu > -920)
    hu[lung] -= 115


def add_fibrosis(hu, x, y, z):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 1, hu.shape), 1)
    hu[(hu < -780) & (hu > -920) & (z < -50) & (texture > 0)] = -450


@pytest.mark.parametrize(
    "modify_scan",
    [
        add_table,
        add_arms_and_blanket,
        add_bowel_gas,
        dilate_trachea,
        join_lungs,
        add_emphysema,
        add_fibrosis,
    ],
)
def test_lung_segmentation_ignores_confounder(modify_scan):
    scan, *coordinates = copy_plain_scan()
    modify_scan(scan.voxels, *coordinates)
    anatomy = segment_chest(scan, with_fissures=False)
    assert anatomy.coverage_gaps == ()
    assert compute_lung_litres(anatomy) == pytest.approx(
        compute_lung_litres(get_plain_anatomy()), rel=0.06
    )


def make_scan_with_effusion():
    scan, x, y, _ = copy_plain_scan()
    scan.voxels[(y > 50) & (scan.voxels > -930)] = 10
    return scan, x


def test_coverage_is_complete_with_effusion():
    assert segment_chest(make_scan_with_effusion()[0], with_fissures=False).coverage_gaps == ()


def test_coverage_is_complete_after_pneumonectomy():
    scan, x = make_scan_with_effusion()
    scan.voxels[(x > 0) & (scan.voxels > -930)] = 20
    anatomy = segment_chest(scan)
    assert (anatomy.coverage_gaps, list(anatomy.fissures), compute_lung_litres(anatomy)[1]) == (
        (),
        ["right"],
        0,
    )
    assert locate_nodule(anatomy, UPPER).lobe == "right_upper"


def test_lung_segmentation_rejects_scan_without_lungs():
    scan, *_ = copy_plain_scan()
    scan.voxels[scan.voxels > -930] = 20
    with pytest.raises(InputError, match="no lungs"):
        segment_chest(scan)


def crop_to_circle(radius_mm):
    scan, x, y, _ = copy_plain_scan()
    scan.voxels[np.hypot(x, y) > radius_mm] = -2048
    return scan


def crop_to_rectangle(half_width_mm):
    return get_plain_scan().crop_around(
        [(-half_width_mm, -130, -200), (half_width_mm, 130, 200)], 0
    )


@pytest.mark.parametrize("crop_scan", [crop_to_circle, crop_to_rectangle])
@pytest.mark.parametrize(("half_width_mm", "is_covered"), [(146, True), (120, False)])
def test_coverage_depends_on_lung_outside_field_of_view(crop_scan, half_width_mm, is_covered):
    anatomy = segment_chest(crop_scan(half_width_mm), with_fissures=False)
    assert anatomy.is_covered == is_covered
    assert min(compute_lung_litres(anatomy)) > 0.7 * min(compute_lung_litres(get_plain_anatomy()))
    if not is_covered:
        assert {(gap.part, gap.side) for gap in anatomy.coverage_gaps} == {
            ("edge", "right"),
            ("edge", "left"),
        }


def test_warm_up_scan_exercises_airway_segmentation():
    assert segment_chest(warm_up._make_minimal_chest()).airways.foreground_mm3 > 5000


def test_lung_density_of_half_size_chest_matches_phantom():
    anatomy = segment_chest_cached(make_volume(make_phantom()))
    assert anatomy.measure_density().mean_hu == pytest.approx(-810, abs=40)
