"""British Thoracic Society 2015. Sizes are volumes and longest diameters."""

import math
from collections.abc import Mapping, Sequence

from cadcore.findings import round_half_up
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.increases import IntervalGuideline
from cadcore.guidelines.interface import Examination, SizeChange, count_follow_up_months
from cadcore.guidelines.rule_engine import AIRWAY, DISCHARGE, SOLID, SUBSOLID, make_benign_rules
from cadcore.guidelines.rules import (
    Facts,
    Rule,
    RuleResult,
    Step,
    at_least,
    make_work_up,
    over,
    schedule_ct_at,
    under,
    up_to,
)
from cadcore.reasons import make_reason

_VOLUMETRY_SLICE_MM = 1.26
_CENTURY_DAYS = 36_500
# ESTI 2025 rescans a new solid nodule from this volume. BTS has no rule for new nodules.
_NEW_NODULE_MM3 = 30

PET_CT = make_work_up(make_reason("pet_ct_then_herder"))
RESECTION = make_work_up(make_reason("favour_resection"))
IN_3_MONTHS = Step(make_reason("ct_in", months=3), 3)

# fmt: off
RULES = (
    *make_benign_rules(DISCHARGE),
    AIRWAY,
    Rule("Herder over 70%", make_work_up(make_reason("excise_or_treat")), herder_percent=over(70)),
    Rule("Herder 10 to 70%", make_work_up(make_reason("biopsy")), herder_percent=at_least(10)),
    Rule("a new or growing solid part", RESECTION, solid_part_grew=True),
    Rule("subsolid, grown by 2 mm or more", RESECTION, **SUBSOLID, growth_mm=at_least(2)),
    Rule("solid, doubling in 400 days or less", make_work_up(make_reason("definitive_work_up")),
         **SOLID, doubling_days=up_to(400)),
    Rule("a typical perifissural or subpleural nodule under 10 mm", DISCHARGE,
         **SOLID, kind="juxtapleural", long_axis_mm=under(10), has_grown=False),
    Rule("smooth and juxtapleural, under 8 mm", DISCHARGE, reading=True,
         **SOLID, kind=None, juxtapleural=True, long_axis_mm=under(8), has_grown=False,
         is_new=False),

    Rule("solid, doubling in 400 to 600 days", make_work_up(make_reason("biopsy_or_surveillance")),
         **SOLID, doubling_days=up_to(600), months=at_least(12)),
    Rule("solid, doubling in over 600 days by volumetry", Step(make_reason("consider_discharge"), 12),
         **SOLID, doubling_days=over(600), months=at_least(12), volumetry=True),
    Rule("solid, doubling in over 600 days, not confirmed by volumetry",
         Step(make_reason("ct_in", months=12), 12),
         **SOLID, doubling_days=over(600), months=at_least(12)),
    Rule("solid, stable for a year by volumetry", DISCHARGE,
         **SOLID, months=at_least(12), volumetry=True),
    Rule("solid, stable for 2 years", DISCHARGE, **SOLID, months=at_least(24)),
    Rule("solid, under 80 mm3", DISCHARGE,
         **SOLID, volume_mm3=under(80), volumetry=True, doubling_days=None, is_new=False),
    Rule("solid, under 5 mm", DISCHARGE,
         **SOLID, volume_mm3=under(80), long_axis_mm=under(5), doubling_days=None, is_new=False),
    Rule("solid, stable for a year on thick slices", schedule_ct_at(24), **SOLID, months=at_least(12)),
    Rule("solid, 300 mm3 or more, Brock 10% or more", PET_CT,
         **SOLID, volume_mm3=at_least(300), brock_percent=at_least(10), herder_percent=None),
    Rule("solid, 8 mm or more, Brock 10% or more", PET_CT,
         **SOLID, long_axis_mm=at_least(8), brock_percent=at_least(10), herder_percent=None),
    Rule(f"solid, new in screening, {_NEW_NODULE_MM3} mm3 or more, as in ESTI 2025", IN_3_MONTHS,
         reading=True, **SOLID, is_new=True, volume_mm3=at_least(_NEW_NODULE_MM3), months=under(3)),
    Rule("solid, under 6 mm", schedule_ct_at(12), **SOLID, volume_mm3=under(80), long_axis_mm=under(6)),
    Rule("solid, 300 mm3 or more, at a risk under 10%", IN_3_MONTHS,
         **SOLID, volume_mm3=at_least(300), brock_percent=at_least(0), months=under(3)),
    Rule("solid, 6 mm or 80 mm3 or more", IN_3_MONTHS,
         **SOLID, volume_mm3=under(300), months=under(3)),
    Rule("solid, stable or doubling in over 400 days", schedule_ct_at(12), **SOLID, months=under(12)),

    Rule("subsolid, under 5 mm", DISCHARGE, **SUBSOLID, long_axis_mm=under(5)),
    Rule("subsolid, Brock 10% or more, and it persists", make_work_up(make_reason("surveil_biopsy_or_resect")),
         **SUBSOLID, brock_percent=at_least(10), months_known=at_least(3), herder_percent=None),
    Rule("subsolid, 5 mm or more", IN_3_MONTHS,
         **SUBSOLID, long_axis_mm=at_least(5), months=under(3)),
    Rule("subsolid, stable for under a year", schedule_ct_at(12), **SUBSOLID, months=under(12)),
    Rule("subsolid, stable for a year", schedule_ct_at(24), **SUBSOLID, months=under(24)),
    Rule("subsolid, stable for 2 years", schedule_ct_at(48), **SUBSOLID, months=under(48)),
    Rule("subsolid, stable for 4 years", DISCHARGE, **SUBSOLID, months=at_least(48)),
)
# fmt: on


