"""Typed access to data elements, tolerant of non-conformant values."""

import contextlib
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_description
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue

from cadcore.errors import InputError

_UTC_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)$")


class UnreadableValueError(InputError):
    """The element `keyword` cannot be parsed. The message omits its value, which may identify a patient."""

    def __init__(self, keyword: str) -> None:
        super().__init__(keyword)

    def __str__(self) -> str:
        return f"{dictionary_description(self.args[0])} cannot be read"


def get_value(dataset: Dataset, keyword: str) -> Any:
    """Return the value of `keyword`, or None if it is absent. Raise `UnreadableValueError` if malformed."""
    try:
        return dataset.get(keyword)
    except (ValueError, TypeError, OverflowError, NotImplementedError, BytesLengthException):
        raise UnreadableValueError(keyword) from None


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the value of `keyword` without padding, or "" if absent. Backslashes join multiple values."""
    value = get_value(dataset, keyword)
    if isinstance(value, MultiValue):
        return "\\".join(str(entry).strip(" \0") for entry in value)
    return "" if value is None else str(value).strip(" \0")


def get_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of `keyword`. A comma is a decimal mark or, beside decimal points, a separator."""
    value = get_value(dataset, keyword)
    entries = value if isinstance(value, MultiValue | list) else [] if value is None else [value]
    with contextlib.suppress(ValueError, TypeError):
        return tuple(map(float, entries))
    raw = get_text(dataset, keyword)
    tokens = re.split(r"[\\,]", raw) if "." in raw else raw.replace(",", ".").split("\\")
    try:
        return tuple(float(token) for token in tokens if token.strip())
    except ValueError:
        raise UnreadableValueError(keyword) from None


def get_optional_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of `keyword`, or an empty tuple if they cannot be parsed."""
    try:
        return get_numbers(dataset, keyword)
    except UnreadableValueError:
        return ()


def iter_items(dataset: Dataset, *path: str) -> Iterator[Dataset]:
    """Yield every item at the end of `path`, a chain of sequence keywords."""
    for item in get_value(dataset, path[0]) or ():
        if not isinstance(item, Dataset):
            raise UnreadableValueError(path[0])
        yield from iter_items(item, *path[1:]) if path[1:] else (item,)


def get_first_item(dataset: Dataset, *path: str) -> Dataset:
    """Return the first item at the end of `path`, or an empty dataset."""
    return next(iter_items(dataset, *path), None) or Dataset()


def get_functional_group(dataset: Dataset, frame: Dataset, sequence: str) -> Dataset:
    """Return the item of `sequence` in the per-frame groups `frame`, or else in the shared groups."""
    return get_first_item(frame, sequence) or get_first_item(
        dataset, "SharedFunctionalGroupsSequence", sequence
    )


def parse_dicom_date(text: str) -> date | None:
    """Parse a date whose year comes first, or last after dots. Return None if it is partial or invalid."""
    match = (
        re.match(r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)", text)
        or re.match(r"(?P<y>\d{4})\D(?P<m>\d\d?)\D(?P<d>\d\d?)", text)
        or re.fullmatch(r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{4})", text)
    )
    try:
        return date(*(int(match[name]) for name in "ymd")) if match else None
    except ValueError:
        return None


def parse_dicom_time(text: str) -> time | None:
    """Parse a TM value, with or without colons. Return None if it is invalid."""
    match = re.match(r"(\d{2,6})(\.\d{1,6})?", text.replace(":", "").replace(",", ".").strip())
    try:
        return time.fromisoformat(match[1].ljust(6, "0") + (match[2] or "")) if match else None
    except ValueError:
        return None


def get_datetime(dataset: Dataset, *prefixes: str) -> datetime | None:
    """Return the first `{prefix}Date` that is valid, with its time, in the object's own time zone."""
    for prefix in prefixes:
        if day := parse_dicom_date(get_text(dataset, f"{prefix}Date")):
            combined = get_text(dataset, "AcquisitionDateTime") if prefix == "Acquisition" else ""
            return datetime.combine(
                day, parse_dicom_time(get_text(dataset, f"{prefix}Time") or combined[8:]) or time()
            )
        if prefix == "Acquisition" and (acquired := _get_acquisition_datetime(dataset)):
            return acquired
    return None


def _get_acquisition_datetime(dataset: Dataset) -> datetime | None:
    raw = get_text(dataset, "AcquisitionDateTime")
    if (day := parse_dicom_date(raw)) is None:
        return None
    acquired = datetime.combine(
        day, parse_dicom_time(raw[8:] or get_text(dataset, "AcquisitionTime")) or time()
    )
    value_offset = _parse_utc_offset(raw[8:])
    object_offset = _parse_utc_offset(get_text(dataset, "TimezoneOffsetFromUTC"))
    with contextlib.suppress(OverflowError):
        return (
            acquired
            if value_offset is None or object_offset is None
            else acquired + (object_offset - value_offset)
        )
    return acquired


def _parse_utc_offset(text: str) -> timedelta | None:
    match = _UTC_OFFSET.search(text)
    return match and int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3]))
