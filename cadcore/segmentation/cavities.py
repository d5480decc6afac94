"""Cavities and cysts: segmentation of the air in a nodule, and measurement of its wall."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage.morphology import reconstruction

from cadcore.base_model import Array
from cadcore.findings import Cavity
from cadcore.imaging.geometry import Volume, keep_largest_component

_AIR_HU = -720
# The minimum contrast between the wall and the enclosed air.
_WALL_HU = 180
_MIN_DIAMETER_MM = 3.5
_MAX_DIAMETER_MM = 60
_MAX_SEED_DISTANCE_MM = 6.0
_MURAL_NODULE_MM = 4.0
_RAYS = np.array([(np.sin(angle), np.cos(angle)) for angle in np.linspace(0, 2 * np.pi, 48, False)])
_RAY_STEP_MM = 0.1


def find_enclosed_air(section: Array) -> Array:
    """Return the air that a wall encloses in the 2-D `section`, thresholded at half the wall's height."""
    hu = ndimage.gaussian_filter(np.clip(section, -1024, 30).astype(np.float32), 0.5)
    marker = np.pad(np.full(np.subtract(hu.shape, 2), hu.max()), 1, constant_values=hu.min())
    wall_hu = reconstruction(np.maximum(marker, hu), hu, "erosion")
    basins, basin_count = ndimage.label(wall_hu > hu)
    floor_hu = np.append(0, ndimage.minimum(hu, basins, np.arange(1, basin_count + 1)))[basins]
    air = (floor_hu < _AIR_HU) & (wall_hu - floor_hu > _WALL_HU + 60) & (wall_hu > -650)
    return np.asarray(air & (hu < (floor_hu + wall_hu) / 2))


def find_cavity_near(scan: Volume, seed: ArrayLike) -> Volume | None:
    """Return the mask of an air pocket near `seed`, or None.

    The pocket must also be closed above and below, which excludes bronchi.
    """
    box = scan.grid.compute_box(seed, _MAX_DIAMETER_MM * 0.75)
    slice_index = scan.grid.find_nearest_index(seed)[0]

    def get_slice(index: int) -> Array:
        return np.asarray(scan.crop((slice(index, index + 1), *box[1:])).voxels[0])

    if min(axis_slice.stop - axis_slice.start for axis_slice in box[1:]) < 3:
        return None
    labels, grid = (
        ndimage.label(find_enclosed_air(get_slice(slice_index)))[0],
        scan.grid.crop((slice(slice_index, slice_index + 1), *box[1:])),
    )
    areas = np.bincount(labels.ravel()) * grid.spacing[1:].prod()
    large_labels = np.flatnonzero(areas >= np.pi / 4 * _MIN_DIAMETER_MM**2)
    distances = {
        label: Volume((labels == label)[None], grid).compute_distance(seed)
        for label in large_labels
        if label
    }
    if min(distances.values(), default=np.inf) > _MAX_SEED_DISTANCE_MM:
        return None
    air = np.zeros(scan.grid.crop(box).shape, bool)
    air[slice_index - box[0].start] = labels == min(distances, key=distances.__getitem__)
    for step in (-1, 1):
        index = slice_index - box[0].start
        while air[index].any():
            if not 0 <= index + step < len(air):
                return None
            next_slice = get_slice(box[0].start + index + step)
            pockets, _ = ndimage.label(find_enclosed_air(next_slice))
            connected = np.isin(pockets, pockets[air[index]]) & (pockets > 0)
            # The cavity must end in a wall, and not in open air.
            if not connected.any() and np.median(next_slice[air[index]]) < _AIR_HU - 80:
                return None
            index += step
            air[index] = connected
    cavity = Volume(air, scan.grid.crop(box)).crop_to_foreground()
    lengths = np.multiply(cavity.grid.shape, cavity.grid.spacing)
    return cavity if lengths.max() <= 2.2 * lengths.min() + 3 else None


def fill_cavity(scan: Volume, air: Volume) -> Volume:
    """Return a crop of `scan` with `air` set to soft tissue, since the networks expect solid nodules."""
    crop = scan.crop_around(air.grid.compute_corners(), 45.0)
    inside = ndimage.binary_dilation(air.resample_mask(crop.grid), iterations=1)
    return Volume(np.where(inside, np.maximum(crop.voxels, 20), crop.voxels), crop.grid)


def segment_cavity_air(hu: Array, mask: Array, spacing: Array) -> Array:
    """Return the cavity air inside `mask`, which must not touch the border of the array."""
    air = np.zeros_like(mask)
    for index in np.flatnonzero((mask & (hu < _AIR_HU)).any(axis=(1, 2))):
        pockets, _ = ndimage.label(find_enclosed_air(hu[index]))
        # Excludes lung that is trapped between a mass and the chest wall.
        inside = np.bincount(pockets.ravel(), mask[index].ravel()) > 0.95 * np.bincount(
            pockets.ravel()
        )
        air[index] = inside[pockets] & (pockets > 0) & mask[index]
    slice_index = air.sum(axis=(1, 2)).argmax()
    diameter = 2 * ndimage.distance_transform_edt(air[slice_index], spacing[1:]).max()
    return air if diameter >= _MIN_DIAMETER_MM else np.zeros_like(mask)


def measure_cavity(hu: Array, mask: Array, air: Array, spacing: Array) -> Cavity:
    """Measure wall thickness as the full width at half maximum along rays in the largest slice of `air`."""
    slice_index = air.sum(axis=(1, 2)).argmax()
    pocket = keep_largest_component(air[slice_index])
    steps = np.arange(0, np.linalg.norm(np.multiply(pocket.shape, spacing[1:])), _RAY_STEP_MM)
    rays = (
        np.argwhere(pocket).mean(axis=0)[:, None, None] + (_RAYS / spacing[1:]).T[..., None] * steps
    )
    inside = (
        ndimage.map_coordinates(
            ndimage.binary_dilation(mask[slice_index]).astype(float), rays, order=1
        )
        > 0.3
    )
    profile = np.where(
        inside, ndimage.map_coordinates(np.minimum(hu[slice_index], 100), rays, order=1), -1000
    )
    half_maximum = (profile.max(axis=1, keepdims=True) - 900) / 2
    # A wall thinner than the point spread function keeps that width, and loses attenuation instead.
    thicknesses = (
        (profile > half_maximum).sum(axis=1)
        * _RAY_STEP_MM
        * np.clip((profile.max(axis=1) + 900) / 800, 0, 1)
    )
    median_mm = float(np.median(thicknesses))
    # Slices without air are excluded, because the wall appears there as a solid disc.
    solid = mask & ~air & (hu > -400)
    max_solid_mm = 2 * ndimage.distance_transform_edt(solid, spacing)[air.any(axis=(1, 2))].max()
    is_mural = median_mm < _MURAL_NODULE_MM and max_solid_mm >= max(
        _MURAL_NODULE_MM, 1.5 * median_mm + 2.2
    )
    return Cavity(
        kind="cyst" if air[slice_index].sum() > 0.55 * mask[slice_index].sum() else "cavity",
        air_mm=round(2 * np.sqrt(air[slice_index].sum() * spacing[1:].prod() / np.pi), 1),
        wall_mm=round(median_mm, 1),
        thickest_wall_mm=round(np.percentile(thicknesses, 90), 1),
        mural_nodule_mm=round(max_solid_mm, 1) if is_mural else None,
    )
