"""Predicted type and characteristics against the readers', beside the readers' own agreement."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import cohen_kappa_score

from cadcore.risk.characteristics import CHARACTERISTICS, NODULE_TYPES
from cadcore.training.rating import get_rated_type_index, has_ratings
from cadcore.training.risk_trainer import Prediction


def compute_rating_metrics(predictions: Sequence[Prediction]) -> dict[str, Any] | None:
    """Return agreement on type and each characteristic, or None under 20 rated nodules."""
    evaluable = [
        prediction for prediction in predictions if prediction.nodule.case.has_enough_readers
    ]
    if len(evaluable) < 20 or not has_ratings([prediction.nodule for prediction in evaluable]):
        return None

    def get_ratings(name: str) -> list[tuple[int, ...]]:
        return [prediction.nodule.case.ratings[name] for prediction in evaluable]

    metrics = {
        "type": _compute_agreement(
            [NODULE_TYPES.index(prediction.scored.type) for prediction in evaluable],
            get_ratings("texture"),
            get_rated_type_index,
        )
    }
    for name in CHARACTERISTICS:
        predicted = [prediction.scored.characteristics[name].rating for prediction in evaluable]
        metrics[name] = _compute_agreement(predicted, get_ratings(name), compute_median_rating)
        metrics[name] |= {
            f"where_{n}_agree": _compute_consensus_accuracy(predicted, get_ratings(name), n)
            for n in (2, 3)
        }
    return metrics


def compute_median_rating(ratings: Sequence[int]) -> int:
    """Return the median rating. A median between two ratings goes to the one nearer the mean."""
    return round(float(np.median(ratings) + 0.01 * (np.mean(ratings) - np.median(ratings))))


def _compute_kappa(first: Sequence[int], second: Sequence[int], weights: str) -> float | None:
    if len({*first, *second}) < 2:
        return None
    return float(cohen_kappa_score(first, second, labels=range(7), weights=weights))


def _compute_accuracy(predicted: Sequence[int], truth: Sequence[int]) -> dict[str, Any]:
    return {
        "nodules": len(truth),
        "accuracy": float(np.equal(predicted, truth).mean()),
        "majority_rate": max(Counter(truth).values()) / len(truth),
    }


def _compute_agreement(
    predicted: Sequence[int],
    ratings: Sequence[Sequence[int]],
    summarise: Callable[[Sequence[int]], int],
) -> dict[str, Any]:
    truth = [summarise(values) for values in ratings]
    # Each reader is compared with the others, as the model is with all of them.
    pairs = [
        (summarise(values[n : n + 1]), summarise([*values[:n], *values[n + 1 :]]))
        for values in ratings
        for n in range(len(values))
        if len(values) > 1
    ]
    return {
        **_compute_accuracy(predicted, truth),
        "kappa": _compute_kappa(predicted, truth, "quadratic"),
        "linear_kappa": _compute_kappa(predicted, truth, "linear"),
        "readers_kappa": _compute_kappa([a for a, _ in pairs], [b for _, b in pairs], "quadratic"),
    }


def _compute_consensus_accuracy(
    predicted: Sequence[int], ratings: Sequence[Sequence[int]], min_votes: int
) -> dict[str, Any] | None:
    agreed = []
    for predicted_rating, values in zip(predicted, ratings, strict=True):
        (rating, votes), *others = Counter(values).most_common()
        if votes >= min_votes and all(count < votes for _, count in others):
            agreed.append((predicted_rating, rating))
    return _compute_accuracy([a for a, _ in agreed], [b for _, b in agreed]) if agreed else None
