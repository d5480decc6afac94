"""An arrow drawn in OHIF gives results that OHIF shows. Slow, so `make ohif` runs it and CI does not."""

import json
import os
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agent.demo.archive import LOOPBACK
from agent.reporting.images.canvas import get_nodule_colour
from tests.support.browser import open_chromium_page
from tests.support.dicom.files import load_datasets
from tests.support.environment import wait_until
from tests.support.peers.orthanc import run_storescu

NODULE = (56.19, 86.35, -115.0)
SOURCE = {
    "name": "orthanc",
    "qidoRoot": "/dicom-web",
    "wadoRoot": "/dicom-web",
    "imageRendering": "wadors",
    "thumbnailRendering": "wadors",
    "enableStudyLazyLoad": True,
}
CONFIG = {
    "routerBasename": None,
    "extensions": [],
    "modes": [],
    "investigationalUseDialog": {"option": "never"},
    "defaultDataSourceName": "orthanc",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "orthanc",
            "configuration": SOURCE,
        }
    ],
}
VIEWPORT = """const services = window.services;
    const active = services.viewportGridService.getActiveViewportId();
    const viewport = services.cornerstoneViewportService.getCornerstoneViewport(active);"""


class OhifRequestHandler(SimpleHTTPRequestHandler):
    """OHIF's files, with its DICOMweb requests passed to Orthanc."""

    def do_GET(self):
        if self.path.startswith("/dicom-web"):
            return self.do_POST()
        if self.path == "/app-config.js":
            return self.send_body(
                200, "text/javascript", f"window.config = {json.dumps(CONFIG)}".encode()
            )
        if not Path(self.translate_path(self.path)).is_file():
            self.path = "/index.html"
        super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        headers = {
            name: self.headers[name]
            for name in ("Accept", "Content-Type", "Host")
            if name in self.headers
        }
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(self.server.orthanc + self.path, body, headers)
            )
        except urllib.error.HTTPError as error:
            reply = error
        self.send_body(reply.status, reply.headers["Content-Type"], reply.read())

    def send_body(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_viewer(orthanc):
    with ThreadingHTTPServer(
        (LOOPBACK, 0), partial(OhifRequestHandler, directory=os.environ["OHIF_DIST"])
    ) as server:
        server.orthanc = orthanc.url
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}"
        server.shutdown()


def to_screen_coordinates(page, position):
    script = f"""(at) => {{ {VIEWPORT}
        const box = viewport.element.getBoundingClientRect();
        const [x, y] = viewport.worldToCanvas(at);
        return [box.x + x, box.y + y]; }}"""
    return np.array(page.evaluate(script, list(position)))


def get_displayed_z(page):
    return page.evaluate(f"() => {{ {VIEWPORT} return viewport?.getCamera().focalPoint[2]; }}")


def open_series(page, url, description):
    page.goto(url)
    page.get_by_text(description).first.dblclick()
    wait_until(
        lambda: page.wait_for_timeout(500) or abs((get_displayed_z(page) or 0) - NODULE[2]) < 12
    )
    page.wait_for_timeout(3000)


def test_journey_of_an_arrow_from_ohif_and_back(request, data, orthanc, live_node):
    series = data / "series" / "LIDC-IDRI-0001"
    screenshot_directory = Path(os.environ["OHIF_DIST"]).parents[1]
    images = load_datasets(series)
    with (
        serve_viewer(orthanc) as origin,
        open_chromium_page("--use-angle=swiftshader", "--enable-unsafe-swiftshader") as page,
    ):
        request.addfinalizer(lambda: print("Screenshots are in", screenshot_directory))
        run_storescu(orthanc.port, "PACS", series)
        live_node.start(pacs_class=None)
        url = f"{origin}/viewer?StudyInstanceUIDs={images[0].StudyInstanceUID}"
        page.set_default_timeout(25_000)
        page.add_init_script("localStorage.setItem('shownTours', '[\"basicViewerTour\"]')")
        try:
            page.goto(url)
            page.locator(".viewport-element canvas").first.wait_for()
            page.wait_for_function(f"() => {{ {VIEWPORT} return viewport?.getImageData(); }}")
            annotated_image = next(
                image for image in images if image.ImagePositionPatient[2] == NODULE[2]
            )
            page.evaluate(
                f"async (uid) => {{ {VIEWPORT}"
                "await viewport.setImageIdIndex(viewport.getImageIds().findIndex((id) => id.includes(uid))); }",
                str(annotated_image.SOPInstanceUID),
            )
            page.evaluate(
                "window.commandsManager.runCommand('setToolActiveToolbar', {toolName: 'ArrowAnnotate'}, 'CORNERSTONE')"
            )
            tip = to_screen_coordinates(page, NODULE)
            for point in (tip, tip + 70):
                page.mouse.click(*point)
                page.wait_for_timeout(600)
            page.locator("[role=dialog] input").fill("nodule")
            page.locator("[role=dialog]").get_by_role("button", name="Save").click()
            page.get_by_role("button", name="Yes").click()
            # OHIF 3.13 hides "Create SR" while there are only arrows, so run that button's command.
            page.evaluate(
                "(uid) => { window.commandsManager.run('promptSaveReport',"
                "{StudyInstanceUID: uid, measurementFilter: () => true}); }",
                str(images[0].StudyInstanceUID),
            )
            page.locator("[role=dialog]").get_by_role("button", name="Save").click()
            saved = wait_until(
                lambda: page.wait_for_timeout(300) or orthanc.find_instances(Modality="SR")
            )
            # As a forwarding rule of the PACS would. The node then fetches the CT for itself.
            orthanc.request("/modalities/node/store", json.dumps(saved).encode())
            (nodule,) = live_node.wait_for_findings(images).nodules
            assert nodule.position_mm == pytest.approx(NODULE, abs=3)

            open_series(page, url, "Perinode outlines")
            page.screenshot(path=screenshot_directory / "seg.png")
            x, y = to_screen_coordinates(
                page, (*nodule.position_mm[:2], get_displayed_z(page))
            ).astype(int)
            patch = np.array(Image.open(screenshot_directory / "seg.png").convert("RGB"), int)[
                y - 15 : y + 15, x - 15 : x + 15
            ]
            assert get_nodule_colour(1)[1] > get_nodule_colour(1)[0]
            assert (patch[..., 1] > patch[..., 0] + 30).mean() > 0.2

            open_series(page, url, "Perinode report")
            assert abs(get_displayed_z(page) - nodule.position_mm[2]) < 2.5
            overlay_text = " ".join(page.locator(".svg-layer text").all_text_contents())
            assert f"Probability of cancer: {100 * nodule.risk.probability:.2f}" in overlay_text
        finally:
            page.screenshot(path=screenshot_directory / "last.png")
