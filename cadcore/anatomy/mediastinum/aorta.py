"""The thoracic aorta, tracked as a sequence of circular cross-sections from the diaphragm to the root.

The cross-sections lie in fixed planes: axial ones up the descending aorta, a fan of planes through
the arch, and axial ones down the ascending aorta. Dynamic programming selects one circle in each.
The circles are smooth along the vessel, so a mass that touches the aorta stays outside them.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Grid, Volume
from cadcore.jit import jit_compile

_PIXEL_MM = 2.0
_PLANE_STEP_MM = 4.0
_ARCH_PLANE_COUNT = 24
# A circle's radius is `_MIN_RADIUS_PIXELS` to `_MAX_RADIUS_PIXELS`, which is 8 to 24 mm.
_MIN_RADIUS_PIXELS = 4
_MAX_RADIUS_PIXELS = 12
_RAY_COUNT = 20
_RAY_MARGIN_PIXELS = _MAX_RADIUS_PIXELS + 2
_RAY_ANGLES = np.arange(_RAY_COUNT) * 2 * np.pi / _RAY_COUNT
# The pixel offset of each step along each ray.
_RAY_ROWS = np.rint(np.outer(np.sin(_RAY_ANGLES), np.arange(_RAY_MARGIN_PIXELS))).astype(int)
_RAY_COLUMNS = np.rint(np.outer(np.cos(_RAY_ANGLES), np.arange(_RAY_MARGIN_PIXELS))).astype(int)
# The fan's axis passes through the carina plus this offset, in LPS mm.
_PIVOT_OFFSET_MM = (8.0, -4.0, -10.0)
# From the ascending to the descending aorta, and the direction of the fan's axis.
_ARCH_DIRECTION = np.array([0.42, 0.907, 0.0])
_AXIS_DIRECTION = np.array([0.907, -0.42, 0.0])
# The range of a centre's coordinates in a plane: away from the fan's axis, and along it.
_RADIAL_MM = np.arange(-20.0, 82.0, _PIXEL_MM)
_LATERAL_MM = np.arange(-44.0, 46.0, _PIXEL_MM)
# The range of the root's distance below the fan's axis.
_ROOT_DEPTH_MM = (20.0, 48.0)
_SHIFT_COST = 0.035
_RADIUS_CHANGE_COST = 0.12
_MAX_SHIFT_PIXELS = 3
# The mean score of the circles must reach this. A score is the fraction of a circle that is an edge.
_MIN_MEAN_SCORE = 0.25


class Aorta(FrozenModel):
    """The aorta's centreline from the root to the diaphragm, at steps of about 4 mm."""

    # In LPS mm, with shape `(count, 3)`.
    centreline: Array
    # Accurate to about 2 mm, and at most 24 mm: enough for a mask, but no measurement of diameter.
    radii_mm: Array

    def rasterize(self, grid: Grid, margin_mm: float = 0.0) -> Array:
        """Return the mask on `grid` of the aorta, with `margin_mm` added to its radius."""
        mask = np.zeros(grid.shape, bool)
        for centre, radius_mm in zip(self.centreline, self.radii_mm + margin_mm, strict=True):
            box = grid.compute_box(centre, radius_mm)
            offsets = grid.crop(box).compute_positions() - centre
            mask[box] |= np.einsum("...i,...i", offsets, offsets) <= radius_mm**2
        return mask


class _Planes(NamedTuple):
    """The planes of the cross-sections, from the diaphragm to the root."""

    origins: Array
    radial_directions: Array
    # 0 in the descending aorta, rising through the arch to pi in the ascending aorta.
    angles: Array
    # The distance of each origin below the fan's axis.
    depths_mm: Array

    def to_positions(self, radial_mm: Array, lateral_mm: Array) -> Array:
        """Convert plane coordinates, which broadcast to `(plane, row, column)`, to positions."""
        return np.asarray(
            self.origins[:, None, None]
            + radial_mm[..., None] * self.radial_directions[:, None, None]
            + lateral_mm[..., None] * _AXIS_DIRECTION
        )


