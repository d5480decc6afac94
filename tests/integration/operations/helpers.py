"""Scenarios and queries that the tests of operations share."""

from contextlib import suppress

from sqlalchemy import select

from agent.db.models import Job
from agent.demo.phantom import Lesion
from agent.operations.status import read_status
from tests.support.factories import UPPER, make_annotation_sr, make_ct_series, make_phantom
from tests.support.simulation.faults import Fault, SimulatedCrash

PRIOR_LESIONS = (Lesion(UPPER, 7),)


def make_prior_series(**attributes):
    """Return a CT of a year ago, on which the default phantom's nodule is smaller."""
    return make_ct_series(make_phantom(PRIOR_LESIONS), 365, **attributes)


def send_annotated_study(node, **attributes):
    images = make_ct_series(**attributes)
    node.send(*images, make_annotation_sr(images))
    return images


def analyze_study_with_prior(node, **attributes):
    """Analyze a study with a growing nodule. The PACS holds it and its prior. Return both."""
    prior, current = make_prior_series(**attributes), make_ct_series(**attributes)
    node.pacs.add([*prior, *current])
    assert node.analyze(current, make_annotation_sr(current)).nodules[0].change == "growing"
    return prior, current


def get_problem_text(node):
    return "\n".join(read_status(node.context).problems)


def get_delivery_states(node, **filters):
    return node.query_rows(select(Job.state).filter_by(kind="delivery", **filters))


def find_traces(directory, *texts):
    """Return each file under `directory` with each of `texts` that it contains."""
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return [(path, text) for path in contents for text in texts if text.encode() in contents[path]]


def assert_recovery(node, *studies, revision_count=1):
    """Wait until no job or alarm is left, and check the result of each of `studies`."""
    unfinished_jobs = select(Job).where(Job.deadline.is_not(None))
    node.wait_until(lambda: node.is_idle() and not node.query_rows(unfinished_jobs))
    node.wait_until(lambda: not get_problem_text(node))
    for images in studies:
        assert [nodule.change for nodule in node.wait_for_findings(images).nodules] == ["baseline"]
        assert len(node.get_results(images)) == revision_count


def crash_at(faults, operation, skip_count, function):
    """Call `function`, and kill it after `skip_count` fault points. Return whether it got that far."""
    faults.fault = Fault("crash", operation, skip_count)
    with suppress(SimulatedCrash), faults.activate():
        function()
    has_crashed, faults.has_crashed, faults.fault = faults.has_crashed, False, None
    return has_crashed
