"""A table in any common format gives the same events, or an error that names the cause."""

import csv
import io
import zipfile
from datetime import date, timedelta

import openpyxl
import pytest
from sqlalchemy import select
from sqlalchemy.event import listen

from agent.db.database import WRITE_BATCH_SIZE
from agent.db.models import EventRecord, Patient
from agent.db.patients import find_patient
from agent.screening.imports.importer import import_rows, read_import, undo_import
from agent.tabular.reader import ReadOptions
from agent.tabular.rows import Row
from cadcore.errors import InputError
from tests.support.environment import TODAY
from tests.support.screening.records import add_patient, make_study_record

SCAN_DAY = TODAY - timedelta(400)
VALID_ROWS = {
    "roster": {
        "patient_id": "0042",
        "name": "Müller^Jo",
        "birth_date": date(1958, 4, 23),
        "pack_years": 30.5,
    },
    "risk-factors": {"patient_id": "007", "smoking": "former", "quit_date": date(2020, 1, 13)},
    "final-categories": {"patient_id": "007", "lung_rads": "4XS", "date": SCAN_DAY},
    "outcomes": {
        "patient_id": "007",
        "diagnosis": "cancer",
        "method": "biopsy",
        "date": TODAY,
        "stage": "IA2",
    },
    "events": {
        "patient_id": "007",
        "event": "left",
        "date": TODAY,
        "reason": "moved",
        "note": "a, b; c",
    },
}
COLUMN_ALIASES = {
    "patient_id": "MRN",
    "birth_date": "DOB",
    "lung_rads": "Lung-RADS",
    "pack_years": "Pack yrs",
}


def make_csv(rows, separator=",", format_cell=str, encoding="utf-8"):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows(map(format_cell, row) for row in rows)
    return text.getvalue().encode(encoding)


def make_workbook(*sheets, hidden_indexes=()):
    workbook = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"S{index}")
        sheet.sheet_state = "hidden" if index in hidden_indexes else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def format_german_cell(value):
    if isinstance(value, date):
        return f"{value:%d.%m.%Y}"
    return str(value).replace(".", ",") if isinstance(value, float) else value


TABLE_WRITERS = {
    "German Excel": lambda header, row: make_csv(
        [header, row], ";", format_german_cell, "utf-8-sig"
    ),
    "tabs under a title": lambda header, row: make_csv(
        [["March"], [], header, [""] * 9, row], "\t"
    ),
    "column aliases": lambda header, row: make_csv(
        [[COLUMN_ALIASES.get(name, name.upper()) for name in header], row]
    ),
    "padded cells": lambda header, row: make_csv([header, row], format_cell=" {} ".format),
    "other columns": lambda header, row: make_csv([["Ward", *header[::-1]], ["7", *row[::-1]]]),
    "duplicate row": lambda header, row: make_csv([header, row, row]),
    "workbook": lambda header, row: make_workbook([["Notes"]], [["Title"], header, row]),
    "hidden first sheet": lambda header, row: make_workbook(
        [header, ["1"] * len(header)], [header, row], hidden_indexes=[0]
    ),
}


@pytest.fixture
def context(node):
    add_patient(node.configure().context, make_study_record(400, "4B"), name="007")
    with node.context.database.write() as session:
        patient = session.get(Patient, 1)
        patient.name, patient.issuer, patient.birth_date = "Synthetic^Anna", "H", date(1950, 1, 2)
    return node.context


def import_table(context, kind, content, preview=False, confirmed=(), **reading_options):
    content = content.encode() if isinstance(content, str) else content
    rows = read_import(content, kind, ReadOptions(**reading_options)).rows
    return import_rows(context, kind, rows, "nurse", preview, confirmed=confirmed, from_file=True)


def make_table_for_existing_patient(kind):
    cells = VALID_ROWS[kind] | ({"patient_id": "007", "birth_date": ""} if kind == "roster" else {})
    return make_csv([cells, cells.values()])


def get_patient_columns(node):
    (patient,) = node.query_rows(select(Patient).filter_by(id=1))
    return {column.name: getattr(patient, column.name) for column in Patient.__table__.columns}


