"""Records and reverts user events, and enqueues the jobs that follow from them."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.batch_queries import query_grouped_by
from agent.db.event_types import (
    EVENT_PAYLOAD_SCHEMA,
    DemographicsChanged,
    Enrolment,
    EventPayload,
    ExternalPrior,
    FinalCategorySet,
    MaskCorrection,
    MatchCorrection,
    NoduleDecided,
    Outcome,
    PatientMerge,
    Reversal,
    RiskFactorsChanged,
    ScanDateSet,
    SeedAdded,
    SignOff,
)
from agent.db.models import EventRecord, Patient, Study
from agent.db.nodules import find_observing_study_ids
from agent.db.patients import match_patient, resolve_merged_patient
from agent.db.studies import find_study_by_uid, is_recent, is_uploaded
from agent.dicom.patient_identity import PatientIdentity
from agent.jobs.queue import get_later_studies, request_analysis, requeue_studies
from agent.jobs.state_machine import AnalysisChange
from agent.pipeline.invalidation import recompute_scan_date, remove_study
from agent.pipeline.outbox import reconcile_deliveries
from agent.screening import study_reassignment
from cadcore.errors import InputError


@dataclass(frozen=True)
class PendingEvent:
    """An event that is not recorded yet. It is about either a patient or a study."""

    payload: EventPayload
    # A database ID or, from a roster, the identity of a patient who may have no record yet.
    patient: int | PatientIdentity | None = None
    study_id: int | None = None
    occurred_on: date | None = None


def record_events(
    session: Session,
    config: Config,
    pending_events: Sequence[PendingEvent],
    author: str,
    key: str = "",
    send: bool = False,
    batch: str | None = None,
) -> list[EventRecord]:
    """Append `pending_events` to the log, and return those that were not recorded before.

    `key`, or else `batch`, is an idempotency key. With `send`, the revision of an affected study is
    delivered even if the study is old.
    """
    key, batch, today = key or batch or "", batch or secrets.token_hex(8), config.get_today()
    keys = [
        _make_idempotency_key(key, author, index, pending)
        for index, pending in enumerate(pending_events)
    ]
    existing = query_grouped_by(
        session, select(EventRecord), EventRecord.idempotency_key, set(filter(None, keys))
    )
    new_events = [
        (pending, key)
        for pending, key in zip(pending_events, keys, strict=True)
        if not existing[key or ""]
    ]
    patient_ids = _enrol_patients(
        session,
        [
            pending.patient
            for pending, _ in new_events
            if isinstance(pending.patient, PatientIdentity)
        ],
    )
    events = [
        EventRecord(
            patient_id=patient_ids[pending.patient]
            if isinstance(pending.patient, PatientIdentity)
            else pending.patient,
            study_id=pending.study_id,
            kind=pending.payload.kind,
            payload=pending.payload,
            author=author,
            occurred_on=pending.occurred_on or today,
            batch=batch,
            idempotency_key=key,
        )
        for pending, key in new_events
    ]
    session.add_all(events)
    _apply_side_effects(session, config, events, send)
    return events


def revert_events(
    session: Session,
    config: Config,
    events: Sequence[EventRecord],
    author: str,
    reason: str = "",
    batch: str | None = None,
) -> None:
    """Append a reversal for each of `events`. Raise `InputError` if one is already reverted."""
    reversals = query_grouped_by(
        session, select(EventRecord), EventRecord.reverted_event_id, [event.id for event in events]
    )
    for event in events:
        if event.id in reversals or event.reverted_event_id:
            raise InputError(f"event_id={event.id} was already undone, or is itself a reversal")
    payload, batch = Reversal(reason=reason), batch or secrets.token_hex(8)
    session.add_all(
        EventRecord(
            patient_id=event.patient_id,
            study_id=event.study_id,
            kind=payload.kind,
            payload=payload,
            author=author,
            occurred_on=config.get_today(),
            batch=batch,
            reverted_event_id=event.id,
        )
        for event in events
    )
    session.flush()
    _apply_side_effects(session, config, events, send=True, is_reversal=True)


def hash_values(*values: object) -> str:
    """Return a digest of the `repr` of `values`, for a batch identifier or a table's content."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _make_idempotency_key(key: str, author: str, index: int, pending: PendingEvent) -> str | None:
    fields = (
        pending.patient,
        pending.study_id,
        pending.occurred_on,
        EVENT_PAYLOAD_SCHEMA.dump(pending.payload) if key else "",
    )
    return hashlib.sha256(f"{key} {author} {index} {fields}".encode()).hexdigest() if key else None


