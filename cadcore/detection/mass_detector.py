"""Detection of masses and large ground-glass opacities, including those outside the lung mask."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from cadcore.imaging.downsampling import downsample_by_mean
from cadcore.imaging.geometry import Grid, Volume, keep_largest_component
from cadcore.segmentation.inference import Network, NetworkSettings
from cadcore.segmentation.preprocessing import make_output_grid, normalize_hu

VOXEL_MM = 3.0
_BLOCK_SIZE_VOXELS = 16
# A mass on the chest wall, the hilum or the apex may lie this far outside the aerated lung.
_LUNG_MARGIN_MM = 30.0
_MIN_VOLUME_MM3 = 1000
# Clipping at 0 HU makes the input invariant to contrast agent.
MASS_HU_RANGE = (-1024.0, 0.0)
# For a file of 0.3.0. The network learned synthetic masses, and is less confident on real ones.
DEFAULT_MASS_SETTINGS = NetworkSettings(hu_range=MASS_HU_RANGE, logit_gain=1.5, logit_offset=-1.9)


def downsample_scan(scan: Volume) -> Volume:
    """Downsample `scan` to about the resolution of the mass network."""
    return downsample_by_mean(scan, 0.8 * VOXEL_MM)


class MassDetector:
    """A fully convolutional network that segments masses on a 3 mm grid."""

    def __init__(self, path: Path) -> None:
        self._network = Network(path, DEFAULT_MASS_SETTINGS)
        self.identity, self.settings = self._network.identity, self._network.settings

    def detect_masses(self, scan: Volume, lung: Volume) -> list[tuple[float, Volume]]:
        """Return the calibrated logit and approximate mask of each mass in or adjacent to `lung`."""
        corners = lung.crop_to_foreground().grid.compute_corners()
        width = np.ptp(corners, axis=0)[::-1] + 2 * _LUNG_MARGIN_MM
        grid = Grid.from_centre(
            corners.mean(axis=0),
            VOXEL_MM,
            tuple(np.ceil(width / VOXEL_MM / _BLOCK_SIZE_VOXELS).astype(int) * _BLOCK_SIZE_VOXELS),
        )
        hu = downsample_scan(scan).resample(grid)
        inputs = normalize_hu(hu.clip(*self.settings.hu_range))
        logits = self._network.run_batch(inputs[None, None])[0][0, 0]
        output_grid = make_output_grid(grid)
        index = scan.grid.to_index(output_grid.compute_positions())
        in_scan = ((index > -0.5) & (index < np.array(scan.grid.shape) - 0.5)).all(axis=-1)
        labels, _ = ndimage.label((logits > 0) & in_scan, np.ones((3, 3, 3)))
        near_lung = ndimage.binary_dilation(lung.resample(output_grid, fill_value=0.0) > 0)
        masses = []
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            component = labels[box] == label
            if (
                component.sum() * output_grid.voxel_mm3 >= _MIN_VOLUME_MM3
                and near_lung[box][component].any()
            ):
                padded_box = output_grid.compute_box(
                    output_grid.crop(box).compute_corners(), 2 * VOXEL_MM
                )
                component_logits = Volume(
                    np.where(
                        labels[padded_box] == label,
                        logits[padded_box],
                        np.minimum(logits[padded_box], -1),
                    ),
                    output_grid.crop(padded_box),
                )
                if (mask := _refine_mask(component_logits, scan)) is not None:
                    logit = float(np.percentile(logits[box][component], 80))
                    masses.append((self.settings.calibrate_logit(logit), mask))
        return masses


def _refine_mask(logits: Volume, scan: Volume) -> Volume | None:
    """Threshold the scan's own voxels at the boundary with lung, since output voxels are 6 mm wide."""
    crop = scan.crop_around(logits.grid.compute_corners(), 0)
    inside = logits.resample(crop.grid, fill_value=-10.0) > 0
    if not inside.any():
        return None
    hu = ndimage.gaussian_filter(crop.voxels.astype(np.float32), 1 / crop.grid.spacing)
    dense = inside & (hu > (min(np.median(hu[inside]), 0) + min(np.percentile(hu, 10), -800)) / 2)
    return (
        Volume(keep_largest_component(dense), crop.grid).crop_to_foreground()
        if dense.any()
        else None
    )
