"""Risk factors, final categories and outcomes revise the findings, and outcomes form a cohort."""

import csv
from datetime import timedelta

import pytest
from dateutil.relativedelta import relativedelta
from sqlalchemy import select

from agent.db.models import EventRecord, Patient
from agent.runtime import clock
from agent.screening.imports.importer import import_rows
from agent.tabular.rows import Row
from cadcore.guidelines.interface import compute_due_date
from tests.support.environment import TODAY, format_days_ago
from tests.support.factories import TWO_LESIONS, make_ct_series, make_phantom
from tests.support.scenarios import analyze_annotated_study
from tests.support.screening.actions import record_facts
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.study_histories import LARGE_AND_TINY_LESIONS, SMALL_LESION, SR_ONLY

CANCER_BIOPSY = {"diagnosis": "cancer", "method": "biopsy", "date": format_days_ago(5)}
CANCER_RESECTION = CANCER_BIOPSY | {
    "method": "resection",
    "nodule": "1",
    "date": format_days_ago(2),
}


def analyze_recent_study(node):
    return analyze_annotated_study(node, TWO_LESIONS, 10, AccessionNumber="A1")


def record_resection_and_purge(node, images):
    """Return the findings from before the outcomes."""
    record_facts(node, "risk-factors", family_history="yes")
    findings = node.wait_for_findings(images)
    record_facts(node, "outcomes", **CANCER_BIOPSY)
    record_facts(node, "outcomes", **CANCER_RESECTION)
    node.wait_until_idle()
    clock.set_time(clock.get_datetime() + timedelta(node.context.config.storage.retention_days + 1))
    node.wait_until(lambda: node.get_study(images).purged_at)
    return findings


@pytest.fixture
def images(node):
    return node.start_from_snapshot(analyze_recent_study, **SR_ONLY)


def test_risk_factor_revises_probability(node, images):
    before = node.wait_for_findings(images).nodules[0].risk.probability
    record_facts(node, "risk-factors", family_history="yes")
    assert node.wait_for_findings(images).nodules[0].risk.probability > before


def test_final_category_revises_due_date_and_remarks_on_disagreement(node, images):
    rows = [Row(2, {"patient_id": "PHANTOM-1", "accession": "A1", "lung_rads": "4x"})]
    report = import_rows(node.context, "final-categories", rows, "nurse")
    assert report.remarks == ["Line 2: the signed report says 4X, and Perinode 4A."]
    findings, due = node.wait_for_findings(images), TODAY - timedelta(10) + relativedelta(months=1)
    assert findings.final_lung_rads == "4X"
    assert findings.due == node.get_study(images).patient.due == due


def test_cohort_excludes_outcome_without_nodule(node, cli, tmp_path, images):
    record_facts(node, "outcomes", **CANCER_BIOPSY)
    output = cli("cohort", "--out", tmp_path / "cohort", *node.config_option, fails=True)
    assert "no analysed nodule" in output


def test_cohort_reproduces_probability_after_purge(node, cli, tmp_path, images):
    expected = record_resection_and_purge(node, images).nodules[0].risk.probability
    assert len(node.query_rows(select(EventRecord).filter_by(kind="outcome"))) == 2
    cli("cohort", "--out", tmp_path / "cohort", *node.config_option)
    cli("score", tmp_path / "cohort" / "cohort.csv", "--out", tmp_path / "scores.csv")
    (row,) = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert float(row["probability"]) == pytest.approx(expected, abs=0.005)


def test_cancer_resection_leaves_other_nodule_followed_without_probability(node, images):
    record_resection_and_purge(node, images)
    (nodule,) = node.analyze(make_ct_series(make_phantom(TWO_LESIONS[1:]))).nodules
    assert (nodule.number, nodule.change, nodule.risk) == (2, "stable", None)


@pytest.mark.parametrize("nodule_cells", [{"nodule": "1"}, {}], ids=["nodule", "patient"])
def test_benign_work_up_returns_patient_to_screening(node, nodule_cells):
    lesions = LARGE_AND_TINY_LESIONS
    prior = node.start_from_snapshot(analyze_annotated_study, lesions, 200, **SR_ONLY)
    assert node.wait_for_findings(prior).lung_rads == "4B"
    record_facts(node, "events", event="referred", date=format_days_ago(195))
    outcome = {"diagnosis": "benign", "method": "biopsy", "date": format_days_ago(170)}
    record_facts(node, "outcomes", **outcome, **nodule_cells)
    assert node.wait_for_findings(prior).lung_rads == "4B"
    patient = node.get_study(prior).patient
    assert (patient.category, patient.due) == ("2", compute_due_date(TODAY - timedelta(200), 12))
    assert node.analyze(make_ct_series(make_phantom(lesions), days_ago=1)).lung_rads == "2"


def test_resection_corrected_to_biopsy_leaves_nodule_followed(node):
    analyze_annotated_study(node.start(**SR_ONLY), SMALL_LESION, 200)
    user, images = PatientPageClient(node), make_ct_series()
    assert "Nodule 1: 7 mm, solid, right" in user.client.get("/patients/1").text
    outcome = {"diagnosis": "benign", "nodule": "1", "date": format_days_ago(150)}
    user.submit_and_confirm("facts/outcomes", **outcome, method="resection")
    assert [nodule for nodule in node.analyze(images).nodules if nodule.source != "finder"] == []
    user.submit_and_confirm("facts/outcomes", **outcome, method="biopsy", undoes=1, why="a mistake")
    (nodule,) = node.wait_for_findings(images).nodules
    assert (nodule.change, nodule.lung_rads) == ("growing", "4B")
    assert user.get_patient()["status"] == "Needs work-up"


def test_placeholder_birth_date_gives_no_age(node):
    attributes = {"PatientBirthDate": "19000101", "PatientAge": "061Y"}
    images = analyze_annotated_study(node.start(**SR_ONLY), days_ago=4000, **attributes)
    assert node.wait_for_findings(images).factors.age == 61
    assert "years old" not in str(node.query_rows(select(Patient.eligibility_reason)))
