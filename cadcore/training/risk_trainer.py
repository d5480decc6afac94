"""Fits and calibrates a recipe, and predicts held-out patients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

from cadcore.analysis.scoring import (
    ScoredNodule,
    TriageResult,
    classify_nodule,
    is_calcified,
    score_nodule,
)
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.findings import LabelBasis
from cadcore.models import load_models
from cadcore.risk.characteristics import CharacteristicsModel
from cadcore.risk.model import SIZE_FEATURE, RiskModel, TrainingDomain, build_base_inputs
from cadcore.risk.nlst_mapping import to_nlst_variables
from cadcore.risk.nodule_type import classify_nodule_type
from cadcore.risk.outcome import NlstVariables
from cadcore.risk.probability import compute_baseline_logit
from cadcore.risk.scorer import Scorer, build_feature_matrix
from cadcore.risk.triage import SCREENING_THRESHOLDS
from cadcore.training.cases import Case, CaseFeatures
from cadcore.training.data import TrainingData, compute_quantiles, fit_scorer
from cadcore.training.folds import assign_patient_folds, hash_patient_id
from cadcore.training.rating import CHARACTERISTICS_FEATURES, fit_characteristics_model, has_ratings
from cadcore.training.recipes import Recipe

MIN_PATIENTS_PER_CLASS = 20


@dataclass(frozen=True)
class Prediction:
    """A model's output for one case."""

    nodule: CaseFeatures
    scored: ScoredNodule
    classification: TriageResult
    # Includes the outcome model's contribution, if the model was trained on outcomes.
    logit: float
    # Whether the logit reaches the recipe's cutoff.
    positive: bool


def predict_cohort(model: RiskModel, cohort: Sequence[CaseFeatures]) -> list[Prediction]:
    """Score and classify each case of `cohort` with `model`."""
    logits = model.predict_logits([nodule.features for nodule in cohort]).mean(axis=0)
    predictions = []
    for nodule, logit in zip(cohort, logits, strict=True):
        scored = score_nodule(
            nodule.segmentation,
            model,
            nodule.case.factors,
            nodule.context,
            location=nodule.location,
        )
        logit += _compute_base_contribution(model, nodule, scored.risk_inputs.variables)
        positive = bool(special.expit(logit) >= model.cutoff)
        # Drop the thousands of features, since predictions are pickled between processes.
        segmentation = nodule.segmentation.replace(features={})
        nodule = CaseFeatures(nodule.case, segmentation, {})
        scored = replace(scored, segmentation=segmentation)
        predictions.append(
            Prediction(nodule, scored, classify_nodule(scored, model), logit, positive)
        )
    return predictions


def _compute_base_contribution(
    model: RiskModel, nodule: CaseFeatures, terms: NlstVariables
) -> float:
    return model.base_weight * _compute_base_logit(nodule, terms) if model.base_weight else 0.0


def _compute_base_logit(nodule: CaseFeatures, terms: NlstVariables) -> float:
    return compute_baseline_logit(load_models().outcome, terms, nodule.case.factors)


def check_cohort_size(cases: Sequence[Case]) -> None:
    """Raise InputError unless each label has MIN_PATIENTS_PER_CLASS patients."""
    patients = [{case.patient_id for case in cases if case.label == label} for label in (0, 1)]
    if min(map(len, patients)) < MIN_PATIENTS_PER_CLASS:
        raise InputError(
            f"the cohort is too small to support a model: {len(patients[1])} patients have label 1 "
            f"and {len(patients[0])} label 0, and each class needs {MIN_PATIENTS_PER_CLASS}"
        )


