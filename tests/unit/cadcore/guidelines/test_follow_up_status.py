"""A patient's follow-up status, with exact dates."""

from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cadcore.guidelines.follow_up import (
    PathwayEvent,
    ScreeningExam,
    Urgency,
    compute_follow_up_status,
)
from cadcore.guidelines.lung_rads import make_final_recommendation

TODAY = date(2026, 6, 15)


def make_exam(day, category=None, adequate=True, **options):
    day = date.fromisoformat(day)
    return ScreeningExam(
        day, category and make_final_recommendation(category, day), adequate, **options
    )


def make_event(day, kind):
    return PathwayEvent(date.fromisoformat(day), kind)


def compute_status(history, today=TODAY, **options):
    exams, events = (
        [item for item in history if isinstance(item, kind)]
        for kind in (ScreeningExam, PathwayEvent)
    )
    return compute_follow_up_status(exams, events, today, **options)


CATEGORY_3, CATEGORY_4B = make_exam("2025-11-27", "3"), make_exam("2025-11-27", "4B")


@pytest.mark.parametrize(
    ("history", "urgency", "due"),
    [
        ([make_exam("2026-06-05", "2")], "LATER", "2027-06-05"),
        ([make_exam("2025-07-16", "2")], "LATER", "2026-07-16"),
        ([make_exam("2025-07-15", "2")], "DUE_SOON", "2026-07-15"),
        ([make_exam("2025-06-15", "2")], "DUE_SOON", "2026-06-15"),
        ([make_exam("2025-06-14", "2")], "OVERDUE", "2026-06-14"),
        ([make_exam("2026-06-05")], "LATER", "2027-06-05"),
        ([make_exam("2026-04-26", adequate=False)], "OVERDUE", "2026-05-26"),
        ([make_exam("2026-06-10", "4B")], "WORK_UP", "2026-07-10"),
        ([make_exam("2026-04-26", "4B", final=True)], "WORK_UP_OVERDUE", "2026-05-26"),
        # Only an adequate scan in the window closes a follow-up.
        ([CATEGORY_3, make_exam("2026-06-05", "2")], "LATER", "2027-06-05"),
        ([CATEGORY_3, make_exam("2025-12-27", "2")], "OVERDUE", "2026-05-27"),
        ([CATEGORY_3, make_exam("2026-06-05", adequate=False)], "OVERDUE", "2026-05-27"),
        ([CATEGORY_3, make_exam("2026-06-05", "0", adequate=False)], "OVERDUE", "2026-05-27"),
        (
            [make_exam("2025-11-27", "2"), make_exam("2026-03-07", "4A")],
            "OVERDUE",
            "2026-06-07",
        ),
        # 4B is closed only by a user's event.
        ([CATEGORY_4B, make_exam("2026-06-05", "2")], "WORK_UP", "2025-12-27"),
        ([CATEGORY_4B, make_event("2026-03-07", "contacted")], "WORK_UP", "2025-12-27"),
        # A referral stays open until an outcome closes it.
        ([CATEGORY_4B, make_event("2026-06-01", "referred")], "REFERRED", "2026-07-13"),
        ([CATEGORY_4B, make_event("2026-03-07", "referred")], "WORK_UP_OVERDUE", "2026-04-18"),
        (
            [CATEGORY_4B, make_event("2026-06-01", "referred"), make_exam("2026-06-05", "2")],
            "REFERRED",
            "2026-07-13",
        ),
        ([CATEGORY_4B, make_event("2026-06-01", "treated")], "REFERRED", "2026-07-13"),
        (
            [CATEGORY_4B, make_event("2026-03-07", "referred"), make_event("2026-04-01", "cancer")],
            None,
            None,
        ),
        ([CATEGORY_4B, make_event("2026-04-01", "cancer"), make_exam("2026-06-05")], None, None),
        (
            [
                CATEGORY_4B,
                make_event("2026-03-07", "referred"),
                make_event("2026-04-26", "resumed"),
            ],
            "LATER",
            "2027-04-26",
        ),
        (
            [CATEGORY_4B, make_exam("2026-03-01", "3"), make_event("2026-04-26", "resumed")],
            "LATER",
            "2026-09-01",
        ),
        (
            [make_exam("2026-06-05", "4B"), make_event("2026-06-05", "resumed")],
            "WORK_UP",
            "2026-07-05",
        ),
        (
            [CATEGORY_4B, make_exam("2026-06-05", "4B"), make_event("2026-06-05", "resumed")],
            "WORK_UP",
            "2026-07-05",
        ),
        # Resuming restores what was open.
        ([CATEGORY_3, make_event("2026-06-01", "left")], None, None),
        (
            [CATEGORY_3, make_event("2026-06-01", "left"), make_event("2026-06-10", "resumed")],
            "OVERDUE",
            "2026-05-27",
        ),
        (
            [CATEGORY_4B, make_event("2026-06-01", "left"), make_event("2026-06-10", "resumed")],
            "WORK_UP",
            "2025-12-27",
        ),
        # Only a booking near the due date takes a patient off the list, and a missed one returns.
        ([CATEGORY_3, make_event("2026-06-26", "scheduled")], "LATER", "2026-05-27"),
        ([CATEGORY_3, make_event("2026-06-27", "scheduled")], "OVERDUE", "2026-05-27"),
        (
            [make_exam("2026-05-01", "4A"), make_event("2027-05-01", "scheduled")],
            "DUE_SOON",
            "2026-08-01",
        ),
        (
            [make_exam("2026-01-01", "2"), make_event("2026-06-01", "scheduled")],
            "DUE_SOON",
            "2027-01-01",
        ),
        ([make_exam("2026-06-05", "2", has_modifier_s=True)], "DUE_SOON", "2027-06-05"),
        ([make_exam("2026-05-05", "2", has_modifier_s=True)], "OVERDUE", "2027-05-05"),
        (
            [
                make_exam("2026-05-05", "2", has_modifier_s=True),
                make_event("2026-06-01", "finding_followed"),
            ],
            "LATER",
            "2027-05-05",
        ),
        ([CATEGORY_3, make_event("2026-06-15", "scheduled")], "LATER", "2026-05-27"),
        ([CATEGORY_3, make_event("2026-06-14", "scheduled")], "OVERDUE", "2026-05-27"),
        ([make_exam("2024-01-01", "4B", backfilled=True)], None, None),
        (
            [make_exam("2024-01-01", "4B", backfilled=True), make_exam("2026-06-05", "2")],
            "LATER",
            "2027-06-05",
        ),
        ([make_exam("2026-06-05", "3", backfilled=True)], "LATER", "2026-12-05"),
    ],
)
def test_status_has_due_date_or_exit(history, urgency, due):
    status = compute_status(history)
    assert status.urgency == (urgency and Urgency[urgency])
    assert (status.next_action and str(status.next_action.due)) == due
    assert (status.exit is None) == (due is not None)


