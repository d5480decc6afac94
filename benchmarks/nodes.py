"""A node for the benchmarks that time something other than the analysis."""

from tests.support.live_node import LiveNode


def create_node_without_detector(directory):
    """Return a `LiveNode` in `directory` with the detector off and short intake timeouts."""
    node = LiveNode(directory)
    node.base_settings["analysis"] = {"finder": False, "quiet_seconds": 0.3, "patience_seconds": 2}
    return node
