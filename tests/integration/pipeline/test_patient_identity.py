"""A study belongs to the patient that its images name, and corrections reach every result."""

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord, Patient
from agent.dicom.results.source_images import create_uid
from tests.support.dicom.series_variants import (
    copy_datasets,
    make_other_patient_scout,
    make_planar_annotation,
)
from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.environment import TODAY
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.screening.pipeline_steps import (
    SR_ONLY,
    annotate_and_analyze,
    get_latest_sr_values,
    get_review_item_kinds,
    make_small_lesion_prior,
    start_with_small_lesion_study,
)

OTHER_PATIENT = {"PatientID": "B", "PatientName": "Other^Person", "PatientBirthDate": "19480101"}


def analyze_study_with_other_patient_scout(node):
    images = make_ct_series()
    node.analyze(images, make_annotation_sr(images), make_other_patient_scout(images))
    return images


def test_other_patient_scout_does_not_change_study_identity(node):
    images = node.start_from_snapshot(analyze_study_with_other_patient_scout, **SR_ONLY)
    assert node.query_rows(select(Patient.external_id)) == ["PHANTOM-1"]
    assert {result.PatientID for result in node.get_results(images)} == {"PHANTOM-1"}


def test_other_patient_scout_is_reported_for_review(node, cli):
    node.start_from_snapshot(analyze_study_with_other_patient_scout, **SR_ONLY)
    assert get_review_item_kinds(node) == {"other_patient"}
    assert "Study 1 holds objects of another" in cli("status", *node.config_option)


def test_corrected_patient_id_moves_study_and_revises_later_result(node_on_each_backend):
    node, prior, images = node_on_each_backend, make_small_lesion_prior(300), make_ct_series()
    node.start(**SR_ONLY).analyze(prior)
    assert annotate_and_analyze(node, images).nodules[0].change == "growing"
    node.analyze(copy_datasets(prior, PatientID="SOMEONE-ELSE"))
    assert node.get_study(prior).patient.external_id == "SOMEONE-ELSE"
    assert node.wait_for_findings(images).nodules[0].change == "baseline"
    assert get_latest_sr_values(node, images, "Change since prior") == ["baseline"]


def test_prior_reassigned_by_archive_is_removed_from_every_result(node):
    node.pacs.add(prior := make_small_lesion_prior(730))
    images = make_ct_series(days_ago=365)
    assert annotate_and_analyze(node.start(**SR_ONLY), images).nodules[0].change == "growing"
    node.pacs.add(copy_datasets(prior, **OTHER_PATIENT))
    assert node.analyze(make_ct_series()).nodules[0].change == "stable"
    assert node.get_study(prior).patient.external_id == "B"
    assert get_latest_sr_values(node, images, "Change since prior") == ["baseline"]


def test_rejected_prior_is_removed_from_result(node):
    prior, images = start_with_small_lesion_study(node), make_ct_series()
    assert annotate_and_analyze(node, images).nodules[0].change == "growing"
    node.send(make_rejection_note(*prior))
    assert node.wait_for_findings(images).nodules[0].change == "baseline"


def analyze_archived_study(node):
    node.pacs.add(images := make_ct_series())
    node.analyze(images, make_planar_annotation(images))
    return images


@pytest.mark.parametrize(
    ("has_new_instance_uids", "expected_source"), [(False, "reader"), (True, "finder")]
)
def test_study_resent_to_other_patient_is_withdrawn(node, has_new_instance_uids, expected_source):
    misfiled = node.start_from_snapshot(analyze_archived_study, **SR_ONLY)
    if has_new_instance_uids:
        corrected = make_ct_series(**OTHER_PATIENT)
    else:
        corrected = copy_datasets(misfiled, StudyInstanceUID=create_uid(), **OTHER_PATIENT)
    node.pacs.objects.clear()
    node.pacs.add(corrected)
    node.send(*corrected)
    node.wait_until(lambda: node.get_study(misfiled).state == "ignored")
    # The annotation follows the instances that it references.
    (nodule,) = node.wait_for_findings(corrected).nodules
    assert nodule.source == expected_source
    assert node.get_study(corrected).patient.external_id == "B"
    assert node.get_study(misfiled).patient.due is None
    assert get_latest_sr_values(node, misfiled, "Volume") == []
    assert "moved" in get_latest_sr_values(node, misfiled, "Summary")[0]


def test_issuer_configured_later_does_not_split_patient(node):
    start_with_small_lesion_study(node)
    node.restart(node={"issuer": "HOSPITAL"}, **SR_ONLY)
    assert annotate_and_analyze(node, make_ct_series()).nodules[0].change == "growing"
    assert node.query_rows(select(Patient.issuer)) == ["HOSPITAL"]


def test_merge_of_conflicting_records_needs_confirmation(node, cli):
    with node.configure().context.database.write() as session:
        session.add(Patient(external_id="A", sex="male", birth_date=TODAY.replace(1948, 1, 1)))
        session.add(Patient(external_id="B", sex="female", birth_date=TODAY.replace(1960, 1, 1)))
    arguments = ("merge", "A", "B", *node.config_option)
    assert "differ in birth date and sex" in cli(*arguments, fails=True)
    assert node.query_rows(select(EventRecord)) == []
    assert "Merged" in cli(*arguments, "--despite-differences")
