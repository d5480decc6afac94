"""Grids and resampling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cadcore.imaging.geometry import Grid, Volume


@given(st.integers(0, 1000), st.tuples(*[st.floats(-50, 50)] * 3))
def test_grid_index_inverts_position(seed, index):
    generator = np.random.default_rng(seed)
    grid = Grid(
        generator.normal(0, 200, 3),
        Rotation.random(rng=generator).as_matrix() * generator.uniform(0.3, 5, (3, 1)),
        (4, 5, 6),
    )
    np.testing.assert_allclose(grid.to_index(grid.to_position(index)), index, atol=1e-6)


@given(
    st.integers(0, 2**16), st.sampled_from([None, 0.0, -1350.0]), st.sampled_from([None, 0, 1, 2])
)
def test_volume_resample_matches_scipy(seed, fill_value, along_rows):
    generator = np.random.default_rng(seed)
    voxels = generator.integers(-1000, 1000, generator.integers(1, 9, 3))
    steps = generator.normal(0, 1, (3, 3))
    if along_rows is not None:
        steps *= (np.arange(3) == along_rows)[:, None] == (np.arange(3) == 0)
    target = Grid(generator.normal(3, 3, 3), steps, (4, 5, 6))
    index = np.moveaxis(target.compute_positions()[..., ::-1], -1, 0)
    mode = "nearest" if fill_value is None else "grid-constant"
    expected = ndimage.map_coordinates(voxels, index, float, 1, mode, fill_value or 0.0)
    volume = Volume(voxels, Grid.from_spacing((0, 0, 0), 1, voxels.shape))
    np.testing.assert_allclose(volume.resample(target, fill_value), expected, atol=1e-3)
