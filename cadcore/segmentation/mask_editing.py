"""Manual edits of a nodule mask. Each result is on the voxel lattice of the mask's scan.

An edit that is not possible raises `InputError`, with a message for the radiologist.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage.draw import polygon2mask

from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM
from cadcore.imaging.geometry import Grid, Point, Volume, as_point, keep_largest_component
from cadcore.segmentation.measurements import crop_neighbourhood

_MAX_MERGE_GAP_MM = 10
_MIN_VOXEL_COUNT = 4


def _validate_mask(mask: Array, grid: Grid) -> Volume:
    if mask.sum() < _MIN_VOXEL_COUNT:
        raise InputError(
            f"that would leave too little of the outline: {mask.sum()} voxels, where the minimum is {_MIN_VOXEL_COUNT}"
        )
    return Volume(mask, grid).crop_to_foreground()


def tighten_mask(scan: Volume, mask: Volume) -> Volume:
    """Remove the less dense half of the boundary voxels of `mask`."""
    crop, foreground, hu = crop_neighbourhood(scan, mask)
    rim = foreground & _dilate_by_one_pixel(~foreground, crop.grid)
    return _validate_mask(foreground & ~(rim & (hu <= np.median(hu[rim]))), crop.grid)


def loosen_mask(scan: Volume, mask: Volume) -> Volume:
    """Add the denser half of the voxels adjacent to `mask`."""
    crop, foreground, hu = crop_neighbourhood(scan, mask)
    adjacent = ~foreground & _dilate_by_one_pixel(foreground, crop.grid)
    return _validate_mask(foreground | (adjacent & (hu >= np.median(hu[adjacent]))), crop.grid)


def _dilate_by_one_pixel(mask: Array, grid: Grid) -> Array:
    """Dilate by the in-plane pixel size, so that a thick slice is never added or removed whole."""
    radius_mm = 1.5 * grid.spacing[1:].max()
    return np.asarray(ndimage.distance_transform_edt(~mask, grid.spacing) <= radius_mm)


def split_mask(mask: Volume, line: Sequence[Point], view_normal: Point) -> list[Volume]:
    """Split `mask` by the plane through `line` and along `view_normal`. The larger part is first."""
    normal = np.cross(np.subtract(line[-1], line[0]), view_normal)
    side = (mask.grid.compute_positions() - line[0]) @ normal > 0
    parts = [mask.voxels & side, mask.voxels & ~side]
    if min(part.sum() for part in parts) == 0:
        raise InputError("the line does not cross the outline")
    parts.sort(key=lambda part: -int(part.sum()))
    return [Volume(keep_largest_component(part), mask.grid).crop_to_foreground() for part in parts]


def replace_slice_contour(mask: Volume, polygon: Sequence[Point]) -> Volume:
    """Replace the contents of `mask` on the slice of `polygon` with that polygon."""
    grid = _expand_grid(mask, polygon)
    edited, vertices = mask.resample_mask(grid), grid.to_index(polygon)
    slice_index = round(float(vertices[:, 0].mean()))
    edited[slice_index] = False
    adjacent = edited[max(slice_index - 1, 0) : slice_index + 2].any(axis=0)
    edited[slice_index] = polygon2mask(grid.shape[1:], vertices[:, 1:])
    if not edited[slice_index].any():
        raise InputError("the drawing encloses nothing")
    if not (edited[slice_index] & (adjacent | mask.resample_mask(grid)[slice_index])).any():
        raise InputError("the drawing does not touch the nodule")
    return _validate_mask(edited, grid)


def merge_masks(first: Volume, second: Volume) -> Volume:
    """Return the union of two masks that are at most `_MAX_MERGE_GAP_MM` apart."""
    grid = _expand_grid(first, second.grid.compute_corners())
    first_voxels, second_voxels = first.resample_mask(grid), second.resample_mask(grid)
    if (
        ndimage.distance_transform_edt(~first_voxels, grid.spacing)[second_voxels].min()
        > _MAX_MERGE_GAP_MM
    ):
        raise InputError(f"the two nodules are over {_MAX_MERGE_GAP_MM} mm apart")
    return _validate_mask(first_voxels | second_voxels, grid)


def _expand_grid(mask: Volume, positions: ArrayLike) -> Grid:
    """Return the grid of `mask`, expanded to contain `positions`."""
    grid = mask.grid
    index = np.vstack([grid.to_index(positions), grid.to_index(grid.compute_corners())])
    low, high = np.floor(index.min(axis=0)), np.ceil(index.max(axis=0))
    if not ((high - low) * grid.spacing).max() <= MAX_NODULE_SIZE_MM:
        raise InputError(f"the outline would be over {MAX_NODULE_SIZE_MM:g} mm long")
    return Grid(grid.to_position(low), grid.steps, tuple(int(n) + 1 for n in high - low))


def find_deepest_position(mask: Volume) -> Point:
    """Return the position in `mask` that is furthest from its boundary."""
    depth = ndimage.distance_transform_edt(np.pad(mask.voxels, 1), mask.grid.spacing)
    return as_point(
        mask.grid.to_position(np.subtract(np.unravel_index(depth.argmax(), depth.shape), 1))
    )
