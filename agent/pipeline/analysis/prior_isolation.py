"""Measures a study without those priors that kill, hang or fail its worker."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from agent.dicom.dates import resolve_scan_date
from agent.dicom.series_selection import NoChestError, partition_study_objects
from agent.jobs.errors import WorkerUnavailableError, format_internal_error
from agent.pipeline.analysis.requests import (
    ImagesRequiredError,
    MeasureRequest,
    MeasureResult,
    NotReadyError,
)
from agent.pipeline.analysis.workers import Worker, WorkerError
from cadcore.findings import PriorStudy
from cadcore.reasons import make_reason

log = logging.getLogger(__name__)

# These describe the node or the current study, so leaving out a prior does not help.
_UNRELATED_ERRORS = (
    NotReadyError,
    NoChestError,
    ImagesRequiredError,
    WorkerUnavailableError,
    OSError,
)


def measure_with_usable_priors(
    worker: Worker, request: MeasureRequest, failure_count: int
) -> MeasureResult:
    """Run `request` in `worker`. If it fails again after `failure_count` failures, isolate the cause.

    The study is then measured alone, and its priors are added one at a time, the latest first.
    Each prior that makes the measurement fail is listed as unusable, with the error.
    """
    try:
        return _run_measurement(worker, request, {})
    except _UNRELATED_ERRORS:
        raise
    except Exception as error:
        # A first failure may be transient, and must not cost a comparison.
        if not (failure_count and request.priors):
            raise
        causes = {prior.study_uid: _describe_failure(error) for prior in request.priors}
        log.warning(
            "A measurement failed again, and is repeated with fewer priors: %s",
            _describe_failure(error),
            exc_info=not isinstance(error, WorkerError),
        )
    result = _run_measurement(worker, request, causes)
    for prior in reversed(request.priors):
        other_causes = {uid: cause for uid, cause in causes.items() if uid != prior.study_uid}
        try:
            result, causes = _run_measurement(worker, request, other_causes), other_causes
        except _UNRELATED_ERRORS:
            raise
        except Exception as error:
            causes[prior.study_uid] = _describe_failure(error)
            log.warning("A prior cannot be analysed: %s", causes[prior.study_uid])
    return result


def _describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, WorkerError) else format_internal_error(error)


def _run_measurement(
    worker: Worker, request: MeasureRequest, causes: Mapping[str, str]
) -> MeasureResult:
    """Measure without the priors in `causes`, which maps a Study Instance UID to its error."""
    failed_priors = [
        PriorStudy(
            study_uid=prior.study_uid,
            acquired=resolve_scan_date(
                partition_study_objects(prior.headers).images, request.today, prior.stated_date
            ).acquired,
            unusable=make_reason("prior_analysis_failed", cause=causes[prior.study_uid]),
        )
        for prior in request.priors
        if prior.study_uid in causes
    ]
    reduced_request = replace(
        request,
        priors=[prior for prior in request.priors if prior.study_uid not in causes],
        excluded_priors=[*request.excluded_priors, *failed_priors],
    )
    result: MeasureResult = worker.run("measure", reduced_request)
    return result
