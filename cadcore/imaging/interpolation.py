"""Trilinear interpolation along an affine map, several times as fast as `ndimage`'s general code."""

import numpy as np

from cadcore.base_model import Array
from cadcore.jit import jit_compile


def interpolate_trilinear(
    values: Array, start: Array, steps: Array, shape: tuple[int, ...]
) -> Array:
    """Return the value at `start + i @ steps` for each index `i` of `shape`. Edge values repeat."""
    out = np.empty(shape, np.float32)
    for axis in (2, 1):
        other_axes = [other_axis for other_axis in range(3) if other_axis != axis]
        # Fast path: in nearly every grid, exactly one axis runs along the source rows.
        if np.abs([*steps[axis, :2], *steps[other_axes, 2]]).max() < 1e-12:
            lines = out if axis == 2 else np.empty(out.swapaxes(1, 2).shape, np.float32)
            _interpolate_rows(values, start, steps[[*other_axes, axis]], lines)
            return out if axis == 2 else np.ascontiguousarray(lines.swapaxes(1, 2))
    _interpolate_points(values, start, steps, out)
    return out


@jit_compile
def _interpolate_rows(values: Array, start: Array, steps: Array, out: Array) -> None:
    """Blend four source rows into one, then sample it at columns that all output rows share."""
    depth, height, width = values.shape
    columns = [_find_neighbours(start[2] + k * steps[2, 2], width) for k in range(out.shape[2])]
    line = np.empty(width, np.float32)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            z0, z1, z_weight = _find_neighbours(start[0] + i * steps[0, 0] + j * steps[1, 0], depth)
            y0, y1, y_weight = _find_neighbours(
                start[1] + i * steps[0, 1] + j * steps[1, 1], height
            )
            for x in range(width):
                near = _interpolate_linear(values[z0, y0, x], values[z0, y1, x], y_weight)
                line[x] = _interpolate_linear(
                    near,
                    _interpolate_linear(values[z1, y0, x], values[z1, y1, x], y_weight),
                    z_weight,
                )
            for k, (x0, x1, x_weight) in enumerate(columns):
                out[i, j, k] = _interpolate_linear(line[x0], line[x1], x_weight)


@jit_compile
def _interpolate_points(values: Array, start: Array, steps: Array, out: Array) -> None:
    depth, height, width = values.shape
    for i, j, k in np.ndindex(out.shape):
        z0, z1, z_weight = _find_neighbours(
            start[0] + i * steps[0, 0] + j * steps[1, 0] + k * steps[2, 0], depth
        )
        y0, y1, y_weight = _find_neighbours(
            start[1] + i * steps[0, 1] + j * steps[1, 1] + k * steps[2, 1], height
        )
        x0, x1, x_weight = _find_neighbours(
            start[2] + i * steps[0, 2] + j * steps[1, 2] + k * steps[2, 2], width
        )
        near = _interpolate_linear(
            _interpolate_linear(values[z0, y0, x0], values[z0, y0, x1], x_weight),
            _interpolate_linear(values[z0, y1, x0], values[z0, y1, x1], x_weight),
            y_weight,
        )
        far = _interpolate_linear(
            _interpolate_linear(values[z1, y0, x0], values[z1, y0, x1], x_weight),
            _interpolate_linear(values[z1, y1, x0], values[z1, y1, x1], x_weight),
            y_weight,
        )
        out[i, j, k] = _interpolate_linear(near, far, z_weight)


@jit_compile
def _find_neighbours(index: float, size: int) -> tuple[np.uint64, np.uint64, np.float32]:
    index = min(index, size - 1.0) if index > 0 else 0.0
    lower = int(index)
    return np.uint64(lower), np.uint64(min(lower + 1, size - 1)), np.float32(index - lower)


@jit_compile
def _interpolate_linear(first: np.float32, second: np.float32, weight: np.float32) -> np.float32:
    return first + (second - first) * weight
