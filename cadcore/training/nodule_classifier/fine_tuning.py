"""Fine-tunes the segmenter's encoder to classify nodules. Needs the `training` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.preprocessing import (
    CENTRE_PROXIMITY,
    CHANNEL_COUNT,
    HU_RANGE,
    VIEW_SHAPE,
    compute_classifier_width,
    encode_spacings,
    measure_extent,
    normalize_hu,
)
from cadcore.training.detector import augmentation
from cadcore.training.detector.augmentation import DEVICE, RandomGenerator, VolumeBatch, to_tensor
from cadcore.training.detector.training import predict_logits
from cadcore.training.loop import ProgressCallback, TrainingSchedule, export_onnx, run_training_loop
from cadcore.training.segmenter.classifier_network import ClassifierNetwork
from cadcore.training.segmenter.network import WIDTHS

BATCH_SIZE = 16
_LEARNING_RATE = 8e-4


class NoduleCrop(NamedTuple):
    """The voxels around a nodule, wide enough for a rotated view, and its mask."""

    scan: Volume
    mask: Volume


def crop_nodule(scan: Volume, mask: Volume) -> NoduleCrop:
    """Copy the part of `scan` that the views of the nodule `mask` can show."""
    mask = mask.crop_to_foreground()
    crop = scan.crop_around(mask.centroid, 0.8 * compute_classifier_width(measure_extent(mask)))
    voxels = np.clip(crop.voxels, *HU_RANGE).astype(np.int16)
    return NoduleCrop(Volume(voxels, crop.grid), Volume(mask.voxels.copy(), mask.grid))


class _FineTunedNetwork(ClassifierNetwork):
    """The segmenter's encoder with a new head, which also sees the nodule's surroundings."""

    def __init__(self, segmenter_path: Path) -> None:
        super().__init__(segmenter_path)
        self.freeze_fine_layers()
        self.head = nn.Linear(2 * WIDTHS[2] + WIDTHS[3], 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, view: Tensor) -> Tensor:
        """Return one logit for each view."""
        levels = self.outliner.encode_view(view)
        decoded = self.outliner.decode_level(levels, 2)
        regions = (decoded[:, :, 2:4, 3:5, 3:5], decoded[:, :, 1:5, 1:7, 1:7], levels[3])
        logits: Tensor = self.head(torch.cat([region.mean((2, 3, 4)) for region in regions], 1))
        return logits[:, 0]


class FineTuner:
    """Fine-tunes copies of the encoder at `segmenter_path` on subsets of `crops`.

    `labels` holds a probability for each crop, and `weights` its relative sampling frequency.
    """

    def __init__(
        self, segmenter_path: Path, crops: Sequence[NoduleCrop], labels: Array, weights: Array
    ) -> None:
        self._segmenter_path, self._labels, self._weights = segmenter_path, labels, weights
        self._hu = VolumeBatch([crop.scan for crop in crops])
        self._centres = np.array([crop.mask.centroid for crop in crops])
        self._widths_mm = np.array(
            [compute_classifier_width(measure_extent(crop.mask)) for crop in crops]
        )
        self._slices_mm = np.array([crop.scan.grid.spacing[0] for crop in crops])
        # Offsets in a view of width 1.
        self._offsets = augmentation.build_offset_grid(VIEW_SHAPE, 1 / np.array(VIEW_SHAPE))
        self._centre_proximity = to_tensor(2 * CENTRE_PROXIMITY)

    def fit_network(
        self, indices: Array, path: Path, steps: int, report_progress: ProgressCallback
    ) -> None:
        """Fine-tune on the crops at `indices`, and export to `path`. A checkpoint goes beside it."""
        network = _FineTunedNetwork(self._segmenter_path).to(DEVICE)
        probabilities = self._weights[indices] / self._weights[indices].sum()

        def compute_loss(rng: RandomGenerator) -> Tensor:
            batch = rng.choice(indices, BATCH_SIZE, p=probabilities)
            logits = predict_logits(network, self._sample_views(batch, rng))
            targets = to_tensor(self._labels[batch])
            return functional.binary_cross_entropy_with_logits(logits, targets)

        schedule = TrainingSchedule(steps, seed=0, learning_rate=_LEARNING_RATE)
        checkpoint_path = path.with_name(f"{path.stem}-{steps}.pt")
        run_training_loop(network, compute_loss, schedule, checkpoint_path, report_progress)
        export_onnx(network.cpu(), (CHANNEL_COUNT, *VIEW_SHAPE), ["view", "logit"], path)

    def _sample_views(self, indices: Array, rng: RandomGenerator) -> Tensor:
        """Return views with another pose, dose and kernel. A quarter get thicker slices."""
        count = len(indices)
        widths_mm = self._widths_mm[indices] * np.exp(rng.normal(0, 0.06, count))
        zooms = np.exp(rng.normal(0, 0.1, count))
        matrices = augmentation.sample_rotations(count, rng) * (widths_mm / zooms)[:, None, None]
        centres = rng.normal(self._centres[indices], 0.6)
        positions = augmentation.transform_offsets(self._offsets, matrices, centres)
        thickened = rng.uniform(0.3, 1, count) * (rng.random(count) < 0.25)
        hu = augmentation.simulate_acquisition(self._hu.sample(indices, positions), rng, thickened)
        slices_mm = np.sqrt(self._slices_mm[indices] ** 2 + 10 * thickened)
        spacings = encode_spacings(widths_mm / VIEW_SHAPE[2], slices_mm)
        channels = (
            normalize_hu(hu.clamp(*HU_RANGE)),
            self._centre_proximity,
            *map(augmentation.to_batch_scalars, spacings),
        )
        return torch.stack([channel.expand_as(hu) for channel in channels], 1)
