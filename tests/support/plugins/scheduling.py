"""Assigns tests to xdist's workers, so that each service and module fixture starts once."""

import pytest

# Tests that use the same service share a group. Some use two, so those services share one too.
SERVICE_GROUPS = {
    "postgres": "postgres-dask",
    "dask_cluster": "postgres-dask",
    "chromium": "chromium-orthanc",
    "orthanc_server": "chromium-orthanc",
}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the endurance tests in full")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            groups = (SERVICE_GROUPS[name] for name in item.fixturenames if name in SERVICE_GROUPS)
            item.add_marker(pytest.mark.xdist_group(next(groups, item.module.__name__)))
