"""Both ends of MLLP: the destination that sends results, and the listener."""

import socket
import ssl
from types import SimpleNamespace

import pytest

from agent.config import Hl7ListenerConfig, TlsConfig
from agent.demo.archive import LOOPBACK, find_free_port
from agent.network.hl7.listener import run_mllp_listener
from agent.network.interfaces import Stored, TransferAbortedError, UnreachableError
from agent.network.peers import build_destinations
from agent.pipeline.payloads import write_message
from agent.runtime import limits
from tests.integration.network.helpers import PATIENT_SEGMENT
from tests.support.peers.hl7 import (
    Ris,
    get_ack_codes,
    get_fields,
    make_ack,
    make_message,
    read_frames,
    send_messages,
    validate_message,
)
from tests.support.peers.tls import create_certificates

ADT_MESSAGE = make_message("ADT^A08", PATIENT_SEGMENT)
SOCKET_TIMEOUT_SECONDS = 30


def send_result(live_node, port, **settings):
    """Send one ORU message to `port`, and return the outcome."""
    destination = {"name": "RIS", "host": LOOPBACK, "port": port, **settings}
    config = live_node.configure(hl7={"destinations": [destination]}).context.config
    payload = write_message("oru", make_message("ORU^R01", PATIENT_SEGMENT), live_node.directory)
    (outcome,) = build_destinations(config)[-1].send([payload])
    return outcome


@pytest.mark.parametrize(
    "make_response",
    [
        lambda text: [make_ack(text, "CA")],
        lambda text: [bytes([byte]) for byte in make_ack(text)],
        lambda text: [make_ack(text, end="\n", cause="reçu")],
        lambda text: [make_ack(text, control_id="earlier") + make_ack(text)],
    ],
    ids=["CA", "fragmented", "LF and Latin-1", "after a stale acknowledgement"],
)
def test_mllp_destination_accepts_matching_acknowledgement(live_node, make_response):
    with Ris(make_response) as ris:
        assert send_result(live_node, ris.port) == Stored()


def test_mllp_destination_escapes_receiving_application(live_node):
    with Ris() as ris:
        send_result(live_node, ris.port, application="A|B")
    assert get_fields(ris.received[0], "MSH")[0][5] == "A\\F\\B"


@pytest.mark.parametrize("code", ["AE", "AR", "CE"])
def test_mllp_destination_redacts_patient_from_refusal(live_node, code):
    with Ris(lambda text: [make_ack(text, code, cause="No order for 12345, NÚÑEZ")]) as ris:
        outcome = send_result(live_node, ris.port)
    assert outcome.cause == f"RIS answered {code}: No order for [patient], [patient]"


@pytest.mark.parametrize(
    "make_response",
    [lambda _: [], lambda text: [make_ack(text, control_id="9x")], lambda _: [b"\x0bhello\x1c\r"]],
    ids=["no response", "other control ID", "not HL7"],
)
def test_mllp_destination_raises_without_matching_acknowledgement(live_node, make_response):
    with Ris(make_response) as ris, pytest.raises(TransferAbortedError):
        send_result(live_node, ris.port, timeout_seconds=0.5)


@pytest.fixture
def tls_listener(live_node, tmp_path):
    """A listener that has the same certificates as `live_node`."""
    files = live_node.base_settings["node"]["tls"] = create_certificates(tmp_path)
    settings, messages = (
        Hl7ListenerConfig(port=find_free_port(), addresses=[LOOPBACK], tls=True),
        [],
    )
    tls = TlsConfig(**{key: tmp_path / name for key, name in files.items()})
    with run_mllp_listener(settings, tls, messages.append):
        yield SimpleNamespace(port=settings.port, messages=messages)


def test_mllp_destination_delivers_over_mutual_tls(live_node, tls_listener):
    assert send_result(live_node, tls_listener.port, tls=True, authority="ca.pem") == Stored()
    assert len(tls_listener.messages) == 1


def test_mllp_destination_rejects_unverified_server(live_node, tls_listener):
    with pytest.raises(UnreachableError):
        send_result(live_node, tls_listener.port, tls=True)
    assert tls_listener.messages == []


def connect_to(listener, source_address=LOOPBACK):
    address = LOOPBACK, listener.port
    return socket.create_connection(address, SOCKET_TIMEOUT_SECONDS, (source_address, 0))


def test_mllp_listener_rejects_client_without_certificate(tls_listener, tmp_path):
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with (
        pytest.raises((ssl.SSLError, ConnectionError)),
        context.wrap_socket(connect_to(tls_listener), server_hostname=LOOPBACK) as connection,
    ):
        connection.sendall(b"\x0b" + ADT_MESSAGE.encode() + b"\x1c\r")
        connection.recv(1)
    assert tls_listener.messages == []


@pytest.fixture
def listener():
    settings, messages = Hl7ListenerConfig(port=find_free_port(), addresses=[LOOPBACK]), []
    with run_mllp_listener(settings, None, messages.append):
        yield SimpleNamespace(port=settings.port, messages=messages)


def test_mllp_listener_reads_any_line_ending_separator_and_declared_encoding(listener):
    variants = [
        ADT_MESSAGE,
        ADT_MESSAGE.replace("\r", "\n"),
        ADT_MESSAGE.replace("\r", "\r\n"),
        ADT_MESSAGE.replace("|", "#"),
        make_message("ADT^A08", PATIENT_SEGMENT, character_set="8859/1").encode("latin-1"),
    ]
    assert get_ack_codes(send_messages(listener.port, *variants)) == ["AA"] * 5
    assert [received.get_segment("PID").get_text(5) for received in listener.messages] == [
        "Núñez"
    ] * 5


def test_mllp_listener_rejects_undeclared_encoding_with_control_id(listener):
    (response,) = send_messages(listener.port, ADT_MESSAGE.encode("latin-1"))
    assert get_fields(response, "MSA")[0][1:3] == ["AR", get_fields(ADT_MESSAGE, "MSH")[0][10]]
    assert "MSH-18" in response
    assert listener.messages == []


def test_mllp_listener_rejects_text_that_is_not_hl7_and_continues(listener):
    assert get_ack_codes(send_messages(listener.port, "hello", ADT_MESSAGE)) == ["AR", "AA"]


def test_mllp_listener_reassembles_fragmented_message(listener):
    with connect_to(listener) as connection:
        for byte in b"\x0b" + ADT_MESSAGE.encode() + b"\x1c\r":
            connection.sendall(bytes([byte]))
        assert get_ack_codes([next(read_frames(connection))]) == ["AA"]


def test_mllp_listener_closes_connection_from_unlisted_address(listener):
    with connect_to(listener, "127.0.0.9") as connection:
        assert connection.recv(1) == b""


def test_mllp_listener_rejects_message_over_size_limit(listener, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HL7_BYTES", 1 << 20)
    with connect_to(listener) as connection:
        connection.sendall(b"\x0b" + make_message("ADT^A08").encode() + b"x" * (1 << 20))
        assert "over the limit of 1 MiB" in validate_message(next(read_frames(connection)))
    assert listener.messages == []