@pytest.mark.parametrize("kind", VALID_ROWS)
def test_import_plans_the_same_events_from_every_format(context, kind):
    def plan_events(content):
        result = import_table(context, kind, content, preview=True, date_order="dmy")
        assert result.problems == []
        return [event for plan in result.plans for event in plan.events]

    header, row = list(VALID_ROWS[kind]), list(VALID_ROWS[kind].values())
    expected = plan_events(make_csv([header, row]))
    assert expected
    for name, write_table in TABLE_WRITERS.items():
        assert plan_events(write_table(header, row)) == expected, name


@pytest.mark.parametrize("kind", VALID_ROWS)
def test_import_is_idempotent(node, context, kind):
    table = make_table_for_existing_patient(kind)
    import_table(context, kind, table, confirmed=[2])
    event_ids = node.query_rows(select(EventRecord.id))
    assert import_table(context, kind, table).problems == []
    assert node.query_rows(select(EventRecord.id)) == event_ids != []


@pytest.mark.parametrize("kind", VALID_ROWS)
def test_import_undo_restores_the_patient(node, context, kind):
    original_columns = get_patient_columns(node)
    result = import_table(context, kind, make_table_for_existing_patient(kind), confirmed=[2])
    assert get_patient_columns(node) != original_columns
    event_count = len(node.query_rows(select(EventRecord)))
    assert undo_import(context, result.import_id, "admin", "wrong file") == event_count
    assert get_patient_columns(node) == original_columns


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("1.23457E+11,A", "line 2: `patient_id` is 1.23457E+11, which a spreadsheet"),
        ("#N/A,A", "`patient_id` is #N/A, a spreadsheet's error"),
        ("1,#REF!", "`name` is #REF!"),
        ("1,A\nTotal,", "line 3: `patient_id` is 'Total', which is no patient"),
        ("1,A\n-----,", "line 3: `patient_id` is '-----', which is no patient"),
        ("1,A\n1,B", "line 3: `patient_id` is also on line 2"),
        ("1,A\n2,B\n3,C\n4,D\nend of list,", "line 6 needs confirming: The ID"),
        ("0011,A\n12,B", "line 3 needs confirming: The ID 12 is shorter"),
        ("007,Other^Person", "line 2 needs confirming: It changes Synthetic^Anna"),
        ("007,,1960-01-01", "whose scans show another birth date"),
        (
            "1,A,25/12/1950\n2,B,26/12/1950\n3,C,12/25/1950",
            "line 4: `birth_date` is '12/25/1950', but",
        ),
        ("1,A,,2062-01-01", "`enrolled_on` is 2062-01-01, which is too far in the future"),
        ("1,A,,9999-12-31", "`enrolled_on` is 9999-12-31"),
    ],
)
def test_import_refuses_implausible_roster(node, context, lines, cause):
    table = f"patient_id,name,birth_date,enrolled_on\n{lines}"
    (problem,) = import_table(context, "roster", table).problems
    assert cause in problem
    assert node.query_rows(select(EventRecord)) == []


MONTH_FIRST_TABLE = "MRN,DOB\n1,03/04/1950\n2,12/25/1950"


def test_import_infers_date_order_from_the_column(context):
    plan, _ = import_table(context, "roster", MONTH_FIRST_TABLE, preview=True).plans
    assert plan.changes[0].new == "no name, born 1950-03-04"


def test_import_applies_stated_date_order_to_every_row(context):
    result = import_table(context, "roster", MONTH_FIRST_TABLE, date_order="dmy")
    assert "have the day first" in result.problems[0]


def test_import_matches_row_without_issuer_to_patient_with_issuer(node, context):
    (plan,) = import_table(context, "roster", "patient_id,phone,pack_years\n007,555 0100").plans
    assert node.query_rows(select(Patient.phone)) == ["555 0100"]
    assert ("phone", "", "555 0100") in plan.changes


