"""ACR Lung-RADS v2022. Sizes are mean diameters, rounded to 0.1 mm."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from cadcore.findings import Recommendation, round_half_up
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import (
    Examination,
    FinalCategory,
    SizeChange,
    count_follow_up_months,
)
from cadcore.guidelines.rule_engine import (
    ANNUAL,
    INFECTION,
    RESCAN,
    RuleBasedGuideline,
    make_benign_rules,
)
from cadcore.guidelines.rules import (
    Facts,
    Rule,
    RuleResult,
    Step,
    ValueRange,
    at_least,
    find_first_rule,
    make_work_up,
    rank_category,
    under,
)
from cadcore.reasons import make_reason

GROWTH_MM = 1.5
# Annual screens come up to a month late, or three early.
_YEAR_DAYS = 366 + 31
_SHORT_YEAR_DAYS = 274
# Slow growth needs at least this much before one of the scans, and as much after it.
_MIN_TREND_STEP_MM = 0.5

STEPS: dict[str, Step] = {
    "0": RESCAN,
    "1": replace(ANNUAL, category="1"),
    "2": replace(ANNUAL, category="2"),
    "3": Step(make_reason("ct_in_months", months=6), 6, "3"),
    "4A": Step(make_reason("ct_or_pet"), 3, "4A"),
    "4B": make_work_up(make_reason("work_up"), "4B"),
    "4X": make_work_up(make_reason("work_up"), "4X"),
}
C1 = STEPS["1"]
C2 = STEPS["2"]
C3 = STEPS["3"]
C4A = STEPS["4A"]
C4B = STEPS["4B"]
C4X = STEPS["4X"]

# A nodule that has crossed a size threshold, or a 4B that has shrunk, goes by the baseline rows.
BY_SIZE = {"baseline", "crossed", "shrunk"}
FIRST = {*BY_SIZE, "new"}
GROWN = {"growing", "slow_growth", "growing_again"}
NOT_GROWING = {"stable", "shrinking"}
SOLID: dict[str, Any] = {"lesion": "solid"}
PART_SOLID: dict[str, Any] = {"lesion": "part_solid"}
NON_SOLID: dict[str, Any] = {"lesion": "non_solid"}
CYST: dict[str, Any] = {"lesion": "cyst"}
AIRWAY: dict[str, Any] = {"lesion": "airway"}
SEEMS_JUXTAPLEURAL: dict[str, Any] = {**SOLID, "kind": None, "juxtapleural": True}

# fmt: off
# The first of these that a nodule meets decides, whatever its past.
BENIGN_RULES = (
    *make_benign_rules(C1, after_work_up=C2),
    Rule("juxtapleural, under 10 mm", C2,
         **SOLID, kind="juxtapleural", diameter_mm=under(10), has_grown=False),
    Rule("in a subsegmental airway", C2, kind="subsegmental_airway", has_grown=False),
    Rule("secretions in an airway", C2, kind="secretions", has_grown=False),
    Rule("a thin-walled, fluid-filled or multiple cyst, which is unclassified", C2,
         kind="unclassified_cyst", has_grown=False),
)
# Any other nodule takes the worse of the first rule that it meets here, and the first step-down rule.
FINDING_RULES = (
    Rule("in a segmental or larger airway, growing", C4B, **AIRWAY, state=GROWN),
    Rule("in a segmental or larger airway, and it persists", C4B, **AIRWAY, months=at_least(3)),
    Rule("in a segmental or larger airway", C4A, **AIRWAY, state=FIRST),

    Rule("atypical cyst with a growing wall or nodularity", C4B, **CYST, cyst_change="wall"),
    Rule("multilocular cyst, more loculated or denser", C4B,
         **CYST, kind="multilocular_cyst", cyst_change="loculation"),
    Rule("multilocular cyst, growing", C4B, **CYST, kind="multilocular_cyst", state=GROWN),
    Rule("multilocular cyst", C4A, **CYST, kind="multilocular_cyst", state=FIRST),
    Rule("cyst that is turning multilocular", C4A, **CYST, cyst_change="loculation"),
    Rule("cyst with a wall of 2 mm or more", C4A, **CYST, thick_walled=True, state=FIRST),
    Rule("thick-walled cyst whose cystic part grew", C3, **CYST, thick_walled=True, state=GROWN),
    Rule("cyst with a wall under 2 mm, which is unclassified", C2,
         **CYST, thick_walled=False, state=FIRST),

    Rule("solid or part-solid, enlarging over several scans", C4B,
         lesion={"solid", "part_solid"}, state="slow_growth"),
    Rule("solid or part-solid, still enlarging after it had grown", C4B, reading=True,
         lesion={"solid", "part_solid"}, state="growing_again"),

    Rule("smooth and juxtapleural, under 8 mm", C2,
         **SEEMS_JUXTAPLEURAL, state=BY_SIZE, diameter_mm=under(8)),
    Rule("smooth and juxtapleural, under 6 mm", C2,
         **SEEMS_JUXTAPLEURAL, state="new", diameter_mm=under(6)),
    Rule("solid, under 6 mm", C2, **SOLID, state=BY_SIZE, diameter_mm=under(6)),
    Rule("solid, 6 to under 8 mm", C3, **SOLID, state=BY_SIZE, diameter_mm=ValueRange(6, 8)),
    Rule("solid, 8 to under 15 mm", C4A, **SOLID, state=BY_SIZE, diameter_mm=ValueRange(8, 15)),
    Rule("solid, 15 mm or more", C4B, **SOLID, state=BY_SIZE, diameter_mm=at_least(15)),
    Rule("solid, under 4 mm", C2, **SOLID, state="new", diameter_mm=under(4)),
    Rule("solid, 4 to under 6 mm", C3, **SOLID, state="new", diameter_mm=ValueRange(4, 6)),
    Rule("solid, 6 to under 8 mm", C4A, **SOLID, state="new", diameter_mm=ValueRange(6, 8)),
    Rule("solid, under 8 mm", C4A, **SOLID, state="growing", diameter_mm=under(8)),
    Rule("solid, 8 mm or more", C4B, **SOLID, state={"new", "growing"}, diameter_mm=at_least(8)),

    Rule("part-solid, under 6 mm", C2, **PART_SOLID, state=BY_SIZE, diameter_mm=under(6)),
    Rule("part-solid, core under 6 mm", C3, **PART_SOLID, state=BY_SIZE, core_mm=under(6)),
    Rule("part-solid, core 6 to under 8 mm", C4A, **PART_SOLID, state=BY_SIZE, core_mm=ValueRange(6, 8)),
    Rule("part-solid, core 8 mm or more", C4B, **PART_SOLID, state=BY_SIZE, core_mm=at_least(8)),
    Rule("part-solid, under 6 mm", C3, reading=True,
         **PART_SOLID, state="new", diameter_mm=under(6)),
    Rule("new or growing core under 4 mm", C4A,
         **PART_SOLID, state={"new", "growing"}, core_grew=True, core_mm=under(4)),
    Rule("new or growing core of 4 mm or more", C4B,
         **PART_SOLID, state={"new", "growing"}, core_grew=True, core_mm=at_least(4)),
    Rule("only the ground glass grew, core under 8 mm", C4A, reading=True,
         **PART_SOLID, state="growing", core_mm=under(8)),
    Rule("only the ground glass grew, core 8 mm or more", C4B, reading=True,
         **PART_SOLID, state="growing", core_mm=at_least(8)),

    Rule("non-solid, under 30 mm", C2,
         **NON_SOLID, state={*FIRST, "growing"}, diameter_mm=under(30)),
    Rule("non-solid, 30 mm or more", C3, **NON_SOLID, state=FIRST, diameter_mm=at_least(30)),
    Rule("non-solid, 30 mm or more", C3, reading=True,
         **NON_SOLID, state="growing", diameter_mm=at_least(30)),
)
# None of these applies to a scan that comes too early, except the first.
STEP_DOWN_RULES = (
    Rule("a 4B or 4X that has shrunk is at least 3", C3, reading=True, state="shrunk"),
    Rule("a 4A that is stable or smaller after 3 months", C3, last_category="4A", change=NOT_GROWING),
    Rule("a 4A cyst whose wall has not grown after 3 months", C3,
         last_category="4A", **CYST, change="growing"),
    Rule("a 3 that is stable or smaller after 6 months", C2, last_category="3", change=NOT_GROWING),
    Rule("a non-solid 3 that grew by 1.5 mm or less", C2, last_category="3", **NON_SOLID, change="growing"),
    *(Rule(f"a {category} that is not known to be stable", STEPS[category], reading=True,
           last_category=category) for category in ("3", "4A")),
    *(Rule(f"a {category} that has neither shrunk nor been found benign", STEPS[category],
           last_category=category) for category in ("4B", "4X")),
    *(Rule(f"a {category} that has not grown by over 1.5 mm", STEPS[category],
           last_category=category) for category in ("1", "2")),
)
# These apply only on a radiologist's interpretation.
SUSPICIOUS = Rule("a 3 or 4 with features that raise suspicion", C4X,
    suspicious=True, category={"3", "4A", "4B", "4X"})
INFECTIOUS = Rule("likely infection or inflammation", INFECTION, infection=True)
# fmt: on

_LESIONS_BY_KIND = {
    "central_airway": "airway",
    "secretions": "airway",
    "thick_walled_cyst": "cyst",
    "multilocular_cyst": "cyst",
    "unclassified_cyst": "cyst",
}
_THICK_WALL_MM = 2.0


class LungRads(RuleBasedGuideline):
    """The Lung-RADS v2022 guideline."""

    name = "lung_rads"
    benign_rule = BENIGN_RULES[0]
    resolved_step = C1

    def evaluate_nodule(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Apply a benign rule, or else the worse of a finding rule and a step-down rule."""
        facts, day = _collect_facts(view), view.current.day
        if rule := find_first_rule(BENIGN_RULES, facts):
            return RuleResult.from_rule(rule, facts, day)
        results = _apply_finding_rules(facts, day)
        if rule := find_first_rule(STEP_DOWN_RULES, facts):
            stepped = RuleResult.from_rule(rule, facts, day)
            if (
                rank_category(facts["last_category"]) >= rank_category("3")
                and facts["state"] != "shrunk"
            ):
                stepped = view.keep_due_date_if_early(stepped, day)
            results.append(stepped)
        # Growth starts a new interval. Otherwise, of two in one category the earlier date stands.
        restarts_interval = facts["state"] in GROWN
        result = max(
            results, key=lambda candidate: candidate.urgency[: 2 if restarts_interval else 3]
        )
        if SUSPICIOUS.is_met_by({**facts, "category": result.step.category}):
            return RuleResult.from_rule(SUSPICIOUS, facts, day)
        return result

    def get_reported_result(self, view: HistoryView) -> RuleResult:
        """Report infection as category 0. The next scan continues from the underlying category."""
        last = view.results[-1]
        if view.history.is_present and INFECTIOUS.is_met_by(last.facts):
            return RuleResult.from_rule(INFECTIOUS, last.facts, view.current.day)
        return last

    def apply_final(self, views: Sequence[HistoryView], final: FinalCategory) -> None:
        """Cap each nodule at the final category, and raise the worst nodule to it."""
        present = [view for view in views if view.current.day == final.day]
        if final.category == "0" or not present:
            return
        worst = max(present, key=lambda view: view.results[-1].urgency)
        # The nodule that set the category may have been treated since, and be missing here.
        provisional = final.provisional
        explains_category = provisional == "0" or _rank_last_result(worst) >= rank_category(
            provisional
        )
        for view in present:
            view.reviewed_index = view.count - 1
            is_raised = (
                view is worst
                and explains_category
                and _rank_last_result(view) < rank_category(final.category)
            )
            if is_raised or _rank_last_result(view) > rank_category(final.category):
                view.results[-1] = _make_final_result(
                    final.category, final.day, view.results[-1].facts
                )

    def select_most_urgent(self, results: Sequence[RuleResult], day: date) -> RuleResult:
        """Select the worst result. If a nodule stepped down on time, its new interval applies."""

        def get_sort_key(candidate: RuleResult) -> tuple[object, ...]:
            last_rank = rank_category(candidate.facts.get("last_category"))
            is_lower = rank_category(candidate.step.category) < last_rank
            has_stepped_down = candidate.opened == day and is_lower
            return *candidate.urgency[:2], has_stepped_down, *candidate.urgency[2:]

        worst = max(results, key=get_sort_key)
        # A work-up by `WORK_UP_RULES` can be of a lower category than another nodule's.
        category = max((result.step.category for result in results), key=rank_category)
        return replace(worst, step=replace(worst.step, category=category))