@pytest.mark.parametrize(
    ("exam", "review_reason", "urgency"),
    [
        (make_exam("2026-06-05"), "awaiting_flags", Urgency.AWAITING_FLAGS),
        (make_exam("2026-06-10", adequate=False), "refused", Urgency.FAILED),
        (make_exam("2026-04-26", adequate=False), "failed", Urgency.OVERDUE),
        (make_exam("2026-06-05", "2"), "unanalysed", Urgency.DUE_SOON),
        (make_exam("2026-06-05", "2"), "held", Urgency.LATER),
    ],
)
def test_status_urgency_includes_review_items(exam, review_reason, urgency):
    assert compute_status([exam], review_reasons=[review_reason]).urgency == urgency


@pytest.mark.parametrize(
    ("events", "remaining_category", "due"),
    [
        ([], "2", "2026-11-27"),
        ([make_event("2025-12-01", "referred")], "2", "2026-11-27"),
        ([make_event("2025-12-01", "referred")], "3", "2026-05-27"),
        ([], "4B", "2025-12-27"),
        ([make_event("2025-12-01", "referred")], "4B", "2025-12-27"),
        ([make_event("2025-12-01", "left")], "2", None),
    ],
)
def test_status_after_benign_work_up_follows_other_nodules(events, remaining_category, due):
    benign = PathwayEvent(
        date(2026, 1, 15), "benign", remaining_exam=make_exam("2025-11-27", remaining_category)
    )
    action = compute_status([CATEGORY_4B, *events, benign]).next_action
    assert (action and str(action.due)) == due


def test_status_keeps_exit_and_lists_later_scan():
    status = compute_status(
        [CATEGORY_3, make_event("2026-01-11", "left"), make_exam("2026-06-05", "4B")]
    )
    assert (status.exit, status.urgency, str(status.next_action.due)) == (
        "left",
        Urgency.WORK_UP,
        "2026-07-05",
    )


DAYS = st.dates(date(2025, 1, 1), date(2026, 9, 1)).map(str)


@given(
    st.lists(
        st.builds(
            make_exam,
            DAYS,
            st.sampled_from([None, "2", "3", "4A", "4B"]),
            backfilled=st.booleans(),
        )
        | st.builds(make_event, DAYS, st.sampled_from(["scheduled", "left", "resumed"])),
        max_size=4,
    ),
    st.integers(1, 500),
)
def test_status_is_constant_until_its_change_date(history, day_count):
    status, later = compute_status(history), TODAY + timedelta(day_count)
    if status.changes_on is None or later < status.changes_on:
        assert compute_status(history, later) == status
