"""The data directory that release 0.3.0 wrote keeps its signatures and its holds."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import delete, select

from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import EventRecord, Job, Patient, Result, ReviewItem, Study, User
from agent.jobs.queue import request_analysis
from agent.pipeline.content_hash import compute_signature_digest
from agent.reporting.text.reason_messages import REASON_MESSAGES, TERMS
from agent.screening.review.service import ReviewService
from tests.support.screening.released_data import (
    assert_recorded_api_responses,
    copy_to_postgresql,
    unpack_release_0_3_0,
)
from tests.support.web_client import add_users, create_signed_in_client

SETTINGS = {
    "analysis": {"hold_for_review": True},
    "pacs": {"outputs": ["sr"], "roles": ["sender", "destination"]},
}
SIGNED_CASES = {"SIGNED", "FLEISCHNER", "CORRECTED", "GROWING", "REFUSED"}
UNSIGNED_CASES = {"HELD", "SUPERSEDED"}


@pytest.fixture
def recorded(node):
    return unpack_release_0_3_0(node)


def get_cases(node, condition):
    return set(node.query_rows(select(Patient.external_id).join(Study).where(condition)))


def get_held_cases(node):
    return get_cases(node, Study.id.in_(select(Job.study_id).filter_by(state="held")))


def get_delivery_states(node):
    return node.query_rows(select(Job.state).filter_by(kind="delivery").order_by(Job.id))


def rebuild_case_findings(node, cases):
    with node.context.database.write() as session:
        query = select(Study).join(Patient).where(Patient.external_id.in_(cases))
        for study in session.scalars(query).all():
            request_analysis(node.context.config, study, "rejudge", send=True)
    node.wait_until_idle()


def replace_report_heading(recorded, patient_id, old_heading, new_heading):
    (study,) = recorded["api"][f"/api/v1/patients/{patient_id}"]["studies"]
    for findings in (study["findings"], recorded["api"][f"/api/v1/studies/{study['study_uid']}"]):
        findings["report"] = findings["report"].replace(old_heading, new_heading)


def assert_digests_name_signed_revisions(node):
    events = node.query_rows(select(EventRecord).filter_by(kind="release"))
    revisions = map(
        FINDINGS_SCHEMA.load, node.query_rows(select(Result.findings).filter_by(is_signed=True))
    )
    assert len(events) == 8
    assert {event.payload.findings_digest for event in events} == set(
        map(compute_signature_digest, revisions)
    )


def test_migrated_data_gives_the_same_api_responses(node, recorded):
    """Apart from two faults of 0.3.0: a signed report was provisional, and a patient discharged."""
    replace_report_heading(recorded, 2, "(provisional)", "(final)")
    replace_report_heading(recorded, 8, "No advice", "Advice depends on an unconfirmed finding")
    recorded["api"]["/api/v1/patients/8"] |= {
        "status": "Due soon",
        "task": "A radiologist must decide whether follow-up is needed",
        "attention": "unconfirmed",
        "exit_reason": None,
    }
    recorded_items = recorded["api"].pop("/api/v1/attention")["items"]
    assert_recorded_api_responses(node.configure(**SETTINGS).context, recorded)
    expected_kinds = [*(item["kind"] for item in recorded_items), "unconfirmed"]
    assert sorted(node.query_rows(select(ReviewItem.kind))) == sorted(expected_kinds)
    assert get_held_cases(node) == UNSIGNED_CASES


def test_migration_recomputes_every_digest(node, recorded):
    assert_digests_name_signed_revisions(node.configure(**SETTINGS))


def test_migration_in_postgresql_recomputes_every_digest(node, recorded, postgres):
    copy_to_postgresql(node, url := postgres.create_database(), "0003")
    assert_digests_name_signed_revisions(node.configure(database_url=url, **SETTINGS))


def test_migration_keeps_signature_that_awaited_its_revision(node, recorded):
    connection = sqlite3.connect(node.directory / "data" / "ledger.sqlite")
    with closing(connection), connection:
        connection.execute("DELETE FROM results WHERE study_id = 1 AND released")
        (stored,) = connection.execute(
            "SELECT findings FROM results WHERE study_id = 1 ORDER BY revision DESC"
        ).fetchone()
        connection.execute("UPDATE studies SET findings = ?, signed = 0 WHERE id = 1", [stored])
    (event,) = node.configure().query_rows(
        select(EventRecord).filter_by(kind="release", study_id=1)
    )
    assert event.payload.findings_digest == compute_signature_digest(FINDINGS_SCHEMA.load(stored))


def test_findings_rebuild_with_reworded_messages_keeps_signatures_and_holds(
    node, recorded, monkeypatch
):
    for catalogue in (REASON_MESSAGES, TERMS):
        for key, text in catalogue.items():
            monkeypatch.setitem(catalogue, key, f"Reworded {text}")
    node.start(**SETTINGS)
    delivery_states = get_delivery_states(node)
    rebuild_case_findings(node, SIGNED_CASES | UNSIGNED_CASES)
    assert get_cases(node, ~Study.signed) == get_held_cases(node) == UNSIGNED_CASES
    assert get_delivery_states(node) == delivery_states
    assert node.pacs.store_requests == []


def test_signature_does_not_release_advice_that_the_signed_report_lacked(node, recorded):
    rebuild_case_findings(node.start(**SETTINGS), {"UNDECIDED"})
    assert "UNDECIDED" in get_cases(node, ~Study.signed) & get_held_cases(node)
    assert node.pacs.store_requests == []


def test_superseded_signature_applies_again_when_correction_is_undone(node, recorded):
    node.start(**SETTINGS)
    with node.context.database.write() as session:
        study = session.scalars(
            select(Study).join(Patient).filter_by(external_id="SUPERSEDED")
        ).one()
        query = select(EventRecord.id).filter_by(study_id=study.id, kind="nodule_interpretation")
        ReviewService(session, node.context.config, study, "radiologist").revert_decision(
            session.scalar(query)
        )
    node.wait_until_idle()
    assert "SUPERSEDED" in get_cases(node, Study.signed)


def test_migrated_data_shows_every_study_page(node, recorded):
    with node.configure(**SETTINGS).context.database.write() as session:
        session.execute(delete(User))
    add_users(node.context)
    client = create_signed_in_client(node.context, "radiologist")
    study_ids = node.query_rows(select(Study.id))
    assert {client.get(f"/studies/{study_id}").status_code for study_id in study_ids} == {200}
