"""A nodule keeps its identity across studies, in whatever order they arrive."""

import pytest

from agent.demo.phantom import Lesion
from tests.support.factories import (
    LOWER,
    TWO_LESIONS,
    make_ct_series,
    make_phantom,
)
from tests.support.node_base import NO_ARCHIVE
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.pipeline_steps import (
    SMALL_LESION,
    SR_ONLY,
    annotate_and_analyze,
    count_received_files,
)


def get_identifiers(nodules):
    return [(nodule.tracking_uid, nodule.number) for nodule in nodules]


def analyze_baseline_and_unannotated_follow_up(node):
    """Return the nodules of both studies. The second lesion has resolved in the follow-up."""
    baseline = node.wait_for_findings(analyze_annotated_study(node, TWO_LESIONS, 730))
    follow_up = node.analyze(make_ct_series(make_phantom(inflation=1.05), days_ago=365))
    return baseline.nodules, follow_up.nodules


@pytest.fixture
def tracked_nodules(node):
    return node.start_from_snapshot(analyze_baseline_and_unannotated_follow_up, **SR_ONLY)


def test_follow_up_keeps_nodule_identifiers(tracked_nodules):
    baseline_nodules, follow_up_nodules = tracked_nodules
    assert get_identifiers(follow_up_nodules) == get_identifiers(baseline_nodules)


def test_follow_up_assesses_prior_nodules_without_annotation(tracked_nodules):
    _, nodules = tracked_nodules
    assert [(nodule.source, nodule.change, nodule.lung_rads) for nodule in nodules] == [
        ("prior", "stable", "3"),
        ("prior", "resolved", None),
    ]


def test_second_follow_up_drops_resolved_nodule_and_downgrades_stable_one(node, tracked_nodules):
    baseline_nodules, _ = tracked_nodules
    (nodule,) = node.analyze(make_ct_series()).nodules
    assert (nodule.tracking_uid, nodule.lung_rads) == (baseline_nodules[0].tracking_uid, "2")


def analyze_prior_after_current_study(node):
    """Return the current images, their first nodules, and the prior's nodules."""
    images = analyze_annotated_study(node, TWO_LESIONS, annotated=TWO_LESIONS[::-1])
    first_nodules = node.wait_for_findings(images).nodules
    return images, first_nodules, annotate_and_analyze(node, make_ct_series(days_ago=200)).nodules


def test_late_prior_adopts_identifiers_of_current_study(node):
    _, nodules, prior_nodules = node.start_from_snapshot(
        analyze_prior_after_current_study, **SR_ONLY
    )
    assert get_identifiers(prior_nodules) == [(nodules[1].tracking_uid, 2)]


def test_late_prior_revises_recent_result(node):
    images, *_ = node.start_from_snapshot(analyze_prior_after_current_study, **SR_ONLY)
    assert [nodule.change for nodule in node.wait_for_findings(images).nodules] == ["new", "stable"]
    assert len(node.get_results(images)) == 2


def test_late_prior_of_old_study_creates_review_item_and_revision(node):
    images = analyze_annotated_study(node.start(**SR_ONLY), [Lesion(LOWER, 7)], 30)
    assert node.wait_for_findings(images).lung_rads == "3"
    node.analyze(make_ct_series(make_phantom([]), days_ago=400))
    assert node.wait_for_findings(images).lung_rads == "4A"
    assert len(node.get_results(images)) == 2
    assert node.get_study(images).patient.review_reason == "raised"


def analyze_and_purge_study(node):
    images = analyze_annotated_study(node, SMALL_LESION, 365)
    # Only the annotation remains.
    node.wait_until(lambda: count_received_files(node, images) == 1)
    return images


@pytest.fixture
def purged_study(node):
    settings = {"pacs": NO_ARCHIVE["pacs"] | SR_ONLY["pacs"], "storage": {"keep_days": 0}}
    return node.start_from_snapshot(analyze_and_purge_study, **settings)


def test_purged_study_keeps_its_findings(node, purged_study):
    assert len(node.wait_for_findings(purged_study).nodules) == 1


def test_purged_study_is_compared_as_prior(node, purged_study):
    (nodule,) = node.analyze(make_ct_series()).nodules
    assert (nodule.source, nodule.change) == ("prior", "growing")
