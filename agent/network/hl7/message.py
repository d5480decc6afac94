"""Parses HL7 v2 messages with python-hl7, and encodes segments with all delimiters escaped."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import hl7

from agent import PRODUCT
from agent.dicom.elements import parse_dicom_date
from agent.network.hl7.escapes import unescape_text
from cadcore.errors import InputError

APPLICATION = PRODUCT.upper()
# A field with this value deletes the receiver's value, whereas an empty field leaves it unchanged.
NULL_VALUE = '""'
# Text, a number, or the components of one field.
FieldValue = str | float | Sequence[str] | None

_ESCAPES = str.maketrans(
    {
        **{chr(code): " " for code in (*range(32), 127)},
        **{delimiter: f"\\{letter}\\" for delimiter, letter in zip("|^~&\\", "FSRTE", strict=True)},
        "\n": "\\.br\\",
    }
)
_CHARACTER_SETS = {
    "UNICODE UTF-8": "utf-8",
    "UTF-8": "utf-8",
    "GB 18030-2000": "gb18030",
    "BIG-5": "big5",
    **{f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)},
}
_MAX_SEGMENTS = 20_000


@dataclass(frozen=True)
class Segment:
    """One parsed segment. Fields, components and repetitions are numbered from 1."""

    parsed: Any
    # The encoding of the bytes in hexadecimal escape sequences.
    encoding: str = "utf-8"

    @property
    def name(self) -> str:
        """The segment ID, such as "PID"."""
        return str(self.parsed[0])

    def unescape(self, value: str) -> str:
        """Return `value` with this segment's escape sequences decoded."""
        return unescape_text(value, self.parsed.separators[1:5], self.parsed.esc, self.encoding)

    def get_text(self, field: int, component: int = 1, repetition_index: int = 1) -> str:
        """Return the first subcomponent of a component, unescaped and stripped, or "" if it is absent."""
        repetition, separator, subcomponent = self.parsed.separators[2:5]
        try:
            value = (
                self.get_raw(field)
                .split(repetition)[repetition_index - 1]
                .split(separator)[component - 1]
            )
        except IndexError:
            return ""
        return self.unescape(value.split(subcomponent)[0]).strip()

    def get_repetitions(self, field: int) -> range:
        """Return the repetition indexes of `field`."""
        return range(1, 1 + (len(self.parsed[field]) if field < len(self.parsed) else 0))

    def get_raw(self, field: int) -> str:
        """Return all of `field`, still escaped, or "" if it is absent."""
        return str(self.parsed[field]) if field < len(self.parsed) else ""

    def get_raw_lines(self, field: int) -> str:
        """Return all of `field`, still escaped, with one line for each repetition."""
        return self.get_raw(field).replace(self.parsed.separators[2], "\n")

    def get_free_text(self, field: int) -> str:
        """Return all of a text `field`, unescaped. Senders often leave `^` and `&` in it as literals."""
        return self.unescape(self.get_raw_lines(field))

    def get_date(self, field: int, component: int = 1) -> date | None:
        """Return the date of a timestamp component, or None if it is absent or invalid."""
        return parse_dicom_date(self.get_text(field, component)[:8])


@dataclass(frozen=True)
class Message:
    """A parsed HL7 v2 message."""

    segments: Sequence[Segment]

    @property
    def header(self) -> Segment:
        """The MSH segment."""
        return self.segments[0]

    @property
    def lines(self) -> list[str]:
        """The text of each segment, still escaped."""
        return [str(segment.parsed) for segment in self.segments]

    def get_segments(self, name: str) -> list[Segment]:
        """Return all segments called `name`."""
        return [segment for segment in self.segments if segment.name == name]

    def get_segment(self, name: str) -> Segment:
        """Return the first segment called `name`, or an empty segment if there is none."""
        return next(
            iter(self.get_segments(name)),
            Segment(hl7.Segment(sequence=[hl7.Field(sequence=[name])])),
        )

    def split_groups(self, first_segment_name: str) -> list["Message"]:
        """Split at each segment called `first_segment_name`, and give each group this message's header."""
        starts = [
            index
            for index, segment in enumerate(self.segments)
            if segment.name == first_segment_name
        ]
        ends = [*starts[1:], len(self.segments)]
        return [
            Message([self.header, *self.segments[start:end]])
            for start, end in zip(starts, ends, strict=False)
        ]


