"""A radiologist corrects which nodules match across studies, or adds a seed."""

import re

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord, NoduleRow, Patient
from agent.reporting.text.report import format_report
from agent.screening.history import load_patient_history
from tests.integration.review.helpers import (
    EMPTY_LUNG,
    Radiologist,
    get_latest_report,
    get_patient,
    get_reading_queue,
    make_position_fields,
)
from tests.support.factories import TWO_LESIONS, UPPER
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.study_histories import SMALL_LESION, SR_ONLY, analyze_follow_up


@pytest.fixture
def studies(node):
    return node.start_from_snapshot(analyze_follow_up, TWO_LESIONS, **SR_ONLY)


def test_absent_match_is_one_event_and_renumbers_nothing(node, studies):
    (prior, images), radiologist = studies, Radiologist(node)
    originals = [node.wait_for_findings(series).model_dump_json() for series in studies]
    findings = radiologist.submit(images, "nodules/2/match", other=1, absent="true")
    changes = [(nodule.number, nodule.change) for nodule in findings.nodules]
    assert changes == [(1, "stable"), (2, "new")]
    assert len(node.query_rows(select(EventRecord))) == 1
    assert radiologist.undo_last_decision(images).model_dump_json() == originals[1]
    assert node.wait_for_findings(prior).model_dump_json() == originals[0]
    assert len(node.query_rows(select(NoduleRow))) == 2


def test_corrected_match_stays_one_to_one_and_follows_displaced_nodule(node, studies):
    (prior, images), radiologist = studies, Radiologist(node)
    prior_report, report = (format_report(node.wait_for_findings(series)) for series in studies)
    findings = radiologist.submit(images, "nodules/2/match", other=1, **make_position_fields(UPPER))
    matches = [nodule.history[0].measurement for nodule in findings.nodules]
    positions = [match.position_mm for match in matches if match]
    assert len(set(positions)) == len(positions) == 2 and matches[0] is None
    assert [nodule.change for nodule in findings.nodules] == ["uncertain", "shrinking", "uncertain"]
    assert get_latest_report(node, prior) == prior_report and len(node.get_results(prior)) == 1
    # Without its annotated match, the first nodule is only a detection.
    assert [nodule.source for nodule in findings.nodules] == ["finder", "reader", "prior"]
    assert get_reading_queue(node) == [(2, "finds", "unconfirmed", "unmatched")]
    radiologist.undo_last_decision(images)
    assert get_latest_report(node, images) == report


def test_match_on_empty_lung_is_shown_as_ineffective(node, studies):
    (_, images), radiologist = studies, Radiologist(node)
    radiologist.submit(images, "nodules/1/match", other=1, **EMPTY_LUNG)
    assert "match corrected. It had no effect" in radiologist.get_page(images)


def test_seed_on_empty_lung_is_shown_as_ineffective_and_needs_review(node, studies):
    (_, images), radiologist = studies, Radiologist(node)
    radiologist.submit(images, "flags", **EMPTY_LUNG)
    page = radiologist.get_page(images)
    assert re.search(r"a point on the left, image \d+. It had no effect: no nodule", page)
    assert get_reading_queue(node) == [(2, "unanalysed")]
    assert get_patient(node).review_reason == "unanalysed"
    assert node.get_results(images)[-1].CompletionFlag == "PARTIAL"


def test_seed_can_be_undone_only_once(node, analyzed_study):
    radiologist = Radiologist(node.restart(**SR_ONLY))
    radiologist.submit(analyzed_study, "flags", **EMPTY_LUNG)
    assert not radiologist.submit(analyzed_study, "undo/1").unanalysed
    assert "already undone" in radiologist.try_submit(analyzed_study, "undo/1")


def test_patient_merge_links_nodules_and_keeps_their_identifiers(node, cli):
    prior = analyze_annotated_study(node.start(**SR_ONLY), SMALL_LESION, 365)
    images = analyze_annotated_study(node, PatientID="TEMP")
    (first,), (second,) = (node.wait_for_findings(series).nodules for series in (prior, images))
    cli("merge", "TEMP", "PHANTOM-1", *node.config_option)
    (linked,) = node.wait_for_findings(images).nodules
    assert (linked.tracking_uid, linked.change) == (second.tracking_uid, "growing")
    assert node.wait_for_findings(prior).nodules[0].tracking_uid == first.tracking_uid
    with node.context.database.read() as session:
        (history,) = load_patient_history(session, session.get(Patient, 1)).timelines
    assert [timepoint.nodule.number for timepoint in history.points] == [1, 2]
