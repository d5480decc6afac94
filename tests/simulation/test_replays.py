"""Short runs in which earlier code broke an invariant. A step raises `InvariantError` for that."""

import pytest

from tests.support.simulation.invariants import DAY_SECONDS
from tests.support.simulation.site import simulate_site


def test_archive_alarm_ends_after_a_long_outage(tmp_path):
    with simulate_site(tmp_path) as site:
        site.set_peer_fault(name="PACS", fault="down")
        site.push_study(patient=0)
        site.wait(seconds=40 * DAY_SECONDS)
        site.converge()


def test_analysis_backs_off_while_the_disk_is_full(tmp_path):
    with simulate_site(tmp_path) as site:
        site.occupy_worker()
        site.push_study(patient=0)
        site.wait(seconds=4)
        site.resume_tasks()
        site.fill_disk(step_count=1, has_database_space=True)
        site.wait(seconds=360)
        site.converge()


def test_rejected_study_is_withdrawn_under_the_hold(tmp_path):
    with simulate_site(tmp_path, is_held=True) as site:
        site.push_study(patient=0)
        site.wait(seconds=4)
        site.sign_study(study=0)
        site.wait(seconds=4)
        site.reject_study(study=0)
        site.converge()


def test_undone_signature_does_not_leave_while_the_worker_is_busy(tmp_path):
    with simulate_site(tmp_path, is_held=True) as site:
        site.push_study(patient=0)
        site.set_peer_fault(name="VIEWER", fault="down")
        site.wait(seconds=4)
        site.sign_study(study=0)
        site.wait(seconds=4)
        site.occupy_worker()
        site.undo_decision(study=0)
        site.set_peer_fault(name="VIEWER", fault=None)
        site.wait(seconds=40)
        site.converge()


def test_study_that_is_pushed_during_its_retrieval_is_analysed(tmp_path):
    with simulate_site(tmp_path) as site:
        site.add_prior(patient=0)
        site.suspend_task(point="retrieve")
        site.push_study(patient=0)
        site.wait(seconds=4)
        site.resend_study(study=1)
        site.converge()


def test_purge_resumes_after_a_crash(tmp_path):
    with simulate_site(tmp_path, keep_days=2) as site:
        site.push_study(patient=0)
        site.wait(seconds=4)
        site.arm_fault(scope="purge", kind="crash", operation="file", skip_count=5)
        site.wait(seconds=3 * DAY_SECONDS)
        site.converge()


@pytest.mark.parametrize("skip_count", [1, 3])
def test_crashed_restore_leaves_no_erased_patient(tmp_path, skip_count):
    with simulate_site(tmp_path) as site:
        site.push_study(patient=0)
        site.wait(seconds=4)
        site.back_up()
        site.erase_patient(patient=0)
        site.restore_backup(fault=("crash", "commit", skip_count))
        site.converge()
