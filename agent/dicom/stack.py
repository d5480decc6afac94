"""A regular stack of axial slices from one acquisition."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np

from agent.dicom.header import Header, ImagePlane, SeriesAttributes
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid

MIN_SLICE_COUNT = 10
# Longest pause within one breath-hold. A repeated scan shares the frame of reference but not
# the position of the lungs, so annotations do not transfer to it.
MAX_ACQUISITION_GAP = timedelta(seconds=20)
_MAX_COORDINATE_MM = 1e5


class IncompleteSeriesError(InputError):
    """The series lacks slices, which may still arrive."""


class NotAxialError(InputError):
    """The series is a localizer, a reformat or a projection. It is skipped if the study has another."""


class SliceRef(NamedTuple):
    """One frame of a CT instance. `frame` is zero-based."""

    header: Header
    frame: int

    @property
    def plane(self) -> ImagePlane:
        """The geometry of this frame."""
        return self.header.planes[self.frame]


@dataclass(frozen=True, eq=False)
class Stack:
    """Slices from the feet to the head, with the images' own rows and columns."""

    slices: Sequence[SliceRef]
    grid: Grid
    # The Series Instance UID, with a suffix for each further stack of that series.
    key: str
    # The instances of its acquisition, with duplicates and those outside its even spacing.
    acquisition_uids: frozenset[str]
    # By end ("base" or "apex"): the gap or uneven spacing at which the stack was cut.
    truncation_errors: Mapping[str, InputError]

    @property
    def series(self) -> SeriesAttributes:
        """The attributes of the first slice's series."""
        return self.slices[0].header.series

    @cached_property
    def acquired(self) -> datetime | None:
        """The earliest acquisition time of any slice."""
        return min(
            filter(None, (slice_ref.header.acquired for slice_ref in self.slices)), default=None
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the slices' content. In the file store, a file's name includes its checksum."""
        names = " ".join(
            f"{slice_ref.header.sop_uid} {slice_ref.header.path.name} {slice_ref.frame}"
            for slice_ref in self.slices
        )
        return hashlib.sha256(names.encode()).hexdigest()[:24]

    @cached_property
    def thickness(self) -> float:
        """The median Slice Thickness in mm or, if that is missing, the slice spacing."""
        median_mm = np.median([slice_ref.plane.thickness for slice_ref in self.slices])
        return float(median_mm or self.grid.spacing[0])

    @property
    def image_numbers(self) -> tuple[int, ...]:
        """Each slice's number in a PACS: its frame number, or else its Instance Number. Zero is unknown."""
        return tuple(
            slice_ref.frame + 1
            if len(slice_ref.header.planes) > 1
            else slice_ref.header.instance_number
            for slice_ref in self.slices
        )

    @property
    def length_mm(self) -> float:
        """The extent along the table."""
        return float(len(self.slices) * self.grid.spacing[0])

    @cached_property
    def _last_acquired(self) -> datetime | None:
        return max(
            filter(None, (slice_ref.header.acquired for slice_ref in self.slices)), default=None
        )

    def is_same_acquisition(self, image: Header) -> bool:
        """Return whether `image` is of the same breath-hold, so that positions on it apply to this stack."""
        if image.sop_uid in self.acquisition_uids:
            return True
        first_slice = self.slices[0]
        is_repeated_scan = (
            image.series == self.series
            and image.planes[:1]
            and image.planes[0][1:3] == first_slice.plane[1:3]
        )
        if is_repeated_scan or image.series.frame_of_reference != self.series.frame_of_reference:
            return False
        if not (image.acquired and self.acquired and self._last_acquired):
            return True
        return (
            max(self.acquired - image.acquired, image.acquired - self._last_acquired)
            <= MAX_ACQUISITION_GAP
        )

    def count_images_in_acquisition(self, images: Sequence[Header]) -> int:
        """Return how many of `images` are of this stack's acquisition."""
        return sum(map(self.is_same_acquisition, images))

    @cached_property
    def is_on_disk(self) -> bool:
        """Whether the file of every slice still exists."""
        return all(slice_ref.header.path.exists() for slice_ref in self.slices)


def get_plane_steps(plane: ImagePlane) -> Array:
    """Return the displacements in mm of one row and of one column, as a 2 x 3 array."""
    across, down = np.reshape(plane.orientation, (2, 3))
    return np.array([down * plane.spacing[0], across * plane.spacing[1]])


def get_image_grid(slice_ref: SliceRef) -> Grid:
    """Return the grid of a single slice."""
    series, in_plane = slice_ref.header.series, get_plane_steps(slice_ref.plane)
    normal = np.cross(*in_plane) / np.linalg.norm(np.cross(*in_plane))
    steps = np.vstack([normal * (slice_ref.plane.thickness or 1), in_plane])
    return Grid(np.array(slice_ref.plane.position), steps, (1, series.rows, series.columns))


def find_missing_geometry(plane: ImagePlane) -> str | None:
    """Return the name of the first geometry attribute that is missing or invalid in `plane`."""
    if len(plane.position) != 3 or max(map(abs, plane.position)) > _MAX_COORDINATE_MM:
        return "Image Position (Patient)"
    if len(plane.spacing) != 2 or not all(0.01 <= mm <= 50 for mm in plane.spacing):
        return "Pixel Spacing"
    across, down = plane.orientation[:3], plane.orientation[3:]
    if len(down) != 3 or any(abs(math.hypot(*axis) - 1) > 0.05 for axis in (across, down)):
        return "Image Orientation (Patient)"
    skew = sum(a * b for a, b in zip(across, down, strict=True))
    return "Image Orientation (Patient)" if abs(skew) > 0.05 else None
