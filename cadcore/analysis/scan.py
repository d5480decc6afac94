"""One CT with its seeds, and the cached stages that run on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from numpy.typing import ArrayLike

from cadcore.analysis.cache import StageCache
from cadcore.analysis.comparison import MatchResult, match_nodule
from cadcore.analysis.nodule_measurement import (
    MeasurementSettings,
    SegmentationRequest,
    add_features,
    segment_seed,
)
from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.base_model import Array, FrozenModel
from cadcore.detection.detector import DetectionResult
from cadcore.errors import InputError
from cadcore.findings import Acquisition, Lobe
from cadcore.imaging.geometry import Volume, as_point
from cadcore.imaging.patches import find_nearest_patch
from cadcore.imaging.sharpness import blur_volume, compute_matching_blurs
from cadcore.models import Models
from cadcore.parallel import map_parallel
from cadcore.reasons import NotAnalysedError, Reason, get_error_reason, make_reason
from cadcore.seeds import Seed
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation
from cadcore.tracking.registration import Alignment, register_lungs


class _SeedResult(FrozenModel):
    """A rejection is cached too, since it takes as long as a segmentation."""

    outcome: MeasuredSegmentation | Reason


@dataclass(eq=False)
class Scan:
    """One CT as the measurement stage reads it. Its methods cache their results in `cache`."""

    study_uid: str
    acquired: datetime | None
    # Changes whenever the pixels do.
    fingerprint: str
    anatomy: ChestAnatomy
    # The complete volume or, once that is purged, the patches retained around its nodules.
    pixels: Sequence[Volume]
    models: Models
    is_complete: bool = True
    seeds: Sequence[Seed] = ()
    lobes: Mapping[Lobe, Volume] = field(default_factory=dict)
    cache: StageCache = field(default_factory=StageCache)
    acquisition: Acquisition | None = None
    # Set once the detector has run. A purged scan has the result that was retained.
    detection_result: DetectionResult | None = None
    blur_mm: float = field(init=False)

    def __post_init__(self) -> None:
        match_sharpness([self])

    @property
    def settings(self) -> MeasurementSettings:
        """The settings with which nodules are measured on this scan."""
        return MeasurementSettings(
            self.models, self.models.risk.features, self.anatomy, self.blur_mm
        )

    def get_volume_at(self, position: ArrayLike) -> Volume | None:
        """Return the complete volume or the patch that covers `position`, if there is one."""
        if not self.is_complete:
            return find_nearest_patch(self.pixels, position)
        return self.pixels[0] if self.pixels[0].grid.contains(position) else None

    def segment_seed(self, seed: Seed) -> MeasuredSegmentation:
        """Segment and measure the nodule at `seed`, without features."""
        return self._run_seed_stage(
            seed, "segmentation", lambda volume: segment_seed(volume, seed, self.settings)
        )

    def measure_seed(self, seed: Seed) -> MeasuredSegmentation:
        """Segment and measure the nodule at `seed`, with features."""
        return self._run_seed_stage(
            seed,
            "features",
            lambda volume: add_features(volume, self.segment_seed(seed), self.settings),
        )

    def measure_seeds(self, seeds: Sequence[Seed]) -> list[MeasuredSegmentation | InputError]:
        """Run `measure_seed` in parallel, and return the result or the error of each seed."""

        def try_measure_seed(seed: Seed) -> MeasuredSegmentation | InputError:
            try:
                return self.measure_seed(seed)
            except InputError as error:
                return error

        return map_parallel(try_measure_seed, seeds)

    def align_with(self, prior: "Scan") -> Alignment:
        """Register the lungs of this scan to those of `prior`."""
        return self.cache.get_or_compute(
            Alignment,
            lambda: register_lungs(self.anatomy, prior.anatomy),
            self.fingerprint,
            prior.fingerprint,
        )

    def detect_candidates(self) -> DetectionResult:
        """Run the detector. Raise `NotAnalysedError` if the images were purged before it ran."""

        def run_detector() -> DetectionResult:
            if not self.is_complete:
                raise NotAnalysedError(make_reason("images_purged"))
            return self.models.detector.detect(self.pixels[0], self.anatomy.aerated_lung)

        if self.detection_result is None:
            self.detection_result = self.cache.get_or_compute(
                DetectionResult, run_detector, self.fingerprint, self.models.detector.identity
            )
        return self.detection_result

    def match_in_prior(self, prior: "Scan", nodule: MeasuredSegmentation) -> MatchResult:
        """Find `nodule`, which is of this scan, in `prior`."""
        return self._match_nodule(self, nodule, prior, prior)

    def match_from_prior(self, nodule: MeasuredSegmentation, prior: "Scan") -> MatchResult:
        """Find `nodule`, which is of `prior`, in this scan."""
        return self._match_nodule(prior, nodule, self, prior)

    @property
    def _cache_inputs(self) -> tuple[object, ...]:
        return self.fingerprint, self.blur_mm, self.models.identity

    def _run_seed_stage(
        self, seed: Seed, stage: str, run_stage: Callable[[Volume], MeasuredSegmentation]
    ) -> MeasuredSegmentation:
        def compute_result() -> _SeedResult:
            volume = self.get_volume_at(seed.position)
            if volume is None and self.anatomy.coarse.grid.contains(seed.position):
                raise NotAnalysedError(make_reason("images_purged"))
            try:
                return _SeedResult(outcome=run_stage(volume or self.anatomy.coarse))
            except NotAnalysedError as error:
                # A rejection on a patch is not cached: the complete volume might give a nodule.
                if not self.is_complete:
                    raise
                return _SeedResult(outcome=error.reason)

        seed_key = SegmentationRequest.from_seed(seed).model_dump_json()
        outcome = self.cache.get_or_compute(
            _SeedResult, compute_result, *self._cache_inputs, stage, seed_key
        ).outcome
        if isinstance(outcome, Reason):
            raise NotAnalysedError(outcome)
        return outcome

    def _match_nodule(
        self, source: "Scan", nodule: MeasuredSegmentation, target: "Scan", prior: "Scan"
    ) -> MatchResult:
        position = nodule.measurement.position_mm

        def compute_match() -> MatchResult:
            transform = self._get_transform(prior, target)
            target_position = transform(position)
            source_volume = source.get_volume_at(position)
            target_volume = target.get_volume_at(target_position)
            if target_volume is None and not target.anatomy.coarse.grid.contains(target_position):
                target_volume = target.anatomy.coarse
            if source_volume is None or target_volume is None:
                raise NotAnalysedError(make_reason("other_images_purged"))
            smoothed = blur_volume(source_volume, source.blur_mm)
            return match_nodule(smoothed, nodule, target_volume, transform, target.settings)

        nodule_key = target is prior, position, nodule.measurement.volume_mm3
        try:
            return self.cache.get_or_compute(
                MatchResult,
                compute_match,
                *source._cache_inputs,
                *target._cache_inputs,
                *nodule_key,
            )
        except InputError as error:
            return MatchResult(
                presence="unknown",
                position=as_point(self._get_transform(prior, target)(position)),
                confidence=0,
                reason=get_error_reason(error),
            )

    def _get_transform(self, prior: "Scan", target: "Scan") -> Callable[[ArrayLike], Array]:
        alignment = self.align_with(prior)
        return alignment.to_prior if target is prior else alignment.to_current


def match_sharpness(scans: Sequence[Scan]) -> None:
    """Set `blur_mm` of each of `scans`, so that all are compared at the same sharpness."""
    blurs_mm = compute_matching_blurs([scan.anatomy.sharpness for scan in scans])
    for scan, blur_mm in zip(scans, blurs_mm, strict=True):
        scan.blur_mm = blur_mm
