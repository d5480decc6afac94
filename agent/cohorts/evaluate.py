"""`perinode evaluate`: a report on a model, from held-out patients or nested cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.cohorts.batch import BatchRunner
from agent.cohorts.images import load_image
from agent.cohorts.patient_lists import PatientList
from agent.cohorts.table import read_cohort
from agent.cohorts.training import (
    NESTED_CV_METHOD,
    create_trainer,
    describe_mask_source,
    extract_recipe_features,
)
from cadcore.errors import InputError
from cadcore.models import load_models
from cadcore.training.cases import Case, CaseFeatures, FeatureExtractor
from cadcore.training.evaluation.comparison import compare_recipes
from cadcore.training.evaluation.detection import DetectionEvaluator, compute_detection_metrics
from cadcore.training.evaluation.report import add_to_card, compute_metrics, write_report
from cadcore.training.evaluation.segmentation import (
    SegmentationEvaluator,
    compute_segmentation_metrics,
)
from cadcore.training.evaluation.tables import Metrics
from cadcore.training.folds import FOLD_COUNT, hash_patient_id
from cadcore.training.recipes import BAND_STUDY, NETWORK_RECIPE, RECIPES, get_recipe
from cadcore.training.risk_trainer import Prediction, RiskTrainer, check_cohort_size, predict_cohort

_COMPARED_RECIPES = {
    recipe.name: recipe
    for recipe in (*RECIPES.values(), *BAND_STUDY)
    if recipe.name != "perinode-history"
}


@dataclass(frozen=True)
class _FoldComparison:
    """Predicts one fold with each of `recipes`."""

    trainer: RiskTrainer
    recipes: Sequence[str]
    cohort: Sequence[CaseFeatures]

    def __call__(self, fold: int) -> dict[str, dict[int, Prediction]]:
        first, *other_recipes = (
            _COMPARED_RECIPES.get(name) or get_recipe(name) for name in self.recipes
        )
        predictions = self.trainer.predict_fold(first, self.cohort, fold)
        rescored = {
            recipe.name: self.trainer.recompute_logits(recipe, self.cohort, predictions)
            for recipe in other_recipes
        }
        return {first.name: predictions, **rescored}


def evaluate_model(
    cohort_path: Path,
    output_directory: Path,
    model_directory: Path | None,
    use_masks: bool,
    all_recipes: bool,
    evaluate_detector: bool,
    card_path: Path | None,
    runner: BatchRunner,
) -> Metrics:
    """Write report.html and figures.json to `output_directory`, and return the metrics.

    `all_recipes` also compares every recipe and band. With `card_path`, the metrics are added to
    that model card.
    """
    cases, row_errors = read_cohort(cohort_path)
    runner.errors |= row_errors
    predictions, method, comparisons = _predict_cohort(
        cases, model_directory, use_masks, all_recipes, runner
    )
    if not predictions:
        raise InputError(
            f"no row could be analysed: {next(iter(runner.errors.values()), 'the cohort is empty')}"
        )
    metrics = (
        compute_metrics(
            predictions, f"{method} {describe_mask_source(cases, model_directory, use_masks)}"
        )
        | comparisons
    )
    metrics["failed"] = dict(runner.errors)
    segmenter_patients = PatientList(load_models(model_directory).segmenter_patients)
    held_out = [
        case for case in cases if hash_patient_id(case.patient_id) not in segmenter_patients
    ]
    if not use_masks:
        cases_with_masks = [case for case in held_out if case.mask and case.has_enough_readers]
        metrics["outlines"] = compute_segmentation_metrics(
            list(
                runner.map_cases(
                    SegmentationEvaluator(load_image, model_directory),
                    cases_with_masks,
                    "Segmenting",
                )
            )
        )
    if evaluate_detector:
        by_image: dict[Path, list[Case]] = {}
        detector_patients = PatientList(load_models(model_directory).detector_patients)
        for case in (
            case for case in held_out if hash_patient_id(case.patient_id) not in detector_patients
        ):
            by_image.setdefault(case.image, []).append(case)
        detection_results = runner.map(
            DetectionEvaluator(load_image, model_directory), list(by_image.values()), "Detecting"
        )
        metrics["finder"] = compute_detection_metrics(
            [result for result in detection_results if not isinstance(result, InputError)]
        )
    write_report(metrics, predictions, output_directory)
    if card_path:
        # A card already holds the cross-validation on its own training cohort.
        risk_keys = () if NESTED_CV_METHOD in method else ("risk", "radiologists_auc")
        add_to_card(
            card_path,
            f"On `{cohort_path.parent.name}/{cohort_path.name}`",
            metrics,
            (*risk_keys, "outlines", "finder", "recipes", "bands"),
        )
    return metrics


def _predict_cohort(
    cases: Sequence[Case],
    model_directory: Path | None,
    use_masks: bool,
    all_recipes: bool,
    runner: BatchRunner,
) -> tuple[list[Prediction], str, Metrics]:
    """Return the predictions, a description of the method, and any comparison of recipes."""
    model = load_models(model_directory).risk
    training_patients = PatientList(model.patients)
    held_out = [case for case in cases if hash_patient_id(case.patient_id) not in training_patients]
    # Refitting a network takes long, and `train` has already cross-validated it.
    is_network = model.recipe == NETWORK_RECIPE.name
    if is_network and all_recipes:
        raise InputError(f"--all-recipes cannot refit the recipe `{model.recipe}`; omit --model")
    if not all_recipes and (len(held_out) == len(cases) or is_network or not _can_refit(cases)):
        extractor = FeatureExtractor(load_image, model.features, model_directory, use_masks)
        method = f"The frozen model `{model.recipe}`, on held-out patients."
        if not training_patients.is_readable:
            method += (
                " Without the model's key, an overlap with its training patients is not detected."
            )
        if not held_out:
            held_out = list(cases)
            method = "These patients trained the model, so the risk metrics are optimistic."
        elif len(held_out) < len(cases):
            method += (
                f" {len(cases) - len(held_out)} nodules of its training patients are left out."
            )
        return (
            predict_cohort(model, list(runner.map_cases(extractor, held_out, "Measuring"))),
            method,
            {},
        )
    check_cohort_size(cases)
    names = list(dict.fromkeys([model.recipe, *(_COMPARED_RECIPES if all_recipes else ())]))
    case_features = extract_recipe_features(
        [_COMPARED_RECIPES.get(name) or get_recipe(name) for name in names],
        cases,
        runner,
        model_directory,
        use_masks,
    )
    comparison = _FoldComparison(create_trainer(cases, model.label_basis), names, case_features)
    folds = [
        fold
        for fold in runner.map(comparison, range(FOLD_COUNT), "Refitting", is_expensive=True)
        if isinstance(fold, dict)
    ]
    runs = {
        name: [prediction for fold in folds for prediction in fold[name].values()] for name in names
    }
    comparisons = {}
    if all_recipes:
        comparisons["recipes"] = compare_recipes(
            {name: runs[name] for name in names if name in RECIPES}, baselines=True
        )
        comparisons["bands"] = compare_recipes(
            {recipe.name: runs[recipe.name] for recipe in BAND_STUDY}, baselines=False
        )
    return runs[model.recipe], f"The recipe `{model.recipe}`. {NESTED_CV_METHOD}", comparisons


def _can_refit(cases: Sequence[Case]) -> bool:
    try:
        check_cohort_size(cases)
    except InputError:
        return False
    return True
