"""Writes the evaluation report and the model card."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cadcore.findings import NOTICE
from cadcore.risk.model import RiskModel
from cadcore.training import statistics
from cadcore.training.evaluation.plots import plot_froc, plot_risk_curves
from cadcore.training.evaluation.ratings import compute_rating_metrics
from cadcore.training.evaluation.risk import compute_risk_metrics, select_evaluable_columns
from cadcore.training.evaluation.tables import Metrics, build_report_tables
from cadcore.training.risk_trainer import Prediction

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cadcore.training"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def compute_metrics(predictions: Sequence[Prediction], method: str) -> Metrics:
    """Return the risk and rating metrics of `predictions`. `method` describes the validation."""
    metrics: Metrics = {
        "method": method,
        "risk": compute_risk_metrics(predictions),
        "ratings": compute_rating_metrics(predictions),
    }
    cases = [
        prediction.nodule.case
        for prediction in predictions
        if prediction.nodule.case.label is not None
    ]
    if len({case.label for case in cases}) == 2 and all(
        "malignancy" in case.ratings for case in cases
    ):
        mean_ratings = np.array([np.mean(case.ratings["malignancy"]) for case in cases])
        labels = np.array([case.label for case in cases])
        # Where the label is the rating itself, the radiologists are right by definition.
        medians = np.array([np.median(case.ratings["malignancy"]) for case in cases])
        if ((medians > 3) != labels).any() and np.bincount(labels).min() > 1:
            metrics["radiologists_auc"] = statistics.estimate_auc(mean_ratings, labels)
    return metrics


def _to_json_value(value: Any) -> Any:
    if isinstance(value, statistics.Estimate):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _to_json_value(part) for key, part in value.items()}
    return None if isinstance(value, float) and np.isnan(value) else value


def write_report(
    metrics: Metrics, predictions: Sequence[Prediction], output_directory: Path
) -> None:
    """Write report.html and figures.json."""
    columns = select_evaluable_columns(predictions)
    plots = [plot_risk_curves(columns)] if columns.has_both_classes else []
    plots += [
        plot_froc(name, part) for name, part in metrics.get("finder", {}).items() if part["froc"]
    ]
    nodules = [
        {
            "nodule_id": prediction.nodule.case.nodule_id,
            "label": prediction.nodule.case.label,
            "mean_diameter_mm": prediction.scored.size.mean_diameter_mm,
            "probability": prediction.scored.risk.probability,
            "triage": prediction.classification.triage,
            "lung_rads": prediction.classification.lung_rads,
        }
        for prediction in predictions
    ]
    false_negatives = [
        nodule for nodule in nodules if nodule["label"] == 1 and nodule["triage"] == "low_risk"
    ]
    page = _TEMPLATES.get_template("report.html").render(
        metrics=metrics,
        tables=build_report_tables(metrics),
        plots=plots,
        false_negatives=false_negatives,
        notice=NOTICE,
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "report.html").write_text(page, encoding="utf-8")
    (output_directory / "figures.json").write_text(
        json.dumps(_to_json_value(metrics) | {"nodules": nodules}, indent=1) + "\n"
    )


def render_model_card(
    model: RiskModel, metrics: Metrics, nodule_count: int, patient_count: int, credit: str
) -> str:
    """Return the model card as Markdown. `credit` names the source of the training data."""
    return _TEMPLATES.get_template("card.md").render(
        model=model,
        metrics=metrics,
        tables=[table.to_markdown() for table in build_report_tables(metrics, brief=True)],
        nodule_count=nodule_count,
        patient_count=patient_count,
        credit=credit,
        notice=NOTICE,
    )


def add_to_card(card_path: Path, title: str, metrics: Metrics, keys: Sequence[str]) -> None:
    """Write the metrics under `keys` as the section `title` of a model card."""
    selected = {key: metrics[key] for key in keys if key in metrics}
    method = [metrics["method"]] if selected.get("risk", {}).get("all") else []
    write_card_section(
        card_path,
        title,
        [*method, *(table.to_markdown() for table in build_report_tables(selected, brief=True))],
    )


def write_card_section(
    card_path: Path, title: str, parts: Sequence[str], first: bool = False
) -> None:
    """Replace the section `title` of a model card, placing it last, or first with `first`."""
    head, *sections = re.split(r"\n+(?=## )", card_path.read_text(encoding="utf-8").strip())
    retained = [section for section in sections if not section.startswith(f"## {title}\n")]
    retained.insert(0 if first else len(retained), "\n\n".join([f"## {title}", *parts]))
    card_path.write_text("\n\n".join([head, *retained]) + "\n", encoding="utf-8")