class Bts(IntervalGuideline):
    """The BTS 2015 guideline."""

    name = "bts"
    benign_rule = RULES[0]
    resolved_step = DISCHARGE

    def apply_rules(
        self, view: HistoryView, other_views: Sequence[HistoryView], examination: Examination
    ) -> RuleResult:
        """Collect the facts of the current scan of `view`, and apply the first rule that they meet."""
        current, last_changed, interpretation = view.current, view.last_changed, view.interpretation
        is_solid, first = current.type == "solid", view.snapshots[0]
        # A solid nodule's growth is assessed by its doubling time, within the same follow-up.
        restarting_changes = ("uncertain",) if is_solid else ("uncertain", "growing")
        start = view.get_start_date(*restarting_changes)
        increases = view.get_enlargements()
        changes = increases.values()
        is_confirmed = not changes or not all(change.unconfirmed for change in changes)
        thin_slice_dates = [
            snapshot.day
            for snapshot in view.snapshots
            if snapshot.size.slice_mm <= _VOLUMETRY_SLICE_MM
        ]
        facts = {
            "type": current.type,
            "kind": interpretation.kind,
            "benign": view.get_benign_sign(),
            "juxtapleural": current.juxtapleural,
            "has_grown": view.has_increased_since_interpreted(),
            "volume_mm3": last_changed.size.volume_mm3,
            "long_axis_mm": round_half_up(last_changed.size.long_axis_mm, 1),
            "volumetry": start in thin_slice_dates
            and current.day in thin_slice_dates
            and is_confirmed,
            "is_new": examination.screening
            and view.history.absent_on is not None
            and last_changed.size.volume_mm3 >= _NEW_NODULE_MM3,
            "brock_percent": round(100 * last_changed.brock, 2),
            "herder_percent": interpretation.herder_percent,
            "growth_mm": max((change.diameter_mm for change in changes), default=None),
            "solid_part_grew": any(change.core_grew or change.wall_grew for change in changes),
            "doubling_days": min(map(_estimate_doubling_days, changes), default=None),
            "months": count_follow_up_months(start, current.day),
            "months_known": count_follow_up_months(first.day, current.day),
            "reported": {
                **view.describe_size(),
                **view.describe_growth(increases),
                **_describe_doubling(view, increases),
                "diameter_mm": None,
            },
        }
        return view.apply_first_rule(RULES, facts, start)


def _describe_doubling(view: HistoryView, increases: Mapping[int, SizeChange]) -> Facts:
    """Return the shortest measured doubling time, dated unless it is the reported `Growth`'s."""
    days = {
        index: change.doubling_days for index, change in increases.items() if change.doubling_days
    }
    index = min(days, key=days.__getitem__, default=None)
    if index is None or view.current.type != "solid":
        return {"doubling_days": None}
    if index == view.current.reference_index:
        return {"doubling_days": days[index]}
    dated = make_reason("doubling_since", days=days[index], day=str(view.snapshots[index].day))
    return {"doubling_days": None, "other_doubling": dated}


def _estimate_doubling_days(change: SizeChange) -> int:
    if change.doubling_days is not None:
        return change.doubling_days
    doublings = math.log2(change.volume_ratio)
    return round(change.days / doublings) if doublings > 0 else _CENTURY_DAYS
