"""Each destination converges on the current permitted revision, and wrong ones are withdrawn."""

import itertools

import pytest
from sqlalchemy import select

from agent.db.event_types import SignOff
from agent.db.models import EventRecord, Job, PayloadRow, Result, Study
from agent.demo.archive import LOOPBACK
from agent.dicom.results.source_images import create_uid
from agent.operations.admin_commands import (
    merge_patients,
    set_paused,
    unmerge_patient,
)
from agent.operations.deliveries import drop_deliveries, resend_results
from agent.pipeline.invalidation import erase_revision, list_revision_identities
from agent.screening.exports import history_pdf_job
from agent.screening.review.service import ReviewService, compute_study_digest
from tests.integration.operations.helpers import find_traces, get_problem_text
from tests.support.dicom.series_variants import copy_datasets
from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.peers.hl7 import get_fields, validate_message
from tests.support.screening.actions import extract_pdf_text, record_facts
from tests.support.simulation.pixels import make_tiny_series

SETTINGS = {"hl7": {"destinations": [{"name": "RIS", "host": LOOPBACK, "port": 2575}]}}
HOLD = {"analysis": {"hold_for_review": True}, **SETTINGS}
WITH_PDF = {"pacs": {"outputs": ["sr", "pdf"]}}
OTHER_PATIENT = {"PatientID": "B", "PatientName": "Other^Person", "PatientBirthDate": "19480101"}
PATIENT_SAFETY_CODE = "113037"
QUALITY_CODE = "113001"

pytestmark = pytest.mark.usefixtures("fast_node")


def analyze_series(node, diameter_mm=10, **attributes):
    node.send(*(images := make_tiny_series(diameter_mm, **attributes)))
    node.advance(60)
    return images


def submit_signature(node, images, category="4A"):
    digest = compute_study_digest(study := node.get_study(images))
    with node.context.database.write() as session:
        service = ReviewService(
            session, node.context.config, session.get(Study, study.id), "doctor"
        )
        service.sign(category, False, digest)
    node.run_due_tasks()


def revert_signature(node, images):
    study_id = node.get_study(images).id
    events = node.query_rows(
        select(EventRecord).filter_by(study_id=study_id).order_by(EventRecord.id)
    )
    *_, event = (event for event in events if isinstance(event.payload, SignOff))
    with node.context.database.write() as session:
        service = ReviewService(
            session, node.context.config, session.get(Study, study_id), "doctor"
        )
        service.revert_decision(event.id)


def move_to_other_patient(node, images):
    node.send(*copy_datasets(images, **OTHER_PATIENT))
    node.advance(60)


def set_reachable(node, is_reachable):
    node.pacs.is_reachable = node.peers["RIS"].is_reachable = is_reachable


def get_notes(peer):
    return [dataset for dataset in peer.objects.values() if dataset.Modality == "KO"]


def get_rejected_uids(note):
    return {
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence[1:]
    }


def get_unrejected_objects(peer):
    rejected_uids = set().union(*map(get_rejected_uids, get_notes(peer)))
    return [
        dataset
        for uid, dataset in peer.objects.items()
        if uid not in rejected_uids and dataset.Modality != "KO"
    ]


def get_message_summaries(node):
    """Return the Patient ID and the observations' status of each HL7 message."""
    return [
        (get_fields(text, "PID")[0][3].split("^")[0], *{row[11] for row in get_fields(text, "OBX")})
        for text in node.peers["RIS"].hl7_messages
    ]


@pytest.mark.parametrize("correct", [revert_signature, move_to_other_patient])
def test_queued_signed_revision_is_not_sent_after_correction_while_worker_is_busy(node, correct):
    images = analyze_series(node.start(**HOLD))
    set_reachable(node, False)
    submit_signature(node, images)
    node.blocked_tasks = {"analysis"}
    correct(node, images)
    set_reachable(node, True)
    node.advance(600)
    node.blocked_tasks = set()
    node.advance(600)
    assert "PHANTOM-1" not in [dataset.PatientID for dataset in node.pacs.objects.values()]
    assert "PHANTOM-1" not in [patient_id for patient_id, _ in get_message_summaries(node)]


def test_queued_revision_waits_for_pending_reanalysis(node):
    set_reachable(node.start(**SETTINGS), False)
    images = analyze_series(node)
    node.blocked_tasks = {"analysis"}
    record_facts(node, "risk-factors", family_history="yes")
    set_reachable(node, True)
    node.advance(600)
    assert node.pacs.store_requests == []
    node.blocked_tasks = set()
    node.run_due_tasks()
    (report,) = node.get_results(images)
    assert report.SeriesDescription.endswith("revision 2")


