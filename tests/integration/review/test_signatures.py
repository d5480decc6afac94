"""A signature makes a result final, until later evidence contradicts it."""

import pytest

from tests.integration.review.helpers import (
    Radiologist,
    get_latest_report,
    get_patient,
    get_reading_queue,
)
from tests.support.factories import make_annotation_sr, make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.study_histories import LARGE_AND_TINY_LESIONS, SR_ONLY

# The detector would show an unannotated nodule to the radiologist before the signature.
NO_DETECTOR = {"analysis": {"finder": False}, **SR_ONLY}


def test_signature_makes_report_verified_and_final(node, analyzed_study):
    Radiologist(node.restart(**SR_ONLY)).submit(analyzed_study, "sign", category="2")
    report = node.get_results(analyzed_study)[-1]
    assert (report.VerificationFlag, report.PreliminaryFlag) == ("VERIFIED", "FINAL")
    assert report.VerifyingObserverSequence[0].VerifyingObserverName.family_name == "radiologist"


def test_signature_is_reopened_by_worse_evidence_until_signed_again(node):
    lesions = LARGE_AND_TINY_LESIONS[::-1]
    node.start(**NO_DETECTOR)
    images = analyze_annotated_study(node, LARGE_AND_TINY_LESIONS, 1, annotated=lesions[:1])
    radiologist = Radiologist(node)
    radiologist.submit(images, "sign", category="2")
    node.analyze(images[:1], make_annotation_sr(images, make_phantom(lesions)))
    assert get_reading_queue(node) == [(1, "contradicted")]
    assert get_patient(node).review_reason == "contradicted"
    assert node.get_results(images)[-1].VerificationFlag == "UNVERIFIED"
    assert "the category would be 4B" in get_latest_report(node, images)
    radiologist.submit(images, "sign", category="2")
    assert get_reading_queue(node) == []


@pytest.mark.parametrize(
    ("missing_indexes", "category"), [((), "1"), ((30,), "0")], ids=["unannotated", "refused"]
)
def test_signature_is_delivered_for_study_without_nodules(node, missing_indexes, category):
    images = [image for index, image in enumerate(make_ct_series()) if index not in missing_indexes]
    assert node.start(**NO_DETECTOR).analyze(images).nodules == ()
    radiologist = Radiologist(node)
    radiologist.submit(images, "sign", category=category)
    assert f"Lung-RADS {category} (final)" in get_latest_report(node, images)
    assert f"<h2>Lung-RADS {category} (final)" in radiologist.get_page(images)
