"""Analyses one patient's files without a node."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from pydantic import ValidationError

from agent.config import (
    DEFAULT_OUTPUTS,
    AnalysisConfig,
    GuidelinesConfig,
    Output,
    format_validation_error,
)
from agent.dicom.body_region import BodyRegion, infer_series_region
from agent.dicom.directory_reader import read_headers
from agent.dicom.header import Header, SeriesAttributes
from agent.dicom.lenient_parsing import lenient_parsing
from agent.dicom.results.source_images import ResultContext
from agent.dicom.series_selection import NoChestError, partition_study_objects, rank_stacks
from agent.dicom.stack import NotAxialError
from agent.pipeline.analysis.loading.study_loader import LoadedStudy
from agent.pipeline.analysis.measure import get_scan_time, run_measurement
from agent.pipeline.analysis.render import write_results
from agent.pipeline.analysis.requests import (
    FindingsRequest,
    MeasureRequest,
    MeasureResult,
    StudyFiles,
    is_reportable,
)
from agent.pipeline.analysis.tasks import run_findings_task
from agent.pipeline.reads import Read, apply_reads
from agent.reporting.json_schema import to_public_findings
from agent.reporting.outputs import DICOM_NAME_PATTERNS, IMAGE_NAME_PATTERNS
from agent.runtime import clock
from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import assign_nodule_numbers
from cadcore.errors import InputError
from cadcore.findings import Findings, OperatingPoint, PriorStudy, Purpose
from cadcore.imaging.geometry import Point, Volume
from cadcore.reasons import make_reason
from cadcore.seeds import PointSeed, Seed

_RESULT_FILE_PATTERNS = (
    *(f"{name}.dcm" for name in DICOM_NAME_PATTERNS),
    *(f"{name}.png" for name in IMAGE_NAME_PATTERNS),
)


@lenient_parsing
def analyze(
    paths: Iterable[Path],
    out: Path,
    at: Iterable[Point] = (),
    model: Path | None = None,
    finder: bool = True,
    outputs: Sequence[Output] = DEFAULT_OUTPUTS,
    purpose: Purpose = "screening",
    insist: bool = False,
    guideline: str | None = None,
    reads: Sequence[Read] = (),
    operating_point: str = "balanced",
) -> Findings:
    """Analyse the newest study in `paths`, with the patient's earlier studies as its priors.

    Writes the objects that a node would send, and `findings.json`, into the directory `out`.

    Args:
        paths: DICOM files, or directories of them, of one patient.
        out: The output directory. Results of an earlier call are removed from it.
        at: Positions of nodules to measure, in patient (LPS) millimetres.
        model: A directory of trained models to use in place of the shipped ones.
        finder: Whether to run the detector.
        outputs: The kinds of DICOM object to write.
        purpose: `screening` or `incidental`.
        insist: Measure the positions `at` even if they seem to be on a vessel or a wall.
        guideline: The guideline for `purpose`, if not its default one.
        reads: Radiologists' input on these scans.
        operating_point: The detector's operating point.

    Raises:
        InputError: A parameter is invalid, or the files hold no chest CT of a single patient.
    """
    try:
        guidelines = GuidelinesConfig.model_validate({purpose: guideline} if guideline else {})
    except ValidationError as error:
        raise InputError(f"the guideline for {format_validation_error(error)}") from None
    try:
        validated_operating_point = AnalysisConfig.model_validate(
            {"operating_point": operating_point}
        ).operating_point
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    today = clock.get_datetime().date()
    studies = _group_studies(read_headers(paths), today)
    seeds = tuple(PointSeed(position=position, force=insist) for position in at)
    result, loaded_studies = _measure_newest_study(
        studies, seeds, today, model, validated_operating_point if finder else None
    )
    purpose_reason = make_reason("purpose_assumed" if purpose == "screening" else "purpose_stated")
    context = ClinicalContext(
        purpose=purpose, purpose_reason=purpose_reason, guideline=getattr(guidelines, purpose)
    )
    nodules = assign_nodule_numbers(result.nodules)
    context = apply_reads(context, reads, result.study.summary, nodules)
    _remove_previous_results(out)
    findings = run_findings_task(FindingsRequest(result.study, nodules, context, model=model))
    assert findings is not None
    if is_reportable(findings, result.study):
        scans = {study.scan.study_uid: study.scan for study in loaded_studies}

        def read_pixels(study_uid: str, position: Point) -> Volume | None:
            return scans[study_uid].get_volume_at(position) if study_uid in scans else None

        stacks = {study.scan.study_uid: study.stack for study in loaded_studies}
        anatomy = loaded_studies[0].scan.anatomy if loaded_studies else None
        result_context = ResultContext(findings, result.study.series, stacks, read_pixels, anatomy)
        write_results(result_context, [outputs], out, with_png=True)
    out.mkdir(parents=True, exist_ok=True)
    public_findings = to_public_findings(findings).model_dump(mode="json")
    (out / "findings.json").write_text(json.dumps(public_findings, indent=2) + "\n")
    return findings


def _measure_newest_study(
    studies: list[StudyFiles],
    seeds: tuple[Seed, ...],
    today: date,
    model: Path | None,
    operating_point: OperatingPoint | None,
) -> tuple[MeasureResult, list[LoadedStudy]]:
    """Measure the newest study, skipping one of another body region unless it covers the lungs."""
    *earlier_studies, current = studies
    patient = _get_series_attributes(current).patient
    priors, excluded_priors = [], []
    for study in earlier_studies:
        if _get_series_attributes(study).patient.is_same_patient(patient):
            priors.append(study)
        else:
            reason, acquired = make_reason("doubtful_patient"), get_scan_time(study, today)
            excluded_priors.append(
                PriorStudy(study_uid=study.study_uid, acquired=acquired, unusable=reason)
            )
    request = MeasureRequest(
        replace(current, seeds=seeds),
        today,
        priors,
        excluded_priors=excluded_priors,
        model=model,
        operating_point=operating_point,
    )
    try:
        result, loaded_studies = run_measurement(request)
    except NoChestError:
        if not earlier_studies:
            raise
    else:
        region = infer_series_region(_get_series_attributes(current))
        is_other_region = region > BodyRegion.UNSTATED and not _has_annotations(current)
        if not (earlier_studies and is_other_region) or result.study.summary.lungs_covered:
            return result, loaded_studies
    return _measure_newest_study(earlier_studies, seeds, today, model, operating_point)


def _group_studies(headers: list[Header], today: date) -> list[StudyFiles]:
    """Return one patient's CT studies, oldest first. An annotation joins the study it references."""
    images = [header for header in headers if header.kind == "ct"]
    if not images:
        raise InputError("there is no CT image among the files in `paths`")
    study_uid_by_reference = {
        uid: image.series.study_uid
        for image in images
        for uid in (image.sop_uid, image.series.series_uid)
    }
    headers_by_study: dict[str, list[Header]] = {}
    for header in headers:
        referenced_study_uids = (
            study_uid_by_reference[uid]
            for uid in (*header.referenced_instances, *header.referenced_series)
            if uid in study_uid_by_reference
        )
        study_uid = header.series.study_uid
        if study_uid not in study_uid_by_reference.values():
            study_uid = next(referenced_study_uids, study_uid)
        if study_uid in study_uid_by_reference.values():
            headers_by_study.setdefault(study_uid, []).append(header)
        elif header.kind == "mark":
            raise InputError(f"{header.path} annotates a CT that is not among the files")
    studies = [StudyFiles(uid, tuple(group)) for uid, group in headers_by_study.items()]
    if len(studies) > 1:
        studies = [study for study in studies if _has_slices(study)] or studies
    chest_studies = [
        study
        for study in studies
        if infer_series_region(_get_series_attributes(study)) <= BodyRegion.UNSTATED
        or _has_annotations(study)
    ] or studies
    identities = [_get_series_attributes(study).patient for study in chest_studies]
    if len(patient_ids := {identity.id for identity in identities if identity.has_valid_id}) > 1:
        raise InputError("the files have different Patient IDs; give one patient's files")

    def get_recency_key(study: StudyFiles) -> tuple[datetime, datetime, bool]:
        study_date = _get_series_attributes(study).study_date
        has_annotations = _has_annotations(study)
        # A scan without a plausible date is the current one if its annotations suggest so.
        is_current = has_annotations or (
            study_date and study_date.date() > today and not any(map(_has_annotations, studies))
        )
        return (
            get_scan_time(study, today) or (datetime.max if is_current else datetime.min),
            study_date or datetime.min,
            has_annotations,
        )

    return sorted(
        (
            study
            for study in studies
            if study in chest_studies or _get_series_attributes(study).patient.id in patient_ids
        ),
        key=get_recency_key,
    )


def _has_slices(study: StudyFiles) -> bool:
    stacks, error = rank_stacks(partition_study_objects(study.headers))
    return bool(stacks) or not isinstance(error, NoChestError | NotAxialError)


def _has_annotations(study: StudyFiles) -> bool:
    return any(header.kind == "mark" for header in study.headers)


def _get_series_attributes(study: StudyFiles) -> SeriesAttributes:
    return (partition_study_objects(study.headers).images or study.headers)[0].series


def _remove_previous_results(output_directory: Path) -> None:
    """Delete old results, which would mislead beside new ones, if `analyze` wrote the directory."""
    if (output_directory / "findings.json").exists():
        for path in [
            path for pattern in _RESULT_FILE_PATTERNS for path in output_directory.glob(pattern)
        ]:
            path.unlink()
