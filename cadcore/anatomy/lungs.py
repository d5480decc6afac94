"""Lung segmentation: separates the lungs from other air in the body, and right from left."""

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from cadcore.anatomy.body import BodyMasks
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.findings import Side
from cadcore.imaging.geometry import IN_PLANE_STRUCTURE, Grid, Volume, compute_bounding_box
from cadcore.imaging.morphology import (
    close_with_box,
    dilate_mask,
    dilate_with_box,
    erode_mask,
    erode_with_box,
)

RIGHT = 1
LEFT = 2
SIDES: dict[int, Side] = {RIGHT: "right", LEFT: "left"}
_LUNG = 1
_OTHER = 2
_MIN_LUNG_MM3 = 10_000
_HALF_LITRE_VOXELS = 20_000
_CLOSING_VOXELS = 3
_BELOW_LUNG_MM = 40


class NoLungsError(InputError):
    """The scan contains no lungs."""


def segment_lungs(coarse: Volume, body: BodyMasks) -> Array:
    """Return the mask of both aerated lungs and the airways between them, or raise `NoLungsError`.

    Air spaces are eroded first, because on thick slices bowel gas touches the lung above it.
    """
    hu = coarse.voxels
    median_hu = np.median(hu[body.air]) if body.air.any() else 0
    cores, count = ndimage.label(erode_mask(body.air & (hu < median_hu + 300)))
    sizes = np.bincount(cores.ravel())
    boxes = dict(enumerate(ndimage.find_objects(cores), 1))
    largest = sorted(boxes, key=lambda label: -sizes[label])[:40]
    inside = {label: cores[boxes[label]] == label for label in largest}
    lung_like_labels = [
        n for n in largest if _is_lung_like(hu[boxes[n]], inside[n], body.enclosed[boxes[n]])
    ]
    if not lung_like_labels:
        raise NoLungsError("the series shows no lungs")
    main_label, lung_slices = lung_like_labels[0], boxes[lung_like_labels[0]][0]
    # A component without a seed joins its neighbours: it is lung behind a vessel or a scar.
    seeds = np.zeros(count + 1, np.uint8)
    for label in largest:
        low, high = boxes[label][0].start, boxes[label][0].stop
        # Stool also gives bowel a texture, but bowel stays below the middle of a lung.
        is_at_lung_level = (
            high > (lung_slices.start + lung_slices.stop) / 2 and low < lung_slices.stop
        )
        if (
            label in lung_like_labels
            and is_at_lung_level
            and sizes[label] >= 0.01 * sizes[main_label]
        ):
            seeds[label] = _LUNG
        elif (
            label not in lung_like_labels
            or (lung_slices.start - low) * coarse.grid.spacing[0] > _BELOW_LUNG_MM
            or np.median(hu[boxes[label]][inside[label]]) < median_hu - 30
        ):
            seeds[label] = _OTHER if sizes[label] * coarse.grid.voxel_mm3 > 300 else 0
    lung = _run_watershed(hu, seeds[cores], body.air) == _LUNG
    largest_slice = lung.sum(axis=(1, 2)).argmax()
    is_too_small = lung[largest_slice].sum() < 0.06 * body.tissue[largest_slice].sum()
    if is_too_small or lung.sum() * coarse.grid.voxel_mm3 < _MIN_LUNG_MM3:
        raise NoLungsError("the series shows no lungs")
    return np.asarray(lung)


def _is_lung_like(hu: Array, core: Array, enclosed: Array) -> bool:
    """Return whether `core` is denser than uniform bowel gas or, in emphysema, still has vessels."""
    median = np.median(hu[core])
    if enclosed[core].mean() < 0.35 or median > -930:
        return bool(enclosed[core].mean() >= 0.35)
    if core.sum() < _HALF_LITRE_VOXELS:
        return bool((hu[core] > median + 60).mean() > 0.06)
    # Bowel seldom holds this much gas in one component, so a few crossing vessels suffice.
    closed = close_with_box(core, 2)
    return bool((hu[closed] > median + 60).mean() > 0.005)


