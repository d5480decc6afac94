"""The analysis job: its measurement, findings and render stages run in a worker, outside any lock."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from sqlalchemy import update
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Job, Study
from agent.db.studies import get_latest_result, get_patient_studies
from agent.dicom.completeness import find_incomplete_series, has_consecutive_numbers
from agent.dicom.series_selection import NoChestError
from agent.jobs.errors import WorkerUnavailableError, describe_exception, format_internal_error
from agent.jobs.queue import get_current_job, request_lookup
from agent.jobs.state_machine import JobEvent, apply_job_event
from agent.network.transfer_tracker import TransferState
from agent.pipeline.analysis import persistence, request_builder
from agent.pipeline.analysis.prior_isolation import measure_with_usable_priors
from agent.pipeline.analysis.requests import (
    ImagesRequiredError,
    MeasureRequest,
    MeasureResult,
    NotReadyError,
    RenderResult,
    is_reportable,
)
from agent.pipeline.analysis.workers import Worker, WorkerError
from agent.pipeline.outbox import build_payload_rows, reconcile_deliveries
from agent.runtime import clock
from agent.screening.follow_up.projection import mark_status_failed
from agent.storage.tombstones import remove_erased_directories
from cadcore.reasons import make_reason

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
_BLOCKED_RETRY_SECONDS = 5
_MAX_BLOCKED_RETRY_SECONDS = 60
_MIN_DELAY_SECONDS = 0.2


class StaleJobError(Exception):
    """The study changed, or was erased, while the stage ran."""


def mark_job_failed(context: AppContext, claimed_job: Job, error: Exception) -> None:
    """Give up `claimed_job` after `error`. It loads no study and runs no hooks, so it cannot fail on one."""
    cause = format_internal_error(error)
    log.error("Study %d is marked as failed: %s", claimed_job.study_id, cause, exc_info=error)
    with context.database.write(run_hooks=False) as session:
        if job := get_current_job(session, claimed_job):
            apply_job_event(job, "abandoned", error=cause)
            statement = (
                update(Study)
                .filter_by(id=claimed_job.study_id)
                .values(state="failed", reason=cause)
            )
            mark_status_failed(
                session,
                session.scalars(statement.returning(Study.patient_id)).one(),
                context.config,
            )


def _is_missing_images(study: Study, request: MeasureRequest) -> bool:
    """Return whether the archive has more images of a series than are stored."""
    return bool(find_incomplete_series(request.current.headers, study.expected_images))


class AnalysisJob:
    """Runs the current stage of `claimed_job`. `index_inbox` indexes the instances received so far."""

    def __init__(
        self, context: AppContext, worker: Worker, claimed_job: Job, index_inbox: Callable[[], None]
    ) -> None:
        self._context = context
        self._worker = worker
        self._job = claimed_job
        self._index_inbox = index_inbox

    def run(self, transfer_state: TransferState | None = None) -> bool:
        """Run the stage or, with a `transfer_state`, run speculatively before the job is due.

        Returns whether another speculative run has work to do.
        """
        try:
            return self._run_stage(transfer_state)
        except StaleJobError:
            # Its worker may have written files after the study was erased.
            remove_erased_directories(self._context.file_store, self._context.database)
        except DATABASE_UNAVAILABLE_ERRORS:
            raise
        except Exception as error:
            mark_job_failed(self._context, self._job, error)
        return False

    def _run_stage(self, transfer_state: TransferState | None) -> bool:
        stages = {
            "measuring": self._run_measure_stage,
            "judging": self._run_findings_stage,
            "rendering": self._run_render_stage,
        }
        try:
            if transfer_state is not None:
                return self._run_speculatively(transfer_state)
            stages[self._job.state]()
        except (StaleJobError, *DATABASE_UNAVAILABLE_ERRORS):
            raise
        except NotReadyError as error:
            self._apply_event("postponed", self._get_remaining_timeout(), str(error))
        except NoChestError as error:
            log.info("Study %d is ignored: %s", self._job.study_id, error)
            with self._write_study("cancelled") as (_, study):
                study.ignore_reason = make_reason("chest_not_confirmed", cause=str(error))
                study.has_no_lungs = True
        except ImagesRequiredError as error:
            self._request_images(str(error))
        except persistence.WrongResultError as error:
            log.warning("Study %d gets no new revision: %s", self._job.study_id, error)
            with self._read_study() as (_, study):
                # A withdrawn study needs no result, so its job raises no alarm.
                event: JobEvent = "cancelled" if study.withdrawn else "abandoned"
            self._apply_event(event, error="" if study.withdrawn else str(error))
        except (WorkerUnavailableError, OSError) as error:
            cause = describe_exception(error, self._context)
            log.warning("Study %d must wait: %s", self._job.study_id, cause)
            # A blocked job's deadline is when it was first blocked, so the delay doubles.
            blocked_seconds = clock.get_time() - (self._job.deadline or clock.get_time())
            delay_seconds = max(blocked_seconds, _BLOCKED_RETRY_SECONDS)
            self._apply_event("blocked", min(delay_seconds, _MAX_BLOCKED_RETRY_SECONDS), cause)
        except Exception as error:
            self._record_failure(error)
        return False

    def _run_speculatively(self, transfer_state: TransferState) -> bool:
        """Fill the caches, and store a measurement only if the transfer of the scan is complete."""
        with self._read_study() as (session, study):
            if study.last_image_at is None or study.withdrawn:
                return False
            request = request_builder.build_measure_request(self._context, session, study)
            lookup = study.get_job("lookup")
            is_fetching = bool(lookup and lookup.state == "queued") and not study.priors_queried_at
        if transfer_state == TransferState.RECEIVING:
            has_more: bool = self._worker.run("prepare", request, not is_fetching)
            remove_erased_directories(self._context.file_store, self._context.database)
            return has_more
        try:
            result = self._worker.run(
                "measure", replace(request, priors=()) if is_fetching else request
            )
        except (NotReadyError, NoChestError):
            return False
        self._index_inbox()
        with self._read_study() as (session, study):
            lookup = study.get_job("lookup")
            if (
                is_fetching
                or (lookup and lookup.state == "queued")
                or self._needs_lookup(study, request)
            ):
                return False
            is_due = (self._job.due_at or 0) <= clock.get_time()
            if _is_missing_images(study, request) or not (
                is_due or self._is_transfer_complete(study, result, transfer_state)
            ):
                return False
        with self._write_study("measured") as (session, study):
            persistence.store_measurements(self._context, session, study, result)
        return False

    def _is_transfer_complete(
        self, study: Study, result: MeasureResult, transfer_state: TransferState
    ) -> bool:
        """Return whether the debounce can end early. Every second slice alone looks like a complete scan."""
        summary = result.study.summary
        instance_numbers = summary.instance_numbers.images if summary.instance_numbers else ()
        is_complete = summary.lungs_covered and has_consecutive_numbers(instance_numbers)
        idle_seconds = clock.get_time() - (study.last_image_at or 0)
        has_debounce_elapsed = idle_seconds >= self._context.config.analysis.debounce_seconds
        return has_debounce_elapsed or bool(transfer_state == TransferState.CLOSED and is_complete)

    def _run_measure_stage(self) -> None:
        with self._read_study() as (session, study):
            request = request_builder.build_measure_request(self._context, session, study)
            needs_lookup = self._needs_lookup(study, request)
            withdrawal = request_builder.build_withdrawal_result(session, study)
        if withdrawal:
            with self._write_study("measured") as (session, study):
                persistence.store_measurements(self._context, session, study, withdrawal)
        elif study.last_image_at is None or study.withdrawn:
            self._apply_event("cancelled")
        elif needs_lookup:
            if study.priors_queried_at is None:
                self._worker.run("confirm_chest", request)
            with self._write_study("postponed") as (_, study):
                request_lookup(self._context.config, study)
        else:
            result = measure_with_usable_priors(self._worker, request, self._job.attempts)
            # Slices that arrived meanwhile make the job stale.
            self._index_inbox()
            with self._write_study("measured") as (session, study):
                persistence.store_measurements(self._context, session, study, result)

    def _run_findings_stage(self) -> None:
        with self._read_study() as (session, study):
            request = (
                request_builder.build_findings_request(self._context, session, study)
                if study.measured_study
                else None
            )
        findings = self._worker.run("build_findings", request) if request else None
        with self._write_study("findings_built" if findings else "remeasure") as (_, study):
            if findings:
                persistence.store_findings(study, findings, self._job.send)

    def _run_render_stage(self) -> None:
        with self._read_study() as (session, study):
            request = replace(
                request_builder.build_render_request(self._context, session, study),
                will_send=self._job.send,
            )
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, request.output_directory, ignore_errors=True)
            should_render = request.previous or is_reportable(request.findings, request.study)
            rendered = self._worker.run("render", request) if should_render else RenderResult()
            self._index_inbox()
            with self._write_study("rendered") as (session, study):
                if rendered.is_revision:
                    persistence.store_revision(
                        self._context, session, study, request.study.series, rendered.payloads
                    )
                elif rendered.payloads and (result := get_latest_result(session, study)):
                    result.payloads += build_payload_rows(
                        self._context.file_store, rendered.payloads
                    )
                    session.flush()
                session.get_one(Job, self._job.id).send = False
                reconcile_deliveries(session, self._context.config, study, self._job.send)
                # A commit that seems to fail may have happened, and its files must then be there.
                cleanup.pop_all()

    def _needs_lookup(self, study: Study, request: MeasureRequest) -> bool:
        """Return whether no lookup has run, or none since the series timed out with images missing."""
        config = self._context.config
        if not config.get_peers("archive") or study.has_pending_job("lookup"):
            return False
        if study.priors_queried_at is None:
            return True
        stalled_at = (study.last_image_at or 0) + config.analysis.series_timeout_seconds
        return (
            _is_missing_images(study, request)
            and study.priors_queried_at < stalled_at <= clock.get_time()
        )

    def _get_remaining_timeout(self) -> float:
        """Return the seconds until the series timeout, from the last image of any study of the patient."""
        with self._read_study() as (session, study):
            studies = get_patient_studies(session, study.patient_id)
        last_image_at = max((candidate.last_image_at or 0 for candidate in studies), default=0)
        remaining_seconds = (
            last_image_at + self._context.config.analysis.series_timeout_seconds - clock.get_time()
        )
        return max(remaining_seconds, _MIN_DELAY_SECONDS)

    def _request_images(self, cause: str) -> None:
        """Queue a lookup, which retrieves purged images. If that has not helped, give up the job."""
        log.warning("Study %d cannot be measured: %s", self._job.study_id, cause)
        if self._job.attempts or not self._context.config.get_peers("archive"):
            self._apply_event("abandoned", error=cause)
            return
        with self._context.database.write() as session:
            job = self._require_current_job(session)
            apply_job_event(job, "failed", _BLOCKED_RETRY_SECONDS, cause)
            request_lookup(self._context.config, session.get_one(Study, job.study_id))

    def _record_failure(self, error: Exception) -> None:
        # A library's message might quote a header, so only those of `WorkerError` are repeated.
        is_worker_error = isinstance(error, WorkerError)
        cause = str(error) if is_worker_error else format_internal_error(error)
        log.error(
            "Study %d failed: %s",
            self._job.study_id,
            cause,
            exc_info=None if is_worker_error else error,
        )
        attempts = self._job.attempts + 1
        self._apply_event(
            "abandoned" if attempts >= MAX_ATTEMPTS else "failed", 2 * attempts, cause
        )

    def _apply_event(self, event: JobEvent, delay_seconds: float = 0, error: str = "") -> None:
        with self._context.database.write() as session:
            apply_job_event(self._require_current_job(session), event, delay_seconds, error)

    def _require_current_job(self, session: Session) -> Job:
        if (job := get_current_job(session, self._job)) is None:
            raise StaleJobError
        return job

    @contextmanager
    def _read_study(self) -> Iterator[tuple[Session, Study]]:
        with self._context.database.read() as session:
            yield session, session.get_one(Study, self._require_current_job(session).study_id)

    @contextmanager
    def _write_study(self, event: JobEvent) -> Iterator[tuple[Session, Study]]:
        with self._context.database.write() as session:
            apply_job_event(job := self._require_current_job(session), event)
            yield session, session.get_one(Study, job.study_id)
