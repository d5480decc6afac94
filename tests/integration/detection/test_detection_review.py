"""A node's detections are unconfirmed until a radiologist decides on them."""

import pytest

from tests.support.factories import (
    TWO_LESIONS,
    UPPER,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
)
from tests.support.screening.actions import review_study
from tests.support.screening.pipeline_steps import (
    SR_ONLY,
    get_latest_sr_values,
    start_with_small_lesion_study,
    start_with_unannotated_study,
)


def test_detector_finds_nodule_in_unannotated_ct(node):
    (nodule,) = node.wait_for_findings(start_with_unannotated_study(node)).nodules
    assert nodule.position_mm == pytest.approx(make_phantom().to_scan_position(UPPER), abs=1.5)
    assert (nodule.source, nodule.confirmed) == ("finder", False)


def test_detection_gives_category_without_due_date(node):
    findings = node.wait_for_findings(start_with_unannotated_study(node))
    assert (findings.lung_rads, findings.due) == ("4A", None)


def test_detection_is_reported_as_unconfirmed(node):
    images = start_with_unannotated_study(node)
    assert "rests on an unconfirmed nodule" in get_latest_sr_values(node, images, "Summary")[0]
    assert node.get_study(images).patient.review_reason == "unconfirmed"


def test_annotation_confirms_detection(node):
    images = start_with_unannotated_study(node)
    (detection,) = node.wait_for_findings(images).nodules
    node.send(make_annotation_sr(images))
    findings = node.wait_for_findings(images)
    (nodule,) = findings.nodules
    assert (nodule.source, nodule.tracking_uid) == ("reader", detection.tracking_uid)
    assert findings.due is not None


def accept_first_and_reject_second_detection(node):
    node.analyze(images := make_ct_series(make_phantom(TWO_LESIONS), days_ago=365))
    review_study(node, images, "record_verdict", 1, "accept")
    return review_study(node, images, "record_verdict", 2, "reject")


def test_review_confirms_accepted_and_removes_rejected_detection(node):
    findings = node.start_from_snapshot(accept_first_and_reject_second_detection, **SR_ONLY)
    assert [(nodule.number, nodule.confirmed) for nodule in findings.nodules] == [(1, True)]


def test_follow_up_tracks_accepted_and_omits_rejected_detection(node):
    node.start_from_snapshot(accept_first_and_reject_second_detection, **SR_ONLY)
    findings = node.analyze(make_ct_series(make_phantom(TWO_LESIONS, inflation=1.04)))
    assert [(nodule.number, nodule.source) for nodule in findings.nodules] == [(1, "prior")]


def test_rejected_detection_is_reported_again_after_growth(node):
    assert not review_study(
        node, start_with_small_lesion_study(node), "record_verdict", 1, "reject"
    ).nodules
    (nodule,) = node.analyze(make_ct_series()).nodules
    assert (nodule.number, nodule.change, nodule.confirmed) == (1, "growing", False)


def test_scan_without_detections_is_not_reported_as_normal(node):
    images = make_ct_series(make_phantom([]))
    findings = node.start().analyze(images)
    assert (findings.nodules, findings.lung_rads) == ((), None)
    (summary,) = get_latest_sr_values(node, images, "Summary")
    assert "does not mean that the scan is normal" in summary