@dataclass
class RiskTrainer:
    """Fits image models to labels of the kind `basis`."""

    basis: LabelBasis
    # Used if the cohort has no ratings to learn type and characteristics from.
    fallback: CharacteristicsModel | None
    _characteristics_cache: dict[tuple[bool, tuple[str, ...]], CharacteristicsModel] = field(
        default_factory=dict
    )
    _terms_cache: dict[tuple[int, str], tuple[NlstVariables, bool]] = field(default_factory=dict)

    def fit(
        self, recipe: Recipe, cohort: Sequence[CaseFeatures], base: RiskModel | None = None
    ) -> RiskModel:
        """Fit one ensemble member for each fold, and calibrate on the out-of-fold scores.

        With a `base` model, its members are kept and only the calibration is fitted.
        """
        if base:
            return self._recalibrate_model(base, recipe, cohort)
        rows = self._select_rows(recipe, cohort)
        data = self._build_training_data(recipe, rows)
        usable = np.isfinite(data.y)
        folds = assign_patient_folds(data.patients, seed=1)
        cohort_folds = assign_patient_folds((nodule.case.patient_id for nodule in cohort), seed=1)
        members, out_of_fold_scores = [], np.zeros(len(cohort))
        for fold in np.unique(cohort_folds):
            training = data.select_rows(usable & (folds != fold))
            members.append(
                fit_scorer(training, recipe.features, recipe.selectors, recipe.classifier)
            )
            held_out = np.flatnonzero(cohort_folds == fold).tolist()
            out_of_fold_scores[held_out] = members[-1].score(
                [cohort[index].features for index in held_out]
            )
        return self._calibrate_model(
            recipe,
            cohort,
            members,
            out_of_fold_scores,
            self._get_characteristics_model(recipe, cohort, rows),
        )

    def predict_fold(
        self,
        recipe: Recipe,
        cohort: Sequence[CaseFeatures],
        fold: int,
        base: RiskModel | None = None,
    ) -> dict[int, Prediction]:
        """Fit to all other folds, and return the predictions for `fold` by index in `cohort`."""
        folds = assign_patient_folds(nodule.case.patient_id for nodule in cohort)
        held_out = np.flatnonzero(folds == fold).tolist()
        if not held_out:
            return {}
        model = self.fit(
            recipe, [cohort[index] for index in np.flatnonzero(folds != fold).tolist()], base
        )
        return dict(
            zip(held_out, predict_cohort(model, [cohort[index] for index in held_out]), strict=True)
        )

    def recompute_logits(
        self, recipe: Recipe, cohort: Sequence[CaseFeatures], fold: dict[int, Prediction]
    ) -> dict[int, Prediction]:
        """Return the predictions `fold` with the logits of `recipe`, which suffice for a comparison."""
        if not fold:
            return {}
        model = self.fit(
            recipe, [nodule for index, nodule in enumerate(cohort) if index not in fold]
        )
        logits = model.predict_logits([cohort[index].features for index in fold]).mean(axis=0)
        logits += [
            _compute_base_contribution(
                model, cohort[index], fold[index].scored.risk_inputs.variables
            )
            for index in fold
        ]
        return {
            index: replace(fold[index], logit=logit)
            for index, logit in zip(fold, logits, strict=True)
        }

    def _recalibrate_model(
        self, model: RiskModel, recipe: Recipe, cohort: Sequence[CaseFeatures]
    ) -> RiskModel:
        rows = [nodule.features for nodule in cohort]
        scores = np.mean([member.score(rows) for member in model.members], axis=0)
        recalibrated = self._calibrate_model(
            recipe, cohort, model.members, scores, model.characteristics_model
        )
        return recalibrated.replace(
            domain=model.domain, patients=model.patients + recalibrated.patients
        )

    def _select_rows(self, recipe: Recipe, cohort: Sequence[CaseFeatures]) -> list[CaseFeatures]:
        rows = [
            nodule for nodule in cohort if not (recipe.without_calcified and nodule.case.calcified)
        ]
        if recipe.per_reader and self.basis == "ratings":
            return [row for nodule in rows for row in nodule.by_reader or (nodule,)]
        return rows

    def _build_training_data(self, recipe: Recipe, rows: Sequence[CaseFeatures]) -> TrainingData:
        cases = [row.case for row in rows]
        y, weights = _get_labels(rows), np.ones(len(rows))
        if recipe.graded and self.basis == "ratings" and has_ratings(rows):
            ratings = [case.ratings["malignancy"] for case in cases]
            mean_ratings = np.array(
                [(np.mean(rating) + np.median(rating)) / 2 for rating in ratings]
            )
            y = special.expit(2 * (mean_ratings - 3))
            weights = np.array([(len(rating) / 4) ** 2 for rating in ratings])
        x = build_feature_matrix([row.features for row in rows], recipe.features)
        return TrainingData(x, y, np.array([case.patient_id for case in cases]), weights)

    def _get_characteristics_model(
        self, recipe: Recipe, cohort: Sequence[CaseFeatures], rows: Sequence[CaseFeatures]
    ) -> CharacteristicsModel:
        if not has_ratings(cohort):
            assert self.fallback is not None
            return self.fallback
        key = recipe.per_reader, tuple(nodule.case.nodule_id for nodule in cohort)
        if key not in self._characteristics_cache:
            trees = (
                (rows, recipe.features) if recipe.per_reader else (cohort, CHARACTERISTICS_FEATURES)
            )
            self._characteristics_cache[key] = fit_characteristics_model(cohort, *trees)
        return self._characteristics_cache[key]

    def _get_base_terms(
        self, nodule: CaseFeatures, characteristics_model: CharacteristicsModel
    ) -> tuple[NlstVariables, bool]:
        """Return the outcome model's variables, and whether the nodule counts as calcified."""
        if (key := (id(characteristics_model), nodule.case.nodule_id)) not in self._terms_cache:
            size = nodule.segmentation.measurement
            rated = characteristics_model.predict_characteristics(nodule.features)
            smoothed_features = {**nodule.features, **nodule.segmentation.smoothed_features}
            estimates = classify_nodule_type(characteristics_model, smoothed_features, size)
            nodule_type = estimates[0].type
            terms = to_nlst_variables(
                size, nodule_type, rated, nodule.case.factors, nodule.location
            )
            self._terms_cache[key] = terms, is_calcified(size, rated)
        return self._terms_cache[key]

    def _calibrate_model(
        self,
        recipe: Recipe,
        cohort: Sequence[CaseFeatures],
        members: Sequence[Scorer],
        out_of_fold_scores: Array,
        characteristics_model: CharacteristicsModel,
    ) -> RiskModel:
        labels = _get_labels(cohort)
        is_labelled = np.isfinite(labels)
        base_terms = [
            (nodule, *self._get_base_terms(nodule, characteristics_model)) for nodule in cohort
        ]
        basis = np.array(
            [
                build_base_inputs(nodule.features[SIZE_FEATURE], terms, has_calcium)
                for nodule, terms, has_calcium in base_terms
            ]
        )
        fits_thresholds, scores = self.basis == "outcomes", out_of_fold_scores[:, None]
        if fits_thresholds:
            scores = np.column_stack(
                [
                    out_of_fold_scores,
                    [_compute_base_logit(nodule, terms) for nodule, terms, _ in base_terms],
                ]
            )
        platt = LogisticRegression(C=100).fit(scores[is_labelled], labels[is_labelled])
        if platt.coef_[0, 1:].sum() < 0:
            # A small cohort must not give the outcome model a negative weight.
            platt = LogisticRegression(C=100).fit(
                (scores := scores[:, :1])[is_labelled], labels[is_labelled]
            )
        logits = platt.decision_function(scores)
        probability = special.expit(logits[is_labelled])
        return RiskModel(
            recipe=recipe.name,
            label_basis=self.basis,
            members=tuple(members),
            slope=float(platt.coef_[0, 0]),
            intercept=float(platt.intercept_[0]),
            logit_by_inputs=np.linalg.lstsq(basis, logits, rcond=None)[0],
            base_weight=float(platt.coef_[0, 1:].sum()),
            thresholds=recipe.classes(probability, labels[is_labelled])
            if fits_thresholds
            else SCREENING_THRESHOLDS,
            cutoff=recipe.cutoff(probability, labels[is_labelled]),
            characteristics_model=characteristics_model,
            patients=tuple(
                sorted(map(hash_patient_id, {nodule.case.patient_id for nodule in cohort}))
            ),
            domain=_compute_domain(
                cohort, sorted({name for member in members for name in member.features})
            ),
        )


def _get_labels(rows: Sequence[CaseFeatures]) -> Array:
    return np.array([np.nan if row.case.label is None else row.case.label for row in rows], float)


def _compute_domain(cohort: Sequence[CaseFeatures], names: Sequence[str]) -> TrainingDomain:
    x = build_feature_matrix([nodule.features for nodule in cohort], names)
    lowest, highest = compute_quantiles(x, np.array([0, 1]))
    sizes = [nodule.segmentation.measurement for nodule in cohort]
    lengths, slices = [size.long_axis_mm for size in sizes], [size.slice_mm for size in sizes]
    return TrainingDomain(
        long_axis_mm=(min(lengths), max(lengths)),
        slice_mm=(min(slices), max(slices)),
        features=tuple(names),
        lowest=lowest,
        highest=highest,
    )