def test_import_reads_columns_that_the_first_row_lacks(context):
    result = import_table(context, "roster", "patient_id,name,pack_years\n1\n2,B,30", preview=True)
    assert ("pack_years", "", "30") in result.plans[1].changes


def test_import_replaces_radiologist_category_only_if_confirmed(node):
    context = node.configure().context
    add_patient(context, make_study_record(400, "4B", final="4X"), name="007")
    table = f"patient_id,date,lung_rads\n007,{SCAN_DAY},3"
    unconfirmed = import_table(context, "final-categories", table)
    assert "replaces a radiologist's final 4X with 3" in unconfirmed.problems[0]
    confirmed = import_table(context, "final-categories", table, confirmed=[2])
    assert "It closes what is due" in confirmed.remarks[-1]
    assert node.query_rows(select(Patient.category)) == ["3"]


def test_import_requires_a_choice_between_matching_sheets():
    workbook = make_workbook([["MRN"], ["1"]], [["MRN"], ["2"]])
    with pytest.raises(InputError, match="choose one of S0, S1"):
        read_import(workbook, "roster", ReadOptions())
    table = read_import(workbook, "roster", ReadOptions(sheet="S1"))
    assert (table.name, table.other_sheets, table.rows[0].get_text("patient_id")) == (
        "S1",
        ["S0"],
        "2",
    )


def test_import_requires_a_mapping_for_unknown_headings(context):
    table = "Case no;Who\n1;A"
    with pytest.raises(InputError, match="no column patient_id"):
        import_table(context, "roster", table)
    assert import_table(context, "roster", table, columns={"Case no": "patient_id"}).import_id


def test_import_refuses_id_that_the_workbook_rounded(context):
    workbook = make_workbook([["MRN"], [12345678901234567]])
    assert "a number" in import_table(context, "roster", workbook).problems[0]


@pytest.mark.parametrize("member", ["xl/workbook.xml", "xl/worksheets/sheet2.xml", "xl/styles.xml"])
def test_import_reports_damaged_workbook(member):
    intact = zipfile.ZipFile(io.BytesIO(make_workbook([["MRN"], ["1"]])))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as damaged:
        for name in intact.namelist():
            damaged.writestr(name, intact.read(name)[: -40 if name == member else None])
    with pytest.raises(InputError, match="damaged"):
        read_import(buffer.getvalue(), "roster", ReadOptions())


def test_import_preview_takes_no_write_lock(node):
    context, rows = node.configure().context, [Row(1, {"patient_id": "1"})]
    with context.database.write():
        assert import_rows(context, "roster", rows, "nurse", preview=True).row_count == 1
    assert node.query_rows(select(Patient)) == []


def test_import_asks_to_confirm_database_id(context):
    rows = [Row(2, {"patient_id": "#1", "pack_years": "40"})]
    (plan,) = import_rows(context, "risk-factors", rows, "nurse", preview=True).plans
    assert plan.questions[0].startswith("#1 is taken as the database ID of")
    assert "Anna" in plan.questions[0]


def test_patient_lookup_refuses_overflowing_database_id(context):
    with pytest.raises(InputError, match="no patient"), context.database.read() as session:
        find_patient(session, "#" + "9" * 20)


def test_import_batch_query_count_is_independent_of_row_count(node):
    context, statements = node.configure().context, []
    listen(
        context.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2])
    )

    def count_selects(kind, patient_ids, pack_years):
        statements.clear()
        rows = [Row(1, {"patient_id": name, "pack_years": pack_years}) for name in patient_ids]
        assert not import_rows(context, kind, rows, "test").problems
        return sum(statement.startswith("SELECT") for statement in statements)

    # A roster row makes two events.
    patient_ids = [f"p{index}" for index in range(WRITE_BATCH_SIZE // 2)]
    for kind, pack_years in (("roster", "6"), ("risk-factors", "12")):
        assert count_selects(kind, patient_ids, pack_years) == count_selects(
            kind, ["1"], pack_years
        )
    assert node.query_rows(select(Patient.pack_years)) == [12] * (len(patient_ids) + 1)
