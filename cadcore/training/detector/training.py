"""Trains the detector: the candidate generator, the candidate classifier and the mass detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from cadcore.detection.detector import (
    DEFAULT_CLASSIFIER_SETTINGS,
    DETECTOR_FILES,
    CandidateGenerator,
)
from cadcore.detection.mass_detector import DEFAULT_MASS_SETTINGS
from cadcore.segmentation.inference import NetworkSettings
from cadcore.segmentation.preprocessing import CHANNEL_COUNT, VIEW_SHAPE
from cadcore.training.detector import mass_samples, networks
from cadcore.training.detector.augmentation import DEVICE, RandomGenerator
from cadcore.training.detector.dataset import AnnotatedScan
from cadcore.training.detector.hard_example_mining import HardExampleMiner
from cadcore.training.detector.hard_negatives import mine_hard_negatives
from cadcore.training.detector.samples import PATCH_SHAPE, DetectorSampler
from cadcore.training.loop import (
    ProgressCallback,
    TrainingSchedule,
    add_step_offset,
    export_onnx,
    run_training_loop,
)
from cadcore.training.segmenter.classifier_network import ClassifierNetwork
from cadcore.training.segmenter.samples import SegmentedCase

_HAS_GPU = DEVICE.type == "cuda"
PATCH_BATCH_SIZE = 48 if _HAS_GPU else 12
CANDIDATE_BATCH_SIZE = 96 if _HAS_GPU else 40
MASS_BATCH_SIZE = 8 if _HAS_GPU else 3
_HAS_BFLOAT16 = _HAS_GPU or torch.cpu._is_avx512_bf16_supported()
_HARD_NEGATIVES_PER_PATCH = 5
# Hard-example mining lowers every logit. This offset restores the scale that inference expects.
_MINING_LOGIT_OFFSET = 3.6


@dataclass
class DetectorTrainer:
    """Trains each network for `steps`, and exports it to `output_directory`."""

    nodules: Sequence[SegmentedCase]
    scans: Sequence[AnnotatedScan]
    output_directory: Path
    steps: int
    seed: int
    report_progress: ProgressCallback

    def __post_init__(self) -> None:
        torch.manual_seed(self.seed)
        torch.backends.cudnn.benchmark = True
        self._sampler = DetectorSampler(self.nodules, self.scans)
        self._step_offsets = count(0, self.steps)

    def train_candidate_generator(self) -> None:
        """Train the first stage on patches."""
        network = networks.build_candidate_network()
        self._train(
            DETECTOR_FILES.candidate_generator,
            network,
            partial(_compute_candidate_loss, network, self._sampler),
            4e-3,
        )
        self._export_detection_network(
            DETECTOR_FILES.candidate_generator, network, PATCH_SHAPE, NetworkSettings()
        )

    def train_candidate_classifier(self, generator_path: Path, segmenter_path: Path) -> None:
        """Train false-positive reduction on the generator's errors, from the segmenter's weights."""
        network = ClassifierNetwork(segmenter_path)
        if DEVICE.type == "cpu":
            network.freeze_fine_layers()
        negatives = mine_hard_negatives(
            CandidateGenerator(generator_path), self.nodules, self.scans
        )
        miner = HardExampleMiner(network, self._sampler, *negatives)
        loss = partial(miner.compute_loss, partial(predict_logits, network), CANDIDATE_BATCH_SIZE)
        self._train(DETECTOR_FILES.candidate_classifier, miner, loss, 6e-4)
        network.outliner.presence.bias.data += _MINING_LOGIT_OFFSET
        export_onnx(
            network.cpu(),
            (CHANNEL_COUNT, *VIEW_SHAPE),
            ["view", "presence"],
            self.output_directory / DETECTOR_FILES.candidate_classifier,
            DEFAULT_CLASSIFIER_SETTINGS,
        )

    def train_mass_detector(self) -> None:
        """Train the mass detector. It needs full scans."""
        network = networks.build_mass_network()
        mass_sampler = mass_samples.MassSampler(self._sampler)
        self._train(
            DETECTOR_FILES.mass_detector,
            network,
            partial(_compute_mass_loss, network, mass_sampler),
            3e-3,
        )
        self._export_detection_network(
            DETECTOR_FILES.mass_detector, network, mass_samples.PATCH_SHAPE, DEFAULT_MASS_SETTINGS
        )

    def _train(
        self,
        name: str,
        network: nn.Module,
        compute_loss: Callable[[RandomGenerator], Tensor],
        learning_rate: float,
    ) -> None:
        run_training_loop(
            network.to(DEVICE),
            compute_loss,
            TrainingSchedule(self.steps, self.seed, learning_rate),
            self.output_directory / f"{Path(name).stem}-{self.seed}-{self.steps}.pt",
            add_step_offset(self.report_progress, next(self._step_offsets)),
        )

    def _export_detection_network(
        self, name: str, network: nn.Module, shape: Sequence[int], settings: NetworkSettings
    ) -> None:
        export_onnx(
            network.cpu(),
            (1, *shape),
            ["scan", "logits"],
            self.output_directory / name,
            settings,
            dynamic_shape=True,
        )


def predict_logits(network: nn.Module, batch: Tensor) -> Tensor:
    """Run `network` on `batch`, in bfloat16 if the device supports it."""
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=_HAS_BFLOAT16):
        logits: Tensor = network(batch.contiguous(memory_format=torch.channels_last_3d))
    return logits.float()


def _compute_candidate_loss(
    network: nn.Module, sampler: DetectorSampler, rng: RandomGenerator
) -> Tensor:
    batch = sampler.sample_patches(PATCH_BATCH_SIZE, rng)
    logits, inner, clear = (
        part.flatten(1) for part in (predict_logits(network, batch.scan), batch.inner, batch.clear)
    )
    positive_loss = (functional.softplus(-logits) * inner).sum(1) / inner.sum(1).clamp(min=1)
    negative_losses = (functional.softplus(logits) * clear).flatten()
    # Nearly all of a lung is easy, so the loss emphasizes the batch's hardest negatives.
    return (
        1.5 * positive_loss.mean()
        + 2 * negative_losses.topk(_HARD_NEGATIVES_PER_PATCH * PATCH_BATCH_SIZE).values.mean()
        + 5 * negative_losses.mean()
    )


def _compute_mass_loss(
    network: nn.Module, sampler: mass_samples.MassSampler, rng: RandomGenerator
) -> Tensor:
    scan, target, known = sampler.sample_patches(MASS_BATCH_SIZE, rng)
    logits = predict_logits(network, scan)[:, 0]
    voxel_losses = (
        functional.binary_cross_entropy_with_logits(logits, target, reduction="none") * known
    )
    inside = target > 0.5
    # Each mass has equal weight, whatever its size.
    positive_loss = (voxel_losses * inside).flatten(1).sum(1) / inside.flatten(1).sum(1).clamp(
        min=1
    )
    negative_losses = (voxel_losses * (target == 0)).flatten()
    return (
        positive_loss.mean()
        + negative_losses.topk(40 * MASS_BATCH_SIZE).values.mean()
        + 20 * voxel_losses.mean()
    )
