"""Converts a nodule's timepoints to the history that a guideline reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

from cadcore.findings import Timepoint
from cadcore.guidelines.interface import UNDATED, NoduleHistory, NoduleSnapshot, SizeChange
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.risk.characteristics import NODULE_TYPES
from cadcore.tracking.change import (
    classify_change,
    get_timepoints_since_absence,
    has_shrunk,
    is_growth,
)
from cadcore.tracking.growth import GrowthComparator, count_days_between

_WALL_MEASURES = frozenset({"wall", "mural nodule"})


def build_nodule_history(
    timepoints: Sequence[Timepoint],
    snapshots: Mapping[str, NoduleSnapshot],
    compare: GrowthComparator,
    benign_on: Sequence[date] = (),
) -> NoduleHistory:
    """Build the history of `timepoints`, which are oldest first.

    `snapshots` are by Study UID, each from its own scan alone. `benign_on` has the dates on which
    a work-up found the nodule benign.
    """
    end_indices = {
        timepoint.study_uid: index + 1
        for index, timepoint in enumerate(timepoints)
        if timepoint.presence == "present"
    }
    present = get_timepoints_since_absence(timepoints[: max(end_indices.values())])
    indices = {timepoint.study_uid: index for index, timepoint in enumerate(present)}
    linked_snapshots = []
    for count, current in enumerate(present):
        change, growth, _ = classify_change(timepoints[: end_indices[current.study_uid]], compare)
        changes = {
            index: size_change
            for index, prior in enumerate(present[:count])
            if (size_change := _build_size_change(prior, current, compare))
        }
        linked_snapshots.append(
            replace(
                snapshots[current.study_uid],
                change=change,
                changes=changes,
                reference_index=indices[growth.since_study_uid] if growth else None,
            )
        )
    absent = [
        timepoint
        for timepoint in timepoints[: end_indices[present[0].study_uid]]
        if timepoint.presence == "absent"
    ]
    known = [timepoint for timepoint in timepoints if timepoint.presence != "unknown"]
    return NoduleHistory(
        linked_snapshots,
        absent_on=get_timepoint_date(absent[-1]) if absent else None,
        resolved=known[-1].presence == "absent",
        is_present=timepoints[-1].presence == "present",
        benign_on=benign_on,
    )


def get_timepoint_date(timepoint: Timepoint) -> date:
    """Return the date of `timepoint`, or `UNDATED`."""
    return timepoint.acquired.date() if timepoint.acquired else UNDATED


def _build_size_change(
    prior: Timepoint, current: Timepoint, compare: GrowthComparator
) -> SizeChange | None:
    """With an unreliable mask, only an increase of the core is known."""
    growth, is_reliable = compare(prior, current), prior.reliable and current.reliable
    is_enlarged = is_growth(growth, current)
    # In a large nodule, over 1.5 mm of diameter can be under 25% of volume.
    is_unconfirmed = not is_enlarged and (
        bool(growth.unconfirmed) or (is_reliable and growth.diameter_mm > GROWTH_MM)
    )
    if not (is_reliable or is_enlarged or is_unconfirmed):
        return None
    densities = [
        NODULE_TYPES.index(timepoint.type) for timepoint in (prior, current) if timepoint.type
    ]
    is_denser = {prior.type, current.type} != {"solid"} and (
        growth.solid_core_mm > GROWTH_MM or densities[0] < densities[1]
    )
    return SizeChange(
        days=count_days_between(prior, current) or 0,
        diameter_mm=growth.diameter_mm if is_reliable else 0,
        volume_ratio=max(1 + growth.volume_percent / 100, 0.001) if is_reliable else 1,
        core_mm=growth.solid_core_mm,
        enlarged=is_enlarged,
        shrunk=is_reliable and has_shrunk(growth, prior, current),
        core_grew=is_enlarged and is_denser,
        wall_grew=not _WALL_MEASURES.isdisjoint(growth.grown),
        unconfirmed=is_unconfirmed,
        core_unconfirmed=is_unconfirmed and is_denser,
        wall_unconfirmed=not _WALL_MEASURES.isdisjoint(growth.unconfirmed),
        doubling_days=growth.doubling_time_days,
    )
