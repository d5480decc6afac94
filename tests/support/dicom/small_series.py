"""CT series for tests in which the pixels do not matter."""

from datetime import timedelta

import numpy as np

from cadcore.imaging.geometry import Grid, Volume
from tests.support.environment import TODAY
from tests.support.factories import convert_to_ct_series


def make_small_series(slice_count=1, days_ago=0, **attributes):
    """Return `slice_count` slices of 32 x 32 pixels, in a new study."""
    grid = Grid.from_centre((0, 0, 0), (2.5, 1, 1), (slice_count, 32, 32))
    voxels = np.random.default_rng(0).integers(0, 100, grid.shape, np.int16)
    return convert_to_ct_series(Volume(voxels, grid), TODAY - timedelta(days_ago), **attributes)
