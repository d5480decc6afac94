"""`status` shows maintenance jobs like any other, and commands fail with one line."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from agent import cli as commands
from agent.config import AnalysisConfig
from agent.db import database as database_module
from agent.db.database import Database
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.jobs.runner import enqueue_job
from agent.jobs.state_machine import apply_job_event
from agent.operations.status import JobSummary, read_status
from agent.runtime import clock


def get_alarm_texts(node):
    return [alarm.text for alarm in read_status(node.context).alarms if alarm.kind != "node"]


def get_exit_message(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["perinode", *map(str, arguments)])
    with pytest.raises(SystemExit) as raised:
        commands.main()
    return raised.value.code


@pytest.mark.parametrize(
    ("job_type", "failure_count"), [("import", 5), ("purge", 5), ("erasure", 1), ("backup", 1)]
)
def test_status_alarms_on_a_failing_job(node, job_type, failure_count):
    node.configure()
    for _ in range(failure_count):
        assert get_alarm_texts(node) == []
        with node.context.database.write() as session:
            apply_job_event(enqueue_job(session, job_type, "key"), "failed", 1, "no space")
    assert get_alarm_texts(node) == [f"The {job_type} job is failing (no space)"]
    assert read_status(node.context).jobs == {job_type: JobSummary(1, 1, "no space")}


def test_status_alarms_on_an_overdue_job(node):
    with node.configure().context.database.write() as session:
        enqueue_job(session, "purge", "key")
    clock.sleep(3 * 3600)
    (text,) = get_alarm_texts(node)
    assert text.startswith("The purge job is 2") and text.endswith("past its deadline")


def test_command_on_a_locked_database_exits_with_one_line(node, monkeypatch):
    monkeypatch.setattr(database_module, "_BUSY_TIMEOUT_SECONDS", 0.05)
    with closing(sqlite3.connect(node.configure().context.database.engine.url.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        message = get_exit_message(monkeypatch, "pause", "PACS", *node.config_option)
    assert message == "Error: the database does not answer: database is locked"


def test_command_as_root_refuses_another_users_data_directory(node, monkeypatch):
    data_directory = node.configure().context.config.data_dir
    if os.geteuid() == 0:
        os.chown(data_directory, 65534, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    message = get_exit_message(monkeypatch, "pause", "PACS", *node.config_option)
    assert f"sudo -u {data_directory.owner()}" in message


def test_corrupt_sqlite_file_counts_as_unavailable(tmp_path):
    (tmp_path / "database").write_bytes(b"x" * 4096)
    with pytest.raises(DATABASE_UNAVAILABLE_ERRORS, match="not a database"):
        Database(f"sqlite:///{tmp_path / 'database'}").engine.connect()


@pytest.mark.parametrize("address", ["tcp://dask.example:8786", "10.0.0.5:8786", "tls://dask:1"])
def test_dask_scheduler_beyond_loopback_needs_tls(address):
    with pytest.raises(ValueError, match="scheduler_tls"):
        AnalysisConfig(scheduler=address)
