"""Every use of pynetdicom's private API. `pyproject.toml` bounds its version because of these.

The socket read size, `serve_store_immediately` and the two encoders are optimizations. The rest is
needed for correctness. Each patch has a test in `tests/integration/network` or
`tests/unit/agent/network` that fails if the internals change, and `test_private_api.py` there
fails if another module uses them.
"""

import io
import logging
import select
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from pynetdicom import _config, evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.service_class import StorageServiceClass

from agent.dicom.lenient_parsing import lenient_parsing
from agent.runtime import limits
from agent.runtime.atomic_files import MAX_IN_MEMORY_BYTES, create_temp_file
from agent.runtime.scoped_settings import ScopedOverride, override_attribute, suppress_logger

log = logging.getLogger(__name__)

PDU_BYTES = 1 << 20
_MAX_PDU_BYTES = 2 * PDU_BYTES
_MAX_COMMAND_BYTES = 1 << 16
_MAX_NON_STORE_MESSAGE_BYTES = 4 << 20
_NEXT_PDU_SECONDS = 0.01

# Actions, an event and a state of the PS3.8 state machine.
_DATA_SENT = "DT-1"
_DATA_RECEIVED = "DT-2"
_INVALID_PDU_EVENT = "Evt19"
_AWAITING_CLOSE_STATE = "Sta13"

_ASSOCIATE_REQUEST = b"\x01"
_AE_TITLE_OFFSETS = (10, 26)
_LAST_COMMAND_FRAGMENT = b"\x03"
_PDV_HEADER_BYTES = 6


def _suppress_library_logging(stack: ExitStack) -> None:
    """Disable pynetdicom's logging, since queries name patients. Callers log failures themselves."""
    stack.enter_context(lenient_parsing)
    suppress_logger(stack, "pynetdicom")
    override_attribute(stack, _config, "LOG_HANDLER_LEVEL", "none")
    for option in ("LOG_REQUEST_IDENTIFIERS", "LOG_RESPONSE_IDENTIFIERS"):
        override_attribute(stack, _config, option, False)


suppressed_logging = ScopedOverride(_suppress_library_logging)


def patch_dimse_message_race(event: evt.Event) -> None:
    """Prevent the reactor thread from consuming a response that a caller is waiting for.

    pynetdicom pauses that thread during a request, but under load the thread can miss the pause and
    discard a message. A discarded C-FIND match would be a missed prior.
    """
    dimse: Any = event.assoc.dimse
    original_get_msg = dimse.get_msg

    def get_msg(block: bool = False) -> Any:
        # Callers block, and the reactor thread does not. The only unsolicited messages expected
        # here are commitment reports, which do not pass through this queue.
        return original_get_msg(block) if block else (None, None)

    dimse.get_msg = get_msg


def patch_ae_title_decoding(event: evt.Event) -> None:
    """Accept AE titles that are padded with NULs instead of spaces, on which pynetdicom would abort."""
    dul: Any = event.assoc.dul
    original_decode_pdu = dul._decode_pdu

    def decode_pdu(pdu: bytearray) -> Any:
        if pdu[:1] == _ASSOCIATE_REQUEST:
            for start in _AE_TITLE_OFFSETS:
                title = pdu[start : start + 16]
                pdu[start : start + 16] = title.split(b"\0")[0].ljust(len(title))
        return original_decode_pdu(pdu)

    dul._decode_pdu = decode_pdu


def configure_socket(event: evt.Event) -> None:
    """Set TCP_NODELAY, large reads and a timeout.

    pynetdicom reads 4 kB at a time, and has no timeout in the middle of a PDU.
    """
    transport: Any = event.assoc.dul.socket
    if transport and transport.socket:
        # Nagle's algorithm would hold each small reply for 40 ms.
        transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport.recv = partial(_read_socket, transport.socket)
        transport.socket.settimeout(event.assoc.network_timeout)


