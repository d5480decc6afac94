"""Estimates with 95% intervals, and paired tests."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from cadcore.base_model import Array

MAX_MATCHED_SIZE_RATIO = 1.15
RESAMPLE_COUNT = 1000


class Estimate(NamedTuple):
    """A point estimate with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def _compute_placements(scores: Array, labels: Array) -> tuple[Array, Array]:
    """Return the fraction of negatives below each positive, and of positives above each negative."""
    positive, ranks = labels == 1, stats.rankdata(scores)
    above = (ranks[positive] - stats.rankdata(scores[positive])) / (~positive).sum()
    below = 1 - (ranks[~positive] - stats.rankdata(scores[~positive])) / positive.sum()
    return above, below


def _compute_variance(above: Array, below: Array) -> float:
    return float(above.var(ddof=1) / len(above) + below.var(ddof=1) / len(below))


def compute_auc_variance(scores: Array, labels: Array) -> tuple[float, float]:
    """Return the AUC and DeLong's variance of it."""
    above, below = _compute_placements(scores, labels)
    return float(above.mean()), _compute_variance(above, below)


def estimate_auc(scores: Array, labels: Array) -> Estimate:
    """Return the AUC with DeLong's interval, on the logit scale so that it stays within 0 and 1."""
    value, variance = compute_auc_variance(scores, labels)
    if not 0 < value < 1:
        return Estimate(value, value, value)
    half_width = 1.96 * np.sqrt(variance) / (value * (1 - value))
    return Estimate(
        value, *special.expit(special.logit(value) + np.array([-half_width, half_width])).tolist()
    )


def compute_delong_p(first: Array, second: Array, labels: Array) -> float:
    """Return the two-sided p-value that two scores of the same cases have equal AUCs."""
    (a1, b1), (a2, b2) = _compute_placements(first, labels), _compute_placements(second, labels)
    variance = _compute_variance(a1 - a2, b1 - b2)
    difference = abs(a1.mean() - a2.mean())
    return (
        float(2 * stats.norm.sf(difference / np.sqrt(variance)))
        if variance
        else float(difference == 0)
    )


def estimate_size_matched_auc(
    scores: Array, labels: Array, sizes: Array, patients: Array
) -> Estimate | None:
    """Return the AUC over pairs within 15% in size, with an interval from resampling patients.

    Return None with fewer than ten pairs.
    """
    positive = labels == 1
    pairs = np.abs(np.log(sizes[positive, None] / sizes[~positive])) <= np.log(
        MAX_MATCHED_SIZE_RATIO
    )
    if pairs.sum() < 10:
        return None
    wins = pairs * (np.sign(scores[positive, None] - scores[~positive]).astype(np.float32) + 1) / 2
    names, patient = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), [1 / len(names)] * len(names), 500)
    weights = draws[:, patient].astype(np.float32)
    win_counts, total = (
        (weights[:, positive] @ table * weights[:, ~positive]).sum(axis=1)
        for table in (wins, pairs)
    )
    low, high = np.percentile(win_counts[total > 0] / total[total > 0], [2.5, 97.5])
    return Estimate(float(wins.sum() / pairs.sum()), float(low), float(high))


def estimate_bootstrap_auc(scores: Array, labels: Array, patients: Array) -> Estimate:
    """Return the AUC, with a percentile interval from seeded resamples of whole patients."""
    patient_ids, patient_indices = np.unique(patients, return_inverse=True)
    ranks, is_positive = np.unique(scores, return_inverse=True)[1], labels == 1

    def get_weighted_auc(patient_weights: Array) -> float:
        weights = patient_weights[patient_indices]
        positives = np.bincount(ranks, np.where(is_positive, weights, 0))
        negatives = np.bincount(ranks, np.where(is_positive, 0, weights))
        pair_count = positives.sum() * negatives.sum()
        win_count = positives @ (negatives.cumsum() - negatives / 2)
        return float(win_count / pair_count) if pair_count else np.nan

    count = len(patient_ids)
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLE_COUNT)
    low, high = np.nanpercentile([get_weighted_auc(draw) for draw in draws], [2.5, 97.5])
    return Estimate(get_weighted_auc(np.ones(count)), float(low), float(high))


def estimate_proportion(hits: Array) -> Estimate | None:
    """Return the mean of the booleans `hits` with Wilson's interval, or None if it is empty."""
    if not hits.size:
        return None
    low, high = stats.binomtest(int(hits.sum()), hits.size).proportion_ci(method="wilson")
    return Estimate(float(hits.mean()), float(low), float(high))


def compute_mcnemar_p(first_correct: Array, second_correct: Array) -> float:
    """Return the exact two-sided p-value that two classifiers have equal error rates."""
    only_first = (first_correct & ~second_correct).sum()
    disagree = (first_correct != second_correct).sum()
    return float(stats.binomtest(int(only_first), int(disagree)).pvalue) if disagree else 1.0
