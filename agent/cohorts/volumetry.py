"""A table's volume columns, and the change that the node's own comparison derives from them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, time, timedelta
from functools import cache, lru_cache
from typing import NamedTuple

from agent.tabular.rows import Row
from cadcore.findings import Change, Measurement, NoduleType, Timepoint
from cadcore.guidelines.interface import UNDATED, NoduleSnapshot
from cadcore.imaging.geometry import compute_sphere_diameter
from cadcore.models import load_models
from cadcore.risk.nlst_mapping import ROUND_DAYS, build_history_steps
from cadcore.risk.outcome import ChangeTerms
from cadcore.risk.tabular import ReportedChange, ReportedNodule
from cadcore.tracking.change import classify_change
from cadcore.tracking.growth import make_growth_comparator
from cadcore.tracking.history import build_nodule_history
from cadcore.tracking.repeatability import Repeatability

PRIOR_VOLUME_COLUMN = "prior_volume_mm3"
_COLUMNS = frozenset({"volume_mm3", PRIOR_VOLUME_COLUMN, "interval_days"})
_MAX_VOLUME_MM3 = 900_000
_MAX_INTERVAL_DAYS = 20_000
_DEFAULT_SLICE_MM = 1.0
_SLICE_RANGE_MM = (0.1, 10)
# Of the diameter of a sphere of `volume_mm3` to the long axis. Beyond it, the unit is wrong.
_DIAMETER_RATIO_RANGE = (0.2, 3)
# Every earlier scan is compared with every later one, so the cost is quadratic in this.
_MAX_SCAN_COUNT = 8
# "2,295" and "2.295" are 2295 in one locale and 2.295 in another.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class VolumeSample(NamedTuple):
    """A nodule's volume on one scan."""

    days_ago: int
    volume_mm3: float
    slice_mm: float


class Volumetry(NamedTuple):
    """The volume columns of one row."""

    volume_mm3: float
    slice_mm: float = _DEFAULT_SLICE_MM
    prior: VolumeSample | None = None


class DerivedChange(NamedTuple):
    """What a nodule's volumes show."""

    change: Change
    # The candidates of the last step of `build_history_steps`.
    change_candidates: tuple[ChangeTerms, ...]
    doubling_time_days: int | None
    # From the first scan to the last.
    days: int


def get_sphere_diameter(volume_mm3: float) -> float:
    """Return the diameter of a sphere of `volume_mm3`, to 0.1 mm as in a report."""
    return round(compute_sphere_diameter(volume_mm3), 1)


def read_volumetry(row: Row, long_axis_mm: float | None) -> Volumetry | None:
    """Return the volume columns of `row`, or None without a volume. Errors name the column."""
    if _COLUMNS.isdisjoint(row.cells):
        return None
    sphere_mm3 = math.pi / 6 * long_axis_mm**3 if long_axis_mm else None
    volume_mm3 = _read_number(row, "volume_mm3", _MAX_VOLUME_MM3, sphere_mm3)
    prior_mm3 = _read_number(row, PRIOR_VOLUME_COLUMN, _MAX_VOLUME_MM3, volume_mm3)
    if prior_mm3 is None:
        # An interval alone is not used, and 0 is a common placeholder on a first scan.
        row.parse_number("interval_days", 0, _MAX_INTERVAL_DAYS)
        return None if volume_mm3 is None else Volumetry(volume_mm3)
    interval_days = _read_number(row, "interval_days", _MAX_INTERVAL_DAYS)
    if volume_mm3 is None or interval_days is None:
        column = "volume_mm3" if volume_mm3 is None else "interval_days"
        raise row.make_error(column, f"is empty, but is required with `{PRIOR_VOLUME_COLUMN}`")
    diameter_mm, (min_ratio, max_ratio) = get_sphere_diameter(volume_mm3), _DIAMETER_RATIO_RANGE
    if long_axis_mm and not min_ratio <= diameter_mm / long_axis_mm <= max_ratio:
        raise row.make_error(
            "volume_mm3",
            f"is {row.get_text('volume_mm3')}, a sphere of {diameter_mm:g} mm, but `long_axis_mm` is "
            f"{long_axis_mm:g}; check the units",
        )
    slice_mm = row.parse_number("slice_mm", *_SLICE_RANGE_MM)
    prior_slice_mm = (
        row.parse_number("prior_slice_mm", *_SLICE_RANGE_MM) or slice_mm or _DEFAULT_SLICE_MM
    )
    prior = VolumeSample(round(interval_days), prior_mm3, prior_slice_mm)
    return Volumetry(volume_mm3, slice_mm or prior_slice_mm, prior)


def _read_number(
    row: Row, column: str, maximum: float, expected: float | None = None
) -> float | None:
    """Reject a possible thousands separator, unless the decimal reading is nearer to `expected`."""
    value = row.parse_number(column, 1, maximum)
    if value is None or not _AMBIGUOUS_NUMBER.fullmatch(row.get_text(column)):
        return value
    if expected is None or expected / value > math.sqrt(1000):
        raise row.make_error(
            column,
            f"is {row.get_text(column)}, which could be {value:g} or {1000 * value:.0f}; write it "
            "with no thousands separator and at most two decimals",
        )
    return value