def make_final_recommendation(
    category: str, day: date | None, provisional: Recommendation | None = None
) -> Recommendation:
    """Return the recommendation for a radiologist's `category` of the scan on `day`.

    If it equals that of `provisional`, the step and the original due date are kept.
    """
    if provisional and provisional.category == category and provisional.due:
        return provisional.replace(rule=make_reason("final_category"))
    return _make_final_result(category, day or date.min, {}).to_recommendation(
        "lung_rads", day is not None
    )


def _make_final_result(category: str, day: date, facts: Facts) -> RuleResult:
    step = STEPS[category]
    return RuleResult(step, make_reason("final_category"), day, step.get_due_date(day, day), facts)


def _rank_last_result(view: HistoryView) -> int:
    return rank_category(view.results[-1].step.category)


def _apply_finding_rules(facts: Facts, day: date) -> list[RuleResult]:
    """A cyst with a nodule in its wall meets a rule for each."""
    rule = find_first_rule(FINDING_RULES, facts)
    results = [RuleResult.from_rule(rule, facts, day)] if rule else []
    if facts["lesion"] == "cyst" and facts["mural_mm"] and facts["state"] in FIRST:
        mural = {**facts, **SOLID, "kind": "ordinary", "diameter_mm": facts["mural_mm"]}
        (result,) = _apply_finding_rules(mural, day)
        results.append(
            replace(result, rule=make_reason("mural_nodule", rule=result.rule), facts=facts)
        )
    return results


