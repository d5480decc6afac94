"""Compares two timepoints of a nodule: what grew beyond measurement error, and what may have."""

import math
from collections.abc import Callable, Mapping

from cadcore.findings import Cavity, Growth, Measure, Measurement, Timepoint
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.tracking.corrections import (
    TimepointPair,
    TimepointVersions,
    get_measurement,
    select_core_pair,
    select_size_pair,
)
from cadcore.tracking.repeatability import MIN_CHANGE_FRACTION, Repeatability

# Over less than this, a small error in volume makes any doubling time possible.
MIN_INTERVAL_DAYS = 28
# The limit on the log volume and log mass that holds under the best protocol.
_MIN_LOG_RISE = math.log1p(MIN_CHANGE_FRACTION)
_MIN_MASS_PERCENT = 10
_DIAMETER_ERROR_MM = 0.5
_WALL_ERROR_MM = 0.7
# A smaller core can be noise or a vessel.
_CLEAR_CORE_MM = 3.0
MIN_CORE_MM = 2.0
_SIMILAR_SLICE_RATIO = 1.25

GrowthComparator = Callable[[Timepoint, Timepoint], Growth]


def make_growth_comparator(
    repeatability: Repeatability, corrected: Mapping[str, TimepointVersions] | None = None
) -> GrowthComparator:
    """Return a memoized `measure_growth` for the timepoints of one nodule.

    `corrected` has, by Study UID, the timepoints that have a reader's values.
    """
    results: dict[tuple[str, str], Growth] = {}

    def get_versions(timepoint: Timepoint) -> TimepointVersions:
        return (corrected or {}).get(timepoint.study_uid) or TimepointVersions(timepoint, timepoint)

    def compare_timepoints(prior: Timepoint, current: Timepoint) -> Growth:
        if (key := (prior.study_uid, current.study_uid)) not in results:
            results[key] = measure_growth(get_versions(prior), get_versions(current), repeatability)
        return results[key]

    return compare_timepoints


def count_days_between(earlier: Timepoint, later: Timepoint) -> int | None:
    """Return the number of calendar days between two timepoints, or None if either is undated."""
    if earlier.acquired is None or later.acquired is None:
        return None
    return (later.acquired.date() - earlier.acquired.date()).days


