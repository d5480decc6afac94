"""A later CT that measures a nodule closes its follow-up, whatever either scan's purpose."""

import pytest

from tests.support.screening.nodule_histories import get_scan_date
from tests.support.screening.records import add_patient
from tests.support.screening.stored_findings import (
    make_analyzed_study,
    make_nodule_spec,
    set_clock_after_scan,
)


@pytest.fixture
def context(node):
    set_clock_after_scan(12)
    return node.configure().context


def make_baseline(mm=7, **options):
    """By default, Fleischner and Lung-RADS both ask for a CT in six months."""
    return make_analyzed_study(0, make_nodule_spec(mm, confirmed=True), **options)


def make_follow_up(month, mm=7, nodule_fields=None, **options):
    spec = make_nodule_spec(mm, confirmed=True, prior_months=[0], **nodule_fields or {})
    return make_analyzed_study(month, spec, **options)


@pytest.mark.parametrize(
    "nodule_fields", [{}, {"uid": "2", "also_known_as": ("1",)}], ids=["same UID", "alias"]
)
def test_screening_ct_closes_incidental_follow_up(context, nodule_fields):
    follow_up = make_follow_up(12, nodule_fields=nodule_fields, purpose="screening")
    assert add_patient(context, make_baseline(), follow_up).due == get_scan_date(24)


@pytest.mark.parametrize(
    "nodule_fields",
    [{"uid": "2"}, {"measurement": None, "change": "uncertain"}],
    ids=["other nodule", "failed match"],
)
def test_ct_that_does_not_measure_nodule_leaves_follow_up_open(context, nodule_fields):
    follow_up = make_follow_up(12, nodule_fields=nodule_fields, purpose="screening")
    assert add_patient(context, make_baseline(), follow_up).due == get_scan_date(6)


def test_early_ct_of_other_purpose_leaves_follow_up_open(context):
    follow_up = make_follow_up(1, purpose="screening", final="2")
    assert add_patient(context, make_baseline(), follow_up).due == get_scan_date(6)


def test_partial_ct_that_measures_nodule_closes_follow_up(context):
    follow_up = make_follow_up(6, lungs_covered=False)
    assert add_patient(context, make_baseline(), follow_up).due == get_scan_date(18)


@pytest.mark.parametrize(("lungs_covered", "due_month"), [(True, 18), (False, 12)])
def test_incidental_ct_returns_patient_to_yearly_screening(context, lungs_covered, due_month):
    resolved = {"measurement": None, "change": "resolved"}
    follow_up = make_follow_up(
        6, nodule_fields=resolved, lungs_covered=lungs_covered, provisional=None
    )
    patient = add_patient(context, make_baseline(purpose="screening"), follow_up)
    assert (patient.exit, patient.due) == (None, get_scan_date(due_month))


def test_incidental_ct_counts_as_return_for_screening_follow_up(context):
    baseline = make_baseline(purpose="screening")
    add_patient(context, baseline, make_follow_up(6))
    assert (baseline[0].returned_on, baseline[0].returned) == (get_scan_date(6), True)


def test_incidental_ct_does_not_postpone_routine_screening(context):
    patient = add_patient(context, make_baseline(4, purpose="screening"), make_follow_up(11, 4))
    assert patient.due == get_scan_date(12)


def test_incidental_ct_does_not_close_work_up(context):
    patient = add_patient(context, make_baseline(20, purpose="screening"), make_follow_up(12, 20))
    assert (patient.work_up, patient.due) == (True, get_scan_date(1))
