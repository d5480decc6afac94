"""Writes CSV and Excel files, with protection against formula injection."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Excel would read it as the character with that code.
_ESCAPE = re.compile(r"_x[0-9A-Fa-f]{4}_")
# A negative number or a lone dash is no formula.
_FORMULA = re.compile(r"(?!-([0-9]+([.,][0-9]+)?)?\Z)\s*[=+\-@]|[\t\r]")
_WIDTH_SAMPLE_ROW_COUNT = 200
_MAX_COLUMN_WIDTH = 60
_SHEET_PATH = "xl/worksheets/sheet1.xml"
_MAX_TEXT_LENGTH = 32_767
# Excel's calendar is wrong before this day.
_MIN_EXCEL_DATE = date(1900, 3, 1)
_EXCEL_EPOCH = date(1899, 12, 30)


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def iter_csv_chunks(rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Yield `rows` as CSV text, in chunks of about 64 KiB."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        writer.writerow(map(_escape_formula, row))
        if buffer.tell() > 65_536:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def write_workbook(rows: Iterable[Sequence[Any]], file: IO[bytes]) -> None:
    """Write `rows` to `file` as XLSX.

    XlsxWriter builds everything but the rows. Those are streamed, which is five times as fast.
    """
    rows = iter(rows)
    first_rows = list(itertools.islice(rows, _WIDTH_SAMPLE_ROW_COUNT))
    with (
        ZipFile(_create_empty_workbook(first_rows)) as template,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as workbook,
    ):
        for name in set(template.namelist()) - {_SHEET_PATH}:
            workbook.writestr(name, template.read(name))
        head, _, tail = re.split(rb"</?sheetData>", template.read(_SHEET_PATH))
        with io.TextIOWrapper(workbook.open(_SHEET_PATH, "w"), "utf-8", newline="") as sheet:
            # Without a <dimension> element, readers derive the range from the rows.
            sheet.write(re.sub("<dimension [^>]*>", "", head.decode()) + "<sheetData>")
            sheet.writelines(
                f"<row>{''.join(map(_serialize_cell, row))}</row>"
                for row in itertools.chain(first_rows, rows)
            )
            sheet.write("</sheetData>" + tail.decode())


def _create_empty_workbook(first_rows: Sequence[Sequence[Any]]) -> IO[bytes]:
    """Create a workbook with column widths that fit `first_rows`, and one style, for dates."""
    from xlsxwriter import Workbook

    with Workbook(
        file := io.BytesIO(), {"in_memory": True, "default_date_format": "yyyy-mm-dd"}
    ) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.write_datetime(0, 0, date.today())
        for index, column in enumerate(zip(*first_rows, strict=False)):
            # A date needs twelve characters, even if the first rows hold none.
            max_length = max(10, *(len(str(value or "")) for value in column))
            sheet.set_column(index, index, min(max_length + 3, _MAX_COLUMN_WIDTH))
    return file


@lru_cache(maxsize=10_000, typed=True)
def _serialize_cell(value: Any) -> str:
    if value is None or value == "":
        return "<c/>"
    if isinstance(value, bool):
        return f'<c t="b"><v>{value:d}</v></c>'
    if isinstance(value, date) and value >= _MIN_EXCEL_DATE:
        return f'<c s="1"><v>{(value - _EXCEL_EPOCH).days}</v></c>'
    if isinstance(value, int | float) and math.isfinite(value):
        return f"<c><v>{value}</v></c>"
    text = _ESCAPE.sub(r"_x005F\g<0>", _NOT_IN_XML.sub(" ", str(value)[:_MAX_TEXT_LENGTH]))
    return f'<c t="inlineStr"><is><t xml:space="preserve">{escape(text)}</t></is></c>'


def write_rows(
    output_path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    """Write the `columns` of `rows` to a CSV file, creating its directory."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(iter_csv_chunks([columns]))
        file.writelines(iter_csv_chunks([row.get(name) for name in columns] for row in rows))
