"""Segments the match of a nodule at its position in another scan."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.findings import MIN_RELIABLE_CONFIDENCE
from cadcore.imaging.geometry import Grid, Volume, compute_sphere_diameter
from cadcore.segmentation.point_segmenter import (
    MIN_NODULE_LOGIT,
    PointSegmenter,
    ScoredSegmentation,
)
from cadcore.tracking.template_matching import (
    CERTAIN_MATCH_CORRELATION,
    MIN_MATCH_CORRELATION,
    TemplateMatch,
    match_template,
)

_MAX_PEAK_COUNT = 4
# With this Dice overlap with the expected mask, no further start point is tried.
_UNCHANGED_DICE = 0.6


def find_matching_nodule(
    source: Volume,
    nodule: ScoredSegmentation,
    target: Volume,
    transform: Callable[[Array], Array],
    segmenter: PointSegmenter,
) -> tuple[TemplateMatch, ScoredSegmentation | None, bool]:
    """Find `nodule` of `source` in `target`, to which `transform` maps positions.

    Return the template match, the matching segmentation if there is one, and whether the
    position is ambiguous, in which case the nodule must not be called absent.
    """
    mask = nodule.segmentation.mask
    match = match_template(source, mask, target, transform)
    registered_position = transform(mask.centroid)
    if match.confidence < CERTAIN_MATCH_CORRELATION and target.grid.contains(registered_position):
        # A nodule that has grown covers the markings by which its position is matched.
        grown = segmenter.segment_at(target, registered_position)
        if grown and grown.is_nodule:
            excluded = grown.segmentation.mask.translate(mask.centroid - registered_position)
            match = max(
                match,
                match_template(source, mask, target, transform, excluded),
                key=lambda option: option.confidence,
            )
    if match.confidence < MIN_MATCH_CORRELATION or not target.grid.contains(match.position):
        return match, None, True
    expected = mask.translate(match.position - mask.centroid)
    candidates: list[ScoredSegmentation] = []
    for start in _iter_start_points(target, expected):
        is_already_segmented = any(
            candidate.segmentation.mask.compute_dice(expected) > 0.3
            and candidate.segmentation.mask.compute_distance(start) == 0
            for candidate in candidates
        )
        if not is_already_segmented and (segmented := segmenter.segment_at(target, start)):
            candidates.append(segmented)
            if (
                _is_match(nodule, expected, segmented)
                and segmented.segmentation.mask.compute_dice(expected) >= _UNCHANGED_DICE
            ):
                break
    accepted = [segmented for segmented in candidates if _is_match(nodule, expected, segmented)]
    is_ambiguous = any(
        segmented.is_nodule
        and segmented.segmentation.confidence >= MIN_RELIABLE_CONFIDENCE
        and segmented.segmentation.mask.compute_distance(match.position) <= 3
        for segmented in candidates
    )
    return (
        match,
        max(
            accepted,
            key=lambda segmented: segmented.segmentation.mask.compute_dice(expected),
            default=None,
        ),
        is_ambiguous,
    )


def _iter_start_points(target: Volume, expected: Volume) -> Iterator[Array]:
    """Yield the centroid, the density peaks, and two off-centre points for ground glass around a core."""
    centre, radius = expected.centroid, (3 * expected.foreground_mm3 / (4 * np.pi)) ** (1 / 3)
    yield centre
    step = max(1.0, radius / 12)
    grid = Grid.from_centre(centre, step, (2 * int((radius + 8) / step) + 1,) * 3)
    hu = np.clip(target.crop_around(grid.compute_corners(), 3.0).resample(grid), -1000, 100)
    blobs = ndimage.gaussian_filter(hu, 1.2) - ndimage.gaussian_filter(hu, 3.0)
    within = ndimage.binary_dilation(expected.resample(grid, fill_value=0.0) > 0.1, iterations=2)
    peaks = np.argwhere(within & (blobs == ndimage.maximum_filter(blobs, 5)) & (blobs > 50))
    yield from grid.to_position(peaks[np.argsort(-blobs[tuple(peaks.T)])[:_MAX_PEAK_COUNT]])
    if radius > 4:
        yield from centre + 0.65 * radius * np.array([(1, 0, 0), (-1, 0, 0)])


def _is_match(nodule: ScoredSegmentation, expected: Volume, candidate: ScoredSegmentation) -> bool:
    mask = candidate.segmentation.mask
    diameter = compute_sphere_diameter(max(expected.foreground_mm3, mask.foreground_mm3))
    is_centred = np.linalg.norm(mask.centroid - expected.centroid) <= max(3.0, 0.4 * diameter)
    if is_centred and abs(np.log(mask.foreground_mm3 / expected.foreground_mm3)) < np.log(2):
        # A candidate may score as low as the nodule itself, but only if it has a similar size.
        min_confidence = min(MIN_RELIABLE_CONFIDENCE, nodule.segmentation.confidence - 0.1)
        return candidate.segmentation.confidence >= min_confidence and candidate.logit >= min(
            MIN_NODULE_LOGIT - 1, nodule.logit - 3
        )
    overlaps = (
        max(mask.compute_overlap_fraction(expected), expected.compute_overlap_fraction(mask)) >= 0.3
    )
    # An off-centre candidate needs a margin above the classifier's threshold.
    is_nodule = candidate.logit >= MIN_NODULE_LOGIT + (0 if is_centred else 1)
    return bool(
        (is_centred or overlaps)
        and is_nodule
        and candidate.segmentation.confidence >= MIN_RELIABLE_CONFIDENCE
    )
