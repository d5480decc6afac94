"""Fixtures for external services. Each starts once, in the worker that `scheduling.py` gives it."""

import re

import pytest

from agent.demo.archive import LOOPBACK
from tests.support.browser import VIEWPORT, launch_chromium
from tests.support.peers.orthanc import find_dicomweb_plugin, run_orthanc
from tests.support.peers.postgres import run_postgres
from tests.support.plugins.network_isolation import is_network_isolated

# A form that is returned for correction or confirmation has one of these statuses.
EXPECTED_CONSOLE_ERROR = re.compile("status of 40[09]")


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def dask_cluster():
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    # By default, a killed worker that takes over 15 s to restart is closed for good.
    dask = pytest.importorskip("dask")
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "5m"}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            preload=["agent.pipeline.dask_worker"],
        ) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="session")
def orthanc_server(tmp_path_factory):
    if not is_network_isolated():
        pytest.skip("needs a network namespace to hold Orthanc")
    with run_orthanc(
        tmp_path_factory.mktemp("orthanc"), Plugins=[find_dicomweb_plugin()]
    ) as server:
        yield server


@pytest.fixture
def orthanc(orthanc_server, live_node):
    """An empty Orthanc that is the PACS of `live_node`. Start the node with `pacs_class=None`."""
    orthanc_server.delete_patients()
    orthanc_server.register_node(live_node.port)
    live_node.pacs.port = orthanc_server.port
    return orthanc_server


@pytest.fixture(scope="session")
def chromium():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    """A page in a new browser context. An error in a script or on the console fails the test."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and not EXPECTED_CONSOLE_ERROR.search(message.text):
            errors.append(message.text)

    page = chromium.new_page(viewport=VIEWPORT)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_console_error)
    yield page
    page.close()
    assert errors == []
