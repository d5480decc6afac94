"""A patient's follow-up status: one pure function of recommendations, events and today's date."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from enum import IntEnum
from typing import Literal, NamedTuple

from cadcore.findings import GuidelineName, Recommendation
from cadcore.guidelines.interface import MIN_INTERVAL_FRACTION, compute_due_date
from cadcore.reasons import Reason, make_reason

PathwayEventKind = Literal[
    "contacted", "scheduled", "referred", "treated", "resumed", "left", "finding_followed"
]
ExitReason = Literal["left", "cancer", "discharged", "merged", "history_only"]
# Why a study needs a person's review, the most urgent first.
ReviewReason = Literal[
    "contradicted",
    "raised",
    "unanalysed",
    "unconfirmed",
    "uncertain_growth",
    "doubtful_prior",
    "doubtful_date",
    "other_patient",
    "awaiting_flags",
    "refused",
    "failed",
    "unmatched",
    "finds",
    "held",
]
# The status of the last appointment.
AppointmentStatus = Literal["in_time", "late", "missed"]

DUE_SOON_INTERVAL = timedelta(days=30)
# An outcome is due this long after a referral or a treatment.
OUTCOME_INTERVAL = timedelta(weeks=6)
# These put a patient on the worklist even if nothing is due, and prevent a discharge.
URGENT_REVIEW_REASONS: tuple[ReviewReason, ...] = (
    "contradicted",
    "raised",
    "unanalysed",
    "unconfirmed",
    "uncertain_growth",
    "doubtful_prior",
    "doubtful_date",
    "other_patient",
)
_WORKLIST_REVIEW_REASONS: tuple[ReviewReason, ...] = (
    *URGENT_REVIEW_REASONS,
    "awaiting_flags",
    "refused",
    "failed",
)
_MAX_REPEAT_INTERVAL = timedelta(days=31)
_ONE_DAY = timedelta(days=1)


class Urgency(IntEnum):
    """A patient's rank on the worklist, most urgent first."""

    WORK_UP_OVERDUE = 0
    WORK_UP = 1
    OVERDUE = 2
    DUE_SOON = 3
    AWAITING_FLAGS = 4
    FAILED = 5
    REFERRED = 6
    LATER = 7


class ActionSource(NamedTuple):
    """The study or the event that an action or an exit comes from, by its database ID."""

    kind: Literal["study", "entry"]
    id: int


@dataclass(frozen=True)
class NextAction:
    """An open action for a patient, from `opened` until `due`."""

    opened: date
    due: date
    action: Reason
    category: str | None = None
    final: bool = False
    work_up: bool = False
    backfilled: bool = False
    guideline: GuidelineName | None = None
    source: ActionSource | None = None
    # It waits for an outcome, and nothing else closes it.
    referred: bool = False
    # The Tracking UIDs of the nodules that it follows. Empty for routine screening.
    followed_uids: frozenset[str] = frozenset()

    def is_closed_by(self, scan_date: date) -> bool:
        """Return whether a scan on `scan_date` is late enough. No scan closes a work-up."""
        interval = self.due - self.opened
        in_window = (
            interval <= _MAX_REPEAT_INTERVAL
            or scan_date >= self.opened + MIN_INTERVAL_FRACTION * interval
        )
        return in_window and not self.work_up

    def is_measured_by(self, exam: "ScreeningExam") -> bool:
        """Return whether this action follows nodules, and `exam` measured all of them."""
        return bool(self.followed_uids) and self.followed_uids <= exam.measured_uids

    def is_fulfilled_by(self, exam: "ScreeningExam", is_same_purpose: bool) -> bool:
        """Return whether `exam` is the CT that this action asks for.

        One that measures the followed nodules counts whatever its purpose or coverage.
        """
        is_usable = (is_same_purpose and exam.adequate) or self.is_measured_by(exam)
        return is_usable and self.is_closed_by(exam.day)

    def is_overruled_by(self, exam: "ScreeningExam", is_same_purpose: bool) -> bool:
        """Return whether a radiologist's reading of the later `exam` cancels this action."""
        if self.source in exam.refutes:
            return is_same_purpose or bool(self.followed_uids)
        is_reread = is_same_purpose or self.is_measured_by(exam)
        return self.work_up and exam.settles_work_up and is_reread


