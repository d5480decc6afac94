"""A step of the pipeline stalls: `status` reports it, other work continues, and the node recovers."""

import errno
from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import Job
from agent.demo.archive import LOOPBACK
from agent.operations.admin_commands import retry_studies
from agent.runtime import atomic_files, clock
from agent.storage.file_store import FileStore
from tests.integration.operations.helpers import (
    assert_recovery,
    get_problem_text,
    send_annotated_study,
)
from tests.support.dicom.small_series import make_small_series
from tests.support.factories import make_annotation_sr, make_ct_series

SR_ONLY = {"outputs": ["sr"]}


def send_two_studies(node):
    return [send_annotated_study(node, PatientID=name) for name in "AB"]


def test_unreachable_archive_is_reported_and_blocks_no_result(node):
    node.peers["OLD"].is_reachable = False
    node.start(pacs=SR_ONLY, peers=[{"ae_title": "OLD", "host": LOOPBACK, "roles": ["archive"]}])
    studies = send_two_studies(node)
    node.wait_until(lambda: all(map(node.get_results, studies)))
    assert "cannot be queried: OLD" in get_problem_text(node)
    node.peers["OLD"].is_reachable = True
    retry_studies(node.context, [], "it")
    # The first revision says that an archive did not respond.
    assert_recovery(node, *studies, revision_count=2)


def test_aborting_destination_is_reported_and_blocks_no_other(node):
    viewer = node.peers["VIEWER"]
    viewer.store_limit = 0
    node.start(peers=[{"ae_title": "VIEWER", "host": LOOPBACK, "roles": ["destination"]}])
    studies = send_two_studies(node)
    node.wait_until(lambda: all(map(node.get_results, studies)))
    assert "VIEWER did not answer" in get_problem_text(node)
    viewer.store_limit = None
    retry_studies(node.context, [], "it")
    assert_recovery(node, *studies)
    assert len(viewer.objects) == 8


def test_full_disk_is_reported_and_loses_no_accepted_study(node, cli, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    images = send_annotated_study(node.start())
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "get_free_bytes", lambda _: 0)
        patch.setattr(atomic_files.PendingFile, "sync", raise_no_space)
        with pytest.raises(OSError, match="min_free_gb"):
            node.send(*make_small_series(PatientID="LATE"))
        node.advance(8)
        assert "new images are refused" in cli("status", *node.config_option, fails=True)
        assert node.get_results(images) == []
    assert_recovery(node, images)


def test_forward_clock_jump_is_reported(node):
    node.start()
    clock.set_time(clock.get_datetime() + timedelta(30))
    node.advance(1)
    assert "The clock jumped forward by 30 days" in get_problem_text(node)


def test_backward_clock_jump_is_reported_and_delays_no_job(node):
    node.start(pacs=SR_ONLY)
    clock.set_time(clock.get_datetime() + timedelta(30))
    node.advance(1)
    images = make_ct_series()
    node.send(*images, make_annotation_sr(images), release=False)
    node.run_due_tasks()
    clock.set_time(None)
    (due_time,) = node.query_rows(select(Job.due_at).filter_by(kind="analysis"))
    assert due_time - clock.get_time() > timedelta(29).total_seconds()
    node.wait_until(lambda: node.get_results(images), 60)
    assert "The clock jumped back by 30 days" in get_problem_text(node)
    assert_recovery(node, images)
