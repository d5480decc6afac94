"""Finds the header and the rows of a CSV or Excel file."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from agent.runtime import limits
from agent.tabular.rows import DateOrder, Row, infer_date_order
from cadcore.errors import InputError

_MAX_HEADER_ROW = 30
# Excel keeps fifteen digits of a number, and fills the rest with zeros.
_MIN_ROUNDED_NUMBER = 10**15
# Real sheets compress by about 10 to 1.
_MAX_COMPRESSION_RATIO = 100
_CORRUPT_MESSAGE = "the file is damaged, or is not an Excel workbook"
Lines = Iterator[list[str]]


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices for reading a table."""

    date_order: DateOrder | None = None
    sheet: str | None = None
    # Maps a heading to its column name. An empty name ignores the column.
    columns: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Worksheet:
    """A parsed table. `name` is None for CSV, and `other_sheets` lists non-empty unread sheets."""

    rows: list[Row]
    # Maps each heading, as written, to the column name that it resolved to.
    headings: dict[str, str]
    name: str | None = None
    other_sheets: Sequence[str] = ()


class MissingColumnsError(InputError):
    """No row names every required column. `headings` is the closest candidate header."""

    def __init__(self, missing: Sequence[str], headings: dict[str, str]) -> None:
        super().__init__(f"the table has no column {', '.join(missing)}")
        self.headings = headings


class AmbiguousSheetError(InputError):
    """Several worksheets have the required columns."""

    def __init__(self, sheets: Sequence[str]) -> None:
        super().__init__(f"several sheets hold such a table; choose one of {', '.join(sheets)}")
        self.sheets = sheets


def read_table(content: bytes, required: Collection[str]) -> list[Row]:
    """Parse CSV or Excel `content` that has the `required` columns, with the default options."""
    return read_worksheet(content, required, ReadOptions()).rows


def read_table_file(path: Path, required: Collection[str]) -> list[Row]:
    """Parse the table at `path`, and prefix any error with that path."""
    try:
        return read_table(path.read_bytes(), required)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_worksheet(
    content: bytes,
    required: Collection[str],
    options: ReadOptions,
    aliases: Mapping[str, str] | None = None,
) -> Worksheet:
    """Parse CSV or Excel `content`. The header is the first row that names the `required` columns.

    `aliases` maps a normalized heading to a column name.
    """
    if len(content) > limits.MAX_TABLE_BYTES:
        raise InputError(
            f"the table has {len(content):,} bytes, and is over the limit of {limits.MAX_TABLE_BYTES >> 20} MiB"
        )
    matches: dict[str | None, tuple[list[str], list[str], Lines, int]] = {}
    sheets, closest_headings, best_score = [], dict[str, str](), (-1, 0)
    for sheet, lines in (
        _iter_visible_sheets(content) if content.startswith(b"PK") else _iter_csv_readers(content)
    ):
        for line_number, cells in zip(range(1, 1 + _MAX_HEADER_ROW), lines, strict=False):
            if any(cells):
                sheets.append(sheet)
            if options.sheet and sheet not in (None, options.sheet):
                continue
            names = _resolve_column_names(cells, options.columns, aliases or {})
            if set(required) <= set(names):
                matches.setdefault(sheet, (cells, names, lines, line_number))
                break
            known = set(names) & {*required, *(aliases or {}).values()}
            if (score := (len(known), sum(map(bool, names)))) > best_score:
                best_score, closest_headings = score, _map_headings(cells, names)
    if not matches:
        raise MissingColumnsError(
            [name for name in required if name not in closest_headings.values()], closest_headings
        )
    if len(matches) > 1:
        raise AmbiguousSheetError(list(map(str, matches)))
    ((sheet, (cells, names, lines, line_number)),) = matches.items()
    other_sheets = [name for name in dict.fromkeys(sheets) if name and name != sheet]
    return Worksheet(
        _parse_rows(names, lines, line_number + 1, options.date_order),
        _map_headings(cells, names),
        sheet,
        other_sheets,
    )


