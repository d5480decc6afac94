"""`evaluate-risk`: the probabilities of `risk` against each nodule's outcome."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from agent.cohorts.tabular_risk import REQUIRED_RISK_COLUMNS, score_rows
from agent.cohorts.volumetry import PRIOR_VOLUME_COLUMN
from agent.tabular.reader import read_table_file
from agent.tabular.rows import Row
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.training.evaluation.report import write_card_section
from cadcore.training.evaluation.tables import ReportTable
from cadcore.training.statistics import RESAMPLE_COUNT, estimate_bootstrap_auc

_METHOD = (
    "`perinode risk` on the table's sizes, volumes and risk factors, with no pixels. Nothing was "
    "fitted to this table. Each row is one observation of a nodule, with that nodule's outcome. "
    f"Brackets hold 95% intervals from {RESAMPLE_COUNT:,} resamples of patients."
)
# Each is compared with `risk` if every row has it.
_REFERENCE_COLUMNS = {"volume_mm3": "Volume alone", "network_probability": "The published network"}


def evaluate_risk(
    table_path: Path, card_path: Path | None = None, credit: str = ""
) -> list[ReportTable]:
    """Return the metrics of `risk` on a table, and write them to `card_path` if it is given."""
    rows = read_table_file(table_path, (*REQUIRED_RISK_COLUMNS, "patient_id", "cancer"))
    labels = np.array([_read_label(row) for row in rows])
    if labels.all() or not labels.any():
        raise InputError(
            f"{table_path}: `cancer` is {labels[0]:d} in every row; an AUC needs 0 and 1"
        )
    patients = np.array([row.require_text("patient_id") for row in rows])
    has_prior = np.array([row.has_value(PRIOR_VOLUME_COLUMN) for row in rows])
    scores = {"`perinode risk`": _get_probabilities(rows)}
    if has_prior.any():
        scores["The same without prior volumes"] = _get_probabilities(
            [replace(row, cells={**row.cells, PRIOR_VOLUME_COLUMN: ""}) for row in rows]
        )
    for column, name in _REFERENCE_COLUMNS.items():
        if all(row.has_value(column) for row in rows):
            scores[name] = np.array([row.parse_number(column) for row in rows])
    subsets = {
        name: subset
        for name, subset in {
            "All": np.ones_like(has_prior),
            "No prior volume": ~has_prior,
            "With a prior volume": has_prior,
        }.items()
        if len(set(labels[subset])) == 2
    }
    discrimination = ReportTable(
        "Discrimination",
        ("AUC", *subsets),
        [
            (
                name,
                *(
                    estimate_bootstrap_auc(score[subset], labels[subset], patients[subset])
                    for subset in subsets.values()
                ),
            )
            for name, score in scores.items()
        ],
        f"{len(rows):,} observations of {len(set(patients)):,} people, {labels.sum():,} of them of "
        f"a cancer. {has_prior.sum():,} have a prior volume.",
    )
    if card_path:
        parts = [f"{_METHOD} {credit}".strip(), discrimination.to_markdown()]
        write_card_section(card_path, f"`risk` on `{table_path.name}`", parts)
    return [discrimination]


def _read_label(row: Row) -> int:
    if (is_cancer := row.parse_bool("cancer")) is None:
        raise row.make_error("cancer", "is empty; it must be 0 or 1")
    return int(is_cancer)


def _get_probabilities(rows: Sequence[Row]) -> Array:
    """Raise the first row's error, since leaving rows out would bias the metrics."""
    output_cells, _ = score_rows(rows)
    for cells in output_cells:
        if cells["error"]:
            raise InputError(cells["error"])
    return np.array([cells["probability"] for cells in output_cells])
