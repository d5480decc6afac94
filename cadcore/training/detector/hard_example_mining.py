"""Online hard-example mining: oversamples what the candidate classifier recently misclassified."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cadcore.base_model import Array
from cadcore.training.detector.augmentation import RandomGenerator, to_tensor
from cadcore.training.detector.samples import DetectorSampler, SourcePoints

# Easy examples are still sampled, and a nodule that every reader missed does not dominate.
_MIN_ERROR = 0.03
_MAX_ERROR = 0.3
_REAL_FRACTION = 0.3
_PASTED_FRACTION = 0.2
_NEGATIVE_FRACTION = 0.5


class HardExampleMiner(nn.Module):
    """Holds the classifier with each example's running error, so that one checkpoint has both."""

    errors: Tensor

    def __init__(
        self,
        classifier: nn.Module,
        sampler: DetectorSampler,
        negatives: SourcePoints,
        negative_weights: Array,
    ) -> None:
        super().__init__()
        # The attribute name `judge` is a key prefix in stored checkpoints.
        self.judge, self._sampler, self._negatives = classifier, sampler, negatives
        # The nodules, and then the negatives.
        self._weights = np.concatenate([sampler.weights, negative_weights])
        self.register_buffer("errors", torch.full((len(self._weights),), _MAX_ERROR))

    def compute_loss(
        self, predict_logits: Callable[[Tensor], Tensor], batch_size: int, rng: RandomGenerator
    ) -> Tensor:
        """Sample a batch by recent error, update those errors, and return the batch's loss."""
        nodule_count = len(self._sampler.weights)
        weights = self._weights * self.errors.cpu().numpy()
        nodule_indices, negative_indices = (
            rng.choice(len(part), round(fraction * batch_size), p=part / part.sum())
            for part, fraction in (
                (weights[:nodule_count], _REAL_FRACTION),
                (weights[nodule_count:], _NEGATIVE_FRACTION),
            )
        )
        negatives = SourcePoints(
            self._negatives.sources[negative_indices], self._negatives.positions[negative_indices]
        )
        logits = predict_logits(
            self._sampler.sample_candidates(
                nodule_indices, negatives, round(_PASTED_FRACTION * batch_size), rng
            )
        )
        indices = torch.as_tensor(
            np.concatenate([nodule_indices, nodule_count + negative_indices]), device=logits.device
        )
        rows = np.arange(len(logits))
        labels = to_tensor((rows < len(nodule_indices)) | (rows >= len(indices)))
        errors = (logits.detach().sigmoid() - labels).abs()[: len(indices)]
        self.errors[indices] = (0.6 * self.errors[indices] + 0.4 * errors).clamp(
            _MIN_ERROR, _MAX_ERROR
        )
        return functional.binary_cross_entropy_with_logits(logits, 0.002 + 0.996 * labels)
