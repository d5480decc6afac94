"""Removes images from their first study when they are resent under another Study Instance UID."""

import contextlib
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.json_schemas import HEADER_SCHEMA
from agent.db.models import ArtifactRecord, Instance, Study
from agent.db.studies import load_stored_headers, pack_headers
from agent.dicom.header import Header
from agent.dicom.series_selection import partition_study_objects
from agent.jobs.queue import get_later_studies
from agent.pipeline.invalidation import requeue_corrected_studies, withdraw_study
from agent.runtime.atomic_files import make_directory, sync_directory
from cadcore.reasons import make_reason


def remove_from_purged_studies(
    session: Session, study: Study, images: Sequence[Header]
) -> set[Study]:
    """Remove `images` from the headers of purged studies other than `study`, and return those studies.

    A purged study has no instance rows, so it is found by the series of its artifacts.
    """
    sop_uids = {header.sop_uid for header in images}
    series_uids = {header.series.series_uid for header in images}
    purged_study_ids = select(ArtifactRecord.study_id).where(
        ArtifactRecord.series_uid.in_(series_uids)
    )
    candidates = select(Study).where(Study.id.in_(purged_study_ids), Study.id != study.id)
    source_studies = set()
    for source_study in session.scalars(candidates.where(Study.purged_headers.is_not(None))).all():
        stored_images = [
            header for header in load_stored_headers(session, source_study) if header.kind == "ct"
        ]
        if not sop_uids.isdisjoint(header.sop_uid for header in stored_images):
            source_study.purged_headers = pack_headers(
                header for header in stored_images if header.sop_uid not in sop_uids
            )
            source_studies.add(source_study)
    return source_studies


def handle_moved_images(
    context: AppContext, session: Session, source: Study, target: Study
) -> None:
    """Move annotations to `target` with their images. Requeue `source`, or withdraw it if empty."""
    moved_uids = set(session.scalars(select(Instance.uid).filter_by(study_id=target.id, kind="ct")))
    directory = make_directory(context.file_store.get_received_directory(target.uid))
    is_source_empty = not partition_study_objects(load_stored_headers(session, source)).images
    for row in session.scalars(select(Instance).filter_by(study_id=source.id, kind="mark")).all():
        header = HEADER_SCHEMA.load(row.header)
        if not moved_uids.isdisjoint(header.referenced_instances) or (
            is_source_empty and not header.referenced_instances
        ):
            with contextlib.suppress(FileExistsError):
                (directory / header.path).hardlink_to(context.file_store.root / row.file)
            row.study_id = target.id
            row.file = context.file_store.get_relative_path(directory / header.path)
    sync_directory(directory)
    if is_source_empty:
        withdraw_study(session, context.config, source, make_reason("images_moved"))
    else:
        requeue_corrected_studies(
            session,
            context.config,
            [source, *get_later_studies(session, [source.patient_id], source)],
        )
