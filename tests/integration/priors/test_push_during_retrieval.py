"""A study that is pushed while it is being retrieved is analysed, and one that is not stays a prior."""

from contextlib import suppress

import pytest

from agent.network.interfaces import ArchivedSeries, TransferAbortedError
from tests.support.dicom.files import encode_for_inbox
from tests.support.simulation.pixels import make_tiny_series


def expect_series(node, images, instance_count=10):
    uids = images[0].StudyInstanceUID, images[0].SeriesInstanceUID
    return node.inbox.expect_series(
        ArchivedSeries(*uids, "CT", "", "", instance_count), "PACS", "prior"
    )


def send_responses(node, images, is_named):
    for image in images:
        node.inbox.accept(encode_for_inbox(image, "PACS"), node.context.config.peers[0], is_named)


def test_study_pushed_during_slow_retrieval_is_analyzed(fast_node):
    fast_node.pacs.add(earlier := make_tiny_series(10, days_ago=5))
    fast_node.start().suspend_at("retrieve")
    fast_node.send(*make_tiny_series(10))
    fast_node.advance(5)
    fast_node.send(*earlier)
    fast_node.resume("retrieve")
    assert fast_node.wait_for_findings(earlier).lung_rads == "4A"
    assert fast_node.get_results(earlier)


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("response_count_before_push", [0, 5, 10])
def test_push_is_live_at_any_point_of_a_retrieval(fast_node, is_named, response_count_before_push):
    images = make_tiny_series(10)
    with expect_series(fast_node.start(), images):
        send_responses(fast_node, images[:response_count_before_push], is_named)
        fast_node.send(*images)
        fast_node.inbox.drain()
        send_responses(fast_node, images[response_count_before_push:], is_named)
    assert fast_node.get_study(images).origin == "live"


@pytest.mark.parametrize("instance_count", [10, None])
def test_push_is_live_if_retrieval_then_fails(fast_node, instance_count):
    images = make_tiny_series(10)
    with suppress(TransferAbortedError), expect_series(fast_node.start(), images, instance_count):
        fast_node.send(*images)
        raise TransferAbortedError
    assert fast_node.wait_for_findings(images).lung_rads == "4A"


def test_push_is_live_if_node_restarts_during_retrieval(fast_node):
    images = make_tiny_series(10)
    with expect_series(fast_node.start(), images):
        fast_node.send(*images)
        fast_node.inbox.drain()
        assert fast_node.restart().wait_for_findings(images).lung_rads == "4A"


@pytest.mark.parametrize("instance_count", [10, None])
def test_unnamed_responses_stay_a_prior(fast_node, instance_count):
    images = make_tiny_series(10)
    with expect_series(fast_node.start(), images, instance_count):
        send_responses(fast_node, images, is_named=False)
        fast_node.inbox.drain()
    assert fast_node.get_study(images).origin == "prior"
    assert fast_node.is_idle()


def test_unnamed_responses_of_aborted_retrieval_stay_a_prior(fast_node):
    images = make_tiny_series(10)
    with suppress(TransferAbortedError), expect_series(fast_node.start(), images):
        send_responses(fast_node, images[:5], is_named=False)
        raise TransferAbortedError
    assert fast_node.get_study(images).origin == "prior"
