"""The upgrade derives each patient's status from the stored findings, with no reprocessing."""

import importlib

import pytest
from alembic import command
from sqlalchemy import MetaData, create_engine, select

from agent.db.database import make_alembic_config
from agent.db.models import Job, Patient, Study
from tests.support.screening.patient_page import list_worklist
from tests.support.screening.records import add_patient
from tests.support.screening.stored_findings import make_analyzed_study, make_nodule_spec

LAST_PATIENT_ID = 7
COLUMN_RENAMES = importlib.import_module(
    "agent.db.migrations.versions.0006_standard_names"
)._COLUMN_NAMES


def read_rows(engine, table_names):
    (metadata := MetaData()).reflect(engine, only=table_names)
    with engine.connect() as connection:
        return {
            name: connection.execute(metadata.tables[name].select()).mappings().all()
            for name in table_names
        }


@pytest.fixture
def upgraded_node(node):
    """Schema 0003 held a discharged patient, with a signed scan and an undecided detection."""
    context = node.configure().context
    detection = make_nodule_spec(27, probability=0.59)
    add_patient(context, make_analyzed_study(0, detection, is_signed=True, with_detections=None))
    rows = read_rows(context.database.engine, ["patients", "studies"])
    context.database.engine.dispose()
    for path in context.config.data_dir.glob("ledger.sqlite*"):
        path.unlink()
    engine = create_engine(context.config.resolved_database_url)
    with engine.begin() as connection:
        command.upgrade(make_alembic_config(connection, context.config.data_dir), "0003")
        (metadata := MetaData()).reflect(connection, only=list(rows))
        for name, (row,) in rows.items():
            table = metadata.tables[name]
            new_names = COLUMN_RENAMES[name]
            values = {
                column.name: row[new_names.get(column.name, column.name)] for column in table.c
            }
            connection.execute(table.insert().values(values))
        connection.exec_driver_sql(
            "UPDATE patients SET exit = 'discharged', urgency = NULL, attention = NULL, task = '', "
            "standing_changes_on = NULL"
        )
        connection.exec_driver_sql(
            f"UPDATE sqlite_sequence SET seq = {LAST_PATIENT_ID} WHERE name = 'patients'"
        )
    engine.dispose()
    return node.configure()


def test_journey_upgrade_returns_patient_with_undecided_detection_to_worklist(upgraded_node):
    assert list_worklist(upgraded_node) == ["P"]
    assert upgraded_node.query_rows(select(Patient.exit)) == [None]
    assert upgraded_node.query_rows(select(Study.risk_score)) == [0.59]
    assert upgraded_node.query_rows(select(Job)) == []
    # The IDs of erased patients are not reissued, although the table was recreated.
    assert add_patient(upgraded_node.context, name="new").id == LAST_PATIENT_ID + 1
