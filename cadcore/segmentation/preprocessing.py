"""Input preprocessing for the networks, shared by training and inference.

A view is the resampled cube around one position that a network receives.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume

# The training crops are clipped to this range, so every input must be clipped to it too.
HU_RANGE = (-1024.0, 300.0)
VIEW_SHAPE = (24, 32, 32)
INITIAL_WIDTH_MM = 32.0
CHANNEL_COUNT = 4

_OFFSETS = Grid.from_centre((0, 0, 0), 2 / np.array(VIEW_SHAPE), VIEW_SHAPE).compute_positions()
CENTRE_PROXIMITY = np.exp(-3 * np.linalg.norm(_OFFSETS, axis=-1))


def make_view_grid(centre: ArrayLike, width_mm: float) -> Grid:
    """Return the grid of a view that is `width_mm` wide along each axis."""
    return Grid.from_centre(centre, width_mm / np.array(VIEW_SHAPE), VIEW_SHAPE)


def compute_segmenter_width(extent_mm: float) -> float:
    """Return the view width in mm that frames a nodule. It fits a training crop, except for a mass."""
    return max(19.2, min(1.5 * extent_mm + 9, 42.0), 1.3 * extent_mm)


def compute_classifier_width(extent_mm: float) -> float:
    """Return the view width in mm that shows whether a structure ends, or continues as a vessel does."""
    return max(INITIAL_WIDTH_MM, compute_segmenter_width(extent_mm))


def measure_extent(mask: Volume) -> float:
    """Return the longest side in mm of the bounding box of `mask`."""
    index = np.argwhere(mask.voxels)
    return float(((np.ptp(index, axis=0) + 0.5) * mask.grid.spacing).max())


def make_output_grid(grid: Grid) -> Grid:
    """Return the output grid of a network that has stride 2 on the input `grid`."""
    return Grid(
        grid.to_position((0.5, 0.5, 0.5)), 2 * grid.steps, tuple(n // 2 for n in grid.shape)
    )


def normalize_hu(hu: Any) -> Any:
    """Scale attenuation to the input range of the networks. `hu` is an array or a tensor."""
    return (hu + 500) / 400


def build_network_input(
    scan: Volume, view: Grid, hu_range: tuple[float, float] = HU_RANGE
) -> Array:
    """Return four channels on `view`: attenuation, proximity to the centre, scale and slice spacing."""
    crop = scan.crop_around(view.compute_corners(), float(scan.grid.spacing.max()))
    attenuation = Volume(np.clip(crop.voxels, *hu_range), crop.grid).resample(view)
    channels = np.empty((CHANNEL_COUNT, *VIEW_SHAPE), np.float32)
    channels[0] = normalize_hu(attenuation)
    channels[1] = 2 * CENTRE_PROXIMITY
    channels[2], channels[3] = encode_spacings(view.spacing[2], scan.grid.spacing[0])
    return channels


def encode_spacings(pixel_mm: ArrayLike, slice_mm: ArrayLike) -> tuple[Array, Array]:
    """Return the input channels for a view's pixel size and its scan's slice spacing."""
    # The scale of a mass is capped at that of the largest training nodule.
    return np.log(np.minimum(pixel_mm, 1.5) / 0.9), 0.5 * np.log(np.minimum(slice_mm, 5.0) / 1.5)
