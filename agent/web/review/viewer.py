"""Data routes of the viewer: a scan's geometry and masks, its planes, and its displacement field."""

import base64
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import JSONResponse, Response

from agent.context import AppContext
from agent.db.models import Study
from agent.db.studies import load_findings
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA
from agent.reporting.images.canvas import get_nodule_colour
from agent.storage.artifacts import get_artifact_paths, load_artifact_files
from agent.web.auth import AnyUser, ContextDependency
from agent.web.rendering import PathInteger, ShortText, get_or_404
from agent.web.review.mpr import MprVolume, load_mpr_volume, resample_nearest
from cadcore.findings import ImagePlane, Nodule
from cadcore.imaging.geometry import Grid, Volume

router = APIRouter()
# The displacement field is subsampled by this stride along each axis.
_FIELD_STRIDE = 2


def _load_volume_or_404(context: AppContext, study: Study, series_key: str | None) -> MprVolume:
    if (scan := load_mpr_volume(context, study, series_key)) is None:
        raise HTTPException(404, f"Study {study.id} has no usable series.")
    return scan


def _serialize_grid(grid: Grid) -> dict[str, Any]:
    """Return the origin, spacing and shape of `grid`, each in x, y, z order."""
    return {
        "origin": grid.origin.tolist(),
        "spacing": grid.spacing[::-1].tolist(),
        "shape": grid.shape[::-1],
    }


def _encode_base64(values: Any) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _serialize_nodule(nodule: Nodule, study_uid: str, grid: Grid) -> dict[str, Any] | None:
    timepoint = next(
        (candidate for candidate in nodule.history if candidate.study_uid == study_uid), None
    )
    if timepoint is None or timepoint.position_mm is None:
        return None
    is_current = timepoint is nodule.history[-1]
    mask, measurement = (
        (nodule.mask, nodule.measurement) if is_current else (timepoint.mask, timepoint.measurement)
    )
    position = list(measurement.position_mm if measurement else timepoint.position_mm)
    encoded_mask = None
    if measurement and measurement.calipers and measurement.calipers.plane == "axial":
        position[2] = measurement.calipers.long_ends[0][2]
    if mask:
        mask_grid = grid.crop(grid.compute_box(mask.grid.compute_corners()))
        voxels = resample_nearest(Volume(mask.voxels.astype(np.uint8), mask.grid), mask_grid, 0)
        encoded_mask = _serialize_grid(mask_grid) | {
            "bits": _encode_base64(np.packbits(voxels, bitorder="little"))
        }
    return {
        "number": nodule.number,
        "label": str(nodule.number)
        if nodule.confirmed and mask is not None
        else f"{nodule.number}?",
        "colour": "rgb({}, {}, {})".format(*get_nodule_colour(nodule.number)),
        "position": position,
        "mask": encoded_mask,
    }


def _load_study_pair(
    context: AppContext, study_id: int, scan_study_id: int
) -> tuple[Study, Study, dict[str, str]]:
    """Return both studies, and the key of each compared series by Study Instance UID."""
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
        scan_study = get_or_404(session, Study, scan_study_id)
        if scan_study.patient_id != study.patient_id:
            raise HTTPException(
                404, f"Studies {study_id} and {scan_study_id} are of different patients."
            )
        session.refresh(study, ["findings", "measured_study"])
    return (
        study,
        scan_study,
        MEASURED_STUDY_SCHEMA.load(study.measured_study).series_uids
        if study.measured_study
        else {},
    )


@router.get("/studies/{study_id}/scans/{scan_study_id}")
def get_scan_geometry(
    context: ContextDependency, _: AnyUser, study_id: PathInteger, scan_study_id: PathInteger
) -> Response:
    """Return the geometry of the scan of `scan_study_id`, with the nodules of `study_id` on it."""
    study, scan_study, series_keys = _load_study_pair(context, study_id, scan_study_id)
    scan = _load_volume_or_404(context, scan_study, series_keys.get(scan_study.uid))
    findings = load_findings(study)
    grid, stack = scan.grid, scan.stack
    slice_centres = grid.centre + np.outer(
        np.arange(grid.shape[0]) - (grid.shape[0] - 1) / 2, grid.steps[0]
    )
    image_numbers, nodules = stack.image_numbers, findings.nodules if findings else ()
    return JSONResponse(
        _serialize_grid(grid)
        | {
            "key": series_keys.get(scan_study.uid, ""),
            "series": stack.series.series_number,
            "images": [
                image_numbers[stack.grid.find_nearest_index(centre)[0]] for centre in slice_centres
            ],
            "purged": not stack.is_on_disk,
            "nodules": [
                *filter(
                    None, (_serialize_nodule(nodule, scan_study.uid, grid) for nodule in nodules)
                )
            ],
        }
    )


@router.get("/studies/{study_id}/planes/{plane}/{index}")
def get_plane_pixels(
    context: ContextDependency,
    _: AnyUser,
    study_id: PathInteger,
    plane: ImagePlane,
    index: PathInteger,
    series_key: Annotated[ShortText, Query(alias="key")] = "",
    slab_mm: Annotated[float, Query(alias="slab", ge=0, le=20)] = 0,
    count: Annotated[int, Query(ge=1, le=8)] = 1,
) -> Response:
    """Return `count` planes from `index` on, as little-endian int16 HU that the viewer windows."""
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
    scan = _load_volume_or_404(context, study, series_key or None)
    if index >= (plane_count := scan.count_planes(plane)):
        raise HTTPException(
            404, f"index={index} must be less than {plane_count}, the number of {plane} slices."
        )
    planes = [
        scan.extract_plane(plane, plane_index, slab_mm)
        for plane_index in range(index, min(index + count, plane_count))
    ]
    return Response(np.array(planes, "<i2").tobytes(), media_type="application/octet-stream")


@router.get("/studies/{study_id}/scans/{scan_study_id}/alignment")
def get_displacement_field(
    context: ContextDependency, _: AnyUser, study_id: PathInteger, scan_study_id: PathInteger
) -> Response:
    """Return the displacement in mm from points of `study_id` to their positions on `scan_study_id`."""
    *studies, series_keys = _load_study_pair(context, study_id, scan_study_id)
    with context.database.read() as session:
        anatomy_paths = [
            get_artifact_paths(
                load_artifact_files(session, context.file_store, [study.uid]),
                "lung_map",
                series_keys.get(study.uid, ""),
            )
            for study in studies
        ]
    if not all(anatomy_paths):
        raise HTTPException(
            404,
            f"Studies {study_id} and {scan_study_id} have not both been segmented for registration.",
        )
    return JSONResponse(_compute_displacement_field(*(paths[0] for paths in anatomy_paths)))


@lru_cache(maxsize=8)
def _compute_displacement_field(*anatomy_paths: Any) -> dict[str, Any]:
    # Imported lazily: otherwise only the worker processes load the registration code.
    from agent.pipeline.analysis.loading.anatomy_cache import ANATOMY_FORMAT
    from cadcore.tracking.registration import register_lungs

    first, second = map(ANATOMY_FORMAT.read, anatomy_paths)
    if first is None or second is None:
        raise HTTPException(404, "The stored anatomy of one of these scans is missing or damaged.")
    registration = register_lungs(first, second)
    field = registration.field[:, ::_FIELD_STRIDE, ::_FIELD_STRIDE, ::_FIELD_STRIDE]
    grid = Grid(registration.grid.origin, registration.grid.steps * _FIELD_STRIDE, field.shape[1:])
    return _serialize_grid(grid) | {
        "displacements": _encode_base64(np.moveaxis(field, 0, -1).astype("<f4"))
    }
