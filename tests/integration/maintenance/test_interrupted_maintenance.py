"""A kill during a purge, an erasure or a restore leaves a job or a refusal, and never a silent remnant."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select, text

from agent.db.models import Job, Patient
from agent.operations.backup.create import create_tar_backup
from agent.operations.backup.restore import restore_backup
from agent.operations.erasure import erase_patient
from agent.operations.retention import purge_expired
from agent.runtime import clock
from cadcore.errors import InputError
from tests.integration.operations.helpers import crash_at, find_traces
from tests.support.screening.released_data import unpack_release_0_3_0
from tests.support.simulation.pixels import make_tiny_series

IDENTIFIERS = "RARE-7731", "Rarename"
# Every commit's fault points, and a sample of those of the file operations.
for_each_operation = pytest.mark.parametrize(("operation", "step"), [("commit", 1), ("file", 23)])


def analyze_two_tiny_studies(node):
    node.analyze(make_tiny_series(10, PatientID="RARE-7731", PatientName="Rarename^Ann"))
    node.analyze(other_images := make_tiny_series(8))
    return other_images


def iter_fresh_copies(node, step):
    """Yield increasing skip counts, each with `node` stopped on a copy of its present data."""
    node.stop()
    node.context.database.engine.dispose()
    for skip_count in itertools.count(0, step):
        shutil.copytree(node.directory / "data", node.directory / f"copy-{skip_count}")
        node.stop()
        node.base_settings["data_dir"] = f"copy-{skip_count}"
        node.configure()
        yield skip_count


def get_maintenance_jobs(node):
    return node.query_rows(select(Job.kind).filter_by(study_id=None))


def erase_first_patient(node):
    erase_patient(node.context, node.query_rows(select(Patient).order_by(Patient.id))[0], "it")


@for_each_operation
def test_node_finishes_killed_purge(fast_node, faults, operation, step):
    node = fast_node
    node.start_from_snapshot(analyze_two_tiny_studies)
    clock.sleep(40 * 86_400)
    for skip_count in iter_fresh_copies(node, step):
        has_crashed = crash_at(faults, operation, skip_count, lambda: purge_expired(node.context))
        assert list(node.start().context.file_store.studies.glob("*/*/received/*")) == []
        assert get_maintenance_jobs(node) == []
        if not has_crashed:
            break
    assert skip_count > step


def test_migration_resumes_purge_that_earlier_release_left(node):
    unpack_release_0_3_0(node)
    received_directory = next((node.directory / "data").glob("studies/*/*/received"))
    (received_directory / "left.dcm").write_bytes(b"pixels")
    with closing(sqlite3.connect(node.directory / "data/ledger.sqlite")) as connection, connection:
        connection.execute("UPDATE studies SET purged_at = 1")
    assert "purge" in get_maintenance_jobs(node.configure())
    purge_expired(node.context)
    assert not (received_directory / "left.dcm").exists()


@for_each_operation
def test_node_finishes_killed_erasure(fast_node, faults, operation, step):
    node = fast_node
    other_images = node.start_from_snapshot(analyze_two_tiny_studies)
    for skip_count in iter_fresh_copies(node, step):
        # The WAL must have the patient's row, as that of a running node has.
        with node.context.database.write() as session:
            session.execute(text("UPDATE patients SET phone = '1'"))
        has_crashed = crash_at(faults, operation, skip_count, lambda: erase_first_patient(node))
        is_recorded = get_maintenance_jobs(node) or len(node.query_rows(select(Patient))) == 1
        # Only a kill before the job's commit leaves the patient, who is then intact.
        assert is_recorded or skip_count == 0
        traces = find_traces(node.start().context.file_store.root, *IDENTIFIERS)
        assert bool(traces) != bool(is_recorded)
        assert node.get_study(other_images) and get_maintenance_jobs(node) == []
        if not has_crashed:
            break
    assert skip_count > step


@pytest.mark.parametrize(("operation", "step"), [("commit", 1), ("file", 67)])
def test_killed_restore_is_finished_or_refused(fast_node, faults, operation, step):
    node = fast_node
    other_images = node.start_from_snapshot(analyze_two_tiny_studies)
    create_tar_backup(node.context, backup_path := node.directory / "backup.tar", "it")
    erase_first_patient(node)
    outcomes = set()

    def restore():
        restore_backup(node.context, backup_path, [node.directory / "data"])

    for skip_count in itertools.count(step - 1, step):
        node.stop()
        node.base_settings["data_dir"] = f"new-{skip_count}"
        node.configure()
        if not crash_at(faults, operation, skip_count, restore):
            break
        try:
            node.start()
            outcomes.add("finished")
        except InputError as error:
            assert "run the same `perinode restore` command again" in str(error)
            outcomes.add("refused")
            restore()
            node.start()
        assert find_traces(node.context.file_store.root, *IDENTIFIERS) == []
        assert node.get_study(other_images) and get_maintenance_jobs(node) == []
    assert outcomes == {"finished", "refused"}
