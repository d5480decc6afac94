"""The key of the tombstones: its migration, its loss, and a restore that needs it."""

import shutil

import pytest

from agent.dicom.patient_identity import PatientIdentity
from agent.operations.backup.manifest import verify_backup
from agent.operations.backup.rotation import list_backups
from agent.storage.file_store import hash_uid
from agent.storage.tombstones import hash_patient, was_erased
from cadcore.errors import InputError
from tests.integration.operations.helpers import find_traces, get_problem_text
from tests.support.dicom.small_series import make_small_series

SETTINGS = {"backup": {"folder": "backups"}}


def back_up_and_erase(node, cli, **settings):
    """Return the erased images, and the backup from before their erasure. The node is stopped."""
    (node.directory / "backups").mkdir()
    node.start(**SETTINGS, **settings).send(*(images := make_small_series(3)))
    node.inbox.drain()
    cli("backup", *node.config_option)
    backup_path = list_backups(node.directory / "backups")[-1]
    cli("erase", images[0].PatientID, "--yes", *node.config_option)
    cli("backup", *node.config_option)
    node.stop()
    return images, backup_path


def find_unkeyed_digests(node, images):
    digests = (
        hash_patient(PatientIdentity.from_dataset(images[0])),
        hash_uid(images[0].StudyInstanceUID),
    )
    traces = find_traces(node.directory, *digests)
    return {path for path, _ in traces if path.name == "erasures.txt"}


def test_restore_after_loss_of_data_directory_applies_keyed_erasure(node, cli):
    images, backup_path = back_up_and_erase(node, cli)
    assert find_unkeyed_digests(node, images) == set()
    key = (node.directory / "erasure.key").read_text().strip()
    assert [path.name for path, _ in find_traces(node.directory, key)] == ["erasure.key"]
    node.configure(data_dir="new", **SETTINGS)
    output = cli("restore", backup_path, *node.config_option)
    assert output == "Restored 0 studies. Applied 1 later erasure.\n"


def test_start_encrypts_unkeyed_tombstones_and_keeps_them_in_force(node, cli):
    """Without a key, the node writes the format of 0.3.0."""
    images, _ = back_up_and_erase(node, cli, erasure_key_file="read-only/erasure.key")
    assert len(find_unkeyed_digests(node, images)) == 3
    assert "erasures.txt is not encrypted" in get_problem_text(node)
    node.start(**SETTINGS)
    assert find_unkeyed_digests(node, images) == set()
    assert get_problem_text(node) == ""
    assert was_erased(node.context.file_store, images[0].StudyInstanceUID)
    for backup_path in list_backups(node.directory / "backups"):
        verify_backup(backup_path)


def test_node_refuses_to_start_without_key_of_its_tombstones(node, cli):
    back_up_and_erase(node, cli)
    shutil.move(node.directory / "erasure.key", node.directory / "copy.key")
    with pytest.raises(InputError, match="put the original key there"):
        node.start()
    assert node.start(erasure_key_file="copy.key").is_running


def test_restore_with_other_key_needs_option(node, cli):
    _, backup_path = back_up_and_erase(node, cli)
    (node.directory / "erasure.key").write_text("0" * 64)
    arguments = "restore", backup_path, *node.configure(data_dir="new").config_option
    assert "cannot be decrypted" in cli(*arguments, fails=True)
    assert cli(*arguments, "--without-erasure-key") == "Restored 1 study.\n"
