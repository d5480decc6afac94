"""Size, density, composition and pleural contact of a segmented nodule, on the scan's own voxels."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.findings import Measurement, round_half_up
from cadcore.imaging.geometry import Grid, Volume, as_point, keep_largest_component
from cadcore.segmentation.calcification import classify_calcification
from cadcore.segmentation.calipers import measure_calipers, measure_calipers_in_plane
from cadcore.segmentation.cavities import measure_cavity, segment_cavity_air
from cadcore.segmentation.chest_wall import TISSUE_HU, segment_chest_wall

SOLID_HU = -300
NEARLY_SOLID_HU = -420
_FAT_HU = (-130, -40)
_MIN_FAT_WIDTH_MM = 3.0


def measure_nodule(scan: Volume, mask: Volume, blood_hu: float | None = None) -> Measurement:
    """Measure the nodule `mask`, which is on the lattice of `scan`. Calcium must exceed `blood_hu`."""
    crop, foreground, smoothed = crop_neighbourhood(scan, mask)
    spacing, calipers = crop.grid.spacing, measure_calipers(mask)
    long_axis, short_axis = round(calipers.long_mm, 1), round(calipers.short_mm, 1)
    air = segment_cavity_air(crop.voxels, foreground, spacing)
    core = segment_solid_core(smoothed, foreground, spacing)
    volume = foreground.sum() * crop.grid.voxel_mm3
    depth = ndimage.distance_transform_edt(foreground & ~air, spacing)
    # The rim is partial volume with lung, so it is excluded from the composition.
    interior = depth >= min(1.0 + spacing.max(), 0.7 * depth.max())
    return Measurement(
        position_mm=as_point(mask.centroid.round(2)),
        volume_mm3=max(1, round(volume)),
        mass_mg=round(volume * max(crop.voxels[foreground].mean() + 1000, 1) / 1000, 1),
        excess_mass_mg=round(_measure_excess_mass(crop, foreground), 1),
        long_axis_mm=long_axis,
        short_axis_mm=short_axis,
        mean_diameter_mm=round_half_up((long_axis + short_axis) / 2, 1),
        calipers=calipers.replace(long_mm=long_axis, short_mm=short_axis),
        # A cavity wall has no interior, so its attenuation is taken near its peak.
        mean_hu=round(
            np.percentile(smoothed[interior], 85)
            if air.any()
            else _measure_mean_hu(crop.voxels, foreground, interior)
        ),
        solid_core_mm=_measure_core_diameter(core, crop.grid),
        faint_core_mm=_measure_core_diameter(
            segment_solid_core(smoothed, foreground, spacing, NEARLY_SOLID_HU), crop.grid
        ),
        solid_share=round(core.sum() / foreground.sum(), 3),
        calcification=classify_calcification(smoothed, foreground, interior, spacing, blood_hu),
        fat=_contains_fat(smoothed, depth, spacing),
        cavity=measure_cavity(crop.voxels, foreground, air, spacing) if air.any() else None,
        pleural_contact=round(measure_pleural_contact(scan, mask, calipers.long_mm), 2),
        slice_mm=round(float(spacing[0]), 2),
    )


def crop_neighbourhood(scan: Volume, mask: Volume) -> tuple[Volume, Array, Array]:
    """Return a crop of `scan` around `mask`, the mask on that crop, and its lightly smoothed voxels."""
    crop = scan.crop_around(
        mask.grid.compute_corners(), max(4.0, 1.5 * float(scan.grid.spacing.max()))
    )
    smoothed = ndimage.gaussian_filter(
        crop.voxels.astype(np.float32), (0, *(0.5 / crop.grid.spacing[1:]))
    )
    return crop, mask.resample_mask(crop.grid), smoothed


def segment_solid_core(hu: Array, mask: Array, spacing: Array, solid_hu: float = SOLID_HU) -> Array:
    """Return the largest component above `solid_hu`, without vessels that cross ground glass."""
    width = max(2, round(1.8 / spacing[1:].mean()))
    return keep_largest_component(
        ndimage.binary_opening(mask & (hu > solid_hu), np.ones((1, width, width)))
    )


def _measure_core_diameter(core: Array, grid: Grid) -> float:
    """Return the mean diameter in mm on the core's own axial slice."""
    if not core.any():
        return 0.0
    calipers = measure_calipers_in_plane(Volume(core, grid), 0)
    return round_half_up((calipers.long_mm + calipers.short_mm) / 2, 1)


def _measure_mean_hu(hu: Array, mask: Array, interior: Array) -> float:
    """Return the mean of `interior`, or of its densest slice if the nodule spans at most four."""
    slice_indices = np.flatnonzero(interior.any(axis=(1, 2)))
    if mask.any(axis=(1, 2)).sum() > 4:
        return float(hu[interior].mean())
    return max(float(hu[index][interior[index]].mean()) for index in slice_indices)


def _measure_excess_mass(crop: Volume, mask: Array) -> float:
    """Return the mass in mg above that of the displaced lung, which is invariant to blur."""
    hu, spacing = np.clip(crop.voxels, -1100, 100), crop.grid.spacing
    distance = ndimage.distance_transform_edt(~mask, np.minimum(spacing, 1.5))
    # Excludes adjacent vessels and chest wall from the partial-volume fringe.
    aerated = hu < TISSUE_HU
    surrounding_hu = hu[(distance > 1.6) & aerated]
    lung_hu = np.median(surrounding_hu) if surrounding_hu.size else -850
    fringe = ~mask & (distance <= 1.6) & aerated
    return max(float((hu[mask | fringe] - lung_hu).sum()) * crop.grid.voxel_mm3 / 1000, 0.1)


def _contains_fat(hu: Array, depth: Array, spacing: Array) -> bool:
    """Return whether soft tissue encloses a fat region too deep to be partial volume with air."""
    deep = depth >= 1.5 + spacing.max()
    width = max(2, round(_MIN_FAT_WIDTH_MM / spacing[1:].mean()))
    fat = ndimage.binary_opening(
        deep & (hu > _FAT_HU[0]) & (hu < _FAT_HU[1]), np.ones((1, width, width))
    )
    return bool(fat.any() and hu[deep].min() > -200 and np.percentile(hu[depth > 0], 85) > -10)


def measure_pleural_contact(scan: Volume, mask: Volume, long_axis_mm: float) -> float:
    """Return the fraction of the nodule's surface that touches the chest wall or mediastinum."""
    step = max(1.0, long_axis_mm / 20)
    width = min(long_axis_mm + 20, max(37, 1.4 * long_axis_mm))
    grid = Grid.from_centre(mask.centroid, step, (int(width / step) | 1,) * 3)
    foreground = mask.resample_mask(grid)
    if not foreground.any():
        return 0.0
    distance = ndimage.distance_transform_edt(~foreground)
    shell = (distance > 1) & (distance <= 2.5)
    return float(segment_chest_wall(scan.resample(grid), foreground, step)[shell].mean())