@dataclass(frozen=True)
class ScreeningExam:
    """A chest CT, in screening or incidental, as the follow-up status reads it."""

    day: date
    recommendation: Recommendation | None
    # It was analysed and covers the lungs, or a radiologist has accepted it.
    adequate: bool
    final: bool = False
    backfilled: bool = False
    incidental: bool = False
    # It has a significant finding other than lung cancer.
    has_modifier_s: bool = False
    source: ActionSource | None = None
    # The earlier scans whose advice rested only on nodules that were rejected on this one.
    refutes: tuple[ActionSource, ...] = ()
    # The Tracking UIDs of the nodules that its recommendation follows.
    followed_uids: frozenset[str] = frozenset()
    # The Tracking UIDs of the nodules that it measured, showed resolved, or had rejected.
    measured_uids: frozenset[str] = frozenset()

    @property
    def settles_work_up(self) -> bool:
        """Whether a radiologist's final category says that no work-up is needed."""
        recommendation = self.recommendation
        return bool(self.final and self.adequate and recommendation and not recommendation.work_up)

    @property
    def next_action(self) -> NextAction | None:
        """The action that the exam asks for. Only an incidental exam can ask for none."""
        recommendation = self.recommendation
        if self.incidental and not (recommendation and recommendation.due):
            return None
        if recommendation is None:
            due = compute_due_date(self.day, 12 if self.adequate else 1)
            action = make_reason(
                "ct_unless_reported_sooner" if self.adequate else "review_or_repeat"
            )
            return NextAction(self.day, due, action, backfilled=self.backfilled, source=self.source)
        return NextAction(
            self.day,
            recommendation.due or compute_due_date(self.day, 12),
            recommendation.action,
            recommendation.category,
            self.final,
            recommendation.work_up,
            self.backfilled,
            recommendation.guideline,
            self.source,
            followed_uids=self.followed_uids,
        )


@dataclass(frozen=True)
class PathwayEvent:
    """A user's event, on the day on which it happened or, for an appointment, will happen."""

    day: date
    kind: PathwayEventKind | Literal["enrolled", "cancer", "benign"]
    source: ActionSource | None = None
    recorded_on: date = date.min
    # Of a benign outcome: the scan before it, with what is left to do. None if that is not known.
    remaining_exam: ScreeningExam | None = None


@dataclass(frozen=True)
class FollowUpStatus:
    """A patient's next action or exit, with their appointment and rank on the worklist."""

    next_action: NextAction | None
    # With a next action only where the patient was scanned after leaving. With neither, the patient
    # is not enrolled, or `review_reason` awaits a radiologist.
    exit: ExitReason | None
    source: ActionSource | None
    scheduled_for: date | None
    booking: AppointmentStatus | None
    # Of a significant finding that nobody has followed up.
    finding_due: date | None
    review_reason: ReviewReason | None
    urgency: Urgency | None
    # The first later day on which time alone changes it.
    changes_on: date | None


def compute_follow_up_status(
    exams: Sequence[ScreeningExam],
    events: Sequence[PathwayEvent],
    today: date,
    review_reasons: Collection[ReviewReason] = (),
    merged: bool = False,
) -> FollowUpStatus:
    """Compute the status on `today`. `events` are in the order in which they were recorded.

    `review_reasons` are those of the patient's open review items. `merged` is true of a record
    that was merged into another.
    """
    if merged:
        return FollowUpStatus(None, "merged", None, None, None, None, None, None, None)
    pathway = _Pathway()
    history: list[ScreeningExam | PathwayEvent] = [*exams, *events]
    for item in sorted(history, key=_get_chronological_key):
        if isinstance(item, ScreeningExam):
            pathway.apply_exam(item)
        else:
            pathway.apply_event(item)
    next_action, exit_reason, source = pathway.resolve_state(today)
    appointment_date, appointment_status = _get_appointment(next_action, exams, events, today)
    finding_due = min(pathway.finding_due_dates, default=None)
    review_reason = next(
        (kind for kind in _WORKLIST_REVIEW_REASONS if kind in review_reasons), None
    )
    if review_reason in URGENT_REVIEW_REASONS and exit_reason in ("discharged", "history_only"):
        exit_reason = None
    transition_dates = [
        day
        for due in (next_action and next_action.due, finding_due)
        if due
        for day in (due - DUE_SOON_INTERVAL, due + _ONE_DAY)
    ]
    if appointment_date:
        transition_dates.append(appointment_date + _ONE_DAY)
    transition_dates += [action.due + _ONE_DAY for action in pathway.actions.values() if action]
    return FollowUpStatus(
        next_action,
        exit_reason,
        source,
        appointment_date,
        appointment_status,
        finding_due,
        review_reason,
        _compute_urgency(next_action, appointment_status, finding_due, review_reason, today),
        min((day for day in transition_dates if day > today), default=None),
    )


