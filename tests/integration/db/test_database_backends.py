"""Guarantees that SQLite and PostgreSQL must both give."""

import pytest
from sqlalchemy import func, select, text
from sqlalchemy.exc import DBAPIError

from agent.db.models import Patient, Study
from agent.jobs.state_machine import create_job


@pytest.fixture
def database(node_on_each_backend):
    return node_on_each_backend.configure().context.database


def test_database_refuses_values_outside_check_constraints(database):
    with database.write() as session:
        study = Study(
            uid="1", patient=Patient(external_id="P"), original_patient_id=1, origin="live"
        )
        session.add(study)
        study.jobs.append(create_job("lookup"))
    for update in (
        "studies SET state = 'finished'",
        "studies SET guideline = 'lung_rads', category = '9Z'",
        "jobs SET state = 'measuring'",
        "patients SET sex = 'F'",
    ):
        with pytest.raises(DBAPIError, match="ck_"), database.write() as session:
            session.execute(text(f"UPDATE {update}"))


def test_database_read_is_isolated_from_later_commit(database):
    patient_count = select(func.count(Patient.id))
    with database.read() as reader:
        assert reader.scalar(patient_count) == 0
        with database.write() as writer:
            writer.add(Patient(external_id="P"))
        assert reader.scalar(patient_count) == 0
    with database.read() as reader:
        assert reader.scalar(patient_count) == 1
