"""User input and settings reach the guideline, and its recommendation reaches every output."""

from datetime import timedelta

import pytest

from agent.reporting.text import findings as findings_text
from agent.reporting.text.report import format_report
from cadcore.guidelines.interface import compute_due_date
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.environment import TODAY, format_days_ago
from tests.support.factories import make_ct_series
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import (
    export_rows,
    make_study_form_poster,
    record_facts,
    sign_study,
)
from tests.support.screening.study_histories import SMALL_LESION, SR_ONLY

BTS_DUE_DATE = compute_due_date(TODAY - timedelta(1), 3)


def analyze_late_prior(node):
    """Return a prior that arrives after the current study, and that study."""
    images, prior = analyze_annotated_study(node), make_ct_series(days_ago=100)
    assert node.wait_for_findings(images).lung_rads == "4A"
    node.analyze(prior)
    return prior, images


@pytest.fixture
def post_study_form(node, analyzed_study):
    return make_study_form_poster(node.restart(**SR_ONLY), analyzed_study)


@pytest.fixture
def late_prior(node):
    return node.start_from_snapshot(analyze_late_prior, **SR_ONLY)


@pytest.fixture
def bts_study(node):
    settings = {"guidelines": {"screening": "BTS"}, **SR_ONLY}
    return node.start_from_snapshot(analyze_annotated_study, SMALL_LESION, 1, **settings)


def test_nodule_interpretation_sets_category_until_undone(post_study_form):
    assert post_study_form("nodules/1/interpretation", suspicious=["spiculation"]).lung_rads == "4X"
    assert post_study_form("nodules/1/interpretation", kind="subsegmental_airway").lung_rads == "2"
    assert post_study_form("undo").lung_rads == "4X"


def test_significant_finding_adds_s_modifier_to_every_output(node, analyzed_study, post_study_form):
    post_study_form("nodules/1/interpretation", suspicious=["spiculation"])
    findings = post_study_form("interpretation", significant_finding="=Aneurysm <b>")
    assert findings_text.format_heading(findings) == "Lung-RADS 4XS (provisional)"
    assert "(S): =Aneurysm <b>." in format_report(findings)
    codes = get_sr_values(node.get_results(analyzed_study)[-1], "Lung-RADS assessment")
    assert codes == ["RID50141", "RID50141", "RID50710"]
    (row,) = export_rows(node)
    assert (row["modifiers"], row["significant_finding"]) == ("S", "'=Aneurysm <b>")


def test_late_prior_revises_category(node, late_prior):
    _, images = late_prior
    assert node.wait_for_findings(images).lung_rads == "3"


def test_imported_category_of_prior_revises_later_study(node, late_prior):
    prior, images = late_prior
    record_facts(node, "final-categories", lung_rads="4XS", date=format_days_ago(100))
    assert findings_text.format_heading(node.wait_for_findings(prior)) == "Lung-RADS 4XS (final)"
    assert node.wait_for_findings(images).lung_rads == "4X"
    exported = [(row["final_lung_rads"], row["modifiers"]) for row in export_rows(node)]
    assert exported == [("", ""), ("4X", "S")]


def test_signature_on_prior_replaces_imported_category(node, late_prior):
    prior, images = late_prior
    record_facts(node, "final-categories", lung_rads="4XS", date=format_days_ago(100))
    sign_study(node, prior, "2")
    assert (node.wait_for_findings(images).lung_rads, node.get_study(prior).has_s) == ("2", False)


def test_bts_sets_the_follow_up(node, bts_study):
    patient = node.get_study(bts_study).patient
    assert patient.due == node.wait_for_findings(bts_study).due == BTS_DUE_DATE
    assert (patient.next_action, patient.category) == ("BTS 2015: CT in 3 months", None)


def test_bts_replaces_lung_rads_in_reports(node, bts_study):
    assert "Lung-RADS" not in format_report(node.wait_for_findings(bts_study))
    (report,) = node.get_results(bts_study)
    assert get_sr_values(report, "Guideline") == ["BTS 2015"]
    assert get_sr_values(report, "Lung-RADS assessment") == []


def test_bts_keeps_lung_rads_in_findings_and_exports(node, bts_study):
    findings = node.wait_for_findings(bts_study)
    assert findings.lung_rads == findings.nodules[0].lung_rads == "3"
    for row in (*export_rows(node), *export_rows(node, "nodules")):
        assert (row["guideline"], row["lung_rads"]) == ("bts", "3")
        assert row["advised_due"] == str(BTS_DUE_DATE)
    assert len(export_rows(node)) == len(export_rows(node, "nodules")) == 1


def test_incidental_nodule_is_followed_until_discharge(node):
    node.start(rules=[{"matches": "", "purpose": "incidental"}], **SR_ONLY)
    due_dates = []
    for days_ago, annotated in ((561, SMALL_LESION), (371, ()), (1, ())):
        images = analyze_annotated_study(node, SMALL_LESION, days_ago, annotated)
        due_dates.append(node.get_study(images).patient.due)
    first_day = TODAY - timedelta(561)
    assert due_dates == [compute_due_date(first_day, 6), compute_due_date(first_day, 18), None]
