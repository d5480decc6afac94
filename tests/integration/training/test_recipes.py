"""Fitting the risk model's recipes to synthetic cohorts."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import special

from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_segmentation
from cadcore.features.catalogue import CATALOGUE
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.reasons import make_reason
from cadcore.risk.model import SIZE_FEATURE, RiskModel, build_base_inputs
from cadcore.risk.outcome import ChangeTerms
from cadcore.risk.probability import estimate_risk
from cadcore.segmentation.segmenter import Segmentation
from cadcore.training import classifiers, statistics
from cadcore.training.cases import Case, CaseFeatures
from cadcore.training.folds import FOLD_COUNT
from cadcore.training.recipes import RECIPES
from cadcore.training.risk_trainer import RiskTrainer, predict_cohort
from tests.support.factories import make_sphere

RECIPE_NAMES = [
    "perinode",
    "dilger-research",
    "dilger-research-lda",
    "dilger-clinical",
    "uthoff",
    "huang",
    "jirapatnakul-logistic",
    "jirapatnakul-neighbours",
    "horsthemke",
]


@cache
def measure_sphere():
    scan = make_sphere(8)
    mask_segmentation = Segmentation(
        Volume(scan.voxels > -400, scan.grid).crop_to_foreground(), 1, 1
    )
    return measure_segmentation(
        scan, mask_segmentation, MeasurementSettings(load_models(), load_models().risk.features)
    )


def make_cohort(names, signal, count=120, seed=0):
    """Draw the features `names` at random. The first three carry `signal`."""
    segmentation = measure_sphere()
    generator, cohort = np.random.default_rng(seed), []
    for index in range(count):
        values = generator.normal(0, 1, len(names)) + signal * (index % 2) * (
            np.arange(len(names)) < 3
        )
        features = (
            segmentation.features
            | dict(zip(names, values, strict=True))
            | {SIZE_FEATURE: generator.uniform(5, 12)}
        )
        case = Case(f"n{index}", f"p{index}", None, (0, 0, 0), index % 2)
        cohort.append(CaseFeatures(case, segmentation.replace(features=features), {}))
    return cohort


def make_trainer(basis="ratings"):
    return RiskTrainer(basis, load_models().risk.characteristics_model)


def compute_auc(predictions):
    return statistics.estimate_auc(
        np.array([prediction.logit for prediction in predictions]),
        np.array([prediction.nodule.case.label for prediction in predictions]),
    )


@pytest.fixture(scope="module", params=RECIPE_NAMES)
def fitted_recipe(request):
    """A model, a held-out cohort, and the predictions of the model after a JSON round trip."""
    recipe = replace(RECIPES[request.param], features=RECIPES[request.param].features[:20])
    with pytest.MonkeyPatch.context() as patch:
        # Each member of "huang" has 5000 // FOLD_COUNT trees, and 50 of them suffice here.
        patch.setattr(classifiers, "FOLD_COUNT", 100)
        model = make_trainer().fit(recipe, make_cohort(recipe.features, 2))
    held_out = make_cohort(recipe.features, 2, 60, seed=1)
    return (
        model,
        held_out,
        predict_cohort(RiskModel.model_validate_json(model.model_dump_json()), held_out),
    )


def test_recipe_learns_signal(fitted_recipe):
    *_, predictions = fitted_recipe
    assert compute_auc(predictions).value > 0.85


def test_recipe_predicts_same_after_json_round_trip(fitted_recipe):
    model, held_out, predictions = fitted_recipe
    expected = [prediction.scored.risk for prediction in predict_cohort(model, held_out)]
    assert [prediction.scored.risk for prediction in predictions] == expected


def test_cross_validation_finds_no_signal_in_noise():
    recipe = replace(
        RECIPES["dilger-research-lda"], features=RECIPES["dilger-research-lda"].features[:300]
    )
    cohort = make_cohort(recipe.features, 0)
    predictions = [
        prediction
        for fold in range(FOLD_COUNT)
        for prediction in make_trainer().predict_fold(recipe, cohort, fold).values()
    ]
    assert len(predictions) == len(cohort)
    assert compute_auc(predictions).low < 0.5


@cache
def fit_and_predict(basis):
    """Return a model of label basis `basis`, the long axis of one nodule, and its prediction."""
    recipe = replace(RECIPES["jirapatnakul-logistic"], features=tuple(CATALOGUE)[:5])
    cohort = make_cohort(recipe.features, 1)
    model = make_trainer(basis).fit(recipe, cohort)
    return model, cohort[0].features[SIZE_FEATURE], predict_cohort(model, cohort[:1])[0]


for_each_basis = pytest.mark.parametrize("basis", ["ratings", "outcomes"])


def test_ratings_model_shifts_base_logit_by_half_its_residual():
    model, long_axis_mm, prediction = fit_and_predict("ratings")
    terms, size = (
        prediction.scored.risk_inputs.variables,
        np.clip(long_axis_mm, *model.domain.long_axis_mm),
    )
    residual = prediction.logit - build_base_inputs(size, terms, False) @ model.logit_by_inputs
    logit = load_models().outcome.predict_logits([terms])[0] + 0.5 * residual
    assert prediction.scored.risk.probability == pytest.approx(special.expit(logit), abs=3e-4)


def test_outcomes_model_reports_its_own_probability():
    *_, prediction = fit_and_predict("outcomes")
    expected = special.expit(prediction.logit)
    assert prediction.scored.risk.probability == pytest.approx(expected, abs=3e-4)


@for_each_basis
def test_model_interval_contains_probability(basis):
    risk = fit_and_predict(basis)[2].scored.risk
    assert risk.interval[0] < risk.probability < risk.interval[1]


@for_each_basis
def test_model_fits_own_thresholds_only_to_outcomes(basis):
    assert (fit_and_predict(basis)[0].thresholds == (0.01, 0.15)) == (basis == "ratings")


@for_each_basis
def test_model_probability_rises_with_growth(basis):
    model, _, prediction = fit_and_predict(basis)
    growth = [((ChangeTerms(growing=1),), make_reason("step_new"))]
    grown = estimate_risk(load_models().outcome, model, prediction.scored.risk_inputs, growth)
    assert grown.probability > prediction.scored.risk.probability
