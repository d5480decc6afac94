"""With `hold_for_review`, only a signature releases a result."""

import re
from datetime import datetime

import pytest
from sqlalchemy import select

from agent.db import accounts
from agent.db.models import Result, ReviewItem
from agent.runtime import clock
from agent.screening.exports.letters import compose_letters
from agent.screening.review.service import compute_study_digest
from tests.integration.review.helpers import (
    Radiologist,
    get_latest_report,
    get_reading_queue,
    make_position_fields,
)
from tests.support.environment import TODAY, format_days_ago
from tests.support.factories import ONE_LESION, TWO_LESIONS, UPPER, make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import extract_pdf_text, record_facts, sign_study
from tests.support.screening.study_histories import GROWN_LESIONS, SMALL_LESION, SR_ONLY
from tests.support.web_client import ROUTES, add_users, create_signed_in_client, post_form

HOLD = {"analysis": {"hold_for_review": True}}


def analyze_two_held_studies(node):
    prior = analyze_annotated_study(node, TWO_LESIONS, 365, annotated=TWO_LESIONS[1:])
    return prior, analyze_annotated_study(node, GROWN_LESIONS)


@pytest.fixture
def held_study(node):
    return node.start_from_snapshot(analyze_annotated_study, TWO_LESIONS, **HOLD)


@pytest.fixture
def held_studies(node):
    return node.start_from_snapshot(analyze_two_held_studies, **HOLD, **SR_ONLY)


def assert_held_after_restart(node):
    node.restart(**HOLD).wait_until_idle()
    assert "held" in node.query_rows(select(ReviewItem.kind))
    assert node.pacs.store_requests == []


def test_hold_stops_every_payload_until_signature(node, held_study):
    add_users(node.context)
    post_form(create_signed_in_client(node.context, "coordinator"), "/patients/1/pdf")
    node.wait_until_idle()
    assert node.pacs.objects == {}
    sign_study(node, held_study, None)
    modalities = sorted(dataset.Modality for dataset in node.pacs.objects.values())
    assert modalities == ["DOC", "OT", "OT", "OT", "SEG", "SR"]
    assert node.query_rows(select(ReviewItem)) == []
    assert len(node.query_rows(select(Result))) == 2


def test_hold_is_listed_by_the_api(node, held_study):
    radiologist = Radiologist(node)
    headers = {"Authorization": f"Bearer {radiologist.tokens['admin']}"}
    items = radiologist.client.get("/api/v1/attention", headers=headers).json()["items"]
    assert [(item["kind"], item["patient"]) for item in items] == [("held", 1)]


def test_hold_stops_referrer_letter_until_signature(node, held_study):
    ((_, reason),) = compose_letters(node.context, "referrer", [1]).skipped
    assert reason == "the latest scan is not signed"
    sign_study(node.restart(**HOLD, **SR_ONLY), held_study, None)
    assert len(compose_letters(node.context, "referrer", [1]).composed) == 1


def test_hold_stops_referrer_letter_despite_imported_category(node, held_study):
    node.restart(**HOLD, **SR_ONLY)
    record_facts(node, "final-categories", lung_rads="4A", date=held_study[0].StudyDate)
    node.wait_until_idle()
    assert node.get_study(held_study).final_category == "4A"
    assert compose_letters(node.context, "referrer", [1]).composed == []


def test_held_studies_are_queued_most_urgent_first(node, held_studies):
    assert get_reading_queue(node) == [(2, "held"), (1, "held")]


def test_signature_releases_only_its_own_study(node, held_studies):
    (prior, images), radiologist = held_studies, Radiologist(node)
    radiologist.submit(prior, "sign", category="3")
    post_form(radiologist.client, "/patients/1/pdf")
    node.wait_until_idle()
    assert len(node.get_results(prior)) == 1
    assert node.get_results(images) == node.get_results(images, "DOC") == []
    radiologist.submit(images, "sign", category="4X")
    (report,) = node.get_results(images)
    assert "Lung-RADS 4X (final)" in get_latest_report(node, images)
    assert "PredecessorDocumentsSequence" not in report
    assert len(node.get_results(images, "DOC")) == 1