def trace_aorta(coarse: Volume, carina: Array, base_z_mm: float, blood_hu: float) -> Aorta | None:
    """Trace the aorta in `coarse` down to `base_z_mm`, or return None if no such tube is there.

    A left-sided arch is assumed. `blood_hu` need only be approximate.
    """
    planes = _make_planes(carina + _PIVOT_OFFSET_MM, base_z_mm)
    radial_mm, lateral_mm = (
        axis[0] + _PIXEL_MM * np.arange(-_RAY_MARGIN_PIXELS, len(axis) + _RAY_MARGIN_PIXELS)
        for axis in (_RADIAL_MM, _LATERAL_MM)
    )
    images = _sample_planes(coarse, planes, radial_mm, lateral_mm)
    scores = _score_circles(images, np.float32(1.5 * blood_hu + 60 if blood_hu > 110 else 110))
    rows, columns, radius_indices = _find_best_path(scores - _compute_prior_costs(planes), planes).T
    count = len(rows)
    if scores[np.arange(count), rows, columns, radius_indices].mean() < _MIN_MEAN_SCORE:
        return None
    centres = _Planes(*(field[:count] for field in planes)).to_positions(
        _RADIAL_MM[rows, None, None], _LATERAL_MM[columns, None, None]
    )
    radii_mm = (radius_indices + _MIN_RADIUS_PIXELS) * _PIXEL_MM
    return Aorta(
        centreline=ndimage.gaussian_filter1d(centres[::-1, 0, 0], 1, 0, mode="nearest").round(1),
        radii_mm=ndimage.gaussian_filter1d(radii_mm[::-1], 2, mode="nearest").round(1),
    )


def _make_planes(pivot: Array, base_z_mm: float) -> _Planes:
    descending = np.arange(0, max(pivot[2] - base_z_mm, _PLANE_STEP_MM), _PLANE_STEP_MM)[::-1]
    ascending = np.arange(0, _ROOT_DEPTH_MM[1] + 1, _PLANE_STEP_MM)
    arch_angles = np.linspace(0, np.pi, _ARCH_PLANE_COUNT + 2)[1:-1]
    depths_mm = np.concatenate([descending, np.zeros(_ARCH_PLANE_COUNT), ascending])
    angles = np.concatenate([0 * descending, arch_angles, np.full(len(ascending), np.pi)])
    superior = np.array([0.0, 0.0, 1.0])
    directions = np.outer(np.cos(angles), _ARCH_DIRECTION) + np.outer(np.sin(angles), superior)
    return _Planes(pivot - np.outer(depths_mm, superior), directions, angles, depths_mm)


def _sample_planes(coarse: Volume, planes: _Planes, radial_mm: Array, lateral_mm: Array) -> Array:
    """Return the attenuation on each plane, with shape `(plane, radial, lateral)`."""
    images: list[Array] = []
    # Each run of axial planes is resampled as one stack.
    for run in np.split(np.arange(len(planes.angles)), np.flatnonzero(np.diff(planes.angles)) + 1):
        direction = planes.radial_directions[run[0]]
        normal = np.cross(direction, _AXIS_DIRECTION)
        stack_step = planes.origins[run[1]] - planes.origins[run[0]] if len(run) > 1 else normal
        steps = np.array([stack_step, _PIXEL_MM * direction, _PIXEL_MM * _AXIS_DIRECTION])
        corner = planes.origins[run[0]] + radial_mm[0] * direction + lateral_mm[0] * _AXIS_DIRECTION
        images.extend(
            coarse.resample(Grid(corner, steps, (len(run), len(radial_mm), len(lateral_mm))))
        )
    return np.array(images, np.float32)


@jit_compile
def _score_circles(images: Array, max_blood_hu: np.float32) -> Array:
    """Return the score of each circle, with shape `(plane, row, column, radius)`.

    A ray from the centre scores 1 if it is uniform within the circle and differs just outside. That
    holds with and without contrast. A denser exterior counts less, as it also fits the spinal canal.
    """
    margin, radius_count = _RAY_MARGIN_PIXELS, _MAX_RADIUS_PIXELS - _MIN_RADIUS_PIXELS + 1
    plane_count, height, width = images.shape
    shape = (plane_count, height - 2 * margin, width - 2 * margin, radius_count)
    scores = np.zeros(shape, np.float32)
    deviations = np.zeros(margin, np.float32)
    for plane, row, column in np.ndindex(shape[:3]):
        image, y, x = images[plane], row + margin, column + margin
        centre_hu = (image[y - 1, x] + image[y + 1, x] + image[y, x - 1] + image[y, x + 1]) / 4
        noise_hu, gain = 14 + 0.12 * centre_hu, 1 / (45 + 0.15 * centre_hu)
        # Most centres are not in uniform blood, and skipping them saves most of the time.
        lowest_hu = min(image[y - 3, x], image[y + 3, x], image[y, x - 3], image[y, x + 3])
        if not 0 < centre_hu < max_blood_hu or (centre_hu - lowest_hu - noise_hu) * gain > 2:
            scores[plane, row, column] = -0.5
            continue
        for ray in range(_RAY_COUNT):
            interior = 0.0
            for step in range(1, margin):
                difference = (
                    image[y + _RAY_ROWS[ray, step], x + _RAY_COLUMNS[ray, step]] - centre_hu
                )
                deviations[step] = min(max(abs(difference) - noise_hu, 0) * gain, 1)
                if step >= 3:
                    interior = max(interior, deviations[step - 3])
                if step > _MIN_RADIUS_PIXELS:
                    exterior = (deviations[step] + deviations[step - 1]) / 2
                    weight = 0.5 if difference > 0 else 1.0
                    scores[plane, row, column, step - _MIN_RADIUS_PIXELS - 1] += (
                        weight * exterior - interior
                    ) / _RAY_COUNT
    return scores


