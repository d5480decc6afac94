"""The heart, the aorta and the domes of the diaphragm: normal structures that can resemble a mass."""

from typing import Literal

import numpy as np
from scipy import ndimage

from cadcore.anatomy.lungs import SIDES
from cadcore.anatomy.mediastinum.aorta import Aorta, trace_aorta
from cadcore.anatomy.mediastinum.diaphragm import fit_diaphragm
from cadcore.anatomy.mediastinum.heart import segment_heart
from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Grid, Volume, keep_largest_component
from cadcore.imaging.morphology import dilate_mask

Organ = Literal["heart", "aorta", "diaphragm"]
HEART = 1
AORTA = 2
DIAPHRAGM = 3
ORGANS: dict[int, Organ] = {HEART: "heart", AORTA: "aorta", DIAPHRAGM: "diaphragm"}
_VOXEL_MM = 3.0
_LUNG_MARGIN_MM = 9.0
_LUNG_HU = -400
_UNENHANCED_BLOOD_HU = 50.0
# The airway tree has divided where its axial section is this much wider than the trachea's.
_CARINA_WIDENING_MM = 14.0
_TRACHEA_WIDTH_MM = (14.0, 24.0)
# Distances below the lungs' apex: where the trachea is first sought, and where it may first divide.
_TRACHEA_DEPTH_MM = 35.0
_MIN_CARINA_DEPTH_MM = 55.0
# The heart's top is at the pulmonary trunk, this far below the carina.
_HEART_TOP_DEPTH_MM = 15.0


class Mediastinum(FrozenModel):
    """The result of `segment_mediastinum`. A structure that was not found has no voxels."""

    # The keys of `ORGANS` on a 3 mm grid. `DIAPHRAGM` is the domes and the abdomen beneath them.
    labels: Volume
    aorta: Aorta | None

    def get_mask(self, label: int) -> Volume:
        """Return the mask of the structure `label`, which is a key of `ORGANS`."""
        return Volume(self.labels.voxels == label, self.labels.grid)

    def measure_overlaps(self, positions: Array) -> dict[Organ, float]:
        """Return the fraction of `positions`, with shape `(count, 3)`, that lies in each structure."""
        indices = self.labels.grid.to_index(positions).T
        labels = ndimage.map_coordinates(self.labels.voxels, indices, order=0, mode="nearest")
        return {organ: float((labels == label).mean()) for label, organ in ORGANS.items()}


def segment_mediastinum(
    coarse: Volume, sides: Array, airways: Volume | None, blood_hu: float | None
) -> Mediastinum:
    """Segment the heart, the aorta and the diaphragm in the 3 mm scan `coarse`.

    `sides` labels the aerated lungs on the grid of `coarse`, and `airways` is the airway tree.
    """
    corners = Volume(sides, coarse.grid).crop_to_foreground(_LUNG_MARGIN_MM).grid.compute_corners()
    shape = tuple(int(count) + 1 for count in np.ptp(corners, axis=0)[::-1] / _VOXEL_MM)
    grid = Grid.from_centre(corners.mean(axis=0), _VOXEL_MM, shape)
    chest = Volume(coarse.resample(grid, fill_value=-1000.0), grid)
    lungs = np.zeros(shape, np.uint8)
    for label in SIDES:
        lungs[Volume(sides == label, coarse.grid).resample_mask(grid)] = label
    carina = _find_carina(Volume(lungs, grid), airways)
    aorta = trace_aorta(coarse, carina, grid.origin[2], blood_hu or _UNENHANCED_BLOOD_HU)
    labels = np.zeros(shape, np.uint8)
    is_abdomen = np.zeros(shape, bool)
    if diaphragm := fit_diaphragm(Volume(lungs, grid), carina):
        is_abdomen = np.arange(shape[0])[:, None, None] <= diaphragm.heights + 0.5
        labels[is_abdomen & diaphragm.is_observed & (lungs == 0)] = DIAPHRAGM
    heart = segment_heart(chest, _make_heart_region(grid, carina, aorta) & ~is_abdomen)
    labels[heart] = HEART
    if aorta:
        labels[aorta.rasterize(grid, _VOXEL_MM / 2)] = AORTA
    # A nodule in the lung is never part of a label, however the smooth surfaces pass it.
    labels[(chest.voxels < _LUNG_HU) & dilate_mask(lungs)] = 0
    return Mediastinum(labels=Volume(labels, grid), aorta=aorta)


def _find_carina(lungs: Volume, airways: Volume | None) -> Array:
    """Return the position at which the trachea divides, or else its usual position in `lungs`."""
    corners = lungs.crop_to_foreground().grid.compute_corners()
    low, high = corners.min(axis=0), corners.max(axis=0)
    estimate = np.array([*(low + (high - low) * (0.5, 0.52, 0))[:2], max(high[2] - 90, low[2])])
    if airways is None or not airways.voxels.any():
        return estimate
    grid = airways.grid
    start_index = grid.find_nearest_index((*estimate[:2], high[2] - _TRACHEA_DEPTH_MM))[0]
    # Only what continues the previous section is followed, since the tree may leak into a lung.
    section = keep_largest_component(airways.voxels[start_index])
    widths_mm: list[float] = []
    for index in range(start_index, -1, -1):
        labels, _ = ndimage.label(airways.voxels[index])
        section = np.isin(labels, labels[section]) & (labels > 0)
        if not section.any():
            break
        positions = grid.to_position(np.insert(np.argwhere(section), 0, index, axis=1))
        widths_mm.append(float(np.ptp(np.percentile(positions[:, 0], (2, 98)))))
        trachea_mm = np.clip(np.median(widths_mm), *_TRACHEA_WIDTH_MM)
        is_low_enough = high[2] - positions[0, 2] >= _MIN_CARINA_DEPTH_MM
        if is_low_enough and widths_mm[-1] > trachea_mm + _CARINA_WIDENING_MM:
            return np.asarray(np.median(positions, axis=0))
    return estimate


def _make_heart_region(grid: Grid, carina: Array, aorta: Aorta | None) -> Array:
    """Return the mask of what lies below the carina and in front of the descending aorta."""
    z, y = (grid.origin[2 - axis] + _VOXEL_MM * np.arange(grid.shape[axis]) for axis in range(2))
    max_y = np.full(len(z), carina[1] + 25)
    if aorta:
        descending = aorta.centreline[aorta.centreline[:, 2].argmax() :][::-1]
        max_y = np.minimum(np.interp(z, descending[:, 2], descending[:, 1]) - 8, max_y + 10)
    region = (y < max_y[:, None]) & (z < carina[2] - _HEART_TOP_DEPTH_MM)[:, None]
    return np.broadcast_to(region[..., None], grid.shape)
