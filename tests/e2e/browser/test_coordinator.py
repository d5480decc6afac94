"""A coordinator's day, in Chromium."""

import io
from datetime import timedelta

import pytest
from openpyxl import load_workbook

from tests.e2e.browser.users import KeyboardUser, MouseUser
from tests.support.browser import sign_in
from tests.support.environment import TODAY, format_days_ago
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import extract_pdf_text, record_facts


def analyze_overdue_study(node):
    return analyze_annotated_study(node, days_ago=120, PatientName="<script>^+1")


@pytest.mark.parametrize(("user_class", "width"), [(KeyboardUser, 1400), (MouseUser, 390)])
def test_journey_of_a_coordinator(node, page, tmp_path, user_class, width):
    images = node.start_from_snapshot(analyze_overdue_study)
    page.set_viewport_size({"width": width, "height": 900})
    sign_in(node, page, "coordinator")
    user = user_class(page)

    (tmp_path / "roster.csv").write_text(
        "Case no;Name;DOB;Phone\n0042;Müller^Zoë;03/04/1958;555 0142\n", encoding="utf-8"
    )
    user.press("Import and export", "link")
    user.find_field("CSV or Excel file").set_input_files(tmp_path / "roster.csv")
    user.press("Preview")
    user.select("Case no", "patient_id")
    user.press("Read it this way")
    user.press("The day (31/01/2026)")
    page.get_by_role("cell", name="born 1958-04-03").wait_for()
    user.press("Import 1 row")
    user.press("Worklist", "link")
    user.fill("Name, ID or accession", "muller")
    user.press("Search")
    page.get_by_role("link", name="All 1").wait_for()
    user.press("Müller, Zoë", "link")
    page.go_back()
    user.check("Tick Müller")
    user.press("Record contact")
    page.get_by_text("1 attempt").wait_for()
    _, row = load_workbook(io.BytesIO(user.download("Export this list"))).active.values
    assert row[:3] == ("0042", None, "Müller^Zoë")

    user.press("Worklist", "link")
    assert "Overdue" in page.locator("tbody tr").first.inner_text()
    user.press("<script>, +1", "link")
    page.wait_for_function("() => document.querySelector('.timepoints img')?.naturalWidth > 0")
    user.select("What", "Left the programme")
    user.press("Record")
    assert page.locator("[aria-invalid]").get_attribute("name") == "reason"
    user.select("If leaving", "moved")
    user.press("Record")
    page.get_by_text("It closes what is due").wait_for()
    user.press("Confirm")
    page.get_by_text("Exited").wait_for()
    user.activate(page.get_by_text("Undo or correct").first)
    user.fill("Why", "The wrong patient")
    user.press("Undo")
    page.locator(".next").get_by_text("Overdue").wait_for()
    user.select("What", "Scan scheduled")
    user.fill_date("Date", TODAY + timedelta(7))
    user.press("Record")
    page.locator(".next").get_by_text(str(TODAY + timedelta(7))).wait_for()
    user.press("Send PDF to PACS")
    assert node.wait_until(lambda: node.get_results(images, "DOC"))[
        0
    ].EncapsulatedDocument.startswith(b"%PDF")

    user.press("Prepare letter")
    page.get_by_text("no final category").wait_for()
    record_facts(node, "final-categories", lung_rads="4A", date=format_days_ago(120))
    user.press("Back", "link")
    user.press("Prepare letter")
    assert "needs a closer look" in extract_pdf_text(user.download("Download PDF"))
    user.press("Back", "link")
    page.get_by_role("region", name="Log").get_by_text("Result letter").wait_for()

    user.press("Programme", "link")
    user.activate(page.get_by_role("table").get_by_role("link", name="1", exact=True))
    page.get_by_role("link", name="<script>, +1").wait_for()
    user.press("Import and export", "link")
    user.select("Format", "CSV")
    assert b"PHANTOM-1" in user.download("Export")
