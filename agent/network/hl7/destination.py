"""Sends ORU messages over MLLP. One is delivered once its own control ID is acknowledged."""

import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from agent.config import Hl7DestinationConfig, NodeConfig, Output
from agent.network.hl7.message import Message, read_message, set_receiver
from agent.network.hl7.mllp import FrameReader, encode_frame
from agent.network.interfaces import (
    FILE_MISSING,
    HL7_MEDIA_TYPE,
    CommitmentCallback,
    Payload,
    Refused,
    SendCallback,
    Stored,
    TransferAbortedError,
    UnreachableError,
    allow_send,
)
from agent.network.tls import create_client_tls_context
from cadcore.errors import InputError

_MAX_CAUSE_LENGTH = 300


class MllpDestination:
    """A `Destination` for HL7 messages."""

    outputs: Sequence[Output] = ("oru",)

    def __init__(self, node: NodeConfig, peer: Hl7DestinationConfig) -> None:
        self.name, self._node, self._peer = peer.title, node, peer

    def check(self) -> str:
        """Verify that the peer accepts a connection."""
        self._connect().close()
        return "it accepts connections; no message was sent"

    def send(
        self, payloads: Sequence[Payload], may_send: SendCallback = allow_send
    ) -> Iterator[Stored | Refused]:
        """Send each payload on a new connection, since many receivers close after one message."""
        for payload in payloads:
            if payload.media_type != HL7_MEDIA_TYPE:
                yield Refused(f"{self.name} accepts HL7 messages only")
            elif not payload.path.exists():
                yield FILE_MISSING
            else:
                content = payload.path.read_bytes()
                with self._connect() as connection:
                    if not may_send(payload):
                        return
                    outcome = self._send_message(connection, content)
                yield outcome

    def request_commitment(
        self, payloads: Sequence[Payload], on_commitment: CommitmentCallback
    ) -> None:
        """Not supported: `send` never yields an outcome with `awaits_commitment`."""
        raise AssertionError("an acknowledgement is final")

    def _connect(self) -> socket.socket:
        peer = self._peer
        try:
            connection = socket.create_connection((peer.host, peer.port), peer.timeout_seconds)
            if peer.tls:
                context = create_client_tls_context(peer.authority, self._node.tls)
                return context.wrap_socket(connection, server_hostname=peer.host)
        except OSError as error:
            cause = error.strerror or "it does not answer"
            raise UnreachableError(f"{self.name} cannot be reached: {cause}") from None
        return connection

    def _send_message(self, connection: socket.socket, content: bytes) -> Stored | Refused:
        peer, request, reader = self._peer, read_message(content), FrameReader(connection)
        deadline = time.monotonic() + peer.timeout_seconds
        problem = "did not acknowledge the message"
        with suppress(OSError, InputError):
            connection.sendall(encode_frame(set_receiver(content, peer.application, peer.facility)))
            while frame := reader.read_frame(
                remaining_seconds := deadline - time.monotonic(), remaining_seconds
            ):
                response = read_message(frame, "latin-1")
                code, control_id = (response.get_segment("MSA").get_text(field) for field in (1, 2))
                if control_id != request.header.get_text(10):
                    problem = "acknowledged another control ID"
                elif code in ("AA", "CA"):
                    return Stored()
                else:
                    return Refused(
                        f"{self.name} answered {code[:2]}{_format_refusal_cause(response, request)}"
                    )
        raise TransferAbortedError(f"{self.name} {problem}")


def _format_refusal_cause(response: Message, request: Message) -> str:
    """Return the receiver's error text for the logs, with the patient's identifiers redacted."""
    error, patient = response.get_segment("ERR"), request.get_segment("PID")
    error_texts = [
        response.get_segment("MSA").get_text(3),
        error.get_text(3, 2),
        error.get_text(7),
        error.get_text(8),
    ]
    text = "; ".join(dict.fromkeys(filter(None, error_texts)))
    identifiers = [
        patient.get_text(3),
        patient.get_text(7),
        *" ".join(patient.get_text(5, component) for component in (1, 2, 3)).split(),
    ]
    for identifier in sorted(filter(None, identifiers), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(identifier)}(?!\w)", "[patient]", text, flags=re.I)
    return text and f": {' '.join(text.split())[:_MAX_CAUSE_LENGTH].rstrip('.')}"
