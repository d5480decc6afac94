"""The fissure cost map: a sheetness filter, combined with the gaps between the lobes' vessels."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume
from cadcore.jit import jit_compile

CELL_MM = 3.0
_SLOPES = np.linspace(-0.9, 0.9, 9)
# A patch has nine by nine samples, two to a cell.
_HALF_PATCH = 4
_STRONG_SHEET_SCORE = 0.75
_MAX_RIDGE_HU = 200
_RIDGE_FLOOR_HU = 8


@dataclass(frozen=True)
class FissureCostMap:
    """Arrays on `frame`, whose first two axes are cells and whose last crosses the fissure in mm."""

    frame: Grid
    lung: Array
    # The part of the lung that is far enough from the pleura to be filtered.
    deep: Array
    # Sheetness, in standard deviations above the rest of this lung.
    sheets: Array
    # The cost of each cell: negative on a sheet or in a vessel gap, and positive in a vessel.
    cost: Array


def compute_fissure_costs(scan: Volume | None, lung: Volume, frame: Grid) -> FissureCostMap:
    """Return the cost map of `lung` on `frame`. Costs are zero if `scan` is None."""
    inside = lung.resample(frame, fill_value=0.0)
    deep = ndimage.minimum_filter(inside, (1, 3, 5))
    if scan is None or not (reference := deep > 0.9).any():
        return FissureCostMap(frame, inside, deep, 0 * deep, 0 * deep)
    sheets, tubes = _compute_sheetness_and_vesselness(scan, frame, deep > 0)
    vessels = np.clip(_normalize_scores(np.log(tubes + 10), reference), -0.5, 2.5)
    # Vessels thin out towards every pleura, so a gap is measured relative to both sides of it.
    gaps = 0.7 * _compute_weighted_mean(vessels, deep, (2, 2, 9)) - _compute_weighted_mean(
        vessels, deep, (1, 1, 1.5)
    )
    gaps = _normalize_scores(gaps, reference)
    # A bright tilted sheet looks like a vessel in the frame, but no vessel scores this high.
    gaps = np.where(sheets > _STRONG_SHEET_SCORE, np.maximum(gaps, 0.5), gaps)
    sheets = _normalize_scores(sheets, reference) * deep * np.clip(0.7 + 0.6 * gaps, 0, 1)
    return FissureCostMap(
        frame, inside, deep, sheets, -0.5 * gaps * deep - np.clip(sheets - 0.8, 0, 2)
    )


def _normalize_scores(scores: Array, reference: Array) -> Array:
    low, median, high = map(float, np.percentile(scores[reference][::5], (16, 50, 84)))
    return (scores - median) / max((high - low) / 2, 1e-3)


def _compute_weighted_mean(values: Array, weights: Array, sigma: tuple[float, ...]) -> Array:
    total, weight = (
        ndimage.gaussian_filter(array, sigma, truncate=2) for array in (values * weights, weights)
    )
    return np.asarray(total / (weight + 0.02))


def _compute_sheetness_and_vesselness(
    scan: Volume, frame: Grid, mask: Array
) -> tuple[Array, Array]:
    """Return each cell's sheetness at its best tilt, and its vesselness."""
    rows, columns, depth = frame.shape
    fine = Grid(frame.origin, frame.steps * [[0.5], [0.5], [1]], (2 * rows, 2 * columns, depth))
    hu = scan.resample(fine)
    steps = np.arange(-_HALF_PATCH, _HALF_PATCH + 1) * CELL_MM / 2
    shifts = np.rint(np.outer(_SLOPES, steps)).astype(np.int64)
    margin = 2 * int(shifts.max())
    ridges = np.zeros(
        np.add(fine.shape, (2 * _HALF_PATCH, 2 * _HALF_PATCH, 2 * margin)), np.float32
    )
    tubes, sheets = np.zeros(frame.shape, np.float32), np.full(frame.shape, -1, np.float32)
    inner = ridges[_HALF_PATCH:-_HALF_PATCH, _HALF_PATCH:-_HALF_PATCH, margin:-margin]
    _filter_ridges_and_tubes(ndimage.correlate1d(hu, (0.25, 0.5, 0.25)), inner, tubes)
    _score_sheets(ridges, shifts, np.asarray(mask.any(axis=2)), sheets)
    return sheets, tubes


@jit_compile
def _filter_ridges_and_tubes(hu: Array, ridges: Array, tubes: Array) -> None:
    """Fill `ridges` with the contrast across the frame, and `tubes` with that along it, as in a vessel."""
    for i in range(2, hu.shape[0] - 2):
        for j in range(2, hu.shape[1] - 2):
            line, ridge, tube = hu[i, j], ridges[i, j], tubes[i // 2, j // 2]
            for k in range(3, len(line) - 3):
                ridge[k] = min(
                    max(line[k] - (line[k - 3] + line[k + 3]) / 2, -_MAX_RIDGE_HU), _MAX_RIDGE_HU
                )
            for row_step, column_step in ((0, 2), (2, 0), (2, 2), (2, -2)):
                first, second = hu[i - row_step, j - column_step], hu[i + row_step, j + column_step]
                for k in range(len(line)):
                    tube[k] = max(tube[k], line[k] - max(first[k], second[k]))


@jit_compile
def _score_sheets(ridges: Array, shifts: Array, mask: Array, out: Array) -> None:
    """Score each patch by its mean ridge over its root mean square. A vessel fills too little to score."""
    rows, _, depth = out.shape
    max_shift, side = shifts[-1, -1], shifts.shape[1]
    line_sums = np.empty((2, ridges.shape[1], depth + 2 * max_shift), np.float32)
    sums, squares = np.empty(depth, np.float32), np.empty(depth, np.float32)
    for row in range(rows):
        for row_shifts in shifts:
            line_sums[:] = 0
            for column in range(ridges.shape[1]):
                line_sum, squared = line_sums[0, column], line_sums[1, column]
                for n in range(side):
                    line = ridges[2 * row + n, column, max_shift + row_shifts[n] :]
                    for k in range(len(line_sum)):
                        line_sum[k] += line[k]
                        squared[k] += line[k] * line[k]
            for cell in np.flatnonzero(mask[row]):
                best = out[row, cell]
                for column_shifts in shifts:
                    sums[:], squares[:] = 0, side * side * _RIDGE_FLOOR_HU**2
                    for n in range(side):
                        line_sum = line_sums[0, 2 * cell + n, max_shift + column_shifts[n] :]
                        squared = line_sums[1, 2 * cell + n, max_shift + column_shifts[n] :]
                        for k in range(depth):
                            sums[k] += line_sum[k]
                            squares[k] += squared[k]
                    for k in range(depth):
                        best[k] = max(best[k], sums[k] / (np.float32(side) * np.sqrt(squares[k])))
