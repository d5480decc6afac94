"""Builds regular stacks of axial slices from the instances of a series."""

import itertools
import re
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from agent.dicom.header import Header
from agent.dicom.stack import (
    MAX_ACQUISITION_GAP,
    MIN_SLICE_COUNT,
    IncompleteSeriesError,
    NotAxialError,
    SliceRef,
    Stack,
    find_missing_geometry,
    get_plane_steps,
)
from agent.runtime import limits
from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid

_MIN_AXIAL_COSINE = np.cos(np.radians(31))
_NOT_ANATOMY = re.compile(r"LOCALIZER|SCOUT|\bMIP\b|MINIP|_MIP|DOSE|SCREEN SAVE|PERFUSION|VOLREN")
_PROJECTION = re.compile(r"(?<![a-z])(mip|minip)(?![a-z])", re.IGNORECASE)
_SAME_POSITION_MM = 0.02
_MAX_OVERLAP_MM = 30.0
_MAX_STACK_COUNT = 12
# Slices from the feet to the head.
SliceList = list[SliceRef]


def is_axial_slice(slice_ref: SliceRef) -> bool:
    """Return False for a localizer, reformat, projection or screen capture, which any series may hold."""
    series, plane = slice_ref.header.series, slice_ref.plane
    if _NOT_ANATOMY.search(series.image_type) or find_missing_geometry(plane):
        return False
    # Only the description distinguishes a projection slab from a slice.
    may_be_slab = plane.thickness > 3 or series.image_type.startswith("DERIVED")
    if may_be_slab and _PROJECTION.search(series.series_description):
        return False
    x1, y1, _, x2, y2, _ = plane.orientation
    return bool(_MIN_AXIAL_COSINE <= abs(x1 * y2 - y1 * x2) <= 1.01)


def list_slices(headers: Sequence[Header]) -> list[SliceRef]:
    """Return a reference to each frame of `headers`."""
    return [SliceRef(header, frame) for header in headers for frame in range(len(header.planes))]


def build_stacks(headers: Sequence[Header]) -> tuple[list[Stack], list[InputError]]:
    """Return the stacks of one series, and the errors of its other acquisitions, largest first."""
    frames = list_slices(headers)
    slices = [slice_ref for slice_ref in frames if is_axial_slice(slice_ref)]
    if len(slices) < min(MIN_SLICE_COUNT, len(frames) / 2) or not slices:
        return [], [_make_no_slices_error(frames)]
    if len(slices) > 4 * limits.MAX_SERIES_SLICES:
        return [], [_make_size_limit_error()]
    acquisitions = [
        acquisition
        for group in _group_by_geometry(slices)
        for acquisition in _split_acquisitions(group)
    ]
    acquisitions.sort(
        key=lambda acquisition: (-len(acquisition[0]), _get_acquisition_sort_key(acquisition[0][0]))
    )
    stacks, errors = [], []
    for index, (unique_slices, members) in enumerate(acquisitions[:_MAX_STACK_COUNT]):
        key = headers[0].series.series_uid + (f"/{index}" if index else "")
        try:
            stacks += _build_regular_stacks(
                unique_slices, key, frozenset(slice_ref.header.sop_uid for slice_ref in members)
            )
        except InputError as error:
            errors.append(error)
    return stacks, errors


def _make_no_slices_error(slices: Sequence[SliceRef]) -> InputError:
    if all(_NOT_ANATOMY.search(slice_ref.header.series.image_type) for slice_ref in slices):
        return NotAxialError("it is a scout, projection or derived map, not an axial CT")
    missing_attributes = [
        name for slice_ref in slices if (name := find_missing_geometry(slice_ref.plane))
    ]
    if 2 * len(missing_attributes) > len(slices):
        return InputError(f"its images have no usable {missing_attributes[0]}")
    return NotAxialError("it is a reformat or a projection, not an axial CT")


def _make_size_limit_error() -> InputError:
    return InputError(
        f"it is over the limit of {limits.MAX_SERIES_SLICES:,} slices or {limits.MAX_SERIES_VOXELS:,} voxels"
    )


def _get_z(slice_ref: SliceRef) -> float:
    return slice_ref.plane.position[2]


def _get_acquisition_sort_key(slice_ref: SliceRef) -> tuple[datetime, int, str, int, int, str]:
    """Return a key that sorts slices in order of acquisition."""
    header = slice_ref.header
    acquisition_key = header.acquired or datetime.min, len(header.acquisition), header.acquisition
    return *acquisition_key, header.instance_number, slice_ref.frame, header.sop_uid


