"""MLLP framing: a start byte, the message, and two end bytes."""

import socket
import time

from agent.runtime import limits
from cadcore.errors import InputError

_START = b"\x0b"
_END = b"\x1c"


def encode_frame(content: bytes) -> bytes:
    """Wrap `content` in an MLLP frame."""
    return _START + content + _END + b"\r"


class FrameReader:
    """Reassembles the frames of a connection, regardless of packet boundaries."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._buffer = connection, bytearray()

    def read_frame(self, idle_timeout_seconds: float, frame_timeout_seconds: float) -> bytes | None:
        """Return the content of the next frame, or None if the peer closed the connection.

        `idle_timeout_seconds` limits the wait for the frame to start, and `frame_timeout_seconds` the
        wait from then until it ends.
        """
        deadline, has_started, search_offset = time.monotonic() + idle_timeout_seconds, False, 0
        while (end := self._buffer.find(_END, search_offset)) < 0:
            if (search_offset := len(self._buffer)) > limits.MAX_HL7_BYTES:
                raise InputError(
                    f"the message is over the limit of {limits.MAX_HL7_BYTES >> 20} MiB"
                )
            if not has_started and self._buffer.strip(b"\r\n"):
                deadline, has_started = time.monotonic() + frame_timeout_seconds, True
            self._connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if time.monotonic() > deadline:
                raise TimeoutError
            if not (chunk := self._connection.recv(1 << 16)):
                return None
            self._buffer += chunk
        frame = bytes(self._buffer[self._buffer.rfind(_START, 0, end) + 1 : end])
        del self._buffer[: end + 1]
        return frame

    @property
    def first_segment(self) -> bytes:
        """The first segment of the partly received frame."""
        return next(iter(bytes(self._buffer[:4096]).partition(_START)[2].splitlines()), b"")
