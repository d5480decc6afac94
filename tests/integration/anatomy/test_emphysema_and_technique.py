"""Emphysema and the technique of a scan, from the pixels to the report and the export."""

import pytest
from pydicom import Dataset, dcmread

from agent.reporting.text.reason_messages import format_reason
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.anatomy.emphysema import measure_emphysema
from cadcore.anatomy.lobes import LOBE_LABELS
from cadcore.guidelines.acquisition_checks import assess_technique
from tests.integration.anatomy.helpers import (
    SCREENING,
    compute_lung_litres,
    copy_plain_scan,
    get_plain_anatomy,
)
from tests.support.dicom.offline_analysis import analyze_datasets
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.screening.actions import export_rows


@pytest.fixture(scope="module")
def emphysematous_chest():
    """The anatomy with emphysema in the right apex, and the percentage of lung that it takes."""
    scan, x, _, z = copy_plain_scan()
    is_destroyed = (scan.voxels < -780) & (scan.voxels > -920) & (x < 0) & (z > 30)
    lung_voxel_count = 1e6 * sum(compute_lung_litres(get_plain_anatomy())) / scan.grid.voxel_mm3
    scan.voxels[is_destroyed] = -985
    anatomy = segment_chest(scan, with_fissures=False).replace(
        fissures=get_plain_anatomy().fissures
    )
    return anatomy, 100 * is_destroyed.sum() / lung_voxel_count


def test_emphysema_is_graded_by_low_attenuation_fraction(emphysematous_chest):
    anatomy, expected_percent = emphysematous_chest
    emphysema = measure_emphysema(anatomy, assess_technique(SCREENING, anatomy))
    assert emphysema.regions["lungs"].laa950_percent == pytest.approx(expected_percent, abs=1)
    assert emphysema.grade == "moderate"


def test_emphysema_is_measured_by_region(emphysematous_chest):
    anatomy, _ = emphysematous_chest
    regions = measure_emphysema(anatomy, assess_technique(SCREENING, anatomy)).regions
    assert (regions["right_upper"].perc15_hu, regions["left_lung"].laa950_percent) == (-985, 0)


@pytest.mark.parametrize("change", [{"sharp_kernel": True}, {"slice_mm": 5}])
def test_emphysema_is_ungraded_with_unsuitable_technique(emphysematous_chest, change):
    anatomy, _ = emphysematous_chest
    emphysema = measure_emphysema(anatomy, assess_technique(SCREENING.replace(**change), anatomy))
    assert emphysema.grade is None and len(emphysema.ungraded_because) == 1


@pytest.mark.parametrize(
    ("change", "departure"),
    [
        ({"ctdi_vol_mgy": 3.0, "slice_mm": 2.5, "interval_mm": 2.5, "kvp": 100}, None),
        ({"ctdi_vol_mgy": None, "kvp": None}, None),
        ({"ctdi_vol_mgy": 3.1}, "CTDIvol"),
        ({"slice_mm": 3}, "thick"),
        ({"interval_mm": 1.5}, "apart"),
        ({"kvp": 80}, "voltage"),
    ],
)
def test_technique_lists_departures_from_screening_protocol(change, departure):
    reasons = assess_technique(SCREENING.replace(**change), get_plain_anatomy()).departures
    assert [departure in format_reason(reason) for reason in reasons] == (
        [True] if departure else []
    )


@pytest.fixture(scope="module")
def high_dose_results(tmp_path_factory):
    """`findings.json` and the SR of a scan with a mean CTDIvol of 3.5 mGy."""
    images, directory = make_ct_series(KVP=120), tmp_path_factory.mktemp("dose")
    for index, image in enumerate(images):
        image.CTDIvol, image.CTDIPhantomTypeCodeSequence = 3.0 + index % 2, [Dataset()]
        image.CTDIPhantomTypeCodeSequence[0].CodeValue = "113691"
    findings = analyze_datasets(
        [*images, make_annotation_sr(images)], directory, outputs=("sr", "seg")
    )
    return findings, dcmread(directory / "out" / "sr.dcm")


def test_findings_have_dose_and_voltage(high_dose_results):
    technique = high_dose_results[0]["technique"]
    assert (technique["ctdi_vol_mgy"], technique["ctdi_phantom"], technique["kvp"]) == (
        3.5,
        "body",
        120,
    )


def test_report_has_dose_and_protocol_departure(high_dose_results):
    _, report = high_dose_results
    assert get_sr_values(report, "Mean CTDIvol") == [3.5]
    assert "CTDIvol" in get_sr_values(report, "Outside the limits for screening")[0]


def test_report_has_lung_density_of_each_region(high_dose_results):
    findings, report = high_dose_results
    regions = findings["emphysema"]["regions"]
    assert set(regions) == {"lungs", "right_lung", "left_lung", *LOBE_LABELS}
    assert get_sr_values(report, "Perc15") == [region["perc15_hu"] for region in regions.values()]


def test_export_has_dose_lung_density_and_location(node):
    images = make_ct_series(CTDIvol=2.5)
    findings = node.start(pacs={"outputs": ["sr"]}).analyze(images, make_annotation_sr(images))
    (examination,), (nodule,) = export_rows(node), export_rows(node, "nodules")
    assert float(examination["ctdi_vol_mgy"]) == 2.5
    assert (
        int(examination["perc15_hu_left_lower"])
        == findings.emphysema.regions["left_lower"].perc15_hu
    )
    assert (nodule["lobe"], int(nodule["pleura_mm"])) == (
        "right_upper",
        findings.nodules[0].location.pleura_mm,
    )
