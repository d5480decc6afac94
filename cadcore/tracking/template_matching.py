"""Finds a nodule's position in another scan by template matching of the lung markings around it."""

from collections.abc import Callable

import numpy as np
import scipy
from scipy import ndimage

from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Grid, Point, Volume, as_point

CERTAIN_MATCH_CORRELATION = 0.5
MIN_MATCH_CORRELATION = 0.25
_STEP_MM = 1.5
_SEARCH_STEPS = 8
_PROBE_OFFSETS_MM = np.array(
    [(x, y, z) for x in (-15, 15) for y in (-15, 15) for z in (-15, 15)], float
)


class TemplateMatch(FrozenModel):
    """The position of best correlation in the target scan."""

    position: Point
    # The correlation of the surroundings, without the nodule.
    confidence: float
    # The density there above the surrounding lung, as a fraction of the nodule's own.
    residual_density: float


def match_template(
    source: Volume,
    nodule: Volume,
    target: Volume,
    transform: Callable[[Array], Array],
    excluded: Volume | None = None,
) -> TemplateMatch:
    """Refine the whole-lung `transform` from `source` to `target` around the mask `nodule`.

    Voxels in `nodule` or in the mask `excluded` are not compared.
    """
    centre = nodule.centroid
    volume_mm3 = max(nodule.foreground_mm3, excluded.foreground_mm3 if excluded else 0)
    radius = (3 * volume_mm3 / (4 * np.pi)) ** (1 / 3)
    step = _STEP_MM * max(1.0, radius / 12)
    side_voxels = 2 * int((radius + 17) / step) + 1
    template_grid = Grid.from_centre(centre, step, (side_voxels,) * 3)
    # Sampling the target through the local linear map leaves only a translation to find.
    linear = np.linalg.lstsq(
        _PROBE_OFFSETS_MM, transform(centre + _PROBE_OFFSETS_MM) - transform(centre), rcond=None
    )[0]
    search_grid = Grid.from_centre((0, 0, 0), step, (side_voxels + 2 * _SEARCH_STEPS,) * 3)
    target_grid = Grid(
        transform(centre) + search_grid.origin @ linear,
        search_grid.steps @ linear,
        search_grid.shape,
    )

    max_slice_mm = max(source.grid.spacing[0], target.grid.spacing[0])
    template = _smooth_and_resample(source, template_grid, max_slice_mm)
    image = _smooth_and_resample(target, target_grid, max_slice_mm)
    distance = np.linalg.norm(template_grid.compute_positions() - centre, axis=-1)
    fraction = nodule.resample(template_grid, fill_value=0.0)
    covered = np.maximum(
        fraction, excluded.resample(template_grid, fill_value=0.0) if excluded else 0
    )
    surroundings = ~ndimage.binary_dilation(covered > 0.1, iterations=2)
    weights = np.exp(-0.5 * (distance / (radius + 10)) ** 2) * surroundings
    correlation = _compute_correlation(
        _extract_lung_markings(template), _extract_lung_markings(image), weights
    )
    offsets = np.moveaxis(np.indices(correlation.shape), 0, -1) - _SEARCH_STEPS
    scores = correlation - 0.001 * (offsets**2).sum(axis=-1)
    best = np.unravel_index(scores.argmax(), correlation.shape)
    near_best = np.maximum(correlation - 0.9 * correlation[best], 0)
    near_best *= np.abs(offsets - offsets[best]).max(axis=-1) <= 1
    offset = np.average(offsets.reshape(-1, 3), 0, near_best.ravel() + 1e-12)

    matched = image[tuple(slice(start, start + side_voxels) for start in best)]
    body, lung = fraction >= min(0.5, fraction.max()), surroundings & (distance < radius + 10)
    excess = [hu[body].mean() - np.percentile(hu[lung], 25) for hu in (template, matched)]
    return TemplateMatch(
        position=as_point(target_grid.centre + offset @ target_grid.steps),
        confidence=float(np.clip(correlation[best], 0, 1)),
        residual_density=float(excess[1] / max(excess[0], 50)),
    )


def _smooth_and_resample(scan: Volume, grid: Grid, max_slice_mm: float) -> Array:
    """Smooth to the thicker scan's slices and a soft kernel, so that protocols are comparable."""
    crop = scan.crop_around(grid.compute_corners(), 4.0)
    spacing = crop.grid.spacing
    sigma_mm = np.array([np.sqrt(max(max_slice_mm**2 - spacing[0] ** 2, 0) / 12 + 0.3), 0.8, 0.8])
    hu = np.clip(crop.voxels, -1024, 100).astype(np.float32)
    return Volume(
        ndimage.gaussian_filter(hu, sigma_mm / spacing, truncate=2.5), crop.grid
    ).resample(grid)


def _extract_lung_markings(hu: Array) -> Array:
    """Vessels and edges. The chest wall is flattened, or its one long edge would decide alone."""
    flattened = np.minimum(hu, np.percentile(hu, 10) + 250)
    return np.asarray(flattened - ndimage.gaussian_filter(flattened, 2.0))


def _compute_correlation(template: Array, image: Array, weights: Array) -> Array:
    """Weighted normalised cross-correlation at every shift that keeps the template inside."""
    weights = weights / weights.sum()
    template = template - (weights * template).sum()

    def apply_kernel(values: Array, kernel: Array) -> Array:
        return np.asarray(scipy.signal.correlate(values, kernel.astype(np.float32), "valid", "fft"))

    variance = np.maximum(apply_kernel(image**2, weights) - apply_kernel(image, weights) ** 2, 1.0)
    norm = np.sqrt(variance * max((weights * template**2).sum(), 1.0))
    return np.asarray(apply_kernel(image, weights * template) / norm)
