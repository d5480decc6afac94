"""Texture matrices and the mesh, against reference implementations."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage, spatial
from skimage import measure

from cadcore.features.matrices import TextureRegion
from cadcore.features.mesh import build_mesh


def make_level_arrays(max_level):
    shapes = st.tuples(*[st.integers(1, 9)] * 3)
    return arrays(np.uint8, shapes, elements=st.integers(0, max_level)).filter(np.any)


@given(make_level_arrays(3))
def test_zone_matrix_matches_scikit_image(levels):
    counts, sizes = TextureRegion(levels, levels > 0).compute_glszm()
    zones = measure.regionprops(measure.label(levels, connectivity=3), levels)
    assert {
        (level, sizes[column]): counts[level, column] for level, column in np.argwhere(counts)
    } == Counter((zone.intensity_max, zone.area) for zone in zones)


@given(make_level_arrays(2))
def test_run_matrix_matches_brute_force(levels):
    expected, level_by_index = Counter(), {tuple(i): levels[tuple(i)] for i in np.argwhere(levels)}
    for direction in (
        direction for direction in itertools.product((-1, 0, 1), repeat=3) if direction > (0, 0, 0)
    ):
        for index, level in level_by_index.items():
            if level_by_index.get(tuple(np.subtract(index, direction))) != level:
                ahead = (
                    level_by_index.get(tuple(np.multiply(direction, n) + index))
                    for n in itertools.count()
                )
                expected[
                    level, next(n for n, next_level in enumerate(ahead) if next_level != level)
                ] += 1
    runs = TextureRegion(levels, levels > 0).compute_glrlm()
    assert {tuple(kind): runs[tuple(kind)] for kind in np.argwhere(runs)} == expected


@given(make_level_arrays(255))
def test_grey_tone_differences_match_convolution(levels):
    kernel = np.ones((3, 3, 3))
    kernel[1, 1, 1] = 0
    total, neighbours = (
        ndimage.convolve(part.astype(float), kernel, mode="constant")
        for part in (levels, levels > 0)
    )
    used = (levels > 0) & (neighbours > 0)
    counts, sums = TextureRegion(levels, levels > 0).compute_ngtdm()
    gaps = np.abs(levels[used] - total[used] / neighbours[used])
    np.testing.assert_array_equal(counts, np.bincount(levels[used], minlength=len(counts)))
    np.testing.assert_allclose(sums, np.bincount(levels[used], gaps, len(sums)), atol=1e-9)


@given(make_level_arrays(1), arrays(float, 3, elements=st.floats(0.5, 3)))
def test_mesh_matches_marching_cubes(mask, spacing):
    vertices, faces, *_ = measure.marching_cubes(np.pad(mask, 1), 0.5, spacing=spacing)
    mesh = build_mesh(np.array(np.nonzero(mask)), spacing)
    assert mesh.area == pytest.approx(measure.mesh_surface_area(vertices, faces))
    assert mesh.volume == pytest.approx(abs(np.linalg.det(vertices[faces]).sum()) / 6)
    assert mesh.compute_convex_hull().volume == pytest.approx(spatial.ConvexHull(vertices).volume)
    np.testing.assert_allclose(mesh.vertices.std(axis=0), vertices.std(axis=0))
