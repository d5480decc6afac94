"""Compares the identity of uploaded studies with a patient's, coerces it, and indexes them as priors."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from pydicom import Dataset
from sqlalchemy import select
from sqlalchemy.orm import Session

from agent import PRODUCT
from agent.config import Config
from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.batch_queries import query_grouped_by
from agent.db.event_types import ExternalPrior
from agent.db.models import Instance, Patient
from agent.db.patients import get_patient_identity, get_record_ids
from agent.db.studies import UPLOAD_SENDER_PREFIX, find_study_by_uid
from agent.dicom.dates import resolve_scan_date
from agent.dicom.header import Header, read_dataset, read_header
from agent.dicom.lenient_parsing import lenient_parsing
from agent.dicom.patient_identity import PatientIdentity, match_names
from agent.dicom.series_selection import partition_study_objects, rank_stacks
from agent.pipeline.intake.indexing import ReceivedInstance, index_instances
from agent.runtime import clock
from agent.screening.events.service import PendingEvent, record_events
from agent.screening.media_import.upload import MediaUpload
from agent.storage.file_store import hash_uid
from cadcore.errors import InputError


@dataclass(frozen=True)
class ImportCandidate:
    """An uploaded study that may be attached to a patient."""

    uid: str
    identity: PatientIdentity
    scan_date: date | None
    description: str
    images: Sequence[Header]
    # The identity attributes that differ from those of the target patient.
    differences: Sequence[str]
    # Why the study cannot be attached; empty if it can.
    rejection_reason: str


def list_import_candidates(
    session: Session, config: Config, upload: MediaUpload, patient: Patient
) -> list[ImportCandidate]:
    """Return the studies of `upload`, oldest first, each checked against `patient`."""
    studies: dict[str, list[Header]] = {}
    for header in upload.images.values():
        studies.setdefault(header.series.study_uid, []).append(header)
    records = select(Patient).where(Patient.id.in_(get_record_ids(session, patient.id)))
    known_identities = [get_patient_identity(row) for row in session.scalars(records)]
    candidates = []
    for uid, headers in studies.items():
        contents = partition_study_objects(headers)
        series, (stacks, stack_error) = contents.images[0].series, rank_stacks(contents)
        acquired = resolve_scan_date(contents.images, config.get_today(), None).acquired
        existing_study = find_study_by_uid(session, uid)
        if existing_study and existing_study.patient_id == patient.id:
            rejection_reason = "the patient has it already"
        elif existing_study or query_grouped_by(
            session, select(Instance), Instance.uid, [header.sop_uid for header in headers]
        ):
            rejection_reason = "its images are filed here under another patient or study"
        elif not get_patient_identity(patient).has_valid_id:
            rejection_reason = "this patient has no ID to file it under"
        elif not stacks:
            rejection_reason = str(stack_error)
        else:
            rejection_reason = "" if acquired else "it has no plausible date"
        differences = min(
            (_find_identity_differences(series.patient, identity) for identity in known_identities),
            key=len,
        )
        description = series.description or series.series_description
        candidates.append(
            ImportCandidate(
                uid,
                series.patient,
                acquired and acquired.date(),
                description,
                contents.matching,
                differences,
                rejection_reason,
            )
        )
    return sorted(candidates, key=lambda candidate: candidate.scan_date or date.max)


def _find_identity_differences(
    media_identity: PatientIdentity, patient: PatientIdentity
) -> list[str]:
    """Return the attributes that differ. The name always counts, as other sites reuse Patient IDs."""
    traits: dict[str, bool] = {
        "ID": not media_identity.has_same_id(patient),
        "name": not match_names(media_identity.name, patient.name),
        **{str(trait): True for trait in media_identity.find_conflicts(patient)},
    }
    return [trait for trait, differs in traits.items() if differs]


def attach_external_priors(
    context: AppContext,
    upload: MediaUpload,
    patient: Patient,
    selected_uids: Collection[str],
    confirmed_uids: Collection[str],
    actor: str,
) -> int:
    """Attach the studies in `selected_uids` to `patient` as priors, and return their count.

    A study whose identity differs from the patient's must also be in `confirmed_uids`.
    """
    with context.database.read() as session:
        candidates = [
            candidate
            for candidate in list_import_candidates(session, context.config, upload, patient)
            if candidate.uid in selected_uids
        ]
    if not candidates:
        raise InputError("no study is selected; select one to attach")
    for candidate in candidates:
        if candidate.rejection_reason:
            raise InputError(
                f"the study of {candidate.scan_date} cannot be attached: {candidate.rejection_reason}"
            )
        if candidate.differences and candidate.uid not in confirmed_uids:
            traits = " and ".join(candidate.differences)
            raise InputError(
                f"the study of {candidate.scan_date} has another {traits}; confirm that it is this patient's"
            )
    for candidate in candidates:
        instances = [
            _prepare_instance(header, get_patient_identity(patient), actor)
            for header in candidate.images
        ]
        # The event is recorded before indexing, so that every attached study can be reverted.
        with context.database.write() as session:
            payload = ExternalPrior(
                study_uid=candidate.uid,
                day=candidate.scan_date,
                media_identity=candidate.identity,
                confirmed=bool(candidate.differences),
            )
            record_events(session, context.config, [PendingEvent(payload, patient.id)], actor)
            traits = " and ".join(candidate.differences)
            audit_detail = f"confirmed despite another {traits}" if traits else ""
            record_audit(session, actor, "attached a prior", patient.id, audit_detail)
        index_instances(context, instances)
    return len(candidates)


@lenient_parsing
def _prepare_instance(header: Header, identity: PatientIdentity, actor: str) -> ReceivedInstance:
    dataset = read_dataset(header.path.read_bytes())
    _coerce_patient_identity(dataset, identity)
    path = header.path.with_name(f"{hash_uid(header.sop_uid)}.dcm")
    with path.open("wb") as file:
        dataset.save_as(file, enforce_file_format=True)
        file.flush()
        os.fsync(file.fileno())
    return ReceivedInstance(
        read_header(path).replace(path=Path(path.name)), path, UPLOAD_SENDER_PREFIX + actor, "prior"
    )


def _coerce_patient_identity(dataset: Dataset, identity: PatientIdentity) -> None:
    """Overwrite the patient attributes, and keep the old values in Original Attributes Sequence."""
    values = {
        "PatientID": identity.id,
        "IssuerOfPatientID": identity.issuer,
        "PatientName": identity.name,
        "PatientBirthDate": f"{identity.birth_date:%Y%m%d}" if identity.birth_date else "",
        "PatientSex": (identity.sex or "")[:1].upper(),
    }
    if not "".join(values.values()).isascii():
        dataset.decode()
        dataset.SpecificCharacterSet = "ISO_IR 192"
    original_values, modification = Dataset(), Dataset()
    for keyword, value in values.items():
        setattr(original_values, keyword, dataset.get(keyword, ""))
        setattr(dataset, keyword, value)
    modification.ModifiedAttributesSequence = [original_values]
    modification.SourceOfPreviousValues = ""
    modification.AttributeModificationDateTime = f"{clock.get_datetime():%Y%m%d%H%M%S}"
    modification.ModifyingSystem, modification.ReasonForTheAttributeModification = PRODUCT, "COERCE"
    dataset.OriginalAttributesSequence = [
        *dataset.get("OriginalAttributesSequence", ()),
        modification,
    ]
