"""Trains the nodule classifier. Needs the `training` extra."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.segmentation.preprocessing import CHANNEL_COUNT, VIEW_SHAPE
from cadcore.training.loop import (
    ProgressCallback,
    TrainingSchedule,
    add_step_offset,
    export_onnx,
    run_training_loop,
    stack_batch,
)
from cadcore.training.nodule_classifier.samples import (
    FullScan,
    SamplePoint,
    build_unaugmented_input,
    make_negative_sample,
    make_positive_sample,
    sample_negative_points,
)
from cadcore.training.segmenter.classifier_network import ClassifierNetwork
from cadcore.training.segmenter.samples import SegmentedCase

BATCH_SIZE = 16
_LEARNING_RATES = (5e-4, 4e-4, 2e-4)


def train_classifier_network(
    nodules: Sequence[SegmentedCase],
    scans: Sequence[FullScan],
    segmenter_path: Path,
    output_path: Path,
    schedule: TrainingSchedule,
    report_progress: ProgressCallback,
) -> None:
    """Fine-tune the segmenter's encoder, and export it to `output_path`.

    Before each round, negatives are reweighted by their predicted probability.
    """
    torch.manual_seed(schedule.seed)
    network = ClassifierNetwork(segmenter_path)
    in_crops, in_scans = sample_negative_points(
        nodules, scans, np.random.default_rng(schedule.seed)
    )
    points, steps = [*in_crops, *in_scans], max(1, schedule.steps // len(_LEARNING_RATES))
    for round_index, learning_rate in enumerate(_LEARNING_RATES):
        weights = 0.03 + _predict_probabilities(network, points)

        def compute_batch_loss(rng: np.random.Generator, weights: Array = weights) -> Tensor:
            indices = rng.choice(len(points), BATCH_SIZE // 2, p=weights / weights.sum())
            samples = [make_negative_sample(points[index], rng) for index in indices]
            samples += [make_positive_sample(nodules, in_scans or in_crops, rng) for _ in indices]
            view, present = stack_batch(samples)
            return functional.binary_cross_entropy_with_logits(
                network(view), 0.005 + 0.99 * present
            )

        checkpoint = output_path.with_name(
            f"{output_path.stem}-{schedule.seed}-{schedule.steps}-{round_index}.pt"
        )
        run_training_loop(
            network,
            compute_batch_loss,
            TrainingSchedule(steps, schedule.seed + round_index, learning_rate),
            checkpoint,
            add_step_offset(report_progress, round_index * steps),
        )
    export_onnx(network, (CHANNEL_COUNT, *VIEW_SHAPE), ["view", "presence"], output_path)


@torch.no_grad()
def _predict_probabilities(network: nn.Module, points: Sequence[SamplePoint]) -> Array:
    batches = (points[start : start + BATCH_SIZE] for start in range(0, len(points), BATCH_SIZE))
    logits = [
        network(stack_batch([[build_unaugmented_input(point)] for point in batch])[0])
        for batch in batches
    ]
    return np.asarray(torch.cat(logits).sigmoid().numpy(), float)
