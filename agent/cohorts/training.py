"""`perinode train`: a model directory from a labelled cohort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path

from agent.cohorts.batch import BatchRunner
from agent.cohorts.images import load_image
from agent.cohorts.patient_lists import PatientList, encode_patient_list
from agent.cohorts.table import read_cohort
from agent.runtime.atomic_files import write_durably
from cadcore.errors import InputError
from cadcore.findings import LabelBasis
from cadcore.models import RISK_FILE, SEGMENTER_FILE, SHIPPED_MODEL_DIRECTORY, load_models
from cadcore.risk.characteristics import CHARACTERISTICS
from cadcore.risk.model import OUTCOME_NETWORK_FEATURE, SIZE_FEATURE, RiskModel
from cadcore.training.cases import Case, CaseFeatures, FeatureExtractor
from cadcore.training.evaluation.report import compute_metrics, render_model_card
from cadcore.training.evaluation.tables import Metrics
from cadcore.training.folds import FOLD_COUNT, hash_patient_id
from cadcore.training.rating import CHARACTERISTICS_FEATURES
from cadcore.training.recipes import NETWORK_RECIPE, Recipe, get_recipe
from cadcore.training.risk_trainer import Prediction, RiskTrainer, check_cohort_size

NESTED_CV_METHOD = (
    "Nested cross-validation in five folds by patient: scaling, selection, calibration, "
    "thresholds, type and characteristics are refitted in each."
)


def require_training_extra() -> None:
    """Raise InputError unless the packages that train a network are installed."""
    if not all(map(util.find_spec, ("torch", "onnx"))):
        raise InputError("training a network needs the `training` extra")


def extract_recipe_features(
    recipes: Sequence[Recipe],
    cases: Sequence[Case],
    runner: BatchRunner,
    model_directory: Path | None = None,
    use_masks: bool = False,
) -> list[CaseFeatures]:
    """Compute each feature that any of `recipes` needs."""
    names = {
        SIZE_FEATURE,
        *CHARACTERISTICS_FEATURES,
        *(name for recipe in recipes for name in recipe.features),
    } - {OUTCOME_NETWORK_FEATURE}
    reader_feature_names = {
        name for recipe in recipes if recipe.per_reader for name in recipe.features
    }
    extractor = FeatureExtractor(
        load_image, sorted(names), model_directory, use_masks, sorted(reader_feature_names)
    )
    return list(runner.map_cases(extractor, cases, "Measuring"))


def create_trainer(cases: Sequence[Case], basis: LabelBasis) -> RiskTrainer:
    """Create a trainer, with the shipped characteristics model if `cases` lack ratings."""
    has_ratings = all(name in case.ratings for case in cases for name in CHARACTERISTICS)
    return RiskTrainer(basis, None if has_ratings else load_models().risk.characteristics_model)


@dataclass(frozen=True)
class _FoldFit:
    """One outer fold's predictions, or with no fold the model of the whole cohort."""

    trainer: RiskTrainer
    recipe: str
    cohort: Sequence[CaseFeatures]
    base: RiskModel | None

    def __call__(self, fold: int | None) -> RiskModel | dict[int, Prediction]:
        recipe = get_recipe(self.recipe)
        if fold is None:
            return self.trainer.fit(recipe, self.cohort, self.base)
        return self.trainer.predict_fold(recipe, self.cohort, fold, self.base)


def _fit_with_folds(fit: _FoldFit, runner: BatchRunner) -> tuple[RiskModel, list[Prediction]]:
    model, *folds = runner.map(fit, [None, *range(FOLD_COUNT)], "Fitting", is_expensive=True)
    if not isinstance(model, RiskModel):
        raise InputError(str(model))
    return model, [
        prediction for fold in folds if isinstance(fold, dict) for prediction in fold.values()
    ]


def describe_mask_source(
    cases: Sequence[Case], model_directory: Path | None, use_masks: bool
) -> str:
    """Return a sentence on where the masks came from, and on overlap with the segmenter's data."""
    if use_masks:
        return "Masks are the cohort's own."
    segmenter_patients = PatientList(load_models(model_directory).segmenter_patients)
    overlap_count = sum(hash_patient_id(case.patient_id) in segmenter_patients for case in cases)
    source = "Masks come from the seed point alone through the segmenter"
    if not overlap_count:
        return f"{source}."
    return (
        f"{source}, which was trained on the masks, but not the ratings, "
        f"of {overlap_count} of the {len(cases)} nodules."
    )


def train_risk_model(
    cohort_path: Path,
    output_directory: Path,
    recipe_name: str,
    labels: LabelBasis,
    use_masks: bool,
    recalibrate: bool,
    credit: str,
    runner: BatchRunner,
    steps: int,
    report_progress: Callable[[int, float], None],
) -> Metrics:
    """Write the model and its card, and return its cross-validated metrics.

    With `recalibrate`, the shipped model's scores are kept and only their calibration is fitted.
    Only the recipe that fine-tunes the network uses `steps` and `report_progress`.
    """
    base = load_models().risk if recalibrate else None
    selected_recipe = get_recipe(base.recipe if base else recipe_name)
    if selected_recipe is NETWORK_RECIPE:
        require_training_extra()
    cases, row_errors = read_cohort(cohort_path, labelled=True)
    if row_errors:
        name, error = next(iter(row_errors.items()))
        raise InputError(
            f"{cohort_path}: {len(row_errors)} rows cannot be read, first {name}: {error}"
        )
    check_cohort_size(cases)
    # At inference, this model runs with any segmenter that was trained into the same directory.
    model_directory = (
        output_directory
        if output_directory != SHIPPED_MODEL_DIRECTORY
        and (output_directory / SEGMENTER_FILE).exists()
        else None
    )
    case_features = extract_recipe_features(
        [selected_recipe], cases, runner, model_directory, use_masks
    )
    check_cohort_size([nodule.case for nodule in case_features])
    trainer = create_trainer(cases, labels)
    if selected_recipe is NETWORK_RECIPE:
        from agent.cohorts.fine_tuning import fit_network_recipe

        model, predictions = fit_network_recipe(
            trainer, case_features, output_directory, steps, report_progress
        )
    else:
        fit = _FoldFit(trainer, selected_recipe.name, case_features, base)
        model, predictions = _fit_with_folds(fit, runner)
    metrics = compute_metrics(
        predictions, f"{NESTED_CV_METHOD} {describe_mask_source(cases, model_directory, use_masks)}"
    )
    patient_count = len({nodule.case.patient_id for nodule in case_features})
    output_directory.mkdir(parents=True, exist_ok=True)
    model = model.replace(patients=encode_patient_list(model.patients, output_directory))
    write_durably(output_directory / RISK_FILE, model.model_dump_json().encode())
    (output_directory / RISK_FILE).chmod(0o644)
    (output_directory / "card.md").write_text(
        render_model_card(model, metrics, len(case_features), patient_count, credit),
        encoding="utf-8",
    )
    return metrics
