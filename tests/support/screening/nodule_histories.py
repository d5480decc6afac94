"""Nodules over time as plain numbers, taken through the product's own comparison to a guideline.

A timeline maps each scan time (see `get_scan_date`) to a nodule, `"absent"` or `"unknown"`.
A nodule's `corrected` attribute is the nodule as a radiologist reports it.
"""

import math
from datetime import date, datetime, time, timedelta

from dateutil.relativedelta import relativedelta

from cadcore.findings import Cavity, Measurement, RiskFactors, Timepoint
from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import Examination, FinalCategory, NoduleSnapshot
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation
from cadcore.models import load_models
from cadcore.tracking.change import classify_change
from cadcore.tracking.corrections import TimepointVersions
from cadcore.tracking.growth import make_growth_comparator
from cadcore.tracking.history import build_nodule_history

START_DATE = date(2020, 1, 10)
REPEATABILITY = load_models().repeatability


def get_scan_date(scan_time):
    """`scan_time` is in months from `START_DATE`, or in days if given as `"40d"`."""
    if isinstance(scan_time, str):
        return START_DATE + timedelta(int(scan_time[:-1]))
    return START_DATE + relativedelta(months=scan_time)


def make_solid(mm, **attributes):
    return {"type": "solid", "mm": mm, "core": mm, **attributes}


def make_part_solid(mm, core_mm, **attributes):
    return {"type": "part_solid", "mm": mm, "core": core_mm, **attributes}


def make_ground_glass(mm, **attributes):
    return {"type": "non_solid", "mm": mm, "core": 0, **attributes}


def make_cyst(mm, wall_mm, mural_mm=None, **attributes):
    return make_solid(mm, wall=wall_mm, mural=mural_mm, **attributes)


def make_solid_of_volume(mm3, **attributes):
    return make_solid((6 * mm3 / math.pi) ** (1 / 3), **attributes)


def _compute_sphere_volume(diameter_mm):
    return math.pi / 6 * diameter_mm**3


def _make_timepoint(scan_time, nodule):
    """Return the timepoint, and the nodule's snapshot if it is present."""
    scan_date = get_scan_date(scan_time)
    timepoint = Timepoint(
        study_uid=str(scan_time), acquired=datetime.combine(scan_date, time()), presence="absent"
    )
    if isinstance(nodule, str):
        return timepoint.replace(presence=nodule), None
    attributes = dict(nodule)
    nodule_type, mm, core_mm, wall_mm, mural_mm = (
        attributes.pop(key, None) for key in ["type", "mm", "core", "wall", "mural"]
    )
    volume_mm3, core_mm3 = _compute_sphere_volume(mm), _compute_sphere_volume(core_mm)
    mass_mg = core_mm3 + 0.3 * (volume_mm3 - core_mm3)
    if wall_mm:
        mass_mg += _compute_sphere_volume(mural_mm or 0) - _compute_sphere_volume(mm - 2 * wall_mm)
    measurement = Measurement(
        position_mm=(0, 0, 0),
        volume_mm3=round(volume_mm3),
        mass_mg=mass_mg,
        long_axis_mm=attributes.pop("long", mm),
        short_axis_mm=mm,
        mean_diameter_mm=mm,
        mean_hu=0,
        solid_core_mm=core_mm,
        solid_share=0,
        calcification="none",
        pleural_contact=0,
        slice_mm=attributes.pop("slice_mm", 1.0),
        cavity=wall_mm
        and Cavity(
            kind="cyst",
            air_mm=mm,
            wall_mm=wall_mm,
            thickest_wall_mm=wall_mm,
            mural_nodule_mm=mural_mm,
        ),
    )
    reliable = attributes.pop("reliable", True)
    fields = {
        name: attributes.pop(name)
        for name in NoduleInterpretation.model_fields
        if name in attributes
    }
    interpretation = NoduleInterpretation(**fields) if fields else None
    return (
        timepoint.replace(
            presence="present", measurement=measurement, type=nodule_type, reliable=reliable
        ),
        NoduleSnapshot(
            scan_date, nodule_type, measurement, interpretation=interpretation, **attributes
        ),
    )


def _make_scans(timeline):
    """Return the reported timepoints, the snapshots by Study UID, and the comparator."""
    timepoints, snapshots, corrections = [], {}, {}
    for scan_time, nodule in timeline.items():
        correction = None
        if not isinstance(nodule, str):
            nodule = dict(nodule)
            correction = nodule.pop("corrected", None)
        timepoint, snapshot = _make_timepoint(scan_time, nodule)
        if correction:
            automatic = timepoint
            timepoint, snapshot = _make_timepoint(scan_time, nodule | correction)
            corrections[timepoint.study_uid] = TimepointVersions(
                automatic,
                timepoint,
                has_stated_core=correction["type"] == "part_solid",
                is_volume_estimated=correction["mm"] != nodule["mm"],
            )
        timepoints.append(timepoint)
        if snapshot:
            snapshots[timepoint.study_uid] = snapshot
    return timepoints, snapshots, make_growth_comparator(REPEATABILITY, corrections)


def make_history(timeline, benign=()):
    """`benign` has the times of the nodule's benign work-ups."""
    return build_nodule_history(*_make_scans(timeline), tuple(map(get_scan_date, benign)))


def classify_timeline(timeline):
    """Return the change on the last scan, and its `Growth`."""
    timepoints, _, compare = _make_scans(timeline)
    return classify_change(timepoints, compare)[:2]


def assess_nodules(
    guideline, *timelines, finals=None, benign=(), interpretation=None, factors=None, **options
):
    """A nodule in place of a timeline is seen once. `benign` applies to the first timeline."""
    timelines = [{0: timeline} if "mm" in timeline else timeline for timeline in timelines]
    scan_dates = (get_scan_date(scan_time) for timeline in timelines for scan_time in timeline)
    examination = Examination(
        max(scan_dates, default=START_DATE),
        [
            make_history(timeline, () if index else benign)
            for index, timeline in enumerate(timelines)
        ],
        finals=[
            FinalCategory(get_scan_date(month), category)
            for month, category in (finals or {}).items()
        ],
        interpretation=ExaminationInterpretation(**interpretation or {}),
        factors=RiskFactors(**factors or {}),
        **options,
    )
    return GUIDELINES[guideline].assess(examination)


def get_next_step(recommendation):
    """Return `"work-up"`, None, or when the next CT is due: a whole month, or else a date."""
    if recommendation.work_up or recommendation.due is None:
        return "work-up" if recommendation.work_up else None
    interval = relativedelta(recommendation.due, START_DATE)
    return 12 * interval.years + interval.months if not interval.days else recommendation.due
