"""Measures how far the segmenter's volume and mass move when an unchanged nodule is scanned again."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cadcore.base_model import Array
from cadcore.findings import MIN_RELIABLE_CONFIDENCE
from cadcore.imaging.geometry import Grid, Volume
from cadcore.models import load_models
from cadcore.segmentation.measurements import measure_nodule
from cadcore.tracking.repeatability import (
    DIAMETER_EDGES_MM,
    FIRST_MIXED_PROTOCOL,
    PROTOCOLS,
    Repeatability,
    get_repeatability_cell,
)
from cadcore.training.cases import Case, ImageLoader

# A table cell, and the log ratios of volume and of mass in one repeat.
Repeat = tuple[tuple[int, int], float, float]
_MIN_REPEAT_COUNT = 40


def simulate_repeat_scan(
    scan: Volume, centre: Sequence[float], slice_mm: float, rng: np.random.Generator
) -> Volume:
    """Resample around `centre` with a shift, rotation, stretch, new noise and `slice_mm` slices."""
    spacing = np.array([slice_mm, *scan.grid.spacing[1:]])
    shape = tuple(int(n) for n in 40 / spacing)
    grid = Grid.from_centre(centre + rng.uniform(-0.5, 0.5, 3) * spacing[::-1], spacing, shape)
    matrix = Rotation.from_rotvec(rng.normal(0, 3, 3), degrees=True).as_matrix() * rng.normal(
        1, (0.01, 0.01, 0.03)
    )
    source_grid = Grid(centre + (grid.origin - centre) @ matrix, grid.steps @ matrix, shape)
    added_blur = (
        np.sqrt(max(slice_mm**2 - scan.grid.spacing[0] ** 2, 0) / 12) / scan.grid.spacing[0]
    )
    crop = scan.crop_around(centre, 26)
    blurred = Volume(
        ndimage.gaussian_filter(crop.voxels.astype(np.float32), (added_blur, 0, 0)), crop.grid
    )
    return Volume(blurred.resample(source_grid) + rng.normal(0, rng.uniform(10, 40), shape), grid)


@dataclass(frozen=True)
class RepeatabilityEvaluator:
    """Segments one nodule on simulated repeat scans. It is picklable, for use in a process pool."""

    load: ImageLoader
    model_directory: Path | None

    def __call__(self, case: Case) -> list[Repeat]:
        scan, segmenter = self.load(case.image), load_models(self.model_directory).segmenter
        first = segmenter.segment(scan, case.position)
        if first is None or first.confidence < MIN_RELIABLE_CONFIDENCE:
            return []
        size, repeats = measure_nodule(scan, first.mask), []
        rng = np.random.default_rng(zlib.crc32(case.nodule_id.encode()))
        for slice_mm in (
            size.slice_mm,
            max(size.slice_mm, rng.choice([2.0, 2.5, 3.0, 4.0, 5.0])),
        ):
            repeat_scan = simulate_repeat_scan(scan, size.position_mm, slice_mm, rng)
            second = segmenter.segment(repeat_scan, size.position_mm)
            if second and second.confidence >= MIN_RELIABLE_CONFIDENCE:
                ratio = second.mask.foreground_mm3 / first.mask.foreground_mm3
                cell = get_repeatability_cell(
                    size.mean_diameter_mm * (1 + ratio ** (1 / 3)) / 2, size.slice_mm, slice_mm
                )
                mass = measure_nodule(repeat_scan, second.mask).excess_mass_mg
                assert mass and size.excess_mass_mg
                repeats.append(
                    (cell, float(np.log(ratio)), float(np.log(mass / size.excess_mass_mg)))
                )
        return repeats


def summarize_repeats(repeats: Sequence[Repeat]) -> Repeatability:
    """Return the limits of volume and mass change for each cell of size and protocol."""
    volume = _compute_limits([(cell, ratio) for cell, ratio, _ in repeats])
    mass = _compute_limits([(cell, ratio) for cell, _, ratio in repeats])
    return Repeatability.model_validate({"limits": volume.tolist(), "mass_limits": mass.tolist()})


def _compute_limits(repeats: Sequence[tuple[tuple[int, int], float]]) -> Array:
    """Return the 2nd and 98th percentiles. A cell with few repeats is pooled with smaller nodules."""
    limits = np.zeros((len(DIAMETER_EDGES_MM) + 1, len(PROTOCOLS), 2))
    for row, column in np.ndindex(limits.shape[:2]):
        pools = (
            [ratio for cell, ratio in repeats if cell == (row, column)],
            [ratio for cell, ratio in repeats if cell in ((row, column), (row - 1, column))],
            [ratio for _, ratio in repeats],
        )
        ratios = np.array(
            next((pool for pool in pools if len(pool) >= _MIN_REPEAT_COUNT), pools[-1])
        )
        ratios = ratios if column >= FIRST_MIXED_PROTOCOL else np.concatenate([ratios, -ratios])
        limits[row, column] = np.percentile(ratios, (2, 98)) * (-1, 1)
    return limits.round(3)
