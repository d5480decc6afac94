"""`perinode score` and `perinode features`."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk

from agent.cohorts.images import load_image, write_image
from cadcore.features.catalogue import CATALOGUE
from cadcore.imaging.geometry import Volume
from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import save_datasets
from tests.support.dicom.real_scans import load_real_scan
from tests.support.factories import UPPER, make_ct_series, make_phantom, make_sphere

HEADER = "nodule_id,patient_id,image,x,y,z"


@pytest.fixture
def run_on_cohort(cli, tmp_path):
    """A function that runs a command on a table's lines, and returns its rows and messages."""
    write_image(make_sphere(9), tmp_path / "a.nii.gz")

    def run_command(command, lines, *options):
        (tmp_path / "c.csv").write_text("\n".join(lines))
        output = cli(command, tmp_path / "c.csv", "--out", tmp_path / "out.csv", *options)
        with (tmp_path / "out.csv").open(encoding="utf-8") as table:
            return list(csv.DictReader(table)), output

    return run_command


def test_score_classifies_nodule_and_lists_assumptions(run_on_cohort):
    (row,), _ = run_on_cohort("score", [f"{HEADER},age", "a,1,a.nii.gz,0,0,0,70"])
    assert (row["type"], row["lung_rads"], row["change"]) == ("solid", "4A", "baseline")
    assert "age" not in row["assumed"].split() and "sex" in row["assumed"]


def test_score_gives_only_measurements_under_age_35(run_on_cohort):
    lines = [f"{HEADER},age", "a,1,a.nii.gz,0,0,0,70", "b,2,a.nii.gz,0,0,0,30"]
    (older, younger), _ = run_on_cohort("score", lines)
    assert younger["probability"] == "" and younger["volume_mm3"] == older["volume_mm3"] != ""


def test_score_escapes_formula_in_nodule_id(run_on_cohort):
    (row,), _ = run_on_cohort("score", [HEADER, "=f,2,a.nii.gz,0,0,0"])
    assert row["nodule_id"] == "'=f"


def test_score_reports_invalid_rows_and_continues(run_on_cohort, tmp_path):
    (tmp_path / "cut.nii.gz").write_bytes((tmp_path / "a.nii.gz").read_bytes()[:9000])
    causes = {
        "b,1,gone.nrrd,0,0,0": "does not exist",
        "c,1,a.nii.gz,90,0,0": "outside the scan",
        "d,1,a.nii.gz,x,0,0": "not a number",
        "../e,1,a.nii.gz,0,0,0": "slash",
        "g,1,cut.nii.gz,0,0,0": "truncated",
    }
    rows, output = run_on_cohort(
        "score", [HEADER, *causes, "a,1,a.nii.gz,0,0,0"], "--masks", tmp_path / "masks"
    )
    rows_by_id = {row["nodule_id"]: row for row in rows}
    for line, cause in causes.items():
        assert cause in rows_by_id[line.split(",")[0]]["error"] and cause in output
    assert rows_by_id["a"]["lung_rads"] == "4A"


def test_score_writes_mask_with_reported_volume(run_on_cohort, tmp_path):
    (row,), _ = run_on_cohort(
        "score", [HEADER, "a,1,a.nii.gz,0,0,0"], "--masks", tmp_path / "masks"
    )
    mask = load_image(tmp_path / "masks" / "a.nii.gz")
    assert mask.foreground_mm3 == pytest.approx(float(row["volume_mm3"]), abs=1)


@pytest.fixture
def reoriented_image(run_on_cohort, tmp_path):
    """The image of `a.nii.gz` with another axis order, saved as `b.nrrd`."""
    image = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "a.nii.gz"), "IRA")
    sitk.WriteImage(image, tmp_path / "b.nrrd")
    return image


@pytest.mark.usefixtures("reoriented_image")
def test_score_is_independent_of_storage_orientation(run_on_cohort):
    (first, second), _ = run_on_cohort("score", [HEADER, "a,1,a.nii.gz,0,0,0", "b,1,b.nrrd,0,0,0"])
    assert float(first["probability"]) == pytest.approx(float(second["probability"]), abs=0.001)


def test_score_writes_mask_on_stored_grid(run_on_cohort, reoriented_image, tmp_path):
    run_on_cohort("score", [HEADER, "b,1,b.nrrd,0,0,0"], "--masks", tmp_path)
    mask = sitk.ReadImage(tmp_path / "b.nii.gz")
    assert mask.GetSize() == reoriented_image.GetSize()
    assert (
        np.median(sitk.GetArrayFromImage(reoriented_image)[sitk.GetArrayFromImage(mask) > 0]) > -50
    )


def test_features_exports_catalogue_without_lung_features_for_crop(run_on_cohort):
    (row,), _ = run_on_cohort("features", [f"{HEADER},pack_years", "crop,1,a.nii.gz,0,0,0,"])
    assert set(CATALOGUE) <= set(row)
    assert row["lungs.mean_hu"] == ""


def test_features_exports_lung_and_patient_features_for_series(run_on_cohort, tmp_path):
    save_datasets(make_ct_series(), tmp_path / "ct")
    x, y, z = make_phantom().to_scan_position(UPPER)
    (row,), _ = run_on_cohort("features", [f"{HEADER},pack_years", f"series,2,ct,{x},{y},{z},40"])
    assert float(row["lobe.mean_hu"]) == pytest.approx(-810, abs=50)
    assert (row["patient.pack_years"], row["patient.upper_lobe"]) == ("40.0", "1.0")


def test_score_of_clipped_real_crop_matches_analyze(cli, run_on_cohort, data, tmp_path):
    positions = [(91.98, 0.69, -195.25), (73.43, -78.73, -160.25)]
    # Detections would change the number of nodules, which the table states as 2.
    arguments = data / "series" / "LIDC-IDRI-0012", *map(format_at_option, positions), "--no-finder"
    nodules = cli.analyze(tmp_path / "out", *arguments)["nodules"]
    lines = [f"{HEADER},upper_lobe,nodule_count"]
    for index, (position, nodule) in enumerate(zip(positions, nodules, strict=True)):
        crop = load_real_scan(data, "0012")[0].crop_around(position, 22)
        write_image(Volume(crop.voxels.clip(-1024, 300), crop.grid), tmp_path / f"{index}.nii.gz")
        lines.append(
            f"{index},p,{index}.nii.gz,{','.join(map(str, position))},{nodule['location']['upper_lobe']},2"
        )
    rows, _ = run_on_cohort("score", lines)
    for row, nodule in zip(rows, nodules, strict=True):
        assert float(row["probability"]) == pytest.approx(nodule["probability"], abs=0.02)
