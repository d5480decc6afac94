"""Lobe segmentation, and a nodule's location: its lobe and its distance to pleura, fissure and airway."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.anatomy.fissures import VISIBLE_ERROR_MM, Fissure
from cadcore.anatomy.lungs import SIDES
from cadcore.base_model import Array
from cadcore.findings import Lobe, Location, Side, Zone
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.chest_wall import TISSUE_HU

# Each side's lobes, superior first. Lobe labels count from 1 in this order.
LOBES: dict[Side, tuple[Lobe, ...]] = {
    "right": ("right_upper", "right_middle", "right_lower"),
    "left": ("left_upper", "left_lower"),
}
LOBE_LABELS = {lobe: label for label, lobe in enumerate((*LOBES["right"], *LOBES["left"]), 1)}
_ZONES: tuple[Zone, ...] = ("lower", "middle", "upper")
# Beyond this distance from an untraced minor fissure, the lobe does not count as estimated.
_MAX_AMBIGUOUS_DISTANCE_MM = 50


def assign_lobe_labels(anatomy: ChestAnatomy, side: Side, positions: Array) -> Array:
    """Return the label in `LOBE_LABELS` for each of `positions` in the lung on `side`."""
    return _select_lobe_labels(
        side, [fissure.compute_signed_distance(positions) > 0 for fissure in anatomy.fissures[side]]
    )


def _select_lobe_labels(side: Side, below: list[Array]) -> Array:
    major, *minor = below
    upper = LOBE_LABELS[LOBES[side][0]] + (minor[0] if minor else 0)
    return np.where(major, LOBE_LABELS[LOBES[side][-1]], upper)


def segment_lobes(anatomy: ChestAnatomy) -> Array:
    """Return the lobe labels of the aerated lung, on the coarse grid."""
    labels = np.zeros_like(anatomy.sides)
    for label, side in SIDES.items():
        if side in anatomy.fissures:
            lung = Volume(anatomy.sides == label, anatomy.coarse.grid)
            labels[lung.voxels] = assign_lobe_labels(anatomy, side, lung.get_foreground_positions())
    return labels


def get_lobe_mask(
    anatomy: ChestAnatomy, lobe: Lobe, supplied_masks: Mapping[Lobe, Volume]
) -> Array:
    """Return the mask of `lobe` on the coarse grid. A mask in `supplied_masks` takes precedence."""
    if lobe in supplied_masks:
        return supplied_masks[lobe].resample_mask(anatomy.coarse.grid)
    return np.asarray(segment_lobes(anatomy) == LOBE_LABELS[lobe])


def locate_nodule(
    anatomy: ChestAnatomy, position: ArrayLike, reader_lobe: Lobe | None = None
) -> Location:
    """Return the side, zone and lobe at `position`. `reader_lobe` takes precedence if its side matches."""
    position = np.asarray(position, float)
    sides = Volume(anatomy.sides, anatomy.coarse.grid)
    crop = sides.crop_around(position, 20)
    crop = crop if crop.voxels.any() else sides
    label = crop.voxels[crop.voxels > 0][
        np.linalg.norm(crop.get_foreground_positions() - position, axis=1).argmin()
    ]
    side = SIDES[label]
    slice_indices = np.flatnonzero((anatomy.sides == label).any(axis=(1, 2)))
    height = (sides.grid.to_index(position)[0] - slice_indices[0]) / max(np.ptp(slice_indices), 1)
    lobe, other_lobe, is_estimated = _assign_lobe(anatomy, side, position)
    if reader_lobe in LOBES[side]:
        lobe, other_lobe, is_estimated = reader_lobe or lobe, None, False
    return Location(
        side=side,
        zone=_ZONES[int(np.clip(3 * height, 0, 2))],
        lobe=lobe,
        upper_lobe=lobe.endswith("upper"),
        lobe_estimated=is_estimated,
        other_lobe=other_lobe,
    )


def _assign_lobe(
    anatomy: ChestAnatomy, side: Side, position: Array
) -> tuple[Lobe, Lobe | None, bool]:
    """Return the lobe, the alternative lobe if it is ambiguous, and whether it rests on the shape prior."""
    fissures = anatomy.fissures[side]
    below = [fissure.compute_signed_distance(position) > 0 for fissure in fissures]
    names = list(LOBE_LABELS)
    lobe, other_lobe, is_estimated, min_clearance = (
        names[_select_lobe_labels(side, below)[0] - 1],
        None,
        False,
        0.0,
    )
    for index, fissure in enumerate(fissures):
        opposite_lobe = names[
            _select_lobe_labels(side, [~b if n == index else b for n, b in enumerate(below)])[0] - 1
        ]
        if opposite_lobe != lobe:
            distance, error = _measure_fissure_distance(fissure, position[None])
            is_estimated |= not fissure.is_traced and (
                index == 0 or distance < _MAX_AMBIGUOUS_DISTANCE_MM
            )
            if distance - error < min_clearance:
                other_lobe, min_clearance = opposite_lobe, distance - error
                is_estimated |= error > VISIBLE_ERROR_MM
    return lobe, other_lobe, is_estimated


def _measure_fissure_distance(fissure: Fissure, points: Array) -> tuple[float, float]:
    """Return the distance in mm from the nearest of `points`, and the fissure's error there."""
    cells, errors = fissure.get_cells()
    if not len(cells):
        return np.inf, 0.0
    cell = np.linalg.norm(cells - points.mean(axis=0), axis=1).argmin()
    below = fissure.compute_signed_distance(points)
    # Cells are 3 mm apart, so near the surface the signed distance is more accurate.
    distance = np.linalg.norm(points - cells[cell], axis=1).min()
    if distance < 5:
        distance = 0.0 if below.min() < 0 < below.max() else min(distance, np.abs(below).min())
    return float(distance), float(errors[cell])


