"""Which callers get a connection and an association."""

import socket
import ssl
import time
from contextlib import ExitStack, suppress

import pytest
from pydicom import uid
from pynetdicom import AE, build_context
from pynetdicom.sop_class import Verification
from sqlalchemy import select

from agent.db.models import Instance
from agent.demo.archive import LOOPBACK, find_free_port, send_datasets
from agent.network.dimse import access_control
from agent.operations.diagnostics import check_peers
from tests.integration.network.helpers import start_receiver
from tests.support.dicom.small_series import make_small_series
from tests.support.environment import wait_until
from tests.support.peers.dimse import send_echo
from tests.support.peers.tls import create_certificates

OTHER_ADDRESS = "127.0.0.9"
# The header of an A-ASSOCIATE-RQ, and of a TLS record, each with a length of 4096 bytes.
PDU_HEADER = b"\x01\x00\x00\x00\x10\x00"
TLS_RECORD_HEADER = b"\x16\x03\x01\x10\x00"


def open_connection(live_node, source_address=LOOPBACK):
    return socket.create_connection((LOOPBACK, live_node.port), 30, (source_address, 0))


def open_association(live_node, calling="PACS"):
    contexts = [
        build_context(Verification),
        build_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian),
    ]
    association = AE(calling).associate(LOOPBACK, live_node.port, contexts, "PERINODE")
    live_node.running.callback(association.release)
    return association


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.fixture
def port(live_node):
    """The port of a node that has peers at several addresses and in several roles."""
    remote = {"ae_title": "REMOTE", "host": OTHER_ADDRESS, "roles": ["sender"]}
    subnet = remote | {"ae_title": "SUBNET", "addresses": ["127.0.0.0/30"]}
    viewer = {"ae_title": "VIEWER", "host": "localhost", "roles": ["destination"]}
    return start_receiver(
        live_node, peers=[remote, subnet, viewer | {"port": find_free_port()}]
    ).port


def test_access_control_accepts_peer_by_address_network_or_host_name(port):
    assert [send_echo(port, name) for name in ("PACS", "SUBNET", "VIEWER")] == [True] * 3


@pytest.mark.parametrize(
    ("calling", "called", "expected_log"),
    [
        ("UNKNOWN", "PERINODE", "not a configured peer"),
        ("REMOTE", "PERINODE", "not at its configured address"),
        ("PACS", "OTHER", "not this node"),
    ],
)
def test_access_control_rejects_association_and_logs_cause(
    port, caplog, calling, called, expected_log
):
    assert not send_echo(port, calling, called)
    assert expected_log in caplog.text


def test_access_control_refuses_store_from_peer_without_sender_role(port):
    assert send_datasets(make_small_series(), port, "VIEWER") == [0x0124]


def test_access_control_closes_connections_from_unknown_address_with_few_logs(live_node, caplog):
    access_control._log_once.cache_clear()
    start_receiver(live_node, node={"max_associations": 2})
    with ExitStack() as stack:
        connections = [
            stack.enter_context(open_connection(live_node, OTHER_ADDRESS)) for _ in range(500)
        ]
        assert send_datasets(make_small_series(3), live_node.port) == [0] * 3
        assert all(map(is_closed, connections))
    assert 1 <= caplog.text.count("not in any peer's") <= 2


def test_access_control_gives_no_slot_to_idle_or_stalled_connections(live_node):
    start_receiver(live_node, node={"max_associations": 2})
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(live_node)) for _ in range(70)]
        connections[0].sendall(PDU_HEADER + b"incomplete request")
        assert send_datasets(make_small_series(3), live_node.port) == [0] * 3


@pytest.mark.parametrize("use_tls", [False, True])
def test_access_control_closes_slow_connection_at_timeout(
    live_node, tmp_path, monkeypatch, use_tls
):
    monkeypatch.setattr(access_control, "ASSOCIATE_TIMEOUT_SECONDS", 0.5)
    start_receiver(live_node, node={"tls": create_certificates(tmp_path)} if use_tls else {})
    with open_connection(live_node) as connection, pytest.raises(ConnectionError):
        connection.sendall(TLS_RECORD_HEADER if use_tls else PDU_HEADER)
        for _ in range(100):
            connection.sendall(b"\0")
            time.sleep(0.05)


def test_access_control_reserves_slot_for_other_peers(live_node):
    scanner = {"ae_title": "CT", "host": LOOPBACK, "roles": ["sender"]}
    start_receiver(live_node, node={"max_associations": 4}, peers=[scanner])
    is_established = [open_association(live_node, "CT").is_established for _ in range(4)]
    assert is_established == [True, True, True, False]
    assert send_echo(live_node.port, "PACS")


@pytest.mark.parametrize("method_name", ["release", "abort"])
def test_access_control_frees_slot_of_ended_association_and_keeps_its_instance(
    live_node, method_name
):
    association = open_association(start_receiver(live_node, node={"max_associations": 1}))
    (image,) = make_small_series()
    assert association.send_c_store(image).Status == 0
    assert not send_echo(live_node.port)
    getattr(association, method_name)()
    wait_until(lambda: send_echo(live_node.port), 15)
    assert wait_until(lambda: live_node.query_rows(select(Instance.uid))) == [image.SOPInstanceUID]


def test_access_control_frees_slot_of_idle_association(live_node):
    start_receiver(live_node, node={"max_associations": 1, "idle_seconds": 1})
    association = open_association(live_node)
    wait_until(lambda: association.is_aborted, 15)
    wait_until(lambda: send_echo(live_node.port), 15)


@pytest.fixture
def tls_node(live_node, tmp_path):
    """A node that requires TLS, and whose only peer is itself."""
    peer = {
        "ae_title": "PERINODE",
        "port": live_node.port,
        "tls": True,
        "roles": ["sender", "destination"],
    }
    return live_node.start(pacs_class=None, node={"tls": create_certificates(tmp_path)}, pacs=peer)


def test_tls_listener_rejects_plain_connection(tls_node):
    assert not send_echo(tls_node.port, "PERINODE")


def test_tls_listener_rejects_client_without_certificate(tls_node, tmp_path):
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    assert not send_echo(tls_node.port, "PERINODE", tls_args=(context, LOOPBACK))


def test_tls_listener_is_not_blocked_by_silent_connection(tls_node):
    config = tls_node.context.config
    with open_connection(tls_node):
        results = list(check_peers(config))
    assert (results[0].name, results[0].problem) == ("PERINODE echo", None)
