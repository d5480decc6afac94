"""The shrinking and the replay of a failure, with destinations that lose what they acknowledge."""

import pytest

from agent.network.interfaces import Stored
from tests.support.simulation.machine import Run, shrink_run
from tests.support.simulation.memory_peers import InMemoryDestination
from tests.support.simulation.site import InvariantError, simulate_site


def test_failure_shrinks_to_a_replay_that_fails_too(tmp_path, monkeypatch):
    monkeypatch.setattr(InMemoryDestination, "_store", lambda *_: Stored())
    steps = [("kill_worker", {}), ("push_study", {"diameters_mm": ()}), ("converge", {})]
    run = shrink_run(Run({"outputs": ("sr",)}, steps), "destination holds no revision")
    assert run.steps == steps[1:]
    namespace = {"simulate_site": simulate_site}
    exec(run.format_replay(), namespace)
    with pytest.raises(InvariantError, match="destination holds no revision"):
        namespace["test_replay"](tmp_path)
