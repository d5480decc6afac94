"""After any sequence of events, every output gives the same follow-up status."""

import html
import random
from datetime import datetime, time, timedelta

import pytest
from sqlalchemy import select

from agent.db.event_log import load_event_log
from agent.db.models import EventRecord, Patient
from agent.runtime import clock
from agent.screening.events.forms import is_correctable
from agent.screening.follow_up.projection import update_follow_up_statuses
from agent.screening.patient_merge import merge_records
from tests.support.environment import TODAY
from tests.support.screening.actions import export_rows, extract_pdf_text
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.records import add_patient, make_study_record

ACTIONS = ["scan", "scan", *["event"] * 5, "outcome", "undo", "undo", "days", "days", "merge"]
EVENT_KINDS = ["contacted", "scheduled", "referred", "treated", "resumed", "left"]


def assert_outputs_agree(user, patient_id):
    """Return the patient as the API gives it."""
    patient = user.get_patient(patient_id)
    assert (patient["due"] and patient["status"]) or patient["exit_reason"]
    task = patient["task"] or patient["exit_reason"] or "Nothing is due"
    due = patient["due"] or ""
    for text in (
        html.unescape(user.client.get(f"/patients/{patient_id}").text),
        html.unescape(user.client.get("/?view=all").text),
        extract_pdf_text(user.client.get(f"/patients/{patient_id}/pdf").content),
    ):
        assert task in text and due in text and (patient["status"] or "") in text
    patient_rows = export_rows(user.node, "patients")
    (row,) = [row for row in patient_rows if row["number"] == str(patient["number"])]
    assert (row["management"], row["due"], row["why"]) == (task, due, patient["why"])
    rows = [row for row in export_rows(user.node) if row["patient_id"] == patient["patient_id"]]
    assert not rows or (task, due) in [(row["management"], row["due"]) for row in rows]
    return patient


@pytest.mark.parametrize("seed", range(2))
def test_journey_of_random_events_keeps_outputs_consistent(node, seed):
    rng, today = random.Random(seed), TODAY
    user = PatientPageClient(node.start(pacs={"roles": ["sender"]}))
    site = node.context
    patient_ids = [
        add_patient(site, make_study_record(100, "3"), name=f"P{index}").id for index in range(3)
    ]
    for step in range(40):
        patient_id, day = rng.choice(patient_ids), today - timedelta(rng.choice([0, 0, 5, 50]))
        before, event_count = (
            user.get_patient(patient_id),
            len(node.query_rows(select(EventRecord.id))),
        )
        action = rng.choice(ACTIONS)
        if action == "scan":
            category = rng.choice([None, "2", "3", "4A", "4B"])
            columns = {"uid": f"9.{step}", "patient_id": patient_id}
            study, _ = make_study_record((TODAY - day).days, category, **columns)
            with site.database.write() as session:
                study.original_patient_id = patient_id
                session.add(study)
        elif action == "event":
            kind = rng.choice(EVENT_KINDS)
            day = today + timedelta(rng.choice([0, 20, 200])) if kind == "scheduled" else day
            reason = "moved" if kind == "left" else ""
            user.submit_and_confirm("facts/events", patient_id, event=kind, date=day, reason=reason)
        elif action == "outcome":
            outcome = {"diagnosis": rng.choice(["benign", "benign", "cancer"]), "method": "biopsy"}
            user.submit_and_confirm("facts/outcomes", patient_id, **outcome, date=day)
        elif action == "undo":
            with site.database.read() as session:
                events = load_event_log(session, patient_id).get_active_events()
                event_ids = [event.id for event in events if is_correctable(event)]
            for event_id in rng.sample(event_ids, min(len(event_ids), 1)):
                user.submit_and_confirm("undo", patient_id, undoes=event_id, why="a mistake")
        elif action == "days":
            # One second past midnight, before the node's periodic task has run.
            today += timedelta(rng.choice([1, 1, 30, 120]))
            clock.set_time(datetime.combine(today, time(0, 0, 1)))
        elif source_id := next(
            (candidate for candidate in patient_ids[1:] if candidate != patient_id), None
        ):
            with site.database.write() as session:
                source, target = (session.get(Patient, key) for key in (source_id, patient_ids[0]))
                merge_records(session, site.config, source, target, "it", True)
            patient_ids.remove(source_id)

        after = assert_outputs_agree(user, patient_id)
        node.run_due_tasks()
        with site.database.write() as session:
            update_follow_up_statuses(session, patient_ids, site.config)
        assert user.get_patient(patient_id) == after
        is_recorded = len(node.query_rows(select(EventRecord.id))) > event_count
        if action in ("event", "outcome") and is_recorded and rng.random() < 0.4:
            user.undo_last_event(patient_id)
            assert user.get_patient(patient_id) == before
