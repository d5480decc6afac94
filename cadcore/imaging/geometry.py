"""Voxel grids and volumes in patient (LPS) millimetres, and measurements of binary masks."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.base_model import Array

Point = tuple[float, float, float]
# The structuring element for morphology that must not cross slices.
IN_PLANE_STRUCTURE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def as_point(position: ArrayLike) -> Point:
    """Convert three coordinates to a tuple of Python floats."""
    x, y, z = np.asarray(position, float)
    return float(x), float(y), float(z)


@dataclass(frozen=True, eq=False)
class Grid:
    """An affine map from (slice, row, column) indices to (x, y, z) positions in mm.

    Row `n` of `steps` is the displacement in mm for one step along array axis `n`, so gantry tilt
    needs no special case.
    """

    origin: Array
    steps: Array
    shape: tuple[int, ...]

    @classmethod
    def from_spacing(cls, origin: ArrayLike, spacing: ArrayLike, shape: tuple[int, ...]) -> "Grid":
        """Create a grid along the patient axes. `spacing` is in mm and in array order, slices first."""
        steps = np.diag(np.broadcast_to(np.asarray(spacing, float), 3))[:, ::-1]
        return cls(np.asarray(origin, float), steps, shape)

    @classmethod
    def from_centre(cls, centre: ArrayLike, spacing: ArrayLike, shape: tuple[int, ...]) -> "Grid":
        """Create a grid along the patient axes whose centre is at `centre`."""
        at_origin = cls.from_spacing((0, 0, 0), spacing, shape)
        return cls(np.asarray(centre, float) - at_origin.centre, at_origin.steps, shape)

    @cached_property
    def spacing(self) -> Array:
        """The voxel size in mm, in array order."""
        return np.asarray(np.linalg.norm(self.steps, axis=1))

    @cached_property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return float(abs(np.linalg.det(self.steps)))

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.steps)

    @property
    def centre(self) -> Array:
        """The position of the centre of the grid."""
        return self.to_position((np.array(self.shape) - 1) / 2)

    def to_position(self, index: ArrayLike) -> Array:
        """Convert continuous array indices to patient positions."""
        return np.asarray(self.origin + np.asarray(index, float) @ self.steps)

    def to_index(self, position: ArrayLike) -> Array:
        """Convert patient positions to continuous array indices."""
        return np.asarray((np.asarray(position, float) - self.origin) @ self._inverse)

    def find_nearest_index(self, position: ArrayLike) -> tuple[int, ...]:
        """Return the index of the voxel nearest to `position`, clipped to the grid."""
        index = np.clip(np.rint(self.to_index(position)), 0, np.array(self.shape) - 1)
        return tuple(int(value) for value in index)

    def contains(self, position: ArrayLike) -> bool:
        """Return whether `position` lies within a voxel of this grid."""
        index = self.to_index(position)
        return bool(np.all((index >= -0.5) & (index <= np.array(self.shape) - 0.5)))

    def compute_positions(self) -> Array:
        """Return the position of every voxel, with shape `(*shape, 3)`."""
        z, y, x = (
            np.outer(np.arange(n), step) for n, step in zip(self.shape, self.steps, strict=True)
        )
        return np.asarray(self.origin + z[:, None, None] + y[:, None] + x)

    def compute_corners(self) -> Array:
        """Return the positions of the eight corner voxels."""
        return self.to_position(list(itertools.product(*((0, n - 1) for n in self.shape))))

    def compute_box(self, positions: ArrayLike, margin_mm: float = 0.0) -> tuple[slice, ...]:
        """Return the index box that contains `positions` plus `margin_mm`, clipped to the grid."""
        index = self.to_index(np.reshape(positions, (-1, 3)))
        margin = margin_mm / self.spacing
        size = np.array(self.shape)
        low = np.clip(np.floor(index.min(axis=0) - margin + 1e-6), 0, size - 1)
        high = np.clip(np.ceil(index.max(axis=0) + margin - 1e-6) + 1, low + 1, size)
        return tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))

    def crop(self, box: tuple[slice, ...]) -> "Grid":
        """Return the grid of the index `box`, which may extend beyond this grid."""
        origin = self.to_position([axis_slice.start for axis_slice in box])
        return Grid(
            origin, self.steps, tuple(axis_slice.stop - axis_slice.start for axis_slice in box)
        )


@dataclass(frozen=True, eq=False)
class Volume:
    """An array on a grid: attenuation in HU, a mask, or a network's output."""

    voxels: Array
    grid: Grid

    def crop(self, box: tuple[slice, ...]) -> "Volume":
        """Return a view of the index `box`."""
        return Volume(self.voxels[box], self.grid.crop(box))

    def crop_around(self, positions: ArrayLike, margin_mm: float) -> "Volume":
        """Return a view of the box that contains `positions` plus `margin_mm`."""
        return self.crop(self.grid.compute_box(positions, margin_mm))

    def resample(self, target: Grid, fill_value: float | None = None) -> Array:
        """Interpolate trilinearly on `target`.

        Points outside the volume get `fill_value`, or the nearest edge value if it is None.
        """
        # Imported lazily, so that an idle node does not load numba.
        from cadcore.imaging.interpolation import interpolate_trilinear

        source = self.crop_around(target.compute_corners(), float(self.grid.spacing.max()))
        start = source.grid.to_index(target.origin)
        if fill_value is None:
            values = np.array(source.voxels, np.float32, order="C")
        else:
            values = np.full(np.add(source.grid.shape, 2), fill_value, np.float32)
            values[1:-1, 1:-1, 1:-1], start = source.voxels, start + 1
        return interpolate_trilinear(
            values, start, target.steps @ source.grid._inverse, target.shape
        )

    def resample_mask(self, target: Grid) -> Array:
        """Resample this mask on `target`, and threshold it at 0.5."""
        return np.asarray(self.resample(target, fill_value=0.0) >= 0.5)

    def get_foreground_positions(self) -> Array:
        """Return the positions of the non-zero voxels, with shape `(count, 3)`."""
        return self.grid.to_position(np.argwhere(self.voxels))

    def crop_to_foreground(self, margin_mm: float = 0.0) -> "Volume":
        """Return this mask cropped to its bounding box plus `margin_mm`."""
        return self.crop_around(
            self.grid.crop(compute_bounding_box(self.voxels)).compute_corners(), margin_mm
        )

    @property
    def centroid(self) -> Array:
        """The mean position of the non-zero voxels."""
        return np.asarray(self.get_foreground_positions().mean(axis=0))

    @property
    def foreground_mm3(self) -> float:
        """The volume of the non-zero voxels."""
        return int(np.count_nonzero(self.voxels)) * self.grid.voxel_mm3

    def compute_distance(self, position: ArrayLike) -> float:
        """Return the distance in mm from `position` to the nearest foreground voxel face, or 0 inside."""
        offsets = np.abs(np.argwhere(self.voxels) - self.grid.to_index(position))
        return float(np.linalg.norm(np.maximum(offsets - 0.5, 0) * self.grid.spacing, axis=1).min())

    def compute_overlap_fraction(self, mask: "Volume") -> float:
        """Return the fraction of this mask that `mask` covers."""
        return float(mask.resample_mask(self.grid)[self.voxels].mean())

    def compute_dice(self, mask: "Volume") -> float:
        """Return the Dice coefficient of this mask and `mask`, which may be on another grid."""
        return (
            2
            * self.compute_overlap_fraction(mask)
            * self.foreground_mm3
            / (self.foreground_mm3 + mask.foreground_mm3)
        )

    def translate(self, shift: ArrayLike) -> "Volume":
        """Return the same voxels, displaced by `shift` in mm."""
        return Volume(self.voxels, replace(self.grid, origin=self.grid.origin + np.asarray(shift)))


def compute_sphere_diameter(volume_mm3: float) -> float:
    """Return the unrounded diameter in mm of the sphere whose volume is `volume_mm3`."""
    return float((6 * volume_mm3 / np.pi) ** (1 / 3))


def compute_bounding_box(mask: Array) -> tuple[slice, ...]:
    """Return the index box of the foreground. Raise `ValueError` if `mask` is empty."""
    plane = np.asarray(mask.any(axis=0))
    foreground_indices = map(
        np.flatnonzero, (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))
    )
    return tuple(slice(int(index.min()), int(index.max()) + 1) for index in foreground_indices)


def keep_largest_component(mask: Array) -> Array:
    """Return the largest fully connected component of `mask`, or `mask` if it is empty."""
    if not mask.any():
        return mask
    labels, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return np.asarray(labels == np.bincount(labels[labels > 0]).argmax())
