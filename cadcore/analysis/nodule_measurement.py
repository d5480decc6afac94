"""Segments and measures one nodule on one scan."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from cadcore.analysis.opacity_pattern import classify_opacity_pattern
from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.anatomy.structures import classify_structure, find_enclosing_organ, find_mass_mimic
from cadcore.base_model import FrozenModel
from cadcore.features.catalogue import compute_features
from cadcore.features.size import build_feature_window
from cadcore.findings import Measurement, Structure
from cadcore.imaging.geometry import Point, Volume
from cadcore.imaging.sharpness import blur_volume
from cadcore.models import Models
from cadcore.reasons import NotAnalysedError, Reason, make_reason
from cadcore.seeds import (
    AnnotationSeed,
    DetectorSeed,
    MaskCorrectionSeed,
    MatchCorrectionSeed,
    Seed,
    get_seed_mask,
    is_forced,
)
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation
from cadcore.segmentation.measurements import measure_nodule
from cadcore.segmentation.point_segmenter import ScoredSegmentation, segment_by_threshold
from cadcore.segmentation.segmenter import Segmentation

_MIN_CLEAR_PRESENCE = 0.9
# The segmenter's mask replaces a seed's if their Dice overlap reaches the applicable limit.
_MIN_TRUSTED_DICE = 0.3
_MIN_UNTRUSTED_DICE = 0.6


@dataclass(frozen=True)
class MeasurementSettings:
    """How to measure a nodule. Masks, sizes and types come from the scan smoothed by `blur_mm`."""

    models: Models
    features: Iterable[str]
    anatomy: ChestAnatomy | None = None
    blur_mm: float = 0.0

    def measure(self, scan: Volume, mask: Volume) -> Measurement:
        """Measure the nodule that `mask` covers on the unsmoothed `scan`."""
        blood_hu = self.anatomy.blood_hu if self.anatomy else None
        smoothed = blur_volume(scan, self.blur_mm)
        pattern = classify_opacity_pattern(smoothed, mask)
        return measure_nodule(smoothed, mask, blood_hu).replace(opacity_pattern=pattern)


class SegmentationRequest(FrozenModel):
    """All that segmentation reads of a seed, and therefore the seed's part of a cache key."""

    position: Point
    mask: Volume | None
    objection: Reason | None
    skips_nodule_check: bool
    is_mask_final: bool
    is_mask_coarse: bool

    @classmethod
    def from_seed(cls, seed: Seed) -> Self:
        """Build the request for `seed`."""
        return cls(
            position=seed.position,
            mask=get_seed_mask(seed),
            objection=seed.objection if isinstance(seed, AnnotationSeed) else None,
            skips_nodule_check=is_forced(seed) or isinstance(seed, MatchCorrectionSeed),
            is_mask_final=isinstance(seed, MaskCorrectionSeed) and seed.is_separate,
            is_mask_coarse=isinstance(seed, DetectorSeed) and seed.mask is not None,
        )


def measure_seed(scan: Volume, seed: Seed, settings: MeasurementSettings) -> MeasuredSegmentation:
    """Segment and measure the nodule at `seed`, with features. Raise as `segment_seed` does."""
    return add_features(scan, segment_seed(scan, seed, settings), settings)


