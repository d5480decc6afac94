"""The sizes that features are defined on. Trained models fix them, so they may differ from the report's."""

import numpy as np

from cadcore.features.roi import FeatureWindow, NoduleSize
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.calipers import measure_calipers_in_plane
from cadcore.segmentation.measurements import (
    crop_neighbourhood,
    measure_pleural_contact,
    segment_solid_core,
)


def build_feature_window(scan: Volume, mask: Volume) -> FeatureWindow:
    """Return the feature window of the nodule `mask` in `scan`."""
    crop, foreground, smoothed = crop_neighbourhood(scan, mask)
    long_axis, short_axis = _measure_axes(Volume(foreground, crop.grid))
    core = segment_solid_core(smoothed, foreground, crop.grid.spacing)
    size = NoduleSize(
        volume_mm3=max(1, round(mask.foreground_mm3)),
        long_axis_mm=round(long_axis, 1),
        short_axis_mm=round(short_axis, 1),
        mean_diameter_mm=round((round(long_axis, 1) + round(short_axis, 1)) / 2 + 1e-9, 1),
        solid_core_mm=round(float(np.mean(_measure_axes(Volume(core, crop.grid)))), 1)
        if core.any()
        else 0.0,
        solid_fraction=round(core.sum() / foreground.sum(), 3),
        pleural_contact=round(measure_pleural_contact(scan, mask, long_axis), 2),
        slice_mm=round(float(crop.grid.spacing[0]), 2),
    )
    return FeatureWindow(scan, mask, size)


def _measure_axes(mask: Volume) -> tuple[float, float]:
    """Return the long and short axis in mm: axial, unless another plane is longer by a slice plus 10%."""

    def measure_in_plane(axis: int) -> tuple[float, float]:
        calipers = measure_calipers_in_plane(mask, axis)
        return calipers.long_mm, calipers.short_mm

    axial, thickness = measure_in_plane(0), mask.grid.spacing[0]
    if np.ptp(np.nonzero(mask.voxels)[0]) * thickness > axial[0]:
        non_axial = max(measure_in_plane(1), measure_in_plane(2))
        if non_axial[0] - thickness > 1.1 * axial[0]:
            return non_axial
    return axial