@pytest.mark.parametrize(("point", "expected_count"), [("connect", 0), ("store", 1)])
def test_signature_reverted_during_a_batch_stops_it(node, point, expected_count):
    images = analyze_series(node.start(analysis=HOLD["analysis"]))
    node.suspend_at(point)
    submit_signature(node, images)
    assert node.suspender.suspended_points == [point]
    revert_signature(node, images)
    node.resume(point)
    node.advance(600)
    assert len(node.pacs.objects) - len(get_notes(node.pacs)) == expected_count
    assert get_unrejected_objects(node.pacs) == []


def test_reverted_signature_withdraws_sent_revision_despite_hold_and_busy_worker(node):
    images = analyze_series(node.start(**HOLD))
    submit_signature(node, images)
    sent_uids = set(node.pacs.objects)
    node.blocked_tasks = {"analysis"}
    revert_signature(node, images)
    node.run_due_tasks()
    (note,) = get_notes(node.pacs)
    assert get_rejected_uids(note) == sent_uids
    assert note.ConceptNameCodeSequence[0].CodeValue == QUALITY_CODE
    assert get_message_summaries(node) == [("PHANTOM-1", "F"), ("PHANTOM-1", "W")]


def test_signed_revision_stays_while_an_ordinary_change_is_held(node):
    submit_signature(node, analyze_series(node.start(**HOLD)))
    record_facts(node, "risk-factors", family_history="yes")
    node.advance(60)
    assert "held" in node.query_rows(select(Job.state))
    assert (get_notes(node.pacs), get_message_summaries(node)) == ([], [("PHANTOM-1", "F")])


def test_new_message_waits_for_refused_retraction_of_same_report(node):
    images = analyze_series(node.start(**HOLD))
    submit_signature(node, images)
    node.peers["RIS"].refused_payloads = {"withdrawal"}
    revert_signature(node, images)
    node.advance(60)
    submit_signature(node, images)
    node.advance(60)
    node.peers["RIS"].refused_payloads = set()
    node.wait_until_idle()
    assert [status for _, status in get_message_summaries(node)] == ["F", "W", "C"]


def test_wrong_patient_result_is_withdrawn_under_the_identity_it_was_sent_with(node):
    images = analyze_series(node.start(**SETTINGS), days_ago=400)
    sent_uids = set(node.pacs.objects)
    move_to_other_patient(node, images)
    (note,) = get_notes(node.pacs)
    assert (note.PatientID, note.PatientName) == (images[0].PatientID, images[0].PatientName)
    assert note.ConceptNameCodeSequence[0].CodeValue == PATIENT_SAFETY_CODE
    assert get_rejected_uids(note) == sent_uids
    assert {dataset.PatientID for dataset in get_unrejected_objects(node.pacs)} == {"B"}
    assert get_message_summaries(node) == [("PHANTOM-1", "R"), ("PHANTOM-1", "W"), ("B", "R")]
    assert get_problem_text(node) == ""


def test_retraction_is_valid_and_holds_no_finding(node):
    move_to_other_patient(node, analyze_series(node.start(**SETTINGS), AccessionNumber="A^1"))
    sent, retraction, _ = map(validate_message, node.peers["RIS"].hl7_messages)
    assert get_fields(retraction, "PID") == get_fields(sent, "PID")
    assert get_fields(retraction, "OBR")[0][18] == "A\\S\\1"
    assert get_fields(retraction, "OBR")[0][25] == "C"
    study_uid, *texts = (row[5] for row in get_fields(retraction, "OBX") if row[5])
    assert study_uid == get_fields(sent, "OBX")[0][5]
    assert len(texts) == 2 and all("wrong patient" in text for text in texts)


def test_only_the_last_message_of_a_report_is_retracted(node):
    submit_signature(node, images := analyze_series(node.start(**SETTINGS)))
    move_to_other_patient(node, images)
    statuses = [status for patient_id, status in get_message_summaries(node) if patient_id != "B"]
    assert statuses == ["R", "F", "W"]


def test_study_moved_back_gets_a_new_revision(node):
    images = analyze_series(node.start(**SETTINGS))
    node.blocked_tasks = {"analysis"}
    move_to_other_patient(node, images)
    node.send(*images)
    node.advance(60)
    node.blocked_tasks = set()
    node.advance(60)
    (report,) = (item for item in get_unrejected_objects(node.pacs) if item.Modality == "SR")
    assert report.PatientID == "PHANTOM-1" and report.SeriesDescription.endswith("revision 2")
    assert [status for _, status in get_message_summaries(node)] == ["R", "W", "R"]


