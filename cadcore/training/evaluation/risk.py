"""Discrimination of the predictions, always compared with diameter alone and with Brock."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

import numpy as np
from sklearn.metrics import average_precision_score

from cadcore.base_model import Array
from cadcore.findings import NoduleType, Triage
from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import UNDATED, Examination, NoduleHistory
from cadcore.training import statistics
from cadcore.training.risk_trainer import Prediction
from cadcore.training.thresholds import find_youden_cutoff

SIZE_GROUPS = {
    "under 4 mm": (0, 4),
    "4 to 6 mm": (4, 6),
    "6 to 8 mm": (6, 8),
    "8 to 15 mm": (8, 15),
    "15 to 30 mm": (15, 30),
    "30 mm or more": (30, np.inf),
}
SLICE_GROUPS = {"slices to 1.25 mm": (0, 1.26), "slices over 1.25 mm": (1.26, np.inf)}
CLASSES = get_args(Triage)
SCORES = {
    "probability": "Reported probability",
    "logit": "Model alone",
    "brock": "Brock",
    "diameter": "Diameter alone",
}
_MIN_NODULES_PER_CLASS = 3


def _needs_fleischner_follow_up(prediction: Prediction) -> bool:
    examination = Examination(UNDATED, [NoduleHistory([prediction.scored.to_snapshot()])])
    return GUIDELINES["fleischner"].assess(examination).nodules[0].due is not None


@dataclass(frozen=True)
class PredictionColumns:
    """Predictions as one array for each attribute. An unknown `label` or `contrast` is -1."""

    label: Array
    patient: Array
    probability: Array
    logit: Array
    brock: Array
    diameter: Array
    # Pairs are matched on the readers' diameter where the cohort has it.
    true_diameter: Array
    positive: Array
    triage: Array
    type: Array
    slice_mm: Array
    contrast: Array
    calcified: Array
    fleischner_follows: Array

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction]) -> "PredictionColumns":
        """Build the columns with one row for each of `predictions`."""
        rows = [
            (
                -1 if prediction.nodule.case.label is None else prediction.nodule.case.label,
                prediction.nodule.case.patient_id,
                prediction.scored.risk.probability,
                prediction.logit,
                prediction.scored.risk.brock,
                prediction.scored.size.mean_diameter_mm,
                prediction.nodule.case.reader_diameter_mm
                or prediction.scored.size.mean_diameter_mm,
                prediction.positive,
                prediction.classification.triage,
                prediction.scored.type,
                prediction.scored.size.slice_mm,
                {None: -1, False: 0, True: 1}[prediction.nodule.case.contrast],
                prediction.nodule.case.calcified,
                _needs_fleischner_follow_up(prediction),
            )
            for prediction in predictions
        ]
        return cls(*(np.array([row[index] for row in rows]) for index in range(len(fields(cls)))))

    def select_rows(self, mask: Array) -> "PredictionColumns":
        """Return the rows in the boolean `mask`."""
        return PredictionColumns(*(getattr(self, field.name)[mask] for field in fields(self)))

    @property
    def has_both_classes(self) -> bool:
        """Whether each label has enough nodules for an AUC."""
        return int(min((self.label == 0).sum(), (self.label == 1).sum())) >= _MIN_NODULES_PER_CLASS


def select_evaluable_columns(predictions: Sequence[Prediction]) -> PredictionColumns:
    """Select labelled nodules with three or more readers, where the cohort gives their number."""
    return PredictionColumns.from_predictions(
        [
            prediction
            for prediction in predictions
            if prediction.nodule.case.label is not None
            and prediction.nodule.case.has_enough_readers
        ]
    )


def compute_risk_metrics(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Return metrics with and without calcified nodules, and mean probabilities by size."""
    columns = select_evaluable_columns(predictions)
    all_columns = PredictionColumns.from_predictions(predictions)
    return {
        "all": _compute_group_metrics(columns),
        "without_calcified": _compute_group_metrics(columns.select_rows(~columns.calcified))
        if columns.calcified.any()
        else None,
        "beside_brock": {
            name: {
                "nodules": len(group.label),
                "mean_probability": float(group.probability.mean()),
                "mean_brock": float(group.brock.mean()),
            }
            for name, (low, high) in SIZE_GROUPS.items()
            if len(
                (
                    group := all_columns.select_rows(
                        (all_columns.diameter >= low) & (all_columns.diameter < high)
                    )
                ).label
            )
        },
    }


