"""Calcification patterns. A benign pattern ends follow-up, so an ambiguous one is `other`."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.findings import Calcification

_CALCIUM_HU = 200
# Contrast enhancement and a sharp kernel's overshoot exceed 200 HU, but not this value.
_CERTAIN_HU = 350
_MAX_BENIGN_DIAMETER_MM = 30
_MIN_MASS_MM3 = 14_000


def classify_calcification(
    hu: Array, mask: Array, interior: Array, spacing: Array, blood_hu: float | None
) -> Calcification:
    """Classify the calcification in `mask`, whose `interior` excludes the partial-volume rim.

    `hu` is unclipped and lightly smoothed. Calcium must be denser than `blood_hu`.
    """
    blood_hu = blood_hu or 0
    # The rim of a mass may include an adjacent rib or calcified lymph node.
    region = interior if mask.sum() * spacing.prod() > _MIN_MASS_MM3 else mask
    if hu[region].max() < max(_CERTAIN_HU, 1.2 * blood_hu + 180):
        return "none"
    calcium = mask & (hu >= max(_CALCIUM_HU, blood_hu + 60))
    radius = (3 * mask.sum() * spacing.prod() / (4 * np.pi)) ** (1 / 3)
    offset = (np.argwhere(calcium).mean(axis=0) - np.argwhere(mask).mean(axis=0)) * spacing
    if np.linalg.norm(offset) > max(0.2 * radius, 0.6) or 2 * radius > _MAX_BENIGN_DIAMETER_MM:
        return "other"
    depth = ndimage.distance_transform_edt(mask, spacing)
    if calcium[interior].mean() >= 0.9:
        return "complete"
    calcium_fraction = calcium.sum() / mask.sum()
    largest_slice = calcium[calcium.sum(axis=(1, 2)).argmax()]
    if (
        calcium_fraction >= 0.2
        and ndimage.binary_fill_holes(largest_slice).sum() > 1.15 * largest_slice.sum()
    ):
        return "concentric"
    labels, _ = ndimage.label(calcium)
    component_sizes = np.bincount(labels.ravel())[1:]
    if (
        calcium_fraction >= 0.1
        and component_sizes.max() >= 0.9 * component_sizes.sum()
        and calcium.flat[depth.argmax()]
    ):
        return "central"
    if calcium_fraction >= 0.2 and (component_sizes * spacing.prod() >= 14).sum() >= 3:
        return "popcorn"
    return "other"
