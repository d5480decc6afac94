"""Synthetic lesions of known size. They supply what the crops lack: masses, and an exact edge."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume


def synthesize_lesion(rng: np.random.Generator) -> tuple[Volume, Array]:
    """Return an ellipsoid in plain lung, perhaps hollow, cored or against a wall, and its mask."""
    radius = float(np.exp(rng.uniform(np.log(2), np.log(22))))
    pixel = rng.uniform(0.5, 0.9) * max(1.0, radius / 14)
    spacing = np.array([rng.choice([0.7, 1.0, 1.0, 1.25, 2.0, 2.5]), pixel, pixel])
    shape = tuple(int(n) for n in (2 * radius + 22) / spacing)
    grid = Grid.from_centre(rng.uniform(-1, 1, 3), spacing, shape)
    positions = grid.compute_positions().astype(np.float32) @ Rotation.random(rng=rng).as_matrix()
    stretch = np.exp(rng.normal(0, 0.15, 3) * rng.integers(2))
    depth = radius - np.linalg.norm(positions / stretch, axis=-1)
    edge_mm = rng.uniform(0.05, 1.2)

    def compute_fraction(inside_mm: Array) -> Array:
        return np.asarray(np.clip(0.5 + inside_mm / edge_mm, 0, 1))

    lung_hu = rng.uniform(-950, -750)
    subsolid = rng.random() < 0.3
    tissue_hu = rng.uniform(lung_hu + 150, -400) if subsolid else rng.uniform(-80, 150)
    voxels = lung_hu + (tissue_hu - lung_hu) * compute_fraction(depth)
    if radius > 4 and rng.random() < 0.35:
        centre_hu = 30.0 if subsolid else rng.choice([-950.0, 300.0])
        voxels += (centre_hu - tissue_hu) * compute_fraction(depth - radius * rng.uniform(0.3, 0.7))
    mask = depth > 0
    if rng.random() < 0.25:
        behind_wall = positions[..., 0] / stretch[0] - radius * rng.uniform(0.7, 1.2)
        voxels += (rng.uniform(0, 60) - voxels) * compute_fraction(behind_wall)
        mask &= behind_wall < 0
    voxels = ndimage.gaussian_filter(voxels, rng.uniform(0, 0.7))
    voxels += rng.normal(0, 30 * rng.random() ** 2, shape)
    return Volume(voxels, grid), mask
