"""Replays nodules through a guideline's rules, scan by scan, with the radiologists' input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from cadcore.findings import GuidelineName, Recommendation, round_half_up
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import (
    UNDATED,
    Advice,
    Examination,
    FinalCategory,
    compute_due_date,
)
from cadcore.guidelines.rules import (
    Rule,
    RuleResult,
    Step,
    at_least,
    find_first_rule,
    make_work_up,
    over,
)
from cadcore.reasons import make_reason

SOLID: dict[str, Any] = {"type": "solid"}
SUBSOLID: dict[str, Any] = {"type": {"part_solid", "non_solid"}}
DISCHARGE = Step(make_reason("discharge"))
ANNUAL = Step(make_reason("ct_in_months", months=12), 12)
RESCAN = Step(make_reason("complete_the_scan"), 1, "0")
INFECTION = Step(make_reason("ct_after_infection"), 1, "0")
# Under any guideline, a screening examination is incomplete for these reasons.
INCOMPLETE = (
    Rule("part of the lungs is outside the scan", RESCAN, lungs_covered=False),
    Rule("part of the lungs cannot be assessed", RESCAN, incomplete="not_assessable"),
    Rule(
        "a prior is awaited",
        Step(make_reason("obtain_priors"), 1, "0"),
        incomplete="priors_awaited",
    ),
    Rule("the findings suggest infection or inflammation", INFECTION, incomplete="infection"),
)
AIRWAY = Rule(
    "in a segmental or larger airway, which the guideline does not cover",
    make_work_up(make_reason("individual_plan")),
    reading=True,
    kind="central_airway",
)
MASS_MM = 30
# From this size Lung-RADS gives a solid nodule a work-up anyway, so no category depends on it.
SPICULATED_MM = 15
_WORK_UP = make_work_up(make_reason("work_up"))
# fmt: off
# Under any guideline, a nodule that meets one of these needs a work-up, and keeps its category.
WORK_UP_RULES = (
    Rule("features that a radiologist finds suspicious", _WORK_UP, reading=True, suspicious=True),
    Rule(f"a mass of over {MASS_MM} mm", _WORK_UP, reading=True,
         type={"solid", "part_solid"}, diameter_mm=over(MASS_MM), is_exempt=False),
    Rule(f"solid and spiculated, {SPICULATED_MM} mm or more", _WORK_UP, reading=True,
         **SOLID, spiculated=True, diameter_mm=at_least(SPICULATED_MM), is_exempt=False,
         herder_percent=None),
)
# fmt: on


def apply_work_up_rules(view: HistoryView, result: RuleResult) -> RuleResult:
    """Return `result`, or a work-up in its category if the nodule meets one of `WORK_UP_RULES`."""
    is_cleared = view.cleared_index == view.count - 1
    if result.step.work_up or result.step.category == "0" or is_cleared:
        return result
    current, interpretation = view.current, view.interpretation
    cavity = current.size.cavity
    is_cyst = interpretation.kind == "unclassified_cyst" or bool(cavity and cavity.kind == "cyst")
    is_reviewed = view.reviewed_index is not None and not view.has_increased_since(
        view.reviewed_index
    )
    facts = {
        "type": current.type,
        "diameter_mm": round_half_up(current.size.mean_diameter_mm, 1),
        "suspicious": bool(interpretation.suspicious),
        "spiculated": current.spiculated,
        "herder_percent": interpretation.herder_percent,
        "is_exempt": is_cyst or is_reviewed or view.get_benign_sign() is not None,
    }
    if (rule := find_first_rule(WORK_UP_RULES, facts)) is None:
        return result
    step = replace(rule.step, category=result.step.category)
    return replace(RuleResult.from_rule(rule, facts, current.day), step=step)


def make_benign_rules(step: Step, after_work_up: Step | None = None) -> tuple[Rule, ...]:
    """Return the rules for a benign work-up, fat and calcification, in that order."""
    return (
        Rule("found benign by a work-up", after_work_up or step, benign="work_up"),
        Rule("contains fat", step, benign="fat"),
        Rule("benign pattern of calcification", step, benign="benign_calcium"),
    )


class RuleBasedGuideline(ABC):
    """A `Guideline` that is a table of rules."""

    name: GuidelineName
    # For a nodule that a work-up found benign.
    benign_rule: Rule
    # For a nodule that has resolved.
    resolved_step: Step

    @abstractmethod
    def evaluate_nodule(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Evaluate the current snapshot of `view`. `other_views` are the scan's other nodules."""

    def apply_final(self, views: Sequence[HistoryView], final: FinalCategory) -> None:  # noqa: B027
        """Apply a radiologist's final category. A guideline without categories does nothing."""

    def get_reported_result(self, view: HistoryView) -> RuleResult:
        """Return the result to report for the nodule of `view`."""
        return view.results[-1]

    def select_most_urgent(self, results: Sequence[RuleResult], day: date) -> RuleResult:
        """Select the result that decides the examination on `day`."""
        return max(results, key=lambda result: result.urgency)

    def assess(self, examination: Examination) -> Advice:
        """Replay the earlier scans and the radiologists' input, and then evaluate `examination`."""
        today = examination.day or UNDATED
        views = [HistoryView(history) for history in examination.nodules]
        days = {snapshot.day for view in views for snapshot in view.history.snapshots}
        days |= {day for view in views for day in view.history.benign_on}
        days |= {final.day for final in examination.finals}
        for day in sorted(day for day in days if day < today):
            self._evaluate_scans(views, examination, day)
            self._apply_reader_input(views, examination, day, day)
        self._evaluate_scans(views, examination, date.max)
        results = [
            self._get_current_result(view, self.get_reported_result(view), today) for view in views
        ]
        recommendation, after_work_up = self._aggregate_results(results, examination), None
        if any(day >= today for view in views for day in view.history.benign_on):
            self._apply_reader_input(views, examination, today, date.max)
            remaining = [self._get_current_result(view, view.results[-1], today) for view in views]
            after_work_up = self._aggregate_results(remaining, examination)
        is_dated = examination.day is not None
        return Advice(
            recommendation,
            tuple(result.to_recommendation(self.name, is_dated) for result in results),
            after_work_up,
        )

    def _evaluate_scans(
        self, views: Sequence[HistoryView], examination: Examination, day: date
    ) -> None:
        """Evaluate each snapshot up to `day`."""
        while pending := [
            view
            for view in views
            if any(snapshot.day <= day for snapshot in view.history.snapshots[view.count :])
        ]:
            for view in pending:
                view.count += 1
            for view in pending:
                other_views = [other_view for other_view in pending if other_view is not view]
                view.results.append(self.evaluate_nodule(view, other_views, examination))

    def _apply_reader_input(
        self, views: Sequence[HistoryView], examination: Examination, day: date, until: date
    ) -> None:
        """Apply the final category of the scan on `day`, and the work-ups from `day` to `until`."""
        evaluated = [view for view in views if view.results]
        for final in examination.finals:
            if final.day == day:
                self.apply_final(evaluated, final)
        for view in evaluated:
            if any(day <= benign_date <= until for benign_date in view.history.benign_on):
                last = view.results[-1]
                benign = RuleResult.from_rule(self.benign_rule, last.facts, view.current.day)
                view.results[-1] = min(benign, last, key=lambda result: result.urgency)
                view.cleared_index = view.count - 1

    def _get_current_result(self, view: HistoryView, last: RuleResult, today: date) -> RuleResult:
        if view.history.resolved:
            return RuleResult(
                self.resolved_step,
                make_reason("resolved"),
                today,
                self.resolved_step.get_due_date(today, today),
                {},
            )
        last = apply_work_up_rules(view, last)
        if view.history.is_present:
            return last
        due = None if last.step.months is None else compute_due_date(today, last.step.months)
        step = last.step
        if step.from_start and last.due:
            step = replace(step, action=make_reason("ct_to_find_it"))
            due = compute_due_date(today, 3)
        carried_over = RuleResult(step, make_reason("not_found_now"), today, due, last.facts)
        return view.keep_due_date_if_early(carried_over, today)

    def _aggregate_results(
        self, nodule_results: Sequence[RuleResult], examination: Examination
    ) -> Recommendation | None:
        today, interpretation = examination.day or UNDATED, examination.interpretation
        results = list(nodule_results)
        if examination.screening and results:
            # Whatever becomes of its nodules, a patient in screening comes back within a year.
            worst = self.select_most_urgent(results, today)
            if worst.due is None or worst.due > compute_due_date(today, 12):
                step = replace(ANNUAL, action=make_reason("back_to_screening"))
                results = [replace(worst, step=step, due=step.get_due_date(today, today))]
        facts = {
            "lungs_covered": examination.lungs_covered,
            "incomplete": interpretation.incomplete,
        }
        if (examination.screening or self.name == "lung_rads") and (
            rule := find_first_rule(INCOMPLETE, facts)
        ):
            step = rule.step if self.name == "lung_rads" else replace(rule.step, category=None)
            results.append(replace(RuleResult.from_rule(rule, facts, today), step=step))
        if not results:
            return None
        result = self.select_most_urgent(results, today)
        recommendation = result.to_recommendation(self.name, bool(examination.day))
        if interpretation.significant:
            return recommendation.replace(modifiers=("S",))
        return recommendation
