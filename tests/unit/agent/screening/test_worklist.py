"""The worklist's order, search and filters."""

from datetime import timedelta

import pytest

from agent.db.models import Patient
from agent.runtime import clock
from tests.support.environment import TODAY
from tests.support.screening.patient_page import list_worklist
from tests.support.screening.records import add_patient, make_event_record, make_study_record


@pytest.fixture
def seven_patients(node):
    node.configure()
    histories = {
        "refused": [make_study_record(2, refusal="a slice is missing")],
        "unannotated": [make_study_record(2)],
        "booked": [make_study_record(200, "3"), make_event_record(-5, "scheduled")],
        "soon": [make_study_record(355, "2")],
        "provisional": [make_study_record(90, "4B")],
        "final": [make_study_record(40, "2", final="4B")],
        "overruled": [make_study_record(40, "4B", final="2")],
    }
    for name, history in histories.items():
        add_patient(node.context, *history, name=name)


@pytest.fixture
def two_patients(node):
    """The first is 79 years old."""
    add_patient(node.configure().context, make_study_record(120, "4A"), name="MRN-004417")
    add_patient(node.context, make_study_record(10, "4A"), name="2")
    with node.context.database.write() as session:
        session.get(Patient, 1).name, session.get(Patient, 2).name = "Müller^Jörg", "Mueller^Eve"
        session.get(Patient, 1).birth_date = TODAY - timedelta(79 * 366)


def test_worklist_lists_most_urgent_first(node, seven_patients):
    assert list_worklist(node) == ["final", "provisional", "soon", "unannotated", "refused"]


def test_worklist_shows_patients_as_overdue_when_days_pass(node, seven_patients):
    clock.set_time(clock.get_datetime() + timedelta(20))
    node.context.update_expired_statuses()
    assert list_worklist(node, view="overdue") == ["booked", "soon"]


@pytest.mark.parametrize("search", ["004417", "mrn", "jorg MULLER"])
def test_worklist_search_matches_parts_without_case_or_accents(node, two_patients, search):
    assert list_worklist(node, search=search) == ["MRN-004417"]


def test_worklist_search_escapes_sql_wildcard(node, two_patients):
    assert list_worklist(node, search="%") == []


def test_worklist_search_of_all_patients_finds_booked_patient(node):
    history = make_study_record(200, "3"), make_event_record(-5, "scheduled")
    add_patient(node.configure().context, *history, name="booked")
    assert list_worklist(node, view="all", search="BOOK") == ["booked"]


def test_worklist_keeps_patient_whom_new_criteria_make_ineligible(node, two_patients):
    assert list_worklist(node, eligibility="not_eligible") == []
    node.configure(programme={"eligibility": "CMS"})
    assert list_worklist(node, eligibility="not_eligible") == ["MRN-004417"]
