"""Clinical rules 6 and 7: an undecided finding keeps its patient on the worklist."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent.db.event_types import NoduleDecided, Outcome
from agent.db.models import Patient
from agent.screening.events.service import PendingEvent, record_events
from agent.screening.exports.letters import compose_letters
from agent.screening.review.queue import load_reading_queue
from agent.screening.status_text import format_patient_action
from cadcore.findings import Growth, UnprocessedAnnotation
from cadcore.reasons import make_reason
from tests.support.screening.nodule_histories import get_scan_date
from tests.support.screening.patient_page import list_worklist
from tests.support.screening.records import add_patient
from tests.support.screening.stored_findings import (
    make_analyzed_study,
    make_findings,
    make_nodule_spec,
    set_clock_after_scan,
)

DETECTION = make_nodule_spec(27, probability=0.59)
OPACITY = make_nodule_spec(35, is_opacity=True)
UNCERTAIN_INCREASE = make_nodule_spec(
    4,
    confirmed=True,
    change="uncertain",
    growth=Growth(
        since_study_uid="0",
        days=365,
        volume_percent=40,
        error_percent=60,
        diameter_mm=0.5,
        mass_percent=40,
        solid_core_mm=0.5,
        probability=None,
        doubling_time_days=None,
        doubling_interval_days=None,
    ),
)
UNLOCATED_ANNOTATION = UnprocessedAnnotation(reason=make_reason("other_frame_of_reference"))
LOCATED_ANNOTATION = UnprocessedAnnotation(
    reason=make_reason("not_in_lung"), marked_on="P.0", marked_at_mm=(0, 0, 0)
)
PURPOSES_AND_GUIDELINES = [
    *(("screening", name) for name in ("lung_rads", "fleischner", "bts")),
    *(("incidental", name) for name in ("fleischner", "bts")),
]


@pytest.fixture
def context(node):
    set_clock_after_scan(0)
    return node.configure().context


def list_queue(context):
    """Return each waiting study's UID with the kinds of its review items, in the queue's order."""
    with context.database.read() as session:
        _, waiting = load_reading_queue(session)
        return {study.uid: {item.kind for item in items} for study, items in waiting}


def reload_patient(context, patient):
    with context.database.read() as session:
        return session.get_one(Patient, patient.id)


def reject_nodule(context, study, tracking_uid):
    event = PendingEvent(
        NoduleDecided(tracking_uid=tracking_uid, verdict="reject"), study_id=study.id
    )
    with context.database.write() as session:
        record_events(session, context.config, [event], "doctor")


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("spec", [DETECTION, OPACITY], ids=["detection", "opacity"])
def test_undecided_detection_prevents_discharge_and_sets_no_due_date(
    node, context, spec, is_signed
):
    study = make_analyzed_study(0, spec, is_signed=is_signed)
    patient = add_patient(context, study)
    assert (patient.exit, patient.due, patient.category) == (None, None, None)
    assert patient.source_study_id == study[0].id
    assert format_patient_action(patient) == "A radiologist must decide whether follow-up is needed"
    assert list_worklist(node) == ["P"]
    assert "unconfirmed" in list_queue(context)["P.0"]


def test_detection_that_needs_no_follow_up_allows_discharge(context):
    patient = add_patient(context, make_analyzed_study(0, make_nodule_spec(4), guideline="bts"))
    assert patient.exit == "discharged"
    assert list_queue(context) == {"P.0": {"finds"}}


@pytest.mark.parametrize(("mm", "review_reason"), [(4, None), (7, "unconfirmed")])
def test_final_category_leaves_detection_of_category_3_undecided(context, mm, review_reason):
    study = make_analyzed_study(0, make_nodule_spec(mm), purpose="screening", final="1")
    assert add_patient(context, study).review_reason == review_reason


@pytest.mark.parametrize("guideline", ["fleischner", "bts"])
def test_incidental_detection_gives_advice_without_due_date(guideline):
    findings = make_findings(0, [DETECTION], guideline=guideline)
    assert findings.headline.guideline == guideline
    assert (findings.provisional, findings.due) == (None, None)


def test_confirmation_on_later_scan_decides_detection(context):
    later = make_analyzed_study(3, make_nodule_spec(27, confirmed=True, prior_months=[0]))
    add_patient(context, make_analyzed_study(0, DETECTION, is_signed=True), later)
    assert list_queue(context) == {}


def test_rejection_on_earlier_scan_does_not_decide_later_detection(context):
    earlier = make_analyzed_study(0)
    add_patient(context, earlier, make_analyzed_study(3, DETECTION, is_signed=True))
    reject_nodule(context, earlier[0], "1")
    assert list_queue(context) == {"P.1": {"unconfirmed"}}


def test_outcome_of_nodule_decides_detection(context):
    outcome = Outcome(diagnosis="cancer", method="biopsy", tracking_uid="1")
    study = make_analyzed_study(0, DETECTION, is_signed=True)
    patient = add_patient(context, study, (outcome, get_scan_date(0)))
    assert (patient.exit, patient.urgency) == ("cancer", None)


@pytest.mark.parametrize(
    ("annotation", "is_signed", "review_reason"),
    [
        (LOCATED_ANNOTATION, False, "unanalysed"),
        (LOCATED_ANNOTATION, True, "unanalysed"),
        (UNLOCATED_ANNOTATION, False, "unanalysed"),
        (UNLOCATED_ANNOTATION, True, None),
        (LOCATED_ANNOTATION.replace(could_be_nodule=False), False, None),
    ],
)
def test_unanalysed_annotation_outlasts_later_screening(
    context, annotation, is_signed, review_reason
):
    final = "1" if is_signed else None
    options = {"purpose": "screening", "is_signed": is_signed, "final": final}
    later = make_analyzed_study(12, purpose="screening", final="1")
    patient = add_patient(
        context, make_analyzed_study(0, unanalysed=(annotation,), **options), later
    )
    assert patient.review_reason == review_reason


@pytest.mark.parametrize(
    ("options", "is_waiting"),
    [({}, True), ({"purpose": "screening", "final": "2"}, True), ({"is_signed": True}, False)],
)
def test_uncertain_increase_waits_until_signed(node, context, options, is_waiting):
    add_patient(context, make_analyzed_study(0, UNCERTAIN_INCREASE, **options))
    assert list_queue(context) == ({"P.0": {"uncertain_growth"}} if is_waiting else {})
    assert list_worklist(node) == (["P"] if is_waiting else [])


@pytest.mark.parametrize("is_signed", [False, True])
def test_uncertain_increase_is_settled_by_signed_later_scan(context, is_signed):
    later = make_analyzed_study(12, make_nodule_spec(4, confirmed=True), is_signed=is_signed)
    add_patient(context, make_analyzed_study(0, UNCERTAIN_INCREASE), later)
    assert ("P.0" in list_queue(context)) != is_signed


@pytest.mark.parametrize(("final", "letter_count"), [("2", 0), ("4B", 1)])
def test_negative_result_letter_waits_for_undecided_detection(context, final, letter_count):
    patient = add_patient(
        context, make_analyzed_study(0, DETECTION, purpose="screening", final=final)
    )
    assert len(compose_letters(context, "result", [patient.id]).composed) == letter_count


def test_reading_queue_is_ordered_by_risk_across_guidelines(context):
    studies = {
        "tiny": make_analyzed_study(
            0, make_nodule_spec(4.6, probability=9e-4), purpose="screening"
        ),
        "4A": make_analyzed_study(0, make_nodule_spec(9, probability=0.03), purpose="screening"),
        "medium": make_analyzed_study(0, make_nodule_spec(12, probability=0.08)),
        "opacity": make_analyzed_study(0, OPACITY),
        "4B": make_analyzed_study(0, make_nodule_spec(16, probability=0.2), purpose="screening"),
        "large": make_analyzed_study(0, DETECTION),
    }
    for name, study in studies.items():
        add_patient(context, study, name=name)
    assert list(list_queue(context)) == [f"{name}.0" for name in reversed(studies)]


SCANS = st.fixed_dictionaries(
    {
        "protocol": st.sampled_from(PURPOSES_AND_GUIDELINES),
        "interval_months": st.sampled_from([1, 3, 12, 24]),
        "is_signed": st.booleans(),
        "final": st.sampled_from([None, None, "1", "2", "4A"]),
        "origin": st.sampled_from(["live", "live", "backfill"]),
        "shows_detection": st.booleans(),
        "confirmed_mm": st.sampled_from([None, 4, 7]),
    }
)
PATIENT_NUMBERS = itertools.count(1000)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(SCANS, min_size=1, max_size=3), st.sampled_from([7, 9, 27, 45]), st.booleans())
def test_suspicious_detection_stays_on_worklist_until_decided(node, context, scans, mm, is_opacity):
    """The first scan shows the detection. Later ones may show it again, unchanged."""
    name, month, detected_months, studies = f"P{next(PATIENT_NUMBERS)}", 0, [], []
    set_clock_after_scan(sum(scan["interval_months"] for scan in scans))
    for scan in scans:
        month += scan["interval_months"]
        specs = []
        if scan["shows_detection"] or not studies:
            prior_months = tuple(detected_months)
            specs.append(make_nodule_spec(mm, prior_months=prior_months, is_opacity=is_opacity))
            detected_months.append(month)
        if scan["confirmed_mm"]:
            specs.append(make_nodule_spec(scan["confirmed_mm"], confirmed=True, uid="2"))
        purpose, guideline = scan["protocol"]
        options = {key: scan[key] for key in ("is_signed", "final", "origin")}
        studies.append(
            make_analyzed_study(month, *specs, purpose=purpose, guideline=guideline, **options)
        )
    patient = add_patient(context, *studies, name=name)
    assert (patient.exit, patient.review_reason) == (None, "unconfirmed")
    assert list_worklist(node, search=name) == [name]

    decision_study = make_analyzed_study(month + 1)[0]
    with context.database.write() as session:
        decision_study.patient_id, decision_study.uid = patient.id, f"{name}.decision"
        session.add(decision_study)
    assert reload_patient(context, patient).review_reason == "unconfirmed"
    reject_nodule(context, decision_study, "1")
    assert reload_patient(context, patient).review_reason != "unconfirmed"
