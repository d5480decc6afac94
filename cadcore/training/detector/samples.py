"""Batches for the candidate generator and classifier: real crops, and pasted nodules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.detection.detector import VOXEL_MM
from cadcore.imaging.geometry import Volume, compute_sphere_diameter
from cadcore.segmentation.preprocessing import (
    CENTRE_PROXIMITY,
    HU_RANGE,
    INITIAL_WIDTH_MM,
    VIEW_SHAPE,
    normalize_hu,
)
from cadcore.training.augmentation import compute_tissue_fraction
from cadcore.training.detector import augmentation
from cadcore.training.detector.augmentation import (
    RandomGenerator,
    VolumeBatch,
    to_batch_scalars,
    to_tensor,
)
from cadcore.training.detector.dataset import AnnotatedScan
from cadcore.training.segmenter.samples import SegmentedCase

PATCH_SHAPE = (40, 40, 40)
_GGO_HU = -450
_THIN_MM = 1.5


class SourcePoints(NamedTuple):
    """Positions in mm, each with the index of its crop or scan among the sampler's sources."""

    sources: Array
    positions: Array


class PatchBatch(NamedTuple):
    """A batch of inputs with their positive and negative masks."""

    scan: Tensor
    # On the output grid: a nodule's inner voxels, and voxels that are certainly background.
    inner: Tensor
    clear: Tensor