def measure_growth(
    prior: TimepointVersions, current: TimepointVersions, repeatability: Repeatability
) -> Growth:
    """Measure the change from `prior` to `current` against the error limits of `repeatability`."""
    pair, core_pair = select_size_pair(prior, current), select_core_pair(prior, current)
    before, after = map(get_measurement, pair)
    uses_corrections = pair[0] is prior.reported
    log_ratio, log_mass_ratio = _get_log_ratio(before, after), _get_log_mass_ratio(before, after)
    fall, rise = repeatability.get_log_limits(before, after)
    mass_fall, mass_rise = repeatability.get_log_limits(before, after, of_mass=True)
    if uses_corrections and (prior.is_resized or current.is_resized):
        extra_fall, extra_rise = _get_reader_limits(prior, current, repeatability)
        fall, mass_fall = max(fall, extra_fall), max(mass_fall, extra_fall)
        rise, mass_rise = max(rise, extra_rise), max(mass_rise, extra_rise)

    grown: list[Measure] = []
    possible: list[Measure] = []
    is_reliable = prior.reported.reliable and current.reported.reliable
    if is_reliable:
        grown += _find_size_increases(pair, rise, mass_rise)
        possible += _find_size_increases(pair, _MIN_LOG_RISE, _MIN_LOG_RISE)
    mass_percent = round(100 * math.expm1(log_mass_ratio), 1)
    if is_outline_artifact(tuple(possible), mass_percent, pair[1]):
        possible = []
    if _has_core_increase(prior, current, is_reliable):
        possible.append("core")
        is_heavier = is_reliable and log_mass_ratio > mass_rise
        if current.is_core_corrected or is_heavier or _exceeds_core_error(core_pair, rise):
            grown.append("core")

    days = count_days_between(*pair)
    days = days if days is not None and days >= MIN_INTERVAL_DAYS else None
    doubling_days, doubling_interval = None, None
    if days and is_reliable and log_ratio > rise:
        span = days * math.log(2)
        slowest = span / (log_ratio - rise)
        doubling_days = round(span / log_ratio)
        doubling_interval = (
            round(span / (log_ratio + fall)),
            round(slowest) if slowest < 36_500 else None,
        )
    diameter_mm = round(after.mean_diameter_mm - before.mean_diameter_mm, 1)
    wall_mm, mural_nodule_mm = _measure_cavity_changes(before.cavity, after.cavity)
    return Growth(
        since_study_uid=pair[0].study_uid,
        days=days,
        volume_percent=round(100 * math.expm1(log_ratio), 1),
        error_percent=round(100 * abs(math.expm1(rise if log_ratio >= 0 else -fall)), 1),
        diameter_mm=diameter_mm,
        mass_percent=mass_percent,
        mass_error_percent=round(
            100 * abs(math.expm1(mass_rise if log_mass_ratio >= 0 else -mass_fall)), 1
        ),
        solid_core_mm=_get_core_change(core_pair),
        probability=None,
        doubling_time_days=doubling_days,
        doubling_interval_days=doubling_interval,
        grown=tuple(grown),
        unconfirmed=tuple(measure for measure in possible if measure not in grown),
        is_volume_estimated=uses_corrections
        and (prior.is_volume_estimated or current.is_volume_estimated),
        ignores_prior_correction=not uses_corrections,
        discordant=(log_ratio > rise and diameter_mm < -_DIAMETER_ERROR_MM)
        or (log_ratio < -fall and diameter_mm > _DIAMETER_ERROR_MM),
        wall_mm=wall_mm,
        mural_nodule_mm=mural_nodule_mm,
    )


def has_mass_changed(before: Measurement, after: Measurement, repeatability: Repeatability) -> bool:
    """Return whether the mass rose or fell beyond measurement error."""
    fall, rise = repeatability.get_log_limits(before, after, of_mass=True)
    return not -fall <= _get_log_mass_ratio(before, after) <= rise


def is_outline_artifact(
    measures: tuple[Measure, ...], mass_percent: float, current: Timepoint
) -> bool:
    """Return whether only a solid nodule's volume rose: blur widens a mask, but adds no mass."""
    is_solid = current.type == "solid" and get_measurement(current).cavity is None
    return is_solid and measures == ("volume",) and mass_percent < _MIN_MASS_PERCENT


def has_dense_part_grown(before: Measurement, after: Measurement) -> bool:
    """Return whether a core's increase is more than noise lifting dense tissue over the threshold."""
    faint_before = max(before.faint_core_mm or 0, before.solid_core_mm)
    faint_after = max(after.faint_core_mm or 0, after.solid_core_mm)
    return after.solid_core_mm > faint_before or round(faint_after - faint_before, 1) > GROWTH_MM


def _get_log_ratio(before: Measurement, after: Measurement) -> float:
    return math.log(after.volume_mm3 / before.volume_mm3)


def _get_log_mass_ratio(before: Measurement, after: Measurement) -> float:
    """Compare the excess masses only if both scans have one."""
    if before.excess_mass_mg and after.excess_mass_mg:
        return math.log(after.excess_mass_mg / before.excess_mass_mg)
    return math.log(after.mass_mg / before.mass_mg)


def _get_core_change(pair: TimepointPair) -> float:
    before, after = map(get_measurement, pair)
    return round(after.solid_core_mm - before.solid_core_mm, 1)


def _get_reader_limits(
    prior: TimepointVersions, current: TimepointVersions, repeatability: Repeatability
) -> tuple[float, float]:
    """Return the fall and rise in log volume that a reader's 1.5 mm of error can explain.

    Each is zero if the segmenter's own volumes show a change in that direction.
    """
    before, after = get_measurement(prior.automatic), get_measurement(current.automatic)
    fall, rise = repeatability.get_log_limits(before, after)
    log_ratio = _get_log_ratio(before, after)
    diameter_mm = get_measurement(prior.reported).mean_diameter_mm
    return (
        0 if log_ratio < -fall else -3 * math.log(max(1 - GROWTH_MM / diameter_mm, 0.1)),
        0 if log_ratio > rise else 3 * math.log1p(GROWTH_MM / diameter_mm),
    )


