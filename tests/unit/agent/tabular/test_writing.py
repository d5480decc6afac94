"""CSV files and workbooks that a spreadsheet opens."""

import io
from datetime import date, datetime

import openpyxl
from hypothesis import given
from hypothesis import strategies as st

from agent.tabular.reader import read_table
from agent.tabular.writer import iter_csv_chunks, write_workbook


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cn"]), max_size=8).map(
        str.strip
    )
)
def test_writers_escape_formula(suffix):
    name = f"=1+1{suffix}"
    text = "".join(iter_csv_chunks([["name"], [name]]))
    assert text.splitlines()[1].lstrip('"').startswith("'=")
    assert read_table(text.encode(), ["name", "name"])[0].get_text("name") == name
    write_workbook([[name]], buffer := io.BytesIO())
    assert openpyxl.load_workbook(buffer).active["A1"].data_type == "s"


def test_workbook_writer_keeps_value_types():
    rows = [
        ["name", "none", "count", "share", "sure", "day"],
        [" <a> & b ", None, 1, 0.25, True, date(2026, 2, 28)],
        ["007", None, 0, 1e-07, False, None],
    ]
    write_workbook(rows, buffer := io.BytesIO())
    rows[1][-1] = datetime(2026, 2, 28)
    for read_only in (False, True):
        actual = [*map(list, openpyxl.load_workbook(buffer, read_only).active.values)]
        assert repr(actual) == repr(rows)


def test_csv_writer_does_not_escape_negative_number():
    text = "".join(iter_csv_chunks([["-115.0", "-", "-1+1", "-A1"]]))
    assert text == "-115.0,-,'-1+1,'-A1\r\n"