def test_signature_from_stale_page_releases_nothing(node, held_study):
    error_page = Radiologist(node).try_submit(held_study, "sign", category="4X", seen="stale")
    assert "have changed" in error_page
    assert node.pacs.objects == {}


def test_hold_applies_again_to_change_after_signature(node, held_study):
    radiologist = Radiologist(node.restart(**HOLD, **SR_ONLY))
    radiologist.submit(held_study, "sign", category="4X")
    record_facts(node, "risk-factors", family_history="yes")
    node.wait_until_idle()
    assert len(node.get_results(held_study)) == 1
    assert "until you sign" in radiologist.get_page(held_study)


def test_released_pdf_reveals_nothing_of_later_held_study(node):
    node.start(**HOLD, pacs={"outputs": ["sr", "pdf"]})
    prior = analyze_annotated_study(node, SMALL_LESION, 365)
    images = analyze_annotated_study(node, ONE_LESION)
    assert node.wait_for_findings(images).lung_rads == "4B"
    Radiologist(node).submit(prior, "sign", category="3")
    (document,) = node.get_results(prior, "DOC")
    text = extract_pdf_text(document.EncapsulatedDocument)
    assert "Lung-RADS 3 (final)" in text and not re.search("4B|work-up|PET|[Gg]row", text)


def test_hold_withstands_every_route_but_the_signature(node, held_study):
    tokens = add_users(node.context)
    final_category = {"patient_id": "PHANTOM-1", "lung_rads": "4A", "date": format_days_ago(0)}
    fields = {
        **final_category,
        **make_position_fields(UPPER),
        "category": "4X",
        "decision": "accept",
        "how": "looser",
        "other": 1,
        "why": "a mistake",
        "purpose": "screening",
        "day": format_days_ago(0),
        "letter": "referrer",
        "commit": "true",
        "patient": 1,
    }
    paths = [route.path for route in ROUTES if route.methods == {"POST"}]
    paths.remove("/sign-out")
    for role in accounts.ROLES:
        client = create_signed_in_client(node.context, role)
        client.headers["Authorization"] = f"Bearer {tokens[role]}"
        for path in paths:
            url = re.sub(r"{\w+}", "1", path.replace("{kind}", "final-categories"))
            if path.startswith("/api"):
                client.post(url, json=[final_category])
            elif (role, path) != ("radiologist", "/studies/{study_id}/sign"):
                digest = compute_study_digest(node.get_study(held_study))
                assert post_form(client, url, **fields, seen=digest).status_code < 500, (role, url)
            node.wait_until_idle()
    assert node.get_study(held_study).final_category == "4A"
    assert_held_after_restart(node)


def test_hold_withstands_every_command(node, cli, tmp_path, held_study):
    node.pacs.add(backfilled := make_ct_series(days_ago=3, PatientID="BACKFILLED"))
    table = tmp_path / "final.csv"
    table.write_text(f"patient_id,lung_rads,date\nPHANTOM-1,4B,{format_days_ago(0)}\n")
    for command in (
        ("import", "final-categories", table),
        ("retry", 1),
        ("reprocess", "--all", "--send"),
        ("pause", "PACS"),
        ("resume", "PACS"),
        ("backfill", "--since", format_days_ago(4), "--until", format_days_ago(0), "--send"),
    ):
        cli(*command, *node.config_option)
        node.wait_until_idle()
    clock.set_time(datetime.combine(TODAY, node.context.config.backfill.hours[0]))
    node.wait_until(lambda: node.get_study(backfilled))
    assert node.wait_for_findings(backfilled).nodules
    assert node.get_study(held_study).final_category == "4B"
    assert_held_after_restart(node)
