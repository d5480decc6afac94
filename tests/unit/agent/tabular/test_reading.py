"""Tables as users save them."""

import io
from datetime import date, datetime

import openpyxl
import pytest

from agent.tabular.reader import read_table
from agent.tabular.rows import AmbiguousDateError, Row
from cadcore.errors import InputError

PLAIN_CSV = "patient_id,pack_years,date\n007,12.5,2024-03-31\n"


def make_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet()
    for row in (
        ["Roster"],
        [],
        ["Patient ID", "Pack-years", "DATE"],
        [7, 12.5, datetime(2024, 3, 31)],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV.encode(),
        PLAIN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        b"sep=;\nPatient ID;Pack years;Date\n007;12,5;31.03.2024\n;;\n",
        b"Roster, March\n\nPATIENT_ID\tPACK_YEARS\tDATE\t\n\n 007 \t12.5\t3/31/2024\t\n",
        b'"patient_id", "pack_years", "date"\r"007", "12,5", "31 Mar 2024"',
        make_workbook(),
    ],
    ids=range(6),
)
def test_table_reader_accepts_each_dialect(content):
    (row,) = read_table(content, ["patient_id", "date"])
    assert (row.get_text("patient_id"), row.parse_number("pack_years"), row.parse_date("date")) == (
        "007",
        12.5,
        date(2024, 3, 31),
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,date\n1,2\n", "no column patient_id"),
        (b"patient_id,date,Date\n1,2,3\n", "two columns named date"),
        (b"patient_id,date\n1,12,5\n", "line 2 has more cells"),
        (b"patient_id,date\n", "no rows"),
        (PLAIN_CSV.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04broken", "not an Excel workbook"),
    ],
)
def test_table_reader_error_names_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        read_table(content, ["patient_id", "date"])


def test_row_rejects_ambiguous_date():
    with pytest.raises(AmbiguousDateError):
        Row(2, {"date": "01/02/2024"}).parse_date("date")


@pytest.mark.parametrize(
    ("text", "order", "expected"),
    [
        ("01/02/2024", "dmy", date(2024, 2, 1)),
        ("01/02/2024", "mdy", date(2024, 1, 2)),
        ("2024-01-02", "dmy", date(2024, 1, 2)),
    ],
)
def test_row_applies_date_order_only_to_ambiguous_date(text, order, expected):
    assert Row(2, {"date": text}, order).parse_date("date") == expected


@pytest.mark.parametrize("text", ["1/2/24", "45000", "March 2024", "2024-02-30", "2024-03"])
def test_row_rejects_incomplete_or_invalid_date(text):
    with pytest.raises(InputError, match="line 2"):
        Row(2, {"date": text}).parse_date("date")
