"""The table that selectors and classifiers are fitted on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cadcore.base_model import Array
from cadcore.risk.predictors import Predictor
from cadcore.risk.scorer import QUANTILES, Scorer, to_normal_scores
from cadcore.training.folds import assign_patient_folds


@dataclass(frozen=True)
class TrainingData:
    """A feature matrix `x` with a label, a patient ID and a weight for each row."""

    x: Array
    # Labels of 0 and 1, or a graded rating.
    y: Array
    patients: Array
    weights: Array

    def select_rows(self, indices: Array) -> "TrainingData":
        """Return the rows at `indices`, which may be a boolean mask."""
        return TrainingData(
            self.x[indices], self.y[indices], self.patients[indices], self.weights[indices]
        )

    def select_columns(self, indices: Array) -> "TrainingData":
        """Return the feature columns at `indices`."""
        return replace(self, x=self.x[:, indices])

    def iter_splits(self, seed: int) -> Iterator[tuple[Array, Array]]:
        """Yield training and validation indices by patient, skipping folds with one training label."""
        folds = assign_patient_folds(self.patients, seed)
        for fold in np.unique(folds):
            if len(np.unique(self.y[folds != fold])) > 1:
                yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


Selector = Callable[[TrainingData], Array]
Classifier = Callable[[TrainingData], Predictor]


def fit_scorer(
    data: TrainingData, names: Sequence[str], selectors: Sequence[Selector], classifier: Classifier
) -> Scorer:
    """Scale, select and fit on `data` alone, so that nothing leaks across folds."""
    columns = np.flatnonzero(np.isfinite(data.x).mean(axis=0) >= 0.2)
    knots = compute_quantiles(data.x[:, columns], QUANTILES).astype(np.float32)
    varies = knots[-1] > knots[0]
    columns, knots = columns[varies], knots[:, varies]
    data = replace(data, x=to_normal_scores(data.x[:, columns], knots))
    for select in selectors:
        indices = select(data)
        data, columns, knots = data.select_columns(indices), columns[indices], knots[:, indices]
    with warnings.catch_warnings():
        # Networks and lasso paths are stopped early by design.
        warnings.filterwarnings("ignore", message=".*(converge|Maximum iterations)")
        predictor = classifier(data)
    return Scorer(
        features=tuple(names[index] for index in columns), knots=knots, predictor=predictor
    )


def compute_quantiles(x: Array, levels: Array) -> Array:
    """Return the quantiles `levels` of each column's finite values, faster than `nanquantile`."""
    ranks = np.rint(levels[:, None] * (np.isfinite(x).sum(axis=0) - 1)).astype(int)
    return np.take_along_axis(np.sort(x, axis=0), ranks, 0)
