"""A small CT series with no anatomy, for tests that only parse DICOM."""

import numpy as np

from cadcore.imaging.geometry import Grid, Volume
from tests.support.environment import TODAY
from tests.support.factories import convert_to_ct_series

GRID = Grid.from_centre((0, 0, 0), (2.5, 1.0, 1.0), (12, 130, 180))


def make_small_series(slice_count=GRID.shape[0], **attributes):
    """Return the first `slice_count` slices of `GRID`, filled with noise."""
    shape = (slice_count, *GRID.shape[1:])
    voxels = np.random.default_rng(0).integers(-1000, 100, shape, np.int16)
    return convert_to_ct_series(Volume(voxels, GRID), TODAY, **attributes)
