"""The JSON API."""

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord
from tests.support.web_client import add_users, create_client

EXIT_ROW = {"patient_id": "PHANTOM-1", "event": "left"}


@pytest.fixture
def client(node, cli, analyzed_study):
    add_users(node.context)
    token = cli("user", "token", "admin", *node.config_option).strip()
    client = create_client(node.context)
    client.headers["Authorization"] = f"Bearer {token}"
    return client


def test_api_study_has_the_findings(node, client, analyzed_study):
    (nodule,) = node.wait_for_findings(analyzed_study).nodules
    study = client.get(f"/api/v1/studies/{analyzed_study[0].StudyInstanceUID}").json()
    assert study["nodules"][0]["probability"] == nodule.risk.probability


def test_api_study_is_available_as_fhir_bundle(client, analyzed_study):
    response = client.get(f"/api/v1/studies/{analyzed_study[0].StudyInstanceUID}/fhir")
    assert response.json()["resourceType"] == "Bundle"


def test_api_worklist_has_the_category(client):
    assert client.get("/api/v1/worklist?view=later").json()["patients"][0]["category"] == "4A"


def test_api_records_facts(client):
    assert client.post("/api/v1/facts/events", json=[EXIT_ROW]).status_code == 200
    assert client.get("/api/v1/patients/1").json()["exit_reason"] == "Left the programme"


def test_api_records_no_fact_if_a_row_is_invalid(client):
    rows = [EXIT_ROW, EXIT_ROW | {"patient_id": "nobody"}]
    assert client.post("/api/v1/facts/events", json=rows).status_code == 422
    assert client.get("/api/v1/patients/1").json()["exit_reason"] is None


def test_api_records_repeated_idempotency_key_once(node, client):
    rows = [{"patient_id": "PHANTOM-1", "event": "contacted", "note": "call"}]
    for _ in range(2):
        client.post("/api/v1/facts/events", json=rows, headers={"Idempotency-Key": "1"})
    assert [event.payload.note for event in node.query_rows(select(EventRecord))] == ["call"]


def test_api_schema_lists_only_api_paths(client):
    paths = client.get("/api/v1/openapi.json").json()["paths"]
    assert paths and all(path.startswith("/api/") for path in paths)
