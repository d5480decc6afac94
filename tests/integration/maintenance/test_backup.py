"""Backups to a tar file or to the backup directory, and restoring from them."""

import io
import tarfile

import pytest
from sqlalchemy import select

from agent.db.models import Instance
from agent.operations.backup import create as backup_create
from agent.operations.backup import restore as backup_restore
from agent.operations.backup.rotation import list_backups
from tests.integration.operations.helpers import make_prior_series
from tests.support.dicom.small_series import make_small_series

BACKUP_SETTINGS = {"folder": "backups", "keep": 2}


def index_images(node, images):
    node.send(*images)
    node.inbox.drain()


def create_small_backup(node):
    index_images(node, make_small_series(3))
    backup_create.create_tar_backup(node.context, node.directory / "original.tar", "it")
    return (node.directory / "original.tar").read_bytes()


@pytest.fixture
def tar_content(node):
    """The bytes of a backup of one study. `node` is configured with an empty data directory."""
    content = node.start_from_snapshot(create_small_backup)
    node.stop()
    node.configure(data_dir="new")
    return content


def list_members(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return archive.getmembers()


def restore_content(node, cli, content, fails=False):
    (node.directory / "backup.tar").write_bytes(content)
    return cli("restore", node.directory / "backup.tar", *node.config_option, fails=fails)


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current format", "0.2.0 format"])
def test_restore_rejects_truncated_backup_and_then_accepts_complete_one(
    node, cli, tar_content, has_manifest
):
    first, second, *_, last = list_members(tar_content)
    assert first.name == "./manifest.json"
    start = 0 if has_manifest else second.offset
    for end in (last.offset, last.offset_data + 99):
        assert "is truncated" in restore_content(node, cli, tar_content[start:end], fails=True)
    assert restore_content(node, cli, tar_content[start:]) == "Restored 1 study.\n"


def test_restore_rejects_backup_with_changed_byte(node, cli, tar_content):
    offset = list_members(tar_content)[-1].offset_data
    damaged = tar_content[:offset] + b"x" + tar_content[offset + 1 :]
    assert "has damaged 1 of its files" in restore_content(node, cli, damaged, fails=True)


def test_restore_ignores_members_outside_data_directory(node, cli, tar_content, tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO(tar_content)), mode="a") as archive:
        for name in ("./studies/../../../escaped", str(tmp_path / "escaped")):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert restore_content(node, cli, buffer.getvalue()) == "Restored 1 study.\n"
    assert list(tmp_path.rglob("escaped")) == []


def test_restore_rejects_running_node(node, cli):
    content = node.start_from_snapshot(create_small_backup)
    assert "stop the node" in restore_content(node, cli, content, fails=True)


def test_restore_rejects_database_that_is_not_empty(node, cli, tar_content):
    assert "not empty" in restore_content(node.configure(), cli, tar_content, fails=True)


def test_restore_rejects_database_with_only_audit_rows(node, cli, tmp_path):
    cli("backup", "--out", tmp_path / "empty.tar", *node.configure().config_option)
    assert "not empty" in cli("restore", tmp_path / "empty.tar", *node.config_option, fails=True)


def test_restore_accepts_backup_without_studies(node, cli, tmp_path):
    cli("backup", "--out", tmp_path / "empty.tar", *node.configure().config_option)
    node.configure(data_dir="new")
    assert "Restored 0 studies" in cli("restore", tmp_path / "empty.tar", *node.config_option)


def test_backup_rejects_missing_output_directory(node, cli, tmp_path):
    output_path = tmp_path / "missing" / "backup.tar"
    output = cli("backup", "--out", output_path, *node.configure().config_option, fails=True)
    assert "missing does not exist" in output


def test_backup_is_point_in_time_and_blocks_no_writer(node_on_each_backend, tmp_path, monkeypatch):
    node = node_on_each_backend.start()
    during_first_pass, during_row_copy = (make_small_series(3, PatientID=name) for name in "AB")
    link_tree, copy_rows = backup_create._link_tree, backup_create.copy_rows

    def link_tree_and_index(directory, *arguments):
        link_tree(directory, *arguments)
        if directory == node.context.file_store.studies:
            index_images(node, during_first_pass)

    def index_and_copy_rows(*arguments):
        index_images(node, during_row_copy)
        copy_rows(*arguments)

    monkeypatch.setattr(backup_create, "_link_tree", link_tree_and_index)
    monkeypatch.setattr(backup_create, "copy_rows", index_and_copy_rows)
    backup_create.create_tar_backup(node.context, tmp_path / "backup.tar", "it")
    assert node.get_study(during_row_copy)

    node.stop()
    node.base_settings = {"data_dir": "new"}
    assert (
        backup_restore.restore_backup(node.configure().context, tmp_path / "backup.tar").study_count
        == 1
    )
    rows = node.query_rows(select(Instance))
    assert {row.uid for row in rows} == {image.SOPInstanceUID for image in during_first_pass}
    assert all((node.context.file_store.root / row.file).exists() for row in rows)


def test_backup_moves_site_to_postgresql(node, analyzed_study, postgres, cli, tmp_path):
    node.stop()
    cli("backup", "--out", tmp_path / "backup.tar", *node.config_option)
    node.base_settings = {"data_dir": "moved", "database_url": postgres.create_database()}
    cli("restore", tmp_path / "backup.tar", *node.configure().config_option)
    node.start().analyze(make_prior_series())
    assert node.wait_for_findings(analyzed_study).nodules[0].change == "growing"


def create_directory_backup(node, cli):
    """Back up into the configured backup directory, and return the new backup's path."""
    (node.directory / "backups").mkdir(exist_ok=True)
    node.advance(1)
    cli("backup", *node.config_option)
    return list_backups(node.directory / "backups")[-1]


def list_instance_files(backup_directory):
    return sorted(backup_directory.glob("studies/*/*/received/*"))


@pytest.fixture
def images(node, analyzed_study):
    node.restart(backup=BACKUP_SETTINGS)
    return analyzed_study


def test_directory_backup_keeps_configured_number_of_backups(node, cli):
    (node.directory / "backups").mkdir()
    node.start(backup=BACKUP_SETTINGS)
    paths = [create_directory_backup(node, cli) for _ in range(3)]
    assert list_backups(node.directory / "backups") == paths[1:]


def test_directory_backup_links_intact_files_and_copies_damaged_ones(node, cli, images):
    damaged, intact, *_ = list_instance_files(create_directory_backup(node, cli))
    original_content = damaged.read_bytes()
    damaged.write_bytes(b"corrupt")
    copied, linked, *_ = list_instance_files(create_directory_backup(node, cli))
    assert linked != intact
    assert linked.samefile(intact)
    assert copied.read_bytes() == original_content


def test_status_reports_age_of_last_backup(node, cli):
    create_directory_backup(node.start(backup=BACKUP_SETTINGS), cli)
    node.advance(90)
    assert "Last good backup: 0:01:30" in cli("status", *node.config_option)


def test_restore_rejects_damaged_directory_backup(node, cli, images):
    backup_directory = create_directory_backup(node, cli)
    list_instance_files(backup_directory)[0].write_bytes(b"corrupt")
    node.configure(data_dir="new")
    assert "has damaged 1" in cli("restore", backup_directory, *node.config_option, fails=True)


def test_restore_recovers_findings_from_directory_backup(node, cli, images):
    backup_directory = create_directory_backup(node, cli)
    node.configure(data_dir="new")
    assert cli("restore", backup_directory, *node.config_option) == "Restored 1 study.\n"
    assert node.restart(data_dir="new").wait_for_findings(images).provisional.category == "4A"
