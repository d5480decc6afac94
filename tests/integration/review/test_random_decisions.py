"""After any sequence of decisions all outputs agree, and undoing them restores the start."""

import html
import random

from sqlalchemy import select

from agent.db.models import EventRecord
from agent.db.studies import load_findings
from agent.demo.phantom import Lesion
from agent.reporting.text.report import format_report
from tests.integration.review.helpers import (
    EMPTY_LUNG,
    Radiologist,
    get_latest_report,
    get_patient,
    get_reading_queue,
    make_position_fields,
)
from tests.support.factories import LOWER, TWO_LESIONS, UPPER
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import extract_pdf_text
from tests.support.screening.study_histories import GROWN_LESIONS, SR_ONLY


def choose_decision(rng):
    """Return the path and the fields of a form."""
    nodule = f"nodules/{rng.choice((1, 2))}"
    return rng.choice(
        [
            (nodule, {"decision": rng.choice(("reject", "treated", "accept"))}),
            (f"{nodule}/interpretation", {"long_axis_mm": 16, "short_axis_mm": 15}),
            (f"{nodule}/interpretation", {"type": "non_solid", "margin": "lobulated"}),
            (f"{nodule}/outline", {"how": rng.choice(("tighter", "looser"))}),
            (f"{nodule}/match", {"other": rng.choice((1, 2, 3)), "absent": "true"}),
            (f"{nodule}/match", {"other": rng.choice((1, 2, 3)), **make_position_fields(LOWER)}),
            ("sign", {"category": rng.choice(("2", "4A", "4X"))}),
            ("interpretation", {"coronary_calcium": "severe"}),
            ("flags", EMPTY_LUNG),
        ]
    )


def assert_outputs_agree(radiologist, studies):
    node, client = radiologist.node, radiologist.client
    for images in studies:
        report, page = (
            format_report(load_findings(node.get_study(images))),
            radiologist.get_page(images),
        )
        assert report in page
        delivered = get_latest_report(node, images).partition("Notes:")[0]
        assert delivered == report.partition("Notes:")[0]
    pdf_text = extract_pdf_text(client.get("/patients/1/pdf").content)
    assert " ".join(delivered.partition("Impression:")[2].split()) in pdf_text
    patient = get_patient(node)
    for text in (pdf_text, html.unescape(client.get("/?view=all").text), page):
        assert patient.next_action in text and str(patient.due) in text


def get_visible_state(node, studies):
    patient = get_patient(node)
    reports = [get_latest_report(node, images).splitlines() for images in studies]
    return reports, patient.next_action, patient.due, get_reading_queue(node)


def test_journey_of_random_decisions_keeps_outputs_consistent(node, request):
    node.start(**SR_ONLY)
    studies = [
        analyze_annotated_study(node, [Lesion(UPPER, 7), TWO_LESIONS[1]], 730),
        analyze_annotated_study(node, TWO_LESIONS, 365, annotated=()),
        analyze_annotated_study(node, GROWN_LESIONS, annotated=()),
    ]
    radiologist, rng = Radiologist(node), random.Random(0)
    initial_state, events = get_visible_state(node, studies), []

    def undo_event(event):
        radiologist.submit(studies[event.study_id - 1], f"undo/{event.id}")

    for _ in range(60 if request.config.getoption("--long") else 5):
        images = rng.choice(studies)
        form, fields = choose_decision(rng)
        if not radiologist.try_submit(images, form, **fields):
            events.append(node.query_rows(select(EventRecord).order_by(EventRecord.id))[-1])
        if events and rng.random() < 0.25:
            undo_event(events.pop(rng.randrange(len(events))))
        assert_outputs_agree(radiologist, studies)
    assert events
    for event in rng.sample(events, len(events)):
        undo_event(event)
    assert get_visible_state(node, studies) == initial_state
