"""Fissure tracing: smooth minimum-cost surfaces through the cost map of `fissure_filter`.

Each surface is a height map over a plane with the fissure's typical orientation. Where the scan
shows no fissure, a shape prior keeps the surface smooth and the lobes near their typical sizes.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.anatomy.fissure_filter import CELL_MM, FissureCostMap, compute_fissure_costs
from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Grid, Volume
from cadcore.jit import jit_compile

_SEARCH_RANGE_MM = 70
# The maximum error of the surface: on a visible sheet, in a gap between vessels, and elsewhere.
VISIBLE_ERROR_MM = 2
VESSEL_GAP_ERROR_MM = 8
ESTIMATED_ERROR_MM = 25


class Fissure(FrozenModel):
    """A fissure surface. `heights` index the last axis of `frame`, which has 1 mm steps downwards."""

    frame: Grid
    heights: Array
    # Zero outside the lung.
    error_mm: Array

    def compute_signed_distance(self, positions: ArrayLike) -> Array:
        """Return the distance in mm of each of `positions` along the frame, positive below the surface."""
        index = self.frame.to_index(np.reshape(positions, (-1, 3))).T
        surface = ndimage.map_coordinates(self.heights, index[:2], order=1, mode="nearest")
        return np.asarray(index[2] - surface)

    def get_cells(self) -> tuple[Array, Array]:
        """Return the positions and the errors in mm of the surface cells inside the lung."""
        inside = self.error_mm > 0
        index = np.column_stack([np.argwhere(inside), self.heights[inside]])
        return self.frame.to_position(index), self.error_mm[inside]

    @property
    def is_traced(self) -> bool:
        """Whether the scan, and not the shape prior, determined most of the surface."""
        errors = self.error_mm[self.error_mm > 0]
        return bool(errors.size and (errors < ESTIMATED_ERROR_MM).mean() >= 0.5)


@dataclass(frozen=True)
class _ShapePrior:
    """A fissure's typical tilt and arch, and the fraction of its region that typically lies below it."""

    degrees_from_horizontal: float
    arch: float
    fraction_below: float


_LEFT_MAJOR = _ShapePrior(48, 0, 0.47)
_RIGHT_MAJOR = _ShapePrior(44, 0.08, 0.46)
_MINOR = _ShapePrior(8, 0.1, 0.3)
_FRACTION_SD = 0.1
# Standard deviations of the two slopes, the twist and the two curvatures.
_SHAPE_SDS = np.array([0.2, 0.3, 0.45, 0.15, 0.4])
_SHAPES = np.array(
    list(itertools.product(*(np.linspace(-2, 2, n) for n in (11, 11, 5, 5)), (-1, 0, 1)))
)
_SHAPE_PRIOR_WEIGHT = 0.012


def trace_left_fissure(scan: Volume | None, lung: Volume) -> Fissure:
    """Trace the major fissure of the left `lung`. If `scan` is None, only the shape prior is used."""
    frame = _make_frame(lung, _LEFT_MAJOR.degrees_from_horizontal, _LEFT_MAJOR.fraction_below)
    return _trace_surface(compute_fissure_costs(scan, lung, frame), _LEFT_MAJOR)[0]


def trace_right_fissures(scan: Volume | None, lung: Volume) -> tuple[Fissure, Fissure]:
    """Trace the major and the minor fissure of the right `lung`, and return them in that order.

    The minor fissure and the top of the major one also form a low-cost surface. So the major fissure
    is traced again below the anterior part of the best surface, and the lower-cost pair is returned.
    """
    oblique = compute_fissure_costs(
        scan,
        lung,
        _make_frame(lung, _RIGHT_MAJOR.degrees_from_horizontal, _RIGHT_MAJOR.fraction_below),
    )
    horizontal = compute_fissure_costs(
        scan, lung, _make_frame(lung, _MINOR.degrees_from_horizontal, 0.58)
    )
    first = _trace_surface(oblique, _RIGHT_MAJOR)
    rows = np.flatnonzero(first[0].error_mm.any(axis=1))
    in_front = np.arange(oblique.frame.shape[0]) < np.quantile(rows, 0.45) if rows.size else False
    excluded = np.reshape(in_front, (-1, 1, 1)) & (
        np.arange(2 * _SEARCH_RANGE_MM + 1) < first[0].heights[..., None] + 10
    )
    second = _trace_surface(
        replace(oblique, cost=np.where(excluded, 0.3 * oblique.deep, oblique.cost)), _RIGHT_MAJOR
    )
    pairs = []
    for major, major_cost in (first, second):
        below = _compute_distance_map(major, horizontal.frame)
        above, well_above = below < 0, below < -6
        anterior = replace(
            horizontal,
            lung=horizontal.lung * above,
            deep=horizontal.deep * well_above,
            cost=horizontal.cost * well_above,
        )
        minor, minor_cost = _trace_surface(anterior, _MINOR)
        pairs.append((major_cost + minor_cost, major, minor))
    return min(pairs, key=lambda pair: pair[0])[1:]