def _get_chronological_key(item: ScreeningExam | PathwayEvent) -> tuple[date, int]:
    """On one day: the scan, then what was done about it, and then the outcome."""
    if isinstance(item, ScreeningExam):
        return item.day, 1
    if item.kind == "enrolled":
        return date.min, 0
    return item.day, 3 if item.kind in ("cancer", "benign") else 2


@dataclass
class _Pathway:
    """The state machine through which a patient's exams and events are replayed."""

    # What the scans ask for, in screening (False) and of incidental nodules (True).
    actions: dict[bool, NextAction | None] = field(default_factory=dict)
    # These override `actions`, which apply again when they end.
    referral: NextAction | None = None
    exit_event: PathwayEvent | None = None
    cancer_event: PathwayEvent | None = None
    # From a scan since the patient left.
    action_after_exit: NextAction | None = None
    last_exams: dict[bool, ScreeningExam] = field(default_factory=dict)
    finding_due_dates: list[date] = field(default_factory=list)

    def apply_exam(self, exam: ScreeningExam) -> None:
        """Replace or keep the open action of the exam's purpose."""
        self._close_action_of_other_purpose(exam)
        open_action, requested = self.actions.get(exam.incidental), exam.next_action
        if open_action and open_action.backfilled and open_action.due < exam.day:
            open_action = None
        if open_action and open_action.is_overruled_by(exam, is_same_purpose=True):
            open_action = None
        if (
            open_action
            and requested
            and requested.due == open_action.due
            and not open_action.work_up
        ):
            requested = replace(requested, opened=open_action.opened)
        elif open_action and not open_action.is_fulfilled_by(exam, is_same_purpose=True):
            requested = _select_most_urgent(open_action, requested)
        self.actions[exam.incidental], self.last_exams[exam.incidental] = requested, exam
        if self.exit_event and (exam_action := exam.next_action) and not exam.backfilled:
            reason = make_reason("scanned_after_leaving", action=exam_action.action)
            review_action = replace(
                exam_action, due=min(exam_action.due, exam.day + DUE_SOON_INTERVAL), action=reason
            )
            self.action_after_exit = _select_most_urgent(review_action, self.action_after_exit)
        if exam.has_modifier_s and not exam.backfilled:
            self.finding_due_dates.append(exam.day + DUE_SOON_INTERVAL)

    def _close_action_of_other_purpose(self, exam: ScreeningExam) -> None:
        """Hand the followed nodules over to `exam`'s recommendation. Yearly screening continues."""
        open_action = self.actions.get(not exam.incidental)
        if open_action is None or not (
            open_action.is_fulfilled_by(exam, is_same_purpose=False)
            or open_action.is_overruled_by(exam, is_same_purpose=False)
        ):
            return
        if not exam.incidental:
            self.actions[True] = None
            return
        opened, source = (
            (exam.day, exam.source) if exam.adequate else (open_action.opened, open_action.source)
        )
        action = make_reason("ct_in_months", months=12)
        self.actions[False] = NextAction(
            opened,
            compute_due_date(opened, 12),
            action,
            backfilled=open_action.backfilled,
            source=source,
        )

    def apply_event(self, event: PathwayEvent) -> None:
        """Apply a user's event."""
        day, source = event.day, event.source
        match event.kind:
            case "enrolled":
                self.actions[False] = NextAction(
                    day, day + DUE_SOON_INTERVAL, make_reason("first_screening"), source=source
                )
            case "referred" | "treated" if not self.cancer_event:
                open_action = self._get_open_action() or NextAction(
                    day, day, make_reason("chase_outcome")
                )
                action = make_reason(
                    "chase_outcome" if event.kind == "referred" else "record_outcome"
                )
                self.referral = NextAction(
                    day,
                    day + OUTCOME_INTERVAL,
                    action,
                    open_action.category,
                    open_action.final,
                    True,
                    source=source,
                    referred=True,
                )
            case "left":
                self.exit_event, self.action_after_exit, self.finding_due_dates = event, None, []
            case "finding_followed":
                self.finding_due_dates = []
            case "cancer":
                self.cancer_event, self.actions = event, {}
                self.referral = self.action_after_exit = None
            case "benign":
                self.referral = None
                if exam := event.remaining_exam:
                    remaining_action = exam.next_action
                    self.actions[exam.incidental] = remaining_action and replace(
                        remaining_action, source=source
                    )
            case "resumed":
                self._resume(event)

    def _resume(self, event: PathwayEvent) -> None:
        """After an exit, restore what was open. Otherwise also close a work-up."""
        if self.exit_event:
            self.exit_event = self.action_after_exit = None
            if self._get_open_action() or self.cancer_event:
                return
        elif self.cancer_event:
            self.cancer_event, self.actions = None, {}
        else:
            self.referral = None
            for is_incidental, exam in self.last_exams.items():
                if (open_action := self.actions.get(is_incidental)) and open_action.work_up:
                    # The last scan's own action remains, unless it is an earlier day's work-up.
                    exam_action = exam.next_action
                    self.actions[is_incidental] = (
                        None
                        if exam_action and exam_action.work_up and exam.day < event.day
                        else exam_action
                    )
        if not self.actions.get(False):
            action = make_reason("ct_in_months", months=12)
            self.actions[False] = NextAction(
                event.day, compute_due_date(event.day, 12), action, source=event.source
            )

    def _get_open_action(self, today: date = date.min) -> NextAction | None:
        """Backfilled history never makes a patient overdue."""
        actions = [
            action
            for action in self.actions.values()
            if action and not (action.backfilled and action.due < today)
        ]
        return self.referral or (_select_most_urgent(*actions) if actions else None)

    def resolve_state(
        self, today: date
    ) -> tuple[NextAction | None, ExitReason | None, ActionSource | None]:
        """Return the next action, the exit and their source on `today`."""
        if self.cancer_event:
            return None, "cancer", self.cancer_event.source
        if self.exit_event:
            return self.action_after_exit, "left", self.exit_event.source
        if action := self._get_open_action(today):
            return action, None, action.source
        if not self.last_exams:
            return None, None, None
        last = max(self.last_exams.values(), key=lambda exam: exam.day)
        return None, "history_only" if self._get_open_action() else "discharged", last.source


