"""The node's own STOW-RS endpoint."""

import pytest
from sqlalchemy import select

from agent.db import accounts
from agent.db.models import AuditRecord
from agent.runtime import limits
from tests.support.dicom.files import encode_file
from tests.support.dicom.small_series import make_small_series
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.peers.dicomweb import MULTIPART, encode_multipart
from tests.support.web_client import create_client

STOW_PATH = "/api/v1/dicom-web/studies"
FAILED_SEQUENCE_TAG = "00081198"
REFERENCED_SEQUENCE_TAG = "00081199"


@pytest.fixture
def client(node):
    """A client with the token of a user whose role is sender."""
    client = create_client(node.start().context)
    with node.context.database.write() as session:
        token = accounts.create_token(accounts.add_user(session, "router", "sender"))
    client.headers.update({"Authorization": f"Bearer {token}", "Content-Type": MULTIPART})
    return client


@pytest.fixture
def file_content():
    return encode_file(make_small_series()[0])


def test_sender_token_cannot_read_worklist(client):
    assert client.get("/api/v1/worklist").status_code == 403


def test_stow_endpoint_rejects_other_media_type(client):
    response = client.post(STOW_PATH, json={}, headers={"Content-Type": "application/json"})
    assert response.status_code == 415


def test_stow_endpoint_rejects_instance_of_other_study(client, file_content):
    assert (
        client.post(f"{STOW_PATH}/1.2.3", content=encode_multipart([file_content])).status_code
        == 409
    )


def test_stow_endpoint_rejects_truncated_body(client, file_content):
    assert client.post(STOW_PATH, content=encode_multipart([file_content])[:-99]).status_code == 400


def test_stow_endpoint_rejects_object_over_size_limit(client, file_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 1000)
    assert client.post(STOW_PATH, content=encode_multipart([file_content])).status_code == 413


def test_stow_endpoint_lists_stored_and_failed_instances(client):
    files = [encode_file(image) for image in make_small_series(3)]
    response = client.post(STOW_PATH, content=encode_multipart([*files, files[0][:-99]]))
    counts = {tag: len(element["Value"]) for tag, element in response.json().items()}
    assert response.status_code == 202
    assert counts == {FAILED_SEQUENCE_TAG: 1, REFERENCED_SEQUENCE_TAG: 3}


def test_stow_endpoint_passes_study_to_analysis_as_its_user(node, client):
    images = make_ct_series()
    body = encode_multipart(map(encode_file, [*images, make_annotation_sr(images)]))
    assert client.post(STOW_PATH, content=iter([body])).status_code == 200
    assert node.wait_for_findings(images).provisional.category == "4A"
    assert len(node.get_results(images)) == 1
    assert set(node.query_rows(select(AuditRecord.actor).filter_by(action="sent"))) == {
        "web:router"
    }
