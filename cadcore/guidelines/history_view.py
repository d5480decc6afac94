"""A nodule's history up to one scan, with the queries that the guidelines share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Literal, Self

from cadcore.findings import round_half_up
from cadcore.guidelines.interface import NoduleHistory, NoduleSnapshot, SizeChange, is_on_time
from cadcore.guidelines.rules import Facts, Rule, RuleResult, find_first_rule
from cadcore.interpretations import NoduleInterpretation
from cadcore.reasons import make_reason

BenignSign = Literal["work_up", "fat", "benign_calcium"]


@dataclass
class HistoryView:
    """The first `count` snapshots of `history`. The rule engine advances it scan by scan."""

    history: NoduleHistory
    # The number of snapshots in view, and the results of those that have been evaluated.
    count: int = 0
    results: list[RuleResult] = field(default_factory=list)
    # The last snapshot before a benign work-up. No earlier change counts as growth.
    cleared_index: int | None = None
    # The index of the last snapshot on a scan to which a radiologist gave a final category.
    reviewed_index: int | None = None

    @classmethod
    def from_history(cls, history: NoduleHistory) -> Self:
        """Return the view of all of `history`."""
        return cls(history, len(history.snapshots))

    @property
    def snapshots(self) -> Sequence[NoduleSnapshot]:
        """The snapshots in view, oldest first."""
        return self.history.snapshots[: self.count]

    @property
    def current(self) -> NoduleSnapshot:
        """The last snapshot in view."""
        return self.snapshots[-1]

    @property
    def last_result(self) -> RuleResult | None:
        """The result of the latest snapshot that has been evaluated."""
        return self.results[-1] if self.results else None

    @property
    def interpretation(self) -> NoduleInterpretation:
        """The current scan's interpretation, or else the persistent fields of the latest one."""
        if self.current.interpretation:
            return self.current.interpretation
        earlier = self.snapshots[self._interpreted_index].interpretation
        return earlier.keep_persistent_fields() if earlier else NoduleInterpretation()

    @property
    def _interpreted_index(self) -> int:
        return max(
            (index for index, snapshot in enumerate(self.snapshots) if snapshot.interpretation),
            default=0,
        )

    def get_changes(self, first_index: int = 0) -> dict[int, SizeChange]:
        """Return the current changes by the index of the earlier scan, from `first_index` on."""
        first_index = max(first_index, self.cleared_index or 0)
        return {
            index: change for index, change in self.current.changes.items() if index >= first_index
        }

    def has_increased_since(self, first_index: int, by_mm: float = math.inf) -> bool:
        """Return whether any scan shows an increase against a snapshot from `first_index` on.

        An unconfirmed increase counts, and so does one of over `by_mm` in diameter.
        """
        return any(
            index >= first_index and (change.increased or change.diameter_mm > by_mm)
            for snapshot in self.snapshots
            for index, change in snapshot.changes.items()
        )

    def has_increased_since_interpreted(self, by_mm: float = math.inf) -> bool:
        """Apply `has_increased_since` from the latest snapshot that a radiologist interpreted."""
        return self.has_increased_since(self._interpreted_index, by_mm)

    def get_benign_sign(self, by_mm: float = math.inf) -> BenignSign | None:
        """Return the sign that makes the nodule benign, unless it has increased since.

        In a new nodule, calcification counts only if a radiologist has confirmed it.
        """
        if self.cleared_index is not None and not self.has_increased_since(
            self.cleared_index, by_mm
        ):
            return "work_up"
        kind = self.interpretation.kind
        if (kind == "fat" or kind == "benign_calcium") and not self.has_increased_since_interpreted(
            by_mm
        ):
            return kind
        is_calcified = self.current.benign_calcification and kind != "ordinary"
        if is_calcified and not (self.history.absent_on or self.has_increased_since(0, by_mm)):
            return "benign_calcium"
        return None

    @property
    def last_changed(self) -> NoduleSnapshot:
        """The snapshot whose size selects the rule. A difference within error selects no other."""
        changed = [snapshot for snapshot in self.snapshots[1:] if snapshot.change != "stable"]
        latest = changed[-1] if changed else self.snapshots[0]
        return latest if latest.type == self.current.type else self.current

    def get_enlargements(self) -> dict[int, SizeChange]:
        """Return the comparisons that show growth, by the index of the earlier scan."""
        return {index: change for index, change in self.get_changes().items() if change.enlarged}

    def describe_size(self) -> Facts:
        """Return the reported sizes, and the date of `last_changed` if its sizes differ."""

        def get_sizes(snapshot: NoduleSnapshot) -> Facts:
            size = snapshot.size
            return {
                "diameter_mm": round_half_up(size.mean_diameter_mm, 1),
                "long_axis_mm": round_half_up(size.long_axis_mm, 1),
                "core_mm": round_half_up(size.solid_core_mm, 1),
                "volume_mm3": size.volume_mm3,
            }

        sizes, last_changed = get_sizes(self.current), self.last_changed
        return {
            **sizes,
            "sized_on": None if get_sizes(last_changed) == sizes else str(last_changed.day),
        }

    def describe_growth(self, increases: Mapping[int, SizeChange]) -> Facts:
        """Return the figures of `increases`, which are keyed by the index of the earlier scan.

        A figure without a date is that of the reported `Growth`. Any other interval is dated.
        """
        figures: dict[str, object] = {"growth_mm": None}
        reference_index, reference_mm = self.current.reference_index, 0.0
        if reference_index is not None and (reference := increases.get(reference_index)):
            reference_mm = max(reference.diameter_mm, 0)
            figures["growth_mm"] = reference_mm or None
            if reference.core_increased and reference.core_mm > 0:
                figures["core_growth_mm"] = reference.core_mm
        index = max(increases, key=lambda key: increases[key].diameter_mm, default=None)
        if index is not None and increases[index].diameter_mm > reference_mm:
            figures["other_growth"] = make_reason(
                "growth_since",
                mm=increases[index].diameter_mm,
                day=str(self.snapshots[index].day),
            )
        return figures

    def get_start_date(self, *restarting_changes: str) -> date:
        """Return the start of the follow-up: the first scan, or the last with a restarting change."""
        days = [
            snapshot.day for snapshot in self.snapshots if snapshot.change in restarting_changes
        ]
        return max([self.snapshots[0].day, *days])

    def apply_first_rule(self, rules: Sequence[Rule], facts: Facts, start: date) -> RuleResult:
        """Apply the first of `rules` that `facts` meet. Only a benign finding ends a follow-up early."""
        rule = find_first_rule(rules, facts)
        assert rule is not None, f"no rule matches facts={facts}"
        result = RuleResult.from_rule(rule, facts, self.current.day, start)
        is_conclusive = "benign" in rule.conditions or "has_grown" in rule.conditions
        return result if is_conclusive else self.keep_due_date_if_early(result, self.current.day)

    def keep_due_date_if_early(self, result: RuleResult, day: date) -> RuleResult:
        """Return `result`, or the previous step and due date if the scan on `day` is too early."""
        previous = self.last_result
        if (
            previous is None
            or previous.due is None
            or is_on_time(previous.opened, previous.due, day)
        ):
            return result
        if previous.urgency[:3] <= result.urgency[:3] or previous.step.work_up:
            return result
        step = replace(previous.step, action=make_reason("ct_as_planned"))
        rule = make_reason("too_early", day=str(previous.opened))
        return RuleResult(step, rule, previous.opened, previous.due, result.facts)