def _group_by_geometry(slices: Sequence[SliceRef]) -> list[SliceList]:
    exact: dict[tuple[object, ...], SliceList] = {}
    for slice_ref in sorted(slices, key=_get_acquisition_sort_key):
        series, plane = slice_ref.header.series, slice_ref.plane
        reconstruction = series.frame_of_reference, series.rows, series.columns, series.kernel
        is_derived = series.image_type.startswith("DERIVED")
        exact.setdefault(
            (*reconstruction, is_derived, plane.orientation + plane.spacing), []
        ).append(slice_ref)
    groups: list[tuple[tuple[object, ...], SliceList]] = []
    for key, members in sorted(exact.items(), key=lambda item: -len(item[1])):
        # Rounding differs from slice to slice.
        similar_groups = (
            group
            for group_key, group in groups[:_MAX_STACK_COUNT]
            if group_key[:-1] == key[:-1] and np.allclose(group_key[-1], key[-1], atol=1e-3, rtol=0)  # type: ignore[arg-type]
        )
        if (group := next(similar_groups, None)) is None:
            groups.append((key, members))
        else:
            group += members
    return [group for _, group in groups]


def _split_acquisitions(slices: SliceList) -> list[tuple[SliceList, SliceList]]:
    """Return, for each acquisition, its unique slices and its slices including duplicates."""
    chains: list[tuple[SliceList, SliceList]] = []
    has_times = _has_reliable_times(slices)
    for members in _split_by_acquisition_number(slices, has_times):
        for scan_pass in _split_passes(members):
            for index, (chain, chain_members) in enumerate(chains[:_MAX_STACK_COUNT]):
                if joined := _join_adjacent_ranges(chain, scan_pass[0]):
                    chains[index] = joined, chain_members + scan_pass[1]
                    break
            else:
                chains.append(scan_pass)
    times = [slice_ref.header.acquired for slice_ref in slices if slice_ref.header.acquired]
    is_single_acquisition = (
        not (has_times and times) or max(times) - min(times) <= MAX_ACQUISITION_GAP
    )
    if (
        len(chains) > 1
        and is_single_acquisition
        and not any(_is_contiguous(chain) for chain, _ in chains)
    ):
        # Some scanners number their slices' acquisitions in turn, or at random.
        return list(_split_passes(slices))
    return chains


def _has_reliable_times(slices: SliceList) -> bool:
    """Return whether the table seldom reverses. Some exports timestamp each slice as they copy it."""
    z_by_time = {
        slice_ref.header.acquired: _get_z(slice_ref)
        for slice_ref in sorted(slices, key=_get_acquisition_sort_key)
    }
    z_steps = np.diff(list(z_by_time.values()))
    reversal_count = int(np.count_nonzero(z_steps[1:] * z_steps[:-1] < 0))
    return len(z_by_time) < MIN_SLICE_COUNT or reversal_count < len(z_by_time) / 3


def _split_by_acquisition_number(slices: SliceList, has_times: bool) -> Iterator[SliceList]:
    """Yield runs of one Acquisition Number without a pause, in order of acquisition."""
    runs_by_number: dict[str, list[SliceList]] = {}
    for slice_ref in sorted(slices, key=_get_acquisition_sort_key):
        runs = runs_by_number.setdefault(slice_ref.header.acquisition, [])
        previous_time = runs[-1][-1].header.acquired if runs else None
        current_time = slice_ref.header.acquired
        if not runs or (
            has_times
            and previous_time
            and current_time
            and current_time - previous_time > MAX_ACQUISITION_GAP
        ):
            runs.append([])
        runs[-1].append(slice_ref)
    yield from sorted(
        itertools.chain(*runs_by_number.values()), key=lambda run: _get_acquisition_sort_key(run[0])
    )


def _split_passes(slices: SliceList) -> Iterator[tuple[SliceList, SliceList]]:
    """Yield each pass's unique slices and all of its slices. A new image at a known z starts a pass."""
    passes: list[tuple[dict[int, SliceRef], SliceList]] = [({}, [])]
    for slice_ref in sorted(slices, key=lambda slice_ref: _get_acquisition_sort_key(slice_ref)[3:]):
        position = round(_get_z(slice_ref) / _SAME_POSITION_MM)
        for by_position, members in passes[:_MAX_STACK_COUNT]:
            if position in by_position and _is_duplicate(by_position[position], slice_ref):
                members.append(slice_ref)
                break
        else:
            if position in passes[-1][0]:
                passes.append(({}, []))
            passes[-1][0][position] = slice_ref
            passes[-1][1].append(slice_ref)
    for by_position, members in passes:
        yield sorted(by_position.values(), key=_get_z), members


