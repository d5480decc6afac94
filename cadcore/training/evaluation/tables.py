"""Metrics as tables of text, for the terminal, the report and the model card."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cadcore.training.evaluation.risk import SCORES
from cadcore.training.statistics import Estimate

Metrics = dict[str, Any]


class ReportTable(NamedTuple):
    """A titled table with an optional footnote."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[Any, ...]]
    note: str = ""

    def to_markdown(self) -> str:
        """Return the table under a third-level heading."""
        lines = [self.header, ("-",) * len(self.header), *self.rows]
        table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        return "\n\n".join(part for part in (f"### {self.title}", table, self.note) if part)


def _format_number(value: float | Estimate | None, digits: int = 2) -> str:
    if isinstance(value, Estimate):
        return str(value)
    return "-" if value is None else f"{value:.{digits}f}"


def _format_percent(fraction: float | Estimate | None) -> str:
    if isinstance(fraction, Estimate):
        return f"{fraction.value:.1%} ({fraction.low:.1%} to {fraction.high:.1%})"
    return "-" if fraction is None else f"{fraction:.1%}"


def _format_p_value(p: float) -> str:
    return "under 0.001" if p < 0.001 else f"{p:.3f}"


def build_report_tables(metrics: Metrics, brief: bool = False) -> Iterator[ReportTable]:
    """Yield a table for each kind of metric present. `brief` omits the secondary risk tables."""
    risk = metrics.get("risk") or {}
    for key, scope in (("all", ""), ("without_calcified", ", without calcified nodules")):
        if risk.get(key):
            risk_tables = list(_build_risk_tables(risk[key], scope))
            yield from risk_tables[: 1 if scope else 2] if brief else risk_tables
    if risk.get("all") and risk["beside_brock"]:
        rows = [
            (
                name,
                group["nodules"],
                _format_percent(group["mean_probability"]),
                _format_percent(group["mean_brock"]),
            )
            for name, group in risk["beside_brock"].items()
        ]
        yield ReportTable(
            "Mean probability by size", ("Mean diameter", "Nodules", "Reported", "Brock"), rows
        )
    if metrics.get("radiologists_auc"):
        yield ReportTable(
            "The radiologists",
            ("Score", "AUC"),
            [("Mean malignancy rating", metrics["radiologists_auc"])],
        )
    if metrics.get("ratings"):
        yield _build_rating_table(metrics["ratings"])
    if metrics.get("outlines"):
        yield from _build_segmentation_tables(metrics["outlines"])
    if metrics.get("finder"):
        yield ReportTable(
            "Detection",
            (
                "",
                "Images",
                "Nodules",
                "Sensitivity",
                "False positives per scan",
                "False positives per litre",
            ),
            [
                (
                    name,
                    group["images"] or "-",
                    group["nodules"],
                    _format_percent(group["sensitivity"]),
                    _format_number(group["false_a_scan"]),
                    _format_number(group["false_a_litre"]),
                )
                for name, group in metrics["finder"].items()
            ],
            "Patients held out from the detector; nodules of 5 mm or more with three or more readers. "
            "Crops lack the hilum and mediastinum, so they understate false positives.",
        )
    for key, title in (("recipes", "Recipes"), ("bands", "Band study")):
        if metrics.get(key):
            yield _build_comparison_table(title, metrics[key])


def _build_risk_tables(metrics: Metrics, scope: str) -> Iterator[ReportTable]:
    yield ReportTable(
        f"Discrimination{scope}",
        ("Score", "AUC", "AUC on size-matched pairs", "Average precision", "p against size"),
        [
            (
                SCORES[name],
                score["auc"],
                _format_number(score["size_matched_auc"]),
                _format_number(score["average_precision"], 3),
                "-" if name == "diameter" else _format_p_value(score["p_against_size"]),
            )
            for name, score in metrics["scores"].items()
        ],
        f"{metrics['nodules']} nodules of {metrics['patients']} patients, {metrics['positive']} of them positive. "
        f"Reported probability against Brock: p {_format_p_value(metrics['p_against_brock'])} (DeLong).",
    )
    triage, binary = metrics["three_classes"], metrics["two_classes"]
    yield ReportTable(
        f"Three classes{scope}",
        ("Class", "Negative", "Positive"),
        [(f"`{name}`", n["negative"], n["positive"]) for name, n in triage["counts"].items()],
        f"Low or high risk: {_format_percent(triage['decided'])}. "
        f"Positives called low risk: {_format_percent(triage['positives_called_low'])}. "
        f"Negatives called high risk: {_format_percent(triage['negatives_called_high'])}. "
        "Of those that Fleischner would follow, spared an indeterminate wait: "
        f"{_format_percent(triage['fleischner_follow_up_spared'])}.",
    )
    yield ReportTable(
        f"Two classes{scope}",
        ("Threshold", "Sensitivity", "Specificity", "PPV", "NPV"),
        [
            (name, *map(_format_percent, binary[key].values()))
            for key, name in (("model", "The recipe's own"), ("size", "Best diameter"))
        ],
        f"McNemar p {_format_p_value(binary['mcnemar_p'])}. PPV and NPV hold only at this cohort's share of positives.",
    )
    yield ReportTable(
        f"Subgroups{scope}",
        ("Group", "Nodules", "Positive", "AUC", "Diameter alone"),
        [
            (
                name,
                group["nodules"],
                group["positive"],
                _format_number(group["auc"]),
                _format_number(group["size_auc"]),
            )
            for name, group in metrics["subgroups"].items()
        ],
    )