def compute_discrimination(columns: PredictionColumns, score: str) -> dict[str, Any]:
    """Return the AUCs, average precision and p against diameter of the column named `score`."""
    values, labels = getattr(columns, score), columns.label
    return {
        "auc": statistics.estimate_auc(values, labels),
        "size_matched_auc": statistics.estimate_size_matched_auc(
            values, labels, columns.true_diameter, columns.patient
        ),
        "average_precision": float(average_precision_score(labels, values)),
        "p_against_size": statistics.compute_delong_p(values, columns.diameter, labels),
    }


def _compute_group_metrics(columns: PredictionColumns) -> dict[str, Any] | None:
    if not columns.has_both_classes:
        return None
    return {
        "nodules": len(columns.label),
        "positive": int(columns.label.sum()),
        "patients": len(set(columns.patient)),
        "scores": {score: compute_discrimination(columns, score) for score in SCORES},
        "p_against_brock": statistics.compute_delong_p(
            columns.probability, columns.brock, columns.label
        ),
        "two_classes": _compute_binary_metrics(columns),
        "three_classes": _compute_triage_metrics(columns),
        "subgroups": _compute_subgroup_metrics(columns),
    }


def _compute_binary_metrics(columns: PredictionColumns) -> dict[str, Any]:
    truth = columns.label == 1
    # The diameter's threshold is tuned on these same nodules, which favours that baseline.
    by_size = columns.diameter / 1000 >= find_youden_cutoff(columns.diameter / 1000, columns.label)
    rates = {
        name: {
            "sensitivity": statistics.estimate_proportion(predicted[truth]),
            "specificity": statistics.estimate_proportion(~predicted[~truth]),
            "ppv": statistics.estimate_proportion(truth[predicted]),
            "npv": statistics.estimate_proportion(~truth[~predicted]),
        }
        for name, predicted in (("model", columns.positive), ("size", by_size))
    }
    return {
        **rates,
        "mcnemar_p": statistics.compute_mcnemar_p(columns.positive == truth, by_size == truth),
    }


def _compute_triage_metrics(columns: PredictionColumns) -> dict[str, Any]:
    truth = columns.label == 1
    low = columns.triage == "low_risk"
    high = columns.triage == "high_risk"
    return {
        "counts": {
            name: {
                "negative": int((in_class & ~truth).sum()),
                "positive": int((in_class & truth).sum()),
            }
            for name in CLASSES
            for in_class in [columns.triage == name]
        },
        "decided": statistics.estimate_proportion(low | high),
        "positives_called_low": statistics.estimate_proportion(low[truth]),
        "negatives_called_high": statistics.estimate_proportion(high[~truth]),
        "fleischner_follow_up_spared": statistics.estimate_proportion(
            (low | high)[columns.fleischner_follows]
        ),
    }


def _compute_subgroup_metrics(columns: PredictionColumns) -> dict[str, Any]:
    groups = {
        **{
            name: (columns.diameter >= low) & (columns.diameter < high)
            for name, (low, high) in SIZE_GROUPS.items()
        },
        **{
            nodule_type.replace("_", "-"): columns.type == nodule_type
            for nodule_type in get_args(NoduleType)
        },
        **{
            name: (columns.slice_mm >= low) & (columns.slice_mm < high)
            for name, (low, high) in SLICE_GROUPS.items()
        },
        "with contrast": columns.contrast == 1,
        "without contrast": columns.contrast == 0,
    }
    return {
        name: {
            "nodules": int(mask.sum()),
            "positive": int(group.label.sum()),
            "auc": statistics.estimate_auc(group.probability, group.label)
            if group.has_both_classes
            else None,
            "size_auc": statistics.estimate_auc(group.diameter, group.label)
            if group.has_both_classes
            else None,
        }
        for name, mask in groups.items()
        if mask.any() and (group := columns.select_rows(mask))
    }
