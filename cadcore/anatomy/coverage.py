"""Lung coverage: whether a scan contains the whole lungs, from their shape at its boundaries."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy import ndimage

from cadcore.anatomy.lungs import SIDES
from cadcore.base_model import Array
from cadcore.findings import CoverageGap
from cadcore.imaging.geometry import Volume, keep_largest_component

# A cross-section within these limits is only the tip of an apex or a sliver of a recess.
_TIP_MM2 = 700
_SLIVER_MM = 18
_SLIVER_MM2 = 2000
_TAPER_MM = 15
_MAX_MISSING_MM = 150
_CHEST_WALL_RADIUS_MM = 100
_SHALLOW_MM = 4


def find_coverage_gaps(sides: Volume, rim: Array) -> Iterator[CoverageGap]:
    """Yield a gap for each apex, base or edge of a lung that the scan truncates.

    `sides` labels the lungs without their airways, and `rim` is the boundary of the field of view.
    """
    spacing = sides.grid.spacing
    for label, side in SIDES.items():
        lung = sides.voxels == label
        ends: dict[Literal["apex", "base"], Array] = {"apex": lung[::-1], "base": lung}
        for part, slices in ends.items():
            areas = slices[: int(_TAPER_MM / spacing[0]) + 1].sum(axis=(1, 2)) * spacing[1:].prod()
            thickness = (
                2 * ndimage.distance_transform_edt(slices[0], spacing[1:]).max() - spacing[1]
            )
            # A smaller area is partial volume or a gas bubble.
            if areas[0] < 50:
                continue
            taper = (areas[-1] - areas[0]) / max((len(areas) - 1) * spacing[0], 1)
            missing_mm = areas[0] / max(taper, areas[0] / _MAX_MISSING_MM)
            is_large = (
                areas[0] > _TIP_MM2
                if part == "apex"
                else thickness > _SLIVER_MM or areas[0] > _SLIVER_MM2
            )
            yield CoverageGap(
                part=part,
                side=side,
                missing_mm=max(1, round(missing_mm)),
                could_hide_nodule=is_large,
            )
        if (cut := keep_largest_component(lung & rim)).any():
            # The cut face is modelled as the base of a spherical cap with the chest wall's radius.
            radius = (
                min(
                    np.ptp(np.nonzero(cut)[0]) * spacing[0],
                    _count_max_slice_voxels(cut) * spacing[1],
                )
                / 2
            )
            depth = radius**2 / (2 * _CHEST_WALL_RADIUS_MM)
            if depth >= 0.5:
                yield CoverageGap(
                    part="edge",
                    side=side,
                    missing_mm=max(1, round(depth)),
                    could_hide_nodule=depth > _SHALLOW_MM,
                )


def _count_max_slice_voxels(cut: Array) -> float:
    return float(cut.sum(axis=(1, 2)).max())
