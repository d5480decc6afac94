"""A full-size chest phantom that tests modify."""

from functools import cache

import numpy as np

from agent.demo.phantom import ChestPhantom
from cadcore.findings import Acquisition
from cadcore.imaging.geometry import Volume
from tests.support.caching import segment_chest_cached
from tests.support.factories import scan_phantom

SCREENING = Acquisition(
    kernel="STANDARD", slice_mm=1.25, interval_mm=1.25, kvp=120, ctdi_vol_mgy=1.8
)


@cache
def get_plain_scan():
    return scan_phantom(ChestPhantom(), 2.5, 1.5, matrix=300)


@cache
def get_plain_anatomy():
    return segment_chest_cached(get_plain_scan())


def copy_plain_scan():
    """Return a modifiable copy of the scan, and the x, y and z of its voxels."""
    scan = Volume(get_plain_scan().voxels.copy(), get_plain_scan().grid)
    return scan, *np.broadcast_arrays(*get_coordinates(scan.grid))


def get_coordinates(grid):
    """Return x, y and z of an axial `grid`, as arrays that broadcast to its shape."""
    indices = np.indices(grid.shape, sparse=True)
    return [
        (grid.origin[2 - axis] + indices[axis] * grid.steps[axis, 2 - axis]).astype(np.float32)
        for axis in (2, 1, 0)
    ]


def make_ball_mask(grid, centre, radius_mm):
    x, y, z = get_coordinates(grid)
    squared_mm2 = (x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (z - centre[2]) ** 2
    return Volume(squared_mm2 < radius_mm**2, grid)


def compute_lung_litres(anatomy):
    """Return the volumes of the right and the left lung."""
    return [(anatomy.sides == side).sum() * anatomy.coarse.grid.voxel_mm3 / 1e6 for side in (1, 2)]
