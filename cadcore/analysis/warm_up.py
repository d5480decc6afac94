"""Loads and compiles what an analysis needs, so that no study waits for either."""

from importlib import import_module

import numpy as np

from cadcore.analysis.nodule_measurement import MeasurementSettings, measure_seed
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.imaging.geometry import Grid, Volume
from cadcore.models import Models
from cadcore.seeds import AnnotationSeed


def load_and_compile(models: Models) -> None:
    """Run the stages on synthetic volumes, to load `models` and compile the JIT functions."""
    grid = Grid.from_centre((0, 0, 0), 1, (40, 40, 40))
    sphere = Volume(np.linalg.norm(grid.compute_positions(), axis=-1) < 8, grid)
    scan = Volume(np.where(sphere.voxels, 0, -850).astype(np.int16), grid)
    seed = AnnotationSeed(position=(0, 0, 0), mask=sphere)
    measure_seed(scan, seed, MeasurementSettings(models, models.risk.features))
    segment_chest(_make_minimal_chest())
    # Only a comparison with a prior needs these two: oblique resampling, and `scipy.signal`.
    scan.resample(Grid(grid.origin, grid.steps + 0.1, (2, 2, 2)))
    import_module("scipy.signal")


def _make_minimal_chest() -> Volume:
    """Two lungs and a trachea are enough to reach every compiled loop."""
    grid = Grid.from_centre((0, 0, 0), 2, (40, 40, 64))
    positions = np.abs(grid.compute_positions())
    lungs = np.linalg.norm(positions - (34, 0, 0), axis=-1) < 22
    trachea = (np.linalg.norm(positions[..., :2], axis=-1) < 7) & (positions[..., 2] < 30)
    return Volume(np.select([trachea, lungs], [-1000, -850], 30).astype(np.int16), grid)
