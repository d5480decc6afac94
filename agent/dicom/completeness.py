"""Decides whether a series is complete: by instance count, slice spacing and instance numbers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise

from agent.dicom.header import Header
from agent.dicom.stack import IncompleteSeriesError, Stack
from cadcore.errors import InputError
from cadcore.findings import CoverageGap


def is_missing_instances(received_count: int, expected_count: int | None) -> bool:
    """Return whether the archive lists more instances than were received. None is no count."""
    return received_count < (expected_count or 0)


def is_series_complete(
    received_count: int, expected_count: int | None, was_retrieved: bool = False
) -> bool:
    """Return whether a series is known to be complete.

    Without an `expected_count` from the archive, that takes a successful retrieval
    (`was_retrieved`) that delivered at least one instance.
    """
    if expected_count:
        return not is_missing_instances(received_count, expected_count)
    return was_retrieved and received_count > 0


def find_incomplete_series(
    headers: Iterable[Header], expected_counts: Mapping[str, int]
) -> dict[str, IncompleteSeriesError]:
    """Return an error for each series that has fewer `headers` than in `expected_counts`.

    Both mappings are by Series Instance UID.
    """
    counts = Counter(header.series.series_uid for header in headers)
    return {
        uid: IncompleteSeriesError(f"only {counts[uid]} of the series' {expected} images arrived")
        for uid, expected in expected_counts.items()
        if is_missing_instances(counts[uid], expected)
    }


def find_truncation_error(
    stack: Stack, coverage_gaps: Iterable[CoverageGap] | None = None
) -> InputError | None:
    """Return the gap or uneven spacing at which `stack` was cut, or None if there is none.

    With the lungs' `coverage_gaps`, a cut counts only if it loses lung that could hide a nodule.
    """
    errors = stack.truncation_errors
    if coverage_gaps is None:
        return next(iter(errors.values()), None)
    ends = (gap.part for gap in coverage_gaps if gap.could_hide_nodule)
    return next((errors[end] for end in ends if end in errors), None)


def has_consecutive_numbers(instance_numbers: Iterable[int]) -> bool:
    """Return whether `instance_numbers` ascend or descend by one.

    Every second slice of a series is evenly spaced too, so only these show that it is incomplete.
    """
    return all(abs(first - second) == 1 for first, second in pairwise(instance_numbers))
