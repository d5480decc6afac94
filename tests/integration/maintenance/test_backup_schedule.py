"""The daily backup, its rotation, and the refusal to start on a database that has lost its rows."""

import shutil
from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import Job
from agent.operations.backup.rotation import SEQUENCE_FILE_NAME, list_backups
from agent.runtime import clock
from cadcore.errors import InputError
from tests.integration.operations.helpers import crash_at, get_problem_text
from tests.support.dicom.small_series import make_small_series

SETTINGS = {"backup": {"folder": "backups", "at": "13:00", "keep": 2}}
HOUR_SECONDS = 3600


@pytest.fixture
def directory(node):
    """The backup directory."""
    (node.directory / "backups").mkdir()
    return node.directory / "backups"


def back_up_one_study(node, cli):
    node.start(**SETTINGS).send(*make_small_series(3))
    node.inbox.drain()
    cli("backup", *node.config_option)
    node.stop()
    node.context.database.engine.dispose()


def delete_database(node):
    for path in node.context.file_store.root.glob("ledger.sqlite*"):
        path.unlink()


def test_backup_schedule_runs_at_start_and_at_configured_time(node, directory):
    node.start(**SETTINGS).advance(HOUR_SECONDS - 60)
    assert len(list_backups(directory)) == 1
    node.advance(120)
    assert len(backups := list_backups(directory)) == 2
    node.restart(**SETTINGS).advance(20 * HOUR_SECONDS)
    assert list_backups(directory) == backups


def test_backup_schedule_reports_failure_until_manual_backup_succeeds(node, cli):
    node.start(**SETTINGS).wait_until(
        lambda: "backups does not exist" in get_problem_text(node), 60
    )
    (node.directory / "backups").mkdir()
    cli("backup", *node.config_option)
    assert get_problem_text(node) == ""


def test_backup_schedule_continues_after_clock_is_set_back(node, directory):
    correct_time = clock.get_datetime()
    clock.set_time(correct_time + timedelta(400))
    node.start(**SETTINGS)
    (future_backup,) = list_backups(directory)
    clock.set_time(correct_time)
    node.advance(60)
    first, second = list_backups(directory)
    assert first == future_backup
    node.advance(HOUR_SECONDS)
    assert list_backups(directory)[0] == second
    assert not future_backup.exists()


def test_rotation_deletes_future_dated_backup_of_earlier_release_first(node, cli, directory):
    node.configure(**SETTINGS)
    for name in ("2999-01-01T000000.000Z", "2020-01-01T000000.000Z"):
        cli("backup", *node.config_option)
        (list_backups(directory)[-1].rename(directory / name) / SEQUENCE_FILE_NAME).unlink()
    cli("backup", *node.config_option)
    assert [path.name for path in list_backups(directory)[:-1]] == ["2020-01-01T000000.000Z"]


def test_rotation_keeps_backup_with_study_that_database_has_lost(node, cli, directory):
    back_up_one_study(node, cli)
    good_backup = list_backups(directory)[-1]
    delete_database(node)
    for _ in range(4):
        node.configure(**SETTINGS).context.database.engine.dispose()
        clock.sleep(1)
        output = cli("backup", *node.config_option)
    assert f"Kept the expired backup {good_backup}" in output
    assert len(list_backups(directory)) == 3
    assert good_backup.name in get_problem_text(node)
    shutil.rmtree(good_backup)
    assert good_backup.name not in get_problem_text(node)


def test_rotation_deletes_backup_of_erased_study(node, cli, directory):
    back_up_one_study(node, cli)
    old_backup = list_backups(directory)[-1]
    cli("erase", "#1", "--yes", *node.config_option)
    node.start(**SETTINGS).advance(2 * HOUR_SECONDS)
    cli("backup", *node.config_option)
    assert not old_backup.exists()


def test_node_refuses_emptied_database(node, cli, directory):
    back_up_one_study(node, cli)
    delete_database(node)
    with pytest.raises(InputError, match=r"the database has no study, but .*studies has"):
        node.start()


def test_node_refuses_unmounted_data_directory_until_restored(node, cli, directory):
    back_up_one_study(node, cli)
    shutil.rmtree(node.context.file_store.root)
    with pytest.raises(InputError, match="less than the backup"):
        node.start(**SETTINGS)
    node.stop()
    cli("restore", list_backups(directory)[-1], *node.config_option)
    assert node.start(**SETTINGS).is_running


def test_node_starts_after_crash_in_indexing_of_first_study(node, faults):
    node.start().send(*(images := make_small_series(3)))
    assert crash_at(faults, "commit", 0, node.inbox.drain)
    assert node.restart().get_study(images)


@pytest.mark.parametrize("options", [(), ("--out", "backups/manual.tar")], ids=["directory", "tar"])
def test_node_finishes_killed_backup(node, cli, directory, faults, monkeypatch, options):
    monkeypatch.chdir(node.directory)
    node.start(**SETTINGS).advance(1)
    assert crash_at(faults, "commit", 3, lambda: cli("backup", *options, *node.config_option))
    assert node.query_rows(select(Job.kind)) == ["backup"]
    node.advance(1)
    assert len([path for path in directory.iterdir() if path.name[0] != "."]) == 2
    assert node.query_rows(select(Job.kind)) == []


def test_failed_manual_backup_leaves_no_job(node, cli):
    cli(
        "backup", "--out", node.directory / "missing/a.tar", *node.start().config_option, fails=True
    )
    assert node.query_rows(select(Job.kind)) == []
