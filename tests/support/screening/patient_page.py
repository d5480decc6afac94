"""The forms of a patient's page, and the worklist that they change."""

import html
import re

from sqlalchemy import select

from agent.db.models import EventRecord
from agent.screening.worklist import WorklistFilter, load_worklist
from tests.support.web_client import add_users, create_signed_in_client, post_form


def list_worklist(node, **filter_options):
    """Return the Patient IDs on the worklist, in its order."""
    with node.context.database.read() as session:
        patients = load_worklist(session, WorklistFilter(**filter_options)).patients
        return [patient.external_id for patient in patients]


class PatientPageClient:
    """An administrator with an API token, whose session outlasts any jump of the clock."""

    def __init__(self, node):
        self.node = node
        token = add_users(node.context)["admin"]
        self.client = create_signed_in_client(node.context, "admin", idle_minutes=10**8)
        self.client.headers["Authorization"] = f"Bearer {token}"

    def submit_form(self, form, patient_id=1, **fields):
        """Return the page's error or warning, or None. `last_page` holds the whole page."""
        self.last_page = post_form(self.client, f"/patients/{patient_id}/{form}", **fields).text
        match = re.search(r'id="answer"[^>]*>([^<]*)', self.last_page)
        return match and html.unescape(match[1])

    def submit_and_confirm(self, form, patient_id=1, **fields):
        """Like `submit_form`, and submit again if the page asks for a confirmation."""
        warning = self.submit_form(form, patient_id, **fields)
        if match := re.search(r'name="confirmed" value="([^"]*)"', self.last_page):
            confirmation = html.unescape(match[1])
            assert not self.submit_form(form, patient_id, **fields, confirmed=confirmation)
        return warning

    def undo_last_event(self, patient_id=1):
        event_id = max(
            self.node.query_rows(select(EventRecord.id).filter_by(reverted_event_id=None))
        )
        self.submit_and_confirm("undo", patient_id, undoes=event_id, why="a mistake")

    def get_patient(self, patient_id=1):
        return self.client.get(f"/api/v1/patients/{patient_id}").json()