def _find_size_increases(pair: TimepointPair, rise: float, mass_rise: float) -> list[Measure]:
    """Return what exceeds the limits `rise` and `mass_rise`, apart from the core."""
    before, after = map(get_measurement, pair)
    log_ratio, log_mass_ratio = _get_log_ratio(before, after), _get_log_mass_ratio(before, after)
    wall_mm, mural_nodule_mm = _measure_cavity_changes(before.cavity, after.cavity)
    is_subsolid = any(timepoint.type != "solid" for timepoint in pair)
    is_heavier = log_mass_ratio > mass_rise
    increases: dict[Measure, bool] = {
        "volume": log_ratio > rise,
        # A small nodule's mask lags behind its growth, and ground glass can fill in unenlarged.
        "mass": is_heavier
        and (log_ratio >= _MIN_LOG_RISE or (is_subsolid and log_mass_ratio > 2 * mass_rise)),
        "wall": is_heavier and (wall_mm or 0) > _WALL_ERROR_MM,
        "mural nodule": (mural_nodule_mm or 0) > GROWTH_MM and log_mass_ratio > 0,
    }
    return [measure for measure, has_increased in increases.items() if has_increased]


def _has_core_increase(
    prior: TimepointVersions, current: TimepointVersions, is_reliable: bool
) -> bool:
    """Whether the core rose by over 1.5 mm. Slice thickness has no part in this."""
    pair = select_core_pair(prior, current)
    before, after = map(get_measurement, pair)
    if _get_core_change(pair) <= GROWTH_MM or all(timepoint.type == "solid" for timepoint in pair):
        return False
    if current.is_core_corrected:
        return True
    if current.is_retyped:
        # Another type for the same pixels is not growth.
        automatic = [
            TimepointVersions(versions.automatic, versions.automatic)
            for versions in (prior, current)
        ]
        return _has_core_increase(automatic[0], automatic[1], is_reliable)
    # A core inside ground glass is found by its attenuation, so it needs no reliable mask.
    if not is_reliable and any(timepoint.type == "solid" for timepoint in pair):
        return False
    return (
        before.solid_core_mm >= _CLEAR_CORE_MM
        or has_dense_part_grown(before, after)
        or (is_reliable and _get_log_mass_ratio(before, after) > _MIN_LOG_RISE)
    )


def _exceeds_core_error(pair: TimepointPair, rise: float) -> bool:
    """A core can double in a large ground-glass nodule and hardly move its mass."""
    before, after = map(get_measurement, pair)
    # A thicker slice makes a core look smaller, so only a thicker prior can imitate growth.
    is_prior_thicker = before.slice_mm > _SIMILAR_SLICE_RATIO * after.slice_mm
    if is_prior_thicker and after.solid_core_mm < 2 * before.slice_mm:
        return False
    if before.solid_core_mm >= _CLEAR_CORE_MM:
        return 3 * math.log(after.solid_core_mm / before.solid_core_mm) > 2 * rise
    return after.solid_core_mm > max(before.faint_core_mm or 0, MIN_CORE_MM) + GROWTH_MM


def _measure_cavity_changes(
    before: Cavity | None, after: Cavity | None
) -> tuple[float | None, float | None]:
    """Return the change of the wall and of a mural nodule, where both scans show the cavity."""
    if before is None or after is None:
        return None, None
    wall_mm = round(after.wall_mm - before.wall_mm, 1)
    if not (before.mural_nodule_mm or after.mural_nodule_mm):
        return wall_mm, None
    before_mm, after_mm = (
        cavity.mural_nodule_mm or cavity.thickest_wall_mm for cavity in (before, after)
    )
    return wall_mm, round(after_mm - before_mm, 1)
