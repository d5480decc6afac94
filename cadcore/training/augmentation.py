"""Copy-paste augmentation: pastes a real nodule into another lung."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.imaging.geometry import Grid, Volume


def compute_tissue_fraction(source: Volume, mask: Volume) -> tuple[Volume, float]:
    """Return the fraction of each voxel that the nodule fills, and its tissue's HU."""
    cropped_mask = mask.crop_to_foreground(3.0)
    hu = source.resample(cropped_mask.grid)
    rim = ndimage.gaussian_filter(
        cropped_mask.voxels.astype(np.float32), 0.8 / cropped_mask.grid.spacing
    )
    lung_hu = min(float(np.percentile(hu, 15)), -750.0)
    tissue_hu = max(30.0, float(np.percentile(hu[cropped_mask.voxels], 90)))
    return Volume(
        np.clip((hu - lung_hu) / (tissue_hu - lung_hu), 0, 1) * np.clip(3 * rim, 0, 1),
        cropped_mask.grid,
    ), tissue_hu


def paste_nodule(
    scan: Volume, source: Volume, mask: Volume, position: ArrayLike, scale: float = 1.0
) -> None:
    """Paste the nodule `mask` of `source` into `scan`, in place, centred at `position`.

    Its tissue displaces only air, so vessels show through ground glass.
    """
    filled, tissue_hu = compute_tissue_fraction(source, mask)
    cropped_mask, fraction = mask.crop_to_foreground(3.0), filled.voxels
    origin = np.asarray(position) + scale * (cropped_mask.grid.origin - cropped_mask.centroid)
    moved = Grid(origin, scale * cropped_mask.grid.steps, cropped_mask.grid.shape)
    # A thick slice averages what thinner ones resolve.
    added_mm2 = max(scan.grid.spacing[0] ** 2 - moved.spacing[0] ** 2, 0) / 12
    fraction = ndimage.gaussian_filter1d(fraction, np.sqrt(added_mm2) / moved.spacing[0] + 1e-6, 0)
    target = scan.crop_around(moved.compute_corners(), 1.0)
    original_hu = target.voxels.astype(np.float32)
    target.voxels[...] = original_hu + Volume(fraction, moved).resample(
        target.grid, 0.0
    ) * np.maximum(tissue_hu - original_hu, 0)
