"""The commands that train networks, for a few steps on tiny cohorts."""

import csv

import numpy as np
import pytest

from agent.cohorts.images import write_image
from agent.cohorts.patient_lists import PatientList
from cadcore.detection import detector as detection_detector
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.models import OUTCOME_NETWORK_FILE, Models, load_models
from cadcore.training.folds import hash_patient_id
from tests.support.factories import UPPER, make_phantom, make_sphere, make_volume


@pytest.fixture(autouse=True)
def _torch():
    pytest.importorskip("torch", reason="needs the training extra")


@pytest.fixture(scope="module")
def nodule_volume():
    return make_sphere(9, slice_mm=2)


@pytest.fixture
def cohort_path(tmp_path, nodule_volume):
    """A table of the patients 0, 1 and 2, each with the same nodule and its mask."""
    mask = Volume((nodule_volume.voxels > -400).astype(np.uint8), nodule_volume.grid)
    write_image(nodule_volume, tmp_path / "nodule.nrrd")
    write_image(mask, tmp_path / "mask.nrrd")
    rows = [f"{index},{index},nodule.nrrd,0,0,0,mask.nrrd" for index in range(3)]
    path = tmp_path / "cohort.csv"
    path.write_text("\n".join(["nodule_id,patient_id,image,x,y,z,mask", *rows]))
    return path


@pytest.fixture
def _small_detector_batches(monkeypatch):
    from cadcore.training.detector import training

    # An untrained candidate generator proposes nothing at the product's threshold.
    monkeypatch.setattr(detection_detector, "_MIN_CANDIDATE_LOGIT", -20)
    for name, batch_size in {
        "PATCH_BATCH_SIZE": 3,
        "CANDIDATE_BATCH_SIZE": 6,
        "MASS_BATCH_SIZE": 1,
    }.items():
        monkeypatch.setattr(training, name, batch_size)


@pytest.fixture
def _small_fine_tuning_batches(monkeypatch):
    monkeypatch.setattr("cadcore.training.nodule_classifier.fine_tuning.BATCH_SIZE", 4)


def write_nodule(directory, name, volume):
    write_image(volume, directory / f"{name}.mha")
    mask = Volume((volume.voxels > -400).astype(np.uint8), volume.grid)
    write_image(mask, directory / f"{name}-mask.nrrd")


def test_train_segmenter_is_reproducible(cli, tmp_path, monkeypatch, cohort_path):
    monkeypatch.setattr("cadcore.training.segmenter.training.BATCH_SIZE", 2)

    def train_segmenter(output_directory):
        cli("train-segmenter", cohort_path, "--out", output_directory, "--steps", 2)
        return (output_directory / "segmenter.onnx").read_bytes()

    assert train_segmenter(tmp_path / "first") == train_segmenter(tmp_path / "second")


@pytest.mark.usefixtures("_small_detector_batches")
def test_train_finder_writes_usable_detector_without_held_out_patient(
    cli, tmp_path, cohort_path, nodule_volume
):
    write_image(make_volume(make_phantom()), tmp_path / "chest.nrrd")
    row = "a,p,chest.nrrd,{},{},{}".format(*make_phantom().to_scan_position(UPPER))
    (tmp_path / "scans.csv").write_text(f"nodule_id,patient_id,image,x,y,z\n{row}")
    output_directory = tmp_path / "out"
    options = "--scans", tmp_path / "scans.csv", "--leave-out", "1", "--steps", 2
    cli("train-finder", cohort_path, *options, "--out", output_directory)
    assert all((output_directory / name).exists() for name in detection_detector.DETECTOR_FILES)
    models = load_models(output_directory)
    assert hash_patient_id("p") in PatientList(models.detector_patients)
    assert hash_patient_id("1") not in PatientList(models.detector_patients)
    lung_mask = Volume(np.ones(nodule_volume.grid.shape, bool), nodule_volume.grid)
    assert models.detector.detect(nodule_volume, lung_mask).candidates


@pytest.mark.usefixtures("_small_detector_batches")
def test_train_finder_can_train_only_candidate_classifier(cli, tmp_path, cohort_path):
    cli("train-finder", cohort_path, "--only-judge", "--out", tmp_path / "out", "--steps", 2)
    assert [path.name for path in (tmp_path / "out").glob("*.onnx")] == ["judge.onnx"]


def test_train_clicks_writes_usable_nodule_classifier(
    cli, tmp_path, monkeypatch, cohort_path, nodule_volume
):
    from cadcore.training.nodule_classifier import samples

    monkeypatch.setattr(samples, "_VESSELS_PER_SCAN", 4)
    monkeypatch.setattr(samples, "_EDGE_POINTS_PER_SCAN", 4)
    write_image(make_volume(make_phantom(())), tmp_path / "chest.nrrd")
    options = "--scan", tmp_path / "chest.nrrd", "--out", tmp_path / "out", "--steps", 3
    cli("train-clicks", cohort_path, *options)
    models = load_models(tmp_path / "out")
    assert models.identity["clicks"] != load_models().identity["clicks"]
    assert models.point_segmenter.segment_at(nodule_volume, (0, 0, 0)).is_nodule


@pytest.mark.usefixtures("_small_fine_tuning_batches")
def test_network_recipe_never_scores_a_patient_with_a_network_that_learned_from_them(
    cli, tmp_path, monkeypatch
):
    from agent.cohorts import fine_tuning
    from cadcore.training.folds import assign_patient_folds

    monkeypatch.setattr("cadcore.training.risk_trainer.MIN_PATIENTS_PER_CLASS", 5)
    rows = []
    for index in range(20):
        write_nodule(tmp_path, index, make_sphere(5 + 5 * (index % 2) + index / 8, slice_mm=2))
        rows.append(f"{index},{index},{index}.mha,0,0,0,{index}-mask.nrrd,{index % 2}")
    cohort_path, output_directory = tmp_path / "labelled.csv", tmp_path / "out"
    cohort_path.write_text("\n".join(["nodule_id,patient_id,image,x,y,z,mask,label", *rows]))
    folds, fitted_folds = assign_patient_folds(map(str, range(20))), []
    fit_network = fine_tuning.FineTuner.fit_network

    def fit_first_network_only(self, indices, path, *options):
        """Export once, because that takes most of the time."""
        fitted_folds.append((path.stem, set(folds[indices])))
        if len(fitted_folds) == 1:
            fit_network(self, indices, tmp_path / "fitted.onnx", *options)
        path.write_bytes((tmp_path / "fitted.onnx").read_bytes())

    monkeypatch.setattr(fine_tuning.FineTuner, "fit_network", fit_first_network_only)
    options = "--recipe", "network", "--labels", "outcomes", "--steps", 2, "--use-masks"
    cli("train", cohort_path, *options, "--out", output_directory)
    assert len(fitted_folds) == 16
    for name, used_folds in fitted_folds:
        assert used_folds == {fold for fold in folds if str(fold) not in name}
    options = "--model", output_directory, "--use-masks", "--out", tmp_path / "scores.csv"
    cli("score", cohort_path, *options)
    with (tmp_path / "scores.csv").open() as file:
        probabilities = np.array([float(row["probability"]) for row in csv.DictReader(file)])
    assert probabilities[1::2].mean() > probabilities[::2].mean()
    (output_directory / OUTCOME_NETWORK_FILE).unlink()
    with pytest.raises(InputError, match=OUTCOME_NETWORK_FILE):
        _ = Models(output_directory).outcome_network
