"""The MLLP server. It accepts listed addresses only, and acknowledges a message after handling it."""

import logging
import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from agent.config import Hl7ListenerConfig, TlsConfig
from agent.network.dimse.access_control import is_address_allowed, log_rejected_connection
from agent.network.dimse.storage_scp import make_listen_error
from agent.network.hl7.message import Message, encode_header, encode_segment, read_message
from agent.network.hl7.mllp import FrameReader, encode_frame
from agent.network.tls import create_mutual_tls_context
from agent.runtime import clock
from cadcore.errors import InputError

log = logging.getLogger(__name__)

# Returns once the message's changes are on disk, or raises `InputError` to refuse the message.
MessageHandler = Callable[[Message], None]
MAX_CONNECTIONS_PER_ADDRESS = 16
_IDLE_TIMEOUT_SECONDS = 6 * 3600
_MESSAGE_TIMEOUT_SECONDS = 60


def build_acknowledgement(
    message: Message | None, result_code: Literal["A", "E", "R"], cause: str = ""
) -> bytes:
    """Encode the ACK for `message`. `result_code` is accept, error or reject.

    It is an accept acknowledgement (CA, CE or CR) if MSH-15 requests one.
    """
    header = message.header if message else None
    event, control_id, accept_ack_type = (
        (header.get_text(9, 2), header.get_text(10), header.get_text(15))
        if header
        else ("", "", "")
    )
    mode_code = "A" if accept_ack_type in ("", "NE") else "C"
    segments = [
        encode_header(
            ("ACK", event or "A01", "ACK"),
            clock.get_datetime(),
            (header.get_text(3), header.get_text(4)) if header else ("", ""),
        ),
        encode_segment("MSA", {1: mode_code + result_code, 2: control_id or "0"}),
    ]
    if cause:
        segments.append(
            encode_segment(
                "ERR", {3: ("207", "Application internal error", "HL70357"), 4: "E", 8: cause}
            )
        )
    return "".join(segments).encode()


class _MllpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self,
        settings: Hl7ListenerConfig,
        tls: TlsConfig | None,
        handler: MessageHandler,
        on_progress: Callable[[], None],
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        self._settings, self._handler, self._on_progress = settings, handler, on_progress
        self._tls_context = (
            create_mutual_tls_context(tls, server=True) if tls and settings.tls else None
        )
        self._connections: dict[socket.socket, str] = {}
        super().__init__((settings.host, settings.port), socketserver.BaseRequestHandler)

    def service_actions(self) -> None:
        self._on_progress()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        address = client_address[0]
        if not is_address_allowed(self._settings.addresses, address):
            log_rejected_connection(address, "the address is not in hl7.listener.addresses")
            return False
        if Counter(list(self._connections.values()))[address] >= MAX_CONNECTIONS_PER_ADDRESS:
            log_rejected_connection(
                address, f"it has the maximum of {MAX_CONNECTIONS_PER_ADDRESS} HL7 connections"
            )
            return False
        self._connections[request] = address
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            # Use a duplicate, so that `close_connections` can still shut down `request`.
            with (
                suppress(OSError),
                self._tls_context.wrap_socket(request.dup())
                if self._tls_context
                else request.dup() as connection,
            ):
                self._serve_connection(connection)
        finally:
            del self._connections[request]

    def _serve_connection(self, connection: socket.socket) -> None:
        reader = FrameReader(connection)
        try:
            while (
                frame := reader.read_frame(_IDLE_TIMEOUT_SECONDS, _MESSAGE_TIMEOUT_SECONDS)
            ) is not None:
                connection.sendall(encode_frame(self._handle_frame(frame)))
        except InputError as error:
            connection.sendall(
                encode_frame(_reject_unparsable_message(reader.first_segment, error))
            )

    def _handle_frame(self, frame: bytes) -> bytes:
        try:
            message = read_message(frame, self._settings.character_set)
        except InputError as error:
            return _reject_unparsable_message(next(iter(frame.lstrip().splitlines()), b""), error)
        try:
            self._handler(message)
        except InputError as error:
            log.warning("Refused an HL7 message: %s", error)
            return build_acknowledgement(message, "E", str(error))
        except Exception as error:
            # Log only the type: a library's exception message may contain patient data.
            log.error("An HL7 message could not be recorded (%s)", type(error).__name__)
            return build_acknowledgement(
                message, "R", "it cannot be recorded just now; send it again"
            )
        return build_acknowledgement(message, "A")

    def close_connections(self) -> None:
        for request in list(self._connections):
            with suppress(OSError):
                request.shutdown(socket.SHUT_RDWR)


def _reject_unparsable_message(first_segment: bytes, error: InputError) -> bytes:
    """Return a rejection, with the control ID if `first_segment` can still be parsed."""
    log.warning("Refused an HL7 message: %s", error)
    fields = first_segment.split(first_segment[3:4] or b"|")[:17]
    try:
        message = read_message(first_segment[3:4].join(fields), "latin-1")
    except InputError:
        message = None
    return build_acknowledgement(message, "R", str(error))


@contextmanager
def run_mllp_listener(
    settings: Hl7ListenerConfig,
    tls: TlsConfig | None,
    handler: MessageHandler,
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Pass each inbound message to `handler` until the context exits.

    `on_progress` is called on each poll of the listener thread.
    """
    try:
        server = _MllpServer(settings, tls, handler, on_progress)
    except OSError as error:
        raise make_listen_error(error, settings.host, settings.port) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            server.close_connections()
