"""Points on ordinary vessels, chosen by geometry alone so that they suit training and testing."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume
from cadcore.segmentation.chest_wall import TISSUE_HU, segment_chest_wall

_BOX_MM = 60
# No nodule that readers overlooked is this long.
_MIN_TREE_LENGTH_MM = 30
_MIN_NODULE_DISTANCE_MM = 5.0
_CLEAR_LUNG_HU = -720
_MAX_RADIUS_MM = 7
_MIN_VESSEL_HU = -200


def sample_vessel_points(
    scan: Volume,
    nodules: Volume,
    count: int,
    rng: np.random.Generator,
    lung: Volume | None = None,
) -> Array:
    """Sample up to `count` centres of vessels' axial sections in a crop, favouring wide vessels.

    Without `lung`, any structure over 8 mm thick counts as chest wall.
    """
    shape = tuple(int(n) for n in np.ptp(scan.grid.compute_corners(), axis=0)[::-1])
    grid = Grid.from_centre(scan.grid.centre, 1.0, shape)
    hu, nodule_mask = scan.resample(grid), nodules.resample_mask(grid)
    if lung is None:
        inside = ~ndimage.binary_dilation(segment_chest_wall(hu, nodule_mask, 1.0))
    else:
        inside = ndimage.minimum_filter(lung.resample(grid, fill_value=0.0), 5) > 0.99
    if nodule_mask.any():
        inside &= ndimage.distance_transform_edt(~nodule_mask) > _MIN_NODULE_DISTANCE_MM
    trees, _ = ndimage.label((hu > TISSUE_HU - 150) & inside, np.ones((3, 3, 3)))
    lengths = [
        np.linalg.norm([extent.stop - extent.start for extent in box])
        for box in ndimage.find_objects(trees)
    ]
    is_long = np.array([0, *lengths])[trees] >= _MIN_TREE_LENGTH_MM
    radius = ndimage.distance_transform_edt(hu > TISSUE_HU, (100, 1, 1))
    is_vessel = (radius > 1) & (radius <= _MAX_RADIUS_MM) & (hu > _MIN_VESSEL_HU)
    # Among scars or opacities, a dense line may be anything.
    is_vessel &= ndimage.uniform_filter(hu < _CLEAR_LUNG_HU, 17, float) > 0.45
    centres = is_long & is_vessel & (radius >= ndimage.maximum_filter(radius, (1, 3, 3)))
    index = np.argwhere(centres[6:-6, 6:-6, 6:-6]) + 6
    weights = np.minimum(radius[tuple(index.T)], 4) ** 3
    if not len(index):
        return np.empty((0, 3))
    selected = rng.choice(index, min(count, len(index)), False, weights / weights.sum())
    return grid.to_position(selected)


def sample_lung_vessel_points(
    scan: Volume, lung: Volume, nodules: Array, count: int, rng: np.random.Generator
) -> Array:
    """Sample up to `count` vessel points in a full scan. `nodules` has rows of x, y, z, diameter."""
    points: list[Array] = []
    for centre in rng.permutation(lung.get_foreground_positions()[::97])[: 4 * count]:
        crop = scan.crop_around(centre, _BOX_MM / 2)
        nodule_mask = np.zeros(crop.grid.shape, bool)
        for *position, diameter in nodules:
            if np.linalg.norm(centre - position) < _BOX_MM + diameter:
                nodule_mask |= (
                    np.linalg.norm(crop.grid.compute_positions() - position, axis=-1)
                    < 0.7 * diameter
                )
        count_per_crop = max(2, count // 150)
        points.extend(
            sample_vessel_points(crop, Volume(nodule_mask, crop.grid), count_per_crop, rng, lung)
        )
        if len(points) >= count:
            break
    return np.reshape(points[:count], (-1, 3))
