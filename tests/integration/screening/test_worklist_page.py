"""The worklist's page."""

import re

from agent.db.models import Patient
from tests.support.environment import format_days_ago
from tests.support.screening.actions import record_facts
from tests.support.screening.patient_page import PatientPageClient, list_worklist
from tests.support.screening.records import add_patient, make_event_record, make_study_record
from tests.support.web_client import post_form


def test_worklist_shows_late_final_4a_despite_appointment(node):
    history = make_study_record(120, "2"), make_event_record(-245, "scheduled")
    add_patient(node.configure().context, *history, name="PHANTOM-1")
    assert list_worklist(node) == []
    record_facts(node, "final-categories", lung_rads="4A", date=format_days_ago(120))
    assert list_worklist(node, view="overdue") == ["PHANTOM-1"]
    assert "well after the due date" in PatientPageClient(node).client.get("/").text


def test_worklist_counts_follow_search_and_filter(node):
    client = PatientPageClient(node.configure()).client
    for name, days_ago, category in (("1", 120, "4A"), ("2", 10, "2"), ("3", 10, "4A")):
        add_patient(node.context, make_study_record(days_ago, category), name=name)
    with node.context.database.write() as session:
        session.get(Patient, 1).name, session.get(Patient, 2).name = "Müller^Jörg", "Mueller^Eve"
    url = post_form(client, "/search", search="muller", category="2").headers["location"]
    counts = re.findall(r"(To do|All) <b>(\d+)", client.get(url).text)
    assert counts == [("To do", "0"), ("All", "1")]


def test_worklist_search_text_stays_out_of_the_url(node):
    client = PatientPageClient(node.configure()).client
    assert "muller" not in post_form(client, "/search", search="muller").headers["location"]
