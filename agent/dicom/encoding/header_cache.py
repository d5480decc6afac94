"""Differential header parser: pydicom parses only the elements that differ from the previous slice's."""

import io
import struct
from contextlib import suppress
from typing import Any

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator
from pydicom.tag import Tag

UNDEFINED_LENGTH = 0xFFFFFFFF
_SYNTAX = Tag("TransferSyntaxUID")
_CHARACTER_SET = Tag("SpecificCharacterSet")
_META_START = 132
TAG_BYTES = 4
# How much longer than the template a header may be.
_SLACK_BYTES = 1024


class HeaderTemplate:
    """A header that pydicom has parsed, with its bytes split after each raw element."""

    def __init__(self, dataset: Dataset, content: bytes) -> None:
        """`content` is the file's start, and ends with the tag of its pixel data."""
        self._meta, self._elements = dataset.file_meta, dict(dataset.items())
        self._encoding: Any = (*dataset.original_encoding, dataset.original_character_set)
        self._syntax, start = _read_transfer_syntax(file := io.BytesIO(content)), file.tell()
        self._chunks = []
        for tag, element in self._elements.items():
            if isinstance(element, RawDataElement) and element.length != UNDEFINED_LENGTH:
                self._chunks.append(
                    (tag, content[start : (start := element.value_tell + element.length)])
                )
        self._suffix, self.bytes_needed = content[start:], len(content) + _SLACK_BYTES

    def read(self, content: bytes) -> tuple[Dataset, int] | None:
        """Return the dataset in `content` and its end offset, or None if its structure or encoding differs."""
        with suppress(struct.error, StopIteration):
            if self._syntax and _read_transfer_syntax(file := io.BytesIO(content)) == self._syntax:
                return self._parse_dataset(content, file)
        return None

    def _parse_dataset(self, content: bytes, file: io.BytesIO) -> tuple[Dataset, int] | None:
        elements, offset = self._elements.copy(), file.tell()
        is_implicit_vr, is_little_endian, _ = self._encoding
        parsed = data_element_generator(
            file,
            is_implicit_vr,
            is_little_endian,
            stop_when=lambda _, __, length: length == UNDEFINED_LENGTH,
        )
        for tag, chunk in self._chunks:
            if content.startswith(chunk, offset):
                offset += len(chunk)
                continue
            file.seek(offset)
            element = next(parsed)
            # A chunk that begins with a sequence holds more than one element.
            if (
                element.tag != tag
                or tag == _CHARACTER_SET
                or not content.startswith(chunk[:TAG_BYTES], offset)
            ):
                return None
            elements[tag], offset = element, file.tell()
        if not content.startswith(self._suffix, offset):
            return None
        dataset = Dataset(elements)
        dataset.set_original_encoding(*self._encoding)
        dataset.file_meta = self._meta
        return dataset, offset + len(self._suffix) - TAG_BYTES


def _read_transfer_syntax(file: io.BytesIO) -> Any:
    """Return the raw Transfer Syntax UID of the file meta information, and leave `file` at its dataset."""
    if not file.read(_META_START).endswith(b"DICM"):
        return None
    meta = data_element_generator(
        file,
        False,
        True,
        stop_when=lambda tag, _, length: tag >> 16 != 2 or length == UNDEFINED_LENGTH,
    )
    return {element.tag: element.value for element in meta}.get(_SYNTAX)