def _run_watershed(hu: Array, seeds: Array, mask: Array) -> Array:
    """Label each voxel of `mask` with the seed that reaches it over the lowest attenuation."""
    box = compute_bounding_box(mask)
    # Only the surface of a seed can spread, and masking out its interior saves most of the time.
    frontier = mask[box] & dilate_mask(mask[box] & (seeds[box] == 0))
    labels = seeds.copy()
    labels[box] = np.where(frontier, watershed(hu[box], seeds[box], mask=frontier), seeds[box])
    return labels


def split_lungs(coarse: Volume, lung: Array, body: BodyMasks) -> Array:
    """Label `lung` as `RIGHT` or `LEFT`: erode until the lungs separate, then apply a watershed."""
    midline_offsets = _compute_midline_offsets(
        coarse.grid, (body.tissue | lung) & lung.any(axis=(1, 2), keepdims=True)
    )
    seeds, eroded = np.zeros(lung.shape, np.uint8), lung
    for _ in range(5):
        eroded = erode_mask(eroded)
        labels, count = ndimage.label(eroded)
        sizes = np.bincount(labels[eroded], minlength=1)
        left_counts = np.bincount(labels[eroded & (midline_offsets > 0)], minlength=count + 1)
        large = sizes >= max(1, 0.02 * sizes.max())
        left_fractions = left_counts / np.maximum(sizes, 1)
        if large.any() and (np.abs(left_fractions[large] - 0.5) > 0.27).all():
            seeds = (np.where(left_fractions > 0.5, LEFT, RIGHT) * large).astype(np.uint8)[labels]
            break
    labels_by_position = np.where(midline_offsets > 0, LEFT, RIGHT).astype(np.uint8)
    if not seeds.any():
        seeds = labels_by_position * (lung & (np.abs(midline_offsets) > 25))
    return np.asarray(_run_watershed(coarse.voxels, seeds, lung))


def _compute_midline_offsets(grid: Grid, chest: Array) -> Array:
    """Return each pixel's distance in mm to the left of the midline of `chest`, for one slice."""
    x = grid.crop((slice(0, 1), *(slice(0, n) for n in grid.shape[1:]))).compute_positions()[
        0, ..., 0
    ]
    return np.asarray(x - np.average(x, weights=chest.sum(axis=0)))


def fill_lung_fields(sides: Array) -> Array:
    """Return the labels `sides` with vessels and nodules, which are not aerated, filled in."""
    fields = sides.copy()
    for side, box in enumerate(ndimage.find_objects(sides), 1):
        if box is not None:
            lung = np.pad(sides[box] == side, _CLOSING_VOXELS + 1, "constant")
            dilated = dilate_mask(dilate_with_box(lung, (1, 1, 1)), _CLOSING_VOXELS - 1)
            closed = erode_with_box(erode_mask(dilated, _CLOSING_VOXELS - 1), (1, 1, 1))
            filled = _fill_holes(closed)[(slice(_CLOSING_VOXELS + 1, -_CLOSING_VOXELS - 1),) * 3]
            fields[box][filled & (fields[box] == 0)] = side
    return fields


def _fill_holes(padded: Array) -> Array:
    """Fill the holes in each slice, except the one that the dome of the diaphragm makes."""
    gaps, count = ndimage.label(~padded, IN_PLANE_STRUCTURE)
    outside = np.zeros(count + 1, bool)
    outside[gaps[:, 0, 0]] = True
    holes, count = ndimage.label(~padded & ~outside[gaps])
    has_lung_below = np.logical_or.accumulate(padded, 0)
    fractions = np.bincount(holes[has_lung_below], minlength=count + 1) / np.bincount(holes.ravel())
    return np.asarray(padded | ((fractions > 0.6)[holes] & (holes > 0)))