def _map_headings(cells: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    return {cell.strip(): name for cell, name in zip(cells, names, strict=True) if cell.strip()}


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def _resolve_column_names(
    cells: Sequence[str], overrides: Mapping[str, str], aliases: Mapping[str, str]
) -> list[str]:
    """Return each cell's column name. An alias applies only if no other heading claims its column."""
    overridden = {_normalize_heading(heading): name for heading, name in overrides.items()}
    headings = list(map(_normalize_heading, cells))
    names = [overridden.get(heading, heading) for heading in headings]
    alias_targets = [
        None if heading in overridden else aliases.get(heading) for heading in headings
    ]
    return [
        alias if alias and alias not in names and alias_targets.count(alias) == 1 else name
        for name, alias in zip(names, alias_targets, strict=True)
    ]


def _parse_rows(
    names: list[str], lines: Lines, first_line: int, order: DateOrder | None
) -> list[Row]:
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"the table has two columns named {duplicates[0]}")
    rows: list[Row] = []
    orders: dict[str, DateOrder] = {}
    for line, cells in enumerate(lines, first_line):
        cells = [_unescape_formula(cell) if "'" in cell else cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise InputError(f"line {line} has more cells than the header; quote any with a comma")
        if any(cells):
            cells += [""] * (len(names) - len(cells))
            rows.append(Row(line, dict(zip(names, cells, strict=False)), order, orders))
        if line > 4 * limits.MAX_TABLE_ROWS or len(rows) > limits.MAX_TABLE_ROWS:
            raise InputError(f"the table is over the limit of {limits.MAX_TABLE_ROWS:,} rows")
    if not rows:
        raise InputError("the table has a header but no rows")
    for name in (name for name in names if "date" in name or name.endswith("_on")):
        if order_counts := Counter(
            filter(None, (infer_date_order(row.cells[name]) for row in rows))
        ):
            orders[name] = order_counts.most_common(1)[0][0]
    return rows


def _iter_csv_readers(content: bytes) -> Iterator[tuple[None, Lines]]:
    """Return one reader of `content` for each candidate delimiter."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("the table is not UTF-8 text; save it as CSV UTF-8 or as .xlsx") from None
    if "\0" in text or max(map(len, text[:200_000].splitlines()), default=0) > 100_000:
        raise InputError("the file is not a table; save it as CSV UTF-8 or as .xlsx")

    def iter_lines(separator: str) -> Lines:
        file = io.StringIO(text, newline="")
        try:
            yield from csv.reader(file, delimiter=separator, skipinitialspace=separator != "\t")
        except csv.Error as error:
            raise InputError(f"the table is not valid CSV: {error}") from None

    return ((None, iter_lines(separator)) for separator in ",;\t|")


def _iter_visible_sheets(content: bytes) -> Iterator[tuple[str, Lines]]:
    """Return the name and a row iterator of each sheet that is not hidden."""
    import openpyxl

    def iter_lines(sheet: Any) -> Lines:
        try:
            # Some programs write too small a dimension, and rows beyond it would be lost.
            sheet.reset_dimensions()
            cell_count = 0
            for row in sheet.iter_rows():
                if (cell_count := cell_count + len(row)) > limits.MAX_TABLE_CELLS:
                    raise InputError(
                        f"the sheet is over the limit of {limits.MAX_TABLE_CELLS:,} cells"
                    )
                yield [_format_cell(cell) for cell in row]
        except InputError:
            raise
        except Exception:  # The zip, its XML and openpyxl each have errors of their own.
            raise InputError(_CORRUPT_MESSAGE) from None

    try:
        fits = _is_within_size_limits(zipfile.ZipFile(io.BytesIO(content)).filelist)
        workbook = fits and openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True
        )
    except Exception:
        raise InputError(_CORRUPT_MESSAGE) from None
    if not workbook:
        raise InputError("the workbook unpacks to more than the limit")
    return (
        (sheet.title, iter_lines(sheet))
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    )


def _is_within_size_limits(parts: Sequence[zipfile.ZipInfo]) -> bool:
    """Check the uncompressed sizes. Sheets are streamed, and other parts are loaded into memory.

    No part is read past its declared size.
    """
    buffered_bytes = sum(part.file_size for part in parts if "/worksheets/" not in part.filename)
    inflated_bytes = sum(
        part.file_size
        for part in parts
        if part.file_size > _MAX_COMPRESSION_RATIO * part.compress_size
    )
    total_bytes = sum(part.file_size for part in parts)
    return (
        buffered_bytes <= limits.MAX_TABLE_BYTES
        and total_bytes <= 10 * limits.MAX_TABLE_BYTES
        and inflated_bytes <= limits.MAX_TABLE_BYTES // 10
    )


def _format_cell(cell: Any) -> str:
    """Return the cell's value as the text that Excel displays."""
    if isinstance(cell.value, datetime):
        return cell.value.date().isoformat()
    if isinstance(cell.value, int | float) and abs(cell.value) >= _MIN_ROUNDED_NUMBER:
        return f"{cell.value:.5E}"
    # An ID that Excel holds as a number shows its leading zeros only through its format.
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _unescape_formula(cell: str) -> str:
    return re.sub(r"^'(?=[=+\-@])", "", cell.strip())
