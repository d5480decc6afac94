"""Indexes received instances under their study and patient, and enqueues the resulting jobs."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.json_schemas import HEADER_SCHEMA
from agent.db.models import Instance, Origin, Patient, Study
from agent.db.patients import find_or_add_patient, find_same_id_patients, resolve_merged_patient
from agent.db.studies import UPLOAD_SENDER_PREFIX, find_study_by_uid
from agent.dicom.body_region import BodyRegion, infer_series_region
from agent.dicom.header import Header
from agent.dicom.patient_identity import PatientIdentity
from agent.jobs.queue import get_later_studies, request_analysis, request_lookup, requeue_studies
from agent.pipeline.intake.moved_instances import handle_moved_images, remove_from_purged_studies
from agent.pipeline.intake.study_metadata import update_study_metadata
from agent.pipeline.invalidation import requeue_corrected_studies
from agent.runtime import clock, limits
from agent.runtime.atomic_files import make_directory, sync_directory
from agent.runtime.pluralize import format_count
from agent.storage.tombstones import was_erased
from cadcore.reasons import make_reason

log = logging.getLogger(__name__)

_ORIGINS: tuple[Origin, ...] = ("prior", "backfill", "live")
_LOOKUP_MAX_AGE_SECONDS = 600


@dataclass(frozen=True)
class ReceivedInstance:
    """A file in the inbox, with its header and the AE title or user that sent it."""

    # Its path is the file's name within the study's directory.
    header: Header
    inbox_path: Path
    sender: str
    origin: Origin


def index_instances(context: AppContext, instances: Sequence[ReceivedInstance]) -> None:
    """Index `instances` in one transaction. It is idempotent: files are linked before the commit."""
    if not instances:
        return
    replaced_paths: list[Path] = []
    with context.database.write() as session:
        instances_by_study: dict[str, list[ReceivedInstance]] = {}
        for instance in instances:
            study_uid = _resolve_study_uid(session, instance.header)
            instances_by_study.setdefault(study_uid, []).append(instance)
        for study_uid, group in instances_by_study.items():
            if remaining := _drop_erased_instances(context, session, study_uid, group):
                replaced_paths += _index_study(context, session, study_uid, remaining)
        uids = {instance.header.sop_uid for instance in instances}
        current_files = set(session.scalars(select(Instance.file).where(Instance.uid.in_(uids))))
    for path in replaced_paths:
        if context.file_store.get_relative_path(path) not in current_files:
            path.unlink(missing_ok=True)


def _drop_erased_instances(
    context: AppContext, session: Session, study_uid: str, instances: list[ReceivedInstance]
) -> list[ReceivedInstance]:
    """Drop the retrieved `instances` that would restore erased data. A transfer or an upload may."""

    @cache
    def is_erased(identity: PatientIdentity, study_date: datetime | None) -> bool:
        if not was_erased(context.file_store, study_uid, identity, study_date):
            return False
        if study := find_study_by_uid(session, study_uid):
            # The erased patient's objects may be misfiled in another patient's study.
            return session.get_one(Patient, study.original_patient_id).external_id != identity.id
        existing_patient_id = session.scalar(
            select(Patient.id).filter_by(external_id=identity.id).limit(1)
        )
        return not existing_patient_id or was_erased(context.file_store, study_uid)

    return [
        instance
        for instance in instances
        if instance.origin == "live"
        or instance.sender.startswith(UPLOAD_SENDER_PREFIX)
        or not is_erased(instance.header.series.patient, instance.header.series.study_date)
    ]


def _resolve_study_uid(session: Session, header: Header) -> str:
    """Return the study of `header`. For an annotation, that is the study of the referenced images.

    A rejection note stays in its own study, because it does not reject images that have moved.
    """
    if header.kind == "mark":
        references_instance = Instance.uid.in_(header.referenced_instances[:500])
        is_referenced = references_instance | Instance.series_uid.in_(
            header.referenced_series[:500]
        )
        referenced_study_uids = session.scalars(
            select(Study.uid).join(Instance).where(is_referenced).distinct()
        ).all()
        if referenced_study_uids and header.series.study_uid not in referenced_study_uids:
            return referenced_study_uids[0]
    return header.series.study_uid


def _index_study(
    context: AppContext, session: Session, study_uid: str, instances: list[ReceivedInstance]
) -> list[Path]:
    """Index the `instances` of one study, enqueue its jobs, and return the files they replace."""
    config = context.config
    study = find_study_by_uid(session, study_uid) or _create_study(
        session, config, study_uid, instances[0]
    )
    supported_instances = [instance for instance in instances if instance.header.kind != "other"]
    study.other_object_count += len(instances) - len(supported_instances)
    new_instances, replaced_paths, source_studies = _store_instances(
        context, session, study, supported_instances
    )
    # A study that was retrieved as a prior is analysed if it is sent later, even with no new instance.
    origin = max(
        (study.origin, *(instance.origin for instance in supported_instances)), key=_ORIGINS.index
    )
    if not new_instances and origin == study.origin:
        return replaced_paths
    images = [instance.header for instance in new_instances if instance.header.kind == "ct"]
    # Slices that were missing change the result. Those retrieved again after a purge do not.
    has_new_live_images = bool(images) and origin == "live" and not study.purged_headers
    study.origin = origin
    for sender in {instance.sender for instance in new_instances}:
        count_text = format_count(
            sum(instance.sender == sender for instance in new_instances), "object"
        )
        record_audit(
            session,
            sender,
            audit_actions.INSTANCES_RECEIVED
            if origin == "live"
            else audit_actions.INSTANCES_RETRIEVED,
            study,
            count_text,
        )
    for source_study in source_studies | remove_from_purged_studies(session, study, images):
        handle_moved_images(context, session, source_study, study)
    if new_instances:
        is_live = new_instances[-1].origin == "live"
        update_study_metadata(
            session,
            config,
            study,
            [instance.header for instance in new_instances],
            new_instances[-1].sender,
            is_live,
        )
    if study.ruled_purpose == "ignore" or study.withdrawn:
        return replaced_paths
    study.ignore_reason = None
    send = has_new_live_images or any(instance.origin == "live" for instance in supported_instances)
    request_analysis(config, study, "remeasure", send, config.analysis.debounce_seconds)
    # For other descriptions, the archive is queried only after the images have shown lungs.
    is_chest = any(
        instance.header.kind == "ct"
        and infer_series_region(instance.header.series) == BodyRegion.CHEST
        for instance in supported_instances
    )
    is_lookup_stale = clock.get_time() - (study.priors_queried_at or 0) > _LOOKUP_MAX_AGE_SECONDS
    has_new_annotation = any(instance.header.kind != "ct" for instance in new_instances)
    is_analysis_requested = any(instance.origin != "prior" for instance in supported_instances)
    if is_analysis_requested and (
        has_new_annotation or (is_chest and is_lookup_stale and not study.has_pending_job("lookup"))
    ):
        request_lookup(config, study)
    patient_ids = [study.patient_id, *find_same_id_patients(session, study.patient_id)]
    later_studies = get_later_studies(session, patient_ids, study)
    if any(instance.header.kind == "rejection" for instance in new_instances):
        requeue_corrected_studies(session, config, later_studies)
    else:
        requeue_studies(config, later_studies, "remeasure")
    return replaced_paths


def _create_study(
    session: Session, config: Config, study_uid: str, first_instance: ReceivedInstance
) -> Study:
    series = first_instance.header.series
    patient = find_or_add_patient(
        session, config, series.patient, first_instance.sender, rename=False
    )
    study = Study(
        uid=study_uid,
        patient_id=resolve_merged_patient(session, patient).id,
        original_patient_id=patient.id,
        study_date=series.study_date,
        sender=first_instance.sender,
        origin=first_instance.origin,
        ignore_reason=make_reason("no_chest_ct"),
    )
    session.add(study)
    session.flush()
    log.info("Study %d is arriving from %s", study.id, first_instance.sender)
    return study


def _store_instances(
    context: AppContext, session: Session, study: Study, instances: list[ReceivedInstance]
) -> tuple[list[ReceivedInstance], list[Path], set[Study]]:
    """Return the instances that are not duplicates, the files they replace and their former studies."""
    if not instances:
        return [], [], set()
    directory = make_directory(context.file_store.get_received_directory(study.uid))
    uids = [instance.header.sop_uid for instance in instances]
    rows = {row.uid: row for row in session.scalars(select(Instance).where(Instance.uid.in_(uids)))}
    instance_count = session.scalar(select(func.count()).where(Instance.study_id == study.id)) or 0
    new_instances: list[ReceivedInstance] = []
    replaced_paths, source_study_ids = [], set()
    for instance in instances:
        header, target = instance.header, directory / instance.header.path
        row = rows.get(header.sop_uid)
        if row is None and instance_count + len(new_instances) >= limits.MAX_STUDY_INSTANCES:
            log.error(
                "Study %d is over the limit of %d objects", study.id, limits.MAX_STUDY_INSTANCES
            )
            target = make_directory(context.file_store.quarantine) / header.path
        with contextlib.suppress(FileExistsError):
            target.hardlink_to(instance.inbox_path)
        if target.parent != directory or (
            row and row.file == context.file_store.get_relative_path(target)
        ):
            continue
        if row is None:
            session.add(row := rows.setdefault(header.sop_uid, Instance(uid=header.sop_uid)))
        else:
            replaced_paths.append(context.file_store.root / row.file)
            source_study_ids.add(row.study_id)
        row.study_id, row.series_uid, row.kind = study.id, header.series.series_uid, header.kind
        row.file = context.file_store.get_relative_path(target)
        row.header = HEADER_SCHEMA.dump(header)
        new_instances.append(instance)
    sync_directory(directory)
    return (
        new_instances,
        replaced_paths,
        {session.get_one(Study, study_id) for study_id in source_study_ids - {study.id}},
    )
