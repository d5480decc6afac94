"""A study that cannot be indexed or analyzed is marked failed, and blocks no other."""

from datetime import date
from types import SimpleNamespace

import pytest
from sqlalchemy import select, text, update

from agent.db.models import Job, Patient
from agent.operations.admin_commands import retry_studies
from agent.pipeline.analysis.workers import WorkerError
from agent.pipeline.intake import indexing
from agent.screening.follow_up import projection
from tests.integration.operations.helpers import get_problem_text, send_annotated_study
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.node_base import InProcessWorker

# By Patient ID. `tests/e2e/processes/test_worker.py` shows that a real worker raises these.
WORKER_ERRORS = {"KILLS": "the analysis killed its worker", "HANGS": "the analysis took over 900 s"}


def analyze_with_failing_worker(node):
    run_task, failed_patient_ids = InProcessWorker.run, []

    def run_or_fail(worker, task, request, *arguments):
        patient_id = request.current.headers[0].series.patient.id if task == "measure" else None
        if patient_id in WORKER_ERRORS:
            failed_patient_ids.append(patient_id)
            raise WorkerError(WORKER_ERRORS[patient_id])
        return run_task(worker, task, request, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InProcessWorker, "run", run_or_fail)
        images = {
            name: send_annotated_study(node, PatientID=name) for name in (*WORKER_ERRORS, "NORMAL")
        }
        node.wait_until_idle()
    return SimpleNamespace(images=images, failed_patient_ids=failed_patient_ids)


@pytest.fixture
def failures(node):
    return node.start_from_snapshot(analyze_with_failing_worker, pacs={"outputs": ["sr"]})


def test_study_is_marked_failed_after_three_worker_errors(node, failures):
    assert sorted(failures.failed_patient_ids) == ["HANGS"] * 3 + ["KILLS"] * 3
    assert [node.get_study(failures.images[name]).state for name in WORKER_ERRORS] == ["failed"] * 2


def test_worker_error_does_not_block_other_study(node, failures):
    assert len(node.get_results(failures.images["NORMAL"])) == 1


def test_jobs_lists_cause_of_each_failed_study(node, cli, failures):
    output = cli("jobs", "--state", "failed", *node.config_option)
    assert all(cause in output for cause in WORKER_ERRORS.values())


def test_retry_analyzes_only_named_study(node, cli, failures):
    cli("retry", node.get_study(failures.images["KILLS"]).id, *node.config_option)
    node.wait_until_idle()
    assert len(node.get_results(failures.images["KILLS"])) == 1
    assert node.get_study(failures.images["HANGS"]).state == "failed"


def test_journey_internal_errors_block_no_other_study_and_retry_recovers(node, monkeypatch):
    # With equal acquisition times, indexing would read the damaged row as a possible duplicate.
    bad_status, bad_row, unindexable, normal = (
        make_ct_series(PatientID=name, AcquisitionTime=f"10{index:02}00")
        for index, name in enumerate(("BAD-STATUS", "BAD-ROW", "UNINDEXABLE", "NORMAL"))
    )
    last_date = make_ct_series(PatientID="LAST", StudyDate="99991231", AcquisitionDate="99991231")
    update_metadata, store_summary = indexing.update_study_metadata, projection.store_event_summary

    def update_metadata_or_fail(session, config, study, *arguments):
        assert study.uid != unindexable[0].StudyInstanceUID
        update_metadata(session, config, study, *arguments)

    def store_summary_or_fail(patient, *arguments):
        assert patient.external_id != "BAD-STATUS"
        store_summary(patient, *arguments)

    node.start().send(*bad_status, make_annotation_sr(bad_status), *bad_row, release=False)
    node.run_due_tasks()
    node.stop()
    with node.context.database.write(run_hooks=False) as session:
        session.execute(update(Job).filter_by(kind="analysis").values(due_at=1))
        session.execute(text("UPDATE studies SET prior_search = 'damaged' WHERE id = 2"))
        session.execute(update(Patient).values(status_expires_on=date(2000, 1, 1)))

    with monkeypatch.context() as patch:
        patch.setattr(indexing, "update_study_metadata", update_metadata_or_fail)
        patch.setattr(projection, "store_event_summary", store_summary_or_fail)
        node.start(pacs={"outputs": ["sr"]})
        node.send(*last_date, make_annotation_sr(last_date), *unindexable)
        node.analyze(normal, make_annotation_sr(normal))
        assert node.get_results(normal)
        assert node.get_results(last_date)
        assert "2 studies failed: 1, 2" in get_problem_text(node)
        assert f"{len(unindexable)} files could not" in get_problem_text(node)
        assert (
            node.query_rows(select(Patient.review_reason).where(Patient.id < 3)) == ["failed"] * 2
        )

    with node.context.database.write(run_hooks=False) as session:
        session.execute(text("UPDATE studies SET prior_search = NULL WHERE id = 2"))
    retry_studies(node.context, [], "it")
    assert node.wait_for_findings(unindexable)
    assert node.get_results(bad_status)
    node.wait_until(lambda: not get_problem_text(node), 120)
