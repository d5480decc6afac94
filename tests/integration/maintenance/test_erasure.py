"""Erasure of a patient or a study, and the ways in which erased data could return."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from agent.db.models import Job
from tests.integration.operations.helpers import (
    analyze_study_with_prior,
    find_traces,
    make_prior_series,
)
from tests.support.dicom.files import encode_file
from tests.support.environment import TODAY
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.scenarios import analyze_annotated_study

PATIENT = {"PatientID": "RARE-7731", "PatientName": "Rarename^Ann"}


def analyze_two_patients(node):
    """Return the identifiers of `PATIENT`, who has two studies, and the other patient's images."""
    other_images = analyze_annotated_study(node)
    uids = [
        getattr(images[0], f"{level}InstanceUID")
        for images in analyze_study_with_prior(node, **PATIENT)
        for level in ("Study", "Series", "SOP")
    ]
    return ("RARE-7731", "Rarename", "rarename", *uids), other_images


def erase_patient(node, cli):
    assert cli("erase", "RARE-7731", "--yes", *node.config_option) == "Erased 2 studies.\n"


def test_erase_removes_patient_from_every_file(node, cli):
    identifiers, other_images = node.start_from_snapshot(analyze_two_patients)
    assert find_traces(node.context.file_store.root, *identifiers)
    erase_patient(node, cli)
    assert find_traces(node.context.file_store.root, *identifiers) == []
    assert node.wait_for_findings(other_images).nodules


def test_erase_removes_unindexed_and_quarantined_files_of_patient_only(node, cli):
    identifiers, other_images = node.start_from_snapshot(analyze_two_patients)
    node.stop()
    data_directory = node.context.file_store.root
    (data_directory / "unreadable").mkdir()
    unindexed = encode_file(make_ct_series(**PATIENT)[0])
    for name, content in {
        "unreadable/truncated.dcm": unindexed[:-50],
        "unreadable/other.dcm": encode_file(other_images[0])[:-50],
        "inbox/1000-live-ab.dcm": unindexed,
        "inbox/.ab.part": unindexed[:3000],
    }.items():
        (data_directory / name).write_bytes(content)
    erase_patient(node, cli)
    assert find_traces(data_directory, *identifiers) == []
    assert (data_directory / "unreadable/other.dcm").exists()


@pytest.mark.parametrize("source", ["poll", "backfill"])
def test_erased_patient_is_not_retrieved_again(node, cli, source):
    identifiers, _ = node.start_from_snapshot(analyze_two_patients)
    erase_patient(node, cli)
    control = make_ct_series(PatientID="CONTROL")
    node.pacs.add([*make_ct_series(days_ago=2, **PATIENT), *control])
    if source == "poll":
        node.restart(poll={"description": "."})
    else:
        node.restart(backfill={"hours": ["00:00", "00:00"], "studies_an_hour": 1e6})
        cli("backfill", "--since", TODAY - timedelta(2), *node.config_option)
    backfill_jobs = select(Job).filter_by(kind="backfill")
    node.wait_until(lambda: node.get_study(control) and not node.query_rows(backfill_jobs))
    assert find_traces(node.context.file_store.root, *identifiers) == []


def test_restore_applies_later_erasure(node, cli, tmp_path):
    identifiers, _ = node.start_from_snapshot(analyze_two_patients)
    backup_path, old_directory = tmp_path / "backup.tar", node.context.file_store.root
    cli("backup", "--out", backup_path, *node.config_option)
    erase_patient(node, cli)
    node.stop()
    node.configure(data_dir="new")
    output = cli("restore", backup_path, "--erasures-from", old_directory, *node.config_option)
    assert output == "Restored 1 study. Applied 1 later erasure.\n"
    assert find_traces(node.context.file_store.root, *identifiers) == []


@pytest.fixture
def studies_with_erased_prior(node, cli):
    prior, current = node.start_from_snapshot(analyze_study_with_prior)
    cli("erase", "--study", prior[0].StudyInstanceUID, "--yes", *node.config_option)
    node.wait_until_idle()
    return prior, current


def test_erased_prior_is_removed_from_result_and_not_retrieved(node, studies_with_erased_prior):
    prior, current = studies_with_erased_prior
    assert node.wait_for_findings(current).nodules[0].change == "uncertain"
    assert len(node.get_results(current)) == 2
    assert node.get_study(prior) is None
    assert not node.context.file_store.get_study_directory(prior[0].StudyInstanceUID).exists()


def test_erased_study_is_accepted_when_sent_again(node, studies_with_erased_prior):
    prior, current = studies_with_erased_prior
    node.send(*prior)
    assert node.wait_for_findings(current).nodules[0].change == "growing"


def test_journey_merge_unmerge_and_erase(node_on_each_backend, cli):
    node = node_on_each_backend.start(pacs={"roles": ["sender", "destination"], "outputs": ["sr"]})
    prior, current = make_prior_series(PatientID="TEMP-1"), make_ct_series(PatientName="Rarename")
    node.analyze(prior)
    (original,) = node.analyze(current, make_annotation_sr(current)).nodules

    cli("merge", "TEMP-1", "PHANTOM-1", *node.config_option)
    (merged,) = node.wait_for_findings(current).nodules
    assert (merged.change, merged.tracking_uid) == ("growing", original.tracking_uid)

    cli("unmerge", "TEMP-1", *node.config_option)
    (unmerged,) = node.wait_for_findings(current).nodules
    assert (unmerged.change, unmerged.tracking_uid) == ("baseline", original.tracking_uid)

    patient_id = node.get_study(current).patient_id
    cli("erase", "PHANTOM-1", "--yes", *node.config_option)
    assert node.get_study(current) is None
    assert node.get_study(prior)
    assert find_traces(node.context.file_store.root, "Rarename") == []
    audit_trail = cli("audit", "--patient", f"#{patient_id}", *node.config_option)
    assert all(action in audit_trail for action in ("PACS,sent", "delivered", "erased"))