class DetectorSampler:
    """Samples augmented batches. Its sources are the crops, followed by the scans."""

    def __init__(self, nodules: Sequence[SegmentedCase], scans: Sequence[AnnotatedScan]) -> None:
        self.scans, self._crop_count = scans, len(nodules)
        masks = [Volume(nodule.mask, nodule.scan.grid) for nodule in nodules]
        self.centres = np.array([mask.centroid for mask in masks])
        self.diameters = np.array([compute_sphere_diameter(mask.foreground_mm3) for mask in masks])
        self.is_ggo = np.array(
            [np.median(nodule.scan.voxels[nodule.mask]) < _GGO_HU for nodule in nodules]
        )
        # Large nodules and ground glass are few, and matter most.
        weights = np.array([nodule.weight**2 for nodule in nodules]) * np.clip(
            self.diameters / 6, 0.4, 1.6
        )
        self.weights = (weights := weights * np.where(self.is_ggo, 1.7, 1.0)) / weights.sum()
        sources = [*(nodule.scan for nodule in nodules), *(source.scan for source in scans)]
        self._hu = VolumeBatch(sources)
        self._slice_mm = np.array([source.grid.spacing[0] for source in sources])
        annotated = [
            Volume(
                ndimage.binary_dilation(nodule.any_nodule, iterations=2), nodule.scan.grid
            ).crop_to_foreground()
            for nodule in nodules
        ]
        self._annotated = VolumeBatch(
            [*annotated, *(source.annotated for source in scans)], outside_is_zero=True
        )
        self._lung = (
            VolumeBatch(
                [
                    Volume(ndimage.binary_dilation(scan.lung.voxels, iterations=3), scan.lung.grid)
                    for scan in scans
                ]
            )
            if scans
            else None
        )
        fractions = [
            compute_tissue_fraction(nodule.scan, mask)
            for nodule, mask in zip(nodules, masks, strict=True)
        ]
        self.tissue_fractions = VolumeBatch(
            [fraction for fraction, _ in fractions], outside_is_zero=True
        )
        self._tissue_hu = np.array([hu for _, hu in fractions])
        self._patch = augmentation.build_offset_grid(PATCH_SHAPE, [VOXEL_MM] * 3)
        self._view = augmentation.build_offset_grid(
            VIEW_SHAPE, INITIAL_WIDTH_MM / np.array(VIEW_SHAPE)
        )
        self._centre_proximity = to_tensor(CENTRE_PROXIMITY)

    def _sample_nodules(self, count: int, rng: RandomGenerator) -> SourcePoints:
        indices = rng.choice(self._crop_count, count, p=self.weights)
        return SourcePoints(indices, self.centres[indices])

    def sample_sites(self, count: int, rng: RandomGenerator) -> SourcePoints:
        """Sample `count` nodule-free points in the scans, or in the crops if there are no scans."""
        if not self.scans:
            indices = rng.integers(self._crop_count, size=count)
            return SourcePoints(indices, self.centres[indices] + rng.choice([-14, 14], (count, 3)))
        indices = rng.integers(len(self.scans), size=count)
        site_groups = [
            self.scans[index].sites[rng.integers(-1, len(self.scans[index].sites)).clip(0)]
            for index in indices
        ]
        points = np.array([group[rng.integers(len(group))] for group in site_groups])
        return SourcePoints(self._crop_count + indices, points + rng.uniform(-1.5, 1.5, (count, 3)))

    def _paste_nodules(
        self, hu: Tensor, positions: Tensor, centres: Array, rng: RandomGenerator
    ) -> tuple[Tensor, Array]:
        """Paste a random nodule at each of `centres`. Return the views and the nodules' diameters."""
        donors = self._sample_nodules(count := len(hu), rng).sources
        size = self.diameters[donors]
        scale = (
            np.clip(size * np.exp(rng.normal(0.05, 0.2, count)), np.minimum(size, 4.5), 30) / size
        )
        offsets = positions - to_tensor(centres)[:, None, None, None]
        matrices = augmentation.sample_rotations(count, rng) / (
            scale[:, None, None] * np.exp(rng.normal(0, 0.08, (count, 1, 3)))
        )
        fraction = self.tissue_fractions.sample(
            donors, augmentation.transform_offsets(offsets, matrices, self.centres[donors])
        )
        # Some solid ones become ground glass, of which there are too few.
        faint = (rng.random(count) < 0.2) & (size * scale > 7) & ~self.is_ggo[donors]
        fraction = fraction * to_batch_scalars(np.where(faint, rng.uniform(0.2, 0.55, count), 1))
        return hu + fraction * (to_batch_scalars(self._tissue_hu[donors]) - hu).clamp(
            min=0
        ), size * scale

    def _sample_transforms(self, sources: Array, rng: RandomGenerator) -> Array:
        """Sample rotations with zoom. Thin slices are near isotropic, so they may tilt freely."""
        is_free = (self._slice_mm[sources] <= _THIN_MM) & (rng.random(len(sources)) < 0.5)
        zoom = np.exp(rng.normal(0, 0.12, (len(sources), 1, 1)))
        return np.asarray(
            augmentation.sample_rotations(len(sources), rng, tilt=np.where(is_free, 90, 20)) * zoom
        )

    def _to_network_input(
        self, hu: Tensor, sources: Array, rng: RandomGenerator
    ) -> tuple[Tensor, Array]:
        """Return the augmented, normalized input and its apparent slice spacing in mm."""
        thickened = rng.uniform(0.3, 1, len(hu)) * (rng.random(len(hu)) < 0.25)
        inputs = normalize_hu(
            augmentation.simulate_acquisition(hu, rng, thickened).clamp(*HU_RANGE)
        )
        return inputs, np.sqrt(self._slice_mm[sources] ** 2 + 10 * thickened)

    def sample_patches(self, count: int, rng: RandomGenerator) -> PatchBatch:
        """Sample `count` patches: a third crops, a third with a pasted nodule, a third plain lung."""
        third = count // 3
        real = self._sample_nodules(third, rng)
        sites = self.sample_sites(count - third, rng)
        sources, targets = (np.concatenate(pair) for pair in zip(real, sites, strict=True))
        # Every crop has its nodule in the middle, which the network must not learn.
        centres = targets + rng.uniform(-12, 12, (count, 3))
        positions = augmentation.transform_offsets(
            self._patch, self._sample_transforms(sources, rng), centres
        )
        positions = augmentation.apply_elastic_deformation(positions, 4, 2.0, rng)
        output_positions = functional.avg_pool3d(positions.movedim(-1, 1), 2).movedim(1, -1)
        hu, diameters = self._hu.sample(sources, positions), np.zeros(count)
        diameters[:third], pasted = self.diameters[real.sources], slice(third, 2 * third)
        hu[pasted], diameters[pasted] = self._paste_nodules(
            hu[pasted], positions[pasted], targets[pasted], rng
        )
        distance = (output_positions - to_tensor(targets)[:, None, None, None]).norm(dim=-1)
        radius = to_batch_scalars(diameters / 2)
        nearest = distance.flatten(1).min(1).values.reshape(-1, 1, 1, 1)
        inner = (distance <= torch.maximum(nearest + 0.3, 0.5 * radius)) & (radius > 0)
        scanned = (self._hu.to_grid_coordinates(sources, output_positions).abs() < 0.97).all(-1)
        clear = (
            scanned
            & (self._annotated.sample(sources, output_positions) == 0)
            & ((distance > 1.3 * radius + 3.5) | (radius == 0))
        )
        if self._lung:
            clear[third:] &= (
                self._lung.sample(sources[third:] - self._crop_count, output_positions[third:]) > 0
            )
        return PatchBatch(self._to_network_input(hu, sources, rng)[0][:, None], inner, clear)

    def sample_candidates(
        self, nodules: Array, negatives: SourcePoints, paste_count: int, rng: RandomGenerator
    ) -> Tensor:
        """Return inputs for the crops at indices `nodules`, then `negatives`, then pasted nodules."""
        parts = (
            SourcePoints(nodules, self.centres[nodules]),
            negatives,
            self.sample_sites(paste_count, rng),
        )
        sources, targets = (np.concatenate(part) for part in zip(*parts, strict=True))
        spread = np.full(count := len(sources), 0.6)
        spread[: len(nodules)] += 0.05 * self.diameters[nodules]
        centres = targets + rng.normal(0, 1, (count, 3)) * spread[:, None]
        positions = augmentation.transform_offsets(
            self._view, self._sample_transforms(sources, rng), centres
        )
        positions = augmentation.apply_elastic_deformation(positions, 4, 1.3, rng)
        hu, pasted = self._hu.sample(sources, positions), slice(count - paste_count, count)
        hu[pasted], _ = self._paste_nodules(hu[pasted], positions[pasted], targets[pasted], rng)
        inputs, slice_mm = self._to_network_input(hu, sources, rng)
        scalar_channels = (
            np.log(INITIAL_WIDTH_MM / VIEW_SHAPE[2] / 0.9),
            0.5 * np.log(np.minimum(slice_mm, 5) / 1.5),
        )
        channels = (inputs, 2 * self._centre_proximity, *map(to_batch_scalars, scalar_channels))
        return torch.stack([channel.expand_as(inputs) for channel in channels], 1)
