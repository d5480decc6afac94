"""Batched data augmentation, on the training device."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.imaging.geometry import Volume

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RandomGenerator = np.random.Generator


def to_tensor(values: object) -> Tensor:
    """Convert `values` to a float32 tensor on DEVICE."""
    return torch.as_tensor(np.asarray(values, np.float32), device=DEVICE)


def to_batch_scalars(values: object) -> Tensor:
    """Convert one value for each view to a tensor that broadcasts over its voxels."""
    return to_tensor(values).reshape(-1, 1, 1, 1)


def _apply_matrices(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `vectors`, per view or shared, by each view's matrix."""
    shape = vectors.shape[-4:]
    return (vectors.reshape(-1, shape[:3].numel(), 3) @ matrices).reshape(-1, *shape)


class VolumeBatch:
    """Volumes on DEVICE, sampled at patient positions by volume index."""

    def __init__(self, volumes: Sequence[Volume], outside_is_zero: bool = False) -> None:
        padding = int(outside_is_zero)
        self._voxels = [to_tensor(np.pad(volume.voxels, padding))[None, None] for volume in volumes]
        # From a position to grid_sample's coordinates, which run from -1 to 1 and begin with the column.
        scales = [2 / (np.add(volume.grid.shape, 2 * padding)) for volume in volumes]
        self._origins = to_tensor([volume.grid.centre for volume in volumes])
        self._matrices = to_tensor(
            [
                (np.linalg.inv(volume.grid.steps) * scale)[:, ::-1]
                for volume, scale in zip(volumes, scales, strict=True)
            ]
        )

    def to_grid_coordinates(self, ids: Array, positions: Tensor) -> Tensor:
        """Convert `positions` in mm to the `grid_sample` coordinates of the volumes `ids`."""
        indices = torch.as_tensor(ids, device=DEVICE)
        offsets = positions - self._origins[indices][:, None, None, None]
        return _apply_matrices(offsets, self._matrices[indices])

    def sample(self, ids: Array, positions: Tensor) -> Tensor:
        """Interpolate the volumes `ids` at `positions`. Outside a volume, its border repeats."""
        grids = self.to_grid_coordinates(ids, positions)[:, None]
        views = [
            functional.grid_sample(
                self._voxels[n], grid, padding_mode="border", align_corners=False
            )
            for n, grid in zip(ids, grids, strict=True)
        ]
        return torch.cat(views)[:, 0]


def sample_rotations(
    count: int,
    rng: RandomGenerator,
    spin: float = 180,
    tilt: float | Array = 10,
    mirrored: Sequence[float] = (0.5, 0.5, 0.5),
) -> Array:
    """Sample rotations up to `spin` degrees about z and `tilt` about the other axes.

    Thick slices blur along z, so `tilt` is usually small. `mirrored` is each axis's probability
    of a flip.
    """
    angles = rng.uniform(-1, 1, (count, 3)) * np.stack(np.broadcast_arrays(spin, tilt, tilt), -1)
    signs = np.where(rng.random((count, 1, 3)) < mirrored, -1, 1)
    return np.asarray(Rotation.from_euler("zyx", angles, degrees=True).as_matrix() * signs)


def build_offset_grid(shape: Sequence[int], spacing: Sequence[float]) -> Tensor:
    """Return each voxel's x, y and z offset in mm from the centre of a view."""
    axes = [
        (torch.arange(n, device=DEVICE) - (n - 1) / 2) * step
        for n, step in zip(shape, spacing, strict=True)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)


def transform_offsets(offsets: Tensor, matrices: Array, centres: Array) -> Tensor:
    """Apply each view's matrix to `offsets`, and translate to its centre."""
    return _apply_matrices(offsets, to_tensor(matrices)) + to_tensor(centres)[:, None, None, None]


def sample_noise(shape: Sequence[int], rng: RandomGenerator) -> Tensor:
    """Sample standard normal noise on DEVICE, seeded from `rng`."""
    generator = torch.Generator(DEVICE).manual_seed(int(rng.integers(2**62)))
    return torch.randn(*shape, generator=generator, device=DEVICE)


def sample_smooth_noise(
    count: int, channels: int, knots: int, shape: Sequence[int], rng: RandomGenerator
) -> Tensor:
    """Sample noise at `knots` points per axis, and interpolate it to `shape`."""
    coarse = sample_noise((count, channels, knots, knots, knots), rng)
    return functional.interpolate(coarse, tuple(shape), mode="trilinear", align_corners=True)


def apply_elastic_deformation(
    positions: Tensor, knots: int, max_shift_mm: float, rng: RandomGenerator
) -> Tensor:
    """Add a random smooth displacement to each view, since there are only about a dozen scans."""
    count = len(positions)
    shifts = sample_smooth_noise(count, 3, knots, positions.shape[1:4], rng).movedim(1, -1)
    return positions + shifts * to_batch_scalars(rng.uniform(0, max_shift_mm, count))[..., None]


def _smooth_axis(hu: Tensor, axis: int) -> Tensor:
    size = hu.shape[axis]
    padded = torch.cat([hu.narrow(axis, 0, 1), hu, hu.narrow(axis, size - 1, 1)], axis)
    return (padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size) + hu) / 3


def simulate_acquisition(hu: Tensor, rng: RandomGenerator, thickened: Array) -> Tensor:
    """Simulate another dose, kernel and inspiration. `thickened` is from 0 to 1 for each view."""
    count = len(hu)

    def sample_sparse(probability: float, low: float, high: float) -> Tensor:
        return to_batch_scalars(rng.uniform(low, high, count) * (rng.random(count) < probability))

    grain = sample_noise(hu.shape, rng)
    grain = torch.lerp(grain, 2 * _smooth_axis(_smooth_axis(grain, 2), 3), sample_sparse(0.5, 0, 1))
    hu = torch.lerp(
        hu + grain * sample_sparse(0.4, 0, 70), _smooth_axis(hu, 1), to_batch_scalars(thickened)
    )
    hu = torch.lerp(hu, _smooth_axis(_smooth_axis(hu, 2), 3), sample_sparse(0.5, -0.9, 0.7))
    # Expiration makes lung denser, and leaves tissue as it is.
    denser = (-hu / 1000).clamp(0, 1) * (
        to_batch_scalars(rng.normal(0, 18, count)) + sample_sparse(0.15, -40, 140)
    )
    return hu + denser + to_batch_scalars(rng.normal(0, 10, count))