def _enrol_patients(
    session: Session, identities: Sequence[PatientIdentity]
) -> dict[PatientIdentity, int]:
    """Return the database ID of each of `identities`, creating the patients that are new."""
    query = select(Patient).order_by(Patient.id)
    same_id_rows = query_grouped_by(
        session, query, Patient.external_id, {identity.id for identity in identities}
    )
    rows = {}
    for identity in identities:
        candidates = same_id_rows[identity.id]
        if (row := match_patient(candidates, identity)) not in candidates:
            session.add(row)
            candidates.append(row)
        rows[identity] = row
    session.flush()
    return {identity: resolve_merged_patient(session, row).id for identity, row in rows.items()}


def _apply_side_effects(
    session: Session,
    config: Config,
    events: Sequence[EventRecord],
    send: bool,
    is_reversal: bool = False,
) -> None:
    """Enqueue the jobs for `events` or for their reversal. The commit hook updates the statuses."""
    changed_patient_ids = {
        event.patient_id or 0
        for event in events
        if isinstance(event.payload, RiskFactorsChanged | Outcome)
    }
    identity_changes = {
        event.patient_id: event.payload
        for event in events
        if isinstance(event.payload, Enrolment | DemographicsChanged)
        and event.payload.previous_identity
    }
    for (patient,) in query_grouped_by(
        session, select(Patient), Patient.id, identity_changes
    ).values():
        _set_demographics(patient, identity_changes[patient.id], is_reversal)
    merged = query_grouped_by(
        session,
        select(Patient).where(Patient.merged_into.is_not(None)),
        Patient.id,
        changed_patient_ids,
    )
    changed_patient_ids |= {patient.merged_into for (patient,) in merged.values()}
    requeue_studies(config, get_later_studies(session, changed_patient_ids), "rejudge")
    for event in events:
        if isinstance(event.payload, PatientMerge):
            source = session.get_one(Patient, event.patient_id)
            study_reassignment.reassign_studies(
                session, config, source, None if is_reversal else event.payload.target_id
            )
        elif isinstance(event.payload, ExternalPrior) and is_reversal:
            # A study that the PACS has sent since the import is kept.
            study = find_study_by_uid(session, event.payload.study_uid)
            if study and is_uploaded(study):
                remove_study(session, config, study)
        elif event.study_id:
            study = session.get_one(Study, event.study_id)
            _apply_study_side_effects(session, config, study, event.payload, send)
            if isinstance(event.payload, SignOff) and is_reversal:
                # The hold applies at once, and not only when a worker has rebuilt the findings.
                study.signed = False
                reconcile_deliveries(session, config, study)


def _set_demographics(
    patient: Patient, payload: Enrolment | DemographicsChanged, is_reversal: bool
) -> None:
    """Apply or revert `payload`. A field that has changed again since then keeps its value."""
    old, new = (
        (payload.identity, payload.previous_identity)
        if is_reversal
        else (payload.previous_identity, payload.identity)
    )
    for name in ("name", "birth_date", "sex"):
        if getattr(patient, name) == getattr(old, name):
            setattr(patient, name, getattr(new, name))


def _apply_study_side_effects(
    session: Session, config: Config, study: Study, payload: EventPayload, send: bool
) -> None:
    if isinstance(payload, Reversal):
        return
    if isinstance(payload, ScanDateSet):
        recompute_scan_date(session, config, study)
        return
    change: AnalysisChange = (
        "remeasure"
        if isinstance(payload, SeedAdded | MatchCorrection | MaskCorrection)
        else "rejudge"
    )
    if isinstance(payload, MatchCorrection):
        uids = [position.study_uid for position in payload.positions]
        named_studies = (
            select(Study).filter_by(patient_id=study.patient_id).where(Study.uid.in_(uids))
        )
        for named_study in session.scalars(named_studies).all():
            requeue_studies(
                config,
                [named_study, *get_later_studies(session, [study.patient_id], named_study)],
                change,
                send,
            )
    elif isinstance(payload, NoduleDecided):
        # Only a scan on which the nodule has not been matched needs to be measured again.
        observed = find_observing_study_ids(session, study.patient_id, payload.tracking_uid)
        for later in get_later_studies(session, [study.patient_id], study):
            requeue_studies(config, [later], change if later.id in observed else "remeasure", send)
    elif not isinstance(payload, SignOff):
        requeue_studies(config, get_later_studies(session, [study.patient_id], study), change, send)
    recent = isinstance(payload, FinalCategorySet) and is_recent(config, study)
    request_analysis(config, study, change, send or recent)
