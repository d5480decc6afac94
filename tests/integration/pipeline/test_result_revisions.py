"""A study's first result, its revisions, and reprocessing."""

import pytest
from sqlalchemy import select

from agent.db.models import AuditRecord, Job
from agent.jobs.queue import IS_LIVE
from agent.operations.admin_commands import reprocess_studies
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.factories import (
    ONE_LESION,
    TWO_LESIONS,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
)
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.pipeline_steps import SR_ONLY, get_latest_sr_values


def test_annotated_ct_has_baseline_findings(node, analyzed_study):
    (nodule,) = node.wait_for_findings(analyzed_study).nodules
    assert (nodule.change, nodule.lung_rads, nodule.location.side) == ("baseline", "4A", "right")


def test_annotated_ct_gets_sr_seg_and_two_captures(node, analyzed_study):
    counts = [len(node.get_results(analyzed_study, modality)) for modality in ("SR", "SEG", "OT")]
    assert counts == [1, 1, 2]


def test_sr_reports_nodule_volume(node, analyzed_study):
    assert get_latest_sr_values(node, analyzed_study, "Volume") == [pytest.approx(524, rel=0.2)]


def test_journey_annotations_are_added_and_rejected_with_detector_off(node_on_each_backend):
    node, phantom = node_on_each_backend, make_phantom(TWO_LESIONS)
    images = make_ct_series(phantom)
    node.start(analysis={"finder": False}, **SR_ONLY).analyze(images)
    assert node.get_study(images).state == "awaiting_flags"
    assert node.get_results(images) == []

    first, second = (make_annotation_sr(images, phantom, [lesion]) for lesion in TWO_LESIONS)
    node.send(first)
    (nodule,) = node.wait_for_findings(images).nodules
    node.send(second)
    assert node.wait_for_findings(images).nodules[0].tracking_uid == nodule.tracking_uid
    node.send(make_rejection_note(first, second))
    assert node.wait_for_findings(images).lung_rads is None

    reports = node.get_results(images)
    assert [len(get_sr_values(report, "Volume")) for report in reports] == [1, 2, 0]
    assert "does not mean that the scan is normal" in get_sr_values(reports[2], "Summary")[0]
    assert reports[2].SeriesDescription.endswith("revision 3")
    series = reports[2].PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    assert series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == reports[1].SOPInstanceUID


@pytest.fixture
def silently_analyzed_study(node):
    """The images of a study that was analyzed in silent mode, which is now off."""
    settings = {"node": {"silent": True}, **SR_ONLY}
    images = node.start_from_snapshot(analyze_annotated_study, ONE_LESION, 100, **settings)
    node.restart(**SR_ONLY)
    return images


def test_silent_mode_result_is_not_sent_after_silent_mode_ends(node, silently_analyzed_study):
    node.advance(60)
    assert node.wait_for_findings(silently_analyzed_study).nodules
    assert node.get_results(silently_analyzed_study) == []


def test_reprocess_sends_silent_mode_result(node, cli, silently_analyzed_study):
    cli("reprocess", "--all", "--send", *node.config_option)
    node.wait_until_idle()
    assert len(node.get_results(silently_analyzed_study)) == 1


def analyze_old_and_recent_study(node):
    return [
        analyze_annotated_study(node, days_ago=365, PatientID="OLD"),
        analyze_annotated_study(node, PatientID="NEW"),
    ]


@pytest.fixture
def requeued_studies(node):
    """The images of an old and a recent study, whose reprocessing is queued on a stopped node."""
    studies = node.start_from_snapshot(analyze_old_and_recent_study, **SR_ONLY)
    node.stop()
    assert reprocess_studies(node.context, [], False, "operator") == 2
    return studies


def test_reprocess_queues_old_and_recent_studies_behind_live_ones(node, requeued_studies):
    jobs = select(Job).filter_by(kind="analysis", state="measuring").order_by(Job.study_id)
    assert [job.send for job in node.query_rows(jobs.where(~IS_LIVE))] == [False, True]


def test_reprocess_audits_each_study(node, requeued_studies):
    rows = node.query_rows(select(AuditRecord).filter_by(actor="operator", action="reprocessed"))
    assert len(rows) == 2


def test_reprocess_does_not_resend_unchanged_results(node, requeued_studies):
    node.restart(**SR_ONLY).wait_until_idle()
    assert [len(node.get_results(images)) for images in requeued_studies] == [1, 1]
