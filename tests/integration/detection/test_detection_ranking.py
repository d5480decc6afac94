"""The limit on the number of detections never drops a new nodule."""

from datetime import datetime

import numpy as np

from agent.demo.phantom import ChestPhantom, Lesion
from cadcore.analysis.scan import Scan
from cadcore.analysis.seed_detection import detect_seeds
from cadcore.detection import postprocessing
from cadcore.detection.detector import Candidate, DetectionResult
from cadcore.models import load_models
from tests.support.caching import segment_chest_cached
from tests.support.factories import LOWER, UPPER, make_phantom, make_volume

LARGE = Lesion(UPPER, 14)
STABLE = Lesion((-92, 38, -40), 10)
NEW = Lesion(LOWER, 7)


def make_scan(phantom: ChestPhantom, year: int) -> Scan:
    volume = make_volume(phantom)
    candidates = tuple(
        Candidate(position=phantom.to_scan_position(lesion.position), logit=6)
        for lesion in phantom.lesions
    )
    return Scan(
        f"1.{year}",
        datetime(year, 1, 1),
        str(year),
        segment_chest_cached(volume),
        [volume],
        load_models(),
        detection_result=DetectionResult(candidates=candidates),
    )


def test_limit_drops_stable_nodule_and_keeps_smaller_new_one(monkeypatch):
    monkeypatch.setattr(postprocessing, "MAX_DETECTION_COUNT", 1)
    monkeypatch.setattr(postprocessing, "DIFFUSE_REPORT_COUNT", 1)
    phantom = make_phantom([LARGE, STABLE, NEW])
    prior = make_scan(make_phantom([LARGE, STABLE]), 2020)
    seeds, is_diffuse = detect_seeds(make_scan(phantom, 2021), "balanced", prior)
    expected = [phantom.to_scan_position(lesion.position) for lesion in (LARGE, NEW)]
    assert is_diffuse
    assert np.array_equal([seed.position for seed in seeds], expected)