def _compute_distance_map(fissure: Fissure, frame: Grid) -> Array:
    """Return `Fissure.compute_signed_distance` for every voxel of `frame`."""
    depths = np.arange(fissure.frame.shape[2], dtype=np.float32) - fissure.heights[..., None]
    return Volume(depths, fissure.frame).resample(frame)


def _make_frame(lung: Volume, degrees: float, fraction_below: float) -> Grid:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    axes = np.array([(0, cosine, sine), (1, 0, 0), (0, sine, -cosine)])
    points = lung.get_foreground_positions() @ axes.T
    low, high = points.min(axis=0) - CELL_MM, points.max(axis=0) + CELL_MM
    low[2] = np.quantile(points[:, 2], 1 - fraction_below) - _SEARCH_RANGE_MM
    rows, columns = (int(n) + 1 for n in (high - low)[:2] / CELL_MM)
    return Grid(
        low @ axes, axes * [[CELL_MM], [CELL_MM], [1]], (rows, columns, 2 * _SEARCH_RANGE_MM + 1)
    )


def _trace_surface(cost_map: FissureCostMap, prior: _ShapePrior) -> tuple[Fissure, float]:
    """Return the minimum-cost surface and its cost."""
    heights, prior_cost = _fit_quadratic_surface(cost_map, prior)
    heights = _refine_surface(cost_map, heights, 22)
    heights = _refine_surface(cost_map, ndimage.gaussian_filter(heights, 4, mode="nearest"), 12)
    inside, deep, cost = (
        _sample_surface(values, heights) for values in (cost_map.lung, cost_map.deep, cost_map.cost)
    )
    sheet = np.minimum(_sample_surface(ndimage.maximum_filter1d(cost_map.sheets, 3), heights), 4)
    error = np.select(
        [
            inside < 0.5,
            _smooth_weighted(sheet, deep, 1.5) > 1.5,
            _smooth_weighted(cost, deep, 3) < -0.55,
        ],
        [0, VISIBLE_ERROR_MM, VESSEL_GAP_ERROR_MM],
        ESTIMATED_ERROR_MM,
    )
    fissure = Fissure(
        frame=cost_map.frame, heights=heights.astype(np.float32), error_mm=error.astype(np.uint8)
    )
    # Any surface passes through some vessel gaps, so that baseline is subtracted.
    return fissure, float((cost + 0.3 * deep).sum() + prior_cost * inside.sum())


def _sample_surface(values: Array, heights: Array) -> Array:
    index = np.clip(np.rint(heights).astype(int), 0, values.shape[2] - 1)
    return np.take_along_axis(values, index[..., None], 2)[..., 0]


def _smooth_weighted(values: Array, weights: Array, sigma: float) -> Array:
    """Smooth `values` by normalized convolution, which extrapolates to where `weights` are zero."""
    total, weight = (
        ndimage.gaussian_filter(array, sigma) + 1e-3 * ndimage.gaussian_filter(array, 5 * sigma)
        for array in (values * (weights + 1e-6), weights + 1e-6)
    )
    return np.asarray(total / weight)


