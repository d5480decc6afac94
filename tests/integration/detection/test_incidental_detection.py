"""A detection on an incidental scan, from its arrival to a radiologist's decision."""

from agent.reporting.text.report import list_impression_lines
from tests.support.factories import ONE_LESION, make_annotation_sr, make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import review_study, sign_study
from tests.support.screening.patient_page import list_worklist
from tests.support.screening.pipeline_steps import SR_ONLY, get_review_item_kinds


def analyze_incidental_study(node):
    return analyze_annotated_study(node, ONE_LESION, 365, (), StudyDescription="CT chest trauma")


def test_incidental_report_gives_advice_for_detection(node):
    images = node.start_from_snapshot(analyze_incidental_study, **SR_ONLY)
    lines = list_impression_lines(node.wait_for_findings(images))
    assert "Fleischner" in lines[0] and "rests on an unconfirmed nodule" in lines[0]
    assert not any("due by" in line.lower() for line in lines)


def test_signed_detection_stays_on_worklist_until_rejected(node):
    images = node.start_from_snapshot(analyze_incidental_study, **SR_ONLY)
    sign_study(node, images, None)
    assert (list_worklist(node), get_review_item_kinds(node)) == (["PHANTOM-1"], {"unconfirmed"})
    review_study(node, images, "record_verdict", 1, "reject")
    assert node.get_study(images).patient.exit == "discharged"


def test_match_to_incidental_prior_does_not_make_patient_overdue(node):
    prior = node.start_from_snapshot(analyze_incidental_study, **SR_ONLY)
    images = analyze_annotated_study(node)
    (detection,) = node.wait_for_findings(prior).nodules
    findings = review_study(
        node, images, "correct_match", 1, node.get_study(prior), detection.position_mm
    )
    assert node.wait_for_findings(prior).due < findings.acquired.date()
    assert node.get_study(images).patient.due == findings.due


def test_annotation_of_refused_incidental_scan_awaits_radiologist(node):
    images = make_ct_series(StudyDescription="CT chest trauma")
    annotation = make_annotation_sr(images)
    findings = node.start(**SR_ONLY).analyze(images[:28] + images[34:], annotation)
    assert findings.refusal and findings.purpose == "incidental"
    assert list_worklist(node) == ["PHANTOM-1"]
    sign_study(node, images, None)
    assert list_worklist(node) == []
