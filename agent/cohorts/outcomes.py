"""`train-outcomes`: the outcome model, from a table of reported nodules with NLST's columns."""

from pathlib import Path

import numpy as np

from agent.cohorts.tabular_risk import (
    REQUIRED_RISK_COLUMNS,
    index_examinations,
    parse_reported_nodule,
)
from agent.runtime.atomic_files import write_durably
from agent.tabular.reader import read_table_file
from cadcore.errors import InputError
from cadcore.models import OUTCOME_FILE
from cadcore.risk.outcome import encode_inputs
from cadcore.risk.tabular import map_reported_nodules
from cadcore.training.evaluation.report import write_card_section
from cadcore.training.evaluation.screening import METHOD, NlstEvaluation
from cadcore.training.evaluation.tables import ReportTable
from cadcore.training.outcomes import ScreeningData, fit_outcomes
from cadcore.training.risk_trainer import MIN_PATIENTS_PER_CLASS

_LATER_YEARS = range(2, 5)


def train_outcomes(
    table_path: Path,
    output_directory: Path,
    card_path: Path | None = None,
    credit: str = "",
    cohort_fraction: float = 1.0,
) -> list[ReportTable]:
    """Write the outcome model, and return its cross-validated metrics.

    `cohort_fraction` is the fraction of the trial's people in the table. With `card_path`, the
    metrics and `credit` are written to that model card.
    """
    rows = read_table_file(
        table_path,
        (*REQUIRED_RISK_COLUMNS, "patient_id", "round", "change", "cancer", "cancer_round"),
    )
    nodules = [parse_reported_nodule(row) for row in rows]
    cancer_rounds = (row.parse_number("cancer_round") for row in rows)
    data = ScreeningData(
        encode_inputs(map_reported_nodules(nodules)),
        np.array(index_examinations(rows)),
        np.array([row.require_text("patient_id") for row in rows]),
        np.array([bool(row.parse_bool("cancer")) for row in rows]),
        np.array(
            [
                (cancer_round or 0) - (nodule.round or 0) in _LATER_YEARS
                for cancer_round, nodule in zip(cancer_rounds, nodules, strict=True)
            ]
        ),
    )
    if (cancer_patient_count := len(set(data.patients[data.cancer]))) < 5 * MIN_PATIENTS_PER_CLASS:
        raise InputError(
            f"{table_path} has {cancer_patient_count} people with `cancer` 1; "
            f"an outcome model needs {5 * MIN_PATIENTS_PER_CLASS}"
        )
    tables = list(NlstEvaluation(nodules, data, cohort_fraction).build_tables())
    output_directory.mkdir(parents=True, exist_ok=True)
    write_durably(output_directory / OUTCOME_FILE, fit_outcomes(data).model_dump_json().encode())
    (output_directory / OUTCOME_FILE).chmod(0o644)
    if card_path:
        parts = [f"{METHOD} {credit}".strip(), *(table.to_markdown() for table in tables)]
        write_card_section(card_path, "On NLST's cancers", parts, first=True)
    return tables
