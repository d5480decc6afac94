"""The image model, which adjusts the outcome model's logit, and its training domain."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from cadcore.base_model import Array, FrozenModel
from cadcore.findings import LabelBasis, Measurement
from cadcore.reasons import Code, Reason, make_reason
from cadcore.risk.characteristics import CharacteristicsModel
from cadcore.risk.outcome import NlstVariables
from cadcore.risk.scorer import Features, Scorer, build_feature_matrix

# The weight on a ratings model's residual: its logit minus what `build_base_inputs` explains.
IMAGE_MODEL_WEIGHT = 0.5
SIZE_FEATURE = "nodule.long_axis"
# The logit of a network that was fine-tuned on a cohort's labels.
OUTCOME_NETWORK_FEATURE = "network.outcome_logit"


def build_base_inputs(long_axis_mm: float, variables: NlstVariables, calcified: bool) -> Array:
    """Return the inputs that the outcome model or the calcification rule already accounts for."""
    size = np.log(long_axis_mm)
    hinges = np.maximum(size - np.log([12, 22]), 0)
    types = [variables.type == "part_solid", variables.type == "non_solid"]
    margins = [variables.margin == "poorly_defined", variables.margin == "spiculated"]
    return np.array(
        [size**2, size, 1, *hinges, *types, *margins, calcified, calcified * size], float
    )


class TrainingDomain(FrozenModel):
    """The ranges of size, slice spacing and feature values in the training set."""

    long_axis_mm: tuple[float, float]
    slice_mm: tuple[float, float]
    features: tuple[str, ...]
    lowest: Array
    highest: Array

    def check_domain(self, features: Features, size: Measurement) -> Reason | None:
        """Return the reason why a nodule is out of distribution, or None if it is not."""
        ranges: dict[Code, tuple[float, tuple[float, float]]] = {
            "long_axis_untrained": (size.long_axis_mm, self.long_axis_mm),
            "slices_untrained": (size.slice_mm, self.slice_mm),
        }
        for code, (value, (low, high)) in ranges.items():
            if not low <= value <= high:
                return make_reason(code, low=low, high=high)
        values = build_feature_matrix([features], self.features)[0]
        if ((values < self.lowest) | (values > self.highest)).mean() > 0.08:
            return make_reason("unlike_training")
        return None


class RiskModel(FrozenModel):
    """The image model in `risk.json`: a calibrated ensemble of classifiers over features."""

    format: Literal[2] = 2
    recipe: str
    label_basis: LabelBasis
    # One for each fold of the training patients. Their mean is the score, and their spread its uncertainty.
    members: tuple[Scorer, ...]
    slope: float
    intercept: float
    # Coefficients that predict the logit from `build_base_inputs` alone.
    logit_by_inputs: Array
    # The weight of the outcome model's logit, if this model was trained on outcomes.
    base_weight: float = 0.0
    thresholds: tuple[float, float]
    # The recipe's own two-class threshold, on the unanchored probability.
    cutoff: float
    characteristics_model: Annotated[CharacteristicsModel, Field(alias="rater")]
    domain: TrainingDomain
    # Keys of the training patients, so that an evaluation can detect data leakage.
    patients: tuple[str, ...]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Upgrade format 1, whose three coefficients are the first of `logit_by_inputs`."""
        if not isinstance(stored, dict) or stored.get("format") != 1:
            return stored
        upgraded = {**stored, "format": 2, "domain": dict(stored.get("domain", {}))}
        upgraded["logit_by_inputs"] = upgraded.pop("logit_by_size", None)
        upgraded["domain"].pop("ordinary", None)
        return upgraded

    @cached_property
    def uses_change_features(self) -> bool:
        """Whether it takes growth as features, in which case the history steps are skipped."""
        return any(name.startswith("change.") for name in self.domain.features)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The names of all features of the catalogue that it needs."""
        names = {SIZE_FEATURE, *self.domain.features, *self.characteristics_model.features}
        return tuple(sorted(names - {OUTCOME_NETWORK_FEATURE}))

    @property
    def uses_lung_features(self) -> bool:
        """Whether it uses the density of a whole lung or lobe."""
        return any(name.startswith(("lungs.", "lobe.")) for name in self.features)

    def predict_logits(self, rows: Sequence[Features]) -> Array:
        """Return the calibrated, unanchored logits, with shape `(members, rows)`."""
        scores = [member.score(rows) for member in self.members]
        return np.asarray(self.slope * np.array(scores) + self.intercept)

    def compute_member_outputs(
        self, features: Features, variables: NlstVariables, calcified: bool
    ) -> Array:
        """Return each member's adjustment to the base logit or, if trained on outcomes, its own logit."""
        logits = self.predict_logits([features])[:, 0]
        if self.label_basis == "outcomes":
            return np.asarray(logits)
        inputs = build_base_inputs(
            np.clip(features[SIZE_FEATURE], *self.domain.long_axis_mm), variables, calcified
        )
        expected = inputs[: len(self.logit_by_inputs)] @ self.logit_by_inputs
        return np.asarray(IMAGE_MODEL_WEIGHT * (logits - expected))
