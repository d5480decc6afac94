"""Dice and size error of the segmenter against the readers' consensus."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, stats

from cadcore.base_model import Array
from cadcore.findings import MIN_RELIABLE_CONFIDENCE
from cadcore.imaging.geometry import Volume, compute_sphere_diameter
from cadcore.models import load_models
from cadcore.risk.characteristics import NODULE_TYPES
from cadcore.segmentation.calipers import measure_calipers, measure_calipers_in_plane
from cadcore.training.cases import Case, ImageLoader, unpack_reader_masks
from cadcore.training.evaluation.risk import SIZE_GROUPS, SLICE_GROUPS
from cadcore.training.rating import get_rated_type_index

SEED_POINT_COUNT = 3


@dataclass(frozen=True)
class SegmentationEvaluation:
    """The segmenter's results on one nodule."""

    case: Case
    diameter_mm: float
    slice_mm: float
    # One for each seed point. Where no nodule was found, all three are zero.
    dice: Array
    volume_ratio: Array
    confidence: Array
    # Each reader against the consensus of the others: Dice and volume ratio.
    readers: list[tuple[float, float]]
    # For each seed point, the mean diameter minus the readers' axial mean. NaN with no mask.
    diameter_error_mm: Array


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of two boolean masks."""
    return float(2 * (first & second).sum() / max(1, first.sum() + second.sum()))


def sample_seed_points(mask: Volume, seed: str) -> Array:
    """Sample SEED_POINT_COUNT points from the deeper half of the nodule's voxels."""
    depth = ndimage.distance_transform_edt(np.pad(mask.voxels, 1), mask.grid.spacing)[
        1:-1, 1:-1, 1:-1
    ]
    inner = np.argwhere(depth >= np.median(depth[mask.voxels]))
    rng = np.random.default_rng(zlib.crc32(seed.encode()))
    return mask.grid.to_position(
        rng.choice(inner, SEED_POINT_COUNT)
        + rng.uniform(-0.5, 0.5, (SEED_POINT_COUNT, 3)) * (0, 1, 1)
    )


@dataclass(frozen=True)
class SegmentationEvaluator:
    """Segments one nodule from several seed points. It is picklable, for use in a process pool."""

    load: ImageLoader
    model_directory: Path | None

    def __call__(self, case: Case) -> SegmentationEvaluation:
        assert case.mask is not None
        scan = self.load(case.image)
        truth = Volume(self.load(case.mask).voxels > 0, scan.grid)
        reader_masks = unpack_reader_masks(self.load(case.readers), case) if case.readers else []
        axial = [
            measure_calipers_in_plane(mask.crop_to_foreground(), 0)
            for mask in reader_masks or [truth]
            if mask.voxels.any()
        ]
        readers_mm = np.mean([(calipers.long_mm + calipers.short_mm) / 2 for calipers in axial])
        results = []
        for seed_point in sample_seed_points(truth.crop_to_foreground(), case.nodule_id):
            result = load_models(self.model_directory).point_segmenter.segment_near(
                scan, seed_point
            )
            if result is None or not result.is_nodule:
                results.append((0.0, 0.0, 0.0, np.nan))
                continue
            mask = result.segmentation.mask.resample_mask(scan.grid)
            calipers = measure_calipers(result.segmentation.mask)
            error = (calipers.long_mm + calipers.short_mm) / 2 - readers_mm
            ratio = mask.sum() / truth.voxels.sum()
            results.append(
                (compute_dice(mask, truth.voxels), ratio, result.segmentation.confidence, error)
            )
        masks = [mask.voxels for mask in reader_masks]
        readers = []
        if len(masks) > 1:
            for reader_mask in masks:
                consensus = 2 * (np.sum(masks, axis=0) - reader_mask) >= len(masks) - 1
                ratio = reader_mask.sum() / max(1, consensus.sum())
                readers.append((compute_dice(reader_mask, consensus), ratio))
        scores, ratios, confidences, errors = np.transpose(results)
        diameter = compute_sphere_diameter(truth.foreground_mm3)
        return SegmentationEvaluation(
            case,
            diameter,
            float(scan.grid.spacing[0]),
            scores,
            ratios,
            confidences,
            readers,
            errors,
        )


def compute_segmentation_metrics(
    evaluations: Sequence[SegmentationEvaluation],
) -> dict[str, Any] | None:
    """Return metrics by group, or None under three nodules. The keys are public in figures.json."""
    if len(evaluations) < 3:
        return None
    groups: dict[str, list[SegmentationEvaluation]] = {"all": list(evaluations)}
    for index, nodule_type in reversed(list(enumerate(NODULE_TYPES))):
        rated = (evaluation for evaluation in evaluations if "texture" in evaluation.case.ratings)
        groups[nodule_type.replace("_", "-")] = [
            evaluation
            for evaluation in rated
            if get_rated_type_index(evaluation.case.ratings["texture"]) == index
        ]
    groups |= {
        name: [evaluation for evaluation in evaluations if low <= evaluation.diameter_mm < high]
        for name, (low, high) in SIZE_GROUPS.items()
    }
    groups |= {
        name: [evaluation for evaluation in evaluations if low <= evaluation.slice_mm < high]
        for name, (low, high) in SLICE_GROUPS.items()
    }
    scores, confidence = (
        np.concatenate([getattr(evaluation, name) for evaluation in evaluations])
        for name in ("dice", "confidence")
    )
    bins = {
        f"under {MIN_RELIABLE_CONFIDENCE}": (0.01, MIN_RELIABLE_CONFIDENCE),
        f"{MIN_RELIABLE_CONFIDENCE} to 0.85": (MIN_RELIABLE_CONFIDENCE, 0.85),
        "0.85 or more": (0.85, 2),
    }
    return {
        "groups": {name: _summarize_group(group) for name, group in groups.items() if group},
        "clicks_without_outline": float((confidence == 0).mean()),
        "confidence_rank_correlation": float(stats.spearmanr(confidence, scores).statistic),
        "by_confidence": {
            name: {
                "clicks": int(in_bin.sum()),
                "confidence": float(confidence[in_bin].mean()),
                "dice": float(scores[in_bin].mean()),
            }
            for name, (low, high) in bins.items()
            if (in_bin := (confidence >= low) & (confidence < high)).any()
        },
    }


def _summarize_group(evaluations: Sequence[SegmentationEvaluation]) -> dict[str, Any]:
    scores = np.array([evaluation.dice for evaluation in evaluations])
    ratios = np.array([evaluation.volume_ratio for evaluation in evaluations])
    readers = np.array([pair for evaluation in evaluations for pair in evaluation.readers])
    return {
        "nodules": len(evaluations),
        "dice": float(scores.mean()),
        "share_below_half": float((scores.mean(axis=1) < 0.5).mean()),
        "diameter_within_1_mm": float(
            (np.abs([evaluation.diameter_error_mm for evaluation in evaluations]) <= 1).mean()
        ),
        "volume_error": float(np.median(np.abs(ratios - 1))),
        "spread_between_clicks": float(
            np.median(np.ptp(ratios, axis=1) / np.maximum(ratios.mean(axis=1), 1e-9))
        ),
        "readers_dice": float(readers[:, 0].mean()) if readers.size else None,
        "readers_volume_error": float(np.median(np.abs(readers[:, 1] - 1)))
        if readers.size
        else None,
    }