def _is_duplicate(first: SliceRef, second: SliceRef) -> bool:
    """Compare pixel checksums or, where the encodings differ, Instance Numbers."""
    first_header, second_header = first.header, second.header
    if first.frame != second.frame:
        return False
    if first_header.pixel_checksum == second_header.pixel_checksum:
        return (
            bool(first_header.pixel_checksum)
            or first_header.instance_number == second_header.instance_number
        )
    is_comparable = (
        first_header.series.native_format
        and first_header.series.native_format == second_header.series.native_format
    )
    is_rescaled = first.plane[-2:] != second.plane[-2:]
    return (
        is_rescaled or not is_comparable
    ) and first_header.instance_number == second_header.instance_number


def _join_adjacent_ranges(first: SliceList, second: SliceList) -> SliceList | None:
    """Join two ranges if one continues the other, or return None. The upper one supplies any overlap."""
    lower, upper = sorted((first, second), key=lambda slices: _get_z(slices[0]))
    overlap_mm = _get_z(lower[-1]) - _get_z(upper[0])
    shorter_mm = min(_get_z(slices[-1]) - _get_z(slices[0]) for slices in (lower, upper))
    if overlap_mm > -_SAME_POSITION_MM and not overlap_mm < min(_MAX_OVERLAP_MM, shorter_mm / 2):
        return None
    if overlap_mm <= -_SAME_POSITION_MM:
        return lower + upper
    cut_z = _get_z(upper[0]) - (_get_z(upper[1]) - _get_z(upper[0])) / 2
    return [slice_ref for slice_ref in lower if _get_z(slice_ref) < cut_z] + upper


def _is_contiguous(slices: SliceList) -> bool:
    gaps = np.diff([_get_z(slice_ref) for slice_ref in slices])
    thickness = slices[0].plane.thickness
    median_gap = np.median(gaps) if len(slices) >= MIN_SLICE_COUNT else np.inf
    return bool(median_gap <= 1.3 * (thickness or 5))


def _build_regular_stacks(slices: SliceList, key: str, members: frozenset[str]) -> list[Stack]:
    """Return a stack for each evenly spaced run, longest first. Only pixels show which holds the lungs."""
    if len(slices) < MIN_SLICE_COUNT:
        raise IncompleteSeriesError(
            f"it has {len(slices)} of the {MIN_SLICE_COUNT} or more slices needed"
        )
    z_values = np.array([_get_z(slice_ref) for slice_ref in slices])
    gaps, starts = np.diff(z_values), [0]
    for index, gap in enumerate(gaps):
        if abs(gap - gaps[starts[-1]]) > max(0.22, 0.2 * gaps[starts[-1]]):
            starts.append(index)

    def make_spacing_error(gap_index: int, spacing_mm: float) -> InputError:
        interval = f"between z = {z_values[gap_index]:g} and {z_values[gap_index + 1]:g}"
        description = f"{gaps[gap_index]:g} mm {interval}, where slices are {spacing_mm:g} mm apart"
        if gaps[gap_index] > 1.5 * spacing_mm:
            return IncompleteSeriesError(f"a slice is missing: there is a gap of {description}")
        return InputError(f"its slices are unevenly spaced: two lie {description}")

    runs = [
        (start, stop)
        for start, stop in itertools.pairwise([*starts, len(gaps)])
        if stop - start >= MIN_SLICE_COUNT - 1
    ]
    runs.sort(key=lambda run: z_values[run[0]] - z_values[run[1]])
    stacks, first_error = [], make_spacing_error(int(gaps.argmax()), float(np.percentile(gaps, 25)))
    for rank, (low, high) in enumerate(runs[:3]):
        ends = {"base": low - 1, "apex": high}
        truncation_errors = {
            end: make_spacing_error(gap_index, gaps[low])
            for end, gap_index in ends.items()
            if 0 <= gap_index < len(gaps)
        }
        selection = slices[low : high + 1]
        try:
            stacks.append(
                Stack(
                    selection, _build_grid(selection), key + "+" * rank, members, truncation_errors
                )
            )
        except InputError as error:
            first_error = first_error if rank else error
    if not stacks:
        raise first_error
    return stacks


def _build_grid(slices: SliceList) -> Grid:
    series, plane = slices[0].header.series, slices[0].plane
    shape = len(slices), series.rows, series.columns
    if len(slices) > limits.MAX_SERIES_SLICES or np.prod(shape) > limits.MAX_SERIES_VOXELS:
        raise _make_size_limit_error()
    positions = np.array([slice_ref.plane.position for slice_ref in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    thickness = float(np.median([slice_ref.plane.thickness for slice_ref in slices]))
    if thickness and step[2] > 1.3 * thickness:
        raise IncompleteSeriesError(
            f"there are gaps: {thickness:g} mm slices lie {step[2]:g} mm apart"
        )
    drift = positions - positions[0] - np.outer(np.arange(len(slices)), step)
    if np.abs(drift).max() > max(0.11, 0.1 * step[2]):
        raise InputError("its slices are unevenly spaced")
    return Grid(positions[0], np.vstack([step, get_plane_steps(plane)]), shape)
