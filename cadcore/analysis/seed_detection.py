"""Runs the detector on a scan to obtain seeds."""

from functools import partial
from itertools import compress

import numpy as np

from cadcore.analysis.scan import Scan
from cadcore.detection.postprocessing import (
    SCORE_THRESHOLDS,
    Detection,
    is_diffuse,
    segment_candidates,
    select_reported_detections,
)
from cadcore.findings import OperatingPoint
from cadcore.imaging.geometry import Grid
from cadcore.parallel import map_parallel
from cadcore.reasons import NotAnalysedError, make_reason
from cadcore.seeds import PointSeed, Seed
from cadcore.tracking.repeatability import MIN_CHANGE_FRACTION

_KEY_IMAGE_MARGIN_MM = 2


def detect_seeds(
    scan: Scan, operating_point: OperatingPoint, prior: Scan | None = None
) -> tuple[list[Seed], bool]:
    """Return the seeds of the detections to report, and whether there were too many to list.

    The limit on their number drops only detections that `prior`, if given, shows to be no larger.
    """
    threshold = SCORE_THRESHOLDS[operating_point]
    detections = segment_candidates(scan.detect_candidates(), scan.segment_seed, threshold)
    seeds: list[Seed] = [detection.seed for detection in select_reported_detections(detections)]
    if prior is not None:
        surplus = [
            detection
            for detection in detections
            if not any(detection.seed is seed for seed in seeds)
        ]
        may_have_grown = map_parallel(partial(_may_be_new_or_larger, scan, prior), surplus)
        seeds += [detection.seed for detection in compress(surplus, may_have_grown)]
    return seeds, is_diffuse(detections)


def _may_be_new_or_larger(scan: Scan, prior: Scan, detection: Detection) -> bool:
    prior_nodule = scan.match_in_prior(prior, detection.segmentation).segmentation
    if prior_nodule is None:
        return True
    max_volume_mm3 = (1 + MIN_CHANGE_FRACTION) * prior_nodule.measurement.volume_mm3
    return detection.segmentation.measurement.volume_mm3 > max_volume_mm3


def detect_key_image_seeds(scan: Scan, image: Grid) -> list[Seed]:
    """Return a seed for the nodule on the key image `image`, unless `scan` already has one there.

    Raise `NotAnalysedError` if the detector finds no nodule on that image.
    """

    def is_on_image(positions: np.ndarray) -> bool:
        distance_mm = np.abs(image.to_index(positions)[:, 0]).min() * image.spacing[0]
        return bool(distance_mm <= image.spacing[0] / 2 + _KEY_IMAGE_MARGIN_MM)

    if any(is_on_image(np.array([seed.position])) for seed in scan.seeds):
        return []
    # A reader has stated that something is on the image, so the lowest threshold applies.
    threshold = SCORE_THRESHOLDS["sensitive"]
    detections = [
        detection
        for detection in segment_candidates(scan.detect_candidates(), scan.segment_seed, threshold)
        if is_on_image(detection.segmentation.mask.get_foreground_positions())
    ]
    if not detections:
        raise NotAnalysedError(make_reason("nothing_on_key_image"))
    selected = max(
        (detection for detection in detections if detection.score >= SCORE_THRESHOLDS["balanced"]),
        key=lambda detection: detection.segmentation.measurement.volume_mm3,
        default=max(detections, key=lambda detection: detection.score),
    )
    return [PointSeed(position=selected.seed.position)]