def test_store_whose_response_was_lost_is_withdrawn(node):
    node.start().pacs.aborts_after_store = True
    images = analyze_series(node)
    assert node.pacs.objects
    node.pacs.aborts_after_store, node.pacs.is_reachable = False, False
    move_to_other_patient(node, images)
    node.pacs.is_reachable = True
    node.wait_until_idle()
    assert {dataset.PatientID for dataset in get_unrejected_objects(node.pacs)} == {"B"}


def test_refused_object_is_not_listed_in_the_rejection_note(node):
    node.start().pacs.refused_payloads = {"seg"}
    images = analyze_series(node)
    sent_uids = set(node.pacs.objects)
    move_to_other_patient(node, images)
    assert list(map(get_rejected_uids, get_notes(node.pacs))) == [sent_uids]


@pytest.mark.parametrize(
    "make_correction",
    [
        lambda images: [make_rejection_note(*images)],
        lambda images: copy_datasets(images, StudyInstanceUID=create_uid(), **OTHER_PATIENT),
        lambda images: [
            make_rejection_note(*images),
            *make_tiny_series(6, StudyInstanceUID=images[0].StudyInstanceUID),
        ],
    ],
    ids=["rejected", "moved", "replaced"],
)
def test_result_of_removed_images_is_withdrawn(node, make_correction):
    images = analyze_series(node.start(**SETTINGS))
    sent_uids = set(node.pacs.objects)
    node.send(*make_correction(images))
    node.advance(600)
    assert list(map(get_rejected_uids, get_notes(node.pacs))) == [sent_uids]
    assert ("PHANTOM-1", "W") in get_message_summaries(node)


def merge_and_unmerge(node):
    """Return the images of a prior and of a later study, and the UIDs that the merge had sent."""
    prior = analyze_series(node, 6, days_ago=365, PatientID="DUPLICATE")
    images = analyze_series(node, days_ago=100)
    unmerged_uids = set(node.pacs.objects)
    merge_patients(node.context, "DUPLICATE", "PHANTOM-1", "it")
    node.advance(600)
    merged_uids = set(node.pacs.objects) - unmerged_uids
    unmerge_patient(node.context, "DUPLICATE", "it")
    node.advance(600)
    return prior, images, merged_uids


def test_unmerge_withdraws_result_that_used_other_patient_prior(node):
    _, images, merged_uids = merge_and_unmerge(node.start(pacs={"outputs": ["sr"]}, **SETTINGS))
    first, compared, corrected = node.get_results(images)
    unrejected_uids = {dataset.SOPInstanceUID for dataset in get_unrejected_objects(node.pacs)}
    assert compared.SOPInstanceUID in merged_uids - unrejected_uids
    assert {first.SOPInstanceUID, corrected.SOPInstanceUID} <= unrejected_uids


def test_changed_result_of_old_study_is_sent_only_where_an_earlier_one_was(node):
    images = analyze_series(node.start(), days_ago=100)
    node.restart(**SETTINGS)
    record_facts(node, "risk-factors", family_history="yes")
    node.advance(60)
    assert len(node.get_results(images)) == 2
    assert node.peers["RIS"].hl7_messages == []


def test_withdrawal_waits_for_the_end_of_silent_mode_and_of_a_pause(node):
    images = analyze_series(node.start(**SETTINGS))
    move_to_other_patient(node.restart(node={"silent": True}, **SETTINGS), images)
    assert get_notes(node.pacs) == []
    set_paused(node.context, "RIS", True, "it")
    node.restart(**SETTINGS).advance(60)
    assert {dataset.PatientID for dataset in get_unrejected_objects(node.pacs)} == {"B"}
    assert get_message_summaries(node) == [("PHANTOM-1", "R")]


def test_refused_withdrawal_raises_alarm_and_is_queued_again_by_resend(node):
    images = analyze_series(node.start())
    node.pacs.refused_payloads = {"withdrawal"}
    move_to_other_patient(node, images)
    assert "Results are refused" in get_problem_text(node)
    assert [report.PatientID for report in node.get_results(images)] == ["PHANTOM-1", "B"]
    drop_deliveries(node.context, "PACS", [], "it")
    node.pacs.refused_payloads = set()
    resend_results(node.context, ["1"], None, "it")
    node.wait_until_idle()
    assert len(get_notes(node.pacs)) == 1


