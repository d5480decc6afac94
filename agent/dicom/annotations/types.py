"""Types and helpers that the readers of annotations share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydicom import Dataset

from agent.dicom.annotations.label_parser import AnnotationLabel, AnnotationRole
from agent.dicom.elements import get_numbers, get_text, iter_items
from agent.dicom.header import Header
from agent.dicom.series_selection import build_study_stacks
from agent.dicom.stack import SliceRef, find_missing_geometry, get_plane_steps
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM, Lobe, ReaderValues
from cadcore.imaging.geometry import Point, Volume, as_point
from cadcore.reasons import Reason, get_error_reason
from cadcore.seeds import AnnotationSeed

# Positions are written as short decimals.
ROUNDING_MM = 0.11


@dataclass(frozen=True)
class Annotation:
    """One of: a seed, a lobe's mask, a key image, or the problem that prevents any of those."""

    seed: AnnotationSeed | None = None
    lobe: tuple[Lobe, Volume] | None = None
    key_image: SliceRef | None = None
    problem: Reason | None = None
    # Set if the problem is that the label names something else, or if the seed is of a margin.
    role: AnnotationRole | None = None
    position: Point | None = None
    frame_of_reference: str = ""
    tracking_uid: str = ""
    # The image that it was drawn on.
    image: Header | None = None
    # The software that made it, or None if a reader did.
    software_name: str | None = None
    reader_values: ReaderValues | None = None

    def reject(self, error: InputError) -> "Annotation":
        """Return a copy whose problem is `error`."""
        return replace(self, problem=get_error_reason(error))


class ImageIndex:
    """The instances of a study, by SOP Instance UID."""

    def __init__(self, headers: Iterable[Header]) -> None:
        self._headers = {header.sop_uid: header for header in headers}

    def __contains__(self, sop_uid: str) -> bool:
        return sop_uid in self._headers

    def resolve_reference(self, reference: Dataset) -> list[SliceRef]:
        """Return the CT frames that the item `reference` names. Raise `InputError` if they are unusable."""
        header = self._headers.get(get_text(reference, "ReferencedSOPInstanceUID"))
        if header is None or header.kind != "ct":
            raise InputError("the marked image is not here")
        frames = [
            int(frame_value) - 1 for frame_value in get_numbers(reference, "ReferencedFrameNumber")
        ]
        if len(header.planes) == 1 or not frames:
            frames = list(range(len(header.planes)))
        if not all(
            0 <= frame_value < len(header.planes)
            and not find_missing_geometry(header.planes[frame_value])
            for frame_value in frames
        ):
            raise InputError("the marked image has no place in the patient")
        if "LOCALIZER" in header.series.image_type:
            raise InputError("the mark is on a scout, which gives no depth")
        return [SliceRef(header, frame) for frame in frames]

    def find_header(self, reference: Dataset) -> Header | None:
        """Return the CT image that the item `reference` names, or None if it is not in the study."""
        header = self._headers.get(get_text(reference, "ReferencedSOPInstanceUID"))
        return header if header and header.kind == "ct" else None

    def find_slice_spacing(self, positions: Array, normal: Array) -> float | None:
        """Return the spacing in mm of the finest stack on whose slices all `positions` lie, along `normal`."""
        spacings = []
        for slice_positions in self._slice_positions:
            levels = np.unique(np.round(slice_positions @ normal, 2))
            heights = positions @ normal
            above = np.searchsorted(levels, heights - ROUNDING_MM).clip(max=len(levels) - 1)
            if len(levels) > 1 and np.abs(levels[above] - heights).max() <= ROUNDING_MM:
                nearby_gaps = np.diff(levels[max(above.min() - 1, 0) : above.max() + 2])
                spacings.append(float(np.median(nearby_gaps)))
        return min((mm for mm in spacings if mm > 2 * ROUNDING_MM), default=None)

    @cached_property
    def _slice_positions(self) -> list[Array]:
        return [
            np.array([slice_ref.plane.position for slice_ref in stack.slices])
            for stack in build_study_stacks(self._headers.values())
        ]

    def find_frame_of_reference(self, sop_uids: Iterable[str]) -> str:
        """Return the Frame of Reference UID of the first CT image among `sop_uids`, or ""."""
        known = (self._headers[uid] for uid in sop_uids if uid in self._headers)
        return next(
            (header.series.frame_of_reference for header in known if header.kind == "ct"), ""
        )


def pixel_to_patient_coordinates(image: SliceRef, columns_and_rows: Array) -> Array:
    """Convert graphic coordinates on `image`, whose origin is the first pixel's corner, to mm."""
    return np.asarray(
        image.plane.position + (columns_and_rows[:, ::-1] - 0.5) @ get_plane_steps(image.plane)
    )


def join_code_meanings(*datasets: Dataset, sequences: Iterable[str] = ()) -> str:
    """Return the Code Meanings of the items of `sequences` in `datasets`, joined by spaces."""
    codes = (
        code for dataset in datasets for name in sequences for code in iter_items(dataset, name)
    )
    return " ".join(get_text(code, "CodeMeaning") for code in codes)


def make_graphic_seed(
    graphic_type: str, points: Array, label: AnnotationLabel, is_arrow: bool = False
) -> AnnotationSeed:
    """Return a seed at the tip of an arrow, or else at the centre of the graphic's `points` (mm)."""
    if not len(points) or not np.isfinite(points).all():
        raise InputError("the mark has no coordinates")
    if is_arrow or graphic_type in ("CIRCLE", "POINT"):
        position = points[0]
    else:
        position = (points.min(axis=0) + points.max(axis=0)) / 2
    span_mm = np.linalg.norm(np.ptp(points, axis=0)) * (2 if graphic_type == "CIRCLE" else 1)
    if not is_arrow and span_mm > MAX_NODULE_SIZE_MM:
        raise InputError(f"the mark is {span_mm:.0f} mm across, too large for a nodule")
    return AnnotationSeed(
        position=as_point(position), lobe=label.lobe, objection=label.exclusion_reason
    )
