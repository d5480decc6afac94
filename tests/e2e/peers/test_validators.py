"""A signed revision, as dciodvfy, DCMTK and PixelMed read it."""

import re
import subprocess
from pathlib import Path

import pytest

from agent.demo.phantom import Lesion
from agent.dicom.results.content import make_dataset
from tests.support.dicom.files import encode_file
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.environment import find_program
from tests.support.factories import UPPER, make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import sign_study

PIXELMED = "/usr/share/java/pixelmed.jar"
OUTPUTS = ["sr", "seg", "summary", "cad_sr", "rejection_note"]


def sign_requested_study(node):
    request = make_dataset(
        RequestedProcedureID="RP1", RequestedProcedureDescription="Lung screening"
    )
    node.pacs.add(make_ct_series(make_phantom([Lesion(UPPER, 7)]), 365))
    images = analyze_annotated_study(
        node, AccessionNumber="A1", RequestAttributesSequence=[request]
    )
    sign_study(node, images, "4X", True)
    *_, report, cad_report = node.get_results(images)
    (rejection_note,) = node.get_results(images, "KO")
    node.send(make_rejection_note(*images))
    node.wait_until_idle()
    withdrawal = node.get_results(images, "KO")[1]
    assert withdrawal.ConceptNameCodeSequence[0].CodeValue == "113037"
    return {
        "sr": report,
        "cad_sr": cad_report,
        "rejection_note": rejection_note,
        "withdrawal": withdrawal,
    }


@pytest.fixture
def results(node):
    return node.start_from_snapshot(sign_requested_study, pacs={"outputs": OUTPUTS})


def test_sr_references_the_request(results):
    assert results["sr"].ReferencedRequestSequence[0].RequestedProcedureID == "RP1"


def test_sr_gives_each_model_its_own_device_uid(results):
    equipment = results["sr"].ContributingEquipmentSequence
    assert len({item.DeviceUID for item in equipment}) == len(equipment) == 4


def test_cad_sr_reports_successful_detection_and_annotation_source(results):
    assert get_sr_values(results["cad_sr"], "Summary of Detections") == ["111222"]
    assert get_sr_values(results["cad_sr"], "Summary of Analyses") == ["111222"]
    (description,) = get_sr_values(results["cad_sr"], "Selected Region Description")
    assert description.startswith("Marked by a reader")


def test_cad_sr_says_that_detection_was_not_attempted_with_the_detector_off(node):
    node.start(pacs={"outputs": ["cad_sr"]}, analysis={"finder": False})
    (cad_report,) = node.get_results(analyze_annotated_study(node))
    assert get_sr_values(cad_report, "Summary of Detections") == ["111225"]


@pytest.mark.parametrize(
    ("program", "package"), [("dciodvfy", "dicom3tools"), ("dsrdump", "DCMTK")]
)
def test_validator_accepts_the_signed_revision(results, tmp_path, program, package):
    for name, dataset in results.items():
        (path := tmp_path / f"{name}.dcm").write_bytes(encode_file(dataset))
        command = [find_program(program, package), path]
        messages = subprocess.run(command, capture_output=True, text=True).stderr
        assert not re.findall("^(?:Error|E:|F:).*", messages, re.M), name


def find_volumetric_group(item, position="1"):
    """Return the position, such as 1.8.6, of the content item that holds a Referenced Segment."""
    for number, child in enumerate(item.get("ContentSequence", ()), 1):
        names = [code.CodeMeaning for code in child.get("ConceptNameCodeSequence", ())]
        if names == ["Referenced Segment"]:
            return position
        if found := find_volumetric_group(child, f"{position}.{number}"):
            return found
    return None


@pytest.mark.parametrize("name", ["sr", "rejection_note", "withdrawal"])
def test_pixelmed_accepts_the_signed_revision(results, tmp_path, name):
    if not Path(PIXELMED).exists():
        pytest.skip("needs PixelMed")
    (path := tmp_path / f"{name}.dcm").write_bytes(encode_file(results[name]))
    command = [
        find_program("java", "Java"),
        *(f"-Djdk.xml.xpath{limit}Limit=0" for limit in ("TotalOp", "ExprOp", "ExprGrp")),
        # The run is too short for the optimizing compiler to repay its time.
        *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
        *("-cp", PIXELMED, "com.pixelmed.validate.DicomSRValidator", path),
    ]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "Root Template Validation Complete" in output
    errors = [line for line in output.splitlines() if line.startswith("Error")]
    # Once one group is planar, PixelMed holds the volumetric one to TID 1410 as well.
    position = find_volumetric_group(results["sr"])
    false_error = (
        rf"Error: Template 1410 .*\[Row [57]\] .* within {position}: .*Missing conditional"
    )
    assert [line for line in errors if not re.match(false_error, line)] == []
