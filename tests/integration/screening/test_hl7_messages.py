"""Inbound HL7 messages, with the listener, the pages and the pipeline."""

import re
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import select, update

from agent.db.event_log import load_event_log
from agent.db.event_types import FinalCategorySet
from agent.db.models import EventRecord, Study
from agent.network.hl7.listener import run_mllp_listener
from agent.network.hl7.message import read_message
from agent.screening.events.service import PendingEvent, record_events
from agent.screening.hl7_handlers.dispatcher import handle_message
from agent.screening.hl7_handlers.oru import handle_report, split_reports
from agent.screening.hl7_handlers.patient_matching import MessageContext, NeedsReviewError
from tests.support.environment import TODAY
from tests.support.factories import make_ct_series
from tests.support.peers.hl7 import get_ack_codes, make_message, make_segment, send_messages
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.ehr import (
    OTHER_PERSON,
    InProcessEhr,
    MllpEhr,
    make_adt_message,
    make_order_message,
    make_pid_segment,
    make_report_message,
)
from tests.support.screening.report_texts import CATEGORIES, generate_reports
from tests.support.screening.study_histories import SR_ONLY
from tests.support.web_client import add_users, create_signed_in_client, post_form

CATEGORIES_BY_URGENCY = ["1", "2", "3", "0", "4A", "4B", "4X"]


def analyze_study_with_accession(node):
    InProcessEhr(node).enroll_patient()
    return analyze_annotated_study(node, AccessionNumber="A1")


@pytest.fixture
def ehr(node):
    return InProcessEhr(node)


@pytest.fixture
def coordinator(node, ehr):
    add_users(node.configure().context)
    ehr.enroll_patient()
    return create_signed_in_client(node.context, "coordinator")


@pytest.fixture
def images(node):
    return node.start_from_snapshot(analyze_study_with_accession, **SR_ONLY)


def test_listener_acknowledges_ignored_messages_and_refuses_invalid_merge(node):
    ehr = MllpEhr(node)
    site = node.configure(**ehr.settings).context
    messages = [
        make_adt_message(patient_id="UNKNOWN"),
        make_message("SIU^S12", make_pid_segment()),
        make_adt_message("A40"),
    ]
    with run_mllp_listener(site.config.hl7.listener, None, partial(handle_message, site)):
        assert get_ack_codes(send_messages(ehr.port, *messages)) == ["AA", "AA", "AE"]


def test_adt_update_stays_undone_when_it_is_resent(node, ehr, coordinator):
    ehr.send(adt_update := make_adt_message(name="Married^Phantom", f13="0113 496"))
    assert "Changed: name Married Phantom" in coordinator.get("/patients/1").text
    event_id = min(node.query_rows(select(EventRecord.id).filter_by(author="hl7:EHR@GENERAL")))
    response = post_form(coordinator, "/patients/1/undo", undoes=event_id, why="wrong")
    assert response.status_code == 303
    ehr.send(adt_update)
    assert ehr.get_first_patient().name == "Synthetic^Phantom"


def test_conflicting_message_is_listed_until_resolved(ehr, coordinator):
    ehr.send(
        make_adt_message(**OTHER_PERSON, f29=f"{TODAY:%Y%m%d}"),
        make_adt_message("A03", f29="20990101"),
    )
    assert "2 messages from other systems" in coordinator.get("/").text
    assert "Other^Man" in coordinator.get("/messages").text
    post_form(coordinator, "/messages/1/settle")
    assert "Other^Man" not in coordinator.get("/messages").text


def test_order_prefetches_priors_for_the_scan(node, ehr):
    node.pacs.add(prior := make_ct_series(days_ago=365))
    node.start(**SR_ONLY)
    ehr.enroll_patient()
    ehr.send(make_order_message("NW", day=TODAY))
    node.wait_until(lambda: ehr.get_first_patient().priors_due_at is None)
    assert node.get_study(prior).state == "prior"
    assert node.wait_for_findings(analyze_annotated_study(node)).nodules[0].change == "stable"


