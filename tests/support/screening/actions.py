"""What coordinators and radiologists do, and the documents that they get."""

import csv
import io

from pypdf import PdfReader
from sqlalchemy import select

from agent.db.models import EventRecord, Study
from agent.screening.exports.registry import stream_export
from agent.screening.imports.importer import import_rows
from agent.screening.review.service import ReviewService, compute_study_digest
from agent.tabular.rows import Row
from tests.support.web_client import add_users, create_signed_in_client, post_form


def record_facts(node, kind, key="", **cells):
    """Record one row of an import of `kind`, by default for the phantom's patient."""
    rows = [Row(1, {"patient_id": "PHANTOM-1", **cells})]
    assert import_rows(node.context, kind, rows, "nurse", idempotency_key=key).problems == []


def review_study(node, images, method_name, *arguments):
    """Call a method of `ReviewService` on the study of `images`, and return the findings that follow."""
    with node.context.database.write() as session:
        study = session.get(Study, node.get_study(images).id)
        getattr(ReviewService(session, node.context.config, study, "doctor"), method_name)(
            *arguments
        )
    return node.wait_for_findings(images)


def sign_study(node, images, category, has_s=False):
    node.wait_until_idle()
    return review_study(
        node, images, "sign", category, has_s, compute_study_digest(node.get_study(images))
    )


def make_study_form_poster(node, images):
    """Return a function that posts a radiologist's form, and returns the findings that follow."""
    add_users(node.context)
    client = create_signed_in_client(node.context, "radiologist")
    study_path = f"/studies/{node.get_study(images).id}"

    def post_study_form(path, **fields):
        if path == "undo":
            path = f"undo/{max(node.query_rows(select(EventRecord.id).filter_by(reverted_event_id=None)))}"
        assert post_form(client, f"{study_path}/{path}", **fields).status_code == 303
        return node.wait_for_findings(images)

    return post_study_form


def export_rows(node, by="examinations"):
    content = b"".join(stream_export(node.context, by, "csv", None, None, "nurse"))
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def extract_pdf_text(pdf):
    text = " ".join(page.extract_text() for page in PdfReader(io.BytesIO(pdf)).pages)
    return " ".join(text.split())
