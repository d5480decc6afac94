"""Decisions on nodules need no pixels, reach the PACS and change the follow-up."""

import shutil
from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import ObservationRow
from agent.pipeline.analysis import tasks
from tests.integration.review.helpers import Radiologist, get_latest_report, get_patient
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.environment import TODAY
from tests.support.factories import TWO_LESIONS
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import record_facts, review_study, sign_study
from tests.support.screening.study_histories import (
    LARGE_AND_TINY_LESIONS,
    SR_ONLY,
    analyze_follow_up,
)


@pytest.fixture
def study_without_pixels(node, monkeypatch):
    """Two measured nodules, whose images, cache and measurement stage are gone."""
    images = node.start_from_snapshot(analyze_annotated_study, TWO_LESIONS)
    monkeypatch.delattr(tasks, "run_measurement")
    shutil.rmtree(node.context.file_store.get_received_directory(images[0].StudyInstanceUID))
    shutil.rmtree(node.context.file_store.root / "cache")
    return images


@pytest.fixture
def follow_up_of_4b(node):
    _, images = node.start_from_snapshot(
        analyze_follow_up, LARGE_AND_TINY_LESIONS, 100, 20, **SR_ONLY
    )
    assert get_patient(node).category == "4B"
    return images


def count_reported_nodules(node, images):
    return [len(get_sr_values(report, "Volume")) for report in node.get_results(images)]


def test_observations_store_volume_and_model(node, study_without_pixels):
    findings = node.wait_for_findings(study_without_pixels)
    rows = node.query_rows(select(ObservationRow).order_by(ObservationRow.id))
    assert [(row.volume_mm3, row.model_identity) for row in rows] == [
        (nodule.measurement.volume_mm3, findings.models["outline"]) for nodule in findings.nodules
    ]


def test_rejection_and_its_undo_need_no_pixels(node, study_without_pixels):
    images = study_without_pixels
    original = node.wait_for_findings(images).model_dump_json()
    (remaining,) = review_study(node, images, "record_verdict", 1, "reject").nodules
    assert remaining.number == 2
    assert review_study(node, images, "revert_decision", 1).model_dump_json() == original
    assert count_reported_nodules(node, images) == [2, 1, 2]


def test_signature_renders_images_from_retained_artifacts(node, study_without_pixels):
    images = study_without_pixels
    assert sign_study(node, images, "4X").final_lung_rads == "4X"
    assert count_reported_nodules(node, images) == [2, 2]
    assert node.get_results(images, "OT")[-1].pixel_array[110:370, 40:300].std() > 20


def test_risk_factor_that_confirms_an_assumption_sends_no_revision(node, study_without_pixels):
    record_facts(node, "risk-factors", emphysema="no")
    assert node.wait_for_findings(study_without_pixels).factors.emphysema is False
    assert count_reported_nodules(node, study_without_pixels) == [2]


def test_rejection_of_the_suspicious_nodule_closes_earlier_work_up(node, follow_up_of_4b):
    images, radiologist = follow_up_of_4b, Radiologist(node)
    radiologist.submit(images, "nodules/2", decision="reject")
    assert get_patient(node).category == "4B"
    radiologist.submit(images, "nodules/1", decision="reject")
    assert (node.get_study(images).state, get_patient(node).work_up) == ("done", False)
    radiologist.undo_last_decision(images)
    assert get_patient(node).work_up


def test_later_signature_closes_earlier_work_up(node, follow_up_of_4b):
    Radiologist(node).submit(follow_up_of_4b, "sign", category="2")
    patient = get_patient(node)
    assert patient.category == "2" and patient.due > TODAY + timedelta(300)


def test_decision_on_old_study_is_delivered_with_rejection_note(node):
    node.start(pacs={"outputs": ["sr", "seg", "rejection_note"]})
    images = analyze_annotated_study(node, TWO_LESIONS, 400)
    superseded_uids = list(node.pacs.objects)
    Radiologist(node).submit(images, "nodules/1", decision="treated")
    assert "treated and not followed" in get_latest_report(node, images)
    (note,) = node.get_results(images, "KO")
    references = [item.ReferencedSOPSequence[0] for item in note.ContentSequence[1:]]
    assert [item.ReferencedSOPInstanceUID for item in references] == superseded_uids
    assert note.ConceptNameCodeSequence[0].CodeValue == "113001"
