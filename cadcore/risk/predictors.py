"""Fitted classifiers stored as plain arrays. A higher score is more suspicious."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy import spatial, special

from cadcore.base_model import Array, FrozenModel


class LinearPredictor(FrozenModel):
    """A linear model."""

    kind: Literal["linear"] = "linear"
    weights: Array
    bias: float

    def score(self, rows: Array) -> Array:
        """Return the linear response for each of `rows`."""
        return np.asarray(rows @ self.weights + self.bias)


class MlpPredictor(FrozenModel):
    """A multilayer perceptron with one hidden tanh layer."""

    kind: Literal["network"] = "network"
    weights: Array
    biases: Array
    output: LinearPredictor

    def score(self, rows: Array) -> Array:
        """Return the output layer's response for each of `rows`."""
        return self.output.score(np.tanh(rows @ self.weights + self.biases))


class KernelPredictor(FrozenModel):
    """A Gaussian (RBF) kernel machine, whose support vectors are quantized in units of `STEP`."""

    kind: Literal["kernel"] = "kernel"
    STEP: ClassVar[float] = 0.02
    support: Array
    gamma: Annotated[float, Field(alias="reach")]
    output: LinearPredictor

    @cached_property
    def _points(self) -> tuple[Array, Array]:
        points = self.support * np.float32(self.STEP)
        return points, (points**2).sum(axis=1)

    def score(self, rows: Array) -> Array:
        """Return the decision function for each of `rows`."""
        points, squares = self._points
        distances = (
            (rows**2).sum(axis=1)[:, None] + squares - 2 * (rows.astype(np.float32) @ points.T)
        )
        return self.output.score(np.exp(-self.gamma * distances))


class KnnPredictor(FrozenModel):
    """A k-nearest-neighbours classifier with inverse-square distance weights."""

    kind: Literal["neighbours"] = "neighbours"
    support: Array
    scales: Array
    labels: Array
    count: int

    def score(self, rows: Array) -> Array:
        """Return the logit of the weighted mean label for each of `rows`."""
        distances = spatial.distance.cdist(rows * self.scales, self.support)
        nearest = distances.argsort(axis=1)[:, : self.count]
        weights = 1 / (np.take_along_axis(distances, nearest, 1) + 1e-6) ** 2
        return _to_logit((weights * self.labels[nearest]).sum(axis=1) / weights.sum(axis=1))


class TreeEnsemble(FrozenModel):
    """Decision trees with concatenated node arrays. A leaf has column -1."""

    kind: Literal["trees"] = "trees"
    roots: Array
    columns: Array
    thresholds: Array
    left: Array
    right: Array
    values: Array
    values_are_probabilities: Annotated[bool, Field(alias="values_are_shares")] = False

    @cached_property
    def _children(self) -> Array:
        """Each node's right child, then its left child. A leaf is its own child."""
        node_indices = np.arange(len(self.columns), dtype=self.left.dtype)
        return np.where(self.columns < 0, node_indices, [self.right, self.left]).T.ravel()

    def advance_nodes(self, rows: Array, nodes: Array) -> Array:
        """Return the child of each of `nodes`, which has shape `(rows, trees)`."""
        values = rows[np.arange(len(rows))[:, None], self.columns.take(nodes)].astype(np.float32)
        return np.asarray(self._children.take(2 * nodes + (values <= self.thresholds.take(nodes))))

    def score(self, rows: Array) -> Array:
        """Return the mean leaf value for each of `rows`, as a logit if the values are probabilities."""
        nodes = np.tile(self.roots, (len(rows), 1))
        while self.columns.take(nodes).max(initial=-1) >= 0:
            nodes = self.advance_nodes(rows, nodes)
        mean = self.values[nodes].mean(axis=1, dtype=float)
        return _to_logit(mean) if self.values_are_probabilities else np.asarray(mean)


class StackedPredictor(FrozenModel):
    """A tree ensemble with one extra input column: a discretized linear score."""

    kind: Literal["summarised"] = "summarised"
    summary: LinearPredictor
    cuts: Array
    classifier: TreeEnsemble

    def score(self, rows: Array) -> Array:
        """Return the ensemble's score for each of `rows`."""
        level = np.digitize(self.summary.score(rows), self.cuts)
        return self.classifier.score(np.column_stack([rows, level]))


class AveragingPredictor(FrozenModel):
    """An unweighted ensemble of predictors."""

    kind: Literal["average"] = "average"
    parts: tuple["Predictor", ...]

    def score(self, rows: Array) -> Array:
        """Return the mean score for each of `rows`."""
        return np.asarray(np.mean([predictor.score(rows) for predictor in self.parts], axis=0))


Predictor = Annotated[
    LinearPredictor
    | MlpPredictor
    | KernelPredictor
    | KnnPredictor
    | TreeEnsemble
    | StackedPredictor
    | AveragingPredictor,
    Field(discriminator="kind"),
]


def _to_logit(probability: Array) -> Array:
    return np.asarray(special.logit(0.01 + 0.98 * probability))