def _compute_prior_costs(planes: _Planes) -> Array:
    """Return the cost of a position or a radius that is unusual for its part of the aorta."""
    arch_fraction = (planes.angles / np.pi)[:, None, None, None]
    depths_mm = planes.depths_mm[:, None, None, None]
    radii_mm = np.arange(_MIN_RADIUS_PIXELS, _MAX_RADIUS_PIXELS + 1) * _PIXEL_MM
    # The descending aorta approaches the midline, and the root lies behind the ascending aorta.
    min_radial_mm = 22 - 0.35 * depths_mm
    radial_cost = 0.03 * np.maximum(min_radial_mm - _RADIAL_MM[:, None, None], 0)
    # The pulmonary trunk lies to the left of the ascending aorta.
    max_lateral_mm = 34 - arch_fraction * (16 - 0.4 * depths_mm)
    lateral_cost = 0.03 * np.maximum(_LATERAL_MM[:, None] - max_lateral_mm, 0)
    # The right atrium lies to the right of the root.
    min_lateral_mm = -44 + arch_fraction * (24 + 0.3 * depths_mm)
    lateral_cost += 0.03 * np.maximum(min_lateral_mm - _LATERAL_MM[:, None], 0)
    # The oesophagus and the superior vena cava are narrower than the aorta beside them.
    radius_cost = 0.06 * np.maximum(10 + 4 * arch_fraction - radii_mm, 0)
    return np.asarray(
        (radial_cost + lateral_cost).astype(np.float32) + radius_cost.astype(np.float32)
    )


def _find_best_path(scores: Array, planes: _Planes) -> Array:
    """Return the `(row, column, radius)` indices of the best smooth path, by the Viterbi algorithm.

    The path ends at the root, where the score falls below `_MIN_MEAN_SCORE`.
    """
    shifts = np.arange(-_MAX_SHIFT_PIXELS, _MAX_SHIFT_PIXELS + 1)
    shift_costs = _SHIFT_COST * shifts**2
    costs = (shift_costs, shift_costs, _RADIUS_CHANGE_COST * np.array([1, 0, 1]))
    totals = scores - np.float32(_MIN_MEAN_SCORE)
    for index in range(1, len(totals)):
        best = totals[index - 1]
        for axis, axis_costs in enumerate(costs):
            source = best.swapaxes(0, axis)
            best = source.copy()
            for shift, cost in enumerate(axis_costs[len(axis_costs) // 2 + 1 :].tolist(), 1):
                np.maximum(best[shift:], source[:-shift] - cost, out=best[shift:])
                np.maximum(best[:-shift], source[shift:] - cost, out=best[:-shift])
            best = best.swapaxes(0, axis)
        totals[index] += best
    can_end = (planes.angles == np.pi) & (planes.depths_mm >= _ROOT_DEPTH_MM[0])
    last_index = int(np.where(can_end, totals.max(axis=(1, 2, 3)), -np.inf).argmax())
    path = [np.array(np.unravel_index(totals[last_index].argmax(), totals.shape[1:]))]
    transition_costs = np.add.outer(np.add.outer(*costs[:2]), costs[2])
    offsets = np.argwhere(np.ones(transition_costs.shape)) - np.array(transition_costs.shape) // 2
    for total in totals[:last_index][::-1]:
        states = np.clip(path[-1] + offsets, 0, np.array(total.shape) - 1)
        path.append(states[(total[tuple(states.T)] - transition_costs.ravel()).argmax()])
    return np.array(path[::-1])