def _build_rating_table(ratings: Metrics) -> ReportTable:
    def format_consensus(rates: Metrics | None) -> str:
        return f"{rates['accuracy']:.0%} / {rates['majority_rate']:.0%}" if rates else "-"

    return ReportTable(
        "Type and characteristics",
        (
            "",
            "Accuracy",
            "Majority rate",
            "Kappa",
            "Linear kappa",
            "Readers' kappa",
            "Two agree",
            "Three agree",
        ),
        [
            (
                name.capitalize(),
                *(_format_percent(agreement[key]) for key in ("accuracy", "majority_rate")),
                *(
                    _format_number(agreement[key])
                    for key in ("kappa", "linear_kappa", "readers_kappa")
                ),
                *(format_consensus(agreement.get(f"where_{n}_agree")) for n in (2, 3)),
            )
            for name, agreement in ratings.items()
        ],
        f"Against the median rating of {ratings['type']['nodules']} nodules. Kappa has quadratic weights; the "
        "readers' is each against the others. The last two columns are accuracy / majority rate where "
        "that many readers agree.",
    )


def _build_segmentation_tables(metrics: Metrics) -> Iterator[ReportTable]:
    yield ReportTable(
        "Segmentation",
        (
            "Group",
            "Nodules",
            "Dice",
            "Below 0.5",
            "Volume error",
            "Between seeds",
            "Diameter within 1 mm",
            "Readers' Dice",
            "Readers' error",
        ),
        [
            (
                name,
                group["nodules"],
                _format_number(group["dice"], 3),
                *(
                    _format_percent(group[key])
                    for key in (
                        "share_below_half",
                        "volume_error",
                        "spread_between_clicks",
                        "diameter_within_1_mm",
                    )
                ),
                _format_number(group["readers_dice"], 3),
                _format_percent(group["readers_volume_error"]),
            )
            for name, group in metrics["groups"].items()
        ],
        "Patients held out from the segmenter; three seed points over the inner half of each nodule. Errors and "
        "ranges between seeds are medians. Each reader is compared with the others' consensus. "
        "The mean diameter is compared with the mean of the readers' on their axial slices. "
        f"Seeds that were rejected, counted as Dice 0: {_format_percent(metrics['clicks_without_outline'])}.",
    )
    yield ReportTable(
        "Segmentation confidence",
        ("Confidence", "Seeds", "Mean confidence", "Mean Dice"),
        [
            (
                name,
                group["clicks"],
                _format_number(group["confidence"]),
                _format_number(group["dice"]),
            )
            for name, group in metrics["by_confidence"].items()
        ],
        f"Rank correlation with Dice: {metrics['confidence_rank_correlation']:.2f}.",
    )


def _build_comparison_table(title: str, entries: Metrics) -> ReportTable:
    return ReportTable(
        title,
        ("", "AUC", "Size-matched", "Without calcified", "Size-matched, without calcified", "p"),
        [
            (
                name,
                entry["auc"],
                _format_number(entry["size_matched_auc"]),
                _format_number(entry["uncalcified_auc"]),
                _format_number(entry["uncalcified_matched_auc"]),
                _format_p_value(entry["p"]) if entry["p"] < 1 else "-",
            )
            for name, entry in entries.items()
        ],
        "Each model's own score, without Brock. p is DeLong's, against the first row.",
    )
