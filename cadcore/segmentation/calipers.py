"""Long- and short-axis diameters of a mask, as a radiologist measures them."""

import numpy as np
from scipy import ndimage, spatial
from skimage import measure

from cadcore.base_model import Array
from cadcore.findings import Calipers, ImagePlane
from cadcore.imaging.geometry import Volume, as_point

THIN_SLICE_MM = 1.5
# A non-axial plane is used only if its long axis exceeds the axial one by this factor.
_MIN_NON_AXIAL_RATIO = 1.4


def measure_calipers(mask: Volume) -> Calipers:
    """Measure the long and short axis of `mask`, normally in the axial plane.

    Thick slices elongate every nodule along the table axis, so only thin ones allow another plane.
    """
    axial, spacing = measure_calipers_in_plane(mask, 0), mask.grid.spacing
    height = (np.ptp(np.nonzero(mask.voxels)[0]) + 1) * spacing[0]
    if spacing[0] > THIN_SLICE_MM or height <= axial.long_mm:
        return axial
    non_axial = max(
        (measure_calipers_in_plane(mask, axis) for axis in (1, 2)),
        key=lambda calipers: calipers.long_mm,
    )
    return (
        non_axial
        if non_axial.long_mm - spacing[0] > _MIN_NON_AXIAL_RATIO * axial.long_mm
        else axial
    )


def measure_calipers_in_plane(mask: Volume, axis: int) -> Calipers:
    """Return the longest calipers among the larger slices perpendicular to the array `axis`."""
    stack = np.moveaxis(mask.voxels, axis, 0)
    areas = stack.sum(axis=(1, 2))
    slice_calipers = [
        measure_slice_calipers(mask, axis, int(index))
        for index in np.flatnonzero(areas >= 0.6 * areas.max())
    ]
    return max(slice_calipers, key=lambda calipers: (calipers.long_mm, calipers.short_mm))


def measure_slice_calipers(mask: Volume, axis: int, index: int) -> Calipers:
    """Measure the longest diameter of slice `index` along `axis`, and the width perpendicular to it."""
    spacing = np.delete(mask.grid.spacing, axis)
    points = extract_contour(np.take(mask.voxels, index, axis)) * spacing
    points = points[spatial.ConvexHull(points).vertices]
    lengths = spatial.distance.cdist(points, points)
    start, end = points[list(np.unravel_index(lengths.argmax(), lengths.shape))]
    long_direction = (end - start) / lengths.max()
    short_direction = np.array([long_direction[1], -long_direction[0]])
    short_offsets = (points - start) @ short_direction
    extremes = points[[short_offsets.argmin(), short_offsets.argmax()]]
    intersection = start + long_direction * ((extremes - start) @ long_direction).mean()
    ends = np.array(
        [
            start,
            end,
            intersection + short_offsets.min() * short_direction,
            intersection + short_offsets.max() * short_direction,
        ]
    )
    first, second, third, fourth = map(
        as_point, mask.grid.to_position(np.insert(ends / spacing, axis, index, 1)).round(2)
    )
    planes: tuple[ImagePlane, ...] = ("sagittal", "coronal", "axial")
    return Calipers(
        plane=planes[np.abs(mask.grid.steps[axis]).argmax()],
        long_mm=lengths.max(),
        short_mm=np.ptp(short_offsets),
        long_ends=(first, second),
        short_ends=(third, fourth),
    )


def extract_contour(section: Array) -> Array:
    """Return sub-pixel points on the smoothed boundary of the 2-D mask `section`."""
    padded = np.pad(section, 2).astype(float)
    smooth = ndimage.gaussian_filter(padded, 0.7)
    # Smoothing would erase single pixels and thin spurs, so each pixel is clamped to its side of 0.5.
    blend = np.where(padded > 0, np.maximum(smooth, 0.55), np.minimum(smooth, 0.45))
    return np.asarray(np.concatenate(measure.find_contours(blend, 0.5)) - 2)
