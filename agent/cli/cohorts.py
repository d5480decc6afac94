"""Commands that work on a cohort table."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from agent.cli.common import ModelOption, OutputDirectoryOption, print_table, to_printable
from agent.runtime.pluralize import format_count
from cadcore.errors import InputError

app = typer.Typer()

CohortArgument = Annotated[
    Path, typer.Argument(help="A table with nodule_id, patient_id, image, x, y and z.")
]
OutputFileOption = Annotated[Path, typer.Option("--out", help="The CSV file to write.")]
UseMasksOption = Annotated[
    bool, typer.Option("--use-masks", help="Use the `mask` column and do not segment.")
]
WorkersOption = Annotated[
    int | None, typer.Option("--workers", min=1, help="Worker processes; by default one per core.")
]
_MAX_ERRORS_SHOWN = 30


class LabelsChoice(StrEnum):
    """The values of --labels."""

    ratings = "ratings"
    outcomes = "outcomes"


def _report_rows(success_count: int, errors: dict[str, str], output_path: Path) -> None:
    _report_nodule_errors(errors)
    if not success_count:
        raise InputError(f"no row could be analysed; the reasons are also in {output_path}")
    typer.echo(
        f"Wrote {format_count(success_count, 'nodule')} to {output_path}"
        + (f"; {len(errors)} more had an error." if errors else ".")
    )


def _report_nodule_errors(errors: dict[str, str]) -> None:
    _report_errors([f"{name}: {error}" for name, error in errors.items()])


def _report_errors(errors: list[str]) -> None:
    for error in errors[:_MAX_ERRORS_SHOWN]:
        typer.echo(to_printable(error), err=True)
    if len(errors) > _MAX_ERRORS_SHOWN:
        typer.echo(f"and {len(errors) - _MAX_ERRORS_SHOWN} more", err=True)


def _print_metrics(metrics: dict[str, Any]) -> None:
    from cadcore.training.evaluation.tables import build_report_tables

    typer.echo(metrics["method"])
    _print_tables(build_report_tables(metrics, brief=True))


def _print_tables(tables: Iterable[Any]) -> None:
    for table in tables:
        typer.echo(f"\n{table.title}")
        print_table(table.header, table.rows)
        if table.note:
            typer.echo(table.note)


@app.command("score")
def score_cohort(
    cohort: CohortArgument,
    output_path: OutputFileOption,
    mask_directory: Annotated[
        Path | None, typer.Option("--masks", help="A directory for each nodule's mask.")
    ] = None,
    model_directory: ModelOption = None,
    use_masks: UseMasksOption = False,
    worker_count: WorkersOption = None,
    force: Annotated[
        bool, typer.Option("--insist", help="Also score points that seem to be no nodule.")
    ] = False,
) -> None:
    """Measure and score each nodule of a cohort."""
    from agent.cohorts import scoring

    _report_rows(
        *scoring.score_cohort(
            cohort, output_path, mask_directory, model_directory, use_masks, worker_count, force
        ),
        output_path,
    )


@app.command("risk")
def score_risk_table(
    table: Annotated[
        Path, typer.Argument(help="A row for each nodule, with exam_id and long_axis_mm.")
    ],
    output_path: OutputFileOption,
) -> None:
    """Give reported nodules and their examinations a probability, with no images."""
    from agent.cohorts import tabular_risk

    success_count, errors = tabular_risk.score_risk_table(table, output_path)
    _report_errors(list(errors.values()))
    if not success_count:
        raise InputError(f"no row could be read; the reasons are also in {output_path}")
    typer.echo(
        f"Wrote probabilities for {format_count(success_count, 'nodule')} to {output_path}. They are of a lung cancer "
        "diagnosis within two years, in a screening population."
    )


@app.command("features")
def export_features(
    cohort: CohortArgument,
    output_path: OutputFileOption,
    use_masks: UseMasksOption = False,
    worker_count: WorkersOption = None,
) -> None:
    """Export every feature of each nodule of a cohort."""
    from agent.cohorts import scoring

    _report_rows(
        *scoring.export_features(cohort, output_path, use_masks, worker_count), output_path
    )


@app.command("train")
def train_risk_model(
    cohort: CohortArgument,
    output_directory: OutputDirectoryOption,
    recipe: Annotated[
        str, typer.Option(help="The recipe; a wrong name lists them all.")
    ] = "perinode",
    labels: Annotated[
        LabelsChoice, typer.Option(help="What the `label` column records.")
    ] = LabelsChoice.ratings,
    recalibrate: Annotated[
        bool,
        typer.Option("--recalibrate", help="Keep the shipped scores; refit their calibration."),
    ] = False,
    credit: Annotated[str, typer.Option(help="The data's source, for the model card.")] = "",
    steps: Annotated[
        int, typer.Option(min=1, help="Steps for each fit of the recipe `network`.")
    ] = 600,
    use_masks: UseMasksOption = False,
    worker_count: WorkersOption = None,
) -> None:
    """Train a malignancy model, and write it with its card."""
    from agent.cohorts import training
    from agent.cohorts.batch import BatchRunner

    runner = BatchRunner(worker_count)
    try:
        metrics = training.train_risk_model(
            cohort,
            output_directory,
            recipe,
            labels.value,
            use_masks,
            recalibrate,
            credit,
            runner,
            steps,
            _report_step,
        )
    finally:
        _report_nodule_errors(runner.errors)
    _print_metrics(metrics)
    typer.echo(f"\nWrote the model and its card to {output_directory}.")


@app.command("evaluate")
def evaluate_model(
    cohort: CohortArgument,
    output_directory: OutputDirectoryOption,
    model_directory: ModelOption = None,
    all_recipes: Annotated[
        bool, typer.Option("--all-recipes", help="Also compare all recipes and bands.")
    ] = False,
    evaluate_detector: Annotated[
        bool, typer.Option("--finder/--no-finder", help="Also evaluate the detector.")
    ] = True,
    card: Annotated[
        Path | None, typer.Option(exists=True, help="A model card to add the figures to.")
    ] = None,
    use_masks: UseMasksOption = False,
    worker_count: WorkersOption = None,
) -> None:
    """Evaluate a model on a cohort, and write an HTML report and its metrics as JSON."""
    from agent.cohorts import evaluate
    from agent.cohorts.batch import BatchRunner

    runner = BatchRunner(worker_count)
    metrics = evaluate.evaluate_model(
        cohort,
        output_directory,
        model_directory,
        use_masks,
        all_recipes,
        evaluate_detector,
        card,
        runner,
    )
    _report_nodule_errors(runner.errors)
    _print_metrics(metrics)
    typer.echo(
        f"\nWrote {output_directory / 'report.html'} and {output_directory / 'figures.json'}."
    )


@app.command("train-outcomes")
def train_outcomes(
    table: Annotated[Path, typer.Argument(help="NLST's reported nodules, with their outcomes.")],
    output_directory: OutputDirectoryOption,
    card: Annotated[
        Path | None, typer.Option(exists=True, help="A model card to add the figures to.")
    ] = None,
    credit: Annotated[str, typer.Option(help="The data's source, for the model card.")] = "",
    cohort_fraction: Annotated[
        float,
        typer.Option(
            "--share", min=0.01, max=1, help="The fraction of the trial's people in the table."
        ),
    ] = 1.0,
) -> None:
    """Fit the outcome model, which is the base of every probability, and cross-validate it."""
    from agent.cohorts import outcomes

    _print_tables(outcomes.train_outcomes(table, output_directory, card, credit, cohort_fraction))
    typer.echo(f"\nWrote the outcome model to {output_directory}.")


@app.command("evaluate-risk")
def evaluate_risk(
    table: Annotated[
        Path, typer.Argument(help="A table for `risk`, with patient_id and each nodule's cancer.")
    ],
    card: Annotated[
        Path | None, typer.Option(exists=True, help="A model card to add the figures to.")
    ] = None,
    credit: Annotated[str, typer.Option(help="The data's source, for the model card.")] = "",
) -> None:
    """Evaluate the probabilities of `risk` against outcomes. Nothing is fitted."""
    from agent.cohorts import risk_evaluation

    _print_tables(risk_evaluation.evaluate_risk(table, card, credit))


def _report_step(step: int, loss: float) -> None:
    if step % 100 == 0:
        typer.echo(f"Step {step}: loss {loss:.3f}")


@app.command("train-segmenter")
def train_segmenter(
    cohort: CohortArgument,
    output_directory: OutputDirectoryOption,
    steps: int = 7000,
    seed: int = 0,
) -> None:
    """Train the segmentation network on a cohort with masks. Needs the `training` extra."""
    from agent.cohorts import networks

    networks.train_segmenter(cohort, output_directory, steps, seed, _report_step)
    typer.echo(
        f"Wrote the segmenter to {output_directory}. Train a malignancy model into the same directory next."
    )


@app.command("train-clicks")
def train_nodule_classifier(
    cohort: CohortArgument,
    output_directory: OutputDirectoryOption,
    scan_paths: Annotated[
        list[Path] | None,
        typer.Option("--scan", help="A full scan to sample vessels from, named for its patient."),
    ] = None,
    steps: int = 6000,
    seed: int = 0,
) -> None:
    """Train the nodule classifier, which rejects vessels. Needs the `training` extra."""
    from agent.cohorts import networks

    networks.train_nodule_classifier(
        cohort, scan_paths or [], output_directory, steps, seed, _report_step
    )
    typer.echo(f"Wrote the nodule classifier to {output_directory}.")


@app.command("train-finder")
def train_detector(
    cohort: CohortArgument,
    output_directory: OutputDirectoryOption,
    scans: Annotated[
        Path | None, typer.Option(help="A cohort table with every nodule of some full scans.")
    ] = None,
    excluded_patients: Annotated[
        list[str] | None,
        typer.Option("--leave-out", help="A patient to hold out, for cross-validation."),
    ] = None,
    classifier_only: Annotated[
        bool,
        typer.Option("--only-judge", help="Train only the candidate classifier."),
    ] = False,
    steps: int = 3000,
    seed: int = 0,
) -> None:
    """Train the detector, on a GPU if there is one. Needs the `training` extra."""
    from agent.cohorts import networks

    networks.train_detector(
        cohort,
        scans,
        excluded_patients or (),
        output_directory,
        steps,
        seed,
        _report_step,
        classifier_only,
    )
    typer.echo(f"Wrote the detector to {output_directory}.")
