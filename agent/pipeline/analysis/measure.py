"""The measurement stage: from the files of a study and its priors to observations."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta

import numpy as np

from agent.dicom.body_region import BodyRegion
from agent.dicom.dates import resolve_scan_date
from agent.dicom.series_selection import NoChestError, partition_study_objects, rank_stacks
from agent.pipeline.analysis.loading.study_loader import LoadedStudy, has_lost_artifacts, load_study
from agent.pipeline.analysis.requests import (
    ImagesRequiredError,
    MeasuredStudy,
    MeasureRequest,
    MeasureResult,
    NotReadyError,
    StudyFiles,
)
from agent.pipeline.prior_selection import select_priors
from agent.reporting.text.reason_messages import format_input_error
from cadcore.analysis.observations import InstanceNumbers, KnownNodule, ScanSummary
from cadcore.analysis.study_measurement import measure_study
from cadcore.errors import InputError
from cadcore.findings import PriorStudy, UnprocessedAnnotation
from cadcore.models import Models, load_models
from cadcore.parallel import map_parallel
from cadcore.reasons import Reason, get_error_reason, make_reason

# A reconstruction that records only its own time is made within this interval after the scan.
_MAX_RECONSTRUCTION_DELAY = timedelta(minutes=10)


def run_measurement(request: MeasureRequest) -> tuple[MeasureResult, list[LoadedStudy]]:
    """Return the measurements, and the studies that were used, with the current one first.

    Raises `NoChestError` for another kind of study, and `NotReadyError` while images arrive.
    Raises `ImagesRequiredError` for a purged study that would lose a nodule to a damaged artifact.
    """
    files, models = request.current, load_models(request.model)
    if has_lost_artifacts(files):
        raise ImagesRequiredError(
            "its images were purged, and a file that was kept of them is damaged; send them again"
        )
    has_annotations = bool(files.seeds) or any(header.kind == "mark" for header in files.headers)
    try:
        return _measure_with_priors(request, models, has_annotations)
    except InputError as error:
        if isinstance(error, NoChestError) and not request.has_result:
            raise
        images = partition_study_objects(files.headers).images or files.headers
        summary = ScanSummary(
            study_uid=files.study_uid, acquired=get_scan_time(files, request.today)
        )
        refused_study = MeasuredStudy(
            summary=summary,
            refusal=format_input_error(error),
            series=images[-1].series,
            has_annotations=has_annotations,
        )
        return MeasureResult(refused_study), []


def _measure_with_priors(
    request: MeasureRequest, models: Models, has_annotations: bool
) -> tuple[MeasureResult, list[LoadedStudy]]:
    loaded_priors, unusable_priors = _load_priors(request, models)
    current = load_study(
        request.current,
        models,
        request.today,
        loaded_priors[-1].stack if loaded_priors else None,
        cache_volumes=True,
    )
    distinct_studies, original_uids = _merge_duplicate_studies([current, *loaded_priors])
    priors = _limit_priors(
        _filter_earlier_scans(distinct_studies, unusable_priors, request.today),
        request.max_prior_count,
        unusable_priors,
    )
    used_studies, scan = [current, *priors], current.scan
    known_nodules = [
        _map_to_original_studies(nodule, original_uids) for nodule in request.known_nodules
    ]
    summary, nodules = measure_study(
        scan, [prior.scan for prior in priors], known_nodules, request.operating_point
    )
    study = MeasuredStudy(
        summary=summary.replace(
            priors=(*request.excluded_priors, *unusable_priors, *summary.priors),
            copies=original_uids,
            unanalysed=(
                *current.unprocessed_annotations,
                *_iter_unprocessed_prior_annotations(priors),
                *summary.unanalysed,
            ),
            notes=(*_iter_notes(current, priors), *summary.notes),
            length_mm=round(current.stack.length_mm),
            instance_numbers=InstanceNumbers(
                grid=current.stack.grid,
                series=current.stack.series.series_number,
                images=current.stack.image_numbers,
            ),
        ),
        series=current.stack.series,
        fingerprint=scan.fingerprint,
        series_uids={
            loaded_study.scan.study_uid: loaded_study.stack.key for loaded_study in used_studies
        },
        has_annotations=has_annotations,
    )
    artifacts = [
        file
        for files in map_parallel(
            lambda loaded_study: [*loaded_study.write_artifacts(nodules)], used_studies
        )
        for file in files
    ]
    return MeasureResult(study, nodules, artifacts), used_studies


def _iter_notes(current: LoadedStudy, priors: list[LoadedStudy]) -> Iterator[Reason]:
    if current.date_conflict and current.scan.acquired is None:
        yield make_reason("date_not_believed", cause=current.date_conflict)
    yield from (
        loaded_study.date_conflict
        for loaded_study in (current, *priors)
        if loaded_study.date_conflict and loaded_study.scan.acquired
    )
    if current.foreign_object_count:
        yield make_reason("objects_set_apart", count=current.foreign_object_count)


def _iter_unprocessed_prior_annotations(
    priors: list[LoadedStudy],
) -> Iterator[UnprocessedAnnotation]:
    """Yield those of the latest prior only, since its own report has listed the earlier ones."""
    for prior in priors[-1:]:
        day = str(_get_acquisition_time(prior).date())
        for annotation in (
            annotation for annotation in prior.unprocessed_annotations if annotation.could_be_nodule
        ):
            yield UnprocessedAnnotation(
                reason=make_reason("marked_on_prior", day=day, cause=annotation.reason)
            )


def precompute_prior_anatomy(request: MeasureRequest) -> None:
    """Segment and cache the anatomy of the priors in `request`, if their transfers are complete."""
    with contextlib.suppress(NotReadyError):
        _load_priors(request, load_models(request.model))


def _load_priors(
    request: MeasureRequest, models: Models
) -> tuple[list[LoadedStudy], list[PriorStudy]]:
    """Return the priors that could be loaded, oldest first, and the others with their reasons."""
    loaded_priors: list[LoadedStudy] = []
    unusable_priors: list[PriorStudy] = []
    if not request.priors:
        return loaded_priors, unusable_priors
    contents = partition_study_objects(request.current.headers)
    reference_stack = next(iter(rank_stacks(contents)[0]), None)
    birth_date = (
        reference_stack and reference_stack.series.patient.known_birth_date
    ) or request.birth_date
    needs_lobes = models.risk.uses_lung_features
    for study in request.priors:
        try:
            loaded_priors.append(
                load_study(
                    replace(study, needs_lobes=needs_lobes),
                    models,
                    request.today,
                    reference_stack,
                    birth_date=birth_date,
                )
            )
        except InputError as error:
            reason = (
                make_reason("no_lungs")
                if isinstance(error, NoChestError)
                else get_error_reason(error)
            )
            acquired = get_scan_time(study, request.today)
            unusable_priors.append(
                PriorStudy(study_uid=study.study_uid, acquired=acquired, unusable=reason)
            )
    return sorted(loaded_priors, key=_get_acquisition_time), unusable_priors


def _build_unusable_prior(study: LoadedStudy, reason: Reason) -> PriorStudy:
    return PriorStudy(study_uid=study.scan.study_uid, acquired=study.scan.acquired, unusable=reason)


def _limit_priors(
    priors: list[LoadedStudy], max_count: int | None, unusable_priors: list[PriorStudy]
) -> list[LoadedStudy]:
    """Keep `max_count` of `priors`, and every reviewed one. Add the others to `unusable_priors`.

    A scan of a part of the lungs is kept only if too few scans cover them.
    """

    def get_region(study: LoadedStudy) -> BodyRegion:
        return BodyRegion.CHEST if study.scan.anatomy.is_covered else BodyRegion.NEAR

    if not max_count:
        return priors
    selected_priors = select_priors(priors, get_region, max_count, max_count)[:max_count]
    used_priors = []
    for study in priors:
        if study in selected_priors or study.files.is_reviewed:
            used_priors.append(study)
        else:
            unusable_priors.append(_build_unusable_prior(study, make_reason("beyond_limit")))
    return used_priors


def _get_acquisition_time(study: LoadedStudy) -> datetime:
    return study.scan.acquired or datetime.min


def _merge_duplicate_studies(
    studies: list[LoadedStudy],
) -> tuple[list[LoadedStudy], dict[str, str]]:
    """Return the distinct scans, and the original's UID for each duplicate, whose seeds it receives."""
    distinct_studies: list[LoadedStudy] = []
    original_uids = {}
    for study in studies:
        if original := next(
            (candidate for candidate in distinct_studies if _is_same_scan(study, candidate)), None
        ):
            original.scan.seeds = [*study.scan.seeds, *original.scan.seeds]
            original_uids[study.scan.study_uid] = original.scan.study_uid
        else:
            distinct_studies.append(study)
    return distinct_studies, original_uids


