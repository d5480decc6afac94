"""Trains the segmentation network and exports it as ONNX. Needs the `training` extra."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cadcore.models import SEGMENTER_FILE
from cadcore.segmentation.preprocessing import CHANNEL_COUNT, VIEW_SHAPE
from cadcore.training.loop import (
    ProgressCallback,
    TrainingSchedule,
    export_onnx,
    run_training_loop,
    stack_batch,
)
from cadcore.training.segmenter.network import SegmentationNetwork
from cadcore.training.segmenter.samples import SegmentedCase, make_training_sample, sample_cases

BATCH_SIZE = 8


def train_segmentation_network(
    nodules: Sequence[SegmentedCase],
    output_directory: Path,
    steps: int,
    seed: int,
    report_progress: ProgressCallback,
) -> None:
    """Write segmenter.onnx. An interrupted run resumes from its checkpoint in `output_directory`."""
    torch.manual_seed(seed)
    network = SegmentationNetwork()

    def compute_batch_loss(rng: np.random.Generator) -> Tensor:
        return _compute_loss(
            network,
            *stack_batch(
                [
                    make_training_sample(nodule, rng)
                    for nodule in sample_cases(nodules, BATCH_SIZE, rng)
                ]
            ),
        )

    run_training_loop(
        network,
        compute_batch_loss,
        TrainingSchedule(steps, seed),
        output_directory / f"segmenter-{seed}-{steps}.pt",
        report_progress,
    )
    export_onnx(
        network,
        (CHANNEL_COUNT, *VIEW_SHAPE),
        ["view", "outline", "presence"],
        output_directory / SEGMENTER_FILE,
    )


def _compute_loss(
    network: SegmentationNetwork,
    view: Tensor,
    voxel_centres: Tensor,
    mask: Tensor,
    votes: Tensor,
    present: Tensor,
) -> Tensor:
    logits, presence = network(view)
    logits = functional.grid_sample(
        logits, voxel_centres, padding_mode="border", align_corners=True
    )
    logits, mask, votes = logits.flatten(1), mask.flatten(1), votes.flatten(1)
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * mask).sum(1) + 1) / (
        (probabilities * probabilities).sum(1) + mask.sum(1) + 1
    )
    entropy = functional.binary_cross_entropy_with_logits(
        logits, 0.7 * mask + 0.3 * votes, reduction="none"
    )
    per_nodule = 1 - dice + 0.25 * entropy.sum(1) / (mask.sum(1) + 0.02 * mask.shape[1])
    mask_loss = (per_nodule * present).sum() / present.sum().clamp(min=1)
    return mask_loss + 0.15 * functional.binary_cross_entropy_with_logits(presence, present)
