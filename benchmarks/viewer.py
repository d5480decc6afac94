"""The study's page in Chromium, against a node that has just started."""

import time
from datetime import date, timedelta

from agent.demo.archive import find_free_port
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from benchmarks.nodes import create_node_without_detector
from benchmarks.timing import CURRENT_CHEST, LESIONS, PRIOR_CHEST, format_duration, make_full_scan
from tests.support.browser import open_chromium_page
from tests.support.web_client import PASSWORD, add_users

SLICE_COUNT = 400
SCROLL_STEP_COUNT = 120
_SCROLL = """async (steps) => {
    const canvas = document.querySelector("canvas"), start = performance.now();
    for (let step = 0; step < steps; step++) {
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 1 }));
        do await new Promise(requestAnimationFrame);
        while (document.querySelector('.pane[aria-busy="true"]'));
    }
    return (1000 * steps) / (performance.now() - start);
}"""


def benchmark_viewer(directory):
    """Yield the time to the first image and the scroll rate, alone and next to a prior."""
    live_node, port = create_node_without_detector(directory), find_free_port()
    with live_node.resources, live_node.running, open_chromium_page() as page:
        live_node.start(pacs={"roles": ["sender", "destination"]}, analysis={"quiet_seconds": 2})
        for chest, days in ((PRIOR_CHEST, 365), (CURRENT_CHEST, 0)):
            images = build_ct_series(
                make_full_scan(chest, SLICE_COUNT), date.today() - timedelta(days)
            )
            live_node.analyze(
                images,
                build_annotation_sr(
                    images, [chest.to_scan_position(lesion.position) for lesion in LESIONS]
                ),
            )
        add_users(live_node.context)
        for study_id, name in ((1, "One scan"), (2, "Beside its prior")):
            live_node.stop()
            (directory / "node.log").unlink(missing_ok=True)
            live_node.configure(web={"port": port}).spawn()
            live_node.wait_until_listening()
            # Its worker loads the models meanwhile.
            time.sleep(12)
            page.goto(f"http://127.0.0.1:{port}/")
            page.get_by_label("Name").fill("radiologist")
            page.get_by_label("Password").fill(PASSWORD)
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Sign out").wait_for()
            start = time.perf_counter()
            page.goto(f"http://127.0.0.1:{port}/studies/{study_id}")
            page.wait_for_function("() => document.querySelector('.pane').dataset.index")
            yield f"{name}: the first image", format_duration(time.perf_counter() - start), "1 s"
            if study_id == 2:
                page.locator("[data-aligned]").wait_for()
                yield (
                    f"{name}: until the two are aligned",
                    format_duration(time.perf_counter() - start),
                    "",
                )
            yield (
                f"{name}: slices a second",
                f"{page.evaluate(_SCROLL, SCROLL_STEP_COUNT):.0f}",
                "30",
            )
