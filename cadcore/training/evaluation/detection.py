"""FROC: detections against the readers' nodules, on full scans and on crops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from cadcore.analysis.nodule_measurement import segment_seed
from cadcore.base_model import Array
from cadcore.detection.postprocessing import SCORE_THRESHOLDS, segment_candidates
from cadcore.imaging.geometry import Grid, Point, Volume
from cadcore.models import load_models
from cadcore.risk.characteristics import NODULE_TYPES
from cadcore.segmentation.chest_wall import TISSUE_HU
from cadcore.training import statistics
from cadcore.training.cases import Case, ImageLoader, build_measurement_settings
from cadcore.training.rating import get_rated_type_index

MIN_GROUND_TRUTH_MM = 5
FROC_THRESHOLDS = sorted(
    {*special.expit(np.arange(0, 6.1, 0.25)).round(4).tolist(), *SCORE_THRESHOLDS.values()}
)
DEFAULT_THRESHOLD = SCORE_THRESHOLDS["balanced"]
_RESAMPLE_COUNT = 2000


class GroundTruthNodule(NamedTuple):
    """A nodule that the readers annotated, with the score of its detection."""

    # Zero if it was missed.
    score: float
    diameter_mm: float
    # By the readers' median rating of texture.
    type: str


class FalsePositive(NamedTuple):
    """A detection on no reader's nodule."""

    score: float
    position: Point
    diameter_mm: float


@dataclass(frozen=True)
class DetectionEvaluation:
    """The detector's results on one image. `litres` is the lung volume searched."""

    patient_id: str
    is_full_scan: bool
    litres: float
    ground_truth: list[GroundTruthNodule]
    false_positives: list[FalsePositive]


@dataclass(frozen=True)
class DetectionEvaluator:
    """Runs the detector on one image. It is picklable, for use in a process pool."""

    load: ImageLoader
    model_directory: Path | None

    def __call__(self, cases: Sequence[Case]) -> DetectionEvaluation:
        """Evaluate the image of `cases`. A detection on any reader's nodule is not a false positive."""
        scan, models = self.load(cases[0].image), load_models(self.model_directory)
        settings = build_measurement_settings(scan, models, ())
        if settings.anatomy:
            lung = settings.anatomy.aerated_lung
        else:
            shape = tuple(int(length) for length in scan.grid.spacing * scan.grid.shape / 3)
            grid = Grid.from_centre(scan.grid.centre, 3.0, shape)
            lung = Volume(scan.resample(grid) < TISSUE_HU, grid)
        detections = []
        if lung.voxels.any():
            detections = segment_candidates(
                models.detector.detect(scan, lung),
                lambda seed: segment_seed(scan, seed, settings),
                FROC_THRESHOLDS[0],
            )
        annotated = self.load(cases[0].readers) if cases[0].readers else None
        hits = np.array(
            [
                [detection.segmentation.mask.compute_distance(case.position) <= 2 for case in cases]
                for detection in detections
            ],
            bool,
        ).reshape(-1, len(cases))
        scores = np.array([detection.score for detection in detections])
        return DetectionEvaluation(
            patient_id=cases[0].patient_id,
            is_full_scan=settings.anatomy is not None,
            litres=lung.foreground_mm3 / 1e6,
            ground_truth=[
                GroundTruthNodule(
                    float(scores[hits[:, index]].max(initial=0)), diameter, _get_rated_type(case)
                )
                for index, case in enumerate(cases)
                if case.has_enough_readers
                and (diameter := case.reader_diameter_mm or MIN_GROUND_TRUTH_MM)
                >= MIN_GROUND_TRUTH_MM
            ],
            false_positives=[
                FalsePositive(
                    detection.score,
                    detection.seed.position,
                    detection.segmentation.measurement.mean_diameter_mm,
                )
                for detection, hit in zip(detections, hits, strict=True)
                if not hit.any()
                and not (
                    annotated and annotated.crop_around(detection.seed.position, 3).voxels.any()
                )
            ],
        )


def _get_rated_type(case: Case) -> str:
    return NODULE_TYPES[get_rated_type_index(case.ratings.get("texture", (5,)))].replace("_", "-")


