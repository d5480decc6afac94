"""Post-processing of the detector's candidates: scoring, false-positive removal and merging."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cadcore.detection.detector import Candidate, DetectionResult
from cadcore.errors import InputError
from cadcore.findings import OperatingPoint
from cadcore.parallel import map_parallel
from cadcore.seeds import DetectorSeed
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation, is_same_nodule

SCORE_THRESHOLDS: dict[OperatingPoint, float] = {
    "sensitive": 0.7,
    "balanced": 0.86,
    "specific": 0.95,
}
MIN_DETECTION_DIAMETER_MM = 4.0
LARGE_DIAMETER_MM = 20
# More detections, or more large ones, than these two limits count as diffuse disease.
MAX_DETECTION_COUNT = 15
_MAX_LARGE_COUNT = 3
DIFFUSE_REPORT_COUNT = 6
_MIN_CONFIDENCE = 0.6
_TYPICAL_DIAMETER_MM = 8.0
_TYPICAL_CONFIDENCE = 0.8
_CONFIDENCE_GAIN = 15
_MAX_LOGIT_BONUS = 2.0
_GROUND_GLASS_HU = -450


class Detection(NamedTuple):
    """A segmented candidate. `score`, from 0 to 1, ranks detections and is not a probability."""

    score: float
    seed: DetectorSeed
    segmentation: MeasuredSegmentation


def _score_candidate(candidate: Candidate, nodule: MeasuredSegmentation) -> float:
    """Scars and vessels segment with low confidence, and a large lesion is worse to miss."""
    confidence_term = _CONFIDENCE_GAIN * (nodule.confidence - _TYPICAL_CONFIDENCE)
    if candidate.mask or nodule.measurement.mean_hu < _GROUND_GLASS_HU:
        # True masses and ground glass have indistinct borders too.
        confidence_term = max(confidence_term, 0)
    size_term = np.log(nodule.measurement.mean_diameter_mm / _TYPICAL_DIAMETER_MM)
    bonus = min(confidence_term + size_term, _MAX_LOGIT_BONUS)
    return float(special.expit(candidate.logit + bonus))


def segment_candidates(
    result: DetectionResult,
    segment_seed: Callable[[DetectorSeed], MeasuredSegmentation],
    threshold: float,
) -> list[Detection]:
    """Return the distinct nodules among the candidates whose score is at least `threshold`.

    Masses are processed first, so that a part of one never replaces the complete mass.
    """

    def segment_candidate(candidate: Candidate) -> Detection | None:
        seed = DetectorSeed(position=candidate.position, mask=candidate.mask)
        try:
            nodule = segment_seed(seed)
        except InputError:
            return None
        # However poorly a mass is segmented, a radiologist must see it.
        is_usable = candidate.mask or nodule.confidence >= _MIN_CONFIDENCE
        if not is_usable or nodule.measurement.mean_diameter_mm < MIN_DETECTION_DIAMETER_MM:
            return None
        score = _score_candidate(candidate, nodule)
        return Detection(score, seed, nodule) if score >= threshold else None

    min_logit = special.logit(threshold) - _MAX_LOGIT_BONUS
    candidates = [candidate for candidate in result.candidates if candidate.logit >= min_logit]
    candidates.sort(key=lambda candidate: -candidate.mask.foreground_mm3 if candidate.mask else 0)
    detections = map_parallel(segment_candidate, candidates)
    return _merge_duplicates([detection for detection in detections if detection])


def _merge_duplicates(detections: Sequence[Detection]) -> list[Detection]:
    """Keep the first detection of each nodule, with the highest score of its duplicates."""
    distinct: list[Detection] = []
    for detection in detections:
        for index, existing in enumerate(distinct):
            if is_same_nodule(detection.segmentation.mask, existing.segmentation.mask):
                distinct[index] = existing._replace(score=max(detection.score, existing.score))
                break
        else:
            distinct.append(detection)
    return distinct


def is_diffuse(detections: Sequence[Detection]) -> bool:
    """Return whether `detections` are too many to list."""
    large_count = sum(
        detection.segmentation.measurement.mean_diameter_mm >= LARGE_DIAMETER_MM
        for detection in detections
    )
    return len(detections) > MAX_DETECTION_COUNT or large_count > _MAX_LARGE_COUNT


def select_reported_detections(detections: Sequence[Detection]) -> list[Detection]:
    """Return `detections`, largest first. In diffuse disease, return only the largest few."""
    ordered = sorted(
        detections, key=lambda detection: -detection.segmentation.measurement.volume_mm3
    )
    return ordered[:DIFFUSE_REPORT_COUNT] if is_diffuse(detections) else ordered