# The event handlers for every outgoing association.
OUTGOING_HANDLERS: Any = (
    (evt.EVT_CONN_OPEN, configure_socket),
    (evt.EVT_CONN_OPEN, patch_dimse_message_race),
)


def get_raw_socket(association: Association) -> socket.socket:
    """Return the TCP or TLS socket of `association`."""
    transport: Any = association.dul.socket
    return cast(socket.socket, transport.socket)


def reject_association(association: Association, rejection: tuple[int, int, int]) -> None:
    """Send an A-ASSOCIATE-RJ and end `association`. `rejection` is (result, source, reason)."""
    association.acse.send_reject(*rejection)
    association.kill()


def log_invalid_pdu(event: Any) -> None:
    """Log the state transition in which an unrecognized or invalid PDU aborts a connection."""
    if event.fsm_event == _INVALID_PDU_EVENT and event.current_state != _AWAITING_CLOSE_STATE:
        address = event.assoc.requestor.address
        log.warning("Aborted a connection from %s: what it sent is not valid DICOM", address)


def _read_socket(connection: socket.socket, count: int) -> bytearray:
    """Read `count` bytes. A shorter result means that the peer closed the connection."""
    if count > _MAX_PDU_BYTES:
        raise OSError(f"a PDU of {count:,} bytes is over the limit of {_MAX_PDU_BYTES:,}")
    data = bytearray()
    while len(data) < count and (chunk := connection.recv(min(count - len(data), PDU_BYTES))):
        data += chunk
    return data


class _DiskBackedBuffer(io.BytesIO):
    """A `BytesIO` that forwards to a temporary file. pynetdicom needs that type, and only writes."""

    def __init__(self, initial_content: io.BytesIO, temp_directory: Path) -> None:
        self.file, self.size = create_temp_file(temp_directory), 0
        self.error: OSError | None = None
        self.write(initial_content.getbuffer())

    def write(self, data: Any, /) -> int:
        self.size += len(data)
        try:
            return 0 if self.error else self.file.write(data)
        except OSError as error:
            self.error = error
            return 0

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


def limit_message_size(event: Any, temp_directory: Path) -> None:
    """Spill a large incoming object to disk, and close the connection if a message exceeds its limit."""
    if event.action != _DATA_RECEIVED or not (message := event.assoc.dimse.message):
        return
    data_set = message.data_set
    is_on_disk = isinstance(data_set, _DiskBackedBuffer)
    size = data_set.size if is_on_disk else data_set.tell()
    max_bytes = (
        limits.MAX_OBJECT_BYTES if isinstance(message, C_STORE_RQ) else _MAX_NON_STORE_MESSAGE_BYTES
    )
    if size > max_bytes or message.encoded_command_set.tell() > _MAX_COMMAND_BYTES:
        log.warning(
            "Aborted an association: a message is over the limit of %d MiB", max_bytes >> 20
        )
        data_set.close()
        event.assoc.dimse.message = None
        event.assoc.dul.socket.close()
    elif size > MAX_IN_MEMORY_BYTES and not is_on_disk and isinstance(message, C_STORE_RQ):
        message.data_set = _DiskBackedBuffer(data_set, temp_directory)


def get_data_set_file(request: Any) -> IO[bytes]:
    """Return the data set of a C-STORE `request` at offset 0, or raise the error of spilling it."""
    file = request.DataSet
    if isinstance(file, _DiskBackedBuffer):
        if file.error:
            raise file.error
        file = file.file
    file.seek(0)
    return cast(IO[bytes], file)


@contextmanager
def run_server(server: socketserver.TCPServer) -> Iterator[None]:
    """Run `server` in a thread. pynetdicom starts and stops only servers of its own class."""
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.1}, name="listener", daemon=True
    ).start()
    try:
        yield
    finally:
        socketserver.TCPServer.shutdown(server)
        server.server_close()


