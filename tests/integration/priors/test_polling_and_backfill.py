"""Studies that no sender pushes are found in the archive."""

from datetime import datetime, time

import pytest
from sqlalchemy import select

from agent.db.models import Job, Study
from agent.operations.status import read_status
from agent.runtime import clock
from tests.support.environment import TODAY, format_days_ago
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.screening.pipeline_steps import SR_ONLY, get_latest_sr_values
from tests.support.simulation.pixels import make_tiny_series

POLL_INTERVAL_SECONDS = 300
POLLING = {"poll": {"every_seconds": POLL_INTERVAL_SECONDS}, **SR_ONLY}
BACKFILL_JOBS = select(Job).filter_by(kind="backfill")
ALL_HOURS = {"backfill": {"hours": ["00:00", "00:00"]}}


def wait_for_next_poll(node):
    node.advance(POLL_INTERVAL_SECONDS + 1)
    node.wait_until_idle()


def poll_screening_and_diagnostic_study(node):
    screening = make_ct_series()
    diagnostic = make_ct_series(PatientID="B", StudyDescription="CT chest for pneumonia")
    node.pacs.add([*screening, *diagnostic])
    wait_for_next_poll(node)
    return screening, diagnostic


def test_polling_retrieves_only_screening_studies(node):
    screening, diagnostic = node.start_from_snapshot(poll_screening_and_diagnostic_study, **POLLING)
    assert node.get_study(screening).state == "awaiting_flags"
    assert node.get_study(diagnostic) is None


def test_polling_retrieves_later_annotation(node):
    images, _ = node.start_from_snapshot(poll_screening_and_diagnostic_study, **POLLING)
    node.pacs.add([make_annotation_sr(images)])
    wait_for_next_poll(node)
    assert [nodule.source for nodule in node.wait_for_findings(images).nodules] == ["reader"]
    assert len(node.get_results(images)) == 2
    assert len(get_latest_sr_values(node, images, "Volume")) == 1


def test_polling_completes_partly_archived_study(node):
    images = make_ct_series()
    node.pacs.add(images[:35])
    assert not node.start(**POLLING).wait_for_findings(images).lungs_covered
    node.pacs.add([*images, make_annotation_sr(images)])
    wait_for_next_poll(node)
    findings = node.wait_for_findings(images)
    assert (findings.confirmed_lung_rads, findings.lungs_covered) == ("4A", True)


def request_backfill_of_old_study(node, cli):
    images, day = make_ct_series(days_ago=900), format_days_ago(900)
    node.pacs.add([*images, make_annotation_sr(images)])
    cli("backfill", "--since", day, "--until", day, *node.config_option)
    return images


@pytest.mark.parametrize("hours", [["15:00", "15:30"], ["19:00", "06:00"]])
def test_backfill_waits_outside_its_hours(node, cli, hours):
    request_backfill_of_old_study(node.start(backfill={"hours": hours}), cli)
    node.advance(60)
    assert len(node.query_rows(BACKFILL_JOBS)) == 1
    assert node.query_rows(select(Study)) == []


def test_journey_backfill_survives_restart_and_records_history_only(node, cli):
    images = request_backfill_of_old_study(node.start(), cli)
    node.stop()
    clock.set_time(datetime.combine(TODAY, time(20)))
    node.restart().wait_until(lambda: not node.query_rows(BACKFILL_JOBS))
    assert [nodule.source for nodule in node.wait_for_findings(images).nodules] == ["reader"]
    assert node.get_results(images) == []
    patient = node.get_study(images).patient
    assert patient.due is None or patient.due >= TODAY
    assert patient.exit_reason.startswith("History only")


@pytest.fixture
def failing_backfill(fast_node, cli):
    """The images of a study whose backfill has been failing for two hours."""
    fast_node.pacs.add(images := make_tiny_series(10, days_ago=900))
    fast_node.pacs.retrieve_limit, day = 0, format_days_ago(900)
    cli("backfill", "--since", day, "--until", day, *fast_node.start(**ALL_HOURS).config_option)
    fast_node.advance(7200)
    return images


def test_failing_backfill_backs_off_and_shows_its_error(fast_node, failing_backfill):
    (job,) = fast_node.query_rows(BACKFILL_JOBS)
    assert 5 < job.attempts < 15
    status = read_status(fast_node.context)
    assert status.backfill == 1
    assert "backfill" in status.jobs
    assert any("PACS sent 0 of 10 instances" in alarm.text for alarm in status.alarms)


def test_failing_backfill_completes_when_archive_recovers(fast_node, failing_backfill):
    fast_node.pacs.retrieve_limit = None
    fast_node.wait_until(lambda: not fast_node.query_rows(BACKFILL_JOBS), 3700)
    assert fast_node.wait_for_findings(failing_backfill).lung_rads == "4A"


def test_backfill_cancelled_during_search_queues_no_study(fast_node, cli):
    fast_node.pacs.add(make_tiny_series(10, days_ago=1))
    fast_node.start(**ALL_HOURS).suspend_at("query")
    cli("backfill", "--since", format_days_ago(1), *fast_node.config_option)
    fast_node.run_due_tasks()
    cli("backfill", "--cancel", *fast_node.config_option)
    fast_node.resume("query")
    assert fast_node.query_rows(BACKFILL_JOBS) == []
