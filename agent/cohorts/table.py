"""Reads a cohort table."""

import re
from pathlib import Path

from agent.tabular.factors import parse_risk_factors
from agent.tabular.reader import read_table_file
from agent.tabular.rows import Row
from cadcore.errors import InputError
from cadcore.features.context import CHANGE
from cadcore.training.cases import Case

REQUIRED_COHORT_COLUMNS = ("nodule_id", "patient_id", "image", "x", "y", "z")


def read_cohort(path: Path, labelled: bool = False) -> tuple[list[Case], dict[str, str]]:
    """Return the valid rows, and the error of each other row by nodule ID.

    With `labelled`, the `label` column is required.
    """
    rows = read_table_file(
        path, (*REQUIRED_COHORT_COLUMNS, "label") if labelled else REQUIRED_COHORT_COLUMNS
    )
    cases, errors, lines = [], {}, {}  # type: ignore[var-annotated]
    for row in rows:
        nodule_id = row.get_text("nodule_id")
        if nodule_id in lines:
            raise InputError(
                f"{path}: lines {lines[nodule_id]} and {row.line} have the same nodule_id"
            )
        try:
            cases.append(_parse_case(row, path.parent))
        except InputError as error:
            errors[nodule_id or f"line {row.line}"] = str(error)
        if nodule_id:
            lines[nodule_id] = row.line
    return cases, errors


def _parse_case(row: Row, directory: Path) -> Case:
    def parse_path(column: str) -> Path | None:
        return (
            directory / row.get_text(column).replace("\\", "/") if row.has_value(column) else None
        )

    def parse_coordinate(axis: str) -> float:
        if (value := row.parse_number(axis)) is None:
            raise row.make_error(axis, "is empty")
        return value

    image, label = parse_path("image"), row.parse_bool("label")
    if image is None:
        raise row.make_error("image", "is empty")
    reader_count = row.parse_number("n_readers", 1, 4)
    return Case(
        nodule_id=row.require_text("nodule_id"),
        patient_id=row.require_text("patient_id"),
        image=image,
        position=(parse_coordinate("x"), parse_coordinate("y"), parse_coordinate("z")),
        label=None if label is None else int(label),
        factors=parse_risk_factors(row),
        change={
            f"change.{feature.name}": value
            for feature in CHANGE.features
            if (value := row.parse_number(feature.name)) is not None
        },
        mask=parse_path("mask"),
        readers=parse_path("readers"),
        ratings={
            column.removeprefix("rating_"): _parse_ratings(row, column)
            for column in row.cells
            if column.startswith("rating_") and row.has_value(column)
        },
        n_readers=None if reader_count is None else round(reader_count),
        contrast=row.parse_bool("contrast"),
        reader_diameter_mm=row.parse_number("reader_diameter_mm", 0.1),
    )


def _parse_ratings(row: Row, column: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-6](\s*[;,|]\s*[1-6])*", row.get_text(column)):
        raise row.make_error(
            column,
            f"is {row.get_text(column)!r}; it must be one rating from 1 to 6 for each reader, such as 3;4;4",
        )
    return tuple(map(int, re.findall(r"\d", row.get_text(column))))
