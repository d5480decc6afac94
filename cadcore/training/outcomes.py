"""Fits the outcome model. A cancer is the person's, so the likelihood is each examination's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from scipy import optimize, special

from cadcore.base_model import Array
from cadcore.risk.outcome import (
    KNOTS_MM,
    ChangeTerms,
    NlstVariables,
    OutcomeModel,
    ReportedType,
    build_design_matrix,
    combine_examination_hazards,
    encode_inputs,
)
from cadcore.training.folds import FOLD_COUNT, assign_patient_folds

_RIDGE = 0.5
_LATER_RIDGE = 5.0
_SMOOTHNESS = 1.0
# In each of _ORDERED_CHANGES, the first scores at most as high as the second, all else equal.
_STABLE = ChangeTerms(stable=1)
_GROWING = ChangeTerms(growing=1)
_ORDERED_CHANGES = (
    *(
        (_STABLE, change)
        for change in (ChangeTerms(), ChangeTerms(new=1), ChangeTerms(uncertain=1))
    ),
    *(
        (change, _GROWING)
        for change in (ChangeTerms(), ChangeTerms(new=1), ChangeTerms(uncertain=1))
    ),
    (_STABLE._replace(second_stable_year=1), _STABLE),
    (_GROWING, _GROWING._replace(denser=1)),
    (_GROWING, _GROWING._replace(log_growth=1)),
)
# The solver meets constraints only within a tolerance, so each has this margin.
_MARGIN = 1e-4


@dataclass(frozen=True)
class ScreeningData:
    """A row for each nodule. Its examination's outcomes are repeated on each."""

    inputs: Array
    examinations: Array
    patients: Array
    cancer: Array
    # `cancer` is within two years, and this in the three years after those.
    later_cancer: Array

    def select_rows(self, mask: Array) -> "ScreeningData":
        """Return the rows in `mask`, with their examinations renumbered from 0."""
        examination_indices = np.unique(self.examinations[mask], return_inverse=True)[1]
        rest = self.patients, self.cancer, self.later_cancer
        return ScreeningData(
            self.inputs[mask], examination_indices, *(column[mask] for column in rest)
        )

    def select_per_examination(self, column: Array) -> Array:
        """Return the value of `column` at each examination's first row."""
        return np.asarray(column[np.unique(self.examinations, return_index=True)[1]])

    @property
    def input_means(self) -> Array:
        """Each input's mean. The last three are taken over the growing or stable rows only."""
        means = np.nanmean(self.inputs, axis=0)
        stable, growing = (self.inputs[:, column] == 1 for column in (-6, -5))
        means[-3:] = [
            np.nanmean(self.inputs[rows, column])
            for column, rows in ((-3, growing), (-2, growing), (-1, stable))
        ]
        return np.asarray(np.nan_to_num(means))


def fit_outcomes(data: ScreeningData) -> OutcomeModel:
    """Fit the two-year weights with their jackknife covariance, and the later years' weights."""
    input_means = data.input_means
    weights = fit_weights(data, input_means, data.cancer)
    groups = FOLD_COUNT * assign_patient_folds(data.patients, seed=1) + assign_patient_folds(
        data.patients, seed=2
    )
    subsets = [data.select_rows(groups != group) for group in np.unique(groups)]
    jackknife = np.array(
        [fit_weights(subset, input_means, subset.cancer, start=weights) for subset in subsets]
    )
    cancer_free = data.select_rows(~data.cancer)
    return OutcomeModel(
        input_means=input_means.round(6).tolist(),
        weights=weights.round(6).tolist(),
        covariance=np.cov(jackknife.T, bias=True) * (len(jackknife) - 1),
        later_weights=fit_later_weights(cancer_free, input_means).round(6).tolist(),
    )


def fit_later_weights(cancer_free: ScreeningData, input_means: Array) -> Array:
    """Fit years three to five, on the examinations with no cancer within two years."""
    return fit_weights(cancer_free, input_means, cancer_free.later_cancer, _LATER_RIDGE)


def fit_weights(
    data: ScreeningData,
    input_means: Array,
    outcome: Array,
    ridge: float = _RIDGE,
    start: Array | None = None,
) -> Array:
    """Maximize the penalized likelihood of `outcome` under the monotonicity constraints.

    `input_means` imputes missing inputs, and `start` is an initial solution.
    """
    rows = build_design_matrix(data.inputs, input_means)
    cancer = data.select_per_examination(outcome)
    knot_count, weight_count = len(KNOTS_MM), rows.shape[1]
    second_differences = np.diff(np.eye(weight_count)[:knot_count], 2, axis=0)
    penalty = _SMOOTHNESS * second_differences.T @ second_differences + ridge * np.diag(
        np.arange(weight_count) >= knot_count
    )

    def compute_loss(weights: Array) -> tuple[float, Array]:
        logits = rows @ weights
        nodule_hazards = np.logaddexp(0, logits)
        hazards = combine_examination_hazards(nodule_hazards, data.examinations)
        slopes = np.where(cancer, -np.exp(-hazards) / -np.expm1(-hazards), 1) / hazards
        value = np.where(cancer, -np.log(-np.expm1(-hazards)), hazards).sum()
        gradient = rows.T @ (slopes[data.examinations] * nodule_hazards * special.expit(logits))
        # Scaled, so that the solver's first step is a short one.
        scale = 1 / max(cancer.sum(), 1)
        return scale * (value + weights @ penalty @ weights / 2), scale * (
            gradient + penalty @ weights
        )

    fitted = optimize.minimize(
        compute_loss,
        np.where(np.arange(weight_count) < knot_count, -4.0, 0.0) if start is None else start,
        jac=True,
        method="SLSQP",
        constraints=optimize.LinearConstraint(_build_monotonic_constraints(input_means), _MARGIN),
        options={"maxiter": 1000, "ftol": 1e-10},
    )
    return np.asarray(fitted.x)


def _build_monotonic_constraints(input_means: Array) -> Array:
    """Return design differences of clinically ordered pairs. Between knots the model is linear."""
    changes = {change for pair in _ORDERED_CHANGES for change in pair}
    pairs: list[Sequence[NlstVariables]] = [
        [NlstVariables(mm, mm, change_terms=change) for mm in sizes]
        for change in changes
        for sizes in itertools.pairwise(KNOTS_MM)
    ]
    pairs += [
        [NlstVariables(mm, mm, nodule_type, change_terms=change) for change in pair]
        for pair in _ORDERED_CHANGES
        for nodule_type in get_args(ReportedType)
        for mm in (KNOTS_MM[0], KNOTS_MM[-1])
    ]
    pairs += [
        [NlstVariables(8, margin=margin), NlstVariables(8, margin="spiculated")]
        for margin in ("smooth", "poorly_defined")
    ]
    lower, higher = (
        build_design_matrix(encode_inputs(side), input_means) for side in zip(*pairs, strict=True)
    )
    return np.unique((higher - lower).round(9), axis=0)
