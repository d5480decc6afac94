"""Nodule detection (CADe): candidate generation, false positive reduction, and mass detection."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy import ndimage, special

from cadcore.base_model import Array, FrozenModel
from cadcore.detection.mass_detector import MassDetector
from cadcore.imaging.geometry import Grid, Point, Volume, as_point
from cadcore.imaging.morphology import close_with_box, dilate_mask
from cadcore.parallel import map_parallel
from cadcore.segmentation.inference import Network, NetworkSettings
from cadcore.segmentation.mask_editing import find_deepest_position
from cadcore.segmentation.preprocessing import (
    INITIAL_WIDTH_MM,
    build_network_input,
    make_output_grid,
    make_view_grid,
    normalize_hu,
)

VOXEL_MM = 1.25
# The candidate generator has an output stride of 2, and downsamples twice more internally.
BLOCK_SIZE_VOXELS = 8
_TILE_SIZE_VOXELS = 96
_TILE_OVERLAP_VOXELS = 8
_MIN_CANDIDATE_LOGIT = -3.0
_MAX_CANDIDATE_COUNT = 60
_MIN_SEPARATION_MM = 6
# Below this logit, the remaining test-time augmentations are skipped.
_EARLY_EXIT_LOGIT = -1.5
# For a file of 0.3.0. The offset puts its logits on the scale of the mass detector's.
DEFAULT_CLASSIFIER_SETTINGS = NetworkSettings(logit_offset=-3.3)


class _DetectorFileNames(NamedTuple):
    candidate_generator: str = "proposer.onnx"
    candidate_classifier: str = "judge.onnx"
    mass_detector: str = "masses.onnx"


DETECTOR_FILES = _DetectorFileNames()


class Candidate(FrozenModel):
    """A possible nodule or mass, with its calibrated logit."""

    position: Point
    logit: float
    # Set only for a mass, on which the segmenter may fail.
    mask: Annotated[Volume | None, Field(alias="outline")] = None


class DetectionResult(FrozenModel):
    """The candidates of one scan, in descending order of logit."""

    candidates: tuple[Candidate, ...]


def build_generator_input(scan: Volume, grid: Grid, hu_range: tuple[float, float]) -> Array:
    """Return the clipped and normalized attenuation of `scan` on `grid`."""
    crop = scan.crop_around(grid.compute_corners(), float(scan.grid.spacing.max()))
    hu = Volume(np.clip(crop.voxels, *hu_range), crop.grid)
    return np.asarray(normalize_hu(hu.resample(grid)))


class CandidateGenerator:
    """The first stage: a small fully convolutional network with high sensitivity."""

    def __init__(self, path: Path) -> None:
        self._network = Network(path)
        self.identity = self._network.identity

    def generate_candidates(self, scan: Volume, region: Volume) -> Iterator[tuple[float, Array]]:
        """Yield the logit and position of each peak within the mask `region`, highest logit first."""
        corners = region.crop_to_foreground().grid.compute_corners()
        shape = (
            np.ceil(np.ptp(corners, axis=0)[::-1] / VOXEL_MM / BLOCK_SIZE_VOXELS + 1e-6).astype(int)
            * BLOCK_SIZE_VOXELS
        )
        input_grid = Grid.from_centre(corners.mean(axis=0), VOXEL_MM, tuple(shape))
        output_grid = make_output_grid(input_grid)
        in_region = region.resample_mask(output_grid)
        logits = np.full(output_grid.shape, -20, np.float32)

        def predict_tile(box: tuple[slice, ...]) -> None:
            input_box = tuple(
                slice(
                    2 * axis_slice.start - _TILE_OVERLAP_VOXELS,
                    2 * axis_slice.stop + _TILE_OVERLAP_VOXELS,
                )
                for axis_slice in box
            )
            inputs = build_generator_input(
                scan, input_grid.crop(input_box), self._network.settings.hu_range
            )
            outputs = self._network.run_batch(inputs[None, None])
            logits[box] = outputs[0][0, 0][
                (slice(_TILE_OVERLAP_VOXELS // 2, -_TILE_OVERLAP_VOXELS // 2),) * 3
            ]

        map_parallel(predict_tile, list(_iter_tiles(in_region)))
        peaks = (
            (logits == ndimage.maximum_filter(logits, 3))
            & (logits > _MIN_CANDIDATE_LOGIT)
            & in_region
        )
        peak_indices = sorted(map(tuple, np.argwhere(peaks)), key=lambda index: -logits[index])
        return (
            (
                float(logits[index]),
                output_grid.to_position(_refine_peak_index(logits, np.array(index))),
            )
            for index in peak_indices
        )


def _iter_tiles(region: Array) -> Iterator[tuple[slice, ...]]:
    """Yield boxes that cover `region`, each shrunk to its foreground in whole blocks."""
    step, block = _TILE_SIZE_VOXELS // 2, BLOCK_SIZE_VOXELS // 2
    for corner in np.ndindex(*(-(-n // step) for n in region.shape)):
        start = np.array(corner) * step
        inside = region[tuple(slice(a, a + step) for a in start)]
        if inside.any():
            bounding_box = ndimage.find_objects(inside.view(np.uint8))[0]
            yield tuple(
                slice(
                    a + axis_slice.start // block * block, a - (-axis_slice.stop // block) * block
                )
                for a, axis_slice in zip(start, bounding_box, strict=True)
            )


def _refine_peak_index(logits: Array, peak: Array) -> Array:
    low = np.maximum(peak - 1, 0)
    probabilities = special.expit(logits[tuple(map(slice, low, peak + 2))])
    return np.asarray(low + ndimage.center_of_mass(probabilities**2))


class Detector:
    """Detects nodules and masses in a whole scan, without a seed."""

    def __init__(
        self, generator_path: Path, classifier_path: Path, mass_detector_path: Path
    ) -> None:
        self._generator = CandidateGenerator(generator_path)
        self._mass_detector = MassDetector(mass_detector_path)
        self._classifier = Network(classifier_path, DEFAULT_CLASSIFIER_SETTINGS)
        self.classifier_settings = self._classifier.settings
        # The identity is stored in findings and determines Device UIDs, so its prefix is fixed.
        networks = (self._generator, self._classifier, self._mass_detector)
        self.identity = "finder " + "".join(network.identity[-4:] for network in networks)

    def detect(self, scan: Volume, lung: Volume) -> DetectionResult:
        """Return the scored candidates in `scan`. `lung` is the mask of the aerated lung."""
        scan = Volume(np.ascontiguousarray(scan.voxels[:]), scan.grid)
        peaks = self._generator.generate_candidates(scan, compute_search_region(lung))
        positions = suppress_nearby_candidates(position for _, position in peaks)
        tasks = [
            partial(self._detect_mass_candidates, scan, lung),
            *(partial(self._classify_candidate, scan, position) for position in positions),
        ]
        candidates = (
            candidate for batch in map_parallel(lambda task: task(), tasks) for candidate in batch
        )
        return DetectionResult(
            candidates=tuple(sorted(candidates, key=lambda candidate: -candidate.logit))
        )

    def _classify_candidate(self, scan: Volume, position: Array) -> list[Candidate]:
        """Score one candidate with the classifier network. This is the false positive reduction stage."""
        settings = self.classifier_settings
        view = build_network_input(
            scan, make_view_grid(position, INITIAL_WIDTH_MM), settings.hu_range
        )
        logits = []
        for augmented in (
            view,
            view[:, ::-1, ::-1, ::-1],
            view.swapaxes(2, 3)[:, :, ::-1],
            view.swapaxes(2, 3)[:, ::-1, :, ::-1],
        ):
            logits.append(self._classifier.run_batch(augmented[None])[0])
            if (logit := settings.calibrate_logit(float(np.mean(logits)))) < _EARLY_EXIT_LOGIT:
                break
        return [Candidate(position=as_point(position.round(2)), logit=logit)]

    def _detect_mass_candidates(self, scan: Volume, lung: Volume) -> list[Candidate]:
        return [
            Candidate(
                position=as_point(np.round(find_deepest_position(mask), 2)),
                logit=logit,
                mask=mask,
            )
            for logit, mask in self._mass_detector.detect_masses(scan, lung)
        ]


def suppress_nearby_candidates(candidates: Iterable[Array]) -> list[Array]:
    """Apply non-maximum suppression to candidate positions that are in descending order of logit.

    Return at most `_MAX_CANDIDATE_COUNT` positions, more than `_MIN_SEPARATION_MM` apart.
    """
    positions: list[Array] = []
    for position in candidates:
        if all(math.dist(position, selected) > _MIN_SEPARATION_MM for selected in positions):
            positions.append(position)
        if len(positions) == _MAX_CANDIDATE_COUNT:
            break
    return positions


def compute_search_region(lung: Volume) -> Volume:
    """Return `lung` with its vessels, plus a margin of a few millimetres for pleural nodules."""
    return Volume(dilate_mask(close_with_box(lung.voxels, 3)), lung.grid)
