"""The arithmetic of the FROC."""

from cadcore.training.evaluation.detection import (
    DetectionEvaluation,
    FalsePositive,
    GroundTruthNodule,
    compute_operating_point,
    find_threshold,
)


def make_search_result(patient, nodule_scores, false_positive_scores):
    return DetectionEvaluation(
        patient,
        True,
        5,
        [GroundTruthNodule(score, 6, "solid") for score in nodule_scores],
        [FalsePositive(score, (0, 0, 0), 5) for score in false_positive_scores],
    )


def test_froc_threshold_allows_requested_false_positive_rate():
    results = [
        make_search_result("a", [0.99, 0.7], [0.95, 0.8, 0.6]),
        make_search_result("b", [0.85, 0], [0.9]),
    ]
    sensitivity, false_positives = compute_operating_point(
        results, [find_threshold(results, 1)] * 2
    )
    assert (sensitivity.value, false_positives.value) == (0.5, 1)
    sensitivity, false_positives = compute_operating_point(
        results, [find_threshold(results, 2)] * 2
    )
    assert (sensitivity.value, *false_positives) == (0.75, 2, 1, 3)