def add_structure_distances(
    location: Location, anatomy: ChestAnatomy, scan: Volume | None, mask: Volume
) -> Location:
    """Return `location` with the distances from the surface of `mask` to pleura and fissure, and `in_airway`."""
    points = mask.get_foreground_positions()
    fissure_mm, error = min(
        _measure_fissure_distance(fissure, points) for fissure in anatomy.fissures[location.side]
    )
    fissure_mm = max(fissure_mm - mask.grid.spacing[1] / 2, 0)
    return location.replace(
        pleura_mm=round(_measure_pleural_distance(anatomy, scan, mask)),
        fissure_mm=round(fissure_mm) if np.isfinite(fissure_mm) else None,
        fissure_seen=error == VISIBLE_ERROR_MM,
        in_airway=bool(scan and anatomy.airways and _is_in_airway(anatomy.airways, scan, mask)),
    )


def _measure_pleural_distance(anatomy: ChestAnatomy, scan: Volume | None, mask: Volume) -> float:
    """Measure on the coarse lung field, and refine on the scan's own voxels within 15 mm."""
    field = anatomy.lung_fields.crop_around(mask.grid.compute_corners(), 60)
    depth = ndimage.distance_transform_edt(np.pad(field.voxels > 0, 1, "edge"), field.grid.spacing)[
        1:-1, 1:-1, 1:-1
    ]
    index = field.grid.to_index(mask.get_foreground_positions()).T
    coarse_mm = max(
        ndimage.map_coordinates(depth, index, order=1, mode="nearest").min()
        - field.grid.spacing.min() / 2,
        0,
    )
    if scan is None or coarse_mm > 15:
        return float(coarse_mm)
    crop = scan.crop_around(mask.grid.compute_corners(), coarse_mm + 7)
    foreground, spacing = mask.resample_mask(crop.grid), crop.grid.spacing
    at_edge = Volume(field.voxels > 0, field.grid).resample(crop.grid) < 0.9
    wall = ndimage.binary_opening(
        at_edge & (crop.voxels > TISSUE_HU) & ~foreground, np.ones((1, 3, 3))
    )
    if not wall.any():
        return float(coarse_mm)
    # The distance is between voxel faces, not voxel centres.
    touching = ndimage.binary_dilation(foreground)
    return float(ndimage.distance_transform_edt(~touching, spacing)[wall].min())


def _is_in_airway(airways: Volume, scan: Volume, mask: Volume) -> bool:
    """Return whether most of the air adjacent to `mask` is tracheal or bronchial lumen."""
    crop = scan.crop_around(mask.grid.compute_corners(), 5.0)
    lumen = airways.resample(crop.grid, fill_value=0.0) > 0.2
    if not lumen.any():
        return False
    distance = ndimage.distance_transform_edt(~mask.resample_mask(crop.grid), crop.grid.spacing)
    air = (distance > 0) & (distance <= 1 + crop.grid.spacing.max()) & (crop.voxels < -700)
    return bool(air.any() and lumen[air].mean() > 0.5)
