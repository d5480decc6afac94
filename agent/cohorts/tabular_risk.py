"""`risk`: probabilities for a table of reported nodules, with no images."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from agent.cohorts.volumetry import (
    PRIOR_VOLUME_COLUMN,
    DerivedChange,
    Volumetry,
    derive_changes,
    get_sphere_diameter,
    merge_changes,
    read_volumetry,
)
from agent.reporting.text.reason_messages import format_reason
from agent.tabular.factors import FACTOR_COLUMNS, parse_risk_factors
from agent.tabular.reader import read_table_file
from agent.tabular.rows import Row
from agent.tabular.writer import write_rows
from cadcore.analysis.clinical_context import get_age_exemption
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.findings import Lobe, RiskFactors
from cadcore.models import load_models
from cadcore.risk.brock import PATIENT_FACTORS, compute_patient_terms
from cadcore.risk.outcome import Margin, ReportedType, combine_examination_probabilities
from cadcore.risk.probability import to_reported_probability
from cadcore.risk.tabular import (
    ReportedChange,
    ReportedNodule,
    map_reported_nodules,
    triage_reported_nodule,
)

REQUIRED_RISK_COLUMNS = ("exam_id", "long_axis_mm")
_OUTPUT_COLUMNS = ("probability", "exam_probability", "triage", "unknown", "model", "error")
_DERIVED_CHANGE_COLUMN = "derived_change"
_TERMS = ("long_axis_mm", "short_axis_mm", "type", "margin", "lobe", "change")
_MAX_LONG_AXIS_MM = 300
_NO_FACTORS = RiskFactors()


def _expand_spellings(names: Iterable[str], **synonyms: str) -> dict[str, Any]:
    named = {name: name for name in names} | synonyms
    return {
        name.replace("_", separator): value for separator in "_ -" for name, value in named.items()
    }


_TYPES = _expand_spellings(get_args(ReportedType), ground_glass="non_solid", nonsolid="non_solid")
_MARGINS = _expand_spellings(get_args(Margin))
_LOBES = _expand_spellings(
    get_args(Lobe),
    lingula="left_upper",
    **{f"{lobe[0]}{lobe.split('_')[1][0]}l": lobe for lobe in get_args(Lobe)},
)
_CHANGES = _expand_spellings(get_args(ReportedChange), shrinking="stable")


def parse_reported_nodule(row: Row) -> ReportedNodule:
    """Parse one row of a table for `perinode risk`."""
    round_number = row.parse_number("round", 0, 100)
    long_mm = row.parse_number("long_axis_mm", 1, _MAX_LONG_AXIS_MM)
    short_mm = row.parse_number("short_axis_mm", 0.5)
    return ReportedNodule(
        examination=row.require_text("exam_id"),
        long_axis_mm=long_mm,
        # Two axes may be given in the wrong order, but over twice the long axis is a typing error.
        short_axis_mm=short_mm if long_mm and (short_mm or 0) <= 2 * long_mm else None,
        type=row.parse_choice("type", _TYPES),
        margin=row.parse_choice("margin", _MARGINS),
        lobe=row.parse_choice("lobe", _LOBES),
        change=row.parse_choice("change", _CHANGES),
        denser=row.parse_bool("denser"),
        factors=_NO_FACTORS if FACTOR_COLUMNS.isdisjoint(row.cells) else parse_risk_factors(row),
        patient=row.get_text("patient_id"),
        round=None if round_number is None else round(round_number),
    )


def index_examinations(rows: Sequence[Row]) -> list[int]:
    """Return each row's examination index, assigned in order of first appearance."""
    indices: dict[tuple[str, str], int] = {}
    keys = ((row.get_text("patient_id"), row.get_text("exam_id")) for row in rows)
    return [indices.setdefault(key, len(indices)) for key in keys]


