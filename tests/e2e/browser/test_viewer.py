"""The study's page in Chromium: the viewer, and a real scan's corrections on their way to Orthanc."""

import io
import re

import numpy as np
import pydicom
import pytest

from agent.db.models import Study
from agent.demo.phantom import Lesion
from agent.demo.synthetic_dicom import build_annotation_sr
from agent.operations.admin_commands import reprocess_studies
from agent.operations.retention import purge_expired
from agent.web.review.mpr import load_mpr_volume
from tests.support.browser import sign_in
from tests.support.dicom.files import read_volume, save_datasets
from tests.support.dicom.real_series import B_2, load_real_pair
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.factories import (
    LOWER,
    TWO_LESIONS,
    UPPER,
    make_ct_series,
    make_phantom,
    make_reoriented_series,
)
from tests.support.node_base import NO_ARCHIVE
from tests.support.peers.orthanc import run_storescu
from tests.support.scenarios import analyze_annotated_study

# For each plane, the patient's directions towards the right and the bottom of the screen.
DIRECTIONS = {
    "1": ((1, 0, 0), (0, 1, 0)),
    "2": ((1, 0, 0), (0, 0, -1)),
    "3": ((0, 1, 0), (0, 0, -1)),
}


def locate_pane(page, name="current"):
    return page.locator(f'[data-pane="{name}"][aria-busy="false"]')


def get_screen_position(page, right, down, name="current"):
    box = locate_pane(page, name).locator("canvas").bounding_box()
    return box["x"] + box["width"] / 2 + right, box["y"] + box["height"] / 2 + down


def click_pane(page, right, down, name="current"):
    page.mouse.click(*get_screen_position(page, right, down, name))
    return np.array(
        [page.locator(f'[data-pointer] [name="{axis}"]').input_value() for axis in "xyz"], float
    )


def drag_pointer(page, *points):
    page.mouse.move(*get_screen_position(page, *points[0]))
    page.mouse.down()
    for point in points[1:]:
        page.mouse.move(*get_screen_position(page, *point), steps=2)
    page.mouse.up()


def get_grey_value(page, right, down):
    script = """(item, [right, down]) =>
        item.getContext("2d").getImageData(item.width / 2 + right, item.height / 2 + down, 1, 1).data[0]"""
    return locate_pane(page).locator("canvas").evaluate(script, [right, down])


def run_and_wait(page, node, action):
    """Run `action`, and wait for the page that shows its result."""
    with page.expect_navigation():
        action()
    node.wait_until_idle()
    page.locator("[data-busy]").wait_for(state="detached")
    locate_pane(page).wait_for()


def click_button(page, node, name, within=None):
    run_and_wait(
        page, node, (within or page).get_by_role("button", name=name, exact=True).first.click
    )


def test_viewer_click_lands_on_the_voxel_shown_in_every_patient_position(node, page):
    node.start(pacs={"roles": ["sender"]}, analysis={"finder": False})
    position = make_phantom().to_scan_position(UPPER)
    # Head first, feet first and prone.
    for rotation in ((1, 1, 1), (-1, 1, -1), (-1, -1, 1)):
        images = make_reoriented_series(np.diag(rotation))
        for image in images:
            image.PatientID = str(rotation)
        node.analyze(images, build_annotation_sr(images, [position]))
    sign_in(node, page, "radiologist")
    for study_id in (1, 2, 3):
        page.goto(page.url.split("/studies")[0].rstrip("/") + f"/studies/{study_id}")
        locate_pane(page).wait_for()
        with node.context.database.read() as session:
            scan = read_volume(load_mpr_volume(node.context, session.get(Study, study_id)).stack)
        for key, directions in DIRECTIONS.items():
            for zoom in "++--":
                page.keyboard.press(key)
                page.keyboard.press(zoom)
                assert get_grey_value(page, 0, 0) > 200
                centre, offset_point = click_pane(page, 0, 0), click_pane(page, 150, 100)
                assert np.linalg.norm(centre - position) < 3
                offset_mm = np.array(directions) @ (offset_point - centre)
                assert offset_mm / np.linalg.norm(offset_mm) == pytest.approx(
                    [0.83, 0.55], abs=0.06
                )
                hu = scan.voxels[scan.grid.find_nearest_index(offset_point)]
                assert (
                    np.abs(
                        scan.grid.to_index(offset_point)
                        - scan.grid.find_nearest_index(offset_point)
                    ).max()
                    < 1e-3
                )
                assert locate_pane(page).locator("output").inner_text() == f"{hu} HU"
                page.keyboard.press("n")


