"""Builds a 3-D mask from an annotation's 2-D slices, which are SEG frames or rasterized contours."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from agent.dicom.annotations.types import ROUNDING_MM, ImageIndex
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid, Volume

# A reader may draw only every second or third slice. A longer gap separates two lesions.
_MAX_SKIPPED_SLICES = 3
_MAX_SKIP_MM = 6.0
_MAX_STEP_MM = 10.0
_MAX_VOXEL_COUNT = 400_000_000


class MaskSlice(NamedTuple):
    """A 2-D mask in one plane. All slices of an annotation have the same in-plane steps."""

    # Patient coordinates of its first pixel, in mm.
    position: Array
    mask: Array


def stack_mask_slices(
    mask_slices: Sequence[MaskSlice],
    plane_steps: Array,
    images: ImageIndex,
    nominal_spacing_mm: float,
) -> Volume:
    """Return `mask_slices` as a volume, with skipped slices interpolated.

    Their positions set the slice spacing; `nominal_spacing_mm` is used only where those are ambiguous.
    """
    normal = np.cross(*plane_steps) / np.linalg.norm(np.cross(*plane_steps))
    positions = np.array([mask_slice.position for mask_slice in mask_slices])
    heights = positions @ normal
    ordered = np.sort(heights)
    levels = ordered[np.r_[True, np.diff(ordered) > ROUNDING_MM]]
    min_gap_mm = float(np.diff(levels).min(initial=np.inf))
    spacing = images.find_slice_spacing(positions, normal)
    if spacing is None:
        spacing = (
            min_gap_mm
            if min_gap_mm <= max(_MAX_STEP_MM, nominal_spacing_mm)
            else nominal_spacing_mm
        )
        # Frames may be left out, so a stated spacing that divides the gaps is the true one.
        if (
            nominal_spacing_mm < spacing
            and abs(spacing / nominal_spacing_mm - round(spacing / nominal_spacing_mm)) < 0.02
        ):
            spacing = (
                nominal_spacing_mm
                if len(levels) < 3 or np.ptp(np.diff(levels)) > ROUNDING_MM
                else spacing
            )
    slice_count = np.rint(np.ptp(heights) / spacing) + 1
    spacing = float(np.ptp(heights) / (slice_count - 1)) if slice_count > 1 else spacing
    steps = np.vstack([normal * spacing, plane_steps])
    corners = np.rint((positions - positions[heights.argmin()]) @ np.linalg.inv(steps))
    low = corners.min(axis=0)
    shape = (corners - low + [(1, *mask_slice.mask.shape) for mask_slice in mask_slices]).max(
        axis=0
    )
    if not np.prod(shape) <= _MAX_VOXEL_COUNT:
        raise InputError("the outline's sections are too far apart to be one region")
    voxels = np.zeros(shape.astype(int), bool)
    for (level, top, left), (_, mask) in zip((corners - low).astype(int), mask_slices, strict=True):
        voxels[level, top : top + mask.shape[0], left : left + mask.shape[1]] |= mask
    _interpolate_skipped_slices(voxels, spacing)
    return Volume(voxels, Grid(positions[heights.argmin()] + low @ steps, steps, voxels.shape))


def _interpolate_skipped_slices(voxels: Array, spacing: float) -> None:
    """Fill, in place, the slices skipped between overlapping components, by their signed distances."""
    drawn_indices = np.flatnonzero(voxels.any(axis=(1, 2)))
    min_gap = np.diff(drawn_indices).min(initial=len(voxels))
    for below, above in itertools.pairwise(drawn_indices):
        gap = above - below
        is_regular = gap == min_gap and gap * spacing <= _MAX_STEP_MM
        is_short = gap <= _MAX_SKIPPED_SLICES + 1 and gap * spacing <= _MAX_SKIP_MM
        if gap > 1 and (is_regular or is_short):
            overlap = voxels[below] & voxels[above]
            if overlap.any():
                distances = [
                    _compute_signed_distance(voxels[level], overlap) for level in (below, above)
                ]
                for step in range(1, gap):
                    voxels[below + step] = (gap - step) * distances[0] + step * distances[1] > 0


def _compute_signed_distance(mask: Array, overlap: Array) -> Array:
    labels, _ = ndimage.label(mask)
    component = np.pad(np.isin(labels, labels[overlap]), 1)
    inside, outside = (ndimage.distance_transform_edt(side) for side in (component, ~component))
    return np.asarray((inside - outside)[1:-1, 1:-1])
