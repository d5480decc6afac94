"""Inbound ADT and order messages change the patient's record."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import EventRecord, MessageRow, Patient
from agent.operations.erasure import erase_patient
from agent.screening.events.forms import FormSubmission, submit_patient_form
from tests.support.environment import TODAY
from tests.support.peers.hl7 import make_message, make_segment
from tests.support.screening.ehr import (
    APPOINTMENT_DAY,
    OTHER_PERSON,
    InProcessEhr,
    make_adt_message,
    make_merge_message,
    make_order_message,
    make_pid_segment,
)

DEATH_DATE = f"{TODAY:%Y%m%d}"


@pytest.fixture
def ehr(node):
    ehr = InProcessEhr(node.configure())
    ehr.enroll_patient()
    return ehr


def get_surviving_ids(node):
    """Return the Patient ID that each Patient ID is merged into, or None."""
    patients = node.query_rows(select(Patient))
    external_ids = {patient.id: patient.external_id for patient in patients}
    return {patient.external_id: external_ids.get(patient.merged_into) for patient in patients}


def test_adt_update_changes_only_stated_fields_and_only_once(node, ehr):
    update = make_adt_message(name="Married^Phantom", f11="1 High St^^Leeds", f13="0113 496")
    ehr.send(update, make_adt_message(name="", birth_date="", f13='""'), update)
    patient = ehr.get_first_patient()
    assert (patient.name, patient.address) == ("Married^Phantom", "1 High St, Leeds")
    assert (patient.phone, str(patient.birth_date)) == (None, "1960-01-01")
    assert len(node.query_rows(select(EventRecord).filter_by(author="hl7:EHR@GENERAL"))) == 3


def test_message_about_unknown_patient_is_not_stored(node, ehr):
    pid = make_segment("PID", f3="PHANTOM-1^^^^SS~UNLISTED^^^^MR", f5="Nobody^Known", f30="Y")
    merge = make_merge_message("UNLISTED", "UNKNOWN")
    ehr.send(make_message("ADT^A08", pid), merge, make_message("SIU^S12", make_pid_segment()))
    (patient,) = node.query_rows(select(Patient))
    assert not patient.exit
    assert node.query_rows(select(MessageRow)) == []
    contents = [path.read_bytes() for path in node.context.file_store.root.glob("ledger*")]
    assert contents and not any(b"UNLISTED" in content for content in contents)


def test_adt_death_ends_follow_up_once(node, ehr):
    ehr.send(make_adt_message("A03", f29=DEATH_DATE, f30="Y"))
    assert ehr.get_first_patient().exit_reason.endswith("died")
    ehr.send(make_adt_message(f30="Y"))
    assert len(node.query_rows(select(EventRecord).filter_by(kind="event"))) == 1
    assert ehr.get_conflicts() == []


@pytest.mark.parametrize(
    ("event", "pid_fields", "reason"),
    [
        ("A08", OTHER_PERSON | {"f29": DEATH_DATE}, "another birth date"),
        ("A03", {"f29": "20990101"}, "in the future"),
    ],
)
def test_adt_implausible_death_waits_for_review(ehr, event, pid_fields, reason):
    ehr.send(make_adt_message(event, **pid_fields))
    assert not ehr.get_first_patient().exit
    (conflict,) = ehr.get_conflicts()
    assert reason in conflict


def test_adt_denial_of_recorded_death_waits_for_review(node, ehr):
    ehr.send(make_adt_message("A03", f29=DEATH_DATE, f30="Y"), make_adt_message(f30="N"))
    assert len(node.query_rows(select(EventRecord).filter_by(kind="event"))) == 1
    (conflict,) = ehr.get_conflicts()
    assert "is alive" in conflict


def test_erasure_deletes_the_patients_messages(node, ehr):
    ehr.send(make_adt_message(**OTHER_PERSON), make_adt_message("A03", f29=DEATH_DATE, f30="Y"))
    assert len(node.query_rows(select(MessageRow))) == 2
    erase_patient(node.context, ehr.get_first_patient(), "it")
    assert node.query_rows(select(MessageRow)) == []


def test_adt_merges_form_a_chain(node, ehr):
    merges = [("NEW", "PHANTOM-1"), ("NEWER", "NEW"), ("NEWER", "NEW"), ("NEWER", "OLD")]
    ehr.send(*(make_merge_message(*patient_ids) for patient_ids in merges))
    expected = {"PHANTOM-1": "NEWER", "NEW": "NEWER", "OLD": "NEWER", "NEWER": None}
    assert get_surviving_ids(node) == expected
    (survivor,) = node.query_rows(select(Patient).filter_by(merged_into=None))
    assert survivor.enrolled_on
    assert ehr.get_conflicts() == []


def test_adt_merge_of_different_people_waits_for_review(node, ehr):
    ehr.enroll_patient("MAN", "Other^Man", "1948-01-01")
    ehr.send(make_merge_message("NEW", "PHANTOM-1"), make_merge_message("NEW", "MAN"))
    assert get_surviving_ids(node) == {"PHANTOM-1": "NEW", "NEW": None, "MAN": None}
    assert all(node.query_rows(select(Patient.enrolled_on).filter_by(merged_into=None)))
    (conflict,) = ehr.get_conflicts()
    assert "merges two records" in conflict


@pytest.mark.parametrize(
    "procedure",
    ["MRI chest", "CT head", "CT thoracic spine", "CT guided lung biopsy", "XR chest, reactive"],
)
def test_order_for_other_procedure_schedules_nothing(ehr, procedure):
    ehr.send(make_order_message("NW", procedure=f"1^{procedure}"))
    assert (ehr.get_first_patient().scheduled_for, ehr.get_conflicts()) == (None, [])


@pytest.mark.parametrize(
    ("second_order", "expected_day"),
    [
        pytest.param({"control": "CA", "placer_number": "8"}, APPOINTMENT_DAY, id="other order"),
        pytest.param(
            {"control": "XO", "procedure": "", "day": APPOINTMENT_DAY + timedelta(7)},
            APPOINTMENT_DAY + timedelta(7),
            id="change",
        ),
        pytest.param({"control": "CA", "procedure": "", "day": None}, None, id="cancellation"),
    ],
)
def test_order_appointment_follows_its_latest_message(ehr, second_order, expected_day):
    ehr.send(make_order_message("NW"), make_order_message(**second_order))
    assert (ehr.get_first_patient().scheduled_for, ehr.get_conflicts()) == (expected_day, [])


def test_order_cancellation_removes_changed_appointment(ehr):
    change = make_order_message("XO", procedure="", day=APPOINTMENT_DAY + timedelta(7))
    ehr.send(make_order_message("NW"), change, make_order_message("CA", procedure="", day=None))
    assert ehr.get_first_patient().scheduled_for is None


def test_order_cancellation_removes_appointment_that_a_user_corrected(node, ehr):
    ehr.send(make_order_message("NW"))
    (event_id,) = node.query_rows(select(EventRecord.id).filter_by(kind="event"))
    corrected_day = APPOINTMENT_DAY + timedelta(1)
    cells = {"event": "scheduled", "date": str(corrected_day)}
    submit_patient_form(
        node.context,
        1,
        "events",
        cells,
        FormSubmission("nurse", reverted_event_id=event_id, reason="moved"),
    )
    assert ehr.get_first_patient().scheduled_for == corrected_day
    ehr.send(make_order_message("CA", procedure="", day=None))
    assert ehr.get_first_patient().scheduled_for is None


def test_imaging_order_schedules_chest_ct(ehr):
    timing = make_segment("TQ1", f7=f"{APPOINTMENT_DAY:%Y%m%d}")
    segments = ["ORC|NW|9", timing, "OBR|1|||1^Thorax", "IPC|A9||||CT"]
    ehr.send(make_message("OMI^O23", make_pid_segment(), *segments))
    assert (ehr.get_first_patient().scheduled_for, ehr.get_conflicts()) == (APPOINTMENT_DAY, [])


def test_order_without_date_waits_for_review(ehr):
    ehr.send(make_order_message("NW"), make_order_message("NW", "10", day=None))
    assert ehr.get_conflicts() == ["It orders a chest CT, but names no day for it."]


@pytest.mark.parametrize(
    "procedure", ["CT lung screening per guidelines", "LDCT lung screening with aortic calcium"]
)
def test_order_that_names_screen_schedules_scan(ehr, procedure):
    ehr.send(make_order_message("NW", procedure=f"1^{procedure}"))
    assert ehr.get_first_patient().scheduled_for == APPOINTMENT_DAY