def segment_seed(scan: Volume, seed: Seed, settings: MeasurementSettings) -> MeasuredSegmentation:
    """Segment and measure the nodule at `seed`, without features, which few candidates need.

    Raise `NotAnalysedError` if `seed` is outside `scan` or on no nodule.
    """
    request = SegmentationRequest.from_seed(seed)
    if not scan.grid.contains(request.position):
        raise NotAnalysedError(make_reason("outside_scan"))
    if request.is_mask_final and request.mask:
        mask = resample_mask_to_scan(request.mask, scan)
        return _measure_size(scan, Segmentation(mask, 0.0, 1.0), settings)
    if (
        request.is_mask_coarse
        and request.mask
        and settings.anatomy
        and (organ := find_enclosing_organ(settings.anatomy, request.mask))
    ):
        raise make_no_nodule_error(organ)
    smoothed = blur_volume(scan, settings.blur_mm)
    result = settings.models.point_segmenter.segment_near(smoothed, request.position)
    if request.objection and not (
        result and result.is_nodule and result.segmentation.presence >= _MIN_CLEAR_PRESENCE
    ):
        raise NotAnalysedError(request.objection)
    if request.mask is not None:
        mask = resample_mask_to_scan(request.mask, scan)
        # The mass detector's mask is coarse, but the segmenter may cover only part of the mass.
        is_trusted = result and result.is_nodule and not request.is_mask_coarse
        min_dice = _MIN_TRUSTED_DICE if is_trusted else _MIN_UNTRUSTED_DICE
        if result is None or result.segmentation.mask.compute_dice(mask) < min_dice:
            result = ScoredSegmentation(Segmentation(mask, confidence=0.0, presence=1.0), 0.0)
    elif request.skips_nodule_check:
        if not result and (fallback := segment_by_threshold(smoothed, request.position)):
            result = ScoredSegmentation(fallback, 0.0)
    elif result and not result.is_nodule:
        result = None
    elif (
        result
        and settings.anatomy
        and (mimic := find_mass_mimic(smoothed, settings.anatomy, result.segmentation.mask))
    ):
        raise make_no_nodule_error(mimic)
    if result is None:
        raise make_no_nodule_error(classify_structure(smoothed, settings.anatomy, request.position))
    return _measure_size(scan, result.segmentation, settings, result.logit)


def measure_segmentation(
    scan: Volume, segmentation: Segmentation, settings: MeasurementSettings, logit: float = 0.0
) -> MeasuredSegmentation:
    """Measure `segmentation`, with features. `logit` is the nodule classifier's for it."""
    return add_features(scan, _measure_size(scan, segmentation, settings, logit), settings)


def _measure_size(
    scan: Volume, segmentation: Segmentation, settings: MeasurementSettings, logit: float = 0.0
) -> MeasuredSegmentation:
    corners = np.rint(scan.grid.to_index(segmentation.mask.grid.compute_corners()))
    return MeasuredSegmentation(
        mask=segmentation.mask,
        measurement=settings.measure(scan, segmentation.mask),
        confidence=round(segmentation.confidence, 3),
        nodule_logit=round(logit, 2),
        cut_off=bool((corners <= 0).any() or (corners >= np.array(scan.grid.shape) - 1).any()),
    )


def add_features(
    scan: Volume, nodule: MeasuredSegmentation, settings: MeasurementSettings
) -> MeasuredSegmentation:
    """Return `nodule` with the features of the unsmoothed `scan`, as the models were trained."""
    features = compute_features(build_feature_window(scan, nodule.mask), settings.features)
    texture_features = settings.models.risk.characteristics_model.texture.features
    smoothed_features: dict[str, float] = {}
    if settings.blur_mm and texture_features:
        window = build_feature_window(blur_volume(scan, settings.blur_mm), nodule.mask)
        smoothed_features = compute_features(window, texture_features)
    return nodule.replace(
        features=features,
        smoothed_features=smoothed_features,
        network_features=settings.models.compute_network_features(scan, nodule.mask),
    )


def resample_mask_to_scan(mask: Volume, scan: Volume) -> Volume:
    """Resample `mask` to the voxels of `scan`. Raise `NotAnalysedError` if it lies outside."""
    box = scan.grid.compute_box(mask.grid.compute_corners(), float(mask.grid.spacing.max()))
    grid = scan.grid.crop(box)
    coverage = mask.resample(grid, fill_value=0.0)
    if not coverage.any():
        raise NotAnalysedError(make_reason("outside_scan"))
    return Volume(coverage >= min(0.5, coverage.max()), grid).crop_to_foreground()


def make_no_nodule_error(structure: Structure) -> NotAnalysedError:
    """Build the error for a seed that lies on `structure` and not on a nodule."""
    return NotAnalysedError(make_reason("no_nodule", structure=structure))
