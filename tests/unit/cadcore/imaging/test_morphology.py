"""Morphology on masks, against `scipy.ndimage`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from cadcore.imaging import morphology
from cadcore.imaging.geometry import compute_bounding_box

MASKS = arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=9))


@given(MASKS, st.integers(1, 3))
def test_mask_morphology_matches_ndimage(mask, radius):
    size = 2 * radius + 1
    assert (
        morphology.dilate_mask(mask, radius) == ndimage.binary_dilation(mask, iterations=radius)
    ).all()
    eroded = ndimage.binary_erosion(mask, iterations=radius, border_value=1)
    assert (morphology.erode_mask(mask, radius) == eroded).all()
    closed = ndimage.minimum_filter(ndimage.maximum_filter(mask, size), size)
    assert (morphology.close_with_box(mask, radius) == closed).all()


@given(MASKS)
def test_mask_bounds_match_ndimage(mask):
    assert ([compute_bounding_box(mask)] if mask.any() else []) == ndimage.find_objects(
        mask.view(np.uint8)
    )