def _rank_by_size(facts: Facts) -> int:
    """As if this scan were the first."""
    first = {**facts, "state": "baseline", "months": 0, "cyst_change": None}
    if rule := find_first_rule(BENIGN_RULES[1:], first):
        return rank_category(rule.step.category)
    return max(
        rank_category(result.step.category) for result in _apply_finding_rules(first, date.min)
    )


def _collect_facts(view: HistoryView) -> Facts:
    current, interpretation, previous = view.current, view.interpretation, view.last_result
    past_facts = [result.facts for result in view.results]
    # A change counts once. The scan that showed it is the reference from then on.
    reference_index = max(
        (
            index
            for index, earlier in enumerate(past_facts)
            if earlier["state"] in {*GROWN, "shrunk"}
        ),
        default=0,
    )
    changes = view.get_changes(reference_index)
    growth = _find_recent_growth(changes)
    has_grown = view.has_increased_since_interpreted(GROWTH_MM)
    # A nodule that has hollowed out is still that nodule, however thin its wall.
    always_cyst = all(
        snapshot.size.cavity and snapshot.size.cavity.kind == "cyst" for snapshot in view.snapshots
    )
    cyst = current.size.cavity if always_cyst else None
    core_grew = any(change.core_increased for change in growth.values())
    lesion: str = "cyst" if cyst and interpretation.kind != "ordinary" else current.type
    # One that has turned solid goes by its core, which is now all of it.
    lesion = _LESIONS_BY_KIND.get(
        interpretation.kind or "", "part_solid" if core_grew and lesion == "solid" else lesion
    )
    is_changing = current.change in ("growing", "uncertain")
    wall_grew = is_changing and any(change.wall_increased for change in changes.values())
    facts: dict[str, Any] = {
        "lesion": lesion,
        "kind": interpretation.kind,
        "benign": view.get_benign_sign(GROWTH_MM),
        "juxtapleural": current.juxtapleural,
        "diameter_mm": round_half_up(current.size.mean_diameter_mm, 1),
        "core_mm": round_half_up(current.size.solid_core_mm, 1),
        "core_grew": core_grew or not past_facts,
        "thick_walled": interpretation.kind == "thick_walled_cyst"
        or (cyst.wall_mm if cyst else 0) >= _THICK_WALL_MM,
        "mural_mm": cyst.mural_nodule_mm if cyst else None,
        "cyst_change": "wall" if wall_grew else interpretation.cyst_change,
        "has_grown": has_grown,
        "months": count_follow_up_months(view.snapshots[0].day, current.day),
        "last_category": previous.step.category if previous else None,
        "change": "growing" if growth else current.change,
        "suspicious": bool(interpretation.suspicious),
        "infection": interpretation.infection,
    }
    trend = _find_slow_growth(view, reference_index) if lesion != "non_solid" else {}
    if not past_facts:
        state = "new" if view.history.absent_on else "baseline"
    elif trend or growth:
        slow = "slow_growth" if max(trend, default=0) >= reference_index else "growing_again"
        state = slow if trend else "growing"
        facts.update(view.describe_growth(growth | trend))
    elif facts["last_category"] in ("4B", "4X") and any(
        change.shrunk for change in changes.values()
    ):
        state = "shrunk"
    else:
        state = "crossed" if _has_crossed_threshold(facts, past_facts) else "unchanged"
    return {**facts, "state": state}


