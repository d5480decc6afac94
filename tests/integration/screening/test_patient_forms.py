"""The forms on a patient's page validate, warn, record and undo."""

import re
from datetime import date

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord, Patient
from tests.support.environment import format_days_ago
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.records import add_patient, make_study_record

CANCER = {"diagnosis": "cancer", "method": "biopsy"}


@pytest.fixture
def user(node):
    return PatientPageClient(node.configure())


@pytest.fixture
def overdue_patient(node, user):
    add_patient(node.context, make_study_record(120, "4A"))
    return user.get_patient()


@pytest.fixture
def work_up_patient(node, user):
    add_patient(node.context, make_study_record(400, "2"), make_study_record(35, "4B"))
    user.submit_form("facts/risk-factors", pack_years="30")
    with node.context.database.write() as session:
        session.get(Patient, 1).birth_date = date(1955, 1, 1)


@pytest.fixture
def known_risk_factors(node, user):
    add_patient(node.context, make_study_record(10, "2"))
    user.submit_form("facts/risk-factors", family_history="yes", pack_years="30", seen=0)


def test_event_form_records_repeated_submission_once(node, user, overdue_patient):
    for key, note in (("a", "first"), ("a", "first"), ("a", "second"), ("b", "first")):
        user.submit_form("facts/events", event="contacted", note=note, key=key)
    events = node.query_rows(select(EventRecord).filter_by(kind="event"))
    assert [event.payload.note for event in events] == ["first", "second", "first"]


def test_exit_without_reason_returns_the_filled_form(user, overdue_patient):
    assert "is needed" in user.submit_form("facts/events", event="left", note="typed")
    assert re.search(r'name="reason" aria-invalid="true".*>typed</textarea>', user.last_page, re.S)


def test_exit_warns_that_it_closes_follow_up(user, overdue_patient):
    warning = user.submit_and_confirm("facts/events", event="left", reason="moved")
    assert "closes what is due" in warning
    assert user.get_patient()["exit_reason"] == "Left the programme: moved"


def test_exit_as_lost_warns_of_too_few_contact_attempts(user, overdue_patient):
    warning = user.submit_and_confirm("facts/events", event="left", reason="lost")
    assert "3 expected attempts" in warning


def test_appointment_after_exit_is_refused(user, overdue_patient):
    user.submit_and_confirm("facts/events", event="left", reason="moved")
    error = user.submit_form("facts/events", event="scheduled", date=format_days_ago(-3))
    assert "would change nothing" in error


def test_exit_undo_restores_the_patient_and_is_logged(user, overdue_patient):
    user.submit_and_confirm("facts/events", event="left", reason="moved")
    user.undo_last_event()
    assert user.get_patient() == overdue_patient
    assert "by admin: a mistake" in user.client.get("/patients/1").text


def test_resumption_restores_the_due_date(user, overdue_patient):
    user.submit_and_confirm("facts/events", event="left", reason="lost")
    assert user.get_patient()["due"] is None
    user.submit_and_confirm("facts/events", event="resumed")
    patient = user.get_patient()
    assert (patient["status"], patient["due"]) == ("Overdue", overdue_patient["due"])


def test_second_resumption_is_refused(user, overdue_patient):
    user.submit_and_confirm("facts/events", event="left", reason="lost")
    user.submit_and_confirm("facts/events", event="resumed")
    assert "would change nothing" in user.submit_form("facts/events", event="resumed")


def test_outcome_before_birth_is_refused(user, work_up_patient):
    error = user.submit_form("facts/outcomes", **CANCER, date="1926-01-05")
    assert "before the patient was born" in error


def test_outcome_before_latest_scan_warns(user, work_up_patient):
    warning = user.submit_and_confirm("facts/outcomes", **CANCER, date=format_days_ago(370))
    assert "from 1 scan after" in warning


def test_second_cancer_outcome_warns(user, work_up_patient):
    user.submit_and_confirm("facts/outcomes", **CANCER, date=format_days_ago(370))
    warning = user.submit_form("facts/outcomes", **CANCER, date=format_days_ago(5))
    assert "already recorded for" in warning


def test_outcome_correction_replaces_the_outcome_until_undone(user, work_up_patient):
    user.submit_and_confirm("facts/outcomes", **CANCER, date=format_days_ago(370))
    (wrong,) = user.get_patient()["outcomes"]
    form = user.client.get(f"/patients/1?correct={wrong['entry']}").text
    assert f'value="{format_days_ago(370)}"' in form
    correction = {"date": format_days_ago(5), "stage": "IB", "why": "the year"}
    user.submit_and_confirm("facts/outcomes", **CANCER, **correction, undoes=wrong["entry"])
    (corrected,) = user.get_patient()["outcomes"]
    assert (corrected["date"], corrected["stage"]) == (format_days_ago(5), "IB")
    user.undo_last_event()
    assert user.get_patient()["status"] == "Needs work-up"


def test_stale_form_is_returned_and_then_changes_only_edited_fields(user, known_risk_factors):
    fields = {"family_history": "", "was_family_history": "", "phone": "555 0100", "key": "tab"}
    warning = user.submit_form("facts/risk-factors", **fields, seen=0)
    assert "admin has recorded something" in warning
    assert 'name="phone" value="555 0100"' in user.last_page
    for _ in range(2):
        assert user.submit_form("facts/risk-factors", **fields, seen=1) is None
    patient = user.get_patient()
    assert (patient["family_history"], patient["phone"]) == (True, "555 0100")


def test_risk_factor_form_clears_emptied_field(user, known_risk_factors):
    user.submit_form("facts/risk-factors", pack_years="", was_pack_years="30")
    patient = user.get_patient()
    assert (patient["family_history"], patient["pack_years"]) == (True, None)


def test_risk_factor_form_reports_that_nothing_changed(user, known_risk_factors):
    assert user.submit_form("facts/risk-factors", phone="555 0100") is None
    assert "nothing was changed" in user.submit_form("facts/risk-factors", phone="555 0100")
