"""Patients with analyzed studies and events, written to the database without pixels."""

from datetime import datetime, time, timedelta

from agent.db.event_types import FinalCategorySet, FollowUpEvent
from agent.db.models import Patient, Study
from agent.screening.events.service import PendingEvent, record_events
from cadcore.guidelines.lung_rads import make_final_recommendation
from tests.support.environment import TODAY


def make_study_record(days_ago, category=None, final=None, **values):
    day = TODAY - timedelta(days_ago)
    columns = {
        "origin": "live",
        "lungs_covered": True,
        "findings_built_at": 1,
        "guideline": "lung_rads",
        "provisional": category and make_final_recommendation(category, day),
        "confirmed_nodule_count": int(bool(category)),
    }
    study = Study(
        acquired=datetime.combine(day, time(9)),
        category_with_detections=category,
        category=category,
        original_patient_id=0,
        **columns | values,
    )
    return study, final


def make_event_record(days_ago, kind):
    return FollowUpEvent(event=kind), TODAY - timedelta(days_ago)


def add_patient(context, *history, name="P"):
    """Each item of `history` is a study with its final category, or an event with its day."""
    with context.database.write() as session:
        session.add(patient := Patient(external_id=name, name=name))
        session.flush()
        for index, (item, detail) in enumerate(history):
            if isinstance(item, Study):
                item.patient_id, item.uid = patient.id, f"{name}.{index}"
                session.add(item)
                session.flush()
                events = (
                    [PendingEvent(FinalCategorySet(category=detail), study_id=item.id)]
                    if detail
                    else []
                )
            else:
                events = [PendingEvent(item, patient.id, occurred_on=detail)]
            record_events(session, context.config, events, "someone")
    return patient
