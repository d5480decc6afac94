"""The mapping from measurements and nodule histories to the variables that NLST recorded."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from cadcore.findings import Change, Characteristic, Location, Measurement, NoduleType, RiskFactors
from cadcore.guidelines.interface import NoduleSnapshot, SizeChange
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.reasons import Code, Reason, make_reason
from cadcore.risk.characteristics import SPICULATED_RATING
from cadcore.risk.outcome import MAX_LOG_GROWTH, ChangeTerms, LobeLevel, Margin, NlstVariables

# Candidate change terms, and their reason. The candidate with the highest logit is used, and
# which one that is depends on the nodule's size and type.
HistoryStep = tuple[tuple[ChangeTerms, ...], Reason]
# The steps by which a nodule's history changes its probability, oldest first.
HistorySteps = Sequence[HistoryStep]

_NO_COMPARISON = (ChangeTerms(uncertain=1), ChangeTerms())
_MIN_VOLUME_PERCENT = 25
_POORLY_DEFINED_RATING = 2
# NLST's rounds were a year apart. Stability has no weight before `MIN_STABLE_DAYS`, and full
# weight from `ROUND_DAYS`.
MIN_STABLE_DAYS = 28
ROUND_DAYS = 337
# The weight of growth that only volumetry detects: a minimum, plus an amount for each volume
# doubling per year, up to a maximum.
_MIN_GROWTH_FRACTION = 0.25
_FRACTION_PER_DOUBLING = 0.5
_MAX_GROWTH_FRACTION = 0.9


def to_nlst_variables(
    size: Measurement,
    nodule_type: NoduleType,
    characteristics: Mapping[str, Characteristic],
    factors: RiskFactors,
    location: Location | None = None,
) -> NlstVariables:
    """Return the NLST variables of a nodule as on a baseline scan, without change terms."""
    margin: Margin = "smooth"
    if characteristics["spiculation"].rating >= SPICULATED_RATING:
        margin = "spiculated"
    elif characteristics["margin"].rating <= _POORLY_DEFINED_RATING:
        margin = "poorly_defined"
    level = get_lobe_level(location.lobe if location else None, factors.upper_lobe)
    return NlstVariables(size.long_axis_mm, size.short_axis_mm, nodule_type, margin, level)


def get_lobe_level(lobe: str | None, upper_lobe: bool | None) -> LobeLevel | None:
    """Return the level of `lobe`. A known `upper_lobe` takes precedence if they disagree."""
    level = cast(LobeLevel, lobe.split("_")[1]) if lobe else None
    if upper_lobe is None or (level and upper_lobe == (level == "upper")):
        return level
    return "upper" if upper_lobe else "lower"


def build_history_steps(
    snapshots: Sequence[NoduleSnapshot], change: Change | None = None
) -> HistorySteps:
    """Return the steps by which the history in `snapshots` moves the probability.

    `change` replaces the last snapshot's own, where more is known than the scans show.
    The candidates of an uncertain step include those of a stable one, and growth starts from
    each of them. So stable <= uncertain <= growing and first scan <= growing, at any size.
    """
    *earlier, current = snapshots
    change = change or current.change
    if change == "new":
        return [((ChangeTerms(new=1),), make_reason("step_new"))]
    if not earlier:
        return [(_NO_COMPARISON, make_reason("step_uncertain"))] if change == "uncertain" else []

    # The last earlier scan on which the nodule was first seen, or may have increased.
    anchor_index = max(
        (
            index
            for index, snapshot in enumerate(earlier)
            if snapshot.change not in ("stable", "shrinking")
        ),
        default=0,
    )
    days = (current.day - earlier[anchor_index].day).days
    stable = ChangeTerms(
        stable=1, second_stable_year=_get_round_fraction(days, 365 + MIN_STABLE_DAYS)
    )
    if change == "shrinking":
        return [((stable,), make_reason("step_shrunk"))]

    has_shrunk = any(snapshot.change == "shrinking" for snapshot in earlier[anchor_index:])
    fraction = 1 if has_shrunk else _get_round_fraction(days, MIN_STABLE_DAYS)
    earlier_steps = build_history_steps(earlier[: anchor_index + 1]) if fraction < 1 else []
    unchanged = [
        terms.interpolate(stable, fraction)
        for terms in (earlier_steps[-1][0] if earlier_steps else [ChangeTerms()])
    ]
    uncertain = tuple(dict.fromkeys([*_NO_COMPARISON, *unchanged]))
    recent = current.changes.get(anchor_index)
    growths = [
        comparison
        for comparison in current.changes.values()
        if comparison.enlarged and (change == "growing" or _is_growth_sustained(comparison, recent))
    ]
    if growths:
        return [_build_growth_step(growths, current, uncertain)]
    if change in ("uncertain", "growing"):
        retains_increase = any(terms.growing or terms.new for terms in unchanged)
        return [
            *(earlier_steps if retains_increase else []),
            (uncertain, make_reason("step_uncertain")),
        ]
    if has_shrunk:
        return [((stable,), make_reason("step_shrunk"))]
    code: Code = (
        "step_stable" if fraction == 1 else "step_stable_so_far" if fraction else "step_too_soon"
    )
    return [*earlier_steps, (tuple(unchanged), make_reason(code, days=days))]


def _get_round_fraction(days: int, start_days: int) -> float:
    """Return how much of a screening round has passed since `start_days`, from 0 to 1."""
    return min(max((days - start_days) / (ROUND_DAYS - MIN_STABLE_DAYS), 0), 1)


def _is_growth_sustained(growth: SizeChange, recent: SizeChange | None) -> bool:
    """Return whether the rate in `recent` would be growth if it held for all of `growth.days`.

    A short interval can stay within measurement error while earlier growth goes on. That is
    no evidence of stability.
    """
    if recent is None or recent.days <= 0:
        return False
    scale = growth.days / recent.days
    return scale * math.log(recent.volume_ratio) > math.log1p(_MIN_VOLUME_PERCENT / 100) or (
        growth.core_grew and scale * recent.core_mm > GROWTH_MM
    )


class _GrowthWeight(NamedTuple):
    # A fraction of the weight of NLST's `growing`, which radiologists assessed visually.
    fraction: float
    is_denser: bool
    log_growth: float
    reason: Reason


def _build_growth_step(
    growths: Sequence[SizeChange], current: NoduleSnapshot, start_terms: Sequence[ChangeTerms]
) -> HistoryStep:
    """Move each of `start_terms` towards growing, by the strongest evidence in `growths`."""
    weights = [_compute_growth_weight(growth, current.size.mean_diameter_mm) for growth in growths]
    strongest = max(
        weights, key=lambda weight: (weight.fraction, weight.is_denser, weight.log_growth)
    )
    log_growth = max(weight.log_growth for weight in weights)
    candidates = (
        terms.interpolate(
            ChangeTerms(
                growing=1,
                denser=max(strongest.is_denser, terms.denser),
                log_growth=max(log_growth, terms.log_growth),
            ),
            strongest.fraction,
        )
        for terms in start_terms
    )
    return tuple(dict.fromkeys(candidates)), strongest.reason


def _compute_growth_weight(growth: SizeChange, current_mm: float) -> _GrowthWeight:
    years, is_denser = max(growth.days, 1) / 365.25, growth.core_grew or growth.wall_grew
    prior_mm = max(current_mm - growth.diameter_mm, 1)
    log_growth = min(max(math.log(current_mm / prior_mm), 0) / max(years, 1), MAX_LOG_GROWTH)
    if growth.diameter_mm > GROWTH_MM:
        code: Code = "step_grew_denser" if is_denser else "step_grew"
        reason = make_reason(code, then_mm=prior_mm, now_mm=current_mm, days=growth.days)
        return _GrowthWeight(1, is_denser, log_growth, reason)
    if is_denser:
        return _GrowthWeight(1, True, log_growth, make_reason("step_denser", days=growth.days))
    doublings = max(math.log2(growth.volume_ratio), 0) / years
    fraction = min(_MIN_GROWTH_FRACTION + _FRACTION_PER_DOUBLING * doublings, _MAX_GROWTH_FRACTION)
    percent = round(100 * (growth.volume_ratio - 1))
    code = "step_volume" if percent >= _MIN_VOLUME_PERCENT else "step_mass"
    return _GrowthWeight(
        fraction, False, log_growth, make_reason(code, percent=percent, days=growth.days)
    )
