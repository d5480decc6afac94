"""Delivery to several DICOM destinations, and storage commitment."""

import pytest
from sqlalchemy import select

from agent.db.models import Job
from agent.demo.archive import LOOPBACK
from agent.operations.admin_commands import set_paused
from tests.integration.network.scripted_peers import ScriptedDimseServer
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.simulation.memory_peers import MemoryPeer

OFFLINE_PEER = {"ae_title": "OFFLINE", "host": LOOPBACK, "roles": ["destination"]}
VIEWER_PEER = OFFLINE_PEER | {"ae_title": "VIEWER", "outputs": ["sr", "gsps", "cad_sr", "pdf"]}


def analyze_with_faulty_destinations(node):
    """OFFLINE is unreachable, VIEWER is paused, and PACS refuses the segmentation."""
    node.peers["OFFLINE"].is_reachable = False
    node.pacs.refused_payloads = {"seg"}
    set_paused(node.context, "VIEWER", True, "it")
    images = make_ct_series()
    node.send(*images, make_annotation_sr(images))
    node.advance(10)
    return images


@pytest.fixture
def images(node):
    peers = [OFFLINE_PEER, VIEWER_PEER]
    return node.start_from_snapshot(analyze_with_faulty_destinations, peers=peers)


def test_delivery_is_not_blocked_by_other_destination_or_refused_payload(node, images):
    assert len(node.pacs.objects) == 3
    assert node.get_results(images, "SEG") == []


def test_delivery_retries_only_refused_payload(node, images):
    node.pacs.refused_payloads = set()
    node.wait_until(lambda: node.get_results(images, "SEG"))
    assert node.pacs.store_requests.count("seg") > 2
    assert len([name for name in node.pacs.store_requests if name != "seg"]) == 3


def test_status_reports_unreachable_destination(node, cli, images):
    output = cli("status", *node.config_option, fails=True)
    assert "Results cannot be delivered: OFFLINE" in output


def test_resumed_destination_gets_its_own_outputs(node, cli, images):
    objects = node.peers["VIEWER"].objects
    assert objects == {}
    cli("resume", "VIEWER", *node.config_option)
    node.run_due_tasks()
    assert sorted(dataset.Modality for dataset in objects.values()) == ["DOC", "PR", "SR", "SR"]
    assert not any("Referenced Segment" in str(dataset) for dataset in objects.values())


def test_pause_command_stops_delivery(node, cli, analyzed_study):
    node.pacs.objects.clear()
    cli("pause", "PACS", *node.config_option)
    cli("resend", 1, *node.config_option)
    node.advance(60)
    assert node.pacs.objects == {}


def test_storage_commitment_resends_object_that_peer_lost(live_node):
    """The report arrives at the node's listener, so this needs sockets."""
    peer = MemoryPeer(loss_count=1)
    live_node.resources.enter_context(
        ScriptedDimseServer(peer, live_node.port, live_node.pacs_port)
    )
    analyze_annotated_study(live_node.start(pacs_class=None, pacs={"commitment": True}))
    query = select(Job.state).filter_by(kind="delivery")
    live_node.wait_until(lambda: live_node.query_rows(query) == ["committed"] * 4)
    assert (len(peer.objects), len(peer.store_requests)) == (4, 5)
