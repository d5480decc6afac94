"""Chest anatomy and nodule volumes on real scans."""

import numpy as np
import pytest

from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_seed
from cadcore.anatomy.chest_anatomy import ChestAnatomy, segment_chest
from cadcore.anatomy.lobes import locate_nodule, segment_lobes
from cadcore.guidelines.acquisition_checks import assess_technique
from cadcore.imaging.geometry import Grid, Volume
from cadcore.imaging.sharpness import compute_matching_blurs
from cadcore.models import load_models
from cadcore.seeds import PointSeed
from tests.integration.anatomy.helpers import SCREENING
from tests.support.dicom.real_scans import load_real_scan, read_consensus_nodules
from tests.support.scan_transforms import simulate_kernel, truncate_lungs

SCAN_NAMES = ["0001", "0012", "0132-a", "0132-b"]


# 0010 has the table in its field of view.
@pytest.mark.parametrize("name", [*SCAN_NAMES, "0010"])
def test_coverage_of_real_scan_is_complete(data, name):
    assert load_real_scan(data, name)[1].coverage_gaps == ()


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_lung_volume_of_real_scan_is_plausible(data, name):
    density = load_real_scan(data, name)[1].measure_density()
    assert 2500 < density.air_ml + density.tissue_ml < 9000


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_location_of_real_nodules_has_correct_side(data, name):
    _, anatomy = load_real_scan(data, name)
    positions = read_consensus_nodules(data, name)
    expected = ["left" if position[0] > 0 else "right" for position in positions]
    assert (
        positions and [locate_nodule(anatomy, position).side for position in positions] == expected
    )


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_segmentation_of_real_nodules_matches_reader_volumes(data, name):
    scan, _ = load_real_scan(data, name)
    settings = MeasurementSettings(load_models(), ())
    errors = [
        abs(
            measure_seed(scan, PointSeed(position=position), settings).measurement.volume_mm3
            / volume_mm3
            - 1
        )
        for position, volume_mm3 in read_consensus_nodules(data, name).items()
    ]
    assert np.median(errors) <= 0.25


@pytest.mark.parametrize(
    ("part", "removed_mm", "is_covered"),
    [("apex", 20, False), ("base", 50, False), ("base", 4, True)],
)
def test_coverage_gap_has_part_and_size(data, part, removed_mm, is_covered):
    scan = truncate_lungs(*load_real_scan(data, "0012"), **{f"{part}_mm": removed_mm})
    anatomy = segment_chest(scan, with_fissures=False)
    assert {gap.part for gap in anatomy.coverage_gaps} == {part}
    assert anatomy.is_covered == is_covered
    assert (
        removed_mm / 3 <= max(gap.missing_mm for gap in anatomy.coverage_gaps) <= removed_mm * 2.5
    )


def test_lobes_are_independent_of_storage_orientation(data):
    scan, anatomy = load_real_scan(data, "0012")
    grid = Grid(
        scan.grid.to_position((0, 511, 511)), scan.grid.steps * [[1], [-1], [-1]], scan.grid.shape
    )
    rotated = segment_chest(Volume(scan.voxels[:, ::-1, ::-1], grid))
    assert rotated.is_covered
    assert (segment_lobes(rotated)[:, ::-1, ::-1] == segment_lobes(anatomy))[
        anatomy.sides > 0
    ].mean() > 0.96


@pytest.fixture
def enhanced_anatomy(data):
    return load_real_scan(data, "0001")[1]


def test_lobes_of_real_scan_have_plausible_sizes(enhanced_anatomy):
    voxel_counts = np.bincount(segment_lobes(enhanced_anatomy).ravel())[1:]
    fractions = voxel_counts / np.count_nonzero(enhanced_anatomy.sides)
    assert len(fractions) == 5 and fractions.min() > 0.03 and fractions.max() < 0.35


def test_location_of_real_nodule_has_correct_lobe(enhanced_anatomy):
    assert locate_nodule(enhanced_anatomy, (56.19, 86.35, -115.0)).lobe == "left_lower"


def test_airways_of_real_scan_reach_both_lungs(enhanced_anatomy):
    airways = enhanced_anatomy.airways
    assert (
        20 < airways.foreground_mm3 / 1000 < 60
        and np.ptp(airways.get_foreground_positions()[:, 0]) > 80
    )


def test_technique_detects_contrast_from_blood_attenuation(enhanced_anatomy):
    departures = assess_technique(SCREENING, enhanced_anatomy).departures
    assert [reason.code for reason in departures] == ["contrast_given"]


def test_anatomy_keeps_density_through_json_round_trip(enhanced_anatomy):
    restored = ChestAnatomy.model_validate_json(enhanced_anatomy.model_dump_json())
    assert restored.measure_density() == enhanced_anatomy.measure_density()


def test_kernel_matching_smooths_sharpened_copy_to_original(data):
    scan, anatomy = load_real_scan(data, "0012")
    sharpened = simulate_kernel(scan, 1.5, 20, np.random.default_rng(0))
    original, sharp = anatomy.sharpness, segment_chest(sharpened, with_fissures=False).sharpness
    assert sharp.is_sharp and not original.is_sharp
    original_blur_mm, sharp_blur_mm = compute_matching_blurs([original, sharp])
    assert original_blur_mm == 0
    assert sharp.compute_steepness(sharp_blur_mm) == pytest.approx(
        original.compute_steepness(), rel=0.08
    )
