"""Classification of normal structures that a seed or a false positive detection lies on."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.findings import Structure
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.cavities import find_enclosed_air

_BONE_HU = 220
# The volume of a 13 mm sphere. The networks can classify anything smaller.
_MIN_MIMIC_MM3 = 1150
# A mask is rejected if this fraction lies in the heart and the aorta, or this one in any organ.
# The second is higher, because a dome's surface can partly follow a mass that lies on it.
_MIN_CARDIOVASCULAR_FRACTION = 0.7
_MIN_ORGAN_FRACTION = 0.85
# A small nodule on an organ can lie within the error of the organ's 3 mm mask.
_MIN_SMALL_MASK_ORGAN_FRACTION = 0.95


def classify_structure(
    scan: Volume, anatomy: ChestAnatomy | None, position: ArrayLike
) -> Structure:
    """Return the structure at `position`. Without `anatomy`, as in a crop, thick tissue is chest wall."""
    point_hu = scan.crop_around(position, 1.0).voxels
    if anatomy and anatomy.airways and anatomy.airways.crop_around(position, 10).voxels.any():
        airways = anatomy.airways.crop_around(position, 10)
        if airways.compute_distance(position) <= 2.5:
            return "airway"
    if anatomy is None:
        in_lung = (scan.crop_around(position, 8.0).voxels < -500).mean() > 0.35
    else:
        field = anatomy.lung_fields.crop_around(position, 9.0)
        lung = Volume(field.voxels > 0, field.grid)
        in_lung = lung.voxels.mean() > 0.55 or (
            point_hu.max() < -400 and anatomy.compute_distance(position) < 2
        )
    if in_lung:
        return (
            "lung" if point_hu.max() < -680 else "airway" if _is_ring(scan, position) else "vessel"
        )
    if point_hu.max() < -700:
        return "air"
    bone_hu = _BONE_HU
    if anatomy and _is_in_mediastinum(anatomy, position):
        bone_hu = max(bone_hu, int(anatomy.blood_hu or 0) + 250)
        if np.median(point_hu) < bone_hu:
            return "mediastinum"
    return "bone" if scan.crop_around(position, 3.0).voxels.max() >= bone_hu + 50 else "wall"


def find_enclosing_organ(anatomy: ChestAnatomy, mask: Volume) -> Structure | None:
    """Return the structure if `mask` lies mostly in the heart, the aorta or the abdomen."""
    if anatomy.mediastinum is None:
        return None
    overlaps = anatomy.mediastinum.measure_overlaps(mask.get_foreground_positions())
    total = sum(overlaps.values())
    if mask.foreground_mm3 < _MIN_MIMIC_MM3:
        is_enclosed = total >= _MIN_SMALL_MASK_ORGAN_FRACTION
    else:
        cardiovascular_fraction = overlaps["heart"] + overlaps["aorta"]
        is_enclosed = (
            cardiovascular_fraction >= _MIN_CARDIOVASCULAR_FRACTION or total >= _MIN_ORGAN_FRACTION
        )
    if not is_enclosed:
        return None
    return "wall" if overlaps["diaphragm"] > total / 2 else "mediastinum"


def find_mass_mimic(scan: Volume, anatomy: ChestAnatomy, mask: Volume) -> Structure | None:
    """Return the normal structure that `mask` probably is, or None.

    An organ, a pulmonary vessel or the chest wall can bulge into the lung like a mass.
    """
    if organ := find_enclosing_organ(anatomy, mask):
        return organ
    if mask.foreground_mm3 < _MIN_MIMIC_MM3:
        return None
    crop = scan.crop_around(mask.grid.compute_corners(), 7.0)
    field = anatomy.lung_fields.crop_around(crop.grid.compute_corners(), 3.0)
    foreground, lung = (
        mask.resample_mask(crop.grid),
        Volume(field.voxels > 0, field.grid).resample_mask(crop.grid),
    )
    lung_fraction, blood_hu = lung[foreground].mean(), anatomy.blood_hu or 0
    # No nodule enhances as strongly as blood.
    if (
        lung_fraction < 0.8
        and 0.55 * blood_hu < np.percentile(crop.voxels[foreground], 70) < 1.4 * blood_hu
        and blood_hu > 200
    ):
        return "vessel" if lung_fraction > 0.1 else "mediastinum"
    if lung_fraction >= 0.5:
        return None
    # The anatomy has no central pulmonary arteries, and without contrast only their position tells.
    if _is_in_mediastinum(anatomy, mask.centroid):
        return "mediastinum"
    shell = (
        ndimage.maximum_filter(foreground, 2 * np.ceil(4 / crop.grid.spacing).astype(int) + 1)
        & ~foreground
    )
    aerated_fraction = (lung & (crop.voxels < -500))[shell].mean()
    return "wall" if aerated_fraction < (0.3 if lung_fraction > 0.15 else 0.45) else None


def _is_ring(scan: Volume, position: ArrayLike) -> bool:
    """Return whether a thin wall encloses air, as in a bronchus beyond the segmented airway tree."""
    slice_index, *_ = scan.grid.find_nearest_index(position)
    section = scan.crop(
        (slice(slice_index, slice_index + 1), *scan.grid.compute_box(position, 10)[1:])
    )
    air = Volume(find_enclosed_air(section.voxels[0])[None], section.grid)
    is_thick = (
        ndimage.minimum_filter(scan.crop_around(position, 1.5).voxels, (1, 3, 3)).max() > -250
    )
    return bool(air.voxels.any() and air.compute_distance(position) <= 1.5 and not is_thick)


def _is_in_mediastinum(anatomy: ChestAnatomy, position: ArrayLike) -> bool:
    """Return whether `position` is between the lungs, behind the sternum and in front of the spine."""
    grid = anatomy.coarse.grid
    slice_index = grid.find_nearest_index(position)[0]
    section = Volume(anatomy.sides, grid).crop(
        (slice(slice_index, slice_index + 1), *(slice(0, n) for n in grid.shape[1:]))
    )
    if np.count_nonzero(section.voxels) * grid.spacing[1:].prod() < 2000:
        return False
    lung = section.get_foreground_positions()
    x_fraction, y_fraction, _ = (position - lung.min(axis=0)) / np.maximum(np.ptp(lung, axis=0), 1)
    return bool(0.22 < x_fraction < 0.82 and 0.03 < y_fraction < 0.72)
