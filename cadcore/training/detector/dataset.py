"""Full scans with their known nodules, prepared for training the detector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.anatomy.lobes import segment_lobes
from cadcore.base_model import Array
from cadcore.detection.mass_detector import downsample_scan
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.preprocessing import HU_RANGE

_AROUND_LUNG_MM = 24.0
_BEYOND_NODULE_MM = 4.0


@dataclass(frozen=True)
class AnnotatedScan:
    """A scan in which radiologists have annotated every nodule."""

    scan: Volume
    coarse: Volume
    # The lung fields, and wherever a known nodule lies, both on the anatomy's coarse grid.
    lung: Volume
    annotated: Volume
    # Points anywhere in the lung, at the pleura, on vessels and at fissures.
    sites: Sequence[Array]


def build_annotated_scan(scan: Volume, nodules: Array) -> AnnotatedScan:
    """Segment the chest and list its paste sites. `nodules` has rows of x, y, z and diameter."""
    anatomy = segment_chest(scan := Volume(scan.voxels[:], scan.grid))
    grid, lung, lobes = anatomy.coarse.grid, anatomy.lung_fields.voxels > 0, segment_lobes(anatomy)
    positions, annotated = grid.compute_positions(), np.zeros(grid.shape, bool)
    for *centre, diameter in nodules:
        annotated |= (
            np.linalg.norm(positions - centre, axis=-1) <= 0.75 * diameter + _BEYOND_NODULE_MM
        )
    inner = ndimage.binary_erosion(lung, border_value=1)
    regions = (
        lung,
        lung & ~inner,
        inner & (scan.resample(grid) > -400),
        inner & (lobes > 0) & (ndimage.maximum_filter(lobes, 3) != lobes),
    )
    crop = scan.crop_around(
        Volume(lung, grid).crop_to_foreground().grid.compute_corners(), _AROUND_LUNG_MM
    )
    return AnnotatedScan(
        Volume(np.clip(crop.voxels, *HU_RANGE).astype(np.int16), crop.grid),
        downsample_scan(scan),
        Volume(lung, grid),
        Volume(annotated, grid),
        [
            positions[region & ~annotated].astype(np.float32)
            for region in regions
            if (region & ~annotated).any()
        ],
    )
