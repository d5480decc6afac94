"""Airway segmentation: wavefront region growing from the trachea, with leak detection."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import IN_PLANE_STRUCTURE, Volume, compute_bounding_box
from cadcore.jit import jit_compile

_LUMEN_HU = -800
_TRACHEA_MM2 = (50, 1100)
# The minimum contrast between the lumen and its wall, in most directions.
_WALL_HU = 130
_MAX_WALL_DISTANCE_MM = 45.0
# At a bifurcation, a wavefront may widen by up to this factor.
_MAX_WIDENING_RATIO = 3.2
_DIRECTIONS = np.array([d for d in np.ndindex(3, 3, 3) if d > (1, 1, 1)]) - 1


def find_trachea(coarse: Volume, air: Array, lung: Array) -> Array | None:
    """Return a position in the largest air-filled tube between the upper lungs, or None.

    `air` and `lung` are masks on the grid of `coarse`.
    """
    grid, hu = coarse.grid, coarse.voxels
    box = compute_bounding_box(lung)
    top, bottom = box[0].stop, box[0].start
    slice_range = slice(bottom + (top - bottom) // 3, min(top + int(30 / grid.spacing[0]), len(hu)))
    box = (slice_range, *box[1:])
    sections, count = ndimage.label(air[box] & (hu[box] < _LUMEN_HU + 100), IN_PLANE_STRUCTURE)
    area = np.bincount(sections.ravel()) * grid.spacing[1:].prod()
    dark_area = np.bincount(sections[hu[box] < -900], minlength=count + 1) * grid.spacing[1:].prod()
    tubular = (area > _TRACHEA_MM2[0]) & (area < _TRACHEA_MM2[1]) & (dark_area > 0.35 * area)
    tubes, count = ndimage.label(tubular[sections] & (sections > 0))
    search_grid, best_position, best_score = grid.crop(box), None, 0.0
    for label, extent in enumerate(ndimage.find_objects(tubes), 1):
        tube = Volume(tubes[extent] == label, search_grid.crop(extent))
        length = tube.grid.shape[0] * grid.spacing[0]
        # The oesophagus is narrower, and bowel or a bulla lies further to the side.
        score = tube.foreground_mm3 * np.exp(
            -(((tube.centroid[0] - search_grid.centre[0]) / 45) ** 2)
        )
        if length >= 12 and score > best_score:
            slice_index = int(0.7 * tube.grid.shape[0])
            darkest = np.where(tube.voxels[slice_index], hu[box][extent][slice_index], 0).argmin()
            best_position = tube.grid.to_position(
                np.array([slice_index, *np.unravel_index(darkest, tube.grid.shape[1:])])
            )
            best_score = score
    return best_position


def segment_airways(scan: Volume, trachea: Array) -> Volume:
    """Return the airway lumen connected to the position `trachea`, on the 1.5 mm or so grid of `scan`."""
    lumen = np.zeros(scan.grid.shape, np.uint8)
    lengths = np.linalg.norm(_DIRECTIONS * scan.grid.spacing, axis=1)
    seed = np.array(scan.grid.find_nearest_index(trachea))
    _propagate_wavefront(
        scan.voxels, seed, _DIRECTIONS, lengths, scan.grid.voxel_mm3 ** (2 / 3), lumen
    )
    return Volume(lumen == _ACCEPTED, scan.grid)


_ACCEPTED = 1
_REACHED = 2
_REJECTED = 3


@jit_compile
def _propagate_wavefront(
    hu: Array, seed: Array, directions: Array, lengths: Array, face_mm2: float, state: Array
) -> None:
    """Advance each wavefront by one voxel, and split it into connected components.

    A component much wider than its branch has leaked out of the bronchus, and is rejected.
    """
    fronts = [([(seed[0], seed[1], seed[2])], _TRACHEA_MM2[1] / face_mm2, 0)]
    state[seed[0], seed[1], seed[2]] = _ACCEPTED
    for front, width, step_count in fronts:
        reached, max_distance_mm = (
            [],
            min(6 + 2.2 * np.sqrt(width * face_mm2), _MAX_WALL_DISTANCE_MM),
        )
        for voxel in front:
            for z, y, x in _list_neighbours(voxel, hu):
                if state[z, y, x] == 0:
                    inside = _is_lumen(hu, z, y, x, directions, lengths, max_distance_mm)
                    state[z, y, x] = _REACHED if inside else _REJECTED
                    if inside:
                        reached.append((z, y, x))
        for start in reached:
            if state[start] != _REACHED:
                continue
            component = [start]
            state[start] = _ACCEPTED
            for voxel in component:
                for neighbour in _list_neighbours(voxel, hu):
                    if state[neighbour] == _REACHED:
                        state[neighbour] = _ACCEPTED
                        component.append(neighbour)
            if len(component) > _MAX_WIDENING_RATIO * width + 6:
                for voxel in component:
                    state[voxel] = _REJECTED
            else:
                # The first wavefronts are spheres around the seed, and do not measure the airway's width.
                next_width = (
                    width
                    if step_count < 10
                    else min(1.05 * width, 0.75 * width + 0.25 * len(component))
                )
                fronts.append((component, next_width, step_count + 1))


@jit_compile
def _list_neighbours(voxel: tuple[int, int, int], hu: Array) -> list[tuple[int, int, int]]:
    z, y, x = voxel
    return [
        (k, j, i)
        for k in range(max(z - 1, 0), min(z + 2, hu.shape[0]))
        for j in range(max(y - 1, 0), min(y + 2, hu.shape[1]))
        for i in range(max(x - 1, 0), min(x + 2, hu.shape[2]))
    ]


@jit_compile
def _is_lumen(
    hu: Array, z: int, y: int, x: int, directions: Array, lengths: Array, max_distance_mm: float
) -> bool:
    """Return whether the voxel is air, with a wall on both sides along most lines through it."""
    value = hu[z, y, x]
    if value > _LUMEN_HU:
        return False
    enclosed_count = 0
    for n in range(len(directions)):
        wall_count = 0
        for sign in (-1, 1):
            for step in range(1, max(2, int(max_distance_mm / lengths[n])) + 1):
                k, j, i = (
                    z + sign * step * directions[n, 0],
                    y + sign * step * directions[n, 1],
                    x + sign * step * directions[n, 2],
                )
                if not (0 <= k < hu.shape[0] and 0 <= j < hu.shape[1] and 0 <= i < hu.shape[2]):
                    wall_count += 1
                    break
                if hu[k, j, i] > (
                    -500.0 if step * lengths[n] > 7 else max(value + _WALL_HU, -780.0)
                ):
                    wall_count += 1
                    break
        enclosed_count += wall_count == 2
    return enclosed_count >= 8
