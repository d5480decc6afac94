"""Assembles the whole text of a report from its segments."""

import itertools
import re
from collections.abc import Iterator

from agent.dicom.results import codes
from agent.network.hl7.message import APPLICATION, Message, Segment
from agent.screening.hl7_handlers.categories import find_hedge, has_lung_rads_name

_CODED_TYPES = ("CE", "CWE", "CNE", "CF")
_NUMERIC_TYPES = ("NM", "SN", "NA", "DT", "DTM", "TM", "TS")
_ATTACHMENT_TYPES = ("ED", "RP")
_WITHDRAWN_STATUSES = ("D", "W", "X")
# The field that holds the text of a note, and of a continuation segment.
_TEXT_FIELDS = {"NTE": 3, "ADD": 1}
_CATEGORY_CODE = re.compile(r"[0-4][ABX]?S?", re.IGNORECASE)


def get_report_text(report: Message) -> str:
    """Return the text of every observation and note in `report`, with one line for each segment."""
    segments = [segment for segment in report.segments if _has_report_text(segment)]
    sections = []
    for label, group in itertools.groupby(segments, _get_label):
        # Lines are joined before they are unescaped, because a wrap may split an escape sequence.
        lines = [line for segment in group for line in _get_raw_lines(segment)]
        text = report.header.unescape("\n".join(lines))
        sections.append(f".\n{label} {text}." if label else text)
    return "\n".join(sections)


def _has_report_text(segment: Segment) -> bool:
    if segment.name != "OBX":
        # A line of three capitals, such as "PET", splits a field into what looks like a segment.
        return segment.name in _TEXT_FIELDS or "\n" in segment.name
    # What we sent may come back inside another system's message.
    if segment.get_text(18) == APPLICATION or segment.get_text(11) in _WITHDRAWN_STATUSES:
        return False
    if segment.get_text(2) in _NUMERIC_TYPES:
        return _is_category_field(segment)
    return segment.get_text(2) not in _ATTACHMENT_TYPES


def _is_category_field(segment: Segment) -> bool:
    return segment.get_text(3) == codes.LUNG_RADS.value or has_lung_rads_name(
        segment.get_free_text(3)
    )


def _get_label(segment: Segment) -> str:
    """Return what OBX-3 says of the value: that it is a category, and whose, such as a prior's."""
    if segment.name != "OBX":
        return ""
    hedge = find_hedge(segment.get_text(3, 2)).capitalize()
    return f"{hedge} Lung-RADS:".lstrip() if _is_category_field(segment) else hedge


def _get_raw_lines(segment: Segment) -> Iterator[str]:
    if segment.name in _TEXT_FIELDS:
        yield segment.get_raw_lines(_TEXT_FIELDS[segment.name])
    elif segment.name != "OBX":
        yield segment.name
    elif segment.get_text(2) in _CODED_TYPES:
        for repeat in segment.get_repetitions(5):
            code, *names = (segment.get_text(5, component, repeat) for component in (1, 2, 5, 9))
            is_readable = _CATEGORY_CODE.fullmatch(code) or not any(names)
            yield " ".join(filter(None, [code if is_readable else "", *names]))
    else:
        # An unescaped field separator moves the rest of the text into the following fields.
        yield " | ".join(filter(None, map(segment.get_raw_lines, range(5, 11))))
