"""The diaphragm, as a smooth height map under the lungs."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cadcore.anatomy.lungs import SIDES
from cadcore.anatomy.mediastinum.robust_fit import fit_robustly, make_monomial_basis
from cadcore.base_model import Array
from cadcore.imaging.geometry import Volume
from cadcore.imaging.morphology import close_with_box

# A lung's inferior surface is diaphragm only where it is flatter than this, in mm per mm.
_MAX_SLOPE = 2.0
_MIN_DOME_MM2 = 1000
# A dome lies at least this far below the carina.
_MIN_DEPTH_MM = 10
# Within these offsets from the carina, a lung's inferior surface may lie on the heart.
_HEART_X_MM = (-50, 100)
_HEART_MAX_Y_MM = 10
# The residuals at which a point counts as an outlier. Above the dome lie the heart and any mass.
_OUTLIER_SCALES_MM = (14.0, 5.0)
_POLYNOMIAL_DEGREE = 3


class Diaphragm(NamedTuple):
    """Two arrays with a value for each column of voxels."""

    # The continuous slice index of the surface.
    heights: Array
    # Whether lung lies on the surface there. Elsewhere it is interpolated, perhaps through a mass.
    is_observed: Array


def fit_diaphragm(sides: Volume, carina: Array) -> Diaphragm | None:
    """Fit the diaphragm to the inferior surfaces of `sides`, the labelled lungs.

    The grid of `sides` must be along the patient axes. Return None if the scan shows neither dome.
    Each dome is a cubic polynomial, which cannot follow a mass that lies on it.
    """
    spacing = sides.grid.spacing
    max_index = sides.grid.to_index(carina)[0] - _MIN_DEPTH_MM / spacing[0]
    row_mm, column_mm = (
        (np.arange(sides.grid.shape[axis]) - sides.grid.to_index(carina)[axis]) * spacing[axis]
        for axis in (1, 2)
    )
    may_be_on_heart = np.outer(
        row_mm < _HEART_MAX_Y_MM, (column_mm > _HEART_X_MM[0]) & (column_mm < _HEART_X_MM[1])
    )
    heights = np.full(sides.grid.shape[1:], np.nan)
    for label in SIDES:
        lung = sides.voxels == label
        footprint = lung.any(axis=0)
        base = lung.argmax(axis=0) - 0.5
        rise_mm = ndimage.morphological_gradient(base, 3) * spacing[0]
        is_dome = (
            ndimage.binary_erosion(footprint, iterations=2)
            & (rise_mm < _MAX_SLOPE * 2 * spacing[1])
            & (base > 0)
            & (base < max_index)
        )
        if (is_dome & ~may_be_on_heart).sum() * spacing[1:].prod() < _MIN_DOME_MM2:
            continue
        top = np.percentile(base[is_dome & ~may_be_on_heart], 97)
        is_dome &= ~may_be_on_heart | (base <= top + 1)
        indices = np.argwhere(is_dome)
        basis = make_monomial_basis(
            (indices - indices.mean(axis=0)) * spacing[1:] / 60, _POLYNOMIAL_DEGREE
        )
        base_mm = base[is_dome] * spacing[0]
        offset_mm = np.median(base_mm)
        fitted_mm = offset_mm + basis @ fit_robustly(
            basis, base_mm - offset_mm, _OUTLIER_SCALES_MM, ridge=1e-4
        )
        # Elsewhere the polynomial is extrapolated, or the lung lies on the heart.
        is_inlier = base_mm - fitted_mm < 2 * _OUTLIER_SCALES_MM[1]
        heights[tuple(indices[is_inlier].T)] = fitted_mm[is_inlier] / spacing[0]
    if np.isnan(heights).all():
        return None
    is_observed = ~np.isnan(heights)
    lungs = sides.voxels > 0
    # Where the scan cuts a lung, the diaphragm is below the first slice.
    heights[lungs[0]] = -2
    # Whatever has lung beneath it is above the diaphragm.
    limits = np.where(lungs.any(axis=0), lungs.argmax(axis=0) - 0.5, np.inf)
    return Diaphragm(
        np.minimum(_fill_missing_heights(heights), limits), close_with_box(is_observed, 1)
    )


def _fill_missing_heights(heights: Array) -> Array:
    """Replace each NaN by normalized convolution, mostly with the narrowest kernel that has data."""
    is_known = ~np.isnan(heights)
    values = np.nan_to_num(heights)
    total, weight = np.zeros((2, *heights.shape))
    for sigma, factor in ((2, 1.0), (6, 0.03), (18, 0.001), (60, 1e-6)):
        total += factor * ndimage.gaussian_filter(values, sigma)
        weight += factor * ndimage.gaussian_filter(is_known.astype(float), sigma)
    return np.asarray(np.where(is_known, values, total / weight))
