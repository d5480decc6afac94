"""The monthly comparison of each scanner with its earlier months."""

import random
from datetime import datetime, time

import pytest
from dateutil.relativedelta import relativedelta

from agent.db.event_types import NoduleDecided
from agent.db.models import EventRecord, Patient, Study
from agent.operations.drift_monitor import compute_scanner_months
from agent.operations.status import read_status
from tests.support.environment import TODAY


def add_scanner_month(
    session,
    generator,
    scanner,
    months_ago,
    refusal_rate=0.02,
    positive_rate=0.12,
    rejection_rate=0.05,
    slice_mm=1.0,
    dose_mgy=1.5,
):
    acquired = datetime.combine(TODAY.replace(day=1) - relativedelta(months=months_ago), time())
    for _ in range(60):
        study = Study(
            uid=str(generator.random()),
            patient_id=1,
            original_patient_id=1,
            origin="live",
            acquired=acquired,
            scanner=scanner,
            slice_mm=slice_mm,
            state="refused" if generator.random() < refusal_rate else "done",
            category_with_detections="4A" if generator.random() < positive_rate else "2",
            ctdi_vol_mgy=dose_mgy * generator.lognormvariate(0, 0.3),
        )
        session.add(study)
        if generator.random() < rejection_rate:
            session.flush()
            decision = NoduleDecided(tracking_uid="1", verdict="reject")
            columns = {"kind": "decision", "author": "a", "occurred_on": TODAY, "batch": "b"}
            session.add(EventRecord(study_id=study.id, payload=decision, **columns))


@pytest.fixture
def context(node):
    """A site with a steady scanner, one that changed this month, and a new one."""
    generator = random.Random(1)
    with node.configure().context.database.write(run_hooks=False) as session:
        session.add(Patient(external_id="A"))
        session.flush()
        for months_ago in range(1, 5):
            for scanner in ("steady", "changed"):
                add_scanner_month(session, generator, scanner, months_ago)
        add_scanner_month(session, generator, "steady", 0)
        add_scanner_month(
            session, generator, "changed", 0, refusal_rate=0.3, slice_mm=3.0, dose_mgy=4
        )
        add_scanner_month(session, generator, "new", 0, positive_rate=0.5, rejection_rate=0.4)
    return node.context


def get_shifts_by_scanner(context):
    with context.database.read() as session:
        rows = compute_scanner_months(session, TODAY)
        return {row.scanner: " ".join(row.shifts) for row in rows if row.shifts}


def test_drift_monitor_ignores_random_variation(context):
    assert get_shifts_by_scanner(context).keys() == {"changed", "new"}


@pytest.mark.parametrize(
    ("scanner", "expected_phrases"),
    [
        ("changed", ("refused scans", "from 1 to 3 mm", "CTDIvol")),
        ("new", ("new here", "Lung-RADS 3 or 4", "rejected nodule")),
    ],
)
def test_drift_monitor_describes_each_shift(context, scanner, expected_phrases):
    description = get_shifts_by_scanner(context)[scanner]
    assert [phrase for phrase in expected_phrases if phrase not in description] == []


def test_status_counts_quality_shifts(context):
    assert read_status(context).quality_shifts == 2


def test_quality_command_prints_shifts(node, context, cli):
    assert "from 1 to 3 mm" in " ".join(cli("quality", *node.config_option).split())
