"""A backup is killed, and leaves its snapshot in the data directory."""

import subprocess
import sys

from tests.integration.operations.helpers import find_traces

EXIT_AT_TAR_CREATION = """
import os, tarfile
from agent import cli
tarfile.open = lambda *_, **__: os._exit(9)
cli.main()"""


def test_erase_removes_patient_from_snapshot_of_killed_backup(node, analyzed_study, cli, tmp_path):
    arguments = "backup", "--out", tmp_path / "backup.tar", *node.config_option
    assert subprocess.run([sys.executable, "-c", EXIT_AT_TAR_CREATION, *arguments]).returncode == 9
    identifiers = "PHANTOM-1", analyzed_study[0].StudyInstanceUID
    assert find_traces(node.context.file_store.scratch, *identifiers)
    cli("erase", "PHANTOM-1", "--yes", *node.config_option)
    assert find_traces(node.context.file_store.root, *identifiers) == []
