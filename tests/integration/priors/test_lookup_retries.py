"""A lookup, a poll or a prefetch that fails is retried, and never stops without an alarm."""

import pytest
from sqlalchemy import select, update

from agent.db.models import Job, Patient
from agent.operations.status import read_status
from agent.pipeline.priors import prefetch
from agent.runtime import clock
from tests.support.simulation.pixels import make_tiny_series

DAY_SECONDS = 86_400
POLLING = {"poll": {"every_seconds": 3600, "days": 1}}


def get_lookup_alarms(node):
    alarms = read_status(node.context).alarms
    return [alarm.text for alarm in alarms if alarm.kind.startswith("lookup")]


@pytest.fixture
def study_with_failing_prior(fast_node):
    fast_node.pacs.add(make_tiny_series(6, days_ago=365))
    fast_node.pacs.retrieve_limit = 0
    images = make_tiny_series(10)
    assert fast_node.start().analyze(images).lung_rads == "4A"
    fast_node.advance(300)
    return images


def test_failing_retrieval_raises_alarm_with_study_and_cause(fast_node, study_with_failing_prior):
    (text,) = get_lookup_alarms(fast_node)
    assert f"study {fast_node.get_study(study_with_failing_prior).id} " in text
    assert "a prior was not retrieved: PACS sent 0 of 10 instances" in text


def test_lookup_outlasts_long_failure_and_retry_revises_result(
    fast_node, cli, study_with_failing_prior
):
    fast_node.advance(DAY_SECONDS)
    assert fast_node.get_study(study_with_failing_prior).get_job("lookup").attempts < 40
    assert get_lookup_alarms(fast_node)
    fast_node.pacs.retrieve_limit = None
    cli("retry", *fast_node.config_option)
    fast_node.advance(30)
    assert "category=4B" in fast_node.get_results(study_with_failing_prior)[-1].ImageComments
    assert not get_lookup_alarms(fast_node)


def test_cancelled_lookup_ends_alarm_and_keeps_uncertain_change(
    fast_node, cli, study_with_failing_prior
):
    study_id = fast_node.get_study(study_with_failing_prior).id
    assert "Cancelled 1 lookup" in cli("retry", "--cancel", study_id, *fast_node.config_option)
    assert fast_node.wait_for_findings(study_with_failing_prior).nodules[0].change == "uncertain"
    assert not fast_node.get_study(study_with_failing_prior).has_pending_job("lookup")
    assert not get_lookup_alarms(fast_node)


@pytest.mark.parametrize("retrieve_limit", [0, 4])
def test_polled_study_that_fails_retrieval_is_analyzed_after_polled_days(fast_node, retrieve_limit):
    fast_node.pacs.add(images := make_tiny_series(10, days_ago=1))
    fast_node.pacs.retrieve_limit = retrieve_limit
    fast_node.start(**POLLING).advance(DAY_SECONDS + 3600)
    assert f"tudy {fast_node.get_study(images).id} " in get_lookup_alarms(fast_node)[0]
    fast_node.pacs.retrieve_limit = None
    fast_node.advance(3700)
    assert "category=4A" in fast_node.get_results(images)[-1].ImageComments
    assert not get_lookup_alarms(fast_node)


def test_polling_covers_days_of_an_outage(fast_node):
    fast_node.start(**POLLING).pacs.is_reachable = False
    fast_node.pacs.add(images := make_tiny_series(10))
    fast_node.advance(4 * DAY_SECONDS)
    fast_node.pacs.is_reachable = True
    assert fast_node.wait_until(lambda: fast_node.get_results(images), 3 * 3600)


def test_prefetch_error_does_not_block_other_patient(fast_node, monkeypatch):
    for patient_id in ("BROKEN", "NORMAL"):
        fast_node.start().analyze(make_tiny_series(PatientID=patient_id))
    fast_node.pacs.add(prior := make_tiny_series(days_ago=365, PatientID="NORMAL"))
    query_class = prefetch.PriorQuery

    def create_query_or_fail(context, inbox, archives, study):
        assert study.patient_id != 1
        return query_class(context, inbox, archives, study)

    monkeypatch.setattr(prefetch, "PriorQuery", create_query_or_fail)
    with fast_node.context.database.write() as session:
        session.execute(update(Patient).values(priors_due_at=clock.get_time() - 10 + Patient.id))
    assert fast_node.wait_until(lambda: fast_node.get_study(prior), 60)
    assert not fast_node.query_rows(select(Job).filter_by(state="retrying"))
