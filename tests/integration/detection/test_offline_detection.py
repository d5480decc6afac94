"""Detections in `analyze` and `evaluate`, and how they combine with a reader's seeds."""

import numpy as np
import pytest
from pydicom import uid

from agent.demo.phantom import Lesion
from agent.demo.synthetic_dicom import build_empty_instance
from agent.dicom.results import codes
from agent.pipeline.offline import analyze
from agent.reporting.text.report import list_impression_lines
from cadcore.analysis.scan import Scan
from cadcore.api import analyze_prepared_scan
from cadcore.detection import postprocessing
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.seeds import DetectorSeed, PointSeed
from tests.support.caching import segment_chest_cached
from tests.support.cli_runner import format_at_option
from tests.support.dicom import third_party_sr
from tests.support.dicom.files import save_datasets
from tests.support.dicom.third_party_annotations import make_reference
from tests.support.factories import (
    LOWER,
    TWO_LESIONS,
    UPPER,
    make_ct_series,
    make_phantom,
    make_volume,
)
from tests.support.screening.pipeline_steps import analyze_datasets

UPPER_POSITION = make_phantom().to_scan_position(UPPER)
WALL_MASS = Lesion((-112, 0, 0), 56)


def save_phantom(lesions, directory):
    return save_datasets(make_ct_series(make_phantom(lesions)), directory)


def test_new_detection_ranks_above_larger_stable_one(tmp_path):
    prior, images = make_ct_series(days_ago=365), make_ct_series(make_phantom(TWO_LESIONS))
    findings = analyze_datasets(tmp_path, *prior, *images)
    assert [nodule.change for nodule in findings.nodules] == ["new", "stable"]


def test_detector_finds_mass_on_chest_wall(tmp_path):
    (mass,) = analyze([save_phantom([WALL_MASS], tmp_path / "ct")], tmp_path / "out").nodules
    assert not mass.confirmed and mass.measurement.long_axis_mm > 40


def test_seed_point_confirms_detected_mass(tmp_path):
    input_directory = save_phantom([WALL_MASS], tmp_path / "ct")
    seeds = [make_phantom().to_scan_position(WALL_MASS.position)]
    findings = analyze([input_directory], tmp_path / "out", seeds, outputs=["sr"])
    assert [nodule.source for nodule in findings.nodules] == ["reader"]
    assert not findings.unanalysed


@pytest.mark.parametrize(
    ("seeded_diameter_mm", "expected"), [(10, [(True, 10), (False, 40)]), (24, [(True, 40)])]
)
def test_seed_point_that_segments_part_of_mass_does_not_shrink_it(seeded_diameter_mm, expected):
    volume = make_volume(make_phantom([Lesion(UPPER, seeded_diameter_mm)]))
    grid = volume.crop_around(UPPER_POSITION, 25).grid
    mass_mask = Volume(
        np.linalg.norm(grid.compute_positions() - UPPER_POSITION, axis=-1) < 20, grid
    )
    seeds = [
        PointSeed(position=UPPER_POSITION),
        DetectorSeed(position=UPPER_POSITION, mask=mass_mask),
    ]
    scan = Scan("1.2", None, "", segment_chest_cached(volume), [volume], load_models(), seeds=seeds)
    nodules = analyze_prepared_scan(scan).nodules
    assert [(nodule.confirmed, nodule.measurement.mean_diameter_mm) for nodule in nodules] == [
        (is_confirmed, pytest.approx(diameter_mm, abs=2)) for is_confirmed, diameter_mm in expected
    ]


@pytest.fixture(scope="module")
def three_lesion_directory(tmp_path_factory):
    return save_phantom([*TWO_LESIONS, Lesion((-92, 38, -40), 8.5)], tmp_path_factory.mktemp("ct"))


@pytest.fixture(scope="module")
def findings_over_limit(tmp_path_factory, three_lesion_directory):
    """The findings of three lesions with a limit of two detections. The largest has a seed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(postprocessing, "MAX_DETECTION_COUNT", 2)
        patch.setattr(postprocessing, "DIFFUSE_REPORT_COUNT", 2)
        output_directory = tmp_path_factory.mktemp("out")
        return analyze([three_lesion_directory], output_directory, [UPPER_POSITION], outputs=["sr"])


def test_detections_do_not_enter_brock_nodule_count(
    cli, tmp_path, three_lesion_directory, findings_over_limit
):
    options = format_at_option(UPPER_POSITION), "--no-finder"
    (only_nodule,) = cli.analyze(tmp_path, three_lesion_directory, *options)["nodules"]
    seeded, _ = findings_over_limit.nodules
    assert (seeded.source, seeded.risk.probability) == ("reader", only_nodule["probability"])


def test_detections_over_limit_are_reduced_to_largest(findings_over_limit):
    _, detection = findings_over_limit.nodules
    assert (detection.source, detection.location.side) == ("finder", "right")
    assert "too many opacities to list" in " ".join(list_impression_lines(findings_over_limit))


def test_analyze_rejects_unknown_operating_point(cli, tmp_path):
    options = "--operating-point", "keen", "--out", tmp_path / "out"
    assert "'sensitive', 'balanced' or 'specific'" in cli("analyze", tmp_path, *options, fails=True)


def make_key_object_selection(key_images):
    selection = build_empty_instance(key_images[0], uid.KeyObjectSelectionDocumentStorage, "KO")
    items = [
        third_party_sr.make_item(
            "IMAGE", None, third_party_sr.CONTAINS, ReferencedSOPSequence=[make_reference(image)]
        )
        for image in key_images
    ]
    selection.update(
        third_party_sr.make_container(codes.make_dcm_code(113000, "Of Interest"), items, None)
    )
    return selection


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], [("finder", "right"), ("reader", "left")]), (["--no-finder"], [("reader", "left")])],
    ids=["detector on", "detector off"],
)
def test_key_image_seeds_only_nodule_that_it_shows(cli, tmp_path, options, expected):
    phantom = make_phantom(TWO_LESIONS)
    images = make_ct_series(phantom)
    lesion_index = make_volume(phantom).grid.find_nearest_index(phantom.to_scan_position(LOWER))[0]
    selection = make_key_object_selection([images[lesion_index], images[35]])
    input_directory = save_datasets([*images, selection], tmp_path / "ct")
    findings = cli.analyze(tmp_path / "out", input_directory, *options)
    sources = [(nodule["source"], nodule["location"]["side"]) for nodule in findings["nodules"]]
    assert sorted(sources) == expected
    reasons = [annotation["reason"] for annotation in findings["unanalysed"]]
    assert reasons == ["no nodule was found on the key image"]


def test_evaluate_reports_froc_of_complete_scans(cli, tmp_path):
    save_phantom(TWO_LESIONS, tmp_path / "ct")
    row = "a,p,ct,{},{},{}".format(*UPPER_POSITION)
    (tmp_path / "cohort.csv").write_text(f"nodule_id,patient_id,image,x,y,z\n{row}")
    output = cli("evaluate", tmp_path / "cohort.csv", "--out", tmp_path / "out")
    (summary,) = (line for line in output.splitlines() if "Whole scans" in line)
    assert summary.split()[2:5] == ["1", "1", "100.0%"]
    # The second nodule is not in the table, so its detection is a false positive.
    assert " 1.00 " in output
    assert "FROC" in (tmp_path / "out" / "report.html").read_text()
