"""A backup in the format and schema of release 0.3.0 is verified and restored."""

import hashlib
import json
import shutil

import pytest
from sqlalchemy import select

from agent.db.models import ArtifactRecord, EventRecord, Job, Result
from tests.support.screening.released_data import unpack_release_0_3_0


@pytest.fixture
def backup_directory(node):
    """The unmigrated data directory of 0.3.0, with the manifest that 0.3.0 would add."""
    unpack_release_0_3_0(node)
    directory = shutil.copytree(node.directory / "data", node.directory / "backup")
    files = {
        str(path.relative_to(directory)): [
            path.stat().st_size,
            hashlib.sha256(path.read_bytes()).hexdigest(),
            path.stat().st_mtime_ns,
        ]
        for path in directory.rglob("*")
        if path.is_file()
    }
    (directory / "manifest.json").write_text(json.dumps({"version": 1, "files": files}))
    return directory


def read_rows(node):
    columns = Job.state, EventRecord.kind, ArtifactRecord.file, Result.is_signed
    return [node.query_rows(select(column).order_by(column.class_.id)) for column in columns]


def test_restore_of_released_backup_equals_migration_in_place(node, cli, backup_directory):
    expected = read_rows(node.configure())
    assert all(expected)
    cli("restore", backup_directory, *node.configure(data_dir="new").config_option)
    assert read_rows(node) == expected


def test_restore_verifies_released_backup_before_migrating(node, cli, backup_directory):
    with (backup_directory / "ledger.sqlite").open("ab") as file:
        file.write(b"\0")
    node.configure(data_dir="new")
    output = cli("restore", backup_directory, *node.config_option, fails=True)
    assert "has damaged 1 of its files, such as ledger.sqlite" in output
