"""A radiologist corrects a nodule's size, type, lobe or margin."""

import re

import pytest

from agent.demo.phantom import Lesion
from agent.reporting.text.report import format_report
from tests.integration.review.helpers import Radiologist, get_latest_report, get_patient
from tests.support.factories import ONE_LESION, TWO_LESIONS, UPPER
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.study_histories import GROWN_LESIONS, SR_ONLY

FORM = "nodules/1/interpretation"
SMALLER_AXES = {"long_axis_mm": 7.4, "short_axis_mm": 6}


def analyze_grown_nodule(node):
    prior = analyze_annotated_study(node, TWO_LESIONS, 365)
    return prior, analyze_annotated_study(node, GROWN_LESIONS, annotated=())


@pytest.fixture
def images(node):
    return node.start_from_snapshot(analyze_annotated_study, ONE_LESION, 30, **SR_ONLY)


@pytest.mark.parametrize(
    ("fields", "category", "expected_text"),
    [
        (SMALLER_AXES, "3", "7.4 x 6.0 mm (mean 6.7 mm)"),
        ({"type": "non_solid"}, "2", "Perinode takes it for solid"),
        ({"type": "part_solid", "solid_core_mm": 8.5}, "4B", "solid component 8.5 mm"),
        ({"lobe": "right_middle"}, "4A", "Right middle lobe, series 1, image"),
        ({"margin": "spiculated"}, "4A", "solid, spiculated"),
        ({"kind": "fat"}, "1", "contains fat"),
    ],
)
def test_correction_revises_result_until_undone(node, images, fields, category, expected_text):
    original, radiologist = node.wait_for_findings(images), Radiologist(node)
    findings = radiologist.submit(images, FORM, **fields)
    assert (findings.lung_rads, get_patient(node).due) == (category, findings.due)
    assert findings.nodules[0].risk.probability != original.nodules[0].risk.probability
    assert expected_text in get_latest_report(node, images)
    assert radiologist.undo_last_decision(images).model_dump_json() == original.model_dump_json()
    assert get_latest_report(node, images) == format_report(original)
    assert "PACS has revision 3." in radiologist.get_page(images)


def test_correction_survives_reprocessing_and_can_still_be_undone(node, cli, images):
    original, radiologist = node.wait_for_findings(images), Radiologist(node)
    radiologist.submit(images, FORM, **SMALLER_AXES)
    cli("reprocess", "--all", *node.config_option)
    assert node.wait_for_findings(images).lung_rads == "3"
    assert radiologist.undo_last_decision(images).model_dump_json() == original.model_dump_json()
    assert "PACS has revision 3." in radiologist.get_page(images)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"long_axis_mm": 9}, "both axes"),
        ({"long_axis_mm": "nan", "short_axis_mm": 3}, "from 1 to 150"),
        ({"type": "part_solid"}, "solid core too"),
        ({"solid_core_mm": 30}, "cannot be larger"),
    ],
)
def test_correction_refuses_inconsistent_values(node, images, fields, cause):
    assert cause in Radiologist(node).try_submit(images, FORM, **fields)


def test_corrected_size_is_reported_with_its_growth(node):
    _, images = node.start_from_snapshot(analyze_grown_nodule, **SR_ONLY)
    Radiologist(node).submit(images, FORM, long_axis_mm=20, short_axis_mm=18)
    report = get_latest_report(node, images)
    assert re.search(r"mean 19.0 mm\), grown from [\d.]+ mm on ", report)


def test_corrected_type_and_lobe_apply_to_later_study(node):
    prior, images = node.start_from_snapshot(analyze_grown_nodule, **SR_ONLY)
    Radiologist(node).submit(prior, "nodules/2/interpretation", type="non_solid", lobe="left_upper")
    nodule = node.wait_for_findings(images).nodules[1]
    assert (nodule.type, nodule.location.lobe) == ("non_solid", "left_upper")


def test_corrected_core_applies_to_later_study_until_type_is_corrected(node):
    lesions = [Lesion(UPPER, 16, -550, 7)]
    node.start(**SR_ONLY)
    prior = analyze_annotated_study(node, lesions, 365)
    radiologist = Radiologist(node)
    radiologist.submit(prior, FORM, solid_core_mm=3)
    images = analyze_annotated_study(node, lesions, annotated=())
    assert node.wait_for_findings(images).nodules[0].reader_values.solid_core_mm == 3
    (nodule,) = radiologist.submit(images, FORM, type="non_solid").nodules
    assert nodule.reader_values.solid_core_mm is None