def test_report_that_is_preliminary_or_unrelated_is_ignored(node, ehr, images):
    preliminary = make_report_message("Lung-RADS 1", "P")
    ehr.send(preliminary, make_report_message("A torn meniscus", accession="KNEE"))
    assert (node.get_study(images).final_category, ehr.get_conflicts()) == (None, [])


@pytest.mark.parametrize(
    ("text", "options"),
    [("Lung-RADS 1", OTHER_PERSON), ("Lung-RADS 1", {"accession": "A2"}), ("Fine", {})],
    ids=["other person", "other accession", "no category"],
)
def test_report_that_does_not_match_waits_for_review(node, ehr, images, text, options):
    ehr.send(make_report_message(text, **options))
    assert (node.get_study(images).final_category, len(ehr.get_conflicts())) == (None, 1)


def test_report_sets_final_category(node, ehr, images):
    ehr.send(make_report_message("A^B & C\\.br\\Lung-RADS 4A"))
    assert (node.get_study(images).final_category, ehr.get_conflicts()) == ("4A", [])


def test_report_that_contradicts_final_category_waits_for_review(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 4A"), make_report_message("Lung-RADS 1"))
    assert (node.get_study(images).final_category, len(ehr.get_conflicts())) == ("4A", 1)


def test_report_correction_outlasts_resent_original(node, ehr, images):
    original = make_report_message("Lung-RADS 4A")
    ehr.send(original, make_report_message("Lung-RADS 4B", "C"), original)
    assert node.get_study(images).final_category == "4B"
    assert node.wait_for_findings(images).final.category == "4B"


def make_report_segments(lines, status="F", accession="A1"):
    observations = (make_segment("OBX", f2="TX", f5=line, f11=status) for line in lines)
    return [make_segment("OBR", f18=accession, f25=status), *observations]


def sign_in(node, role="coordinator"):
    add_users(node.context)
    return create_signed_in_client(node.context, role)


def read_confirmation_form(client):
    """Return the action and the hidden fields of the first confirmation form on the messages page."""
    page = client.get("/messages").text
    action = re.search(r'action="(/messages/\d+/confirm)"', page)[1]
    return action, dict(reversed(re.findall(r'name="(study_id|seen)" value="([^"]*)"', page)))


def test_report_below_provisional_category_waits_for_review(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 2"))
    (conflict,) = ehr.get_conflicts()
    assert node.get_study(images).final_category is None
    assert conflict.startswith("The report says 2") and conflict.endswith("has Lung-RADS 4A.")


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("Lung-RADS 4B", "C"),
        ("Lung-RADS 4A", "C"),
        ("The category is changed to 4X", "C"),
        ("The category is changed to 4X", "P"),
    ],
    ids=["drops S", "lowers", "bare addendum", "unsigned addendum"],
)
def test_later_report_waits_for_review(node, ehr, images, text, status):
    ehr.send(make_report_message("Lung-RADS 4BS"), make_report_message(text, status))
    study = node.get_study(images)
    assert (study.final_category, study.has_s, len(ehr.get_conflicts())) == ("4B", True, 1)


@pytest.mark.parametrize("accession", ["A1", ""])
def test_addendum_with_own_request_segment_is_part_of_the_report(node, ehr, images, accession):
    addendum = make_report_segments(["The category is changed to 4B."], "C", accession)
    ehr.send(
        make_message(
            "ORU^R01", make_pid_segment(), *make_report_segments(["Lung-RADS 4A."]), *addendum
        )
    )
    assert node.get_study(images).final_category is None
    assert ehr.get_conflicts() == ["The report may state several categories: 4A, 4B."]