def _select_most_urgent(first: NextAction, second: NextAction | None = None) -> NextAction:
    """Select a work-up, or else the action that is due first."""
    return min(first, second or first, key=lambda action: (not action.work_up, action.due))


def _get_appointment(
    action: NextAction | None,
    exams: Sequence[ScreeningExam],
    events: Sequence[PathwayEvent],
    today: date,
) -> tuple[date | None, AppointmentStatus | None]:
    appointment = next((event for event in reversed(events) if event.kind == "scheduled"), None)
    if action is None or appointment is None:
        return None, None
    # A scan a little before the appointment was that appointment, brought forward.
    earliest_scan_date = min(
        appointment.day,
        max(appointment.day - DUE_SOON_INTERVAL, appointment.recorded_on + _ONE_DAY),
    )
    if any(exam.day >= earliest_scan_date for exam in exams):
        return None, None
    if appointment.day >= today:
        is_late = appointment.day > action.due + DUE_SOON_INTERVAL
        return appointment.day, "late" if is_late else "in_time"
    has_later_event = any(event.day > appointment.day for event in events)
    if has_later_event and action.due > today + DUE_SOON_INTERVAL:
        return None, None
    return appointment.day, "missed"


def _compute_urgency(
    action: NextAction | None,
    appointment_status: AppointmentStatus | None,
    finding_due: date | None,
    review_reason: ReviewReason | None,
    today: date,
) -> Urgency | None:
    urgencies = []
    if review_reason in URGENT_REVIEW_REASONS or appointment_status == "missed":
        urgencies.append(Urgency.DUE_SOON)
    if finding_due:
        urgencies.append(Urgency.OVERDUE if finding_due < today else Urgency.DUE_SOON)
    if action is None:
        return min(urgencies, default=None)
    is_overdue = action.due < today
    if action.work_up and is_overdue and (action.final or action.referred):
        urgencies.append(Urgency.WORK_UP_OVERDUE)
    elif action.work_up:
        urgencies.append(Urgency.REFERRED if action.referred else Urgency.WORK_UP)
    # A scan that failed is due soon for that very reason, and belongs with the failures.
    elif review_reason in ("failed", "refused") and action.category is None and not is_overdue:
        urgencies.append(Urgency.FAILED)
    elif appointment_status == "late" or (
        appointment_status != "in_time" and action.due <= today + DUE_SOON_INTERVAL
    ):
        urgencies.append(Urgency.OVERDUE if is_overdue else Urgency.DUE_SOON)
    if review_reason:
        urgencies.append(
            Urgency.AWAITING_FLAGS if review_reason == "awaiting_flags" else Urgency.FAILED
        )
    return min(urgencies, default=Urgency.LATER)
