"""A study's purpose and date, and a radiologist's corrections of them."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import Study
from agent.reporting.text.report import format_report
from tests.support.environment import TODAY
from tests.support.factories import make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import make_study_form_poster
from tests.support.screening.pipeline_steps import (
    SR_ONLY,
    annotate_and_analyze,
    get_review_item_kinds,
    make_small_lesion_prior,
)

RULES = [
    {"matches": "trauma", "purpose": "incidental"},
    {"field": "station", "matches": "^ER", "purpose": "ignore"},
]


def test_rule_makes_study_incidental(node):
    node.start(rules=RULES, **SR_ONLY)
    findings = annotate_and_analyze(node, make_ct_series(StudyDescription="Chest TRAUMA"))
    assert node.query_rows(select(Study.ruled_purpose)) == ["incidental"]
    assert findings.lung_rads is None
    assert findings.binding.guideline == "fleischner"
    assert findings.binding.action.code == "ct_pet_or_sampling"


def test_rule_ignores_study(node):
    assert annotate_and_analyze(node.start(rules=RULES), make_ct_series(StationName="ER1")) is None


def analyze_trauma_study(node):
    return analyze_annotated_study(node, StudyDescription="CT chest trauma")


@pytest.fixture
def trauma_study(node):
    return node.start_from_snapshot(analyze_trauma_study, **SR_ONLY)


def test_incidental_study_gets_fleischner_with_its_reason(node, trauma_study):
    findings = node.wait_for_findings(trauma_study)
    assert (findings.lung_rads, findings.binding.guideline) == (None, "fleischner")
    assert "because its protocol is another one (trauma)" in format_report(findings)


def test_incidental_study_does_not_enroll_patient(node, trauma_study):
    study = node.get_study(trauma_study)
    assert (study.patient.category, study.next_ct_due) == (None, None)


def test_stated_purpose_applies_until_reverted(node, trauma_study):
    post_study_form = make_study_form_poster(node, trauma_study)
    assert post_study_form("purpose", purpose="screening").lung_rads == "4A"
    assert post_study_form("undo").lung_rads is None


def analyze_future_dated_study(node):
    node.pacs.add(make_small_lesion_prior())
    return analyze_annotated_study(node, StudyDate="20370101", AcquisitionDate="20370101")


@pytest.fixture
def future_dated_study(node):
    return node.start_from_snapshot(analyze_future_dated_study, **SR_ONLY)


def test_future_date_gives_no_comparison_and_needs_review(node, future_dated_study):
    findings = node.wait_for_findings(future_dated_study)
    assert (findings.nodules[0].change, findings.due) == ("uncertain", None)
    assert get_review_item_kinds(node) == {"doubtful_date"}


def test_future_date_does_not_postpone_follow_up(node, future_dated_study):
    assert node.get_study(future_dated_study).patient.due < TODAY + timedelta(100)


def test_stated_date_applies_until_reverted(node, future_dated_study):
    post_study_form = make_study_form_poster(node, future_dated_study)
    assert post_study_form("date", day=TODAY).nodules[0].change == "growing"
    assert post_study_form("undo").nodules[0].change == "uncertain"
