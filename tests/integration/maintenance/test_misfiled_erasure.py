"""Erasure of a patient's data in the studies of other patients."""

import copy

import pytest
from sqlalchemy import select

from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.models import Job, Patient, Study
from agent.db.studies import load_stored_headers
from agent.pipeline.invalidation import move_study
from agent.runtime import clock
from tests.integration.operations.helpers import find_traces
from tests.support.simulation.pixels import make_tiny_series

PATIENT = {"PatientID": "RARE-7731", "PatientName": "Rarename^Ann"}
OTHER_PATIENT = {"PatientID": "OTHER-1", "PatientName": "Other^Bob"}


def relabel(images, attributes):
    images = copy.deepcopy(images)
    for image in images:
        image.update(attributes)
    return images


def erase_patient(node, cli):
    return cli("erase", "RARE-7731", "--yes", *node.config_option)


def find_patient_traces(node):
    return find_traces(node.context.file_store.root, "RARE-7731", "Rarename", "rarename")


def send_study_with_foreign_slices(node):
    images = make_tiny_series(10, **OTHER_PATIENT)
    foreign_images = relabel(
        make_tiny_series(**PATIENT)[:2], {"StudyInstanceUID": images[0].StudyInstanceUID}
    )
    node.analyze([*images, *foreign_images])
    assert node.get_study(images).foreign_object_count == 2
    return images


@pytest.mark.parametrize("has_record", [True, False], ids=["with a record", "without a record"])
def test_erase_removes_slices_in_study_of_other_patient(fast_node, cli, has_record):
    node = fast_node.start()
    if has_record:
        node.analyze(make_tiny_series(6, **PATIENT))
    images = send_study_with_foreign_slices(node)
    erase_patient(node, cli)
    assert find_patient_traces(node) == []
    assert len(node.wait_for_findings(images).nodules) == 1
    assert node.get_study(images).foreign_object_count == 0


def test_erase_removes_purged_headers_in_study_of_other_patient(fast_node, cli):
    images = send_study_with_foreign_slices(node := fast_node.start())
    clock.sleep(40 * 86_400)
    node.wait_until(lambda: node.get_study(images).purged_at)
    erase_patient(node, cli)
    with node.context.database.read() as session:
        headers = load_stored_headers(session, session.merge(node.get_study(images)))
    assert [header.series.patient.id for header in headers] == ["OTHER-1"] * len(images)


def test_restore_applies_later_erasure_to_slices_in_study_of_other_patient(fast_node, cli):
    images = send_study_with_foreign_slices(node := fast_node.start())
    cli("backup", "--out", backup_path := node.directory / "backup.tar", *node.config_option)
    erase_patient(node, cli)
    node.stop()
    node.configure(data_dir="new")
    cli("restore", backup_path, "--erasures-from", node.directory / "data", *node.config_option)
    assert find_patient_traces(node) == []
    assert node.get_study(images)


def test_erase_removes_old_revisions_of_moved_study(fast_node, cli):
    node = fast_node.start()
    node.analyze(images := make_tiny_series(10, **PATIENT))
    node.analyze(relabel(images, OTHER_PATIENT))
    assert find_patient_traces(node)
    assert "not complete" not in erase_patient(node, cli)
    assert find_patient_traces(node) == []
    assert node.wait_for_findings(images).nodules
    assert node.get_results(images)[-1].PatientID == "OTHER-1"


def test_erase_waits_for_withdrawal_of_old_revision(fast_node, cli):
    node = fast_node.start()
    node.analyze(images := make_tiny_series(10, **PATIENT))
    node.pacs.is_reachable = False
    node.send(*relabel(images, OTHER_PATIENT))
    node.advance(60)
    assert "not complete" in erase_patient(node, cli)
    node.pacs.is_reachable = True
    node.wait_until(lambda: not node.query_rows(select(Job).filter_by(kind="erasure")))
    assert [note.PatientID for note in node.get_results(images, "KO")][:1] == ["RARE-7731"]
    assert find_patient_traces(node) == []


def test_erase_removes_revision_that_compared_with_unmerged_patient(fast_node, cli):
    node = fast_node.start()
    node.analyze(prior := make_tiny_series(6, days_ago=365, **PATIENT))
    node.analyze(images := make_tiny_series(10, **OTHER_PATIENT))
    cli("merge", "RARE-7731", "OTHER-1", "--despite-differences", *node.config_option)
    assert node.wait_for_findings(images).nodules[0].change == "growing"
    cli("unmerge", "RARE-7731", *node.config_option)
    node.wait_until_idle()
    erase_patient(node, cli)
    assert find_traces(node.context.file_store.root, prior[0].StudyInstanceUID) == []


def test_erase_retrieves_moved_study_whose_images_were_not_corrected(fast_node, cli):
    node = fast_node.start(backfill={"hours": ["00:00", "00:00"]})
    node.pacs.add(images := make_tiny_series(10, **PATIENT))
    node.analyze(images)
    with node.context.database.write() as session:
        study = session.get_one(Study, 1)
        session.add(patient := Patient(external_id="OTHER-1"))
        record_audit(session, "PACS", audit_actions.STUDY_REASSIGNED, study)
        session.flush()
        move_study(session, node.context.config, study, patient)
    erase_patient(node, cli)
    node.pacs.add(relabel(images, OTHER_PATIENT))
    node.wait_until(lambda: [sr for sr in node.get_results(images) if sr.PatientID == "OTHER-1"])
    assert find_patient_traces(node) == []
