"""An administrator's morning, in Chromium."""

from sqlalchemy import select

from agent.db.models import Job, Study
from agent.demo.archive import LOOPBACK, find_free_port
from agent.pipeline.analysis import tasks
from tests.e2e.browser.users import MouseUser
from tests.support.browser import sign_in
from tests.support.environment import TODAY
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.web_client import create_client


def test_journey_of_an_administrator(node, page, monkeypatch):
    unreachable_peer = {
        "ae_title": "OLD",
        "host": LOOPBACK,
        "port": find_free_port(),
        "roles": ["destination"],
    }
    images, user = make_ct_series(AccessionNumber="A<b>1"), MouseUser(page)
    hours = {"hours": ["00:00", "00:00:01"]}
    node.peers["OLD"].is_reachable = False
    node.start(peers=[unreachable_peer], backfill=hours)
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "run_measure_task", None)
        node.analyze(images, make_annotation_sr(images))
    sign_in(node, page, "admin", "/admin")

    def get_region_text(region):
        return page.get_by_role("region", name=region).inner_text()

    def fetch_timeline():
        user.fill("Accession number", "A<b>1")
        user.press("Look up")
        return get_region_text("Timeline")

    assert "1 study failed" in get_region_text("Health") and "It has failed" in fetch_timeline()
    user.press("Pause PACS")
    user.press("Retry study 1")
    node.wait_until(
        lambda: node.query_rows(select(Study.first_result_at))[0] and node.is_idle(delivered=False)
    )
    assert "waits for PACS: it is paused" in fetch_timeline()
    user.press("Test OLD")
    assert "Failed: OLD at" in get_region_text("Test")
    user.press("Resume PACS")
    page.get_by_role("row", name="OLD").get_by_text("Redirect or drop").click()
    page.get_by_role("row", name="OLD").get_by_role("button", name="Redirect").click()
    page.get_by_text("now go to PACS").wait_for()
    node.wait_until_idle()
    assert "has reached PACS" in (timeline := fetch_timeline()) and "sr to PACS" in timeline
    assert "nothing is wrong" in get_region_text("Health") and len(node.get_results(images)) == 1
    assert page.get_by_role("region", name="Turnaround").get_by_role("img").count() == 1

    user.fill("From", str(TODAY))
    user.press("Queue")
    assert "1 search to make" in get_region_text("Backfill")
    user.press("Cancel the rest")
    assert not node.query_rows(select(Job).filter_by(kind="backfill"))

    page.set_viewport_size({"width": 420, "height": 800})
    user.fill("Name", "router")
    user.press("Add user")
    page.get_by_role("region", name="Users").get_by_text("router").first.click()
    page.get_by_role("button", name="New token").click()
    headers = {"Authorization": f"Bearer {page.locator('#token').inner_text()}"}
    assert create_client(node.context).get("/api/v1/worklist", headers=headers).status_code == 200
    user.press("Scanner drift", "link")
    assert f"{TODAY:%Y-%m}" in page.inner_text("table")
