"""The heart, the aorta and the diaphragm on real scans, and the masks that they reject."""

import numpy as np
import pytest

from agent.demo.phantom import ChestPhantom
from cadcore.analysis.nodule_measurement import MeasurementSettings, segment_seed
from cadcore.anatomy.chest_anatomy import ChestAnatomy, segment_chest
from cadcore.anatomy.mediastinum.segmentation import HEART
from cadcore.anatomy.structures import find_enclosing_organ
from cadcore.imaging.geometry import Volume, as_point
from cadcore.models import load_models
from cadcore.reasons import NotAnalysedError
from cadcore.seeds import DetectorSeed
from tests.support.caching import segment_chest_cached
from tests.support.dicom.real_scans import load_real_scan, read_consensus_nodules
from tests.support.factories import make_volume

SCAN_NAMES = ["0001", "0012"]


def make_sphere_mask(scan, centre, radius_mm):
    grid = scan.crop_around(centre, radius_mm).grid
    return Volume(np.linalg.norm(grid.compute_positions() - centre, axis=-1) < radius_mm, grid)


def get_descending_index(aorta):
    """Return the index of the point on the centreline that is 80 mm below the arch."""
    heights = aorta.centreline[:, 2]
    return heights.argmax() + np.abs(heights[heights.argmax() :] - heights.max() + 80).argmin()


@pytest.fixture(scope="module")
def phantom_chest():
    scan = make_volume(ChestPhantom(()))
    return scan, segment_chest_cached(scan)


@pytest.mark.parametrize(
    ("position", "expected_structure"), [((16, -32, -55), "mediastinum"), ((-70, 0, -110), "wall")]
)
def test_detected_mass_in_heart_or_liver_is_rejected(phantom_chest, position, expected_structure):
    scan, anatomy = phantom_chest
    seed = DetectorSeed(position=position, mask=make_sphere_mask(scan, position, 16))
    with pytest.raises(NotAnalysedError) as raised:
        segment_seed(scan, seed, MeasurementSettings(load_models(), (), anatomy))
    assert raised.value.reason.values["structure"] == expected_structure


def test_anatomy_stored_without_mediastinum_loads_and_rejects_nothing(phantom_chest):
    scan, anatomy = phantom_chest
    loaded = ChestAnatomy.model_validate_json(anatomy.model_dump_json(exclude={"mediastinum"}))
    assert find_enclosing_organ(loaded, make_sphere_mask(scan, (16, -32, -55), 16)) is None


def test_mediastinum_survives_serialization(phantom_chest):
    _, anatomy = phantom_chest
    loaded = ChestAnatomy.model_validate_json(anatomy.model_dump_json())
    assert np.array_equal(loaded.mediastinum.labels.voxels, anatomy.mediastinum.labels.voxels)


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_aorta_centreline_follows_enhanced_blood_over_the_arch(data, name):
    scan, anatomy = load_real_scan(data, name)
    centreline = anatomy.mediastinum.aorta.centreline
    hu = np.array([scan.crop_around(position, 2).voxels.mean() for position in centreline])
    assert (hu > 150).mean() > 0.95
    root, arch, end = centreline[[0, centreline[:, 2].argmax(), -1]]
    assert end[2] < root[2] < arch[2] - 40
    assert root[1] < end[1]


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_heart_volume_is_plausible(data, name):
    mediastinum = load_real_scan(data, name)[1].mediastinum
    assert 350 < mediastinum.get_mask(HEART).foreground_mm3 / 1000 < 1100


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_readers_nodules_are_outside_all_organs(data, name):
    positions = np.array(list(read_consensus_nodules(data, name)))
    overlaps = load_real_scan(data, name)[1].mediastinum.measure_overlaps(positions)
    assert set(overlaps.values()) == {0}


@pytest.mark.parametrize("is_enhanced", [True, False])
def test_para_aortic_mass_is_kept_and_aorta_is_rejected(data, is_enhanced):
    scan, anatomy = load_real_scan(data, "0012")
    aorta = anatomy.mediastinum.aorta
    index = get_descending_index(aorta)
    centre, radius_mm = aorta.centreline[index], aorta.radii_mm[index]
    mass_centre = centre + (radius_mm + 11) * np.array([0.8, 0.6, 0])
    voxels = np.minimum(scan.voxels[:], 3000 if is_enhanced else 45)
    mass = make_sphere_mask(scan, mass_centre, 15)
    crop = voxels[scan.grid.compute_box(mass_centre, 15)]
    crop[mass.voxels & (crop < 0)] = 40
    with_mass = segment_chest(Volume(voxels, scan.grid), with_fissures=False)
    assert find_enclosing_organ(with_mass, mass) is None
    aorta_mask = make_sphere_mask(scan, as_point(centre), radius_mm)
    assert find_enclosing_organ(with_mass, aorta_mask) == "mediastinum"
