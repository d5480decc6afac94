"""Training samples: nodules, and the vessels and walls that a seed point may hit instead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.preprocessing import (
    INITIAL_WIDTH_MM,
    build_network_input,
    compute_classifier_width,
    make_view_grid,
    measure_extent,
)
from cadcore.training.augmentation import paste_nodule
from cadcore.training.nodule_classifier.vessels import (
    sample_lung_vessel_points,
    sample_vessel_points,
)
from cadcore.training.segmenter.lesions import synthesize_lesion
from cadcore.training.segmenter.samples import (
    SegmentedCase,
    augment_acquisition,
    rotate_view,
    sample_background_point,
    sample_cases,
)

_VESSELS_PER_CROP = 6
_VESSELS_PER_SCAN = 1500
_EDGE_POINTS_PER_SCAN = 300


class FullScan(NamedTuple):
    """A scan that covers the lungs, with its lung mask."""

    scan: Volume
    lung: Volume
    # A row of x, y, z and diameter for each nodule that is known.
    nodules: Array


class SamplePoint(NamedTuple):
    """A position in a scan that is not in a nodule."""

    scan: Volume
    position: Array


def sample_negative_points(
    nodules: Sequence[SegmentedCase], scans: Sequence[FullScan], rng: np.random.Generator
) -> tuple[list[SamplePoint], list[SamplePoint]]:
    """Return non-nodule points in the crops, and those in the full scans."""
    in_crops, in_scans = [], []
    for nodule in nodules:
        nodule_mask = Volume(nodule.any_nodule, nodule.scan.grid)
        points = [
            *sample_vessel_points(nodule.scan, nodule_mask, _VESSELS_PER_CROP, rng),
            sample_background_point(nodule, rng),
        ]
        in_crops += [SamplePoint(nodule.scan, point) for point in points if point is not None]
    for scan, lung, known_nodules in scans:
        edge = Volume(ndimage.binary_dilation(lung.voxels) & ~lung.voxels, lung.grid)
        on_edge = [
            point
            for point in rng.choice(edge.get_foreground_positions(), _EDGE_POINTS_PER_SCAN)
            if (
                np.linalg.norm(known_nodules[:, :3] - point, axis=1) > known_nodules[:, 3] + 5
            ).all()
        ]
        vessels = sample_lung_vessel_points(scan, lung, known_nodules, _VESSELS_PER_SCAN, rng)
        in_scans += [SamplePoint(scan, point) for point in (*vessels, *on_edge)]
    return in_crops, in_scans


def build_unaugmented_input(point: SamplePoint) -> Array:
    """Build the network's input at `point`, as inference does."""
    return build_network_input(point.scan, make_view_grid(point.position, INITIAL_WIDTH_MM))


def make_negative_sample(point: SamplePoint, rng: np.random.Generator) -> tuple[Array, float]:
    """Return an augmented input at `point`, and the label 0."""
    size = rng.uniform(12, 25) if rng.random() < 0.15 else 0
    return _build_augmented_input(point.scan, point.position, size, rng), 0.0


def make_positive_sample(
    nodules: Sequence[SegmentedCase], sites: Sequence[SamplePoint], rng: np.random.Generator
) -> tuple[Array, float]:
    """Return an augmented input of a random nodule, and the label 1.

    Some are pasted beside one of `sites`, or the network would learn that full scans hold none.
    """
    (nodule,) = sample_cases(nodules, 1, rng)
    scan, mask = nodule.scan, Volume(nodule.mask, nodule.scan.grid)
    is_synthetic = rng.random() < 0.12
    if is_synthetic:
        scan, voxels = synthesize_lesion(rng)
        mask = Volume(voxels, scan.grid)
    mask = mask.crop_to_foreground()
    centre, size = mask.centroid, measure_extent(mask)
    should_paste = rng.random() < (0.8 if is_synthetic else 0.3)
    attempt_count = 5 if should_paste else 0
    for _ in range(attempt_count):
        site = sites[int(rng.integers(len(sites)))]
        direction = rng.normal(size=3)
        position = site.position + direction / np.linalg.norm(direction) * (
            size / 2 + rng.uniform(0, 6)
        )
        if site.scan.crop_around(position, size / 3).voxels.mean() < -600:
            host = site.scan.crop_around(position, 0.8 * compute_classifier_width(size))
            host = Volume(host.voxels.astype(np.float32), host.grid)
            paste_nodule(host, scan, Volume(mask.resample_mask(scan.grid), scan.grid), position)
            scan, centre = host, position
            break
    return _build_augmented_input(scan, centre + rng.normal(0, 0.04 * size, 3), size, rng), 1.0


def _build_augmented_input(
    scan: Volume, centre: Array, size_mm: float, rng: np.random.Generator
) -> Array:
    width = compute_classifier_width(size_mm) * np.exp(rng.normal(0, 0.1))
    view = rotate_view(make_view_grid(centre + rng.normal(0, 0.4, 3), width), rng)
    crop = scan.crop_around(view.compute_corners(), 5.0)
    full_mask = np.ones(crop.grid.shape, bool)
    return build_network_input(
        augment_acquisition(SegmentedCase(crop, full_mask, full_mask, full_mask), rng).scan,
        view,
    )
