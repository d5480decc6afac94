"""External priors from a patient's media."""

from datetime import timedelta

import pydicom
import pytest
from sqlalchemy import select

from agent.db.models import AuditRecord, EventRecord, Patient, Study
from agent.operations.retention import purge_expired
from agent.runtime import clock, limits
from tests.support.dicom.files import encode_file
from tests.support.factories import make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import record_facts
from tests.support.screening.media_import import attach_prior, make_zip_archive, upload_media
from tests.support.screening.study_histories import SMALL_LESION, SR_ONLY
from tests.support.web_client import add_users, create_signed_in_client, post_form


def sign_in(node, role="coordinator"):
    return create_signed_in_client(node.context, role)


def make_external_prior():
    identity = {"PatientID": "ELSEWHERE-9", "PatientName": "Maiden^Ase"}
    return make_ct_series(make_phantom(SMALL_LESION), 365, **identity)


def upload_zipped_series(client, images, **options):
    archive = make_zip_archive([b"MZ viewer", b"", *map(encode_file, images)])
    return upload_media(client, archive, **options)


def attach_prior_with_other_identity(node):
    images, prior = analyze_annotated_study(node, PatientName="Müller^Åse"), make_external_prior()
    assert node.wait_for_findings(images).nodules[0].change == "baseline"
    add_users(node.context)
    client = sign_in(node)
    preview = upload_zipped_series(client, prior)
    assert attach_prior(client, preview, prior, confirmed=True).status_code == 303
    node.wait_until_idle()
    # A restart would remove a leftover upload, so only the scenario can check for one.
    assert not any(node.context.file_store.scratch.iterdir())
    return prior, images


def attach_prior_with_same_identity(node):
    images, prior = analyze_annotated_study(node), make_ct_series(days_ago=365)
    add_users(node.context)
    client = sign_in(node, "radiologist")
    preview = upload_media(client, b"readme", *map(encode_file, prior))
    assert attach_prior(client, preview, prior).status_code == 303
    node.wait_until_idle()
    return images


@pytest.fixture
def attached_prior(node):
    return node.start_from_snapshot(attach_prior_with_other_identity, **SR_ONLY)


@pytest.fixture
def client(node):
    add_users(node.configure().context)
    return sign_in(node)


def test_prior_with_other_identity_requires_confirmation(node, analyzed_study):
    add_users(node.context)
    client, prior = sign_in(node), make_external_prior()
    preview = upload_zipped_series(client, prior)
    assert "ID ELSEWHERE-9" in preview.text and "another ID and name" in preview.text
    assert "confirm that it is" in attach_prior(client, preview, prior).text
    assert node.get_study(prior) is None


def test_attached_prior_revises_the_result(node, attached_prior):
    _, images = attached_prior
    assert node.wait_for_findings(images).nodules[0].change == "growing"
    assert len(node.get_results(images)) == 2


def test_attached_prior_gets_local_identity_and_retains_original(node, attached_prior):
    prior, _ = attached_prior
    assert len(node.query_rows(select(Patient))) == 1
    stored = pydicom.dcmread(
        next(node.context.file_store.get_received_directory(prior[0].StudyInstanceUID).iterdir())
    )
    assert stored.PatientName == "Müller^Åse"
    original = stored.OriginalAttributesSequence[0].ModifiedAttributesSequence[0]
    assert original.PatientID == "ELSEWHERE-9"


def test_attached_prior_confirmation_is_logged(node, attached_prior):
    (row,) = node.query_rows(select(AuditRecord).filter_by(action="attached a prior"))
    assert (row.actor, row.detail) == ("coordinator", "confirmed despite another ID and name")
    assert "although labelled Maiden" in sign_in(node).get("/patients/1").text


def test_attached_prior_is_refused_for_another_patient(node, attached_prior):
    prior, _ = attached_prior
    record_facts(node, "roster", patient_id="B")
    assert "under another patient" in upload_zipped_series(sign_in(node), prior, patient_id=2).text


def test_attached_prior_is_removed_by_undo(node, attached_prior):
    (prior, images), client = attached_prior, sign_in(node)
    (event_id,) = node.query_rows(select(EventRecord.id))
    response = post_form(client, "/patients/1/undo", undoes=event_id, why="her sister's")
    assert response.status_code == 303
    assert client.get("/patients/1").status_code == client.get("/studies/1").status_code == 200
    assert node.wait_for_findings(images).nodules[0].change == "baseline"
    assert len(node.get_results(images)) == 3
    assert node.get_study(prior) is None
    assert not node.context.file_store.get_study_directory(prior[0].StudyInstanceUID).exists()


def test_prior_with_same_identity_is_compared_without_confirmation(node):
    images = node.start_from_snapshot(attach_prior_with_same_identity, **SR_ONLY)
    assert node.wait_for_findings(images).nodules[0].change == "stable"


def test_attached_prior_is_never_purged(node):
    node.start_from_snapshot(attach_prior_with_same_identity, **SR_ONLY)
    clock.set_time(clock.get_datetime() + timedelta(4 * 366))
    purge_expired(node.context)
    current_purge_time, prior_purge_time = node.query_rows(
        select(Study.purged_at).order_by(Study.id)
    )
    assert current_purge_time and prior_purge_time is None


@pytest.mark.parametrize(
    ("make_upload", "cause"),
    [
        (lambda image: make_zip_archive([image])[:-30], "ZIP is damaged"),
        (lambda image: image[:-99], "truncated"),
        (lambda _: make_zip_archive([b"text"]), "no CT image"),
        (lambda _: make_zip_archive([bytes(2 << 20)] * 2), "unpacks to over the limit"),
        (lambda _: make_zip_archive([b""] * 11), "limit of 10 files"),
    ],
)
def test_invalid_upload_is_refused_and_leaves_no_file(
    node, client, monkeypatch, make_upload, cause
):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 3 << 20)
    monkeypatch.setattr(limits, "MAX_MEDIA_FILES", 10)
    response = upload_media(client, make_upload(encode_file(make_ct_series()[0])))
    assert response.status_code == 400 and cause in response.text
    assert not any(node.context.file_store.scratch.iterdir())


def test_upload_with_invalid_csrf_token_is_refused_and_leaves_no_file(node, client):
    response = upload_media(client, encode_file(make_ct_series()[0]), csrf_token="x##y")
    assert response.status_code == 403
    assert not any(node.context.file_store.scratch.iterdir())
