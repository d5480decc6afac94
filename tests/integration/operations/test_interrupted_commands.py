"""What an interrupted command has left is completed or removed."""

import pytest
from sqlalchemy import func, select

from agent.db import database as db_database
from agent.db.models import EventRecord, ImportChunkRow, Patient
from agent.screening.imports import queue as imports_queue


def test_startup_removes_only_unused_scratch_directories(node):
    file_store = node.configure().context.file_store
    for directory in (file_store.create_scratch_directory(), file_store.root / ".backup-x"):
        (directory / "studies").mkdir(parents=True)
    with file_store.open_scratch_directory() as used_directory:
        node.start()
        assert file_store.list_scratch_directories() == [used_directory]


def count_rows(node, table):
    return node.query_rows(select(func.count()).select_from(table))[0]


@pytest.fixture
def patient_counts(node, cli, tmp_path, monkeypatch):
    """Interrupt an import of 120 patients in its second batch. Gives the count before each batch."""
    record_batch, patient_counts = imports_queue._record_chunk, []

    def fail_in_second_batch(*arguments):
        patient_counts.append(count_rows(node, Patient))
        if len(patient_counts) == 2:
            raise MemoryError
        record_batch(*arguments)

    (tmp_path / "roster.csv").write_text("\n".join(["patient_id", *map(str, range(1000, 1120))]))
    # Each batch gets a transaction of its own.
    monkeypatch.setattr(db_database, "_BATCH_DURATION_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(imports_queue, "_record_chunk", fail_in_second_batch)
        cli("import", "roster", tmp_path / "roster.csv", *node.configure().config_option)
    return patient_counts


def test_import_commits_each_batch(patient_counts):
    assert patient_counts == [0, 50]


def test_next_command_completes_interrupted_import(node, cli, patient_counts):
    cli("jobs", *node.config_option)
    assert [count_rows(node, table) for table in (Patient, EventRecord, ImportChunkRow)] == [
        120,
        120,
        0,
    ]


def test_undo_import_reverts_all_batches_of_interrupted_import(node, cli, patient_counts):
    assert "120 events" in cli("undo-import", 1, "--reason", "mistake", *node.config_option)
    assert node.query_rows(select(Patient).where(Patient.enrolled_on.is_not(None))) == []
