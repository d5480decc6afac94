"""Augmented training views of segmented nodules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume
from cadcore.segmentation.preprocessing import (
    INITIAL_WIDTH_MM,
    VIEW_SHAPE,
    build_network_input,
    compute_segmenter_width,
    make_view_grid,
    measure_extent,
)
from cadcore.training.segmenter.lesions import synthesize_lesion


@dataclass(frozen=True)
class SegmentedCase:
    """A crop and, on its grid, the target mask, the readers' votes and every annotated nodule."""

    scan: Volume
    mask: Array
    votes: Array
    any_nodule: Array
    weight: float = 1.0


class SegmentationSample(NamedTuple):
    """A network input with its targets. `present` is 1 if its centre is a nodule."""

    view: Array
    # The loss is taken at the scan's own voxel centres, where masks are defined and evaluated.
    voxel_centres: Array
    mask: Array
    votes: Array
    present: float


def sample_cases(
    nodules: Sequence[SegmentedCase], count: int, rng: np.random.Generator
) -> list[SegmentedCase]:
    """Sample `count` of `nodules` by weight, with replacement."""
    weights = np.array([nodule.weight for nodule in nodules])
    return [nodules[index] for index in rng.choice(len(nodules), count, p=weights / weights.sum())]


def make_training_sample(nodule: SegmentedCase, rng: np.random.Generator) -> SegmentationSample:
    """Return an augmented view centred on the nodule, on a point in it, or on background."""
    if rng.random() < 0.06:
        scan, mask = synthesize_lesion(rng)
        nodule = SegmentedCase(scan, mask, mask, mask)
    else:
        nodule = augment_acquisition(nodule, rng)
    target = Volume(nodule.mask, nodule.scan.grid)
    inside = target.get_foreground_positions()
    size = measure_extent(target)
    kind = rng.choice(["framed", "clicked", "empty"], p=[0.58, 0.28, 0.14])
    background_point = sample_background_point(nodule, rng) if kind == "empty" else None
    if background_point is not None:
        centre = background_point
        width = rng.choice([INITIAL_WIDTH_MM, 21.0, 42.0], p=[0.6, 0.25, 0.15])
    elif kind == "framed":
        centre = inside.mean(axis=0) + rng.normal(0, 0.25 + 0.035 * size, 3)
        width = compute_segmenter_width(size * np.exp(rng.normal(0, 0.15)))
    else:
        centre = rng.choice(inside) + rng.normal(0, rng.choice([0.4, 1.3]), 3)
        width = INITIAL_WIDTH_MM if rng.random() < 0.8 else compute_segmenter_width(size)
    view = rotate_view(make_view_grid(centre, width * np.exp(rng.normal(0, 0.06))), rng)
    grid = nodule.scan.grid
    index = np.clip(np.rint(grid.to_index(view.compute_positions())), 0, np.array(grid.shape) - 1)
    centres = 2 * view.to_index(grid.to_position(index)) / (np.array(VIEW_SHAPE) - 1) - 1
    voxel_indices = tuple(np.moveaxis(index.astype(int), -1, 0))
    return SegmentationSample(
        build_network_input(nodule.scan, view),
        centres[..., ::-1],
        nodule.mask[voxel_indices],
        nodule.votes[voxel_indices],
        float(background_point is None),
    )


def rotate_view(view: Grid, rng: np.random.Generator) -> Grid:
    """Rotate and flip a view. Readers segment axial slices, so it rotates only about z."""
    angle = rng.uniform(0, 360) if rng.random() < 0.6 else 90 * rng.integers(4)
    matrix = Rotation.from_euler("z", angle, degrees=True).as_matrix() * rng.choice([-1, 1], 3)
    rotated = Grid(np.zeros(3), view.steps @ matrix, view.shape)
    return Grid(view.centre - rotated.centre, rotated.steps, view.shape)


def sample_background_point(nodule: SegmentedCase, rng: np.random.Generator) -> Array | None:
    """Sample a point clear of every nodule, or None. Half are on a vessel or the chest wall."""
    grid = nodule.scan.grid
    index = rng.integers(np.array(grid.shape) // 8, np.array(grid.shape) * 7 // 8, (60, 3))
    if rng.random() < 0.5:
        index = index[nodule.scan.voxels[tuple(index.T)] > -500]
    nodules = Volume(nodule.any_nodule, grid)
    candidates = (
        position
        for position in grid.to_position(index)
        if not nodules.crop_around(position, 4.0).voxels.any()
    )
    return next(candidates, None)


def augment_acquisition(nodule: SegmentedCase, rng: np.random.Generator) -> SegmentedCase:
    """Simulate another protocol: thicker slices, a smoother or sharper kernel, or more noise."""
    max_factor = int(5.01 / nodule.scan.grid.spacing[0])
    if max_factor >= 2 and rng.random() < 0.15:
        nodule = _simulate_thick_slices(nodule, int(rng.integers(2, max_factor + 1)), rng)
    voxels: Array = nodule.scan.voxels.astype(np.float32)
    if rng.random() < 0.25:
        detail = voxels - ndimage.gaussian_filter(voxels, (0, 0.8, 0.8))
        voxels += rng.uniform(-0.8, 1.0) * detail
    if rng.random() < 0.25:
        voxels += rng.uniform(0, 70) * rng.standard_normal(voxels.shape, np.float32)
    voxels = (voxels + 1000) * rng.normal(1, 0.03) - 1000 + rng.normal(0, 12)
    return replace(nodule, scan=Volume(voxels, nodule.scan.grid))


def _simulate_thick_slices(
    nodule: SegmentedCase, factor: int, rng: np.random.Generator
) -> SegmentedCase:
    grid = nodule.scan.grid
    first = int(rng.integers(factor))
    count = (grid.shape[0] - first) // factor

    def average_slabs(voxels: Array) -> Array:
        slabs = voxels[first : first + count * factor].reshape(count, factor, *grid.shape[1:])
        return np.asarray(slabs.mean(axis=1))

    # Readers include a nodule that fills well under half of a thick slice.
    mask = average_slabs(nodule.mask) >= 0.4
    if not mask.any():
        return nodule
    origin = grid.to_position((first + (factor - 1) / 2, 0, 0))
    thick = Grid(origin, grid.steps * np.array([[factor], [1], [1]]), mask.shape)
    scan = Volume(average_slabs(nodule.scan.voxels), thick)
    return SegmentedCase(
        scan, mask, (mask + average_slabs(nodule.votes)) / 2, average_slabs(nodule.any_nodule) > 0
    )
