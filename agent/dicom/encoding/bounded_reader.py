"""Parses a file up to its pixel data, and enforces size limits while reading."""

import io
import zlib
from collections import deque
from typing import IO, Any, NamedTuple

from pydicom import Dataset, dcmread, uid
from pydicom.filereader import data_element_generator
from pydicom.tag import Tag

from agent.dicom.encoding.header_cache import TAG_BYTES, UNDEFINED_LENGTH, HeaderTemplate
from agent.runtime import limits
from cadcore.errors import InputError

_PIXEL_DATA = int(Tag("PixelData"))
_SAMPLE_BYTES = 8192
_CHUNK_BYTES = 1 << 20
_DELIMITER_BYTES = 8
_MAX_TEMPLATE_BYTES = 1 << 17
_last_template: deque[HeaderTemplate] = deque(maxlen=1)


class PixelDataLocation(NamedTuple):
    """The offset and length, in bytes, of the value of Pixel Data."""

    offset: int
    length: int
    # CRC-32 of the middle of the pixel data, to detect duplicate images.
    checksum: int


class _BoundedFile:
    """Wraps a file so that a corrupt element length cannot cause a huge allocation."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self.seek, self.tell = file.seek, file.tell
        # In a file that is smaller than the limit, only long reads need a check.
        self._unchecked = _CHUNK_BYTES if self._size <= limits.MAX_HEADER_BYTES else 0
        file.seek(0)

    def read(self, count: int = -1) -> bytes:
        """Read `count` bytes, or to the end. Raise `InputError` beyond the limit for a header."""
        if 0 <= count < self._unchecked:
            return self._file.read(count)
        start = self._file.tell()
        end = self._size if count < 0 else max(start, min(start + count, self._size))
        if end > limits.MAX_HEADER_BYTES:
            raise InputError(
                f"apart from plain pixels it is over the limit of {limits.MAX_HEADER_BYTES >> 20} MiB"
            )
        content = self._file.read(end - start)
        # pydicom reads to the end only to inflate a deflated dataset.
        if count < 0:
            _check_inflation(content)
        return content


def _check_inflation(content: bytes) -> None:
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    for start in range(0, len(content), _CHUNK_BYTES):
        remaining = content[start : start + _CHUNK_BYTES]
        while remaining and not inflater.eof:
            size += len(inflater.decompress(remaining, _CHUNK_BYTES))
            remaining = inflater.unconsumed_tail
            if size > limits.MAX_HEADER_BYTES:
                raise InputError(
                    f"it unpacks to over the limit of {limits.MAX_HEADER_BYTES >> 20} MiB"
                )


def ensure_transfer_syntax(dataset: Dataset) -> Dataset:
    """Return `dataset`, with the transfer syntax that it was read in if it has no file meta information."""
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _read_before_pixels(file: IO[bytes]) -> tuple[Dataset, Any]:
    """Return the dataset, and a file positioned at its end: an inflated copy, if it was deflated."""
    for template in tuple(_last_template):
        file.seek(0)
        if parsed := template.read(file.read(template.bytes_needed)):
            file.seek(parsed[1])
            return parsed[0], file
    bounded: Any = _BoundedFile(file)
    dataset = ensure_transfer_syntax(dcmread(bounded, force=True, stop_before_pixels=True))
    if dataset.buffer is not bounded:
        return dataset, dataset.buffer
    if (end := file.tell()) < _MAX_TEMPLATE_BYTES:
        file.seek(0)
        if len(content := file.read(end + TAG_BYTES)) > end:
            _last_template.append(HeaderTemplate(dataset, content))
        file.seek(end)
    return dataset, file


def read_to_pixels(file: IO[bytes]) -> tuple[Dataset, PixelDataLocation | None]:
    """Return the dataset without Pixel Data, and the location of that element's value if it has one."""
    dataset, stream = _read_before_pixels(file)
    is_implicit_vr, is_little_endian = map(bool, dataset.original_encoding)
    next_element: Any = next(
        data_element_generator(stream, is_implicit_vr, is_little_endian, defer_size=0), None
    )
    if next_element is None or next_element.tag != _PIXEL_DATA:
        return dataset, None
    offset, end = next_element.value_tell, stream.tell()
    if end > stream.seek(0, io.SEEK_END):
        raise InputError("the file is truncated")
    length = end - offset - (_DELIMITER_BYTES if next_element.length == UNDEFINED_LENGTH else 0)
    stream.seek(offset + length // 2)
    return dataset, PixelDataLocation(
        offset, length, zlib.crc32(stream.read(min(_SAMPLE_BYTES, length - length // 2)))
    )
