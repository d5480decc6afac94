"""The recipe that fine-tunes a network on a cohort's labels, in nested cross-validation."""

import hashlib
import itertools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from agent.cohorts.images import load_image
from cadcore.models import OUTCOME_NETWORK_FILE, SEGMENTER_FILE, Models
from cadcore.risk.model import OUTCOME_NETWORK_FEATURE, RiskModel
from cadcore.segmentation.point_segmenter import NoduleClassifier
from cadcore.training.cases import CaseFeatures
from cadcore.training.folds import FOLD_COUNT, assign_patient_folds
from cadcore.training.nodule_classifier.fine_tuning import FineTuner, crop_nodule
from cadcore.training.recipes import NETWORK_RECIPE
from cadcore.training.risk_trainer import Prediction, RiskTrainer

_CHECKPOINT_DIRECTORY = "checkpoints"


def fit_network_recipe(
    trainer: RiskTrainer,
    cohort: Sequence[CaseFeatures],
    output_directory: Path,
    steps: int,
    report_progress: Callable[[int, float], None],
) -> tuple[RiskModel, list[Prediction]]:
    """Write the fine-tuned network, and return its calibration and the cross-validated predictions.

    A fold is predicted by a network that omits it. That network's calibration is fitted on the
    other folds, each scored by a network that omits both folds.
    """
    crops = [crop_nodule(load_image(row.case.image), row.segmentation.mask) for row in cohort]
    labels = np.array([row.case.label for row in cohort], float)
    folds = assign_patient_folds(row.case.patient_id for row in cohort)
    # Both labels are sampled equally often.
    weights = np.where(labels == 1, 1 / np.sum(labels == 1), 1 / np.sum(labels == 0))
    tuner = FineTuner(Models(output_directory).resolve_path(SEGMENTER_FILE), crops, labels, weights)
    # A checkpoint of another cohort may have learned from this one's held-out patients.
    digest = hashlib.sha256(repr([row.case for row in cohort]).encode()).hexdigest()[:12]
    directory = output_directory / _CHECKPOINT_DIRECTORY / digest
    directory.mkdir(parents=True, exist_ok=True)

    def fit_without(omitted_folds: Sequence[int]) -> Path:
        path = directory / f"without-{''.join(map(str, omitted_folds)) or 'none'}.onnx"
        indices = np.flatnonzero(np.isfinite(labels) & ~np.isin(folds, omitted_folds))
        tuner.fit_network(indices, path, steps, report_progress)
        return path

    # Row `i` holds each nodule's logit from the network that omits fold `i` and the nodule's own.
    logits = np.full((FOLD_COUNT, len(cohort)), np.nan)
    for first, second in itertools.combinations_with_replacement(range(FOLD_COUNT), 2):
        network = NoduleClassifier(fit_without(sorted({first, second})))
        for outer_fold, own_fold in {(first, second), (second, first)}:
            for index in np.flatnonzero(folds == own_fold):
                logits[outer_fold, index] = network.predict_logit(*crops[index])

    def add_logits(values: Sequence[float]) -> list[CaseFeatures]:
        return [
            replace(row, context=row.context | {OUTCOME_NETWORK_FEATURE: float(value)})
            for row, value in zip(cohort, values, strict=True)
        ]

    predictions = [
        prediction
        for fold in range(FOLD_COUNT)
        for prediction in trainer.predict_fold(
            NETWORK_RECIPE, add_logits(logits[fold]), fold
        ).values()
    ]
    model = trainer.fit(NETWORK_RECIPE, add_logits(logits[folds, np.arange(len(cohort))].tolist()))
    shutil.copyfile(fit_without([]), output_directory / OUTCOME_NETWORK_FILE)
    shutil.rmtree(directory.parent)
    return model, predictions
