"""The operator's commands for results that wait, and changes of the configuration."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import AuditRecord, PeerState, Result
from agent.demo.archive import LOOPBACK
from agent.operations.retention import purge_expired
from agent.operations.status import read_status
from agent.runtime import clock
from tests.integration.operations.helpers import (
    PRIOR_LESIONS,
    analyze_study_with_prior,
    get_delivery_states,
    get_problem_text,
    send_annotated_study,
)
from tests.support.scenarios import analyze_annotated_study

HL7_SETTINGS = {"destinations": [{"name": "RIS", "host": LOOPBACK, "port": 2575}]}
OLD_PEER = {"ae_title": "OLD", "host": LOOPBACK, "roles": ["archive", "destination"]}
OTHER_PEER = {"ae_title": "OTHER", "host": LOOPBACK, "roles": ["destination"]}
RENAMED_PEER = {"roles": ["sender", "destination"], "outputs": ["sr"]}


def test_reprocess_adds_new_outputs_to_existing_revision(node, cli):
    analyze_annotated_study(node.start(pacs={"outputs": ["sr"]}), PRIOR_LESIONS, days_ago=100)
    node.restart(pacs={"outputs": ["sr", "gsps", "pdf"]}, hl7=HL7_SETTINGS)
    cli("reprocess", 1, "--send", *node.config_option)
    node.wait_until_idle()
    assert sorted(dataset.Modality for dataset in node.pacs.objects.values()) == ["DOC", "PR", "SR"]
    assert len(node.peers["RIS"].hl7_messages) == len(node.query_rows(select(Result))) == 1


def test_reprocess_all_retrieves_no_purged_study(node, cli):
    _, images = node.start_from_snapshot(analyze_study_with_prior)
    (before,) = node.wait_for_findings(images).nodules
    clock.set_time(clock.get_datetime() + timedelta(40))
    purge_expired(node.context)
    retrievals = select(AuditRecord.id).filter_by(action="fetched")
    retrievals_before = node.query_rows(retrievals)
    assert "1 study" in cli("reprocess", "--all", *node.config_option)
    (after,) = node.wait_for_findings(images).nodules
    assert (after.change, after.measurement) == ("growing", before.measurement)
    assert node.query_rows(retrievals) == retrievals_before
    assert node.get_study(images).purged_at


def test_resend_repeats_same_objects_to_named_destination_only(node, cli, analyzed_study):
    expected_uids = set(node.pacs.objects)
    del node.pacs.objects[node.get_results(analyzed_study)[0].SOPInstanceUID]
    node.restart(hl7=HL7_SETTINGS)
    cli("resend", 1, "--to", "PACS", *node.config_option)
    node.wait_until_idle()
    assert set(node.pacs.objects) == expected_uids
    assert node.peers["RIS"].hl7_messages == []
    assert get_delivery_states(node) == ["sent"] * 4


def analyze_two_studies_for_unreachable_peer(node):
    node.peers["OLD"].is_reachable = False
    studies = [send_annotated_study(node, PatientID=name, AccessionNumber=name) for name in "AB"]
    node.wait_until_idle(delivered=False)
    return studies


@pytest.fixture
def waiting_studies(node):
    """Two studies, with accession numbers A and B, whose results wait for OLD."""
    settings = {"pacs": {"roles": ["sender"]}, "peers": [OLD_PEER]}
    return node.start_from_snapshot(analyze_two_studies_for_unreachable_peer, **settings)


def test_jobs_reports_why_result_waits(node, cli, waiting_studies):
    output = cli("jobs", "--accession", "a", *node.config_option)
    assert "waits for OLD: OLD cannot be reached" in output


def test_jobs_reports_unknown_accession_number(node, cli, waiting_studies):
    output = cli("jobs", "--accession", "C", *node.config_option, fails=True)
    assert "has reached the node" in output


def test_startup_reports_results_for_removed_destination(node, caplog, waiting_studies):
    node.restart(pacs=RENAMED_PEER)
    expected = "Results of 2 studies wait for OLD, which is no longer a destination"
    assert expected in caplog.text
    (problem,) = read_status(node.context).problems
    assert expected in problem


def test_startup_deletes_state_of_removed_peer(node, waiting_studies):
    query = select(PeerState).filter_by(ae_title="OLD")
    assert node.query_rows(query)
    assert node.restart(pacs=RENAMED_PEER).query_rows(query) == []


@pytest.fixture
def redirected_and_dropped_studies(node, cli, waiting_studies):
    node.restart(pacs=RENAMED_PEER)
    cli("drop", "OLD", 2, *node.config_option)
    cli("redirect", "OLD", "PACS", *node.config_option)
    node.run_due_tasks()
    return waiting_studies


def test_redirect_delivers_only_results_that_were_not_dropped(node, redirected_and_dropped_studies):
    redirected, dropped = redirected_and_dropped_studies
    assert (len(node.get_results(redirected)), len(node.get_results(dropped))) == (1, 0)


def test_redirect_and_drop_leave_nothing_waiting(node, cli, redirected_and_dropped_studies):
    assert node.is_idle()
    assert get_delivery_states(node, destination="OLD") == ["dropped"] * 8
    assert get_delivery_states(node, destination="PACS") == ["sent"]
    assert get_problem_text(node) == ""
    assert "nothing waits for OLD" in cli("drop", "OLD", *node.config_option, fails=True)


def test_jobs_shows_timeline_of_dropped_result(node, cli, redirected_and_dropped_studies):
    output = cli("jobs", "--accession", "B", *node.config_option)
    for expected in ("not queued for PACS", "dropped for OLD", "first object came"):
        assert expected in output


@pytest.fixture
def held_study(node):
    settings = {"analysis": {"hold_for_review": True}, "peers": [OTHER_PEER]}
    return node.start_from_snapshot(analyze_annotated_study, **settings)


def run_outbox_commands(node, cli):
    for command in (("resend", 1), ("redirect", "OTHER", "PACS"), ("drop", "PACS"), ("resend", 1)):
        cli(*command, *node.config_option)
        node.wait_until_idle()


def test_outbox_commands_never_send_held_result(node, cli, held_study):
    run_outbox_commands(node, cli)
    assert node.pacs.store_requests == node.peers["OTHER"].store_requests == []
    assert "until a radiologist signs" in cli("jobs", "--accession", "#1", *node.config_option)


def test_status_reports_held_results_after_hold_is_turned_off(node, held_study):
    assert "hold for review is off" in get_problem_text(node.restart())


def test_resend_releases_held_result_after_hold_is_turned_off(node, cli, held_study):
    run_outbox_commands(node, cli)
    assert node.restart().get_results(held_study) == []
    cli("resend", 1, *node.config_option)
    node.wait_until_idle()
    assert len(node.get_results(held_study)) == 1