def _fit_quadratic_surface(cost_map: FissureCostMap, prior: _ShapePrior) -> tuple[Array, float]:
    """Return the heights of the best quadratic surface in a grid search, and its shape-prior cost."""
    lung = cost_map.lung
    weights, areas = lung.sum(axis=2) + 1e-6, lung.sum(axis=(0, 1))
    u, v = (
        axis - np.average(axis, weights=weights) for axis in np.indices(weights.shape) * CELL_MM
    )
    terms = np.array([u, v, u * v / 100, u * u / 100, v * v / 100])
    terms -= np.average(terms.reshape(5, -1), 1, weights.ravel())[:, None, None]
    shapes = _SHAPES * _SHAPE_SDS + (0, 0, 0, prior.arch, 0)
    # Smoothed, because a quadratic surface fits a real fissure only to a few millimetres.
    cost = ndimage.gaussian_filter(
        ndimage.minimum_filter1d(cost_map.cost, 3), (0.9, 0.9, 2), truncate=2
    )
    cost -= cost.sum() / max(cost_map.deep.sum(), 1) * cost_map.deep
    sampled = (weights > 1) & (np.indices(weights.shape) % 3 == 0).all(axis=0)
    columns = np.ascontiguousarray(cost[sampled][:, ::2], np.float32)
    totals = np.zeros((len(shapes), columns.shape[1]), np.float32)
    shifts = (shapes / 2).astype(np.float32) @ terms[:, sampled].astype(np.float32)
    _add_shifted_columns(columns, np.rint(shifts, out=shifts).astype(np.int16), totals)
    fraction_below = 1 - np.cumsum(areas) / max(areas.sum(), 1)
    typical_index = np.abs(fraction_below - prior.fraction_below).argmin()
    offsets = (
        (np.arange(0, len(areas), 2) - typical_index)
        * areas[typical_index]
        / max(areas.sum(), 1)
        / _FRACTION_SD
    )
    shape_costs, offset_costs = (
        _SHAPE_PRIOR_WEIGHT * (_SHAPES**2).sum(axis=1),
        2 * _SHAPE_PRIOR_WEIGHT * offsets**2,
    )
    totals *= 9 / max(areas[typical_index], 1)
    totals += offset_costs.astype(np.float32)
    shape = (totals.min(axis=1) + shape_costs).argmin()
    offset = totals[shape].argmin()
    return 2 * offset + np.tensordot(shapes[shape], terms, 1), float(
        shape_costs[shape] + offset_costs[offset]
    )


@jit_compile
def _add_shifted_columns(columns: Array, shifts: Array, out: Array) -> None:
    depth = columns.shape[1]
    for shape_index in range(len(shifts)):
        for cell in range(len(columns)):
            shift = shifts[shape_index, cell]
            total, column = out[shape_index, max(0, -shift) :], columns[cell, max(0, shift) :]
            for k in range(depth - abs(shift)):
                total[k] += column[k]


def _refine_surface(cost_map: FissureCostMap, heights: Array, radius: int) -> Array:
    """Refine `heights` by semi-global matching within `radius` mm."""
    cost, offsets = cost_map.cost, np.arange(-radius, radius + 1)
    index = np.rint(heights).astype(int)[..., None] + offsets
    band = np.take_along_axis(cost, index.clip(0, cost.shape[2] - 1), 2)
    band = (band * (index == index.clip(0, cost.shape[2] - 1)) + 0.3 * (offsets / 20) ** 2).astype(
        np.float32
    )
    penalties = (0.35 * np.arange(4) ** 1.6).astype(np.float32)
    total = np.zeros_like(band)
    for row_step, column_step in itertools.product((-1, 0, 1), repeat=2):
        if row_step or column_step:
            total += _aggregate_path_costs(band.copy(), row_step, column_step, penalties)
    corrections = ndimage.median_filter(offsets[total.argmin(axis=2)], 5).astype(float)
    return np.asarray(
        heights
        + _smooth_weighted(corrections, _sample_surface(cost_map.lung, heights + corrections), 1.0)
    )


@jit_compile
def _aggregate_path_costs(cost: Array, row_step: int, column_step: int, penalties: Array) -> Array:
    """Replace `cost` in place with the minimum path cost to each cell along one direction."""
    rows, columns, depth = cost.shape
    for row in range(rows - 1, -1, -1) if row_step < 0 else range(0, rows, 1):
        for column in range(columns - 1, -1, -1) if column_step < 0 else range(0, columns, 1):
            if 0 <= row - row_step < rows and 0 <= column - column_step < columns:
                previous = cost[row - row_step, column - column_step]
                for k in range(depth):
                    best = previous[k]
                    for step in range(1, len(penalties)):
                        neighbour_cost = min(
                            previous[max(k - step, 0)], previous[min(k + step, depth - 1)]
                        )
                        best = min(best, neighbour_cost + penalties[step])
                    cost[row, column, k] += best
    return cost
