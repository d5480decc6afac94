"""A classifier together with its input features and their quantile normalization."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from cadcore.base_model import Array, FrozenModel
from cadcore.risk.predictors import Predictor

QUANTILES = np.linspace(0.01, 0.99, 21)
_NORMAL_SCORES = special.ndtri(QUANTILES)

Features = Mapping[str, float]


def build_feature_matrix(rows: Sequence[Features], names: Sequence[str]) -> Array:
    """Return the features `names` of `rows` as a matrix, with NaN for missing values."""
    # A missing feature is None, which becomes NaN.
    values = [list(map(row.get, names)) for row in rows]
    return np.array(values, float).reshape(len(rows), len(names))


def to_normal_scores(values: Array, knots: Array) -> Array:
    """Map each column through its training quantiles `knots` to a normal score. NaN becomes the median."""
    middle = len(QUANTILES) // 2
    values = np.where(np.isnan(values), knots[middle], values).astype(np.float32)
    # Counting from both sides puts a value that ties with several knots at their middle.
    below_count = (knots < values[:, None]).sum(axis=1)
    at_most_count = (knots <= values[:, None]).sum(axis=1)
    low, high = (below_count - 1).clip(0), below_count.clip(max=len(knots) - 1)
    start, end = np.take_along_axis(knots, low, 0), np.take_along_axis(knots, high, 0)
    interpolated_rank = low + (values - start) / np.where(end > start, end - start, np.inf)
    rank = np.where(
        at_most_count > below_count, (below_count + at_most_count - 1) / 2, interpolated_rank
    )
    return np.asarray(np.interp(rank, np.arange(len(knots)), _NORMAL_SCORES))


class Scorer(FrozenModel):
    """A predictor, the names of its features, and their training quantiles."""

    features: tuple[str, ...]
    knots: Array
    predictor: Predictor

    def score(self, rows: Sequence[Features]) -> Array:
        """Return the score of each of `rows`."""
        return self.predictor.score(
            to_normal_scores(build_feature_matrix(rows, self.features), self.knots)
        )
