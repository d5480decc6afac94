"""Results as ORU messages: their content, their status, and the delivery policy."""

from types import SimpleNamespace

import pytest
from sqlalchemy import select

from agent.db.event_types import FinalCategorySet
from agent.db.models import Job
from agent.demo.archive import LOOPBACK
from agent.operations.admin_commands import set_paused
from agent.operations.status import read_status
from agent.screening.events.service import PendingEvent, record_events
from tests.support.factories import TWO_LESIONS
from tests.support.peers.hl7 import get_fields, validate_message
from tests.support.scenarios import analyze_annotated_study
from tests.support.web_client import add_users, create_signed_in_client, post_form

HL7_SETTINGS = {"destinations": [{"name": "RIS", "host": LOOPBACK, "port": 2575}]}
SETTINGS = {"hl7": HL7_SETTINGS, "pacs": {"outputs": ["sr"]}}


def get_result_statuses(text):
    return {get_fields(text, "OBR")[0][25], *(fields[11] for fields in get_fields(text, "OBX"))}


def get_observation_values(text):
    """Return the values by observation name and sub-ID."""
    return {(fields[3].split("^")[1], fields[4]): fields[5] for fields in get_fields(text, "OBX")}


def analyze_and_record_two_final_categories(node):
    images = analyze_annotated_study(
        node,
        TWO_LESIONS,
        AccessionNumber="A^1",
        PatientName="Иванова|~&^小明",
        SpecificCharacterSet="ISO_IR 192",
    )
    findings = node.wait_for_findings(images)
    for category in ("3", "2"):
        with node.context.database.write() as session:
            event = PendingEvent(FinalCategorySet(category=category), study_id=1)
            record_events(session, node.context.config, [event], "radiologist")
        node.wait_until_idle()
    return images[0].StudyInstanceUID, findings


@pytest.fixture
def revisions(node):
    """The messages of an unsigned, a final and a corrected result, and the first one's findings."""
    scenario = analyze_and_record_two_final_categories
    study_uid, findings = node.start_from_snapshot(scenario, **SETTINGS)
    messages = node.peers["RIS"].hl7_messages
    assert len(messages) == 3
    return SimpleNamespace(study_uid=study_uid, findings=findings, messages=messages)


def test_oru_passes_strict_validation(revisions):
    assert all(map(validate_message, revisions.messages))


def test_oru_status_is_unsigned_then_final_then_corrected(revisions):
    assert list(map(get_result_statuses, revisions.messages)) == [{"R"}, {"F"}, {"C"}]


def test_oru_has_new_control_id_in_each_revision(revisions):
    assert len({get_fields(text, "MSH")[0][10] for text in revisions.messages}) == 3


def test_oru_escapes_delimiters_in_name_and_accession_number(revisions):
    assert get_fields(revisions.messages[0], "PID")[0][5] == "Иванова\\F\\\\R\\\\T\\^小明"
    assert get_fields(revisions.messages[0], "OBR")[0][18] == "A\\S\\1"


def test_oru_contains_complete_result_in_each_revision(revisions):
    assert len(revisions.findings.nodules) == 2
    for text, category in zip(revisions.messages, ("4A", "3", "2"), strict=True):
        values = get_observation_values(text)
        assert values["DICOM Study", ""] == revisions.study_uid
        assert f"^Lung-RADS {category}^" in values["Lung-RADS assessment", ""]
        for nodule in revisions.findings.nodules:
            assert float(values["Volume", str(nodule.number)]) == nodule.measurement.volume_mm3


def test_oru_due_date_follows_final_category(revisions):
    provisional_due_date = f"|{revisions.findings.due:%Y%m%d}|"
    assert provisional_due_date in revisions.messages[0]
    assert provisional_due_date not in revisions.messages[1]


def test_oru_is_retried_after_refusal_and_abort(node, cli, analyzed_study):
    ris = node.peers["RIS"]
    ris.refused_payloads = {"oru"}
    node.restart(hl7=HL7_SETTINGS)
    cli("resend", 1, "--to", "RIS", *node.config_option)
    node.run_due_tasks()
    assert "Results are refused: RIS refused the store" in str(read_status(node.context).problems)
    ris.refused_payloads, ris.store_limit = set(), 0
    node.wait_until(lambda: len(ris.store_requests) == 2)
    ris.store_limit = None
    node.wait_until_idle()
    assert (ris.store_requests, len(ris.hl7_messages)) == (["oru"] * 3, 1)


def test_oru_is_not_queued_in_silent_mode(node):
    images = analyze_annotated_study(node.start(node={"silent": True}, **SETTINGS))
    assert node.wait_for_findings(images).nodules
    assert node.query_rows(select(Job).filter_by(kind="delivery")) == []


@pytest.fixture
def held_study(node):
    settings = {"analysis": {"hold_for_review": True}, **SETTINGS}
    return node.start_from_snapshot(analyze_annotated_study, **settings)


def test_oru_is_held_for_review(node, held_study):
    assert node.query_rows(select(Job.state).filter_by(destination="RIS")) == ["held"]
    assert node.peers["RIS"].hl7_messages == []


def test_signed_oru_waits_until_destination_is_resumed(node, held_study):
    set_paused(node.context, "RIS", True, "it")
    add_users(node.context)
    client = create_signed_in_client(node.context, "radiologist")
    digest = client.get("/studies/1").text.split('name="seen" value="')[1].split('"')[0]
    assert post_form(client, "/studies/1/sign", seen=digest, category="4A").status_code == 303
    node.advance(60)
    assert node.get_results(held_study)
    assert (node.peers["RIS"].hl7_messages, read_status(node.context).outbox) == ([], {"RIS": 1})
    set_paused(node.context, "RIS", False, "it")
    node.wait_until_idle()
    (text,) = node.peers["RIS"].hl7_messages
    assert get_result_statuses(validate_message(text)) == {"F"}
