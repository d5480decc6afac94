"""The report's plots, as SVG."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import special
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from cadcore.training.evaluation.detection import DEFAULT_THRESHOLD
from cadcore.training.evaluation.risk import SCORES, PredictionColumns

_STYLES = {
    "probability": ("#0b6e99", "-"),
    "logit": ("#009e73", "-."),
    "brock": ("#d55e00", "--"),
    "diameter": ("#555555", ":"),
}


def render_svg(figure: Figure) -> str:
    """Return `figure` as an <svg> element with no metadata."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def plot_risk_curves(columns: PredictionColumns) -> str:
    """Plot ROC, precision-recall and calibration for each score."""
    figure = Figure((12, 4), layout="constrained")
    roc, precision, calibration = figure.subplots(1, 3)
    for score, (colour, line) in _STYLES.items():
        values = getattr(columns, score)
        style = {"color": colour, "linestyle": line, "label": SCORES[score]}
        roc.plot(*roc_curve(columns.label, values)[:2], **style)
        precision.plot(*precision_recall_curve(columns.label, values)[1::-1], **style)
        if score != "diameter":
            probabilities = special.expit(values) if score == "logit" else values
            bins = int(np.clip(len(values) // 20, 2, 10))
            observed, predicted = calibration_curve(
                columns.label, probabilities, n_bins=bins, strategy="quantile"
            )
            calibration.plot(predicted, observed, marker="o", markersize=4, **style)
    calibration.plot([0, 1], [0, 1], color="#cccccc", zorder=0)
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    precision.set(title="Precision and recall", xlabel="Sensitivity", ylabel="PPV", ylim=(0, 1.02))
    calibration.set(
        title="Calibration", xlabel="Predicted probability", ylabel="Fraction labelled positive"
    )
    roc.legend(loc="lower right", frameon=False)
    for axes in (roc, precision, calibration):
        axes.spines[["top", "right"]].set_visible(False)
    return render_svg(figure)


def plot_froc(name: str, metrics: dict[str, Any]) -> str:
    """Plot the FROC curve of the group `name`."""
    figure = Figure((12, 3.5), layout="constrained")
    axes = figure.subplots(1, 2)
    axes[1].set_visible(False)
    thresholds, false_positive_rates, sensitivities = np.transpose(metrics["froc"])
    is_default = thresholds == DEFAULT_THRESHOLD
    axes[0].plot(false_positive_rates, sensitivities, color=_STYLES["probability"][0])
    axes[0].plot(
        false_positive_rates[is_default],
        sensitivities[is_default],
        "o",
        color="black",
        label="Default threshold",
    )
    unit = "litre" if metrics["false_a_scan"] is None else "scan"
    axes[0].set(
        title=f"FROC: {name.lower()}",
        xlabel=f"False positives per {unit}",
        ylabel="Sensitivity",
        ylim=(0, 1.02),
    )
    axes[0].legend(loc="lower right", frameon=False)
    axes[0].spines[["top", "right"]].set_visible(False)
    return render_svg(figure)
