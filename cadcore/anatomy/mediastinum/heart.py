"""The heart, as a smooth star-shaped surface that is fitted to the ends of rays from its centre."""

import numpy as np
from scipy import ndimage

from cadcore.anatomy.mediastinum.robust_fit import fit_robustly, make_monomial_basis
from cadcore.base_model import Array
from cadcore.imaging.geometry import Volume

_RAY_COUNT = 600
_RAY_DISTANCES_MM = np.arange(16.0, 100.0, 2.0)
_FAT_HU = -35
_LUNG_HU = -400
# The residuals at which a ray counts as an outlier. A short ray ends in epicardial fat, and a long
# one in a vessel, the liver or a mass.
_OUTLIER_SCALES_MM = (10.0, 7.0)
_POLYNOMIAL_DEGREE = 3
_RECENTRING_COUNT = 3
_MIN_DEPTH_MM = 15
_TYPICAL_RADIUS_MM = 50
# The coronary arteries and the pericardium lie within about this distance of the myocardium.
_EPICARDIAL_MARGIN_MM = 3


def segment_heart(chest: Volume, region: Array) -> Array:
    """Return the mask of the heart with its epicardial fat, which is empty if there is no heart.

    `chest` is isotropic. The mask `region` excludes the abdomen, the spine and the upper mediastinum.
    """
    tissue = region & (chest.voxels > _FAT_HU)
    # The deepest point is found on a grid of twice the spacing, which is eight times as fast.
    depth = ndimage.distance_transform_edt(np.pad(tissue[::2, ::2, ::2], 1))[1:-1, 1:-1, 1:-1]
    heart = np.zeros(region.shape, bool)
    if depth.max() * 2 * chest.grid.spacing[0] < _MIN_DEPTH_MM:
        return heart
    centre = chest.grid.to_position(2 * np.argwhere(depth > 0.75 * depth.max()).mean(axis=0))
    directions = _make_directions()
    basis = make_monomial_basis(directions, _POLYNOMIAL_DEGREE)
    for _ in range(_RECENTRING_COUNT):
        origin = centre
        lengths_mm = _cast_rays(Volume(tissue, chest.grid), origin, directions)
        coefficients = fit_robustly(
            basis, lengths_mm - _TYPICAL_RADIUS_MM, _OUTLIER_SCALES_MM, ridge=3e-4
        )
        radii_mm = np.maximum(_TYPICAL_RADIUS_MM + basis @ coefficients, 1)
        centre = origin + 0.75 * np.average(directions * radii_mm[:, None], 0, radii_mm**3)
    box = chest.grid.compute_box(origin + directions * radii_mm[:, None], 2 * _EPICARDIAL_MARGIN_MM)
    is_possible = region[box] & (chest.voxels[box] > _LUNG_HU)
    offsets = chest.grid.crop(box).compute_positions()[is_possible] - origin
    distances_mm = np.maximum(np.linalg.norm(offsets, axis=1), 1e-6)
    voxel_basis = make_monomial_basis(offsets / distances_mm[:, None], _POLYNOMIAL_DEGREE)
    heart[box][is_possible] = (
        distances_mm <= _TYPICAL_RADIUS_MM + _EPICARDIAL_MARGIN_MM + voxel_basis @ coefficients
    )
    return heart


def _make_directions() -> Array:
    """Return `_RAY_COUNT` unit vectors on a Fibonacci lattice."""
    indices = np.arange(_RAY_COUNT) + 0.5
    z = 1 - 2 * indices / _RAY_COUNT
    azimuths = np.pi * (1 + 5**0.5) * indices
    radii = np.sqrt(1 - z**2)
    return np.column_stack([radii * np.cos(azimuths), radii * np.sin(azimuths), z])


def _cast_rays(tissue: Volume, origin: Array, directions: Array) -> Array:
    """Return the distance in mm from `origin` at which each ray first leaves the mask `tissue`."""
    indices = tissue.grid.to_index(origin + directions[:, None] * _RAY_DISTANCES_MM[:, None])
    is_inside = ndimage.map_coordinates(tissue.voxels, np.moveaxis(indices, -1, 0), order=0)
    is_inside[:, -1] = False
    return np.asarray(_RAY_DISTANCES_MM[is_inside.argmin(axis=1)] - 1)
