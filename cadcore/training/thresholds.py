"""Rules that turn out-of-fold probabilities into thresholds."""

import numpy as np
from sklearn.metrics import roc_curve

from cadcore.base_model import Array

# In needless follow-up scans, and in cancers whose work-up waits for one more scan.
MISSED_CANCER_COST = 100
NEEDLESS_WORK_UP_COST = 0.5


def get_default_cutoff(_probability: Array, _labels: Array) -> float:
    """Return 0.5, whatever the data."""
    return 0.5


def find_youden_cutoff(probability: Array, labels: Array) -> float:
    """Return the cutoff that maximizes sensitivity plus specificity."""
    false_rate, true_rate, cuts = roc_curve(labels, probability)
    return float(min(cuts[(true_rate - false_rate).argmax()], 1.0))


def find_dilger_thresholds(probability: Array, labels: Array) -> tuple[float, float]:
    """Return thresholds one SD of each class's errors beyond the most extreme of those errors."""
    false_negatives = probability[(labels == 1) & (probability < 0.5)]
    false_positives = probability[(labels == 0) & (probability >= 0.5)]
    low = false_negatives.min() - false_negatives.std() if false_negatives.size else 0.5
    high = false_positives.max() + false_positives.std() if false_positives.size else 0.5
    return float(max(low, 0)), float(min(high, 1))


def find_min_cost_thresholds(probability: Array, labels: Array) -> tuple[float, float]:
    """Return the low-risk and high-risk thresholds of minimum cost on these nodules."""
    order = probability.argsort()
    cuts, cancer = np.concatenate([[0.0], probability[order]]), labels[order] == 1
    cancers_below = np.concatenate([[0], cancer.cumsum()])
    benign_below = np.concatenate([[0], (~cancer).cumsum()])
    low = cuts[(MISSED_CANCER_COST * cancers_below - benign_below).argmin()]
    high = cuts[(cancers_below - NEEDLESS_WORK_UP_COST * benign_below).argmin()]
    return float(low), float(max(low, high))
