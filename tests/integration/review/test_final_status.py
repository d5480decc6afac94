"""Every writer gives the same answer to whether a result is final."""

import html
import re

import pytest
from PIL import ImageDraw

from agent.db.event_types import FinalCategorySet
from agent.demo.synthetic_dicom import build_annotation_sr
from agent.reporting.images.captures import render_summary_image
from agent.screening.events.service import PendingEvent, record_events
from tests.integration.review.helpers import Radiologist, get_latest_report
from tests.support.factories import UPPER, VESSEL, make_ct_series, make_phantom
from tests.support.peers.hl7 import get_fields
from tests.support.screening.actions import extract_pdf_text, review_study, sign_study
from tests.support.screening.study_histories import SR_ONLY

SETTINGS = {
    "hl7": {"destinations": [{"name": "RIS", "host": "127.0.0.1", "port": 2575}]},
    **SR_ONLY,
}
STATUS_WORD = re.compile(r"\((final|provisional)\b")


def analyze_scan(node, kind):
    images = make_ct_series()
    positions = [
        make_phantom().to_scan_position(UPPER),
        *([VESSEL] if kind == "incomplete" else []),
    ]
    annotation = build_annotation_sr(images, positions)
    if kind == "refused":
        del images[30]
    node.analyze(images, annotation)
    return images


def start_with_result(node, kind, guideline):
    images = node.start_from_snapshot(analyze_scan, kind, **SETTINGS)
    if guideline != "lung_rads":
        node.restart(guidelines={"incidental": guideline}, **SETTINGS)
        review_study(node, images, "set_purpose", "incidental")
    return images


def is_marked_final(text):
    (word,) = set(STATUS_WORD.findall(text)) or {"provisional"}
    return word == "final"


def get_oru_status(node):
    message = node.peers["RIS"].hl7_messages[-1]
    (status,) = {
        get_fields(message, "OBR")[0][25],
        *(row[11] for row in get_fields(message, "OBX")),
    }
    return status


def get_summary_text(findings):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageDraw.ImageDraw, "text", lambda _, __, text, *___: lines.append(text))
        render_summary_image(findings, None, lambda *_: None, 1)
    return " ".join(lines)


def assert_final_status_in_all_outputs(expected, radiologist, images):
    node, client = radiologist.node, radiologist.client
    findings = node.wait_for_findings(images)
    headers = {"Authorization": f"Bearer {radiologist.tokens['admin']}"}
    bundle, summary = client.get("/studies/1/fhir").json(), get_summary_text(findings)
    (fhir_status,) = {entry["resource"]["status"] for entry in bundle["entry"]}
    answers = {
        "SR": node.get_results(images)[-1].PreliminaryFlag == "FINAL",
        "text": is_marked_final(get_latest_report(node, images)),
        "HL7": get_oru_status(node) in ("F", "C"),
        "FHIR": fhir_status == "final",
        "JSON": client.get(f"/api/v1/studies/{findings.study_uid}", headers=headers).json()[
            "is_final"
        ],
        "image title": is_marked_final(summary),
        "image stamp": "revision 1, final" in summary,
        "PDF": is_marked_final(extract_pdf_text(client.get("/patients/1/pdf").content)),
        "study page": is_marked_final(html.unescape(client.get("/studies/1").text)),
    }
    assert answers == dict.fromkeys(answers, expected)


@pytest.mark.parametrize(
    ("kind", "guideline", "is_final_when_signed"),
    [
        ("complete", "lung_rads", False),
        ("complete", "fleischner", True),
        ("complete", "bts", True),
        ("incomplete", "fleischner", False),
        ("refused", "lung_rads", True),
    ],
)
def test_writers_agree_when_unsigned_signed_and_imported(
    node, kind, guideline, is_final_when_signed
):
    images, radiologist = start_with_result(node, kind, guideline), Radiologist(node)
    assert_final_status_in_all_outputs(False, radiologist, images)
    assert sign_study(node, images, None).signature
    assert_final_status_in_all_outputs(is_final_when_signed, radiologist, images)
    with node.context.database.write() as session:
        event = PendingEvent(FinalCategorySet(category="3", imported=True), study_id=1)
        record_events(session, node.context.config, [event], "coordinator")
    assert_final_status_in_all_outputs(True, radiologist, images)
    assert node.get_results(images)[-1].VerificationFlag == "UNVERIFIED"
    assert get_oru_status(node) == ("C" if is_final_when_signed else "F")


def test_writers_report_final_when_signed_with_a_category(node):
    images = start_with_result(node, "incomplete", "lung_rads")
    sign_study(node, images, "4A")
    assert_final_status_in_all_outputs(True, Radiologist(node), images)


def test_writers_report_provisional_when_signature_is_undone(node):
    images, radiologist = start_with_result(node, "complete", "fleischner"), Radiologist(node)
    sign_study(node, images, None)
    assert "Fleischner 2017 (final)" in get_latest_report(node, images)
    radiologist.undo_last_decision(images)
    assert_final_status_in_all_outputs(False, radiologist, images)
