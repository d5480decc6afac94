"""With `hold_for_review`, no downloaded or written document holds unsigned findings."""

import json
import re

import pytest

from tests.integration.review.helpers import Radiologist
from tests.support.factories import ONE_LESION
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import extract_pdf_text, sign_study
from tests.support.screening.study_histories import SMALL_LESION, SR_ONLY

SETTINGS = {"analysis": {"hold_for_review": True}, **SR_ONLY}
HELD_FINDINGS = re.compile(r"\b4B\b|work-up|PET|[Gg]rowing|grown")


def analyze_signed_prior_and_held_study(node):
    prior = analyze_annotated_study(node, SMALL_LESION, 365)
    sign_study(node, prior, "3")
    images = analyze_annotated_study(node, ONE_LESION)
    assert node.wait_for_findings(images).lung_rads == "4B"
    return images


@pytest.fixture
def images(node):
    return node.start_from_snapshot(analyze_signed_prior_and_held_study, **SETTINGS)


def assert_only_signed_findings(text):
    assert "Lung-RADS 3 (final)" in text and not HELD_FINDINGS.search(text)


def test_downloaded_pdf_holds_only_signed_findings(node, images):
    text = extract_pdf_text(Radiologist(node).client.get("/patients/1/pdf").content)
    assert_only_signed_findings(text)
    assert "Not released" in text


def test_report_pdf_holds_only_signed_findings(node, cli, tmp_path, images):
    cli("report", "PHANTOM-1", "--out", tmp_path / "history.pdf", *node.config_option)
    assert_only_signed_findings(extract_pdf_text((tmp_path / "history.pdf").read_bytes()))


def test_report_json_holds_only_signed_findings(node, cli, tmp_path, images):
    cli("report", "PHANTOM-1", "--out", tmp_path / "history.json", *node.config_option)
    assert_only_signed_findings(text := (tmp_path / "history.json").read_text())
    history = json.loads(text)
    assert (history["due"], history["studies"][1]["findings"]) == (None, None)


def test_report_refuses_fhir_of_held_study(node, cli, tmp_path, images):
    path = tmp_path / "report.json"
    output = cli("report", "PHANTOM-1", "--fhir", "--out", path, *node.config_option, fails=True)
    assert "study 2 is not signed" in output and not path.exists()


def test_fhir_of_signed_study_holds_no_status_from_held_study(node, images):
    assert_only_signed_findings(Radiologist(node).client.get("/studies/1/fhir").text)


def test_fhir_routes_refuse_held_study_until_signature(node, images):
    radiologist = Radiologist(node)
    headers = {"Authorization": f"Bearer {radiologist.tokens['admin']}"}
    paths = "/studies/2/fhir", f"/api/v1/studies/{images[0].StudyInstanceUID}/fhir"

    def get_status_codes():
        return [radiologist.client.get(path, headers=headers).status_code for path in paths]

    assert get_status_codes() == [409, 409]
    sign_study(node, images, "4B")
    assert get_status_codes() == [200, 200]
