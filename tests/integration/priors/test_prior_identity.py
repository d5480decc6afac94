"""A prior is compared only if its patient and its date are unambiguous."""

import pytest
from sqlalchemy import select

from agent.db.models import Patient
from agent.reporting.text.report import format_report
from tests.support.environment import TODAY
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import make_study_form_poster
from tests.support.screening.pipeline_steps import (
    SR_ONLY,
    analyze_datasets,
    annotate_and_analyze,
    get_review_item_kinds,
    make_small_lesion_prior,
)

OTHER_NAME = {"PatientName": "Other^Person", "PatientBirthDate": ""}
FUTURE_DATE = {"StudyDate": "20370101", "AcquisitionDate": "20370101"}


@pytest.mark.parametrize(
    ("current_identity", "prior_identity", "expected_change"),
    [
        ({}, {"PatientID": "PHANTOM-10"}, "baseline"),
        ({"IssuerOfPatientID": "HERE"}, {"IssuerOfPatientID": "ELSEWHERE"}, "baseline"),
        ({}, {"PatientBirthDate": "19700101"}, "uncertain"),
        ({}, {"PatientSex": "M"}, "uncertain"),
        ({"PatientID": ""}, {"PatientID": ""}, "uncertain"),
        ({"PatientID": "P*"}, {"PatientID": "P*"}, "uncertain"),
    ],
    ids=["id", "issuer", "birth date", "sex", "empty id", "wildcard id"],
)
def test_other_patient_study_is_neither_retrieved_nor_compared(
    node, current_identity, prior_identity, expected_change
):
    node.pacs.add(archived := make_small_lesion_prior(365, **prior_identity))
    node.pacs.ignores_patient_id = True
    images = analyze_annotated_study(node.start(**SR_ONLY), **current_identity)
    assert node.get_study(archived) is None
    node.analyze(make_small_lesion_prior(200, **prior_identity))
    findings = node.wait_for_findings(images)
    assert all(prior.unusable.code == "doubtful_patient" for prior in findings.priors)
    assert findings.nodules[0].change == expected_change


def test_absent_issuer_defaults_to_peer_issuer(node):
    node.pacs.add(make_small_lesion_prior())
    node.start(pacs={"issuer": "HOSPITAL", **SR_ONLY["pacs"]})
    findings = annotate_and_analyze(node, make_ct_series(IssuerOfPatientID="HOSPITAL"))
    assert findings.nodules[0].change == "growing"


def analyze_study_with_ambiguous_prior(node):
    node.pacs.add(make_small_lesion_prior(**OTHER_NAME))
    return analyze_annotated_study(node)


def test_ambiguous_prior_needs_review(node):
    images = node.start_from_snapshot(analyze_study_with_ambiguous_prior, **SR_ONLY)
    assert node.wait_for_findings(images).nodules[0].change == "uncertain"
    assert get_review_item_kinds(node) == {"doubtful_prior"}


def test_ambiguous_prior_decisions_apply_until_reverted(node):
    images = node.start_from_snapshot(analyze_study_with_ambiguous_prior, **SR_ONLY)
    post_study_form = make_study_form_poster(node, images)
    other_patient_id = max(node.query_rows(select(Patient.id)))
    for is_same, expected_change in (("false", "baseline"), ("true", "growing")):
        findings = post_study_form("records", other=other_patient_id, same=is_same)
        assert findings.nodules[0].change == expected_change
        assert get_review_item_kinds(node) == set()
        assert post_study_form("undo").nodules[0].change == "uncertain"
        assert get_review_item_kinds(node) == {"doubtful_prior"}


def analyze_offline_with_prior(output_directory, prior_attributes, current_attributes):
    prior, images = (
        make_small_lesion_prior(**prior_attributes),
        make_ct_series(**current_attributes),
    )
    return analyze_datasets(output_directory, *prior, *images, make_annotation_sr(images))


@pytest.mark.parametrize(
    ("prior_attributes", "current_attributes", "expected_text"),
    [
        (OTHER_NAME, {}, "may not be the same"),
        (FUTURE_DATE, {}, "in the future"),
        ({}, FUTURE_DATE, "in the future"),
        ({"StudyDate": "19590101", "AcquisitionDate": ""}, {}, "before the patient's birth"),
    ],
)
def test_offline_analysis_does_not_compare_ambiguous_patient_or_date(
    tmp_path, prior_attributes, current_attributes, expected_text
):
    findings = analyze_offline_with_prior(tmp_path, prior_attributes, current_attributes)
    assert findings.nodules[0].change == "uncertain"
    assert expected_text in format_report(findings)
    assert findings.due is None or findings.due.year <= TODAY.year + 1


@pytest.mark.parametrize(
    ("prior_attributes", "current_attributes"),
    [
        ({"PatientName": "PHANTOM^synthétic^M", "PatientBirthDate": ""}, {}),
        ({}, {"AcquisitionDate": "20000101"}),
    ],
    ids=["name spelling", "acquisition date"],
)
def test_offline_analysis_compares_despite_minor_discrepancy(
    tmp_path, prior_attributes, current_attributes
):
    findings = analyze_offline_with_prior(tmp_path, prior_attributes, current_attributes)
    assert findings.nodules[0].change == "growing"
    assert findings.due is None or findings.due.year <= TODAY.year + 1
