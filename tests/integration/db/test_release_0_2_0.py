"""The data directory that release 0.2.0 wrote still works."""

import csv
import sqlite3
import tarfile
from contextlib import closing

import pytest
from sqlalchemy import select, text

from agent.cohorts.images import write_image
from agent.db.models import ArtifactRecord, EventRecord, Patient, Study
from tests.support.factories import (
    make_sphere,
)
from tests.support.screening.released_data import (
    assert_recorded_api_responses,
    copy_to_postgresql,
)
from tests.support.web_client import create_signed_in_client


def test_migrated_data_gives_the_same_api_responses(node, recorded, migrated):
    assert_recorded_api_responses(node.context, recorded)


def test_migrated_data_shows_every_study_page(node, migrated):
    client = create_signed_in_client(node.context, "radiologist")
    study_ids = node.query_rows(select(Study.id))
    assert {client.get(f"/studies/{study_id}").status_code for study_id in study_ids} == {200}


def test_migrated_events_show_on_patient_pages(node, migrated):
    client = create_signed_in_client(node.context, "radiologist")
    assert "Left a message" in client.get("/patients/1").text
    log = client.get("/patients/2").text.partition("<h2>Log")[2]
    assert all(phrase in log for phrase in ("Referred", "Cancer by", "by coordinator"))


def test_migrated_events_keep_their_authors(node, migrated):
    assert {
        event.kind: event.author.split(":")[0] for event in node.query_rows(select(EventRecord))
    } == {
        **dict.fromkeys(("event", "outcome", "risk_factors", "enrolment"), "coordinator"),
        **dict.fromkeys(("decision", "final_category"), "radiologist"),
        "merge": "shell",
    }


def test_released_site_model_gives_the_same_probability(node, cli, recorded, tmp_path):
    cohort, scores = tmp_path / "cohort.csv", tmp_path / "scores.csv"
    write_image(make_sphere(9), tmp_path / "b.nrrd")
    cohort.write_text("nodule_id,patient_id,image,x,y,z\nb,b,b.nrrd,0,0,0")
    cli("score", cohort, "--model", node.directory / "data" / "model", "--out", scores)
    (row,) = csv.DictReader(scores.read_text("utf-8-sig").splitlines())
    expected = recorded["site_model_probability_of_a_9_mm_ball"]
    assert float(row["probability"]) == pytest.approx(expected, abs=1e-3)


def test_migration_does_not_reissue_id_of_erased_patient(node, recorded):
    connection = sqlite3.connect(node.directory / "data" / "ledger.sqlite")
    with closing(connection), connection:
        connection.execute("UPDATE sqlite_sequence SET seq = 20")
    with node.configure().context.database.write() as session:
        session.add(patient := Patient(external_id="new"))
    assert patient.id == 21


def test_migration_leaves_foreign_keys_valid_and_enforced(node, recorded):
    with node.configure().context.database.read() as session:
        assert session.execute(text("PRAGMA foreign_key_check")).all() == []
        assert session.scalar(text("PRAGMA foreign_keys")) == 1


def test_migration_in_postgresql_gives_the_same_api_responses(node, recorded, postgres):
    copy_to_postgresql(node, url := postgres.create_database(), "0002")
    assert_recorded_api_responses(node.configure(database_url=url).context, recorded)


def test_restore_accepts_released_backup(node, cli, recorded):
    with tarfile.open(node.directory / "old.tar", "w") as archive:
        archive.add(node.directory / "data", ".")
    node.configure(data_dir="new")
    cli("restore", node.directory / "old.tar", *node.config_option)
    assert_recorded_api_responses(node.context, recorded)
    artifacts = node.query_rows(select(ArtifactRecord.file))
    assert artifacts and all((node.context.file_store.root / name).exists() for name in artifacts)
