"""Laws' texture energy, pooled over rotations."""

import itertools
from functools import cache, reduce
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.intensity import MOMENTS, compute_moments
from cadcore.features.roi import PARENCHYMA_REGIONS, FeatureWindow
from cadcore.segmentation.preprocessing import HU_RANGE

KERNELS = {
    "L": (1, 4, 6, 4, 1),
    "E": (-1, -2, 0, 2, 1),
    "S": (-1, 0, 2, 0, -1),
    "W": (-1, 2, 0, -2, 1),
    "R": (1, -4, 6, -4, 1),
}
_REGIONS = ("nodule", *PARENCHYMA_REGIONS)


def compute_responses(
    image: Array, mask: Array, mode: Literal["symmetric", "constant"] = "symmetric"
) -> Array:
    """Return the response in `mask` of each unit-norm kernel: one row per kernel, in C order of the axes."""
    kernels = np.array(list(KERNELS.values()), np.float32)[:, ::-1]
    kernels /= np.linalg.norm(kernels, axis=1, keepdims=True)
    # A convolution as a matrix product lets BLAS do the work.
    bank = reduce(np.kron, [kernels] * image.ndim)
    windows = sliding_window_view(np.pad(image.astype(np.float32), 2, mode), (5,) * image.ndim)
    return np.asarray(bank @ windows[mask].reshape(-1, len(bank)).T)


def _list_rotation_groups(dimensions: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations_with_replacement(range(len(KERNELS)), dimensions))[1:]


@cache
def _build_pooling_matrix(dimensions: int) -> Array:
    """Return the weights that average the rotations of each kernel."""
    kernels = list(itertools.product(range(len(KERNELS)), repeat=dimensions))
    membership = np.array(
        [
            [tuple(sorted(kernel)) == pool for kernel in kernels]
            for pool in _list_rotation_groups(dimensions)
        ]
    )
    return np.asarray(membership / membership.sum(axis=1, keepdims=True), np.float32)


def compute_energy(image: Array, mask: Array) -> Array:
    """Return the rotation-invariant energy maps of `image` in `mask`, normalized by the local mean."""
    # Offset above zero, so that the local mean that normalizes the responses is never zero.
    magnitude = np.abs(compute_responses(image - HU_RANGE[0] + 100, mask))
    return np.asarray(_build_pooling_matrix(image.ndim) @ magnitude / magnitude[0])


def _compute_slice_moments(window: FeatureWindow, mask: Array) -> Array:
    middle = len(mask) // 2
    if not mask[middle].any():
        return np.full(len(PLANAR.features), np.nan)
    return compute_moments(compute_energy(window.hu[middle], mask[middle])).ravel()


def _build_features(dimensions: int) -> list[Feature]:
    maps = [
        "".join(list(KERNELS)[kernel] for kernel in pool)
        for pool in _list_rotation_groups(dimensions)
    ]
    return [
        Feature(f"laws_{name}_{moment}", f"Laws {name} energy, {moment}")
        for name in maps
        for moment in MOMENTS
    ]


VOLUMETRIC = FeatureFamily(
    "laws",
    "The 125 Laws kernels (IBSI filter JTXT). Absolute responses are averaged over each kernel's "
    "rotations and divided by the LLL response, giving 34 maps; four moments of each.",
    _build_features(3),
    lambda window, mask: compute_moments(compute_energy(window.hu, mask)).ravel(),
    _REGIONS,
)
PLANAR = FeatureFamily(
    "laws_planar",
    "The same in the axial slice through the centroid: 25 kernels and 14 maps.",
    _build_features(2),
    _compute_slice_moments,
    _REGIONS,
)
