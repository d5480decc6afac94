"""The Python API: CT volumes in, `Findings` out, with no DICOM or database."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from os import PathLike
from pathlib import Path
from typing import Self, get_args

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.findings_builder import build_findings
from cadcore.analysis.observations import assign_nodule_numbers, derive_uid
from cadcore.analysis.scan import Scan
from cadcore.analysis.study_measurement import measure_study
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.errors import InputError
from cadcore.findings import (
    GUIDELINES_BY_PURPOSE,
    Acquisition,
    Findings,
    GuidelineName,
    OperatingPoint,
    Purpose,
    RiskFactors,
)
from cadcore.imaging.geometry import Volume, as_point
from cadcore.imaging.itk_conversion import from_itk_image
from cadcore.models import Models, load_models
from cadcore.reasons import make_reason
from cadcore.seeds import PointSeed


@dataclass(frozen=True, eq=False)
class CtScan:
    """One chest CT of a patient.

    Attributes:
        image: Attenuation in HU, in any axis order, positioned in patient (LPS) millimetres.
        scan_date: Required of every scan in a comparison, and for a due date.
        points: The (x, y, z) position in mm of each nodule that a radiologist has confirmed.
        acquisition: The technique. Without it, emphysema is not measured.
    """

    image: sitk.Image
    scan_date: date | None = None
    points: Sequence[ArrayLike] = ()
    acquisition: Acquisition | None = None

    @classmethod
    def from_array(
        cls,
        voxels: ArrayLike,
        *,
        spacing: Sequence[float],
        origin: Sequence[float],
        direction: ArrayLike,
        scan_date: date | None = None,
        points: Sequence[ArrayLike] = (),
        acquisition: Acquisition | None = None,
    ) -> Self:
        """Build a scan from an array and its geometry, by SimpleITK's conventions.

        The geometry has no default, since a guessed one could exchange left and right.

        Args:
            voxels: HU, indexed [slice, row, column].
            spacing: Millimetres between columns, rows and slices, in that order.
            origin: The LPS position in mm of `voxels[0, 0, 0]`.
            direction: A 3 by 3 matrix whose columns are the LPS directions of increasing column,
                row and slice index.
        """
        array = np.asarray(voxels)
        if array.ndim != 3 or array.dtype.kind not in "iuf":
            raise InputError(
                f"voxels has shape {array.shape} and dtype {array.dtype}; expected a 3-D numeric array"
            )
        spacing_mm = _parse_vector("spacing", spacing, 3)
        if min(spacing_mm) <= 0:
            raise InputError(f"spacing is {spacing_mm}; expected positive millimetres")
        matrix = np.reshape(_parse_vector("direction", direction, 9), (3, 3))
        if not np.allclose(matrix.T @ matrix, np.eye(3), atol=1e-3):
            raise InputError(f"direction is {matrix.tolist()}; expected orthonormal columns")
        image = sitk.GetImageFromArray(_to_hounsfield_units(array, "voxels"))
        image.SetSpacing(spacing_mm)
        image.SetOrigin(_parse_vector("origin", origin, 3))
        image.SetDirection(matrix.ravel().tolist())
        return cls(image, scan_date, points, acquisition)


def analyze_scan(
    scan: CtScan | sitk.Image,
    priors: Sequence[CtScan] = (),
    *,
    risk_factors: RiskFactors | None = None,
    purpose: Purpose = "screening",
    guideline: GuidelineName | None = None,
    operating_point: OperatingPoint | None = "balanced",
    model_directory: str | PathLike[str] | None = None,
) -> Findings:
    """Detect, segment, track and classify the nodules of `scan`, as the node does.

    Args:
        scan: The current scan. A bare image is a scan with no date and no points.
        priors: Earlier scans of the same patient, in any order. Identity is not checked.
        risk_factors: Age, sex and history. The findings list what was assumed instead.
        purpose: "screening" or "incidental".
        guideline: By default "lung_rads" for screening and "fleischner" otherwise; or "bts".
        operating_point: The detector's: "sensitive", "balanced" or "specific". None measures
            only the scans' points.
        model_directory: The output of `perinode train`, instead of the shipped models.

    Raises:
        InputError: An argument is invalid, or an image is not a CT of the lungs.
    """
    _check_choice("purpose", purpose, get_args(Purpose))
    guideline = guideline or GUIDELINES_BY_PURPOSE[purpose][0]
    _check_choice(f"guideline for {purpose}", guideline, GUIDELINES_BY_PURPOSE[purpose])
    _check_choice("operating_point", operating_point, (*get_args(OperatingPoint), None))
    current = scan if isinstance(scan, CtScan) else CtScan(scan)
    _check_chronology(current, priors)
    models = load_models(None if model_directory is None else Path(model_directory))
    prepared_current = _prepare_scan(current, "scan", models, with_fissures=True)
    prepared_priors = [
        _prepare_scan(prior, f"priors[{index}]", models, models.risk.uses_lung_features)
        for index, prior in enumerate(priors)
    ]
    prepared_priors.sort(key=lambda prior: prior.acquired or datetime.min)
    context = ClinicalContext(
        factors=risk_factors or RiskFactors(),
        purpose=purpose,
        purpose_reason=make_reason(
            "purpose_assumed" if purpose == "screening" else "purpose_stated"
        ),
        guideline=guideline,
    )
    return analyze_prepared_scan(prepared_current, prepared_priors, context, operating_point)


def analyze_prepared_scan(
    current: Scan,
    priors: Sequence[Scan] = (),
    context: ClinicalContext | None = None,
    operating_point: OperatingPoint | None = None,
) -> Findings:
    """Measure scans whose anatomy is already segmented, and build the findings of `current`."""
    summary, nodules = measure_study(current, priors, operating_point=operating_point)
    return build_findings(
        summary, assign_nodule_numbers(nodules), context or ClinicalContext(), current.models
    )


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def _check_chronology(current: CtScan, priors: Sequence[CtScan]) -> None:
    """Require each prior to be dated before `current`, and no two on the same day."""
    scan_dates = [_get_scan_date(current)]
    for index, prior in enumerate(priors):
        prior_date = _get_scan_date(prior) if isinstance(prior, CtScan) else None
        if prior_date is None or scan_dates[0] is None:
            raise InputError(f"scan and priors[{index}] must each be a CtScan with a scan_date")
        if prior_date > scan_dates[0] or prior_date in scan_dates:
            raise InputError(
                f"priors[{index}].scan_date is {prior_date}; expected a date before "
                f"{scan_dates[0]} that no other prior has"
            )
        scan_dates.append(prior_date)


def _get_scan_date(scan: CtScan) -> date | None:
    if scan.scan_date is not None and not isinstance(scan.scan_date, date):
        raise InputError(f"scan_date is {scan.scan_date!r}; expected a datetime.date")
    return scan.scan_date.date() if isinstance(scan.scan_date, datetime) else scan.scan_date


def _parse_vector(name: str, values: ArrayLike, length: int) -> list[float]:
    try:
        vector = np.asarray_chkfinite(values, float).reshape(length)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {values!r}; expected {length} finite numbers") from None
    return list(map(float, vector))


def _to_hounsfield_units(voxels: np.ndarray, name: str) -> np.ndarray:
    """Round to 16-bit integers, which is what the node decodes from DICOM."""
    if voxels.dtype == np.int16:
        return voxels
    if not np.isfinite(voxels).all():
        raise InputError(f"{name} has values that are not numbers (NaN or infinite)")
    limits = np.iinfo(np.int16)
    return np.asarray(voxels.astype(np.float32).round().clip(limits.min, limits.max), np.int16)


def _prepare_scan(scan: CtScan, name: str, models: Models, with_fissures: bool) -> Scan:
    """Orient the image and segment its chest anatomy. Errors call the scan `name`."""
    if not isinstance(scan.image, sitk.Image):
        raise InputError(
            f"{name} holds a {type(scan.image).__name__}; expected a SimpleITK image. "
            "For an array, use CtScan.from_array"
        )
    seeds = [
        PointSeed(position=as_point(_parse_vector(f"{name}.points[{index}]", point, 3)))
        for index, point in enumerate(scan.points)
    ]
    oriented = from_itk_image(scan.image, name)
    volume = Volume(_to_hounsfield_units(oriented.voxels, name), oriented.grid)
    try:
        anatomy = segment_chest(volume, with_fissures)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    scan_date = _get_scan_date(scan)
    digest = hashlib.sha256(volume.voxels.data)
    digest.update(volume.grid.compute_corners().tobytes())
    fingerprint = digest.hexdigest()
    return Scan(
        study_uid=derive_uid(f"{fingerprint} {scan_date}"),
        acquired=datetime.combine(scan_date, time()) if scan_date else None,
        fingerprint=fingerprint,
        anatomy=anatomy,
        pixels=[volume],
        models=models,
        seeds=seeds,
        acquisition=scan.acquisition,
    )
