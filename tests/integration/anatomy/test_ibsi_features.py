"""Features against the reference values of the Image Biomarker Standardisation Initiative."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk

from agent.cohorts.images import load_image
from cadcore.features import intensity, morphology
from cadcore.features.catalogue import FAMILIES
from cadcore.features.matrices import TextureRegion
from cadcore.features.texture import cooccurrence, grey_tone, laws, runs_and_zones

IBSI_FEATURE_NAMES = sorted(
    {feature.name for family in FAMILIES for feature in family.features if feature.ibsi}
)
AGGREGATION = {"cm": "_3D_comb", "rlm": "_3D_comb", "szm": "_3D", "ngt": "_3D"}


@pytest.fixture(scope="module")
def digital_phantom(data):
    image, mask = (
        load_image(data / "ibsi" / f"digital_phantom{suffix}.nii.gz") for suffix in ("", "_mask")
    )
    levels, inside, spacing = image.voxels.astype(np.uint8), mask.voxels > 0, image.grid.spacing
    voxels = TextureRegion(levels, inside)
    families = [
        (intensity.STATISTICS, intensity.compute_statistics(levels[inside])),
        (intensity.HISTOGRAM, intensity.compute_histogram_features(levels[inside])),
        (cooccurrence.FEATURES, cooccurrence.compute_cooccurrence_features(voxels.compute_glcm())),
        (runs_and_zones.RUNS.features, runs_and_zones.compute_run_features(voxels)),
        (runs_and_zones.ZONES.features, runs_and_zones.compute_zone_features(voxels)),
        (grey_tone.FEATURES, grey_tone.compute_grey_tone_features(voxels)),
        (
            morphology.IBSI_FEATURES,
            morphology.compute_ibsi_morphology(inside, spacing)[0],
        ),
    ]
    with (data / "ibsi" / "digital_phantom_reference.csv").open(encoding="utf-8-sig") as table:
        references = {row["tag"]: row for row in csv.DictReader(table)}
    return {
        feature.name: value
        for features, row in families
        for feature, value in zip(features, row, strict=True)
    }, references


@pytest.mark.parametrize("name", IBSI_FEATURE_NAMES)
def test_feature_matches_ibsi_digital_phantom(digital_phantom, name):
    computed, references = digital_phantom
    row = references[name + AGGREGATION.get(name.split("_")[0], "")]
    # IBSI gives three significant digits, and compares values rounded to them.
    assert (
        abs(float(f"{computed[name]:.3g}") - float(row["reference value"]))
        <= float(row["tolerance"]) + 1e-12
    )


@pytest.mark.parametrize(
    ("name", "kernels", "mode"),
    [("impulse", "E5L5S5", "constant"), ("checkerboard", "E3W5R5", "symmetric")],
)
def test_laws_responses_match_ibsi(data, name, kernels, mode, monkeypatch):
    monkeypatch.setitem(
        laws.KERNELS, "E", (0, -1, 0, 1, 0) if kernels[1] == "3" else laws.KERNELS["E"]
    )
    image, reference = (
        sitk.GetArrayFromImage(sitk.ReadImage(data / "ibsi" / "laws" / f"{stem}.nii.gz"))
        for stem in (name, f"{name}_{kernels}")
    )
    along_z_y_x = tuple(list(laws.KERNELS).index(letter) for letter in kernels[4::-2])
    responses = laws.compute_responses(image, np.ones(image.shape, bool), mode).reshape(5, 5, 5, -1)
    np.testing.assert_allclose(responses[along_z_y_x], reference.ravel(), atol=1e-3)
