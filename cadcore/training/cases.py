"""A cohort's rows, and their features as the inference code computes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from cadcore.analysis.nodule_measurement import (
    MeasurementSettings,
    measure_seed,
    measure_segmentation,
    resample_mask_to_scan,
)
from cadcore.anatomy.chest_anatomy import ChestAnatomy, segment_chest
from cadcore.anatomy.lobes import add_structure_distances, get_lobe_mask, locate_nodule
from cadcore.anatomy.lungs import NoLungsError
from cadcore.errors import InputError
from cadcore.features.context import get_density_features, get_patient_features
from cadcore.findings import Location, RiskFactors
from cadcore.imaging.geometry import Point, Volume
from cadcore.imaging.sharpness import compute_matching_blurs
from cadcore.models import Models, load_models
from cadcore.seeds import PointSeed
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation
from cadcore.segmentation.segmenter import Segmentation

ImageLoader = Callable[[Path], Volume]
_MIN_FULL_SCAN_MM = 100


@dataclass(frozen=True)
class Case:
    """One row of a cohort table. `position` is a seed point in patient (LPS) mm."""

    nodule_id: str
    patient_id: str
    image: Path
    position: Point
    label: int | None = None
    factors: RiskFactors = field(default_factory=RiskFactors)
    change: dict[str, float] = field(default_factory=dict)
    # The rest is ground truth for fitting and evaluation, never a model's input.
    mask: Path | None = None
    readers: Path | None = None
    ratings: dict[str, tuple[int, ...]] = field(default_factory=dict)
    n_readers: int | None = None
    contrast: bool | None = None
    reader_diameter_mm: float | None = None

    @property
    def has_enough_readers(self) -> bool:
        """Whether three or more readers annotated the nodule, or their number is unknown."""
        return self.n_readers is None or self.n_readers >= 3

    @property
    def calcified(self) -> bool:
        """At least half of the readers saw calcium. LIDC writes 6 for none."""
        ratings = self.ratings.get("calcification", (6,))
        return bool(np.median(ratings) < 6)


@dataclass(frozen=True)
class CaseFeatures:
    """A case with its measured segmentation, and its lung and change features in `context`."""

    case: Case
    segmentation: MeasuredSegmentation
    context: dict[str, float]
    # The same nodule through each reader's mask, with that reader's ratings.
    by_reader: tuple["CaseFeatures", ...] = ()
    location: Location | None = None

    @cached_property
    def features(self) -> dict[str, float]:
        """Every feature by name."""
        return {
            **self.segmentation.features,
            **self.segmentation.network_features,
            **get_patient_features(self.case.factors),
            **self.context,
        }


@dataclass(frozen=True)
class FeatureExtractor:
    """Segments a case and computes its features. It is picklable, for use in a process pool."""

    load: ImageLoader
    features: Sequence[str]
    model_directory: Path | None = None
    use_masks: bool = False
    reader_features: Sequence[str] = ()
    # The rows are known to be nodules, so none is rejected as a vessel.
    force: bool = True

    def __call__(self, case: Case) -> CaseFeatures:
        scan = self.load(case.image)
        settings = build_measurement_settings(
            scan, load_models(self.model_directory), self.features
        )
        if not self.use_masks:
            segmentation = measure_seed(
                scan, PointSeed(position=case.position, force=self.force), settings
            )
        elif case.mask is None:
            raise InputError("--use-masks needs a `mask` column")
        else:
            segmentation = _measure_given_mask(scan, self.load(case.mask), settings)
        context, location = dict(case.change), None
        if anatomy := settings.anatomy:
            location = add_structure_distances(
                locate_nodule(anatomy, segmentation.measurement.position_mm),
                anatomy,
                scan,
                segmentation.mask,
            )
            context |= get_density_features("lungs", anatomy.measure_density())
            if location.lobe:
                context |= get_density_features(
                    "lobe", anatomy.measure_density(get_lobe_mask(anatomy, location.lobe, {}))
                )
            if case.factors.upper_lobe is None:
                factors = case.factors.replace(upper_lobe=location.upper_lobe)
                case = replace(case, factors=factors)
        by_reader = self._extract_per_reader(
            case, scan, replace(settings, features=self.reader_features)
        )
        return CaseFeatures(case, segmentation, context, tuple(by_reader), location)

    def _extract_per_reader(
        self, case: Case, scan: Volume, settings: MeasurementSettings
    ) -> list[CaseFeatures]:
        if not self.reader_features or case.readers is None:
            return []
        per_reader = []
        for reader_index, mask in enumerate(unpack_reader_masks(self.load(case.readers), case)):
            ratings = {
                name: values[reader_index : reader_index + 1]
                for name, values in case.ratings.items()
            }
            malignancy = ratings.get("malignancy", (3,))[0]
            label = None if malignancy == 3 else int(malignancy > 3)
            if mask.voxels.any():
                segmentation = _measure_given_mask(scan, mask, settings)
                per_reader.append(
                    CaseFeatures(replace(case, ratings=ratings, label=label), segmentation, {})
                )
        return per_reader


# A table often lists several nodules of one scan in a row.
@lru_cache(maxsize=1)
def segment_full_scan(scan: Volume) -> ChestAnatomy | None:
    """Return the chest anatomy, or None if `scan` does not cover the lungs."""
    if min(scan.grid.shape * scan.grid.spacing) < _MIN_FULL_SCAN_MM:
        return None
    try:
        anatomy = segment_chest(scan)
    except NoLungsError:
        return None
    return anatomy if anatomy.is_covered else None


def build_measurement_settings(
    scan: Volume, models: Models, features: Sequence[str]
) -> MeasurementSettings:
    """Return the node's settings for a full scan. A crop is too small to estimate sharpness."""
    anatomy = segment_full_scan(scan)
    return MeasurementSettings(
        models,
        features,
        anatomy,
        compute_matching_blurs([anatomy.sharpness])[0] if anatomy else 0.0,
    )


def unpack_reader_masks(bits: Volume, case: Case) -> list[Volume]:
    """Return one mask for each reader, from a volume in which bit n belongs to reader n."""
    return [
        Volume((bits.voxels >> reader_index) & 1 > 0, bits.grid)
        for reader_index in range(case.n_readers or 0)
    ]


def _measure_given_mask(
    scan: Volume, mask: Volume, settings: MeasurementSettings
) -> MeasuredSegmentation:
    if not mask.voxels.any():
        raise InputError("the mask is empty")
    resampled = resample_mask_to_scan(Volume(mask.voxels > 0, mask.grid).crop_to_foreground(), scan)
    return measure_segmentation(
        scan, Segmentation(resampled, confidence=1.0, presence=1.0), settings
    )
