"""A nodule's mask together with its measurements."""

from typing import Annotated

import numpy as np
from pydantic import Field

from cadcore.base_model import FrozenModel
from cadcore.findings import MIN_RELIABLE_CONFIDENCE, Measurement
from cadcore.imaging.geometry import Volume


class MeasuredSegmentation(FrozenModel):
    """One mask of a nodule, and what was measured with it."""

    mask: Annotated[Volume, Field(alias="outline")]
    measurement: Measurement
    # Zero where the segmenter found nothing and another mask is used instead.
    confidence: float
    nodule_logit: float = 0.0
    cut_off: bool = False
    features: dict[str, float] = {}
    # The features that decide the type, if the scan had to be smoothed for them.
    smoothed_features: Annotated[dict[str, float], Field(alias="softened_features")] = {}
    # The outputs of the networks for this mask, named `network.*`.
    network_features: dict[str, float] = {}

    @property
    def reliable(self) -> bool:
        """Whether the mask is confident and complete enough to be compared with another."""
        return self.confidence >= MIN_RELIABLE_CONFIDENCE and not self.cut_off


def is_same_nodule(first: Volume, second: Volume) -> bool:
    """Return whether two masks on one scan belong to the same nodule."""
    if np.linalg.norm(first.grid.centre - second.grid.centre) > 100:
        return False
    return (
        max(first.compute_overlap_fraction(second), second.compute_overlap_fraction(first)) >= 0.4
    )
