"""`perinode export` and `perinode report`, and a patient's history as a PDF."""

import csv
import json
import re

import openpyxl
import pytest
from fhir.resources.R4B.bundle import Bundle

from tests.support.environment import format_days_ago
from tests.support.factories import make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import extract_pdf_text, record_facts, sign_study
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.study_histories import LARGE_AND_TINY_LESIONS, SMALL_LESION, SR_ONLY
from tests.support.web_client import post_form

FORMULA_NAME = "=1+1<b>^王"


def analyze_growing_nodule(node):
    node.pacs.add(make_ct_series(make_phantom(SMALL_LESION), 365, PatientID="007"))
    images = analyze_annotated_study(node, PatientName=FORMULA_NAME, PatientID="007")
    (nodule,) = node.wait_for_findings(images).nodules
    return nodule


def record_cancer_after_negative_report(node):
    """Return the current Study Instance UID, and the cancer's nodule number."""
    node.pacs.add(make_ct_series(make_phantom(LARGE_AND_TINY_LESIONS), 365))
    lesions = LARGE_AND_TINY_LESIONS
    images = analyze_annotated_study(node, lesions, 10, annotated=lesions[::-1])
    record_facts(node, "final-categories", lung_rads="4B", date=format_days_ago(365))
    record_facts(node, "events", event="contacted", note="Rude on the phone")
    nodules = sign_study(node, images, "2").nodules
    nodule_number = max(nodules, key=lambda nodule: nodule.measurement.volume_mm3).number
    outcome = {"diagnosis": "cancer", "method": "biopsy", "date": format_days_ago(0)}
    record_facts(node, "outcomes", **outcome, nodule=str(nodule_number))
    node.wait_until_idle()
    return images[0].StudyInstanceUID, nodule_number


@pytest.fixture
def growing_nodule(node):
    return node.start_from_snapshot(analyze_growing_nodule, **SR_ONLY)


@pytest.fixture
def write_output(node, cli, tmp_path, growing_nodule):
    def write_output(file_name, *command):
        cli(*command, "--out", tmp_path / file_name, *node.config_option)
        return tmp_path / file_name

    return write_output


@pytest.fixture
def missed_cancer(node):
    return node.start_from_snapshot(record_cancer_after_negative_report, **SR_ONLY)


def get_history_text(node):
    return extract_pdf_text(PatientPageClient(node).client.get("/patients/1/pdf").content)


def test_export_by_nodules_escapes_formulas(write_output):
    path = write_output("nodules.csv", "export", "--by", "nodules")
    (row,) = csv.DictReader(path.read_text("utf-8-sig").splitlines())
    assert (row["name"], row["patient_id"], row["change"]) == (f"'{FORMULA_NAME}", "007", "growing")


def test_export_to_workbook_keeps_cell_types(write_output):
    header, row = openpyxl.load_workbook(write_output("examinations.xlsx", "export")).active.values
    cells = dict(zip(header, row, strict=True))
    assert (cells["patient_id"], cells["lung_rads"], cells["nodules"]) == ("007", "4B", 1)


def test_report_as_pdf_has_an_image_of_each_scan(write_output):
    assert write_output("history.pdf", "report", "007").read_bytes().count(b"/Subtype /Image") == 2


def test_report_as_fhir_has_the_measurements(write_output, growing_nodule):
    path = write_output("bundle.json", "report", "007", "--fhir")
    report, observation = Bundle.model_validate_json(path.read_text()).entry
    assert report.resource.result[0].reference == observation.fullUrl
    components = {component.code.text: component for component in observation.resource.component}
    assert components["Volume"].valueQuantity.value == growing_nodule.measurement.volume_mm3


def test_report_as_json_lists_every_study(write_output):
    history = json.loads(write_output("history.json", "report", "007").read_text())
    assert [study["state"] for study in history["studies"]] == ["prior", "done"]


def test_history_pdf_leads_with_the_cancer(node, missed_cancer):
    (_, nodule_number), text = missed_cancer, get_history_text(node)
    assert f"Cancer by biopsy, nodule {nodule_number}" in text
    assert re.search(r"Nodule (\d):", text)[1] == str(nodule_number)


def test_history_pdf_shows_final_and_overruled_categories(node, missed_cancer):
    text = get_history_text(node)
    assert f"{format_days_ago(365)} Lung-RADS 4B (final)" in text and "overruled" in text


def test_history_pdf_omits_contact_notes(node, missed_cancer):
    assert "Rude" not in get_history_text(node)


def test_fhir_report_states_the_cancer(node, missed_cancer):
    study_uid, _ = missed_cancer
    bundle = PatientPageClient(node).client.get(f"/api/v1/studies/{study_uid}/fhir").json()
    report = bundle["entry"][0]["resource"]
    assert report["extension"][0]["extension"][1]["valueString"].startswith("Lung cancer")


def test_history_pdf_is_filed_under_the_patient_of_the_analyzed_series(node, analyzed_study):
    foreign_image = make_ct_series(PatientID="OTHER", PatientName="Other^Person")[0]
    foreign_image.StudyInstanceUID = analyzed_study[0].StudyInstanceUID
    node.analyze([foreign_image])
    post_form(PatientPageClient(node).client, "/patients/1/pdf")
    node.wait_until_idle()
    documents = node.get_results(analyzed_study, "DOC")
    assert {document.PatientID for document in documents} == {"PHANTOM-1"}
