"""Hard negatives: candidates on no reader's nodule, generated as at inference."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.detection.detector import CandidateGenerator, compute_search_region
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.training.detector.dataset import AnnotatedScan
from cadcore.training.detector.samples import SourcePoints
from cadcore.training.segmenter.samples import SegmentedCase

# Even empty lung has faint peaks, by the thousand, and they would outnumber the hard negatives.
NEGATIVES_PER_SCAN = 200
NEGATIVES_PER_CROP = 1
_MAX_NEGATIVES_PER_SOURCE = 2 * NEGATIVES_PER_SCAN
_MASK_MARGIN_MM = 5.0


def _iter_nodule_free_regions(
    nodules: Sequence[SegmentedCase], scans: Sequence[AnnotatedScan]
) -> Iterator[tuple[Volume, Volume]]:
    """Yield each of the sampler's sources, with a mask of where it certainly has no nodule."""
    for crop in nodules:
        distance = ndimage.distance_transform_edt(~crop.any_nodule, crop.scan.grid.spacing)
        yield crop.scan, Volume(distance > _MASK_MARGIN_MM, crop.scan.grid)
    for annotated_scan in scans:
        region = compute_search_region(annotated_scan.lung)
        yield (
            annotated_scan.scan,
            Volume(region.voxels & ~annotated_scan.annotated.voxels, region.grid),
        )


def mine_hard_negatives(
    generator: CandidateGenerator, nodules: Sequence[SegmentedCase], scans: Sequence[AnnotatedScan]
) -> tuple[SourcePoints, Array]:
    """Return the highest-scoring false positives, and their sampling weights."""
    candidates = (
        (logit, source, position)
        for source, (scan, region) in enumerate(_iter_nodule_free_regions(nodules, scans))
        if region.voxels.any()
        for logit, position in islice(
            generator.generate_candidates(scan, region), _MAX_NEGATIVES_PER_SOURCE
        )
    )
    max_count = NEGATIVES_PER_SCAN * len(scans) + NEGATIVES_PER_CROP * len(nodules)
    if not (hardest := heapq.nlargest(max_count, candidates, key=lambda candidate: candidate[0])):
        raise InputError(
            "the candidate generator gave no false positive to train on; add nodules or raise --steps"
        )
    logits, sources, positions = map(np.array, zip(*hardest, strict=True))
    return SourcePoints(sources, positions), np.exp(np.minimum(logits, 0) / 1.5)