def _map_to_original_studies(nodule: KnownNodule, original_uids: dict[str, str]) -> KnownNodule:
    moved_positions = {
        original_uids[uid]: position
        for uid, position in nodule.positions.items()
        if uid in original_uids
    }
    return nodule.replace(
        positions=moved_positions | nodule.positions,
        decided_in={original_uids.get(uid, uid) for uid in nodule.decided_in},
    )


def _filter_earlier_scans(
    studies: list[LoadedStudy], unusable_priors: list[PriorStudy], today: date
) -> list[LoadedStudy]:
    """Return the `studies` acquired before the first, oldest first. Add others to `unusable_priors`."""
    # Two different scans cannot have one acquisition time, so an anonymiser has set such times.
    if len({study.scan.acquired for study in studies}) < len(studies):
        for study in studies:
            study_date = study.stack.series.study_date
            if (
                study_date
                and study.scan.acquired
                and study_date.date() <= today
                and not study.files.stated_date
            ):
                study.scan.acquired = study_date
    current_time, priors = studies[0].scan.acquired, []
    for study in studies[1:]:
        prior_time = study.scan.acquired
        if (
            current_time
            and prior_time
            and (
                prior_time.date() < current_time.date()
                or (time() < prior_time.time() and prior_time < current_time)
            )
        ):
            priors.append(study)
        elif not (current_time and prior_time):
            unusable_priors.append(
                _build_unusable_prior(
                    study, (not prior_time and study.date_conflict) or make_reason("undated")
                )
            )
        elif prior_time.date() == current_time.date():
            unusable_priors.append(_build_unusable_prior(study, make_reason("not_earlier")))
    return sorted(priors, key=_get_acquisition_time)


def _is_same_scan(first: LoadedStudy, second: LoadedStudy) -> bool:
    """Return whether one is a re-imported copy, or another reconstruction, of the other."""
    scans = first.scan, second.scan
    if len({scan.acquired and scan.acquired.date() for scan in scans}) > 1:
        return False
    acquisition_times = [
        scan.acquired for scan in scans if scan.acquired and scan.acquired.time() != time()
    ]
    if (
        len(acquisition_times) == 2
        and abs(acquisition_times[0] - acquisition_times[1]) > _MAX_RECONSTRUCTION_DELAY
    ):
        return False
    return bool(
        np.linalg.norm(np.subtract(*(scan.anatomy.aerated_lung.centroid for scan in scans))) < 3
    )


def get_scan_time(study: StudyFiles, today: date) -> datetime | None:
    """Return the acquisition time of `study` from its headers, or None if it is not plausible."""
    return resolve_scan_date(
        partition_study_objects(study.headers).images, today, study.stated_date
    ).acquired