def test_withdrawal_without_sent_files_raises_alarm(node):
    images = analyze_series(node.start())
    for name in node.query_rows(select(PayloadRow.file)):
        (node.context.file_store.root / name).write_bytes(b"")
    move_to_other_patient(node, images)
    assert "revision 1 of study 1 cannot be withdrawn" in get_problem_text(node)


def test_study_moved_by_archive_is_not_reported_under_its_old_images(node):
    node.pacs.add(images := make_tiny_series(10, days_ago=365))
    node.start(pacs={"outputs": ["sr"]}).analyze(images)
    node.pacs.objects.clear()
    node.pacs.add(copy_datasets(images, **OTHER_PATIENT))
    node.pacs.retrieve_limit = 0
    # The lookup for this scan finds the first one under the other patient.
    analyze_series(node)
    node.advance(600)
    assert node.get_study(images).patient.external_id == "B"
    assert (len(node.get_results(images, "KO")), node.get_results(images)) == (1, [])
    assert "name another patient" in node.get_study(images).reason


def test_erase_revision_waits_for_its_withdrawal(node):
    images = analyze_series(node.start(**SETTINGS))
    set_reachable(node, False)
    move_to_other_patient(node, images)
    context = node.context

    def erase_wrong_revision():
        with context.database.write() as session:
            pairs = list_revision_identities(session, context.file_store)
            (result_id,) = {key for key, identity in pairs if identity.id == "PHANTOM-1"}
            return erase_revision(session, context.config, context.file_store, result_id)

    assert not erase_wrong_revision()
    set_reachable(node, True)
    node.wait_until_idle()
    assert erase_wrong_revision()
    outbox = context.file_store.get_outbox_directory(images[0].StudyInstanceUID)
    assert find_traces(outbox, "PHANTOM-1") == []
    assert node.query_rows(select(Result.revision).order_by(Result.revision)) == [1, 2]


def test_failing_commitment_backs_off_with_a_steady_alarm(node):
    node.start(pacs={"commitment": True}).pacs.fails_commitment = True
    analyze_series(node)
    problems_during_commitment = []
    for _ in range(2):
        node.suspend_at("commitment")
        node.wait_until(lambda: node.suspender.suspended_points)
        problems_during_commitment.append(get_problem_text(node))
        node.resume("commitment")
    node.advance(120)
    assert node.pacs.store_requests.count("sr") == 4
    assert all("did not commit" in text for text in problems_during_commitment)
    node.pacs.fails_commitment = False
    node.wait_until(lambda: not get_problem_text(node))
    assert set(node.query_rows(select(Job.state).filter_by(kind="delivery"))) == {"committed"}


def test_failing_history_pdf_backs_off_and_raises_alarm(node):
    call_counter = itertools.count()

    def raise_error(*_):
        raise ValueError(next(call_counter))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history_pdf_job, "load_released_history", raise_error)
        images = analyze_series(node.start(**WITH_PDF))
        assert "history of study 1 is failing" in get_problem_text(node)
        node.advance(1800)
    assert next(call_counter) <= 12
    node.wait_until(lambda: node.get_results(images, "DOC"))
    assert get_problem_text(node) == ""


def test_queued_pdf_is_rendered_again_when_another_study_loses_its_signature(node):
    prior = analyze_series(node.start(**HOLD, **WITH_PDF), 6, days_ago=365)
    images = analyze_series(node)
    submit_signature(node, images, "4X")
    node.pacs.is_reachable = False
    submit_signature(node, prior, "3")
    node.advance(60)
    node.blocked_tasks = {"analysis"}
    revert_signature(node, images)
    node.pacs.is_reachable = True
    node.advance(600)
    node.blocked_tasks = set()
    node.advance(600)
    (document,) = node.get_results(prior, "DOC")
    assert "Not released" in extract_pdf_text(document.EncapsulatedDocument)


def test_hold_stops_every_output_of_every_kind_of_destination(node):
    outputs = ["sr", "seg", "summary", "all_captures", "pdf", "rejection_note"]
    peer = {"ae_title": "WEB", "url": f"http://{LOOPBACK}:8042/", "roles": ["destination"]}
    node.start(**HOLD, pacs={"outputs": outputs}, peers=[peer | {"outputs": ["pdf"]}])
    move_to_other_patient(node, analyze_series(node))
    resend_results(node.context, ["1"], None, "it")
    node.advance(600)
    held_jobs = select(Job.destination).filter_by(state="held")
    assert set(node.query_rows(held_jobs)) == {"PACS", "WEB", "RIS"}
    assert [name for name, peer in node.peers.items() if peer.store_requests] == []
