"""The parts of the harness on which the simulation relies."""

import pytest

from agent.runtime.atomic_files import write_durably
from tests.support.simulation.faults import Fault, SimulatedCrash
from tests.support.simulation.pixels import describe_findings, make_tiny_series


def test_pixel_stand_in_measures_growth_since_a_prior(fast_node):
    fast_node.pacs.add(make_tiny_series(6, days_ago=365))
    images = make_tiny_series(10, 7)
    findings = fast_node.start().analyze(images)
    assert [nodule.change for nodule in findings.nodules] == ["growing", "new"]
    assert findings.lung_rads == "4B"
    assert fast_node.get_results(images)[-1].ImageComments == describe_findings(findings)


def test_suspended_task_continues_only_when_resumed(fast_node):
    fast_node.pacs.add(prior := make_tiny_series(6, days_ago=365))
    fast_node.start().suspend_at("retrieve")
    fast_node.send(*(images := make_tiny_series(10)))
    fast_node.advance(5)
    assert fast_node.suspender.suspended_points == ["retrieve"]
    assert not fast_node.get_study(prior).fetched_series
    fast_node.resume("retrieve")
    assert [study.unusable for study in fast_node.wait_for_findings(images).priors] == [None]


def test_injected_crash_runs_no_cleanup(faults, tmp_path):
    faults.fault = Fault("crash", "file", skip_count=1)
    with pytest.raises(SimulatedCrash), faults.activate():
        write_durably(tmp_path / "result", b"content")
    assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
