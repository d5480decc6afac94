"""How a guideline without categories treats an increase, whether it is confirmed or not."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import (
    Examination,
    NoduleSnapshot,
    SizeChange,
    count_follow_up_months,
)
from cadcore.guidelines.rule_engine import RuleBasedGuideline
from cadcore.guidelines.rules import Rule, RuleResult, Step
from cadcore.reasons import make_reason

_CONFIRMATION_MONTHS = 3
_MAX_INTERVAL_MONTHS = 12

CONFIRM_INCREASE = Rule(
    "an increase that needs a work-up if it is confirmed",
    Step(make_reason("ct_in", months=_CONFIRMATION_MONTHS), _CONFIRMATION_MONTHS),
    reading=True,
)
FOLLOW_INCREASE = Rule(
    "an increase that has not been seen to stop",
    Step(make_reason("ct_in", months=_MAX_INTERVAL_MONTHS), _MAX_INTERVAL_MONTHS),
    reading=True,
)


class IntervalGuideline(RuleBasedGuideline):
    """A table whose result is an interval or a work-up. An increase never relaxes that result."""

    @abstractmethod
    def apply_rules(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Return the table's own result, for which only `SizeChange.enlarged` is growth."""

    def evaluate_nodule(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Evaluate as if each increase were confirmed. A work-up that needs this becomes a CT."""
        confirmed, ongoing = _find_confirmed_increases(view), _find_ongoing_increases(view)
        assumed = _restart_follow_up(_confirm_increases(view, confirmed | ongoing), ongoing)
        result = self.apply_rules(assumed, other_views, examination)
        if result.step.work_up:
            measured = self.apply_rules(
                _confirm_increases(view, confirmed), other_views, examination
            )
            if measured.step.work_up:
                return measured
        facts, day = result.facts, view.current.day
        is_benign = facts["benign"] or (facts["kind"] == "juxtapleural" and not facts["has_grown"])
        if result.step.work_up:
            result = view.keep_due_date_if_early(
                RuleResult.from_rule(CONFIRM_INCREASE, facts, day), day
            )
        has_increase = any(
            view.current.changes[index].increased for index in ongoing & view.current.changes.keys()
        )
        if not has_increase or is_benign:
            return result
        result = max(result, RuleResult.from_rule(FOLLOW_INCREASE, facts, day), key=_get_urgency)
        stable = self.apply_rules(_make_stable_view(view), other_views, examination)
        if _get_urgency(stable) <= _get_urgency(result):
            return result
        if stable.step.work_up:
            return stable
        step = replace(stable.step, action=make_reason("ct_as_if_stable"))
        return replace(stable, step=step, rule=result.rule, facts=facts)


def _get_urgency(result: RuleResult) -> tuple[bool, int, int]:
    return result.urgency[:3]


def _find_confirmed_increases(view: HistoryView) -> set[int]:
    """Return the indices of the priors against which any scan has confirmed an increase."""
    return {
        index
        for snapshot in view.snapshots
        for index, change in snapshot.changes.items()
        if change.enlarged
    }


def _find_ongoing_increases(view: HistoryView) -> set[int]:
    """Return the indices of the priors against which no increase is known to have stopped.

    It has stopped if a scan measures no more than one that showed it 3 months or more before.
    """
    snapshots = view.snapshots
    stopped = {
        index
        for position, earlier in enumerate(snapshots)
        for index, first in earlier.changes.items()
        if first.increased
        for later in snapshots[position + 1 :]
        if (second := later.changes.get(index))
        and second.increased
        and _is_no_greater(second, first)
        and count_follow_up_months(earlier.day, later.day) >= _CONFIRMATION_MONTHS
    }
    return set(range(view.cleared_index or 0, view.count)) - stopped


def _is_no_greater(second: SizeChange, first: SizeChange) -> bool:
    return second.volume_ratio <= first.volume_ratio and (
        second.core_mm <= first.core_mm or not second.core_increased
    )


def _confirm_increases(view: HistoryView, prior_indices: set[int]) -> HistoryView:
    """Return `view` with each increase against one of `prior_indices` confirmed."""

    def confirm_snapshot(snapshot: NoduleSnapshot) -> NoduleSnapshot:
        changes = dict(snapshot.changes)
        for index in changes.keys() & prior_indices:
            changes[index] = replace(
                changes[index],
                enlarged=changes[index].increased,
                core_grew=changes[index].core_increased,
                wall_grew=changes[index].wall_increased,
            )
        return replace(snapshot, changes=changes)

    return _replace_snapshots(view, list(map(confirm_snapshot, view.snapshots)))


def _restart_follow_up(view: HistoryView, prior_indices: set[int]) -> HistoryView:
    """Return `view` with each scan growing that shows an increase against `prior_indices`."""
    snapshots = [
        replace(snapshot, change="growing")
        if any(
            snapshot.changes[index].increased for index in snapshot.changes.keys() & prior_indices
        )
        else snapshot
        for snapshot in view.snapshots
    ]
    return _replace_snapshots(view, snapshots)


def _make_stable_view(view: HistoryView) -> HistoryView:
    *earlier, current = view.snapshots
    return _replace_snapshots(view, [*earlier, replace(current, change="stable", changes={})])


def _replace_snapshots(view: HistoryView, snapshots: Sequence[NoduleSnapshot]) -> HistoryView:
    return replace(view, history=replace(view.history, snapshots=snapshots))
