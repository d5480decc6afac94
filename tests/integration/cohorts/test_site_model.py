"""`perinode train` and `perinode evaluate` on a site's own cohort."""

import json

import pytest

from agent.cohorts.images import write_image
from cadcore.imaging.geometry import Volume
from tests.support.dicom.files import save_datasets
from tests.support.factories import make_annotation_sr, make_ct_series, make_sphere

OPTIONS = ("--use-masks", "--workers", 1)


@pytest.fixture(scope="module")
def cohort_path(tmp_path_factory):
    """A table of 44 spheres with masks, whose label depends on attenuation and not on size."""
    directory = tmp_path_factory.mktemp("cohort")
    lines = ["nodule_id,patient_id,image,x,y,z,label,mask"]
    for index in range(44):
        scan = make_sphere(6 + index % 5, hu=-200 if index % 2 else 100, slice_mm=2.5, seed=index)
        write_image(scan, directory / f"{index}.nrrd")
        write_image(
            Volume((scan.voxels > -500).astype("u1"), scan.grid), directory / f"m{index}.nrrd"
        )
        lines.append(f"n{index},p{index},{index}.nrrd,0,0,0,{index % 2},m{index}.nrrd")
    (directory / "small.csv").write_text("\n".join(lines[:20]))
    (directory / "cohort.csv").write_text("\n".join(lines))
    return directory / "cohort.csv"


def test_train_rejects_small_cohort(cli, cohort_path, tmp_path):
    assert "too small" in cli(
        "train", cohort_path.with_name("small.csv"), "--out", tmp_path, fails=True
    )


def test_train_lists_recipes_for_unknown_name(cli, cohort_path, tmp_path):
    assert "uthoff" in cli("train", cohort_path, "--out", tmp_path, "--recipe", "utof", fails=True)


def test_train_recalibrates_shipped_model_to_outcomes(cli, cohort_path, tmp_path):
    cli("train", cohort_path, "--out", tmp_path, "--labels", "outcomes", "--recalibrate", *OPTIONS)
    assert json.loads((tmp_path / "risk.json").read_text())["label_basis"] == "outcomes"


def test_journey_train_evaluate_and_analyze_with_site_model(cli, cohort_path, tmp_path):
    model_directory, report_directory = tmp_path / "model", tmp_path / "report"
    recipe = "jirapatnakul-logistic"
    cli(
        "train",
        cohort_path,
        "--out",
        model_directory,
        "--labels",
        "outcomes",
        "--recipe",
        recipe,
        *OPTIONS,
    )
    assert "Outcomes" in (model_directory / "card.md").read_text()

    cli(
        "evaluate",
        cohort_path,
        "--model",
        model_directory,
        "--out",
        report_directory,
        "--no-finder",
        *OPTIONS,
    )
    figures = json.loads((report_directory / "figures.json").read_text())
    assert "Nested cross-validation" in figures["method"]
    scores = figures["risk"]["all"]["scores"]
    assert scores["probability"]["auc"]["value"] > 0.95 > scores["diameter"]["auc"]["value"]
    page = (report_directory / "report.html").read_text()
    assert "<svg" in page and "src=" not in page

    images = make_ct_series()
    ct_directory = save_datasets([*images, make_annotation_sr(images)], tmp_path / "ct")
    findings = cli.analyze(tmp_path / "out", ct_directory, "--model", model_directory)
    assert findings["label_basis"] == "outcomes"
    assert findings["models"]["risk"].startswith(recipe)