def read_message(content: bytes, default_encoding: str = "utf-8") -> Message:
    """Decode and parse `content`. `default_encoding` applies if MSH-18 is empty or ASCII."""
    content = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not re.match(rb"MSH[!-/:-@\[-`{-~]{5}", content):
        raise InputError("the message does not begin with an MSH segment")
    fields = content.splitlines()[0].decode("latin-1").split(chr(content[3]))
    character_set = "".join(fields[17:18]).split(chr(content[5]))[0].strip().upper()
    if (
        encoding := default_encoding
        if character_set in ("", "ASCII")
        else _CHARACTER_SETS.get(character_set)
    ) is None:
        raise InputError("the character set in MSH-18 is not supported; use UNICODE UTF-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        raise InputError(
            f"the message is not {encoding} text; name its character set in MSH-18"
        ) from None
    return parse_message(text, encoding)


def parse_message(text: str, encoding: str = "utf-8") -> Message:
    """Parse decoded `text`. `encoding` applies to its hexadecimal escape sequences."""
    # Some senders end segments with a line feed, and others leave one inside a field.
    separator = re.escape(text[3])
    lines = re.split(rf"[\r\n]+(?=[A-Z][A-Z0-9]{{2}}(?:{separator}|[\r\n]|$))", text.rstrip())
    if len(lines) > _MAX_SEGMENTS:
        raise InputError(
            f"the message has {len(lines):,} segments, which is over the limit of {_MAX_SEGMENTS:,}"
        )
    text = "\r".join(line.replace("\r", "\n").replace("\0", "") for line in lines)
    try:
        return Message([Segment(segment, encoding) for segment in hl7.parse(text)])
    except (hl7.HL7Exception, IndexError):
        raise InputError("the message cannot be parsed as HL7 v2") from None


def _encode_field(value: FieldValue) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").translate(_ESCAPES)
    if isinstance(value, Sequence):
        return "^".join(map(_encode_field, value)).rstrip("^")
    return "" if value is None else f"{value:.4f}".rstrip("0").rstrip(".")


def encode_segment(name: str, fields: Mapping[int, FieldValue]) -> str:
    """Encode the segment `name` from `fields`, which maps field numbers to values."""
    first_field_number, prefix = (3, "MSH|^~\\&") if name == "MSH" else (1, name)
    values = (
        _encode_field(fields.get(field_number))
        for field_number in range(first_field_number, max(fields) + 1)
    )
    return "|".join((prefix, *values)).rstrip("|") + "\r"


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` as an HL7 DTM, with its UTC offset if it has one."""
    return f"{timestamp:%Y%m%d%H%M%S%z}"


def encode_header(
    message_type: Sequence[str], now: datetime, receiver: Sequence[str] = ("", "")
) -> str:
    """Encode an MSH segment with a new control ID. `receiver` is the application and the facility."""
    fields: dict[int, FieldValue] = {
        3: APPLICATION,
        5: receiver[0],
        6: receiver[1],
        7: format_timestamp(now),
        9: message_type,
    }
    return encode_segment(
        "MSH", fields | {10: secrets.token_hex(10), 11: "P", 12: "2.5.1", 18: "UNICODE UTF-8"}
    )


def set_receiver(content: bytes, application: str, facility: str) -> bytes:
    """Return `content`, a message that this node encoded, with MSH-5 and MSH-6 set."""
    fields = content.split(b"|", 6)
    fields[4:6] = (_encode_field(name).encode() for name in (application, facility))
    return b"|".join(fields)
