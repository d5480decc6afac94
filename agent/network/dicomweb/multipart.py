"""A streaming parser for multipart bodies, with a size limit."""

from collections.abc import Callable
from email.message import Message
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from agent.runtime import limits
from agent.runtime.atomic_files import create_temp_file
from cadcore.errors import InputError

_BOUNDARY_BYTES = 200


class TooLargeError(InputError):
    """A request or one of its parts exceeds a size limit."""


class BodyPart(NamedTuple):
    """One part of a multipart body."""

    # These two describe a form field. In DICOMweb they are "" and False.
    name: str
    is_file: bool
    # Positioned at offset 0, and open only during the `on_part` callback.
    file: IO[bytes]


def parse_content_type(header: str) -> Message:
    """Parse a Content-Type or Content-Disposition value, so that its parameters can be read."""
    parsed = Message()
    parsed["Content-Type"] = header
    return parsed


class MultipartReader:
    """Passes each complete part to `on_part`, so that only one is buffered at a time."""

    def __init__(
        self,
        content_type: str,
        on_part: Callable[[BodyPart], None],
        temp_directory: Path,
        max_part_bytes: int | None = None,
    ) -> None:
        header = parse_content_type(content_type)
        if header.get_content_maintype() != "multipart" or not (boundary := header.get_boundary()):
            raise InputError(
                "the body is not multipart: Content-Type must be multipart/* with a boundary"
            )
        self._on_part = on_part
        self._max_part_bytes = max_part_bytes or limits.MAX_OBJECT_BYTES
        self._first_boundary = f"--{boundary}".encode()
        self._create_file = partial(create_temp_file, temp_directory)
        self._file = self._create_file()
        self._headers = bytearray()
        # The bytes before the first boundary, which are discarded. None once it is found.
        self._preamble: bytes | None = b""
        self._ended = False
        callbacks: Any = {
            "on_header_value": lambda data, start, end: self._headers.extend(data[start:end]),
            "on_header_end": lambda: self._headers.extend(b"\n"),
            "on_part_data": self._append_part_data,
            "on_part_end": self._finish_part,
            "on_end": lambda: setattr(self, "_ended", True),
        }
        self._parser = MultipartParser(boundary, callbacks)

    def write(self, chunk: bytes) -> None:
        """Parse the next `chunk` of the body."""
        if self._preamble is not None:
            chunk = self._preamble[-_BOUNDARY_BYTES:] + chunk
            if (start := chunk.find(self._first_boundary)) < 0:
                self._preamble = chunk
                return
            chunk, self._preamble = chunk[start:], None
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise InputError("the multipart body is malformed") from None

    def close(self) -> None:
        """Raise `InputError` if the closing boundary has not been read."""
        if not self._ended:
            raise InputError("the multipart body is truncated")

    def _append_part_data(self, data: bytes, start: int, end: int) -> None:
        self._file.write(memoryview(data)[start:end])
        if self._file.tell() > self._max_part_bytes:
            raise TooLargeError(f"a part is over the limit of {self._max_part_bytes >> 20:,} MiB")

    def _finish_part(self) -> None:
        values = self._headers.decode("latin-1").splitlines()
        field = parse_content_type(
            next((value for value in values if value.startswith("form-data")), "")
        )
        with self._file as file:
            file.seek(0)
            self._on_part(
                BodyPart(
                    str(field.get_param("name", "")), field.get_param("filename") is not None, file
                )
            )
        self._file, self._headers = self._create_file(), bytearray()