def score_risk_table(table_path: Path, output_path: Path) -> tuple[int, dict[int, str]]:
    """Write the table with its probabilities.

    Return the number of rows with a probability, and each error or warning by line number.
    """
    rows = read_table_file(table_path, REQUIRED_RISK_COLUMNS)
    output_cells, problems = score_rows(rows)
    input_columns = dict.fromkeys(
        name for name in rows[0].cells if name and name not in output_cells[0]
    )
    write_rows(
        output_path,
        [*input_columns, *output_cells[0]],
        ({**row.cells, **cells} for row, cells in zip(rows, output_cells, strict=True)),
    )
    return sum(cells["error"] is None for cells in output_cells), problems


def score_rows(rows: Sequence[Row]) -> tuple[list[dict[str, Any]], dict[int, str]]:
    """Return the added cells of each of `rows`, and by line its error or warning."""
    has_priors = PRIOR_VOLUME_COLUMN in rows[0].cells
    columns = (*_OUTPUT_COLUMNS, _DERIVED_CHANGE_COLUMN) if has_priors else _OUTPUT_COLUMNS
    output_cells: list[dict[str, Any]] = [dict.fromkeys(columns) for _ in rows]
    problems: dict[int, str] = {}
    nodules: dict[int, ReportedNodule] = {}
    volumetries: dict[int, Volumetry] = {}
    for index, row in enumerate(rows):
        try:
            nodule = parse_reported_nodule(row)
            volumetry = read_volumetry(row, nodule.long_axis_mm)
            if exemption := get_age_exemption(nodule.factors):
                raise row.make_error(
                    "age", f"gives no probability, because {format_reason(exemption)}"
                )
        except InputError as error:
            output_cells[index]["error"] = problems[row.line] = str(error)
            continue
        if volumetry:
            volumetries[index] = volumetry
            if nodule.long_axis_mm is None:
                diameter_mm = get_sphere_diameter(volumetry.volume_mm3)
                nodule = nodule._replace(long_axis_mm=diameter_mm, short_axis_mm=diameter_mm)
        nodules[index] = nodule
        if nodule.long_axis_mm is None:
            problems[row.line] = str(
                row.make_error("long_axis_mm", "is empty, so an average size was taken")
            )
        elif nodule.short_axis_mm is None and row.has_value("short_axis_mm"):
            problems[row.line] = str(
                row.make_error("short_axis_mm", "is over twice the long axis, and was left out")
            )
    if nodules:
        derived = derive_changes(nodules, volumetries)
        _fill_probabilities(nodules, derived, np.array(index_examinations(rows)), output_cells)
    return output_cells, problems


def _fill_probabilities(
    nodules: Mapping[int, ReportedNodule],
    derived: Mapping[int, DerivedChange],
    examinations: Array,
    output_cells: list[dict[str, Any]],
) -> None:
    models = load_models()
    terms = map_reported_nodules(list(nodules.values()))
    merged, change_candidates = zip(
        *(
            merge_changes(nodule, variables.change_terms, derived.get(index))
            for (index, nodule), variables in zip(nodules.items(), terms, strict=True)
        ),
        strict=True,
    )
    logits = models.outcome.get_max_logits(terms, change_candidates)
    logits += [sum(compute_patient_terms(nodule.factors).values()) for nodule in merged]
    # One row that cannot be read leaves its whole examination without a probability.
    probabilities = np.full(len(output_cells), np.nan)
    probabilities[list(nodules)] = to_reported_probability(logits)
    exam_probabilities = (
        combine_examination_probabilities(probabilities, examinations)
        .round(4)[examinations]
        .tolist()
    )
    for index, nodule, probability in zip(
        nodules, merged, to_reported_probability(logits).tolist(), strict=True
    ):
        doubling_time_days = None
        if index in derived:
            output_cells[index][_DERIVED_CHANGE_COLUMN] = derived[index].change
            doubling_time_days = derived[index].doubling_time_days
        output_cells[index] |= {
            "probability": probability,
            "exam_probability": None
            if np.isnan(exam_probabilities[index])
            else exam_probabilities[index],
            "triage": triage_reported_nodule(nodule, probability, doubling_time_days),
            "unknown": " ".join(
                [name for name in _TERMS if getattr(nodule, name) is None]
                + [name for name in PATIENT_FACTORS if getattr(nodule.factors, name) is None]
            ),
            "model": models.outcome_identity,
        }