_CROP_GROUPS: dict[str, Callable[[GroundTruthNodule], bool]] = {
    "Crops": lambda _: True,
    **{
        f"Crops, {kind}": (lambda nodule, kind=kind: nodule.type == kind)
        for kind in ("solid", "part-solid", "non-solid")
    },
    "Crops, non-solid of 10 mm or more": lambda nodule: (
        nodule.type == "non-solid" and nodule.diameter_mm >= 10
    ),
    "Crops, 5 to 8 mm": lambda nodule: nodule.diameter_mm < 8,
    "Crops, 8 to 15 mm": lambda nodule: 8 <= nodule.diameter_mm < 15,
    "Crops, 15 mm or more": lambda nodule: nodule.diameter_mm >= 15,
}


def compute_detection_metrics(results: Sequence[DetectionEvaluation]) -> dict[str, Any]:
    """Return metrics by group of nodules. The keys are public in figures.json."""
    full_scans, crops = (
        [result for result in results if result.is_full_scan == is_full_scan]
        for is_full_scan in (True, False)
    )
    groups = {"Whole scans": (full_scans, _CROP_GROUPS["Crops"])} | {
        name: (crops, is_in_group) for name, is_in_group in _CROP_GROUPS.items()
    }
    return {
        name: _summarize_group(group, scores, name in ("Whole scans", "Crops"))
        for name, (group, is_in_group) in groups.items()
        if (
            scores := [
                nodule.score
                for result in group
                for nodule in result.ground_truth
                if is_in_group(nodule)
            ]
        )
    }


def _summarize_group(
    results: Sequence[DetectionEvaluation], scores: Sequence[float], is_all: bool
) -> dict[str, Any]:
    nodule_scores = np.array(scores)
    false_positive_scores = np.array(
        [false_positive.score for result in results for false_positive in result.false_positives]
    )
    litres, is_full_scan = sum(result.litres for result in results), results[0].is_full_scan
    denominator = len(results) if is_full_scan else litres
    false_positive_count = (false_positive_scores >= DEFAULT_THRESHOLD).sum()
    return {
        "images": len(results) if is_all else None,
        "nodules": len(nodule_scores),
        "sensitivity": statistics.estimate_proportion(nodule_scores >= DEFAULT_THRESHOLD),
        "false_a_scan": float(false_positive_count / denominator) if is_full_scan else None,
        "false_a_litre": float(false_positive_count / litres) if is_all else None,
        "froc": [
            (
                threshold,
                float((false_positive_scores >= threshold).sum() / denominator),
                float((nodule_scores >= threshold).mean()),
            )
            for threshold in FROC_THRESHOLDS
            if is_all
        ],
    }


def find_threshold(
    results: Sequence[DetectionEvaluation], false_positives_per_scan: float
) -> float:
    """Return the lowest threshold that gives at most `false_positives_per_scan`."""
    scores = sorted(
        (false_positive.score for result in results for false_positive in result.false_positives),
        reverse=True,
    )
    allowed_count = int(false_positives_per_scan * len(results))
    return (
        float(np.nextafter(scores[allowed_count], 1))
        if allowed_count < len(scores)
        else FROC_THRESHOLDS[0]
    )


def compute_operating_point(
    results: Sequence[DetectionEvaluation], thresholds: Sequence[float]
) -> tuple[statistics.Estimate, statistics.Estimate]:
    """Return sensitivity, and false positives per scan with an interval from resampling patients.

    `thresholds` holds one threshold for each of `results`.
    """
    pairs = list(zip(results, thresholds, strict=True))
    sensitivity = statistics.estimate_proportion(
        np.array(
            [
                nodule.score >= threshold
                for result, threshold in pairs
                for nodule in result.ground_truth
            ]
        )
    )
    assert sensitivity is not None
    _, patients = np.unique([result.patient_id for result in results], return_inverse=True)
    false_positive_counts: Array = np.bincount(
        patients,
        [
            sum(detection.score >= threshold for detection in result.false_positives)
            for result, threshold in pairs
        ],
    )
    resamples = np.random.default_rng(0).integers(
        len(false_positive_counts), size=(_RESAMPLE_COUNT, len(false_positive_counts))
    )
    low, high = np.percentile(
        false_positive_counts[resamples].sum(1) / np.bincount(patients)[resamples].sum(1),
        (2.5, 97.5),
    )
    return sensitivity, statistics.Estimate(
        float(false_positive_counts.sum() / len(results)), float(low), float(high)
    )
