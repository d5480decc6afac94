"""An electronic health record that sends HL7 messages about the phantom's patient."""

from datetime import timedelta

from sqlalchemy import select

from agent.db.models import MessageRow, Patient
from agent.demo.archive import LOOPBACK, find_free_port
from agent.network.hl7.message import read_message
from agent.screening.hl7_handlers.dispatcher import handle_message
from tests.support.environment import TODAY
from tests.support.peers.hl7 import get_ack_codes, make_message, make_segment, send_messages
from tests.support.screening.actions import record_facts

APPOINTMENT_DAY = TODAY + timedelta(9)
# Keywords for `make_pid_segment`.
OTHER_PERSON = {"name": "Other^Man", "birth_date": "19480101"}


def make_pid_segment(
    patient_id="PHANTOM-1", name="Synthetic^Phantom", birth_date="19600101", **fields
):
    """Return a PID segment, by default the phantom's. `fields` are as for `make_segment`."""
    identity = {"f3": f"{patient_id}^^^^MR", "f5": name, "f7": birth_date, "f8": "F"}
    return make_segment("PID", **identity | fields)


def make_adt_message(event="A08", **pid_fields):
    return make_message(f"ADT^{event}", make_pid_segment(**pid_fields))


def make_merge_message(surviving_id, retired_id):
    return make_message("ADT^A40", make_pid_segment(surviving_id), f"MRG|{retired_id}")


def make_order_message(
    control, placer_number="7", procedure="71271^Lung screening", day=APPOINTMENT_DAY
):
    timing = f"^^^{day:%Y%m%d}0930" if day else ""
    order = make_segment("ORC", f1=control, f2=placer_number, f7=timing)
    return make_message("ORM^O01", make_pid_segment(), order, make_segment("OBR", f4=procedure))


def make_report_message(text, status="F", accession="A1", **pid_fields):
    request = make_segment("OBR", f18=accession, f25=status)
    observation = make_segment("OBX", f2="FT", f5=text, f11=status)
    return make_message("ORU^R01", make_pid_segment(**pid_fields), request, observation)


class InProcessEhr:
    """Passes messages to the handler of the node's HL7 listener, with no socket."""

    def __init__(self, node):
        self.node = node

    def send(self, *messages):
        for text in messages:
            handle_message(self.node.context, read_message(text.encode()))

    def enroll_patient(
        self, patient_id="PHANTOM-1", name="Synthetic^Phantom", birth_date="1960-01-01"
    ):
        record_facts(
            self.node, "roster", patient_id=patient_id, name=name, birth_date=birth_date, sex="F"
        )

    def get_first_patient(self):
        return self.node.query_rows(select(Patient).order_by(Patient.id))[0]

    def get_conflicts(self):
        """Return the reason of each message that waits for review, oldest first."""
        query = (
            select(MessageRow.review_reason)
            .where(MessageRow.review_reason != "")
            .order_by(MessageRow.id)
        )
        return self.node.query_rows(query)


class MllpEhr(InProcessEhr):
    """Sends over MLLP to a node that is configured with `settings`."""

    def __init__(self, node):
        super().__init__(node)
        self.port = find_free_port()
        self.settings = {"hl7": {"listener": {"port": self.port, "addresses": [LOOPBACK]}}}

    def send(self, *messages, **options):
        assert get_ack_codes(send_messages(self.port, *messages, **options)) == ["AA"] * len(
            messages
        )
