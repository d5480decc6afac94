"""`cadcore.analyze_scan`, and the examples of its page in the manual."""

import re
from datetime import date, datetime

import numpy as np
import pytest
import SimpleITK as sitk

import cadcore
from agent.demo.phantom import Lesion
from agent.pipeline.offline import analyze
from cadcore.findings import Growth, Measurement, Risk
from tests.support.dicom.files import save_datasets
from tests.support.environment import TODAY
from tests.support.factories import UPPER, make_ct_series, make_phantom, make_volume
from tests.support.manual import extract_examples, read_page

EXAMPLE_POINT = (56.2, 86.4, -115.0)
GEOMETRY = {"spacing": (1, 1, 2), "origin": (0, 0, 0), "direction": np.eye(3)}
EMPTY_IMAGE = sitk.Image(32, 32, 32, sitk.sitkInt16)


def make_image(phantom=None, seed=0):
    return cadcore.to_itk_image(make_volume(phantom or make_phantom(), seed))


def make_dated_scan(year):
    return cadcore.CtScan(EMPTY_IMAGE, date(year, 1, 1))


def get_results(findings):
    return [
        (nodule.measurement, nodule.location, nodule.risk.probability, nodule.triage)
        for nodule in findings.nodules
    ]


def test_manual_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    offset = tuple(np.subtract(EXAMPLE_POINT, make_phantom().to_scan_position(UPPER)))
    sitk.WriteImage(make_image(make_phantom(table_mm=offset)), "current.nii.gz")
    sitk.WriteImage(make_image(make_phantom([Lesion(UPPER, 6)]), seed=365), "prior.nii.gz")
    namespace = {}
    for example in extract_examples("api.md", "python"):
        exec(example, namespace)
    assert capsys.readouterr().out.splitlines() == [
        "Lung-RADS 4A",
        "right upper or middle lobe solid baseline False",
        "growing 364 high_risk 2026-04-02",
    ]
    mask = sitk.ReadImage("mask.nii.gz")
    assert mask[mask.TransformPhysicalPointToIndex(EXAMPLE_POINT)] == 1
    mask_mm3 = sitk.GetArrayFromImage(mask).sum() * np.prod(mask.GetSpacing())
    assert mask_mm3 == pytest.approx(namespace["nodule"].measurement.volume_mm3, rel=0.25)


@pytest.mark.parametrize("name", ["CtScan", "Findings", "Nodule"])
def test_manual_names_only_existing_attributes(name):
    section = read_page("api.md").split(f"### `{name}`")[1].split("###")[0]
    first_cells = "".join(re.findall(r"^\|([^|]+)\|", section, re.M))
    documented = set(re.findall(r"`(\w+)`", first_cells))
    owner = getattr(cadcore, name)
    assert documented and documented <= {*dir(owner), *owner.__annotations__}
    nested = {"measurement": Measurement, "growth": Growth, "risk": Risk}
    for attribute in documented & set(nested):
        row = re.search(rf"^\| `{attribute}` \|(.*)", section, re.M)[1]
        assert set(re.findall(r"`(\w+)`", row)) <= set(nested[attribute].model_fields)


def test_analyze_scan_agrees_with_dicom_analysis(tmp_path):
    save_datasets(make_ct_series(), tmp_path / "ct")
    expected = analyze([tmp_path / "ct"], tmp_path / "out", outputs=[])
    factors = cadcore.RiskFactors(age=expected.factors.age, sex=expected.factors.sex)
    image = sitk.Maximum(make_image(), -1024)
    actual = cadcore.analyze_scan(cadcore.CtScan(image, TODAY), risk_factors=factors)
    assert actual.nodules and get_results(actual) == get_results(expected)
    assert (actual.lung_rads, actual.models) == (expected.lung_rads, expected.models)


def test_analyze_scan_ignores_axis_order_and_pixel_type():
    point = make_phantom().to_scan_position(UPPER)
    reordered = sitk.Cast(sitk.DICOMOrient(make_image(), "IRA"), sitk.sitkFloat64)
    expected, actual = (
        cadcore.analyze_scan(cadcore.CtScan(image, points=[point]), operating_point=None)
        for image in (make_image(), reordered)
    )
    assert actual.nodules and get_results(actual) == get_results(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scan": np.zeros((4, 4, 4))}, "scan holds a ndarray"),
        ({"scan": sitk.Image(8, 8, sitk.sitkInt16)}, "scan has 2 dimensions"),
        ({"scan": EMPTY_IMAGE}, "scan: .*lung"),
        ({"scan": cadcore.CtScan(EMPTY_IMAGE, points=[(1, 2)])}, r"scan.points\[0\] is \(1, 2\)"),
        ({"scan": cadcore.CtScan(EMPTY_IMAGE, "2026-01-01")}, "scan_date is '2026-01-01'"),
        ({"priors": [EMPTY_IMAGE]}, "must each be a CtScan with a scan_date"),
        ({"priors": [make_dated_scan(2027)]}, "expected a date before 2026-01-01"),
        ({"priors": [cadcore.CtScan(EMPTY_IMAGE, datetime(2026, 1, 1, 8))]}, "a date before"),
        ({"priors": [make_dated_scan(2025)] * 2}, r"priors\[1\].scan_date is 2025-01-01"),
        ({"purpose": "staging"}, "purpose is 'staging'"),
        ({"guideline": "fleischner"}, "guideline for screening is 'fleischner'"),
        ({"operating_point": "high"}, "operating_point is 'high'"),
    ],
)
def test_analyze_scan_names_the_invalid_argument(arguments, message):
    with pytest.raises(cadcore.InputError, match=message):
        cadcore.analyze_scan(**{"scan": make_dated_scan(2026)} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"voxels": np.zeros((4, 4))}, r"voxels has shape \(4, 4\)"),
        ({"voxels": np.full((4, 4, 4), np.nan)}, "not numbers"),
        ({"spacing": (1, 0, 1)}, "expected positive millimetres"),
        ({"origin": (0, 0)}, "expected 3 finite numbers"),
        ({"direction": np.ones((3, 3))}, "expected orthonormal columns"),
    ],
)
def test_from_array_names_the_invalid_argument(arguments, message):
    with pytest.raises(cadcore.InputError, match=message):
        cadcore.CtScan.from_array(**{"voxels": np.zeros((4, 4, 4))} | GEOMETRY | arguments)
