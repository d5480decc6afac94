"""Patches: the original voxels around a nodule, retained after the scan is purged."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from cadcore.base_model import FrozenModel
from cadcore.imaging.geometry import Volume

# Covers the feature window, and template matching in a later scan.
_MARGIN_MM = 34


class Patch(FrozenModel):
    """A crop of a scan around one nodule."""

    scan: Volume


def extract_patch(scan: Volume, position: ArrayLike, long_axis_mm: float) -> Patch:
    """Crop `scan` around a nodule, wide enough for a capture that shows twice the long axis."""
    return Patch(scan=scan.crop_around(position, max(_MARGIN_MM + long_axis_mm / 2, long_axis_mm)))


def find_nearest_patch(patches: Iterable[Volume], position: ArrayLike) -> Volume | None:
    """Return the patch whose centre is nearest to `position`, or None if none is near enough."""

    def compute_centre_distance(patch: Volume) -> float:
        return float(np.linalg.norm(patch.grid.centre - np.asarray(position)))

    # Near the edge of a patch there is too little context for segmentation or matching.
    usable = [
        patch
        for patch in patches
        if patch.grid.contains(position) and compute_centre_distance(patch) <= _MARGIN_MM / 2
    ]
    return min(usable, key=compute_centre_distance, default=None)
