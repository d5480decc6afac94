"""An acknowledged HL7 message is durable."""

from sqlalchemy import select

from agent.db.models import EventRecord, Study
from tests.support.screening.ehr import APPOINTMENT_DAY, MllpEhr, make_order_message


def test_acknowledged_messages_survive_kill_and_are_not_recorded_again(live_node):
    ehr = MllpEhr(live_node)
    live_node.configure(**ehr.settings)
    ehr.enroll_patient()
    process = live_node.spawn()
    live_node.wait_until_listening()
    messages = [make_order_message("NW"), make_order_message("CA"), make_order_message("NW", "8")]
    ehr.send(*messages)
    process.kill()
    process.wait()
    event_kinds = select(EventRecord.kind).order_by(EventRecord.id).offset(1)
    assert live_node.query_rows(event_kinds) == ["event", "retraction", "event"]

    live_node.start(**ehr.settings)
    ehr.send(*messages)
    assert live_node.query_rows(event_kinds) == ["event", "retraction", "event"]
    assert ehr.get_first_patient().scheduled_for == APPOINTMENT_DAY
    assert live_node.query_rows(select(Study)) == []
