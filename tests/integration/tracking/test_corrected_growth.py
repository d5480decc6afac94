"""A radiologist's sizes count for growth, on the current scan and on a prior."""

from functools import cache

import pytest

from agent.demo.phantom import Lesion
from agent.reporting.text import findings as findings_text
from agent.reporting.text.report import format_report
from cadcore.analysis.clinical_context import ClinicalContext, InterpretationRecord
from cadcore.analysis.findings_builder import build_findings
from cadcore.analysis.observations import assign_nodule_numbers
from cadcore.analysis.study_measurement import measure_study
from cadcore.findings import ReaderValues
from cadcore.interpretations import NoduleInterpretation
from cadcore.models import load_models
from tests.integration.tracking.helpers import CURRENT_YEAR, PRIOR_YEAR, make_scan
from tests.support.caching import segment_chest_cached
from tests.support.factories import LOWER, UPPER, make_phantom, make_volume

LESIONS = {
    "solid 5": Lesion((-92, 38, -40), 5),
    "solid 7": Lesion(LOWER, 7),
    "part-solid": Lesion(UPPER, 14, -560, 5),
}


@cache
def measure_unchanged_nodules():
    phantom = make_phantom(LESIONS.values())
    volume = make_volume(phantom)
    anatomy = segment_chest_cached(volume)
    seeds = [phantom.to_scan_position(lesion.position) for lesion in phantom.lesions]
    prior = make_scan(volume, PRIOR_YEAR, seeds, anatomy=anatomy)
    summary, nodules = measure_study(make_scan(volume, CURRENT_YEAR, anatomy=anatomy), [prior])
    return summary, dict(zip(LESIONS, assign_nodule_numbers(nodules), strict=True))


def build_test_findings(name, current=None, prior=None, **context):
    """`current` and `prior` are the radiologist's values on each scan."""
    summary, nodules = measure_unchanged_nodules()
    corrections = tuple(
        InterpretationRecord(str(year), nodules[name].tracking_uid, NoduleInterpretation(), values)
        for year, values in ((PRIOR_YEAR, prior), (CURRENT_YEAR, current))
        if values
    )
    context = ClinicalContext(nodule_interpretations=corrections, **context)
    return build_findings(summary, [nodules[name]], context, load_models())


def make_axes(diameter_mm):
    return ReaderValues(long_axis_mm=diameter_mm, short_axis_mm=diameter_mm)


@pytest.mark.parametrize(
    ("name", "current", "prior", "expected"),
    [
        ("solid 5", make_axes(7.5), None, ("growing", "4A")),
        ("solid 7", make_axes(10), None, ("growing", "4B")),
        ("solid 7", None, make_axes(4), ("growing", "4A")),
        ("solid 7", make_axes(10), make_axes(10), ("stable", "3")),
        ("solid 7", None, make_axes(10), ("stable", "3")),
        ("part-solid", ReaderValues(solid_core_mm=7.8), None, ("growing", "4B")),
        (
            "part-solid",
            ReaderValues(solid_core_mm=5.8),
            ReaderValues(solid_core_mm=3),
            ("growing", "4B"),
        ),
        ("part-solid", None, ReaderValues(solid_core_mm=3), ("stable", "2")),
    ],
)
def test_correction_counts_for_change_and_category(name, current, prior, expected):
    (nodule,) = build_test_findings(name, current, prior).nodules
    assert (nodule.change, nodule.lung_rads) == expected


def test_correction_within_caliper_error_is_uncertain():
    diameter_mm = build_test_findings("solid 7").nodules[0].measurement.mean_diameter_mm
    (nodule,) = build_test_findings("solid 7", make_axes(diameter_mm + 1)).nodules
    assert nodule.change == "uncertain"


def test_correction_of_the_type_alone_is_not_confirmed_growth():
    (nodule,) = build_test_findings("part-solid", ReaderValues(type="solid")).nodules
    assert nodule.change == "uncertain"


@pytest.mark.parametrize("guideline", ["lung_rads", "bts", "fleischner"])
@pytest.mark.parametrize("name", LESIONS)
def test_correction_equal_to_the_segmenters_values_changes_nothing(name, guideline):
    (expected,) = build_test_findings(name, guideline=guideline).nodules
    for scan_name, timepoint in zip(("prior", "current"), expected.history, strict=True):
        size = timepoint.measurement
        values = ReaderValues(
            long_axis_mm=size.long_axis_mm,
            short_axis_mm=size.short_axis_mm,
            type=timepoint.type,
            solid_core_mm=size.solid_core_mm if timepoint.type == "part_solid" else None,
        )
        (nodule,) = build_test_findings(name, **{scan_name: values}, guideline=guideline).nodules
        for field in ("change", "growth", "recommendation", "risk", "triage"):
            assert getattr(nodule, field) == getattr(expected, field), field


@pytest.mark.parametrize("guideline", ["bts", "fleischner"])
def test_corrected_growth_needs_work_up_under_other_guidelines(guideline):
    findings = build_test_findings("solid 5", make_axes(7.5), guideline=guideline)
    assert findings.nodules[0].recommendation.work_up


def test_corrected_growth_has_one_figure_in_every_text():
    findings = build_test_findings("solid 7", make_axes(10))
    (nodule,) = findings.nodules
    before, after = (timepoint.measurement.mean_diameter_mm for timepoint in nodule.history)
    assert (after, nodule.growth.diameter_mm) == (10, round(10 - before, 1))
    assert f"diameter +{10 - before:.1f} mm" in findings_text.format_change(nodule)
    assert f"grown from {before:.1f} mm" in format_report(findings)
