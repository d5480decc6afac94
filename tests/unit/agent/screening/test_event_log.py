"""User input is an append-only log of events."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord, Patient
from agent.operations.admin_commands import merge_patients
from agent.screening.events.service import revert_events
from cadcore.errors import InputError
from tests.support.environment import TODAY
from tests.support.screening.actions import record_facts


@pytest.fixture
def four_events(node):
    """Events 1 and 2 enroll a patient, 3 changes the risk factors, and 4 ends the follow-up."""
    node.configure()
    record_facts(node, "roster", pack_years="30")
    record_facts(node, "risk-factors", pack_years="45", emphysema="yes")
    record_facts(node, "events", event="left")


def revert_event(node, event_id):
    with node.context.database.write() as session:
        revert_events(
            session, node.context.config, [session.get(EventRecord, event_id)], "admin", "a mistake"
        )


def test_reversal_restores_the_patient(node, four_events):
    (patient,) = node.query_rows(select(Patient))
    assert (patient.pack_years, patient.due) == (45, None)
    revert_event(node, 4)
    revert_event(node, 3)
    (patient,) = node.query_rows(select(Patient))
    assert (patient.pack_years, patient.emphysema, patient.due) == (30, None, TODAY + timedelta(30))


def test_reversal_is_a_new_event_with_a_new_id(node, four_events):
    revert_event(node, 4)
    revert_event(node, 3)
    events = node.query_rows(select(EventRecord).order_by(EventRecord.id))
    assert [
        (event.id, event.kind, event.author, event.reverted_event_id) for event in events[3:]
    ] == [
        (4, "event", "nurse", None),
        (5, "retraction", "admin", 4),
        (6, "retraction", "admin", 3),
    ]


def test_reversal_refuses_reverted_event(node, four_events):
    revert_event(node, 4)
    with pytest.raises(InputError, match="already undone"):
        revert_event(node, 4)


def test_events_of_one_import_share_a_batch(node, four_events):
    batches = node.query_rows(select(EventRecord.batch).order_by(EventRecord.id))
    assert batches[0] == batches[1] != batches[2]


def test_event_for_merged_records_of_one_id_goes_to_the_survivor(node):
    context = node.configure().context
    for issuer in "AB":
        record_facts(node, "roster", issuer=issuer)
    merge_patients(context, "#2", "#1", "admin", confirmed=True)
    record_facts(node, "risk-factors", pack_years="45")
    assert node.query_rows(select(Patient.pack_years).filter_by(id=1)) == [45]
