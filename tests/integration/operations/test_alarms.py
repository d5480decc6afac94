"""Alarms for what is late, although nothing has failed."""

from datetime import datetime, time, timedelta

import pytest

from agent.db import audit_actions
from agent.db.models import AuditRecord, Patient, Study
from agent.operations.admin_commands import set_paused
from agent.operations.status import read_status
from agent.runtime import clock
from tests.integration.operations.helpers import get_problem_text
from tests.support.environment import TODAY
from tests.support.peers.tls import create_certificates

# 08:00 on the Monday four weeks before this week's.
START_TIME = datetime.combine(TODAY - timedelta(TODAY.weekday() + 28), time(8))


def get_alarm_kinds_at(node, moment):
    """Return the kinds of alarm at `moment`, except that the node is not running."""
    clock.set_time(moment)
    return {alarm.kind for alarm in read_status(node.context).alarms} - {"node"}


@pytest.mark.parametrize(
    ("elapsed", "expected"),
    [
        pytest.param(timedelta(25, hours=9), set(), id="Friday evening"),
        pytest.param(timedelta(28, hours=0.5), set(), id="early on Monday"),
        pytest.param(timedelta(28, hours=4), {"silence"}, id="Monday noon"),
        pytest.param(timedelta(70), {"silence"}, id="six weeks later"),
    ],
)
def test_status_reports_missing_studies_only_in_usual_hours(node, elapsed, expected):
    # Two studies an hour on working days, for four weeks.
    arrival_times = [
        START_TIME + timedelta(day, minutes=30 * slot)
        for day in range(26)
        if day % 7 < 5
        for slot in range(16)
    ]
    with node.configure().context.database.write(run_hooks=False) as session:
        session.add(Patient(external_id="A"))
        session.flush()
        columns = {"patient_id": 1, "original_patient_id": 1, "origin": "live"}
        for index, arrival_time in enumerate(arrival_times):
            session.add(Study(uid=f"1.{index}", received_at=arrival_time.timestamp(), **columns))
    assert get_alarm_kinds_at(node, START_TIME + elapsed) == expected


@pytest.mark.parametrize(("hours", "expected"), [(22, set()), (26, {"pause"})])
def test_status_reports_pause_longer_than_one_day(node, hours, expected):
    set_paused(node.configure().context, "PACS", True, "it")
    assert get_alarm_kinds_at(node, clock.get_datetime() + timedelta(hours=hours)) == expected


@pytest.mark.parametrize(("hours", "expected"), [(34, set()), (38, {"backup"})])
def test_status_reports_overdue_backup(node, hours, expected):
    with node.configure(backup={"folder": "backups"}).context.database.write() as session:
        session.add(
            AuditRecord(actor="it", action=audit_actions.BACKUP_VERIFIED, at=clock.get_time())
        )
    assert get_alarm_kinds_at(node, clock.get_datetime() + timedelta(hours=hours)) == expected


@pytest.mark.parametrize(("days", "verb"), [(2, "expires"), (32, "expired")])
def test_status_reports_certificate_near_or_past_expiry(node, tmp_path, days, verb):
    node.configure(node={"tls": create_certificates(tmp_path)})
    assert get_alarm_kinds_at(node, clock.get_datetime() + timedelta(days)) == {"certificate"}
    assert f"certificate of node.tls.certificate {verb} on" in get_problem_text(node)


def test_status_ignores_certificate_valid_for_over_thirty_days(node, tmp_path):
    node.configure(node={"tls": create_certificates(tmp_path)})
    assert get_alarm_kinds_at(node, clock.get_datetime() - timedelta(2)) == set()
