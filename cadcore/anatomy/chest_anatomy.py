"""The anatomy of a whole scan: lungs, airways, fissures, mediastinum, coverage and sharpness."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy import ndimage

from cadcore.anatomy.airways import find_trachea, segment_airways
from cadcore.anatomy.body import segment_body
from cadcore.anatomy.coverage import find_coverage_gaps
from cadcore.anatomy.fissures import Fissure, trace_left_fissure, trace_right_fissures
from cadcore.anatomy.lungs import SIDES, fill_lung_fields, segment_lungs, split_lungs
from cadcore.anatomy.mediastinum.segmentation import Mediastinum, segment_mediastinum
from cadcore.base_model import Array, FrozenModel
from cadcore.errors import InputError
from cadcore.findings import CoverageGap, Density, Side
from cadcore.imaging.downsampling import downsample_by_mean, downsample_by_sampling
from cadcore.imaging.geometry import Volume, compute_bounding_box
from cadcore.imaging.morphology import dilate_mask
from cadcore.imaging.sharpness import Sharpness, measure_sharpness
from cadcore.parallel import map_parallel, run_concurrently

MAX_SLICE_SPACING_MM = 5.0
_COARSE_MM = 3.0
_FINE_MM = 1.25
# A smaller fraction on one side is a fragment of the other lung.
_MIN_LUNG_FRACTION = 0.02


class ChestAnatomy(FrozenModel):
    """The result of `segment_chest`, on a grid of about 3 mm whose slices run from feet to head.

    `coarse` retains attenuation only in and next to the lungs.
    """

    coarse: Volume
    # Single voxels, not block means, because averaging would hide the emphysema index.
    samples: Array
    # The aerated lung, labelled by side.
    sides: Array
    # A lung's major fissure, and then its minor one.
    fissures: dict[Side, tuple[Fissure, ...]]
    coverage_gaps: Annotated[tuple[CoverageGap, ...], Field(alias="shortfalls")]
    airways: Volume | None = None
    blood_hu: float | None = None
    sharpness: Sharpness = Sharpness()
    # None in an anatomy that 0.3.0 or an earlier release stored.
    mediastinum: Mediastinum | None = None

    @property
    def is_covered(self) -> bool:
        """Whether no coverage gap could hide a nodule."""
        return not any(shortfall.could_hide_nodule for shortfall in self.coverage_gaps)

    @property
    def aerated_lung(self) -> Volume:
        """The mask of both aerated lungs."""
        return Volume(self.sides > 0, self.coarse.grid)

    @cached_property
    def lung_fields(self) -> Volume:
        """The lungs with their vessels and nodules, labelled by side."""
        return Volume(fill_lung_fields(self.sides), self.coarse.grid)

    def measure_density(self, mask: Array | None = None) -> Density | None:
        """Measure the aerated lung, or its part within the coarse `mask`. Return None if that is empty."""
        hu = self.samples[(self.sides > 0) if mask is None else mask & (self.sides > 0)]
        if not hu.size:
            return None
        millilitres = hu.size * self.coarse.grid.voxel_mm3 / 1000
        air_fraction = float(np.clip(hu / -1000, 0, 1).mean())
        return Density(
            mean_hu=round(hu.mean(), 1),
            sd_hu=round(hu.std(), 1),
            air_ml=round(millilitres * air_fraction),
            tissue_ml=round(millilitres * (1 - air_fraction)),
            share_below_950=round((hu < -950).mean(), 4),
            perc15_hu=round(np.percentile(hu, 15)),
        )

    def compute_distance(self, position: ArrayLike) -> float:
        """Return the distance in mm from `position` to the aerated lung, or infinity beyond about 60 mm."""
        crop = Volume(self.sides, self.coarse.grid).crop_around(position, 60)
        return crop.compute_distance(position) if crop.voxels.any() else np.inf


def segment_chest(scan: Volume, with_fissures: bool = True) -> ChestAnatomy:
    """Segment the lungs, airways, fissures and mediastinum of `scan`, and measure its coverage.

    `with_fissures=False` is faster, and suffices for a prior. Raise `InputError` if the slice
    spacing exceeds `MAX_SLICE_SPACING_MM` or the scan contains no lungs.
    """
    if scan.grid.spacing[0] > MAX_SLICE_SPACING_MM + 0.05:
        raise InputError(
            f"slices are {scan.grid.spacing[0]:g} mm apart; the limit is {MAX_SLICE_SPACING_MM:g} mm"
        )
    scan = Volume(np.ascontiguousarray(scan.voxels[:]), scan.grid)
    coarse = downsample_by_mean(scan, _COARSE_MM)
    body = segment_body(coarse)
    lung = segment_lungs(coarse, body)
    lung_box = scan.grid.compute_box(
        Volume(lung, coarse.grid).crop_to_foreground().grid.compute_corners(), 12.0
    )
    fine, trachea = run_concurrently(
        lambda: downsample_by_mean(scan, _FINE_MM, lung_box),
        lambda: find_trachea(coarse, body.air, lung),
    )
    airways = None
    if trachea is not None:
        airways = segment_airways(fine, trachea).crop_to_foreground()
        lung &= airways.resample(coarse.grid, fill_value=0.0) < 0.1
    sides = split_lungs(coarse, lung, body)
    for label in SIDES:
        sides[(sides == label) & ((sides == label).sum() < _MIN_LUNG_FRACTION * lung.sum())] = 0
    labelled = Volume(sides, coarse.grid)

    def build_anatomy() -> ChestAnatomy:
        blood = _segment_blood_pool(coarse, sides > 0)
        blood_hu = round(np.percentile(coarse.voxels[blood], 90)) if blood.any() else None
        return ChestAnatomy(
            coarse=Volume((coarse.voxels * dilate_mask(sides)).astype(np.int16), coarse.grid),
            samples=downsample_by_sampling(scan, _COARSE_MM) * (sides > 0),
            sides=sides,
            fissures={},
            coverage_gaps=tuple(find_coverage_gaps(labelled, body.rim)),
            airways=airways,
            blood_hu=blood_hu,
            mediastinum=segment_mediastinum(coarse, sides, airways, blood_hu),
            sharpness=measure_sharpness(
                scan, _find_pleura_positions(labelled), coarse.grid.to_position(np.argwhere(blood))
            ),
        )

    if not with_fissures:
        return build_anatomy()
    fissures, anatomy = run_concurrently(lambda: _trace_fissures(fine, labelled), build_anatomy)
    return anatomy.replace(fissures=fissures)


def _trace_fissures(scan: Volume | None, sides: Volume) -> dict[Side, tuple[Fissure, ...]]:
    fields = fill_lung_fields(sides.voxels)
    present_labels = [label for label in SIDES if (fields == label).any()]

    def trace_side(label: int) -> tuple[Fissure, ...]:
        lung = Volume(fields == label, sides.grid).crop_to_foreground()
        return (
            trace_right_fissures(scan, lung)
            if SIDES[label] == "right"
            else (trace_left_fissure(scan, lung),)
        )

    return dict(
        zip(
            (SIDES[label] for label in present_labels),
            map_parallel(trace_side, present_labels),
            strict=True,
        )
    )


def _segment_blood_pool(coarse: Volume, lung: Array) -> Array:
    """Return the uniform parts of the heart and great vessels, between the sternum and the spine."""
    box = compute_bounding_box(lung)
    crop = coarse.crop(box)
    positions = crop.grid.compute_positions()
    low, high = crop.grid.compute_corners().min(axis=0), crop.grid.compute_corners().max(axis=0)
    relative_positions = (positions - low) / np.maximum(high - low, 1)
    is_central = (
        (relative_positions > (0.33, 0.15, 0.35)) & (relative_positions < (0.7, 0.55, 0.8))
    ).all(axis=-1)
    local_min, local_max = (
        rank_filter(crop.voxels, (1, 3, 3))
        for rank_filter in (ndimage.minimum_filter, ndimage.maximum_filter)
    )
    blood = np.zeros(lung.shape, bool)
    blood[box] = is_central & (local_min > -10) & (local_max - local_min < 50 + 0.25 * local_min)
    return blood


def _find_pleura_positions(sides: Volume) -> Array:
    """Return the positions where each image row enters and leaves the lungs."""
    lung = sides.voxels > 0
    rows = np.argwhere(lung.sum(axis=2) > 5)
    lines = lung[tuple(rows.T)]
    ends = (lines.argmax(axis=1) - 0.5, lung.shape[2] - 0.5 - lines[:, ::-1].argmax(axis=1))
    return sides.grid.to_position(np.concatenate([np.column_stack([rows, end]) for end in ends]))


def add_estimated_fissures(anatomy: ChestAnatomy) -> ChestAnatomy:
    """Return `anatomy` with fissures from the shape prior if it has none, for a purged scan."""
    sides = Volume(anatomy.sides, anatomy.coarse.grid)
    return anatomy if anatomy.fissures else anatomy.replace(fissures=_trace_fissures(None, sides))


class _ChestAnatomyV1(FrozenModel):
    coarse: Volume
    samples: Array
    sides: Array
    missing: tuple[Literal["apices", "bases", "edges"], ...]


def upgrade_chest_anatomy(stored: object) -> ChestAnatomy:
    """Convert the anatomy that 0.2.0 stored. Its scan is purged, so its fissures are estimated."""
    old = _ChestAnatomyV1.model_validate(stored)
    parts = {"apices": "apex", "bases": "base", "edges": "edge"}
    untraced = ChestAnatomy(
        coarse=old.coarse,
        samples=old.samples,
        sides=old.sides,
        fissures={},
        coverage_gaps=tuple(
            CoverageGap.model_validate({"part": parts[part]}) for part in old.missing
        ),
    )
    return add_estimated_fissures(untraced)
