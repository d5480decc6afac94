"""Robust regression for smooth surfaces, so that a mass on a surface counts as an outlier."""

import numpy as np

from cadcore.base_model import Array

_SCALE_FACTORS = (6.0, 4.0, 3.0, 2.0, 1.5, 1.0, 1.0)


def fit_robustly(
    basis: Array, values: Array, scales_mm: tuple[float, float], ridge: float
) -> Array:
    """Return the coefficients of `basis` for `values`, by iteratively reweighted ridge regression.

    `scales_mm` are the residuals, below and above the fit, at which a weight falls to a quarter.
    They start larger and shrink, so that the fit does not depend on its initial value.
    """
    weights = np.ones(len(values))
    penalty = ridge * len(values) * np.eye(basis.shape[1])
    for factor in _SCALE_FACTORS:
        weighted = basis.T * weights
        coefficients = np.linalg.solve(weighted @ basis + penalty, weighted @ values)
        residuals = values - basis @ coefficients
        weights = (1 + (residuals / (factor * np.where(residuals < 0, *scales_mm))) ** 2) ** -2
    return np.asarray(coefficients)


def make_monomial_basis(coordinates: Array, degree: int) -> Array:
    """Return all monomials up to `degree` of `coordinates`, which has shape `(count, dimension)`."""
    exponents = np.argwhere(np.ones((degree + 1,) * coordinates.shape[1]))
    powers = np.stack([np.vander(column, degree + 1, True) for column in coordinates.T], 1)
    axes = np.arange(coordinates.shape[1])
    return np.asarray(powers[:, axes, exponents[exponents.sum(axis=1) <= degree]].prod(axis=2))