def test_coordinator_confirms_category_on_messages_page(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 2. The category is changed to \\H\\4B\\N\\."))
    client = sign_in(node)
    assert "The category is changed to 4B." in client.get("/messages").text
    action, fields = read_confirmation_form(client)
    assert post_form(client, action, category="4B", **fields).status_code == 303
    assert (node.get_study(images).final_category, ehr.get_conflicts()) == ("4B", [])
    assert node.query_rows(select(EventRecord.author).filter_by(kind="final_category")) == [
        "coordinator"
    ]
    assert post_form(client, action, category="2", **fields).status_code == 400


def test_confirmation_from_stale_page_is_refused(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 2"))
    action, fields = read_confirmation_form(client := sign_in(node))
    ehr.send(make_report_message("Lung-RADS 4B"))
    assert post_form(client, action, category="2", **fields).status_code == 400
    assert (node.get_study(images).final_category, len(ehr.get_conflicts())) == ("4B", 1)


@pytest.mark.parametrize(("role", "expected"), [("coordinator", "4A"), ("radiologist", "2")])
def test_only_radiologist_lowers_category_that_a_radiologist_set(node, ehr, images, role, expected):
    final = PendingEvent(FinalCategorySet(category="4A"), study_id=node.get_study(images).id)
    with node.context.database.write() as session:
        record_events(session, node.context.config, [final], "radiologist")
    ehr.send(make_report_message("Lung-RADS 2"))
    action, fields = read_confirmation_form(client := sign_in(node, role))
    post_form(client, action, category="2", **fields)
    assert node.get_study(images).final_category == expected


@pytest.mark.parametrize(
    ("columns", "expected_reason"),
    [
        ({"unprocessed_annotation_count": 1}, "has an annotation that was not analysed"),
        ({"category": None, "category_with_detections": None}, "not followed by Lung-RADS"),
    ],
)
def test_report_does_not_close_finding_without_category(
    node, ehr, images, columns, expected_reason
):
    with node.context.database.write() as session:
        session.execute(update(Study).values(**columns))
    ehr.send(make_report_message("Lung-RADS 4A"))
    (conflict,) = ehr.get_conflicts()
    assert expected_reason in conflict and node.get_study(images).final_category is None


def test_report_about_other_person_cannot_be_confirmed(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 1", **OTHER_PERSON))
    page = sign_in(node).get("/messages").text
    assert "Other^Man" in page and "/confirm" not in page


def test_patient_is_on_worklist_until_report_is_resolved(node, ehr, images):
    ehr.send(make_report_message("Lung-RADS 2"))
    action, fields = read_confirmation_form(client := sign_in(node))
    post_form(client, action, category="2", **fields)
    assert 'href="/patients/1"' not in client.get("/").text
    ehr.send(make_report_message("The category is changed to 4B", "C"))
    assert 'href="/messages?patient=1"' in client.get("/").text
    assert "changed to 4B" in client.get("/messages?patient=1").text
    post_form(client, "/messages/2/settle")
    assert 'href="/patients/1"' not in client.get("/").text


# Each example is rolled back, so all of them can share one node.
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(generate_reports(), st.sampled_from(CATEGORIES), st.sampled_from(["F", "C"]))
def test_report_never_records_category_below_its_text_or_the_study(
    node, images, report, present_category, status
):
    content = make_message("ORU^R01", *make_report_segments(report.lines, status)).encode()
    (groups,) = split_reports(read_message(content))
    with node.context.database.write() as session, session.begin_nested() as savepoint:
        study = session.scalars(select(Study)).one()
        study.category = study.category_with_detections = present_category
        try:
            handle_report(
                MessageContext(session, node.context.config, "hl7:EHR", "1"), study.patient, groups
            )
        except NeedsReviewError:
            assert load_event_log(session, study.patient_id).get_final_categories() == {}
        else:
            recorded = (
                load_event_log(session, study.patient_id).get_final_categories()[study.id].category
            )
            categories = {*report.categories, present_category}
            assert recorded == max(categories, key=CATEGORIES_BY_URGENCY.index)
        savepoint.rollback()
