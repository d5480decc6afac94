"""Fleischner Society 2017, for nodules found outside screening. Sizes are in whole millimetres."""

from collections.abc import Sequence
from typing import Any

from cadcore.findings import round_half_up
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.increases import IntervalGuideline
from cadcore.guidelines.interface import Examination, count_follow_up_months
from cadcore.guidelines.rule_engine import AIRWAY, DISCHARGE, SOLID, SUBSOLID, make_benign_rules
from cadcore.guidelines.rules import (
    Rule,
    RuleResult,
    Step,
    ValueRange,
    at_least,
    make_work_up,
    over,
    schedule_ct_at,
    under,
)
from cadcore.interpretations import PatientRisk
from cadcore.reasons import make_reason

_HEAVY_PACK_YEARS = 10
_RESTARTING_CHANGES = ("growing", "uncertain")

NONE = Step(make_reason("no_follow_up"))
WORK_UP = make_work_up(make_reason("suspicious"))
NOT_APPLICABLE = make_work_up(make_reason("fleischner_does_not_apply"))
PART_SOLID: dict[str, Any] = {"type": "part_solid"}
NON_SOLID: dict[str, Any] = {"type": "non_solid"}
SMALL = under(6)
MEDIUM = ValueRange(6, 9)
LARGE = over(8)

# fmt: off
RULES = (
    *make_benign_rules(NONE),
    Rule("a patient with another cancer", NOT_APPLICABLE, exclusion="other_cancer"),
    Rule("an immunosuppressed patient", NOT_APPLICABLE, exclusion="immunosuppression"),
    AIRWAY,
    Rule("a new or growing solid part", WORK_UP, solid_part_grew=True),
    Rule("growth of 2 mm or more once each diameter is rounded to whole mm", WORK_UP, growth_mm=at_least(2)),
    Rule("a typical perifissural nodule under 10 mm", NONE,
         **SOLID, kind="juxtapleural", diameter_mm=under(10), has_grown=False),
    Rule("under 6 mm, beside a larger nodule that guides the follow-up", Step(make_reason("with_the_others")),
         diameter_mm=SMALL, beside_larger=True),

    Rule("solid, under 6 mm, stable for a year", DISCHARGE,
         **SOLID, diameter_mm=SMALL, months=at_least(12)),
    Rule("solid, under 6 mm, at low risk", NONE, **SOLID, diameter_mm=SMALL, risk="low"),
    Rule("solid, under 6 mm, at high risk", schedule_ct_at(12), **SOLID, diameter_mm=SMALL, risk="high"),
    Rule("solid, under 6 mm, at unknown risk", Step(make_reason("optional_ct")),
         **SOLID, diameter_mm=SMALL),
    Rule("multiple solid, 6 to 8 mm", Step(make_reason("two_cts", earliest=3, latest=6), 3),
         **SOLID, diameter_mm=MEDIUM, multiple=True, months=under(3)),
    Rule("single solid, 6 to 8 mm", Step(make_reason("two_cts", earliest=6, latest=12), 6),
         **SOLID, diameter_mm=MEDIUM, multiple=False, months=under(6)),
    Rule("solid, 6 to 8 mm, stable at the last follow-up", DISCHARGE,
         **SOLID, diameter_mm=MEDIUM, months=at_least(18)),
    Rule("solid, 6 to 8 mm, stable, at low risk", Step(make_reason("optional_later_ct", months="18 to 24")),
         **SOLID, diameter_mm=MEDIUM, risk="low"),
    Rule("solid, 6 to 8 mm, stable", schedule_ct_at(18, 24), **SOLID, diameter_mm=MEDIUM),
    Rule("solid, over 8 mm", Step(make_reason("ct_pet_or_sampling"), 3),
         **SOLID, diameter_mm=LARGE, months=under(3)),
    Rule("solid, over 8 mm, stable for under 9 months", schedule_ct_at(9, 12), reading=True,
         **SOLID, months=under(9)),
    Rule("solid, over 8 mm, stable for under 18 months", schedule_ct_at(18, 24), reading=True,
         **SOLID, months=under(18)),
    Rule("solid, over 8 mm, stable for under 2 years", schedule_ct_at(24), reading=True,
         **SOLID, months=under(24)),
    Rule("solid, over 8 mm, stable for 2 years", DISCHARGE, reading=True,
         **SOLID, months=at_least(24)),

    Rule("part-solid, core over 8 mm", WORK_UP, **PART_SOLID, core_mm=LARGE),
    Rule("part-solid, and a core of 6 mm or more persists", WORK_UP,
         **PART_SOLID, core_mm=at_least(6), months_with_core=at_least(3)),
    Rule("part-solid, core 6 to 8 mm", Step(make_reason("ct_for_core"), 3),
         **PART_SOLID, core_mm=at_least(6)),
    Rule("single subsolid, under 6 mm", NONE, **SUBSOLID, diameter_mm=SMALL, multiple=False),
    Rule("multiple subsolid, under 6 mm", Step(make_reason("ct_then_at_two_and_four_years"), 3),
         **SUBSOLID, diameter_mm=SMALL, months=under(3)),
    Rule("multiple subsolid, under 6 mm, stable for 4 years", DISCHARGE,
         **SUBSOLID, diameter_mm=SMALL, months=at_least(48)),
    Rule("multiple subsolid, under 6 mm, stable, at low risk",
         Step(make_reason("optional_later_ct", months="24 and 48")),
         **SUBSOLID, diameter_mm=SMALL, risk="low"),
    Rule("multiple subsolid, under 6 mm, stable", schedule_ct_at(24),
         **SUBSOLID, diameter_mm=SMALL, months=under(24)),
    Rule("multiple subsolid, under 6 mm, stable for 2 years", schedule_ct_at(48),
         **SUBSOLID, diameter_mm=SMALL),
    Rule("multiple subsolid, 6 mm or more", Step(make_reason("ct_then_by_worst"), 3),
         **SUBSOLID, multiple=True, months=under(3)),
    Rule("single ground-glass, 6 mm or more", Step(make_reason("ct_every_two_years"), 6),
         **NON_SOLID, multiple=False, months=under(6)),
    Rule("single part-solid, 6 mm or more", Step(make_reason("ct_yearly"), 3),
         **PART_SOLID, months=under(3)),
    Rule("subsolid, stable for 5 years", DISCHARGE, **SUBSOLID, months=at_least(60)),
    Rule("ground-glass, 6 mm or more, stable", Step(make_reason("ct_until_five_years", months=24), 24, max_months=60),
         **NON_SOLID, months=under(60)),
    Rule("part-solid, 6 mm or more, stable", Step(make_reason("ct_until_five_years", months=12), 12, max_months=60),
         **PART_SOLID, months=under(60)),
)
# fmt: on


