"""The lookup job: queries the archives for a study's missing images and for its priors."""

import logging
from collections.abc import Sequence

from agent.context import AppContext
from agent.db.models import Job, Study
from agent.db.peers import get_peer_state
from agent.db.studies import is_recent
from agent.jobs.queue import get_current_job, request_analysis
from agent.jobs.state_machine import apply_job_event, compute_retry_delay
from agent.network.interfaces import Archive, PeerError
from agent.pipeline.priors.query import PriorQuery
from agent.pipeline.priors.retrieve import RetrievalSink, StudyRetriever
from agent.runtime import clock
from cadcore.analysis.clinical_context import PriorSearchResult

log = logging.getLogger(__name__)

# The backoff starts at 8 s, since an archive rarely recovers sooner.
_SKIPPED_BACKOFF_STEPS = 3


def record_lookup_failure(job: Job, cause: str) -> None:
    """Schedule the next attempt of the lookup `job`. It is retried until it succeeds or is cancelled."""
    delay_seconds = compute_retry_delay(job.attempts + _SKIPPED_BACKOFF_STEPS)
    apply_job_event(job, "failed", delay_seconds, cause)


class PriorLookupJob:
    """Runs lookup jobs against `archives`."""

    def __init__(
        self, context: AppContext, inbox: RetrievalSink, archives: Sequence[Archive]
    ) -> None:
        self._context, self._inbox, self._archives = context, inbox, archives

    def run(self, claimed_job: Job) -> None:
        """Complete the job's study, retrieve its priors, and record the result or schedule a retry."""
        with self._context.database.read() as session:
            study = session.get(Study, claimed_job.study_id)
        if study is None:
            return
        expected_counts: dict[str, int] = {}
        failures = []
        for archive in self._archives:
            retriever = None
            try:
                retriever = StudyRetriever(self._context, self._inbox, archive, study.uid, "prior")
                self._complete_study(retriever, study, expected_counts)
                if self._context.config.poll and claimed_job.attempts and study.origin == "live":
                    self._repeat_polling(archive, retriever, study)
            except PeerError as error:
                log.info("Study %d could not be checked against the archive: %s", study.id, error)
                # Some archives fail a query for an unknown study, and still provide its priors.
                if retriever or study.last_image_at is None:
                    failures.append(str(error))
        self._inbox.drain()
        with self._context.database.read() as session:
            study = session.get_one(Study, claimed_job.study_id)
        query = None
        if study.last_image_at is not None and study.ignore_reason is None:
            (query := PriorQuery(self._context, self._inbox, self._archives, study)).run()
            failures += query.failures
        self._record_result(
            claimed_job, study, expected_counts, query, "; ".join(dict.fromkeys(failures))
        )

    def _complete_study(
        self, retriever: StudyRetriever, study: Study, expected_counts: dict[str, int]
    ) -> None:
        """Retrieve what the study lacks, and add the archive's instance counts to `expected_counts`."""
        retriever.retrieve_referenced_series()
        if study.purged_at or study.last_image_at is None:
            retriever.retrieve_images()
        local_counts = retriever.count_local_instances()
        expected_counts |= {
            series.uid: series.instance_count
            for series in retriever.series
            if series.modality == "CT" and series.instance_count and local_counts[series.uid]
        }
        if (
            clock.get_time() - (study.last_image_at or 0)
            >= self._context.config.analysis.series_timeout_seconds
        ):
            retriever.retrieve_incomplete_series()

    def _repeat_polling(self, archive: Archive, retriever: StudyRetriever, study: Study) -> None:
        """Retrieve what a poll may have failed to, since the study will leave the polled days."""
        if not study.has_no_lungs and study.ruled_purpose != "ignore" and not study.withdrawn:
            retriever.retrieve_images()
            StudyRetriever(
                self._context, self._inbox, archive, study.uid, "live"
            ).retrieve_annotations()

    def _record_result(
        self,
        claimed_job: Job,
        queried_study: Study,
        expected_counts: dict[str, int],
        query: PriorQuery | None,
        error_text: str,
    ) -> None:
        config = self._context.config
        with self._context.database.write() as session:
            for archive in self._archives:
                if query:
                    get_peer_state(session, archive.name).query_error = query.errors.get(
                        archive.name, ""
                    )
            study = session.get(Study, claimed_job.study_id)
            job = get_current_job(session, claimed_job)
            if not (study and job) or study.patient_id != queried_study.patient_id:
                return
            previous_result = study.prior_search or PriorSearchResult()
            study.expected_images = {**study.expected_images, **expected_counts}
            if query:
                study.priors_queried_at = clock.get_time()
                study.prior_search = query.build_result()
            if error_text:
                record_lookup_failure(job, error_text)
                log.warning("The lookup for study %d will be retried: %s", study.id, error_text)
            else:
                apply_job_event(job, "completed")
            if query and study.prior_search != previous_result:
                analysis = study.get_job("analysis")
                delay_seconds = max(0.0, ((analysis and analysis.due_at) or 0) - clock.get_time())
                # After an archive recovers, a result that reported its outage is revised at any age.
                send = is_recent(config, study) or (
                    study.origin == "live" and claimed_job.attempts > 0
                )
                request_analysis(config, study, "remeasure", send, delay_seconds)
