"""Matches a nodule of one scan in another, and decides whether it is present there."""

from collections.abc import Callable

from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_segmentation
from cadcore.base_model import Array, FrozenModel
from cadcore.findings import Presence
from cadcore.imaging.geometry import Point, Volume
from cadcore.imaging.sharpness import blur_volume
from cadcore.reasons import Reason, make_reason
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation
from cadcore.segmentation.point_segmenter import ScoredSegmentation
from cadcore.segmentation.segmenter import Segmentation
from cadcore.tracking.nodule_matching import find_matching_nodule
from cadcore.tracking.template_matching import CERTAIN_MATCH_CORRELATION, MIN_MATCH_CORRELATION

_MAX_ABSENT_RESIDUAL_DENSITY = 0.4


class MatchResult(FrozenModel):
    """What a scan shows at the position of another scan's nodule."""

    presence: Presence
    position: Point
    confidence: float
    # Why `presence` is unknown.
    reason: Reason | None = None
    segmentation: MeasuredSegmentation | None = None


def match_nodule(
    source: Volume,
    nodule: MeasuredSegmentation,
    target: Volume,
    transform: Callable[[Array], Array],
    settings: MeasurementSettings,
) -> MatchResult:
    """Find `nodule` of the smoothed `source` in `target`, to which `transform` maps positions.

    The nodule is absent only if its position is certain and empty. `settings` are the target's.
    """
    scored = ScoredSegmentation(
        Segmentation(nodule.mask, nodule.confidence, 1.0), nodule.nodule_logit
    )
    smoothed = blur_volume(target, settings.blur_mm)
    template_match, matched, is_ambiguous = find_matching_nodule(
        source, scored, smoothed, transform, settings.models.point_segmenter
    )
    position, confidence = template_match.position, template_match.confidence
    unknown = MatchResult(presence="unknown", position=position, confidence=confidence)
    if not target.grid.contains(position):
        return unknown.replace(reason=make_reason("place_not_covered"))
    if confidence < MIN_MATCH_CORRELATION:
        return unknown.replace(reason=make_reason("place_not_found"))
    if matched:
        segmentation = measure_segmentation(target, matched.segmentation, settings, matched.logit)
        return MatchResult(
            presence="present",
            position=segmentation.measurement.position_mm,
            confidence=confidence,
            segmentation=segmentation,
        )
    # Partial volume can hide a nodule that is thinner than a slice.
    is_resolvable = nodule.measurement.mean_diameter_mm >= target.grid.spacing[0]
    is_empty = template_match.residual_density < _MAX_ABSENT_RESIDUAL_DENSITY and not is_ambiguous
    if confidence >= CERTAIN_MATCH_CORRELATION and is_empty and is_resolvable:
        return unknown.replace(presence="absent")
    return unknown.replace(reason=make_reason("not_ruled_out"))
