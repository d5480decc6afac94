"""`perinode analyze` on one study: seeds, coverage, age and the output directory."""

import numpy as np
import pydicom
import pytest

from agent.demo.phantom import Lesion
from agent.pipeline.offline import analyze
from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import save_datasets
from tests.support.dicom.offline_analysis import analyze_datasets
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.environment import TODAY
from tests.support.factories import LOWER, UPPER, make_ct_series, make_phantom

POSITION = make_phantom().to_scan_position(UPPER)
OUTSIDE_SCAN = (0, 0, 900)
ON_RIB = (78, 0, 0)


@pytest.fixture(scope="module")
def ct_directory(tmp_path_factory):
    directory = save_datasets(make_ct_series(), tmp_path_factory.mktemp("ct"))
    (directory / "notes.txt").write_text("not DICOM")
    return directory


def test_analyze_merges_two_seeds_on_one_nodule(cli, ct_directory, tmp_path):
    findings = cli.analyze(
        tmp_path, ct_directory, *map(format_at_option, (POSITION, np.add(POSITION, 2)))
    )
    assert (len(findings["nodules"]), findings["unanalysed"]) == (1, [])


def test_analyze_gives_reason_for_each_rejected_seed(cli, ct_directory, tmp_path):
    findings = cli.analyze(
        tmp_path, ct_directory, *map(format_at_option, (POSITION, OUTSIDE_SCAN, ON_RIB))
    )
    assert len(findings["nodules"]) == 1
    assert [seed["reason"] for seed in findings["unanalysed"]] == [
        "the mark is outside the scan",
        "no nodule at this mark, which seems to be on a rib or other bone",
    ]


def test_analyze_without_detector_fails_and_removes_old_seg_if_no_seed_is_usable(
    cli, ct_directory, tmp_path
):
    analyze([ct_directory], tmp_path, [POSITION], outputs=("seg",))
    assert (tmp_path / "seg.dcm").exists()
    arguments = ct_directory, format_at_option(OUTSIDE_SCAN), "--out", tmp_path, "--no-finder"
    assert "outside the scan" in cli("analyze", *arguments, fails=True)
    assert not (tmp_path / "seg.dcm").exists()


def test_analyze_removes_only_its_own_earlier_files(ct_directory, tmp_path):
    analyze([ct_directory], tmp_path, [POSITION])
    assert (tmp_path / "seg.dcm").exists() and any(tmp_path.glob("capture-*"))
    user_files = [
        tmp_path / name for name in ("sr_reader.dcm", "summary.txt", "screen-capture-1.jpg")
    ]
    for path in user_files:
        path.touch()
    analyze([ct_directory], tmp_path, finder=False)
    assert all(path.exists() for path in user_files)
    assert not [*tmp_path.glob("seg.dcm"), *tmp_path.glob("capture-*")]


def test_analyze_gives_only_measurements_under_age_35(cli, tmp_path):
    images = make_ct_series(PatientBirthDate=f"{TODAY.year - 30}0101")
    findings = cli.analyze(
        tmp_path / "out", save_datasets(images, tmp_path / "ct"), format_at_option(POSITION)
    )
    (nodule,) = findings["nodules"]
    assert nodule["volume_mm3"] > 0
    assert [
        findings["lung_rads"],
        nodule["probability"],
        nodule["triage"],
        nodule["lung_rads"],
    ] == [None] * 4


@pytest.mark.parametrize(("diameter_mm", "category"), [(5, "0"), (10, "4A")])
def test_analyze_gives_category_0_for_coverage_gap_unless_nodule_is_urgent(
    tmp_path, diameter_mm, category
):
    images = make_ct_series(make_phantom([Lesion(UPPER, diameter_mm)]))[25:]
    assert analyze_datasets(images, tmp_path, at=[POSITION])["lung_rads"] == category


def test_analyze_reports_missing_apex(cli, tmp_path):
    ct_directory = save_datasets(make_ct_series()[:-12], tmp_path / "ct")
    # The detector would find the phantom's 4A nodule, which outranks category 0.
    at_option = format_at_option(make_phantom().to_scan_position(LOWER))
    findings = cli.analyze(tmp_path / "out", ct_directory, at_option, "--no-finder")
    assert (findings["lung_rads"], findings["lungs_covered"]) == ("0", False)
    summary = get_sr_values(pydicom.dcmread(tmp_path / "out" / "sr.dcm"), "Summary")[0]
    assert "of the right lung's apex, which could hide a nodule" in summary
