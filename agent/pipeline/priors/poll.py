"""Polls the archives for recent studies and annotations that no sender has sent."""

import logging
from collections.abc import Sequence
from datetime import date, timedelta

from agent.context import AppContext
from agent.db.models import PeerState, Study
from agent.db.patients import find_or_add_patient, resolve_merged_patient
from agent.db.peers import get_peer_state
from agent.db.studies import find_study_by_uid
from agent.jobs.queue import request_analysis, request_lookup
from agent.network.interfaces import Archive, ArchivedStudy, PeerError
from agent.pipeline.priors.discovered_studies import (
    find_local_study,
    is_erased_study,
    is_screening_study,
    retrieve_and_enqueue,
)
from agent.pipeline.priors.job import record_lookup_failure
from agent.pipeline.priors.retrieve import RetrievalSink, StudyRetriever
from agent.runtime.heartbeats import Heartbeat
from cadcore.reasons import make_reason

log = logging.getLogger(__name__)

# Results of a longer gap would be too late to send unasked.
_MAX_CATCH_UP_SPAN = timedelta(days=30)


def poll_archives(
    context: AppContext, inbox: RetrievalSink, archives: Sequence[Archive], heartbeat: Heartbeat
) -> None:
    """Retrieve the screening studies of the last `poll.days`, and what known studies of them lack."""
    today = context.config.get_today()
    for archive in archives:
        try:
            matches = archive.find_studies(days=(_get_first_day(context, archive, today), today))
        except PeerError as error:
            log.warning("Polling is incomplete: %s", error)
            with context.database.write() as session:
                get_peer_state(session, archive.name).query_error = str(error)
            continue
        for match in matches:
            heartbeat.record_progress()
            try:
                _update_study(context, inbox, archive, match)
            except PeerError as error:
                log.warning("Polling is incomplete: %s", error)
                _queue_retry(context, archive, match, str(error))
        with context.database.write() as session:
            state = get_peer_state(session, archive.name)
            state.query_error, state.polled_on = "", today


def _get_first_day(context: AppContext, archive: Archive, today: date) -> date:
    """Return the first day to poll: `poll.days` ago or, after a longer outage, the last polled day."""
    assert context.config.poll is not None
    with context.database.read() as session:
        state = session.get(PeerState, archive.name)
    polled_on = (state and state.polled_on) or today
    first_day = min(
        today - timedelta(context.config.poll.days), max(polled_on, today - _MAX_CATCH_UP_SPAN)
    )
    if polled_on < first_day:
        log.error(
            "%s was not polled from %s to %s; use `perinode backfill` for those days",
            archive.name,
            polled_on,
            first_day,
        )
    return first_day


def _queue_retry(context: AppContext, archive: Archive, match: ArchivedStudy, cause: str) -> None:
    """Record `match` as a live study whose lookup has failed, which is retried and raises an alarm."""
    config = context.config
    with context.database.write() as session:
        if (study := find_study_by_uid(session, match.uid)) is None:
            if is_erased_study(context, match):
                return
            patient = find_or_add_patient(session, config, match.patient, archive.name, False)
            study = Study(
                uid=match.uid,
                patient_id=resolve_merged_patient(session, patient).id,
                original_patient_id=patient.id,
                study_date=match.date,
                sender=archive.name,
                origin="live",
                ignore_reason=make_reason("no_chest_ct"),
            )
            session.add(study)
            session.flush()
        elif study.origin != "live":
            study.origin = "live"
            if study.ignore_reason is None:
                request_analysis(config, study, "remeasure", send=True)
        if not study.has_pending_job("lookup"):
            request_lookup(config, study)
            if lookup := study.get_job("lookup"):
                record_lookup_failure(lookup, cause)


def _update_study(
    context: AppContext, inbox: RetrievalSink, archive: Archive, match: ArchivedStudy
) -> None:
    study = find_local_study(context, match.uid)
    if study is None or study.origin != "live":
        if is_screening_study(context.config, match):
            retrieve_and_enqueue(context, inbox, archive, match, "live", send=True)
    elif study.state != "ignored":
        retriever = StudyRetriever(context, inbox, archive, match.uid, "live")
        # The archive may have had only a part of the study when it was first retrieved.
        if study.fetched_series and not study.purged_at:
            retriever.retrieve_incomplete_series()
            if not study.lungs_covered:
                retriever.retrieve_images()
        retriever.retrieve_annotations()
