"""Every writer reports an opacity by its position and extent, and gives it no nodule's values."""

import html
from dataclasses import replace
from typing import get_args

import pydicom
import pytest

from agent.config import Output
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import Study
from agent.db.studies import load_findings
from agent.pipeline.analysis.render import render_revision
from agent.pipeline.analysis.request_builder import build_render_request
from cadcore.reasons import make_reason
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.peers.hl7 import get_fields
from tests.support.screening.actions import extract_pdf_text
from tests.support.web_client import add_users, create_signed_in_client

OPACITY_CODE = "112033"
NODULE_VALUES = ("Volume", "Diameter", "Probability of cancer")


@pytest.fixture
def opacity_study(node, analyzed_study):
    """Replace the only nodule of study 1 with an opacity."""
    with node.context.database.write() as session:
        study = session.get(Study, 1)
        findings = load_findings(study)
        (nodule,) = findings.nodules
        opacity = nodule.replace(
            **dict.fromkeys(("risk", "triage", "lung_rads", "recommendation")),
            is_opacity=True,
            source="finder",
            confirmed=False,
            outline_confidence=0,
            reasons=(make_reason("opacity_not_segmented"),),
            history=[timepoint.replace(probability=None) for timepoint in nodule.history],
        )
        cleared = dict.fromkeys(("provisional", "with_detections", "exam_probability"))
        study.findings = FINDINGS_SCHEMA.dump(findings.replace(nodules=(opacity,), **cleared))


def test_dicom_and_hl7_give_opacity_only_its_extent(node, opacity_study):
    with node.context.database.read() as session:
        request = build_render_request(node.context, session, session.get(Study, 1))
    rendered = render_revision(replace(request, outputs=[get_args(Output), ["sr"]], previous=None))
    paths = {payload.name: payload.path for payload in rendered.payloads}
    assert {"summary", "capture-1", "gsps"} <= paths.keys()
    for name in ("sr", "sr_planar", "cad_sr"):
        report = pydicom.dcmread(paths[name])
        assert report.CompletionFlag == "PARTIAL"
        assert not any(get_sr_values(report, meaning) for meaning in NODULE_VALUES)
    report = pydicom.dcmread(paths["sr"])
    assert set(get_sr_values(report, "Finding")) == {OPACITY_CODE}
    assert len(get_sr_values(report, "Long axis")) == 1
    (segment,) = pydicom.dcmread(paths["seg"]).SegmentSequence
    assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == OPACITY_CODE
    rows = get_fields(paths["oru"].read_bytes().decode(), "OBX")
    names = {row[3].split("^")[1] for row in rows if row[4] == "1"}
    assert {"Finding", "Long axis"} <= names and names.isdisjoint(NODULE_VALUES)


def test_fhir_pdf_and_study_page_give_opacity_only_its_extent(node, opacity_study):
    add_users(node.context)
    client = create_signed_in_client(node.context, "radiologist")
    observation = client.get("/studies/1/fhir").json()["entry"][1]["resource"]
    assert observation["code"]["coding"][0]["code"] == OPACITY_CODE
    quantities = [part for part in observation["component"] if "valueQuantity" in part]
    assert [part["code"]["text"] for part in quantities] == ["Long axis"]
    for text in (
        extract_pdf_text(client.get("/patients/1/pdf").content),
        html.unescape(client.get("/studies/1").text),
    ):
        assert "could not be outlined" in text and "mm³" not in text
