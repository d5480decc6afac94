"""Settings and caches that hold for the whole test run."""

import gc
import logging
import os
import shutil
import tempfile
from functools import partial, partialmethod

import hypothesis
import pytest
from pynetdicom.transport import AssociationServer

from agent.network.dimse.pynetdicom_patches import suppressed_logging
from agent.runtime import clock
from tests.support.caching import CACHE_VARIABLE, install_shared_caches
from tests.support.cli_runner import CliRunner
from tests.support.environment import SHARED

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """Create the run's cache directory, which xdist's workers inherit."""
    if CACHE_VARIABLE not in os.environ:
        os.environ[CACHE_VARIABLE] = tempfile.mkdtemp(prefix="perinode-tests-")
        config.add_cleanup(partial(shutil.rmtree, os.environ[CACHE_VARIABLE], ignore_errors=True))


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _lenient_pydicom():
    """Tests write the invalid values that scanners do."""
    with suppressed_logging:
        yield


@pytest.fixture(scope="session", autouse=True)
def _session_patches():
    with pytest.MonkeyPatch.context() as patch:
        install_shared_caches(patch)
        serve_forever = partialmethod(AssociationServer.serve_forever, poll_interval=0.05)
        patch.setattr(AssociationServer, "serve_forever", serve_forever)
        # It only collects garbage, every 60 polls.
        patch.setattr(AssociationServer, "service_actions", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def _system_clock():
    yield
    clock.set_source(clock.TimeSource())


@pytest.fixture(scope="session")
def data():
    """The directory of the real data."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture
def cli(capsys, monkeypatch):
    # `serve` replaces the handlers with one on a stream that closes with the test.
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    return CliRunner(capsys, monkeypatch)
