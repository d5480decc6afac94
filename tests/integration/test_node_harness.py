"""The synchronous harness: it is deterministic, uses no real resources, and runs the defaults."""

import socket
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from sqlalchemy import select

from agent.config import Config
from agent.db.models import Job
from agent.runtime import clock
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.node_harness import NodeHarness
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import sign_study
from tests.support.simulation.runtime import simulate_runtime


def run_outage_and_signature(node):
    """Analyze a study while the PACS is down, fetch its prior once it is back, and sign."""
    node.pacs.add(make_ct_series(days_ago=365))
    node.pacs.is_reachable = False
    images = make_ct_series()
    node.start().send(*images, make_annotation_sr(images))
    node.advance(60)
    node.pacs.is_reachable = True
    node.wait_until(lambda: node.wait_for_findings(images).nodules[0].change == "stable")
    sign_study(node, images, "2")
    return images


def record_run(directory, seed):
    """Return the database's content, the stored files' names and the UIDs in the PACS."""
    directory.mkdir()
    with simulate_runtime(seed) as simulated_time, NodeHarness(directory, simulated_time) as node:
        run_outage_and_signature(node)
    with closing(sqlite3.connect(directory / "data" / "ledger.sqlite")) as database:
        statements = list(database.iterdump())
    paths = sorted(path.relative_to(directory) for path in directory.glob("data/studies/**/*.*"))
    return statements, paths, list(node.pacs.objects)


def test_harness_repeats_a_run_from_its_seed(tmp_path):
    assert record_run(tmp_path / "first", seed=7) == record_run(tmp_path / "second", seed=7)


def test_harness_draws_other_uids_from_another_seed():
    def draw_uid(seed):
        with simulate_runtime(seed):
            return make_ct_series()[0].StudyInstanceUID

    assert draw_uid(1) == draw_uid(1) != draw_uid(2)


def test_harness_uses_no_socket_thread_or_sleep(node, monkeypatch):
    def fail_test(*_, **__):
        pytest.fail("the harness used a socket, a thread or a sleep")

    with monkeypatch.context() as patch:
        for owner, name in ((socket, "socket"), (threading.Thread, "start"), (time, "sleep")):
            patch.setattr(owner, name, fail_test)
        images = run_outage_and_signature(node)
    assert node.get_results(images)[-1].VerificationFlag == "VERIFIED"


def test_harness_sets_only_the_data_directory_and_the_peers(node):
    config = node.start().context.config
    # `load_config` derives the key file from the configuration file's directory.
    assert config == Config(
        data_dir=config.data_dir, erasure_key_file=config.erasure_key_file, peers=config.peers
    )
    assert config.analysis.detector_enabled


def test_harness_advance_runs_a_job_when_it_is_due(node):
    images = make_ct_series()
    node.start().send(*images, release=False)
    node.advance(1)
    assert node.get_results(images) == []
    node.advance(1)
    assert len(node.get_results(images)) == 1


def test_harness_wait_fails_at_its_simulated_timeout(node):
    start_time = clock.get_time()
    with pytest.raises(AssertionError, match="after 600 simulated seconds"):
        node.start().wait_until(lambda: False, 600)
    assert clock.get_time() - start_time == pytest.approx(600, abs=1)


def test_harness_snapshot_is_a_private_copy(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        with (
            simulate_runtime(0) as simulated_time,
            NodeHarness(tmp_path / name, simulated_time) as node,
        ):
            images = node.start_from_snapshot(analyze_annotated_study)
            assert len(node.get_results(images)) == 1
            assert node.query_rows(select(Job.state).filter_by(kind="delivery")) == ["sent"] * 4
            sign_study(node, images, "4A")
