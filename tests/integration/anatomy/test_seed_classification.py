"""A seed that is not on a nodule is rejected with the name of its structure."""

import numpy as np
import pytest

from agent.demo.phantom import ChestPhantom
from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_seed
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.reasons import NotAnalysedError
from cadcore.seeds import AnnotationSeed, PointSeed
from cadcore.training.nodule_classifier.vessels import sample_lung_vessel_points
from tests.support.caching import segment_chest_cached
from tests.support.dicom.real_scans import load_real_scan
from tests.support.factories import make_sphere, make_volume


def assess_seed(scan, anatomy, position, **seed_fields):
    """Return the assessment, or the name of the structure if the seed is rejected."""
    seed_type = AnnotationSeed if "mask" in seed_fields else PointSeed
    seed = seed_type(position=tuple(position), **seed_fields)
    try:
        return measure_seed(scan, seed, MeasurementSettings(load_models(), (), anatomy))
    except NotAnalysedError as error:
        return error.reason.values["structure"]


@pytest.fixture(scope="module")
def full_size_chest():
    """The heart of a half-size chest is as small and round as a mass."""
    scan = make_volume(ChestPhantom(()))
    return scan, segment_chest_cached(scan)


@pytest.mark.parametrize(
    ("position", "structure"),
    [
        ((-110, 50, -20), "lung"),
        ((-40, 12, 13), "vessel"),
        ((8.5, 0, 90), "airway"),
        ((146.5, 0, 6), "bone"),
        ((155, 0, 18), "wall"),
        ((10, -40, -55), "mediastinum"),
        ((-70, 0, -140), "wall"),
        ((0, -127, 0), "air"),
    ],
)
def test_seed_rejection_names_structure(full_size_chest, position, structure):
    assert assess_seed(*full_size_chest, position) == structure


@pytest.fixture(scope="module")
def real_vessels(data):
    """20 positions on contrast-enhanced vessels, and the assessments of the accepted ones."""
    scan, anatomy = load_real_scan(data, "0001")
    lung = Volume(anatomy.lung_fields.voxels > 0, anatomy.lung_fields.grid)
    nodules = np.array([(56.2, 86.4, -115, 24)])
    positions = sample_lung_vessel_points(scan, lung, nodules, 20, np.random.default_rng(0))
    outcomes = [assess_seed(scan, anatomy, position) for position in positions]
    return positions, [outcome for outcome in outcomes if not isinstance(outcome, str)]


def test_seeds_on_real_vessels_are_mostly_rejected(real_vessels):
    positions, accepted = real_vessels
    assert len(positions) == 20 and len(accepted) <= 2


def test_enhanced_vessel_is_not_called_calcified(data, real_vessels):
    positions, accepted = real_vessels
    forced = [
        assess_seed(*load_real_scan(data, "0001"), position, force=True)
        for position in positions[:10]
    ]
    assert max(assessment.measurement.mean_hu for assessment in forced) > 300
    assert {assessment.measurement.calcification for assessment in (*accepted, *forced)} == {"none"}


@pytest.mark.parametrize(
    ("name", "position"),
    [("0132-b", (20, -110, -120)), ("0010", (36, 32, -104)), ("0001", (46, 26, -125))],
)
def test_seed_on_real_aorta_or_hilum_is_rejected(data, name, position):
    assert assess_seed(*load_real_scan(data, name), position) in ("mediastinum", "vessel")


@pytest.fixture(scope="module")
def vessel_scan():
    scan = make_sphere(1)
    scan.voxels[np.linalg.norm(scan.grid.compute_positions()[..., :2], axis=-1) < 3] = 40
    return scan


def test_seed_on_vessel_is_rejected_without_anatomy(vessel_scan):
    assert assess_seed(vessel_scan, None, (0, 0, 0)) == "vessel"


def test_drawn_mask_on_vessel_is_measured(vessel_scan):
    grid = vessel_scan.grid
    mask = Volume(np.linalg.norm(grid.compute_positions(), axis=-1) < 3, grid).crop_to_foreground()
    assessment = assess_seed(vessel_scan, None, (0, 0, 0), mask=mask)
    assert assessment.measurement.long_axis_mm == pytest.approx(6, abs=1)


def test_forced_seed_in_empty_lung_is_rejected(vessel_scan):
    assert assess_seed(vessel_scan, None, (10, 10, 0), force=True) == "lung"
