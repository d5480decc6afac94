"""Fixtures that provide a node."""

import pytest

from tests.support.live_node import LiveNode
from tests.support.node_harness import NodeHarness
from tests.support.scenarios import analyze_annotated_study
from tests.support.simulation.faults import inject_faults
from tests.support.simulation.pixels import simulate_pixels
from tests.support.simulation.runtime import simulate_runtime


@pytest.fixture
def node(tmp_path):
    """A synchronous node that has not been configured or started."""
    with simulate_runtime(seed=0) as simulated_time, NodeHarness(tmp_path, simulated_time) as node:
        yield node


@pytest.fixture
def fast_node(node):
    """`node` with the stand-in for the pixel work. Send it the series of `make_tiny_series`."""
    with simulate_pixels():
        yield node
        node.stop()


@pytest.fixture
def faults(node):
    """A `FaultInjector` for the commits and file operations within its `activate` block."""
    with inject_faults() as injector:
        yield injector


@pytest.fixture(
    params=["SQLite", pytest.param("PostgreSQL", marks=pytest.mark.xdist_group("postgres-dask"))]
)
def node_on_each_backend(request, node):
    if request.param == "PostgreSQL":
        node.base_settings["database_url"] = request.getfixturevalue("postgres").create_database()
    return node


@pytest.fixture
def analyzed_study(node):
    """Start `node` with the delivered result of one annotated 10 mm nodule. Gives the CT's images."""
    return node.start_from_snapshot(analyze_annotated_study)


@pytest.fixture
def live_node(tmp_path):
    """A node with real threads and sockets that has not been configured or started."""
    with LiveNode(tmp_path) as node:
        yield node