def test_journey_through_the_viewers_tools_keys_and_queue(node, page):
    node.pacs.add(make_ct_series(make_phantom(TWO_LESIONS, table_mm=(0, 0, 200)), 365))
    node.start(analysis={"hold_for_review": True})
    images = analyze_annotated_study(node, TWO_LESIONS)
    analyze_annotated_study(node, [Lesion(LOWER, 5)], PatientID="OTHER")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    sign_in(node, page, "radiologist")
    page.get_by_role("link", name="Reading").click()
    page.locator("tbody a").first.click()
    page.locator("[data-aligned]").wait_for()
    first = int(locate_pane(page).get_attribute("data-index"))
    assert (
        f"series 1, image {first + 1}" in page.get_by_role("region", name="Nodule 1").inner_text()
    )
    assert f"series 1, image {first + 1}" in locate_pane(page).inner_text()
    locate_pane(page).locator("canvas").focus()
    page.keyboard.press("PageDown")
    assert [
        locate_pane(page, item).get_attribute("data-index") for item in ("current", "prior")
    ] == [str(first - 10)] * 2

    page.keyboard.press("n")
    page.get_by_label("Ruler").check()
    scale = (
        min(
            locate_pane(page).locator("canvas").bounding_box()[item] for item in ("width", "height")
        )
        / 140
    )
    drag_pointer(page, (0, 0), (30 * scale, 40 * scale))
    assert float(locate_pane(page).get_attribute("data-ruler").split()[0]) == pytest.approx(
        50, abs=0.3
    )
    page.get_by_label("Window", exact=True).check()
    grey = get_grey_value(page, -4, 4)
    drag_pointer(page, (50, 50), (50, 150))
    assert get_grey_value(page, -4, 4) < grey - 30

    second = locate_pane(page).get_attribute("data-index")
    run_and_wait(page, node, lambda: page.keyboard.press("x"))
    assert page.get_by_role("region", name="Nodule 2").count() == 0
    assert (
        locate_pane(page).get_attribute("data-index") == second
        and get_grey_value(page, -4, 4) < grey - 30
    )
    click_pane(page, 0, 0)
    click_button(page, node, "Annotate this point")
    assert re.search(r"Annotated: Nodule 2: \d mm, solid, left lower", page.inner_text("main"))

    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    copied = page.evaluate("() => navigator.clipboard.readText()")
    page.get_by_label("Final Lung-RADS").select_option("4X")
    page.get_by_role("button", name="Sign and next").click()
    page.get_by_text("ID OTHER").wait_for()
    node.wait_until_idle()
    sent = get_sr_values(node.get_results(images)[0], "Summary")[0].replace("\r", "")
    assert (
        sent.partition("Impression")[0] == copied.partition("Impression")[0]
        and "4X (final)" in sent
    )

    node.restart(storage={"keep_days": 0}, **NO_ARCHIVE).wait_until_idle()
    purge_expired(node.context)
    patch = load_mpr_volume(node.context, node.get_study(images))
    assert (
        not patch.stack.is_on_disk
        and patch.extract_plane("axial", first).max()
        > 0
        > patch.extract_plane("axial", first)[0, -1] + 30000
    )


def test_journey_of_corrections_to_a_real_scan(data, orthanc, live_node, page, tmp_path):
    prior, images = load_real_pair(data)
    settings = {
        "rules": [{"field": "sender", "matches": ".", "purpose": "screening"}],
        "pacs": {"outputs": ["sr"]},
        # The category must follow the corrected nodule, and the scan has larger ones.
        "analysis": {"finder": False},
    }
    run_storescu(orthanc.port, "PACS", save_datasets(prior, tmp_path / "a"))
    live_node.start(pacs_class=None, **settings).analyze(images, build_annotation_sr(images, [B_2]))
    sign_in(live_node, page, "radiologist", "/studies/1")
    card = page.get_by_role("region", name="Nodule 1")

    def fetch_latest_report():
        stored = [
            pydicom.dcmread(io.BytesIO(orthanc.request(f"/instances/{item}/file")))
            for item in orthanc.find_instances(SeriesDescription="Perinode*")
        ]
        report = get_sr_values(max(stored, key=lambda item: item.SeriesNumber), "Summary")[
            0
        ].replace("\r", "")
        assert report == page.locator("#report").text_content()
        assert f"PACS has revision {len(stored)}." in page.inner_text("main")
        return re.search(r"Lung-RADS (\w+) \(", report)[1], report

    def correct_values(**fields):
        card.locator("details[id^=values]").evaluate("(item) => (item.open = true)")
        for name, value in fields.items():
            field = card.locator(f'[name="{name}"]')
            field.fill(value) if name.endswith("_mm") else field.select_option(value)
        click_button(page, live_node, "Save", card)

    def draw_edit(name, *points):
        card.locator("details[id^=outline]").evaluate("(item) => (item.open = true)")
        card.get_by_role("button", name=name).click()
        run_and_wait(page, live_node, lambda: drag_pointer(page, *points))

    def correct_match():
        card.locator("details[id^=more]").evaluate("(item) => (item.open = true)")
        card.get_by_role("link", name="Correct").first.click()
        page.get_by_text("Click on the CT of 2020-01-01 where this lies. Nodule 1").wait_for()
        click_pane(page, 0, 0, "prior")
        click_button(page, live_node, "Nodule 1 is here")

    # It is new, solid and 10 mm wide.
    locate_pane(page).wait_for()
    category, start = fetch_latest_report()
    assert category == "4B"
    for correction, expected in (
        (lambda: correct_values(long_axis_mm="7", short_axis_mm="6"), "4A"),
        (lambda: correct_values(type="part_solid", solid_core_mm="3.5"), "4A"),
        (lambda: correct_values(kind="fat"), "1"),
        (lambda: draw_edit("Cut off a part", (-2, -60), (-2, 60)), "4B"),
        (lambda: draw_edit("Redraw a slice", (-40, -40), (40, -40), (40, 40), (-40, 40)), "4B"),
    ):
        correction()
        category, report = fetch_latest_report()
        assert (category, report != start) == (expected, True), report
        click_button(page, live_node, "Undo")
        assert fetch_latest_report()[1] == start
    correct_match()
    assert (
        "It had no effect" in page.inner_text("main") or "new since" not in fetch_latest_report()[1]
    )
    click_button(page, live_node, "Undo")
    correct_values(type="non_solid")
    corrected = fetch_latest_report()
    assert corrected[0] == "2"
    live_node.restart(**settings)
    reprocess_studies(live_node.context, ["1"], True, "test")
    live_node.wait_until_idle()
    sign_in(live_node, page, "radiologist", "/studies/1", new_users=False)
    assert fetch_latest_report() == corrected
