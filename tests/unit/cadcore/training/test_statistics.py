"""Statistics, thresholds and folds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from cadcore.training import statistics, thresholds
from cadcore.training.folds import assign_patient_folds


def make_cohort(seed, count=60):
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 3 == 0
    return (labels + generator.normal(0, 1, (2, count))).round(1), labels.astype(int)


def test_auc_matches_hanley_and_mcneil():
    # Radiology 143 (1982), table 1: area 0.893, standard error 3.2%.
    scores = np.repeat([1, 2, 3, 4, 5] * 2, [33, 6, 6, 11, 2, 3, 2, 2, 11, 33])
    area, variance = statistics.compute_auc_variance(scores, np.repeat([0, 1], [58, 51]))
    assert area == pytest.approx(0.893, abs=5e-4)
    assert variance**0.5 == pytest.approx(0.032, abs=2e-3)


@given(st.integers(0, 10_000))
def test_delong_matches_pairwise_definition(seed):
    scores, labels = make_cohort(seed)
    wins = [(np.sign(row[labels == 1, None] - row[labels == 0]) + 1) / 2 for row in scores]
    covariance = (
        np.cov([matrix.mean(1) for matrix in wins]) / labels.sum()
        + np.cov([matrix.mean(0) for matrix in wins]) / (1 - labels).sum()
    )
    z = (wins[0].mean() - wins[1].mean()) / np.sqrt([1, -1] @ covariance @ [1, -1])
    assert statistics.compute_delong_p(*scores, labels) == pytest.approx(2 * stats.norm.sf(abs(z)))


@given(st.integers(0, 10_000))
def test_auc_matches_scikit_learn(seed):
    scores, labels = make_cohort(seed)
    assert statistics.estimate_auc(scores[0], labels).value == pytest.approx(
        roc_auc_score(labels, scores[0])
    )


def test_auc_interval_has_nominal_coverage():
    truth = stats.norm.cdf(1 / np.sqrt(2))
    intervals = [
        statistics.estimate_auc(scores[0], labels)
        for scores, labels in map(make_cohort, range(400))
    ]
    assert np.mean([low < truth < high for _, low, high in intervals]) == pytest.approx(
        0.95, abs=0.03
    )


def test_wilson_interval_matches_newcombe():
    # Newcombe, Statistics in Medicine 17 (1998): 81 of 263.
    assert statistics.estimate_proportion(np.arange(263) < 81)[1:] == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )


def test_mcnemar_matches_exact_binomial():
    first = np.array([True] * 1 + [False] * 9 + [True] * 5)
    assert statistics.compute_mcnemar_p(first, np.array([False] + [True] * 14)) == pytest.approx(
        22 / 1024
    )


def test_matched_auc_removes_effect_of_size():
    generator = np.random.default_rng(0)
    sizes = np.exp(generator.normal(2, 0.5, 600))
    labels = (np.log(sizes) + generator.normal(0, 0.3, 600) > 2).astype(int)
    assert statistics.estimate_auc(sizes, labels).value > 0.9
    assert statistics.estimate_size_matched_auc(sizes, labels, sizes, np.arange(600)).value < 0.62
    assert (
        statistics.estimate_size_matched_auc(labels * 1.0, labels, sizes, np.arange(600)).value == 1
    )


PROBABILITIES = np.array([0.05, 0.1, 0.3, 0.4, 0.45, 0.6, 0.8, 0.9])
LABELS = np.array([0, 0, 1, 0, 1, 0, 1, 1])
PATIENT_IDS = [f"P{index}" for index in range(1000)]


def test_error_thresholds_enclose_misclassified_cases():
    assert thresholds.find_dilger_thresholds(PROBABILITIES, LABELS) == pytest.approx((0.225, 0.6))


def test_least_cost_threshold_is_below_first_positive():
    low, high = thresholds.find_min_cost_thresholds(PROBABILITIES, LABELS)
    assert 0.1 <= low < 0.3 and high >= low


def test_youden_threshold_separates_classes():
    assert (
        thresholds.find_youden_cutoff(np.array([0.1, 0.2, 0.7, 0.9]), np.array([0, 0, 1, 1])) == 0.7
    )


def test_patient_fold_is_independent_of_other_patients():
    assert (
        assign_patient_folds(PATIENT_IDS[::-7]).tolist()
        == assign_patient_folds(PATIENT_IDS)[::-7].tolist()
    )


def test_patient_folds_are_balanced():
    assert np.bincount(assign_patient_folds(PATIENT_IDS)).min() > 160


def test_patient_folds_are_stable_between_releases():
    assert assign_patient_folds(["LIDC-IDRI-0005", "a", "b"]).tolist() == [1, 4, 2]
