"""Segmentation of a nodule from a seed point, and rejection of seeds on vessels or the chest wall."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, special

from cadcore.base_model import Array
from cadcore.findings import MIN_RELIABLE_CONFIDENCE
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.cavities import fill_cavity, find_cavity_near
from cadcore.segmentation.inference import Network
from cadcore.segmentation.preprocessing import (
    build_network_input,
    compute_classifier_width,
    make_view_grid,
    measure_extent,
)
from cadcore.segmentation.segmenter import MAX_SEED_DISTANCE_MM, Segmentation, Segmenter

# A segmentation is taken for a vessel or wall if the mean logit of both networks is below this.
MIN_NODULE_LOGIT = 1.5
_GGO_EDGE_HU = 150
_THRESHOLD_RADIUS_MM = 6.0
_MIN_CONTRAST_HU = 110
_MAX_GGO_HU = -350
_MIN_GGO_CONFIDENCE = 0.78
_MIN_GGO_CONTRAST_HU = 150


class NoduleClassifier:
    """A network that classifies a segmented structure: as a nodule and no vessel, or as cancer."""

    def __init__(self, path: Path) -> None:
        self._network = Network(path)
        self.identity, self.settings = self._network.identity, self._network.settings

    def predict_logit(self, scan: Volume, mask: Volume) -> float:
        """Return the calibrated logit for `mask`, averaged over test-time augmentations."""
        grid = make_view_grid(mask.centroid, compute_classifier_width(measure_extent(mask)))
        view = build_network_input(scan, grid, self.settings.hu_range)
        batch = np.stack((view, view[:, ::-1, ::-1, ::-1], view.swapaxes(2, 3)[:, :, ::-1]))
        return self.settings.calibrate_logit(float(self._network.run_batch(batch)[0].mean()))


@dataclass(frozen=True)
class ScoredSegmentation:
    """A segmentation and the logit that it is a nodule."""

    segmentation: Segmentation
    logit: float

    @property
    def is_nodule(self) -> bool:
        """Whether the logit reaches `MIN_NODULE_LOGIT`."""
        return self.logit >= MIN_NODULE_LOGIT


@dataclass(frozen=True)
class PointSegmenter:
    """The segmenter, followed by the nodule classifier."""

    segmenter: Segmenter
    classifier: NoduleClassifier

    def segment_at(self, scan: Volume, seed: ArrayLike) -> ScoredSegmentation | None:
        """Segment the whole nodule at `seed`, including any cavity and any ground glass around a core."""
        initial = self._segment_and_score(scan, seed)
        return (
            self._segment_with_cavity(scan, seed, initial)
            or self._segment_with_ggo(scan, seed, initial)
            or initial
        )

    def _segment_with_cavity(
        self, scan: Volume, seed: ArrayLike, initial: ScoredSegmentation | None
    ) -> ScoredSegmentation | None:
        air = find_cavity_near(scan, seed)
        if air is None or (
            initial
            and initial.is_nodule
            and air.compute_overlap_fraction(initial.segmentation.mask) > 0.9
        ):
            return None
        result = self._segment_and_score(fill_cavity(scan, air), air.centroid)
        if (
            result
            and result.is_nodule
            and air.compute_overlap_fraction(result.segmentation.mask) > 0.8
        ):
            return (
                result
                if result.segmentation.mask.compute_distance(seed) <= MAX_SEED_DISTANCE_MM
                else None
            )
        return None

    def _segment_with_ggo(
        self, scan: Volume, seed: ArrayLike, initial: ScoredSegmentation | None
    ) -> ScoredSegmentation | None:
        """Segment again with the core suppressed, because a dense core hides faint ground glass."""
        # The segmenter may return nothing if the core and the whole nodule are equally likely.
        first = initial.segmentation if initial else segment_by_threshold(scan, seed)
        if first is None or (initial and not initial.is_nodule):
            return None
        core = first.mask
        ggo_hu, lung_hu = _measure_surrounding_hu(scan, core)
        is_poor = first.confidence < MIN_RELIABLE_CONFIDENCE
        core_hu = scan.crop_around(core.grid.compute_corners(), 0).voxels[core.voxels]
        if initial and is_poor and core_hu.max() > -100:
            # The first mask may already include some of the ground glass.
            ggo_hu = max(ggo_hu, float(np.percentile(core_hu, 40)))
        if not lung_hu + _MIN_GGO_CONTRAST_HU < ggo_hu < _MAX_GGO_HU:
            return None
        crop = scan.crop_around(core.grid.compute_corners(), 35.0)
        dilated_core = ndimage.binary_dilation(core.resample_mask(crop.grid), iterations=2)
        suppressed = Volume(
            np.where(dilated_core, np.minimum(crop.voxels, ggo_hu + 40), crop.voxels), crop.grid
        )
        extended = self.segmenter.segment(suppressed, core.centroid)
        if (
            extended is None
            or extended.confidence < _MIN_GGO_CONFIDENCE
            or core.compute_overlap_fraction(extended.mask) < 0.85
        ):
            return None
        # The blur around a solid nodule fades, whereas ground glass keeps its density up to an edge.
        added_hu = crop.voxels[
            extended.mask.resample_mask(crop.grid) & ~core.resample_mask(crop.grid)
        ]
        is_larger = extended.mask.foreground_mm3 > (1.2 if is_poor else 2.5) * core.foreground_mm3
        if (
            is_larger
            and np.percentile(added_hu, 35)
            > _measure_surrounding_hu(scan, extended.mask)[0] + _GGO_EDGE_HU
        ):
            return (
                ScoredSegmentation(extended, initial.logit)
                if initial
                else self._score_segmentation(scan, extended)
            )
        return None

    def segment_near(self, scan: Volume, seed: ArrayLike) -> ScoredSegmentation | None:
        """Segment at `seed` and, if that gives no nodule, retry from the densest point nearby."""
        result = self.segment_at(scan, seed)
        if result and result.is_nodule:
            return result
        densest = find_densest_point(scan, seed, MAX_SEED_DISTANCE_MM - 1)
        seed_hu, densest_hu = (
            scan.crop_around(point, 0).voxels.mean() for point in (seed, densest)
        )
        retried = (
            self._segment_and_score(scan, densest)
            if densest_hu > seed_hu + _MIN_CONTRAST_HU
            else None
        )
        if retried and (result is None or retried.logit > result.logit):
            return (
                retried
                if retried.segmentation.mask.compute_distance(seed) <= MAX_SEED_DISTANCE_MM
                else result
            )
        return result

    def _segment_and_score(self, scan: Volume, seed: ArrayLike) -> ScoredSegmentation | None:
        segmentation = self.segmenter.segment(scan, seed)
        return self._score_segmentation(scan, segmentation) if segmentation else None

    def _score_segmentation(self, scan: Volume, segmentation: Segmentation) -> ScoredSegmentation:
        presence_logit = special.logit(min(segmentation.presence, 1 - 1e-5))
        return ScoredSegmentation(
            segmentation,
            float(presence_logit + self.classifier.predict_logit(scan, segmentation.mask)) / 2,
        )


def _measure_surrounding_hu(scan: Volume, mask: Volume) -> tuple[float, float]:
    """Return the attenuation just outside `mask` and that of the lung further out, on its own slices."""
    crop = scan.crop_around(mask.grid.compute_corners(), 12.0)
    inside = mask.resample_mask(crop.grid)
    areas = inside.sum(axis=(1, 2))
    large_slices = areas >= 0.5 * areas.max()
    distance = ndimage.distance_transform_edt(~inside[large_slices], (100, *crop.grid.spacing[1:]))
    hu = crop.voxels[large_slices]
    halo, far = hu[(distance > 1.2) & (distance <= 2.6)], hu[(distance > 8) & (hu < _MAX_GGO_HU)]
    return (
        (float(np.percentile(halo, 40)), float(np.median(far)))
        if halo.size and far.size
        else (0, 0)
    )


def find_densest_point(scan: Volume, centre: ArrayLike, radius_mm: float) -> Array:
    """Return the position of the highest smoothed attenuation within `radius_mm` of `centre`."""
    crop = scan.crop_around(centre, radius_mm + 2)
    smoothed = ndimage.gaussian_filter(crop.voxels.astype(np.float32), 1 / crop.grid.spacing)
    positions = crop.grid.compute_positions().reshape(-1, 3)
    excess_mm = np.maximum(np.linalg.norm(positions - centre, axis=1) - radius_mm, 0)
    return np.asarray(positions[(smoothed.ravel() - 1000 * excess_mm).argmax()])


def segment_by_threshold(scan: Volume, seed: ArrayLike) -> Segmentation | None:
    """Segment by threshold within 6 mm of the peak near `seed`, as a fallback for the network."""
    peak, crop = (
        find_densest_point(scan, seed, MAX_SEED_DISTANCE_MM - 1),
        scan.crop_around(seed, _THRESHOLD_RADIUS_MM + 4),
    )
    hu = ndimage.gaussian_filter(
        np.clip(crop.voxels, -1024, 100).astype(np.float32), 0.6 / crop.grid.spacing
    )
    peak_hu, lung_hu = hu[crop.grid.find_nearest_index(peak)], min(np.percentile(hu, 15), -700)
    if peak_hu - lung_hu < _MIN_CONTRAST_HU:
        return None
    in_radius = (
        np.linalg.norm(crop.grid.compute_positions() - peak, axis=-1) <= _THRESHOLD_RADIUS_MM
    )
    labels, _ = ndimage.label(in_radius & (hu > (peak_hu + lung_hu) / 2))
    mask = Volume(labels == labels[crop.grid.find_nearest_index(peak)], crop.grid)
    return Segmentation(mask.crop_to_foreground(), confidence=0.0, presence=0.0)