def _get_increase_mm(change: SizeChange) -> float:
    return max(change.diameter_mm, change.core_mm if change.core_increased else 0)


def _find_recent_growth(changes: dict[int, SizeChange]) -> dict[int, SizeChange]:
    """Within a year. Where no scan is about a year old, the next older one counts, however old."""
    growth, previous_days = {}, 0
    for index, change in sorted(changes.items(), key=lambda item: item[1].days):
        if change.days > _YEAR_DAYS and previous_days >= _SHORT_YEAR_DAYS:
            break
        previous_days = change.days
        if change.diameter_mm > GROWTH_MM or change.core_increased:
            growth[index] = change
    return growth


def _find_slow_growth(view: HistoryView, reference_index: int) -> dict[int, SizeChange]:
    """Return each increase that no single interval explains, by the index of its earlier scan.

    It takes over a year, or else continues beyond error after the growth at `reference_index`.
    """
    snapshots = view.snapshots
    return {
        first: total
        for first, total in view.get_changes().items()
        if total.increased and _get_increase_mm(total) > GROWTH_MM
        for middle, late in view.get_changes(max(reference_index, first + 1)).items()
        if (early := snapshots[middle].changes.get(first))
        and min(_get_increase_mm(early), _get_increase_mm(late)) >= _MIN_TREND_STEP_MM
        if (
            total.days > _YEAR_DAYS
            if first >= reference_index
            else late.increased or late.diameter_mm > GROWTH_MM
        )
    }


def _has_crossed_threshold(facts: Facts, past_facts: Sequence[Facts]) -> bool:
    """Whether its size is in a higher row than ever before, so that oscillation counts once."""
    shrunk_index = max(
        (index for index, earlier in enumerate(past_facts) if earlier["state"] == "shrunk"),
        default=0,
    )
    has_turned_multilocular = facts["kind"] == "multilocular_cyst" != past_facts[-1]["kind"]
    return has_turned_multilocular or _rank_by_size(facts) > max(
        map(_rank_by_size, past_facts[shrunk_index:])
    )