def derive_changes(
    nodules: Mapping[int, ReportedNodule], volumetries: Mapping[int, Volumetry]
) -> dict[int, DerivedChange]:
    """Return, by row index, the change of each nodule that has a prior volume.

    A row continues the one row of its patient's previous round whose volume is its prior volume.
    That row's own priors then count too, as every earlier scan does in service.
    """
    indices: dict[tuple[str, int, float], list[int]] = defaultdict(list)
    for index, volumetry in volumetries.items():
        if (nodule := nodules[index]).patient and nodule.round is not None:
            indices[nodule.patient, nodule.round, volumetry.volume_mm3].append(index)

    def list_scans(index: int) -> tuple[VolumeSample, ...]:
        scans = [VolumeSample(0, volumetries[index].volume_mm3, volumetries[index].slice_mm)]
        while (prior := volumetries[index].prior) and len(scans) < _MAX_SCAN_COUNT:
            scans.insert(0, prior._replace(days_ago=scans[0].days_ago + prior.days_ago))
            nodule = nodules[index]
            matches = indices.get((nodule.patient, (nodule.round or 0) - 1, prior.volume_mm3), [])
            if len(matches) != 1:
                break
            (index,) = matches
        return tuple(scans)

    return {
        index: derive_change(list_scans(index), nodules[index].nodule_type)
        for index, volumetry in volumetries.items()
        if volumetry.prior
    }


@lru_cache(maxsize=20_000)
def derive_change(scans: tuple[VolumeSample, ...], nodule_type: NoduleType) -> DerivedChange:
    """Compare and classify `scans`, oldest first, with the code that the node uses on images."""
    timepoints, snapshots = zip(
        *(_build_timepoint(scan, nodule_type) for scan in scans), strict=True
    )
    compare = make_growth_comparator(_get_repeatability())
    by_study = {
        timepoint.study_uid: snapshot
        for timepoint, snapshot in zip(timepoints, snapshots, strict=True)
    }
    history = build_nodule_history(timepoints, by_study, compare)
    change = history.snapshots[-1].change
    growth = classify_change(timepoints, compare)[1] if change == "growing" else None
    change_candidates, _ = build_history_steps(history.snapshots)[-1]
    return DerivedChange(
        change, change_candidates, growth.doubling_time_days if growth else None, scans[0].days_ago
    )


@cache
def _get_repeatability() -> Repeatability:
    """Drop the narrower limits of mass, because a table's mass is only its volume again."""
    return load_models().repeatability.replace(mass_limits=None)


@lru_cache(maxsize=20_000)
def _build_timepoint(
    scan: VolumeSample, nodule_type: NoduleType
) -> tuple[Timepoint, NoduleSnapshot]:
    """Model the nodule as a sphere of constant density, since a table has no mass or core."""
    diameter_mm, day = get_sphere_diameter(scan.volume_mm3), UNDATED - timedelta(scan.days_ago)
    measurement = Measurement(
        position_mm=(0, 0, 0),
        volume_mm3=round(scan.volume_mm3),
        mass_mg=round(scan.volume_mm3),
        long_axis_mm=diameter_mm,
        short_axis_mm=diameter_mm,
        mean_diameter_mm=diameter_mm,
        mean_hu=0,
        solid_core_mm=diameter_mm if nodule_type == "solid" else 0,
        solid_share=float(nodule_type == "solid"),
        calcification="none",
        pleural_contact=0,
        slice_mm=scan.slice_mm,
    )
    timepoint = Timepoint(
        study_uid=str(scan.days_ago),
        acquired=datetime.combine(day, time()),
        presence="present",
        measurement=measurement,
        type=nodule_type,
    )
    return timepoint, NoduleSnapshot(day, nodule_type, measurement)


def merge_changes(
    nodule: ReportedNodule, stated_terms: ChangeTerms, derived: DerivedChange | None
) -> tuple[ReportedNodule, tuple[ChangeTerms, ...]]:
    """Return `nodule` with the change that sets its class, and the candidate change terms.

    The volumes decide. A stated `new`, `growing` or `uncertain` stays a candidate, because a
    reader can see what a volume does not show.
    """
    if derived is None:
        return nodule, (stated_terms,)
    change_candidates = derived.change_candidates
    if nodule.denser:
        change_candidates = tuple(
            change_terms._replace(denser=1) for change_terms in change_candidates
        )
    change: ReportedChange = "uncertain"
    if nodule.change in ("new", "growing", "uncertain"):
        change, change_candidates = nodule.change, (*change_candidates, stated_terms)
    # To the guideline, a reported `stable` means for a year.
    elif derived.change in ("stable", "shrinking") and derived.days >= ROUND_DAYS:
        change = "stable"
    if derived.change == "growing":
        change = "growing"
    return nodule._replace(change=change), change_candidates
