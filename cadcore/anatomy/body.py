"""Body segmentation: separates the patient from room air, the table and field-of-view padding."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import IN_PLANE_STRUCTURE, Volume, keep_largest_component
from cadcore.imaging.morphology import dilate_with_box, erode_with_box
from cadcore.segmentation.chest_wall import TISSUE_HU

_PADDING_HU = -960


@dataclass(frozen=True)
class BodyMasks:
    """Masks of the body on the coarse grid."""

    tissue: Array
    # Air inside the body: lungs, airways and bowel, and perhaps a gap beside an arm.
    air: Array
    # Voxels with tissue both anterior and posterior, which excludes the table and that gap.
    enclosed: Array
    # The 2-D boundary of the field of view.
    rim: Array


def segment_body(coarse: Volume) -> BodyMasks:
    """Segment the body and the air inside it, from the downsampled scan `coarse`."""
    hu = coarse.voxels
    # Whatever the padding value, padded pixels are below `_PADDING_HU` on every slice.
    padding = np.pad(hu.max(axis=0) < _PADDING_HU, 1, constant_values=True)
    dilated_padding = padding | ndimage.binary_dilation(
        padding & _make_interior_mask(padding.shape)
    )
    scanned = ~dilated_padding[1:-1, 1:-1]
    rim = ndimage.binary_dilation(dilated_padding)[1:-1, 1:-1] & scanned
    # Tables, blankets and cables are thinner than a chest wall.
    thick = dilate_with_box(erode_with_box(hu >= TISSUE_HU, (0, 1, 1)), (0, 1, 1))
    tissue = keep_largest_component(thick)
    anteroposterior_axis = 1 + int(np.abs(coarse.grid.steps[1:, 1]).argmax())
    enclosed, laterally_enclosed = (
        _fill_between(tissue, axis) for axis in (anteroposterior_axis, 3 - anteroposterior_axis)
    )

    spaces, count = ndimage.label((hu < TISSUE_HU) & scanned, IN_PLANE_STRUCTURE)
    sizes, enclosed_sizes = (
        np.bincount(labels, minlength=count + 1)
        for labels in (spaces.ravel(), spaces[enclosed | laterally_enclosed])
    )
    closed = np.bincount(spaces[:, rim].ravel(), minlength=count + 1) == 0
    # A lung that a small field of view truncates still lies between its ribs.
    is_lung_like = np.bincount(spaces[hu > -930], minlength=count + 1) > 0.5 * sizes
    inside = enclosed_sizes >= np.where(closed | is_lung_like, 0.3, 0.7) * sizes
    inside[0] = False
    return BodyMasks(tissue, inside[spaces], enclosed, rim)


def _make_interior_mask(shape: tuple[int, ...]) -> Array:
    return np.pad(np.ones(np.subtract(shape, 2), bool), 1)


def _fill_between(tissue: Array, axis: int) -> Array:
    before = np.logical_or.accumulate(tissue, axis)
    return np.asarray(before & np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis))
