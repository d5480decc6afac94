"""Changes to a whole scan, for tests and benchmarks: truncation, kernels, and nodules that change."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cadcore.imaging.geometry import Volume
from cadcore.training.augmentation import paste_nodule


def truncate_lungs(scan, anatomy, apex_mm=None, base_mm=None):
    """Crop `scan` to exclude `apex_mm` of the top of the lungs and `base_mm` of the bottom."""
    heights = Volume(anatomy.sides, anatomy.coarse.grid).get_foreground_positions()[:, 2]
    slices = scan.grid.origin[2] + np.arange(scan.grid.shape[0]) * scan.grid.steps[0, 2]
    top = np.inf if apex_mm is None else heights.max() - apex_mm
    bottom = -np.inf if base_mm is None else heights.min() + base_mm
    indices = np.flatnonzero((slices <= top) & (slices >= bottom))
    return scan.crop(
        (slice(indices[0], indices[-1] + 1), *(slice(0, size) for size in scan.grid.shape[1:]))
    )


def simulate_kernel(scan, sharpening, noise_hu, generator):
    """Apply unsharp masking and Gaussian noise to each slice. A negative `sharpening` smooths."""
    voxels = np.empty(scan.grid.shape, np.int16)
    for index, plane in enumerate(np.maximum(scan.voxels[:], -1024)):
        plane = plane.astype(np.float32)
        plane += sharpening * (plane - ndimage.gaussian_filter(plane, 1.0))
        voxels[index] = np.maximum(
            plane + noise_hu * generator.standard_normal(plane.shape, np.float32), -1024
        )
    return Volume(voxels, scan.grid)


def find_clear_positions(scan, anatomy, count, generator):
    """Return up to `count` lung positions, 45 mm apart, away from the pleura and large vessels."""
    grid = anatomy.coarse.grid
    is_deep = ndimage.distance_transform_edt(anatomy.lung_fields.voxels > 0, grid.spacing) >= 18
    is_clear = (
        ndimage.distance_transform_edt(
            (anatomy.sides > 0) & (anatomy.coarse.voxels < -650), grid.spacing
        )
        >= 7
    )
    positions = []
    for position in generator.permutation(grid.to_position(np.argwhere(is_deep & is_clear))):
        if len(positions) < count and all(
            np.linalg.norm(position - selected) >= 45 for selected in positions
        ):
            positions.append(position)
    return positions


class NoduleChange(NamedTuple):
    """A nodule's change in a year. `vessel` is 3 mm wide, and `air` a fraction of the diameter."""

    change: str
    scale: float = 1.0
    shift_mm: float = 0.0
    air: float = 0.0
    vessel: bool = False


NODULE_CHANGES = {
    "stays as it is": NoduleChange("stable"),
    "doubles in volume": NoduleChange("growing", 2 ** (1 / 3)),
    "grows to one side": NoduleChange("growing", 2.0, shift_mm=6),
    "grows and cavitates": NoduleChange("growing", 2.0, air=0.55),
    "grows into a vessel": NoduleChange("growing", 1.6, vessel=True),
    "shrinks by half": NoduleChange("shrinking", 0.55),
    "goes away": NoduleChange("resolved", 0.0),
}


def paste_changing_nodules(scan, positions, sources, generator):
    """Return a prior and a current scan with `sources`, crops with masks, at `positions`."""
    prior, current = (simulate_kernel(scan, 0, 12, generator) for _ in range(2))
    for position, (crop, mask), change in zip(
        positions, sources, NODULE_CHANGES.values(), strict=True
    ):
        radius = (3 * mask.foreground_mm3 / (4 * np.pi)) ** (1 / 3) * change.scale
        paste_nodule(prior, crop, mask, position)
        if change.vessel:
            _add_vessel(prior, position, radius + 0.5)
            _add_vessel(current, position, radius + 0.5)
        if change.scale:
            paste_nodule(
                current, crop, mask, position + np.array([0, change.shift_mm, 0]), change.scale
            )
        if change.air:
            region = current.crop_around(position, radius)
            _fill_region(
                region,
                change.air * radius
                - np.linalg.norm(region.grid.compute_positions() - position, axis=-1),
                -960,
            )
    return prior, current


def _add_vessel(scan, position, offset_mm):
    """Add a 3 mm vessel along the z axis, at `offset_mm` along the x axis from `position`."""
    region = scan.crop_around(position, 25)
    offsets = region.grid.compute_positions() - position - (offset_mm, 0, 0)
    _fill_region(region, 1.5 - np.linalg.norm(offsets[..., :2], axis=-1), 30)


def _fill_region(region, depth_mm, hu):
    region.voxels[...] = region.voxels + np.clip(0.5 + depth_mm, 0, 1) * (hu - region.voxels)
