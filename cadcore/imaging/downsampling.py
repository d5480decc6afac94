"""Downsampling of a scan by blocks of whole voxels."""

import numpy as np

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume
from cadcore.jit import jit_compile


def compute_block_size(grid: Grid, voxel_mm: float) -> Array:
    """Return the voxel count along each axis of a block that is about `voxel_mm` wide."""
    return np.asarray(np.clip(np.rint(voxel_mm / grid.spacing), 1, grid.shape).astype(int))


def downsample_by_mean(
    scan: Volume, voxel_mm: float, box: tuple[slice, ...] | None = None
) -> Volume:
    """Return the block means of `scan`, or of its `box`. Values below -1024 HU count as -1024."""
    grid = scan.grid.crop(box) if box else scan.grid
    size, start = (
        compute_block_size(grid, voxel_mm),
        [axis_slice.start for axis_slice in box] if box else (0, 0, 0),
    )
    means = np.empty(np.array(grid.shape) // size, np.float32)
    # The kernel is several times as fast on a contiguous array as on a view.
    _compute_block_means(np.ascontiguousarray(scan.voxels), np.array(start), size, means)
    return Volume(
        means, Grid(grid.to_position((size - 1) / 2), grid.steps * size[:, None], means.shape)
    )


def downsample_by_sampling(scan: Volume, voxel_mm: float) -> Array:
    """Return the central voxel of each block, on the grid of `downsample_by_mean`."""
    size = compute_block_size(scan.grid, voxel_mm)
    centres = (
        slice(n // 2, length // n * n, n) for n, length in zip(size, scan.grid.shape, strict=True)
    )
    return np.array(scan.voxels[tuple(centres)], np.int16)


@jit_compile
def _compute_block_means(voxels: Array, start: Array, size: Array, out: Array) -> None:
    depth, height, width = size
    line = np.empty(out.shape[2] * width, np.float32)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            line[:] = 0
            for z in range(i * depth, (i + 1) * depth):
                for y in range(j * height, (j + 1) * height):
                    row = voxels[start[0] + z, start[1] + y, start[2] :]
                    for x in range(line.size):
                        line[x] += max(np.float32(row[x]), np.float32(-1024))
            for k in range(out.shape[2]):
                total = np.float32(0)
                for x in range(k * width, (k + 1) * width):
                    total += line[x]
                out[i, j, k] = total / (depth * height * width)
