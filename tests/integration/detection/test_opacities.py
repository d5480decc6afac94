"""A detection that cannot be segmented, or is unlike a nodule, is an opacity, with no probability or category."""

from functools import cache

import numpy as np
import pytest

from agent.demo.phantom import Lesion
from agent.reporting.text.report import list_impression_lines
from cadcore.analysis.clinical_context import ClinicalContext, NoduleDecision
from cadcore.analysis.findings_builder import build_findings
from cadcore.analysis.observations import assign_nodule_numbers
from cadcore.analysis.scan import Scan
from cadcore.analysis.study_measurement import measure_study
from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from cadcore.seeds import DetectorSeed, PointSeed
from tests.support.caching import segment_chest_cached
from tests.support.factories import UPPER, make_phantom, make_volume

HEART = (16, -32, -55)


@cache
def measure_nodule_and_heart():
    """The mass detector has segmented a part of the heart, beside a true 10 mm nodule.

    The anatomy has no mediastinum, which would reject it.
    """
    phantom = make_phantom()
    volume, heart = make_volume(phantom), phantom.to_scan_position(HEART)
    grid = volume.crop_around(heart, 20).grid
    mask = Volume(np.linalg.norm(grid.compute_positions() - heart, axis=-1) < 16, grid)
    seeds = [
        PointSeed(position=phantom.to_scan_position(UPPER)),
        DetectorSeed(position=heart, mask=mask),
    ]
    anatomy = segment_chest_cached(volume).replace(mediastinum=None)
    scan = Scan("1.2", None, "", anatomy, [volume], load_models(), seeds=seeds)
    summary, nodules = measure_study(scan, [])
    return summary, assign_nodule_numbers(nodules)


def build_test_findings(**context):
    return build_findings(*measure_nodule_and_heart(), ClinicalContext(**context), load_models())


@pytest.mark.parametrize("guideline", ["lung_rads", "bts", "fleischner"])
def test_opacity_has_no_probability_class_or_advice(guideline):
    opacity = build_test_findings(guideline=guideline).nodules[1]
    assert opacity.is_opacity and opacity.outline_confidence == 0
    assert {opacity.risk, opacity.triage, opacity.lung_rads, opacity.recommendation} == {None}
    assert opacity.history[-1].probability is None


def test_opacity_leaves_the_examination_incomplete_in_the_nodules_category():
    findings = build_test_findings()
    assert (findings.lung_rads, findings.incomplete) == ("4A", True)


def test_impression_names_the_nodule_and_then_the_opacity():
    heading, nodule, opacity, _ = list_impression_lines(build_test_findings())
    assert "an opacity awaits a radiologist" in heading
    assert "(nodule 1)" in nodule and "probability of cancer" in nodule
    assert "(nodule 2, unconfirmed) needs a radiologist's review" in opacity and "%" not in opacity


def test_accepted_opacity_gets_a_probability_and_a_category():
    tracking_uid = build_test_findings().nodules[1].tracking_uid
    findings = build_test_findings(decisions=(NoduleDecision(1, "1.2", tracking_uid, "accept"),))
    assert not findings.nodules[1].is_opacity and findings.nodules[1].risk
    assert (findings.lung_rads, findings.incomplete) == ("4B", False)


def build_lipoma_findings(seed_type):
    phantom = make_phantom([Lesion(UPPER, 16, hu=-74)])
    volume, seeds = make_volume(phantom), [seed_type(position=phantom.to_scan_position(UPPER))]
    scan = Scan("1.2", None, "", segment_chest_cached(volume), [volume], load_models(), seeds=seeds)
    summary, nodules = measure_study(scan, [])
    return build_findings(summary, assign_nodule_numbers(nodules), ClinicalContext(), load_models())


def test_detected_fat_is_described_and_has_no_probability():
    findings = build_lipoma_findings(DetectorSeed)
    (opacity,) = findings.nodules
    assert opacity.is_opacity and opacity.risk is None and findings.incomplete
    assert "fat-attenuation opacity" in " ".join(list_impression_lines(findings))


def test_annotated_fat_keeps_its_category_with_a_caution():
    (nodule,) = build_lipoma_findings(PointSeed).nodules
    assert nodule.lung_rads == "4B"
    assert "opacity_pattern" in {reason.code for reason in nodule.reasons}
