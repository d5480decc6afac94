"""The network that segments a nodule from one seed point."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, special

from cadcore.base_model import Array
from cadcore.imaging.geometry import IN_PLANE_STRUCTURE, Grid, Volume
from cadcore.segmentation.inference import Network
from cadcore.segmentation.preprocessing import (
    INITIAL_WIDTH_MM,
    build_network_input,
    compute_segmenter_width,
    make_view_grid,
    measure_extent,
)

# How far outside a nodule a seed may lie: 2 mm, plus the segmentation error.
MAX_SEED_DISTANCE_MM = 3.0
# Below these three thresholds, nearly every segmentation was of a vessel or of normal lung.
_MIN_PRESENCE = 0.5
_MIN_CONFIDENCE = 0.5
_MIN_MICRONODULE_CONFIDENCE = 0.6
_MICRONODULE_MM3 = 50
_MAX_MASS_MM3 = 400_000
_MASS_WIDTHS_MM = (64.0, 120.0)
_MAX_PASS_COUNT = 6
_MIRROR = (slice(None), slice(None), slice(None, None, -1), slice(None, None, -1))


@dataclass(frozen=True)
class Segmentation:
    """A nodule mask, with the network's confidence in it."""

    mask: Volume
    # The expected Dice against a consensus of readers.
    confidence: float
    # The probability that this is a nodule, and not a vessel, a scar or the chest wall.
    presence: float


class Segmenter:
    """Recentres and rescales its view until it converges, so the result does not depend on the seed."""

    def __init__(self, path: Path) -> None:
        self._network = Network(path)
        self.identity = self._network.identity

    def segment(self, scan: Volume, seed: ArrayLike) -> Segmentation | None:
        """Segment the nodule at the position `seed`, or return None if there is none."""
        seed = np.asarray(seed, float)
        segmentation = self._segment_iteratively(scan, seed, INITIAL_WIDTH_MM)
        if segmentation is not None or not _is_deep_in_tissue(scan, seed):
            return segmentation
        # From inside a mass, the initial view looks like chest wall, so wider ones are tried.
        for width in _MASS_WIDTHS_MM:
            segmentation = self._segment_iteratively(scan, seed, width)
            if segmentation is not None and _is_lung_mass(scan, segmentation):
                return segmentation
        return None

    def _segment_iteratively(self, scan: Volume, seed: Array, width: float) -> Segmentation | None:
        centre, presences = seed, []
        for pass_index in range(_MAX_PASS_COUNT):
            view = make_view_grid(centre, width)
            channels = build_network_input(scan, view, self._network.settings.hu_range)
            logits, presence = self._run_network(channels)
            presences.append(presence)
            probabilities = _resample_probabilities(Volume(logits, view), scan.grid)
            mask = _find_nearest_component(
                probabilities, centre, max_distance_mm=MAX_SEED_DISTANCE_MM + width / 8
            )
            if mask is None:
                return None
            size = measure_extent(mask)
            next_width = compute_segmenter_width(size * (1.3 if size > 0.9 * width else 1))
            # Quantizing the width lets different seeds converge on the same view.
            next_width = float(1.08 ** np.round(np.log(next_width) / np.log(1.08)))
            next_centre = mask.centroid
            relative_shift = np.linalg.norm(next_centre - centre) / width
            if pass_index and relative_shift < 0.012 and abs(np.log(next_width / width)) < 0.1:
                break
            centre, width = next_centre, next_width
        mirrored, presence = self._run_network(channels[_MIRROR])
        probabilities = _resample_probabilities(
            Volume((logits + mirrored[_MIRROR[1:]]) / 2, view), scan.grid
        )
        mask = _find_nearest_component(
            probabilities, view.centre, max_distance_mm=MAX_SEED_DISTANCE_MM + width / 8
        )
        presence = (presence + presences[-1]) / 2
        if (
            mask is None
            or presence < _MIN_PRESENCE
            or mask.compute_distance(seed) > MAX_SEED_DISTANCE_MM
        ):
            return None
        dilated = ndimage.binary_dilation(mask.voxels, iterations=3)
        overlap = probabilities.voxels[mask.voxels].sum()
        expected_dice = 2 * overlap / (probabilities.voxels[dilated].sum() + mask.voxels.sum())
        # Calibration: the expected Dice is accurate at 0.88, and below that the true Dice falls twice as fast.
        confidence = np.clip(expected_dice + min(expected_dice - 0.88, 0), 0.01, 1)
        if confidence < (
            _MIN_MICRONODULE_CONFIDENCE
            if mask.foreground_mm3 < _MICRONODULE_MM3
            else _MIN_CONFIDENCE
        ):
            return None
        return Segmentation(mask.crop_to_foreground(), float(confidence), presence)

    def _run_network(self, channels: Array) -> tuple[Array, float]:
        logits, presence = self._network.run_batch(channels[None])
        presence_logit = self._network.settings.calibrate_logit(presence[0])
        return logits[0, 0], float(special.expit(presence_logit))


def _resample_probabilities(logits: Volume, scan_grid: Grid) -> Volume:
    """Return the nodule probability on `scan_grid`, cropped to where `logits` are not negligible."""
    likely = np.argwhere(logits.voxels >= min(-2.0, logits.voxels.max()))
    box = scan_grid.crop(
        scan_grid.compute_box(logits.grid.to_position(likely), float(logits.grid.spacing.max()))
    )
    return Volume(special.expit(logits.resample(box, fill_value=-10.0)), box)


def _find_nearest_component(
    probabilities: Volume, position: Array, max_distance_mm: float
) -> Volume | None:
    """Return the connected component nearest to `position`, with a penalty on small ones."""
    labels, _ = ndimage.label(probabilities.voxels > 0.5, np.ones((3, 3, 3)))
    costs = {}
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        component = Volume(labels[box] == label, probabilities.grid.crop(box))
        if (distance := component.compute_distance(position)) <= max_distance_mm:
            costs[label] = distance - component.foreground_mm3 ** (1 / 3)
    if not costs:
        return None
    nearest = labels == min(costs, key=costs.__getitem__)
    return Volume(ndimage.binary_fill_holes(nearest, IN_PLANE_STRUCTURE), probabilities.grid)


def _is_deep_in_tissue(scan: Volume, seed: Array) -> bool:
    crop = scan.crop_around(seed, 5.0)
    return bool((crop.voxels > -700).mean() > 0.5) or bool(
        crop.voxels[crop.grid.find_nearest_index(seed)] < -940
        and (scan.crop_around(seed, 25).voxels > -300).any()
    )


def _is_lung_mass(scan: Volume, segmentation: Segmentation) -> bool:
    """Return whether it is dense, too wide for the initial view, and mostly surrounded by aerated lung."""
    crop = scan.crop_around(segmentation.mask.grid.compute_corners(), 6.0)
    mask = segmentation.mask.resample_mask(crop.grid)
    distance = ndimage.distance_transform_edt(~mask, crop.grid.spacing)
    shell = crop.voxels[(distance > 2) & (distance <= 5.5)]
    if (
        measure_extent(segmentation.mask) < 25
        or segmentation.mask.foreground_mm3 > _MAX_MASS_MM3
        or not shell.size
    ):
        return False
    aerated_fraction = ((shell > -980) & (shell < -550)).mean()
    return bool(aerated_fraction > 0.5 and crop.voxels[mask].mean() > np.median(shell) + 100)
