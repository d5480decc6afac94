"""The whole feature catalogue on synthetic nodules."""

import math

import numpy as np
import pytest

from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_segmentation
from cadcore.features.catalogue import CATALOGUE
from cadcore.features.size import build_feature_window
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.segmentation.segmenter import Segmentation
from tests.support.factories import make_sphere


def make_sphere_mask(scan, diameter):
    return Volume(
        np.linalg.norm(scan.grid.compute_positions(), axis=-1) <= diameter / 2, scan.grid
    ).crop_to_foreground()


def compute_features(scan, mask):
    return measure_segmentation(
        scan, Segmentation(mask, 1, 1), MeasurementSettings(load_models(), CATALOGUE)
    ).features


def test_features_of_sphere_match_analytic_values():
    scan = make_sphere(14, centre=(0, 0, 0))
    features = compute_features(scan, make_sphere_mask(scan, 14))
    assert all(map(math.isfinite, features.values()))
    expected = {
        "nodule.effective_radius": (7, 0.15),
        "nodule.morph_pca_flatness": (1, 0.05),
        "nodule.slice_circularity": (1, 0.07),
        "nodule.border_drop_mean": (880, 50),
        "nodule.vessel_count": (0, 0),
        "core.stat_mean": (30, 10),
        "band50.stat_median": (-850, 3),
    }
    for name, (value, tolerance) in expected.items():
        assert features[name] == pytest.approx(value, abs=tolerance), name


def test_features_of_ring_thinner_than_voxel_are_nan():
    scan = make_sphere(4)
    single_voxel = np.zeros(scan.grid.shape, bool)
    single_voxel[scan.grid.find_nearest_index((0, 0, 0))] = True
    for mask in (make_sphere_mask(scan, 4), Volume(single_voxel, scan.grid).crop_to_foreground()):
        features = compute_features(scan, mask)
        assert math.isnan(features["ring10.stat_mean"])
        assert features["nodule.stat_max"] > -200


def make_sphere_with_wall_and_vessel():
    scan = make_sphere(12, centre=(0, 0, 0))
    x, _, z = np.moveaxis(scan.grid.compute_positions(), -1, 0)
    scan.voxels[(x > 7) | (np.hypot(x, z) < 1.2)] = 40
    return scan, make_sphere_mask(scan, 12)


def test_parenchyma_bands_are_disjoint_and_exclude_soft_tissue():
    window = build_feature_window(*make_sphere_with_wall_and_vessel())
    bands = [window.get_region_mask(f"band{percent}") for percent in (25, 50, 75, 100)]
    assert np.sum(bands, axis=0).max() == 1
    assert all(window.hu[band].max() <= -400 for band in bands)


def test_vessel_count_includes_both_ends_of_crossing_vessel():
    assert compute_features(*make_sphere_with_wall_and_vessel())["nodule.vessel_count"] == 2


def test_border_features_allow_centroid_outside_mask():
    scan = make_sphere(20, centre=(0, 0, 0))
    hollow = np.linalg.norm(scan.grid.compute_positions() - (2, 0, 0), axis=-1) < 7
    scan.voxels[hollow] = -950
    mask = Volume(
        make_sphere_mask(scan, 20).resample_mask(scan.grid) & ~hollow, scan.grid
    ).crop_to_foreground()
    assert compute_features(scan, mask)["nodule.border_drop_mean"] > 700
