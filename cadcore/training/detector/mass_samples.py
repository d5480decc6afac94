"""Batches for the mass detector. Readers segment no masses, so enlarged nodules are pasted into scans."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.detection.mass_detector import MASS_HU_RANGE, VOXEL_MM
from cadcore.segmentation.preprocessing import normalize_hu
from cadcore.training.detector import augmentation
from cadcore.training.detector.augmentation import (
    RandomGenerator,
    VolumeBatch,
    to_batch_scalars,
    to_tensor,
)
from cadcore.training.detector.samples import DetectorSampler

PATCH_SHAPE = (48, 64, 64)
_SIZES_MM = (16.0, 100.0)
_GGO_SIZES_MM = (14.0, 55.0)
_LUNG_HU = -350
_MIN_MASS_MM3 = 900


class MassSampler:
    """Samples augmented patches of the full scans, most with a synthetic mass."""

    def __init__(self, sampler: DetectorSampler) -> None:
        self._sampler, scans = sampler, sampler.scans
        self._hu = VolumeBatch([scan.coarse for scan in scans])
        self._annotated = VolumeBatch([scan.annotated for scan in scans])
        self._lung = VolumeBatch([scan.lung for scan in scans])
        self._patch = augmentation.build_offset_grid(PATCH_SHAPE, [VOXEL_MM] * 3)
        # Small nodules have too little shape to enlarge.
        weights = np.clip(sampler.diameters - 7, 1e-3, 10) * np.where(sampler.is_ggo, 0.1, 1)
        self._weights = weights / weights.sum()

    def _sample_shapes(self, offsets: Tensor, diameters: Array, rng: RandomGenerator) -> Tensor:
        count, sampler = len(offsets), self._sampler
        donors = rng.choice(len(self._weights), count, p=self._weights)
        scale = (diameters / sampler.diameters[donors])[:, None, None] * np.exp(
            rng.normal(0, 0.15, (count, 1, 3))
        )
        return sampler.tissue_fractions.sample(
            donors,
            augmentation.transform_offsets(
                offsets,
                augmentation.sample_rotations(count, rng, tilt=180) / scale,
                sampler.centres[donors],
            ),
        )

    def sample_patches(self, count: int, rng: RandomGenerator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the input and, on the output grid, each block's mass fraction and its loss mask."""
        sites = self._sampler.sample_sites(count, rng)
        sources = sites.sources - len(self._weights)
        matrices = augmentation.sample_rotations(count, rng, 20, 10, (0.3, 0, 0)) * np.exp(
            rng.normal(0, 0.12, (count, 1, 3))
        )
        centres = sites.positions + rng.uniform(-45, 45, (count, 3))
        positions = augmentation.apply_elastic_deformation(
            augmentation.transform_offsets(self._patch, matrices, centres), 5, 9, rng
        )
        hu = self._hu.sample(sources, positions)
        is_ggo = rng.random(count) < 0.22
        low, high = np.log(np.where(is_ggo[:, None], _GGO_SIZES_MM, _SIZES_MM)).T
        size = np.exp(rng.uniform(low, high))
        offsets = (
            positions
            - to_tensor(sites.positions + rng.normal(0, 0.15, (count, 3)) * size[:, None])[
                :, None, None, None
            ]
        )
        shape = self._sample_shapes(offsets, size, rng)
        lobe = self._sample_shapes(
            offsets
            - to_tensor(rng.normal(0, 0.25, (count, 3)) * size[:, None])[:, None, None, None],
            0.6 * size,
            rng,
        )
        shape = torch.maximum(shape, lobe * to_batch_scalars(rng.random(count) < 0.5))
        texture = augmentation.sample_smooth_noise(count, 2, 20, PATCH_SHAPE, rng)
        # Enlarging blurs an edge, and most masses have a sharp one.
        edge = (
            shape - 0.42 + texture[:, 0] * to_batch_scalars(rng.uniform(0, 0.15, count))
        ) * to_batch_scalars(np.exp(rng.uniform(0.3, 2.3, count)))
        extent = (
            (edge + 0.5).clamp(0, 1) * (shape > 0.03) * to_batch_scalars(rng.random(count) < 0.7)
        )
        fraction = extent * torch.where(
            to_batch_scalars(is_ggo) > 0,
            to_batch_scalars(rng.uniform(0.17, 0.6, count)) * (1 + 0.25 * texture[:, 1]),
            1,
        )
        core = (
            offsets.norm(dim=-1) / to_batch_scalars(size) + 0.05 * texture[:, 1]
            < to_batch_scalars(rng.uniform(0.1, 0.33, count))
        ) * extent
        # Ground glass gets a solid core, and a solid mass a cavity.
        fraction = torch.lerp(
            fraction,
            to_batch_scalars(is_ggo),
            core * to_batch_scalars(rng.random(count) < np.where(is_ggo, 0.4, 0.1)),
        )
        in_lung = (self._lung.sample(sources, positions) > 0.2) & (hu < _LUNG_HU)
        # Half of the solid ones also replace fat, as they do in the hilum.
        is_replaceable = (hu < -200) | (
            (to_batch_scalars(rng.random(count) < 0.5) > 0) & (to_batch_scalars(is_ggo) == 0)
        )
        hu = hu + fraction.clamp(0, 1) * is_replaceable * (
            to_batch_scalars(rng.uniform(-10, 50, count)) - hu
        ).clamp(min=0)
        mass = (extent > 0.5) & in_lung
        is_visible = mass.flatten(1).sum(1).reshape(-1, 1, 1, 1) * VOXEL_MM**3 >= _MIN_MASS_MM3
        unknown = (self._annotated.sample(sources, positions) > 0) | (
            (extent > 0.5) & ~(in_lung & is_visible)
        )
        hu = augmentation.simulate_acquisition(
            hu, rng, rng.random(count) * (rng.random(count) < 0.3)
        )
        target, unknown_fraction = (
            functional.avg_pool3d(mask[:, None].float(), 2)[:, 0]
            for mask in (mass & is_visible, unknown)
        )
        return (
            normalize_hu(hu.clamp(*MASS_HU_RANGE))[:, None],
            target / (1 - unknown_fraction).clamp(min=0.125),
            unknown_fraction < 0.7,
        )
