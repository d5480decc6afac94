"""The fixed window around a nodule, and the regions of interest (ROIs) that features are computed on."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.imaging.geometry import Grid, Volume
from cadcore.segmentation.chest_wall import TISSUE_HU, segment_chest_wall
from cadcore.segmentation.preprocessing import HU_RANGE

# The same for every nodule, and small enough to fit the training crops. Voxels are 1 mm.
WINDOW_SHAPE = (37, 37, 37)
_MIN_VOXEL_COUNT = 8

# Inner and outer distances from the nodule's surface, as fractions of its long axis.
PARENCHYMA_REGIONS = {
    **{f"ring{percent}": (0.0, percent / 100) for percent in (10, 20, 30, 40, 50, 75)},
    "peel": (0.1, 0.5),
    **{f"band{percent}": (percent / 100 - 0.25, percent / 100) for percent in (25, 50, 75, 100)},
}
# Inner and outer distances in mm. Unlike the published regions above, these include vessels.
SHELL_REGIONS = {"near": (1.0, 4.0), "far": (4.0, 9.0)}
REGIONS = ("nodule", "core", "margin", *PARENCHYMA_REGIONS, *SHELL_REGIONS)

T = TypeVar("T")


class NoduleSize(NamedTuple):
    """The measurements that feature definitions depend on."""

    volume_mm3: int
    long_axis_mm: float
    short_axis_mm: float
    mean_diameter_mm: float
    solid_core_mm: float
    solid_fraction: float
    pleural_contact: float
    slice_mm: float


class FeatureWindow:
    """The input of every feature: clipped, isotropic, and centred on the nodule's mask."""

    def __init__(self, scan: Volume, mask: Volume, size: NoduleSize) -> None:
        self.mask, self.size = mask, size
        self.grid = Grid.from_centre(mask.centroid, 1.0, WINDOW_SHAPE)
        crop = scan.crop_around(self.grid.compute_corners(), float(scan.grid.spacing.max()))
        self.native = Volume(np.clip(crop.voxels, *HU_RANGE), crop.grid)
        self.hu = self.native.resample(self.grid)
        coverage = mask.resample(self.grid, fill_value=0.0)
        self.nodule: Array = coverage >= min(0.5, coverage.max())
        self._cache: dict[Any, Any] = {}

    def compute_cached(self, compute: Callable[..., T], *masks: Array) -> T:
        """Return `compute(self, *masks)`, memoized so that feature families and regions can share it."""
        key = compute, *map(id, masks)
        if key not in self._cache:
            # The cache retains the masks, so that their `id` cannot be reused.
            self._cache[key] = compute(self, *masks), masks
        return self._cache[key][0]  # type: ignore[no-any-return]

    @cached_property
    def distance(self) -> Array:
        """The signed distance in mm from each voxel to the nodule, negative inside it."""
        inside = ndimage.distance_transform_edt(self.nodule)
        return np.asarray(ndimage.distance_transform_edt(~self.nodule) - inside)

    @cached_property
    def lung(self) -> Array:
        """The mask of scanned voxels that are neither nodule nor chest wall."""
        scanned = Volume(np.ones(self.native.grid.shape), self.native.grid).resample_mask(self.grid)
        return np.asarray(scanned & ~self.nodule & ~segment_chest_wall(self.hu, self.nodule, 1.0))

    def get_region_mask(self, name: str) -> Array | None:
        """Return the mask of region `name`, or None if it is thinner than a voxel or outside the window."""
        if name == "nodule":
            return self.nodule
        if name == "core":
            mask = self.distance <= max(-1.5, self.distance.min())
        elif name == "margin":
            mask = np.abs(self.distance) < 1.5
        elif name in SHELL_REGIONS:
            mask = self._select_shell(*SHELL_REGIONS[name]) & self.lung
        else:
            inner, outer = (
                fraction * self.size.long_axis_mm for fraction in PARENCHYMA_REGIONS[name]
            )
            if outer - inner < 1:
                return None
            mask = self._select_shell(inner, outer) & self.lung & (self.hu <= TISSUE_HU)
        return mask if name == "core" or mask.sum() >= _MIN_VOXEL_COUNT else None

    def _select_shell(self, inner: float, outer: float) -> Array:
        return np.asarray((self.distance > inner) & (self.distance <= outer))
