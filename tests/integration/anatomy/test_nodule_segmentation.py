"""Segmentation, measurement and type of synthetic nodules, with the shipped networks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.reporting.text.reason_messages import format_reason
from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_seed
from cadcore.analysis.scoring import classify_nodule, score_nodule
from cadcore.findings import RiskFactors
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.seeds import PointSeed
from tests.support.factories import make_sphere

MODELS = load_models()


def assess_nodule(scan, position=(0, 0, 0)):
    """Segment and measure, without features."""
    return measure_seed(scan, PointSeed(position=position), MeasurementSettings(MODELS, ()))


def score_seed(scan, position=(0, 0, 0), **seed_fields):
    seed = PointSeed(position=position, **seed_fields)
    assessment = measure_seed(scan, seed, MeasurementSettings(MODELS, MODELS.risk.features))
    return score_nodule(assessment, MODELS.risk, RiskFactors())


def compute_radii(scan, centre=(0.2, -0.3, 0.1)):
    return np.linalg.norm(scan.grid.compute_positions() - centre, axis=-1)


@pytest.mark.parametrize("diameter", [5, 6, 8, 11, 15, 20, 30])
def test_sphere_diameter_is_within_half_millimetre(diameter):
    measurement = assess_nodule(make_sphere(diameter)).measurement
    assert measurement.mean_diameter_mm == pytest.approx(diameter, abs=0.5)
    assert measurement.volume_mm3 == pytest.approx(np.pi / 6 * diameter**3, rel=0.15)


def test_volume_is_independent_of_seed_position():
    scan = make_sphere(12)
    volumes = [
        assess_nodule(scan, seed).measurement.volume_mm3
        for seed in ((0, 0, 0), (4, 2, -2), (-7.7, 0, 0), (0, 0, 8))
    ]
    assert np.ptp(volumes) / np.mean(volumes) < 0.03


@pytest.mark.parametrize("diameter", [45, 70])
def test_mass_larger_than_window_is_segmented_and_not_low_risk(diameter):
    scored = score_seed(make_sphere(diameter, slice_mm=2.5), (3, -4, 2))
    assert scored.size.mean_diameter_mm == pytest.approx(diameter, rel=0.06)
    classification = classify_nodule(scored, MODELS.risk)
    assert classification.lung_rads == "4B" and classification.triage != "low_risk"


@pytest.mark.parametrize("slice_mm", [0.5, 5])
def test_diameter_is_accurate_at_extreme_slice_thickness(slice_mm):
    assert assess_nodule(
        make_sphere(12, slice_mm=slice_mm)
    ).measurement.mean_diameter_mm == pytest.approx(12, abs=1)


def test_volume_includes_cavity_under_seed():
    scan = make_sphere(22)
    scan.voxels[compute_radii(scan) < 7] = -980
    assert assess_nodule(scan).measurement.volume_mm3 == pytest.approx(np.pi / 6 * 22**3, rel=0.15)


@pytest.mark.parametrize(
    ("hu", "core", "nodule_type", "category"),
    [(30, 0, "solid", "4B"), (-620, 0, "non_solid", "2"), (-600, 7, "part_solid", "4A")],
)
def test_type_core_and_mass_follow_attenuation(hu, core, nodule_type, category):
    scan = make_sphere(18, hu)
    scan.voxels[compute_radii(scan) < core / 2] = 30
    scored = score_seed(scan)
    assert (scored.type, classify_nodule(scored, MODELS.risk).lung_rads) == (nodule_type, category)
    assert scored.size.mass_mg == pytest.approx(3054 * (1 + hu / 1000) + core**3 * 0.33, rel=0.2)
    if nodule_type != "solid":
        assert scored.size.solid_core_mm == pytest.approx(core, abs=1)


def test_pleural_contact_is_zero_for_free_nodule():
    assert assess_nodule(make_sphere(12)).measurement.pleural_contact == 0


def test_segmentation_separates_nodule_from_pleura():
    scan = make_sphere(12)
    scan.voxels[scan.grid.compute_positions()[..., 0] > 4.5] = 40
    measurement = assess_nodule(scan).measurement
    assert measurement.pleural_contact > 0.15
    assert measurement.volume_mm3 == pytest.approx(840, rel=0.15)


@pytest.mark.parametrize(("diameter", "slice_mm"), [(7, 1), (12, 1), (8, 2.5), (20, 3)])
def test_attenuation_excludes_partial_volume(diameter, slice_mm):
    assert assess_nodule(make_sphere(diameter, 80, slice_mm)).measurement.mean_hu == pytest.approx(
        80, abs=15
    )


@pytest.mark.parametrize(("hu", "fat"), [(-90, True), (10, False), (-600, False)])
def test_fat_is_distinguished_from_soft_tissue_and_air(hu, fat):
    scan = make_sphere(18)
    scan.voxels[compute_radii(scan) < 4] = hu
    assert assess_nodule(scan).measurement.fat == fat


def make_hollow_nodule(diameter, wall, mural):
    scan = make_sphere(diameter)
    air_fraction = np.clip(0.5 + (diameter / 2 - wall - compute_radii(scan)) / 0.7, 0, 1)
    if mural:
        mural_radii = compute_radii(scan, (diameter / 2 - mural / 2, 0, 0))
        air_fraction *= np.clip(0.5 + (mural_radii - mural / 2) / 0.7, 0, 1)
    return Volume((scan.voxels - 990 * air_fraction).astype(np.int16), scan.grid)


@pytest.mark.parametrize(
    ("diameter", "wall", "mural", "cavity_kind", "category"),
    [
        (16, 2.5, 0, "cavity", "4B"),
        (11, 2, 0, "cavity", "4A"),
        (26, 2.6, 0, "cyst", "4A"),
        (20, 1.2, 0, "cyst", "2"),
        (24, 1.2, 7, "cyst", "3"),
    ],
)
@pytest.mark.parametrize("on_wall", [False, True])
def test_hollow_nodule_has_outer_diameter_and_wall(
    diameter, wall, mural, cavity_kind, category, on_wall
):
    seed = (-(diameter - wall) / 2 * on_wall, 0, 0)
    scored = score_seed(make_hollow_nodule(diameter, wall, mural), seed)
    cavity = scored.size.cavity
    assert scored.size.mean_diameter_mm == pytest.approx(diameter, abs=1.2)
    assert (scored.type, cavity.kind) == ("solid", cavity_kind)
    assert cavity.wall_mm == pytest.approx(wall, abs=0.5)
    assert (cavity.mural_nodule_mm or 0) == pytest.approx(mural, abs=1.2)
    assert classify_nodule(scored, MODELS.risk).lung_rads == category


@settings(max_examples=15)
@given(st.floats(6, 22), st.integers(-680, 30), st.floats(0, 0.9), st.sampled_from([1.0, 3.0]))
def test_type_is_consistent_with_core(diameter, hu, core, slice_mm):
    scan = make_sphere(diameter, hu, slice_mm)
    scan.voxels[compute_radii(scan) < core * diameter / 2] = 30
    scored = score_seed(scan, force=True)
    core_mm, diameter_mm = scored.size.solid_core_mm, scored.size.mean_diameter_mm
    assert {
        "solid": core_mm == diameter_mm,
        "part_solid": 0 < core_mm <= diameter_mm,
        "non_solid": core_mm == 0,
    }[scored.type]


def test_borderline_type_is_reported_if_it_changes_category():
    scan = make_sphere(18, -620)
    scan.voxels[compute_radii(scan) < 1.6] = 30
    scored = score_seed(scan)
    assert {scored.type, scored.borderline.type} == {"non_solid", "part_solid"}
    (warning,) = map(format_reason, classify_nodule(scored, MODELS.risk).caveats)
    assert "borderline" in warning
