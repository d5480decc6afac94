"""A radiologist who uses a study's page, and the report that the PACS then has."""

import html

from sqlalchemy import select

from agent.db.models import Patient, Study
from agent.screening.review.queue import load_reading_queue
from agent.screening.review.service import compute_study_digest, load_study_decisions
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import make_phantom
from tests.support.web_client import add_users, create_signed_in_client, post_form


def make_position_fields(position):
    """Return the form fields for `position`, which is in the coordinates of a `Lesion`."""
    return dict(zip("xyz", make_phantom().to_scan_position(position), strict=True))


EMPTY_LUNG = make_position_fields((70.0, -20.0, 40.0))


class Radiologist:
    def __init__(self, node):
        self.node, self.tokens = node, add_users(node.context)
        self.client = create_signed_in_client(node.context, "radiologist")

    def get_page(self, images):
        return html.unescape(self.client.get(f"/studies/{self.node.get_study(images).id}").text)

    def try_submit(self, images, form, **fields):
        """Return the error page, or an empty string if the form was accepted."""
        study = self.node.get_study(images)
        fields = {"seen": compute_study_digest(study)} | fields
        response = post_form(self.client, f"/studies/{study.id}/{form}", **fields)
        self.node.wait_until_idle()
        return html.unescape(response.text) if response.status_code >= 400 else ""

    def submit(self, images, form, **fields):
        """Return the findings that follow."""
        error_page = self.try_submit(images, form, **fields)
        assert not error_page, error_page
        return self.node.wait_for_findings(images)

    def undo_last_decision(self, images):
        with self.node.context.database.read() as session:
            *_, event = load_study_decisions(
                session, session.get(Study, self.node.get_study(images).id)
            )
        return self.submit(images, f"undo/{event.id}")


def get_reading_queue(node):
    """Return each waiting study's ID, followed by the kinds of its review items."""
    with node.context.database.read() as session:
        _, waiting = load_reading_queue(session)
        return [(study.id, *(item.kind for item in items)) for study, items in waiting]


def get_patient(node):
    return node.query_rows(select(Patient).order_by(Patient.id))[0]


def get_latest_report(node, images):
    return get_sr_values(node.get_results(images)[-1], "Summary")[0].replace("\r", "")
