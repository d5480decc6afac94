"""The form of a guideline's table: rules with a name, a condition, a result and a next step."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from cadcore.findings import Category, GuidelineName, Recommendation
from cadcore.guidelines.interface import compute_due_date
from cadcore.reasons import Reason, make_reason

Facts = Mapping[str, Any]

# By urgency. An incomplete scan outranks what it can hide, but not a finding that needs work-up.
_CATEGORY_ORDER: tuple[str, ...] = ("1", "2", "3", "0", "4A", "4B", "4X")
# A result shows these whenever they are known, beside the numbers that its rule asks about.
_ALWAYS_REPORTED = (
    "diameter_mm",
    "counted_mm",
    "sized_on",
    "growth_mm",
    "core_growth_mm",
    "other_growth",
    "other_doubling",
)


def rank_category(category: str | None) -> int:
    """Return the rank of a Lung-RADS `category` by urgency, or -1 for None."""
    return -1 if category is None else _CATEGORY_ORDER.index(category)


class ValueRange(NamedTuple):
    """The half-open range from `low` to under `high`."""

    low: float = -math.inf
    high: float = math.inf


def under(limit: float) -> ValueRange:
    """Return the range of values below `limit`."""
    return ValueRange(high=limit)


def at_least(limit: float) -> ValueRange:
    """Return the range of values from `limit` on."""
    return ValueRange(low=limit)


def over(limit: float) -> ValueRange:
    """Return the range of values above `limit`."""
    return at_least(math.nextafter(limit, math.inf))


def up_to(limit: float) -> ValueRange:
    """Return the range of values up to and including `limit`."""
    return under(math.nextafter(limit, math.inf))


@dataclass(frozen=True)
class Step:
    """The result of a rule: the next action, its interval and its category."""

    action: Reason
    # The interval until it is due. Where the guideline gives a range, this is its start.
    months: int | None = None
    category: Category | None = None
    # No later scan closes it; only a person does.
    work_up: bool = False
    # Counted from the start of the follow-up, and not from this scan.
    from_start: bool = False
    # Never later than this many months from the start.
    max_months: int | None = None

    def get_due_date(self, scan_date: date, start: date) -> date | None:
        """Return the due date after a scan on `scan_date`, in a follow-up that began on `start`."""
        if self.months is None:
            return None
        due = compute_due_date(start if self.from_start else scan_date, self.months)
        return min(due, compute_due_date(start, self.max_months)) if self.max_months else due


def make_work_up(action: Reason, category: Category | None = None) -> Step:
    """Return the work-up `action`, which is due in one month."""
    return Step(action, 1, category, work_up=True)


def schedule_ct_at(months: int, latest_months: int | None = None) -> Step:
    """Return a CT that is due `months`, at most `latest_months`, after the follow-up began."""
    window = f"{months} to {latest_months}" if latest_months else months
    return Step(make_reason("ct_at", months=window), months, from_start=True)


class Rule:
    """A named rule. Each condition maps a fact to a value, a set of values or a `ValueRange`.

    `reading` marks this project's own rule, where the guideline is silent or ambiguous.
    """

    def __init__(
        self, name: str, step: Step, /, reading: bool = False, **conditions: object
    ) -> None:
        self.name, self.step, self.reading, self.conditions = name, step, reading, conditions

    def is_met_by(self, facts: Facts) -> bool:
        """Return whether `facts` meet every condition."""
        return all(
            _matches_condition(facts[name], expected) for name, expected in self.conditions.items()
        )

    def build_reason(self, facts: Facts) -> Reason:
        """Return the rule's name and figures. `facts["reported"]` overrides a figure in the text.

        A rule may be met by a rounded or an earlier size, but its text gives the reported one.
        """
        range_names = [
            name for name, expected in self.conditions.items() if isinstance(expected, ValueRange)
        ]
        reported_names = [
            *(["state"] if "state" in self.conditions else []),
            *_ALWAYS_REPORTED,
            *range_names,
        ]
        figures = {**facts, **facts.get("reported", {})}
        numbers = {name: figures[name] for name in reported_names if figures.get(name) is not None}
        return make_reason("reading" if self.reading else "rule", name=self.name, **numbers)


def _matches_condition(value: Any, expected: object) -> bool:
    if isinstance(expected, ValueRange):
        return value is not None and expected.low <= value < expected.high
    return value in expected if isinstance(expected, set) else bool(value == expected)


def find_first_rule(rules: Iterable[Rule], facts: Facts) -> Rule | None:
    """Return the first of `rules` that `facts` meet, if any."""
    return next((rule for rule in rules if rule.is_met_by(facts)), None)


@dataclass(frozen=True)
class RuleResult:
    """A rule's result for one nodule or examination, as it stands after a scan."""

    step: Step
    rule: Reason
    # The day from which its interval runs.
    opened: date
    due: date | None
    facts: Facts

    @classmethod
    def from_rule(
        cls, rule: Rule, facts: Facts, scan_date: date, start: date | None = None
    ) -> "RuleResult":
        """Apply `rule` to a scan on `scan_date`, in a follow-up that began on `start` or then."""
        return cls(
            rule.step,
            rule.build_reason(facts),
            scan_date,
            rule.step.get_due_date(scan_date, start or scan_date),
            facts,
        )

    @property
    def urgency(self) -> tuple[bool, int, int, float]:
        """A sort key: work-up, category, earlier due date, and then the larger nodule."""
        due_rank = -(self.due or date.max).toordinal()
        size = self.facts.get("diameter_mm") or self.facts.get("long_axis_mm", 0)
        return self.step.work_up, rank_category(self.step.category), due_rank, size

    def to_recommendation(self, guideline: GuidelineName, dated: bool = True) -> Recommendation:
        """Return the recommendation of `guideline`. It has a due date only if the scan is `dated`."""
        return Recommendation(
            guideline=guideline,
            category=self.step.category,
            rule=self.rule,
            action=self.step.action,
            due=self.due if dated else None,
            work_up=self.step.work_up,
        )
