"""Collects from the database what a worker needs to load one study."""

from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.event_log import EventLog
from agent.db.event_types import MaskCorrection, MatchCorrection, SeedAdded
from agent.db.models import Study
from agent.pipeline.analysis.requests import StudyFiles
from agent.runtime import clock
from agent.storage.artifacts import load_artifact_files
from agent.storage.headers import load_received_headers
from cadcore.seeds import MaskCorrectionSeed, MatchCorrectionSeed, PointSeed, Seed


def build_study_files(
    context: AppContext, session: Session, study: Study, event_log: EventLog
) -> StudyFiles:
    """Return the headers, seeds, artifacts and cache directories of `study`."""
    idle_seconds = clock.get_time() - (study.last_image_at or 0)
    return StudyFiles(
        study_uid=study.uid,
        headers=load_received_headers(session, context.file_store, study),
        seeds=collect_event_seeds(study, event_log),
        artifact_directory=context.file_store.get_artifact_directory(study.uid),
        cache_directory=context.file_store.get_cache_directory(study.uid),
        decoded_directory=context.file_store.get_decoded_directory(study.uid),
        artifacts=tuple(load_artifact_files(session, context.file_store, [study.uid])),
        expected_image_counts=study.expected_images,
        is_receiving=study.origin == "live"
        and idle_seconds < context.config.analysis.series_timeout_seconds,
        stated_date=event_log.get_stated_scan_date(study.id),
    )


def collect_event_seeds(study: Study, event_log: EventLog) -> tuple[Seed, ...]:
    """Return the seeds on `study` from users' added nodules, mask edits and match corrections."""
    seeds: dict[object, Seed] = {}
    for event in event_log.get_active_events():
        payload = event.payload
        if isinstance(payload, SeedAdded) and event.study_id == study.id:
            seeds[event.id] = PointSeed(
                position=payload.position_mm, force=payload.force, event_id=event.id
            )
        elif isinstance(payload, MaskCorrection) and event.study_id == study.id:
            for part in payload.parts:
                seeds[event.id, part.position_mm] = MaskCorrectionSeed(
                    position=part.position_mm,
                    mask=part.mask,
                    is_separate=payload.is_separate,
                    event_id=event.id,
                )
        elif isinstance(payload, MatchCorrection):
            for position in (
                position for position in payload.positions if position.study_uid == study.uid
            ):
                # A nodule has one corrected position per scan, so a later correction replaces it.
                seeds.pop(payload.tracking_uid, None)
                seeds[payload.tracking_uid] = MatchCorrectionSeed(
                    position=position.position_mm,
                    tracking_uid=payload.tracking_uid,
                    absent=position.absent,
                    event_id=event.id,
                )
    return tuple(seeds.values())
