"""Recognition of fat, bands and consolidation, which the nodule models know nothing about."""

import numpy as np
from scipy import ndimage, spatial

from cadcore.findings import OpacityPattern
from cadcore.imaging.geometry import Grid, Volume

# The 10th percentile, the median and the 90th percentile of the interior must lie in these ranges.
# Ground glass and partial volume with lung can have the mean of fat, but not its uniformity.
_FAT_RANGES_HU = np.array([(-170, -40), (-130, -40), (-130, 0)])
_MIN_FAT_DEPTH_MM = 2.5
_MIN_FAT_MM3 = 100
# Elongation is the ratio of the length to the diameter of the largest inscribed sphere, and solidity
# the fraction of its convex hull that a mask fills. Irregular cancers reach an elongation of 7, so
# these limits lie beyond every nodule that the readers of the training data outlined.
_MIN_BAND_LENGTH_MM = 20
_MIN_BAND_ELONGATION = 7.5
_MAX_BAND_THICKNESS_MM = 12
_MIN_DIFFUSE_LENGTH_MM = 58
_MIN_DIFFUSE_ELONGATION = 3.5
_MAX_DIFFUSE_SOLIDITY = 0.6
_MAX_GRID_SIZE_VOXELS = 48


def classify_opacity_pattern(scan: Volume, mask: Volume) -> OpacityPattern | None:
    """Return what `mask` is if its attenuation or its shape is not a nodule's, or else None."""
    if _is_fat(scan, mask):
        return "fat"
    if np.linalg.norm(mask.grid.spacing * mask.grid.shape) < _MIN_BAND_LENGTH_MM:
        return None
    length_mm, thickness_mm, solidity = measure_shape(mask)
    is_diffuse = length_mm >= _MIN_DIFFUSE_LENGTH_MM and (
        length_mm >= _MIN_DIFFUSE_ELONGATION * thickness_mm or solidity < _MAX_DIFFUSE_SOLIDITY
    )
    if is_diffuse or length_mm >= max(_MIN_BAND_LENGTH_MM, _MIN_BAND_ELONGATION * thickness_mm):
        return "band" if thickness_mm < _MAX_BAND_THICKNESS_MM else "consolidation"
    return None


def _is_fat(scan: Volume, mask: Volume) -> bool:
    if mask.foreground_mm3 < _MIN_FAT_MM3:
        return False
    crop = scan.crop_around(mask.grid.compute_corners(), 3.0)
    foreground, spacing = mask.resample_mask(crop.grid), crop.grid.spacing
    if not foreground.any() or not -250 < np.median(crop.voxels[foreground]) < 0:
        return False
    depth_mm = ndimage.distance_transform_edt(foreground, spacing)
    interior = depth_mm > max(_MIN_FAT_DEPTH_MM, spacing[0])
    if interior.sum() * crop.grid.voxel_mm3 < _MIN_FAT_MM3:
        return False
    hu = ndimage.gaussian_filter(crop.voxels.astype(np.float32), (0, *(0.8 / spacing[1:])))
    percentiles = np.percentile(hu[interior], (10, 50, 90))
    return bool(((percentiles > _FAT_RANGES_HU[:, 0]) & (percentiles < _FAT_RANGES_HU[:, 1])).all())


def measure_shape(mask: Volume) -> tuple[float, float, float]:
    """Return the length and the inscribed diameter of `mask` in mm, and its solidity."""
    corners = mask.grid.compute_corners()
    extent_mm = np.ptp(corners, axis=0)[::-1] + 2 * mask.grid.spacing.max()
    step_mm = max(1.0, extent_mm.max() / _MAX_GRID_SIZE_VOXELS)
    shape = tuple(int(count) + 3 for count in extent_mm / step_mm)
    foreground = mask.resample_mask(Grid.from_centre(corners.mean(axis=0), step_mm, shape))
    if not foreground.any():
        return 0.0, 0.0, 1.0
    depth = ndimage.distance_transform_edt(foreground)
    surface = np.argwhere(depth == 1)
    # The face centres of the voxels give a hull even if the mask is flat.
    face_offsets = np.concatenate([np.eye(3), -np.eye(3)]) / 2
    hull = spatial.ConvexHull((surface[:, None] + face_offsets).reshape(-1, 3))
    length = spatial.distance.pdist(hull.points[hull.vertices]).max()
    return (
        float(length * step_mm),
        float(2 * depth.max() * step_mm),
        float(foreground.sum() / hull.volume),
    )
