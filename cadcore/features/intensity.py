"""First-order statistics of attenuation."""

import numpy as np

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.matrices import TextureRegion
from cadcore.features.roi import REGIONS, FeatureWindow
from cadcore.jit import jit_compile
from cadcore.segmentation.preprocessing import HU_RANGE

BIN_HU = 25
MOMENTS = ("mean", "var", "skew", "kurt")

STATISTICS = (
    Feature("stat_mean", "mean attenuation", "Q4LE", "HU"),
    Feature("stat_var", "variance of attenuation", "ECT3", "HU²"),
    Feature("stat_skew", "skewness of attenuation", "KE2A"),
    Feature("stat_kurt", "excess kurtosis of attenuation", "IPH6"),
    Feature("stat_min", "lowest attenuation", "1GSF", "HU"),
    Feature("stat_p10", "10th percentile of attenuation", "QG58", "HU"),
    Feature("stat_median", "median attenuation", "Y12H", "HU"),
    Feature("stat_p90", "90th percentile of attenuation", "8DWT", "HU"),
    Feature("stat_max", "highest attenuation", "84IY", "HU"),
    Feature("stat_iqr", "interquartile range of attenuation", "SALO", "HU"),
    Feature("stat_range", "range of attenuation", "2OJQ", "HU"),
    Feature("stat_mad", "mean absolute deviation", "4FUA", "HU"),
    Feature("stat_rmad", "robust mean absolute deviation", "1128", "HU"),
    Feature("stat_energy", "energy", "N8CA", "HU²", size_dependent=True),
    Feature("stat_rms", "root mean square", "5ZWQ", "HU"),
)
HISTOGRAM = (
    Feature("ih_entropy", "histogram entropy", "TLU2", "bit"),
    Feature("ih_uniformity", "histogram uniformity", "BJ5W"),
    Feature("ih_fwhm", "histogram's full width at half maximum", unit="HU"),
)


def to_grey_levels(hu: Array) -> Array:
    """Discretize `hu`, which is within `HU_RANGE`, into bins of `BIN_HU` numbered from 1."""
    return ((hu - HU_RANGE[0]) / BIN_HU + 1).astype(np.uint8)


def compute_grey_levels(window: FeatureWindow) -> Array:
    """Return the grey levels of `window`."""
    return to_grey_levels(window.hu)


@jit_compile
def compute_entropy(probabilities: Array) -> float:
    """Return the Shannon entropy of `probabilities`, in bits."""
    total = 0.0
    for probability in probabilities:
        if probability > 0:
            total -= probability * np.log2(probability)
    return total


def compute_moments(values: Array) -> Array:
    """Return mean, variance, skewness and excess kurtosis along the last axis.

    Constant data has zero skewness and kurtosis.
    """
    rows = np.ascontiguousarray(values, float).reshape(-1, values.shape[-1])
    return np.array([_compute_row_moments(row) for row in rows]).reshape(
        *values.shape[:-1], len(MOMENTS)
    )


@jit_compile
def _compute_mean(values: Array) -> float:
    total = 0.0
    for index in range(values.size):
        total += values[index]
    return total / values.size


@jit_compile
def _compute_row_moments(values: Array) -> tuple[float, float, float, float]:
    mean, second, third, fourth = _compute_mean(values), 0.0, 0.0, 0.0
    for index in range(values.size):
        deviation = values[index] - mean
        second += deviation**2
        third += deviation**3
        fourth += deviation**4
    variance = second / values.size
    if variance <= 1e-12:
        return mean, variance, 0.0, 0.0
    return (
        mean,
        variance,
        third / values.size / variance**1.5,
        fourth / values.size / variance**2 - 3,
    )


@jit_compile
def _compute_mean_deviation(values: Array) -> float:
    if not values.size:
        return 0.0
    mean, total = _compute_mean(values), 0.0
    for index in range(values.size):
        total += abs(values[index] - mean)
    return total / values.size


@jit_compile
def _compute_quantile(sorted_values: Array, fraction: float) -> float:
    rank = fraction * (sorted_values.size - 1)
    lower, upper = (
        sorted_values[int(rank)],
        sorted_values[min(int(rank) + 1, sorted_values.size - 1)],
    )
    return lower + (rank - int(rank)) * (upper - lower)  # type: ignore[no-any-return]


@jit_compile
def _compute_sorted_statistics(sorted_values: Array) -> tuple[float, ...]:
    low, high, p10, p90 = (
        sorted_values[0],
        sorted_values[-1],
        _compute_quantile(sorted_values, 0.1),
        _compute_quantile(sorted_values, 0.9),
    )
    p10_index, p90_end, energy = 0, 0, 0.0
    for index in range(sorted_values.size):
        p10_index += sorted_values[index] < p10
        p90_end += sorted_values[index] <= p90
        energy += sorted_values[index] ** 2
    mean, variance, skewness, kurtosis = _compute_row_moments(sorted_values)
    return (
        mean, variance, skewness, kurtosis,
        low, p10, _compute_quantile(sorted_values, 0.5), p90, high,
        _compute_quantile(sorted_values, 0.75) - _compute_quantile(sorted_values, 0.25), high - low,
        _compute_mean_deviation(sorted_values), _compute_mean_deviation(sorted_values[p10_index:p90_end]),
        energy, (energy / sorted_values.size) ** 0.5,
    )  # fmt: skip


def compute_statistics(values: Array) -> tuple[float, ...]:
    """Return the values of `STATISTICS` for the 1-D array `values`."""
    return _compute_sorted_statistics(np.sort(values).astype(float))


@jit_compile
def compute_histogram_features(levels: Array) -> tuple[float, ...]:
    """Return the values of `HISTOGRAM` for the 1-D array of grey `levels`."""
    counts = np.zeros(256, np.int64)
    for level in levels:
        counts[level] += 1
    probabilities, max_count, uniformity = np.empty(256), 0, 0.0
    for level in range(256):
        probabilities[level], max_count = counts[level] / levels.size, max(max_count, counts[level])
        uniformity += probabilities[level] ** 2
    first, last = 256, 0
    for level in range(256):
        if 2 * counts[level] >= max_count:
            first, last = min(first, level), level
    return compute_entropy(probabilities), uniformity, float((last - first + 1) * BIN_HU)


def build_texture_region(window: FeatureWindow, mask: Array) -> TextureRegion:
    """Return the grey levels of `window` within `mask`."""
    return TextureRegion(window.compute_cached(compute_grey_levels), mask)


FAMILY = FeatureFamily(
    "intensity",
    f"Statistics of attenuation, and of its histogram in bins of {BIN_HU} HU.",
    STATISTICS + HISTOGRAM,
    lambda window, mask: (
        compute_statistics(window.hu[mask])
        + compute_histogram_features(window.compute_cached(compute_grey_levels)[mask])
    ),
    REGIONS,
)