class Fleischner(IntervalGuideline):
    """The Fleischner 2017 guideline."""

    name = "fleischner"
    benign_rule = RULES[0]
    resolved_step = DISCHARGE

    def apply_rules(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Collect the facts of the current scan of `view`, and apply the first rule that they meet."""
        current, last_changed, interpretation = view.current, view.last_changed, view.interpretation
        start, diameter_mm = (
            view.get_start_date(*_RESTARTING_CHANGES),
            current.size.mean_diameter_mm,
        )
        increases = view.get_enlargements()
        changes, counted_mm = increases.values(), round_half_up(last_changed.size.mean_diameter_mm)
        core_dates = (
            snapshot.day
            for snapshot in view.snapshots
            if round_half_up(snapshot.size.solid_core_mm) >= 6
        )
        same_type_views = [
            other_view
            for other_view in other_views
            if (other_view.current.type == "solid") == (current.type == "solid")
            if not other_view.get_benign_sign() and other_view.interpretation.kind != "juxtapleural"
        ]
        facts = {
            "type": current.type,
            "kind": interpretation.kind,
            "benign": view.get_benign_sign(),
            "has_grown": view.has_increased_since_interpreted(),
            "diameter_mm": counted_mm,
            "counted_mm": None if counted_mm == round_half_up(diameter_mm, 1) else counted_mm,
            "core_mm": round_half_up(last_changed.size.solid_core_mm),
            "growth_mm": max(
                (
                    round_half_up(diameter_mm) - round_half_up(diameter_mm - change.diameter_mm)
                    for change in changes
                ),
                default=None,
            ),
            "solid_part_grew": any(change.core_grew or change.wall_grew for change in changes),
            "multiple": bool(same_type_views),
            "beside_larger": any(
                round_half_up(other_view.last_changed.size.mean_diameter_mm) >= 6
                and other_view.get_start_date(*_RESTARTING_CHANGES) >= start
                for other_view in same_type_views
            ),
            "months": count_follow_up_months(start, current.day),
            "months_with_core": count_follow_up_months(next(core_dates, current.day), current.day),
            "risk": "high" if interpretation.suspicious else _get_patient_risk(examination),
            "exclusion": examination.interpretation.exclusion,
            "reported": {**view.describe_size(), **view.describe_growth(increases)},
        }
        return view.apply_first_rule(RULES, facts, start)


def _get_patient_risk(examination: Examination) -> PatientRisk | None:
    """Return the radiologist's assessment, or else the risk by the recorded risk factors."""
    factors = examination.factors
    if stated_risk := examination.interpretation.risk:
        return stated_risk
    if (
        factors.family_history
        or factors.emphysema
        or (factors.pack_years or 0) >= _HEAVY_PACK_YEARS
    ):
        return "high"
    return None if factors.pack_years is None else "low"
