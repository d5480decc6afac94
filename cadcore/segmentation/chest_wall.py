"""Segmentation of the chest wall and mediastinum next to a nodule."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array

TISSUE_HU = -400
_WALL_RADIUS_MM = 4.0


def segment_chest_wall(hu: Array, nodule: Array, spacing_mm: float) -> Array:
    """Return the tissue outside `nodule` that is too thick to be a vessel. Voxels are isotropic."""
    tissue = (hu > TISSUE_HU) & ~nodule
    deep = ndimage.distance_transform_edt(tissue) * spacing_mm > _WALL_RADIUS_MM
    if not deep.any():
        return np.asarray(deep)
    wall = ndimage.distance_transform_edt(~deep) * spacing_mm <= _WALL_RADIUS_MM + 2
    return np.asarray(wall & ~nodule)
