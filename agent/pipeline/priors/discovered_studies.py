"""Filters and retrieves the studies that polling and backfill find in an archive."""

import re

from agent.config import SCREENING_PATTERN, Config
from agent.context import AppContext
from agent.db.models import Origin, Study
from agent.db.studies import find_study_by_uid
from agent.jobs.queue import request_analysis
from agent.network.interfaces import Archive, ArchivedStudy
from agent.pipeline.priors.retrieve import RetrievalSink, StudyRetriever
from agent.storage.tombstones import was_erased


def find_local_study(context: AppContext, study_uid: str) -> Study | None:
    """Return the study `study_uid` from the database, or None."""
    with context.database.read() as session:
        return find_study_by_uid(session, study_uid)


def is_screening_study(config: Config, match: ArchivedStudy) -> bool:
    """Return whether `match` may contain a CT, and its description matches `poll.description`."""
    pattern = config.poll.description if config.poll else SCREENING_PATTERN
    return match.may_contain_ct and bool(
        re.search(pattern.pattern, match.description, re.IGNORECASE)
    )


def is_erased_study(context: AppContext, match: ArchivedStudy) -> bool:
    """Return whether `match` was erased, and has not been sent again since."""
    has_tombstone = was_erased(context.file_store, match.uid, match.patient, match.date)
    return has_tombstone and find_local_study(context, match.uid) is None


def retrieve_and_enqueue(
    context: AppContext,
    inbox: RetrievalSink,
    archive: Archive,
    match: ArchivedStudy,
    origin: Origin,
    send: bool,
) -> None:
    """Retrieve `match` unless it was erased, and queue its analysis. With `send`, it is delivered."""
    if is_erased_study(context, match):
        return
    # It is retrieved as a prior, so that the analysis starts once, with images and annotations.
    retriever = StudyRetriever(context, inbox, archive, match.uid, "prior")
    if retriever.retrieve_images():
        retriever.retrieve_annotations()
    with context.database.write() as session:
        study = find_study_by_uid(session, match.uid)
        if study and study.state != "ignored":
            if study.origin != "live":
                study.origin = origin
            request_analysis(context.config, study, "remeasure", send)