def serve_store_immediately(event: Any) -> None:
    """Handle a C-STORE in the thread that read it, and wait on the socket instead of sleeping."""
    if event.action not in (_DATA_SENT, _DATA_RECEIVED):
        return
    dimse, dul = event.assoc.dimse, event.assoc.dul
    if not dimse.msg_queue.empty():
        _serve_store(event.assoc)
    elif dul.to_provider_queue.empty() and (dimse.message or event.action == _DATA_SENT):
        # The TLS layer may have buffered data that `select` does not report.
        select.select([dul.socket.socket], [], [], 0 if dul.socket.ready else _NEXT_PDU_SECONDS)


def _serve_store(association: Association) -> None:
    """Handle the queued message if it is a C-STORE that the association's thread has not taken."""
    is_only_message = association.dimse.msg_queue.qsize() == 1
    context_id, request = association.dimse.peek_msg()
    if (
        is_only_message
        and association.is_established
        and isinstance(request, C_STORE)
        and request.is_valid_request
    ):
        for context in association.accepted_contexts:
            if context.context_id == context_id and association.dimse.get_msg()[1] is request:
                _FastStorageService(association).SCP(request, context)


class _FastStorageService(StorageServiceClass):
    """Encodes a success response directly, since encoding it as a `Dataset` takes a millisecond."""

    @property
    def dimse(self) -> Any:
        return self

    def send_msg(self, response: C_STORE, context_id: int) -> None:
        command, max_pdu_bytes = encode_success_command(response), self.assoc.dimse.maximum_pdu_size
        if response.Status != 0 or 0 < max_pdu_bytes < len(command) + _PDV_HEADER_BYTES:
            self.assoc.dimse.send_msg(response, context_id)
            return
        data = P_DATA()
        data.presentation_data_value_list.append((context_id, _LAST_COMMAND_FRAGMENT + command))
        self.assoc.dul.send_pdu(data)


def encode_success_command(response: C_STORE) -> bytes:
    """Encode a successful C-STORE-RSP (PS3.7 table 9.3-2) in implicit VR little endian."""

    def encode_element(element_number: int, value: bytes) -> bytes:
        value += b"\0" * (len(value) % 2)
        return struct.pack("<HHL", 0, element_number, len(value)) + value

    body = b"".join(
        [
            encode_element(0x0002, str(response.AffectedSOPClassUID).encode("latin-1")),
            encode_element(0x0100, struct.pack("<H", 0x8001)),
            encode_element(0x0120, struct.pack("<H", response.MessageIDBeingRespondedTo)),
            encode_element(0x0800, struct.pack("<H", 0x0101)),
            encode_element(0x0900, struct.pack("<H", 0)),
            encode_element(0x1000, str(response.AffectedSOPInstanceUID).encode("latin-1")),
        ]
    )
    return encode_element(0x0000, struct.pack("<L", len(body))) + body


def encode_file_header(
    sop_class: str, sop_uid: str, syntax: str, implementation: str, sender: str
) -> bytes:
    """Encode the PS3.10 preamble and File Meta Information.

    pydicom's writer takes longer for this than writing the image to disk does.
    """

    def encode_element(element_number: int, vr: bytes, value: str) -> bytes:
        raw = value.encode("ascii", "replace")
        raw += (b"\0" if vr == b"UI" else b" ") * (len(raw) % 2)
        return struct.pack("<HH2sH", 2, element_number, vr, len(raw)) + raw

    body = b"".join(
        [
            struct.pack("<HH2sHL2B", 2, 1, b"OB", 0, 2, 0, 1),
            encode_element(0x02, b"UI", sop_class),
            encode_element(0x03, b"UI", sop_uid),
            encode_element(0x10, b"UI", syntax),
            encode_element(0x12, b"UI", implementation),
            encode_element(0x17, b"AE", sender),
        ]
    )
    return bytes(128) + b"DICM" + struct.pack("<HH2sHL", 2, 0, b"UL", 4, len(body)) + body
