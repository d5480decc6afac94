"""Multiplanar reformats of a CT, on a grid along the patient axes whatever the patient position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage

from agent.context import AppContext
from agent.db.models import Study
from agent.dicom.pixels import open_volume
from agent.dicom.series_selection import partition_study_objects, rank_stacks
from agent.dicom.stack import Stack
from agent.storage.artifacts import get_artifact_paths, load_artifact_files, read_patches
from agent.storage.headers import load_received_headers
from cadcore.base_model import Array
from cadcore.findings import ImagePlane
from cadcore.imaging.geometry import Grid, Volume

PADDING_VALUE = -32768
_PLANE_AXES: dict[ImagePlane, int] = {"axial": 0, "coronal": 1, "sagittal": 2}


@dataclass(frozen=True)
class MprVolume:
    """A series, and the patient-aligned grid on which its planes are extracted."""

    stack: Stack
    grid: Grid
    # The complete scan or, after the purge, the retained patches around its nodules.
    volumes: Sequence[Volume]

    def count_planes(self, plane: ImagePlane) -> int:
        """Return the number of slices in the orientation `plane`."""
        return self.grid.shape[_PLANE_AXES[plane]]

    def extract_plane(self, plane: ImagePlane, index: int, slab_mm: float = 0) -> Array:
        """Return slice `index` in HU without interpolation, or the MIP of `slab_mm` around it."""
        axis, box = _PLANE_AXES[plane], [slice(0, size) for size in self.grid.shape]
        half_thickness = int(slab_mm / 2 / self.grid.spacing[axis])
        box[axis] = slice(
            max(index - half_thickness, 0), min(index + half_thickness + 1, self.grid.shape[axis])
        )
        slab = self.grid.crop(tuple(box))
        values = np.full(slab.shape, PADDING_VALUE, np.int16)
        for volume in self.volumes:
            np.maximum(values, resample_nearest(volume, slab, PADDING_VALUE), out=values)
        return np.asarray(values.max(axis=axis))


def resample_nearest(volume: Volume, grid: Grid, fill_value: int) -> Array:
    """Resample `volume` onto `grid` by nearest neighbour, with `fill_value` outside it."""
    cropped = volume.crop_around(grid.compute_corners(), 0)
    start = cropped.grid.to_index(grid.origin)
    steps = cropped.grid.to_index(grid.origin + grid.steps) - start
    # Most scans are aligned with the patient axes, where a flip is ten times as fast as resampling.
    if cropped.grid.shape == grid.shape and np.allclose(np.abs(steps), np.eye(3), atol=1e-4):
        expected_start = np.where(np.diag(steps) < 0, np.array(grid.shape) - 1, 0)
        if np.abs(start - expected_start).max() < 0.01:
            return np.flip(cropped.voxels, tuple(np.flatnonzero(expected_start)))
    return np.asarray(
        ndimage.affine_transform(
            cropped.voxels, steps.T, start, grid.shape, None, 0, "grid-constant", fill_value
        )
    )


def _build_patient_aligned_grid(grid: Grid) -> Grid:
    """Return an axis-aligned grid over `grid`. Its voxels are the same unless the gantry was tilted."""
    corners = grid.compute_corners()
    spacing = np.array([abs(grid.steps[0, 2]), *[grid.spacing[1:].min()] * 2])
    shape = np.rint(np.ptp(corners, axis=0)[::-1] / spacing).astype(int) + 1
    return Grid.from_spacing(corners.min(axis=0), spacing, tuple(shape.tolist()))


# Each entry holds decoded slices, so the cache is small.
@lru_cache(maxsize=4)
def _load_cached_volume(
    context: AppContext, study_id: int, series_key: str | None, *_cache_key: object
) -> MprVolume | None:
    with context.database.read() as session:
        study = session.get_one(Study, study_id)
        stacks, _ = rank_stacks(
            partition_study_objects(load_received_headers(session, context.file_store, study))
        )
        artifacts = load_artifact_files(session, context.file_store, [study.uid])
    if not stacks:
        return None
    stack = min(
        stacks,
        key=lambda candidate: (
            candidate.key != series_key,
            candidate.fingerprint != study.fingerprint,
        ),
    )
    patch_paths = get_artifact_paths(artifacts, "patch", stack.key)
    volume = open_volume(stack, context.file_store.get_decoded_directory(study.uid))
    volumes = [volume] if stack.is_on_disk else read_patches(patch_paths)
    return MprVolume(stack, _build_patient_aligned_grid(stack.grid), volumes)


def load_mpr_volume(
    context: AppContext, study: Study, series_key: str | None = None
) -> MprVolume | None:
    """Return the series with `series_key`, or else the analysed one, or None if none is usable."""
    patches_version = study.purged_at and study.findings_built_at
    return _load_cached_volume(
        context, study.id, series_key, study.fingerprint, study.last_image_at, patches_version
    )
