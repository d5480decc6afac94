"""Compares recipes on the same folds."""

from collections.abc import Mapping, Sequence
from typing import Any

from cadcore.training import statistics
from cadcore.training.evaluation.risk import (
    PredictionColumns,
    compute_discrimination,
    select_evaluable_columns,
)
from cadcore.training.risk_trainer import Prediction


def compare_recipes(runs: Mapping[str, Sequence[Prediction]], baselines: bool) -> dict[str, Any]:
    """Return metrics by recipe, each tested against the first row: diameter, with `baselines`."""
    rows = [
        (name, select_evaluable_columns(predictions), "logit") for name, predictions in runs.items()
    ]
    first = rows[0][1]
    sizes = [("Diameter alone", first, "diameter")]
    rows = [*sizes, ("Brock", first, "brock"), *rows] if baselines else rows + sizes
    reference = getattr(rows[0][1], rows[0][2])
    return {
        name: _compute_row(columns, score)
        | {"p": statistics.compute_delong_p(getattr(columns, score), reference, columns.label)}
        for name, columns, score in rows
    }


def _compute_row(columns: PredictionColumns, score: str) -> dict[str, Any]:
    uncalcified_columns = columns.select_rows(~columns.calcified)
    uncalcified = (
        compute_discrimination(uncalcified_columns, score)
        if uncalcified_columns.has_both_classes
        else {}
    )
    return compute_discrimination(columns, score) | {
        "uncalcified_auc": uncalcified.get("auc"),
        "uncalcified_matched_auc": uncalcified.get("size_matched_auc"),
    }
