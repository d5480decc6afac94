"""The state transitions and the deadlines of each job type."""

from datetime import datetime, timedelta
from typing import get_args

import pytest
from sqlalchemy import select

from agent.db.models import JOB_STATES, Job, Patient, Study
from agent.jobs.queue import request_analysis
from agent.jobs.state_machine import IllegalTransitionError, JobEvent, apply_job_event, create_job
from agent.operations.status import read_status
from agent.runtime import clock
from tests.support.simulation.runtime import SimulatedTime

NOON = datetime(2026, 6, 15, 12)
# Written independently of the product's tables. Any other pair of state and event is illegal.
EXPECTED_TRANSITIONS = {
    "lookup": """
        idle: requested>queued cancelled>idle
        queued: requested>queued completed>idle failed>retrying cancelled>idle
        retrying: requested>queued completed>idle failed>retrying cancelled>idle
        retrying: hurried>retrying""",
    "analysis": """
        idle: remeasure>measuring rejudge>judging cancelled>idle
        measuring: measured>judging remeasure>measuring rejudge>measuring cancelled>idle
        measuring: postponed>measuring blocked>measuring failed>measuring abandoned>failed
        judging: findings_built>rendering remeasure>measuring rejudge>judging cancelled>idle
        judging: postponed>judging blocked>judging failed>judging abandoned>failed
        rendering: rendered>idle remeasure>measuring rejudge>judging cancelled>idle
        rendering: postponed>rendering blocked>rendering failed>rendering abandoned>failed
        failed: remeasure>measuring rejudge>measuring cancelled>idle""",
    "history": """
        idle: requested>drawing
        drawing: requested>drawing drawn>idle failed>drawing""",
    "delivery": """
        held: released>pending superseded>superseded failed>held
        held: stored>sent stored_uncommitted>committing
        pending: stored>sent stored_uncommitted>committing failed>pending hurried>pending
        pending: held>held superseded>superseded postponed>pending
        committing: commitment_requested>committing hurried>committing committed>committed failed>pending
        superseded: stored>sent stored_uncommitted>committing failed>superseded
        held: dropped>dropped
        pending: dropped>dropped
        committing: dropped>sent
        sent: resent>pending
        committed: resent>pending
        dropped: resent>pending failed>dropped stored>sent stored_uncommitted>committing""",
    **dict.fromkeys(
        ("backfill", "import", "purge", "erasure", "backup"),
        """
        queued: requested>queued continued>queued failed>retrying
        retrying: requested>queued continued>queued failed>retrying hurried>retrying""",
    ),
}
INACTIVE_STATES = {"idle", "failed", "sent", "committed", "superseded", "dropped"}

for_each_state = pytest.mark.parametrize(
    ("job_type", "state"),
    [(job_type, state) for job_type in JOB_STATES for state in JOB_STATES[job_type]],
)
for_each_origin = pytest.mark.parametrize(
    ("origin", "timeout"), [("live", timedelta(hours=1)), ("backfill", timedelta(30))]
)


def parse_expected_transitions(job_type, state):
    """Return the next state by event."""
    rows = [line.split() for line in EXPECTED_TRANSITIONS[job_type].strip().splitlines()]
    return dict(pair.split(">") for label, *pairs in rows if label == f"{state}:" for pair in pairs)


def make_job(job_type, state):
    job = create_job(job_type)
    job.state = state
    return job


@for_each_state
def test_job_applies_legal_events(job_type, state):
    transitions = parse_expected_transitions(job_type, state)
    assert transitions
    for event, next_state in transitions.items():
        apply_job_event(job := make_job(job_type, state), event)
        assert (job.state, job.version) == (next_state, 1)
        assert (job.deadline is None) == (next_state in INACTIVE_STATES)
        assert (job.due_at is None) == (next_state in {*INACTIVE_STATES, "held"})


@for_each_state
def test_job_rejects_illegal_events(job_type, state):
    for event in sorted(set(get_args(JobEvent)) - set(parse_expected_transitions(job_type, state))):
        job = make_job(job_type, state)
        with pytest.raises(IllegalTransitionError, match=f"event='{event}' .* state='{state}'"):
            apply_job_event(job, event)
        assert (job.state, job.version) == (state, 0)


@pytest.fixture
def failed_job():
    """An analysis that was requested at noon and failed 50 minutes later."""
    clock.set_source(SimulatedTime())
    clock.set_time(NOON)
    apply_job_event(job := create_job("analysis"), "remeasure")
    clock.set_time(NOON + timedelta(minutes=50))
    apply_job_event(job, "failed", 4, "it crashed")
    return job


def test_job_failure_records_error_and_schedules_retry(failed_job):
    assert (failed_job.attempts, failed_job.error) == (1, "it crashed")
    assert round(failed_job.due_at - NOON.timestamp()) == 3004


def test_job_request_clears_failure_and_keeps_deadline(failed_job):
    apply_job_event(failed_job, "remeasure")
    assert (failed_job.attempts, failed_job.error) == (0, "")
    assert round(failed_job.deadline - NOON.timestamp()) == 3600


def queue_analysis_at_noon(node, origin):
    context = node.configure().context
    clock.set_time(NOON)
    with context.database.write() as session:
        patient = Patient(external_id="P")
        study = Study(uid="1", patient=patient, original_patient_id=1, origin=origin, acquired=NOON)
        session.add(study)
        request_analysis(context.config, study, "remeasure", send=True)


def get_deadline_alarms(node, elapsed):
    clock.set_time(NOON + elapsed)
    return [problem for problem in read_status(node.context).problems if "deadline" in problem]


@for_each_origin
def test_status_reports_study_only_after_its_deadline(node, origin, timeout):
    queue_analysis_at_noon(node, origin)
    assert get_deadline_alarms(node, timeout - timedelta(minutes=1)) == []
    (alarm,) = get_deadline_alarms(node, timeout + timedelta(minutes=5))
    assert alarm.startswith(
        "Study 1 is 5 min past its deadline: its analysis is still measuring. See"
    )


@for_each_origin
def test_status_omits_deadline_of_cancelled_job(node, origin, timeout):
    queue_analysis_at_noon(node, origin)
    with node.context.database.write() as session:
        apply_job_event(session.scalars(select(Job)).one(), "cancelled")
    assert get_deadline_alarms(node, timeout * 2) == []
