"""ADT messages: demographics, deaths and merges."""

from sqlalchemy import select

from agent.db.event_log import load_event_log
from agent.db.event_types import (
    DemographicsChanged,
    DetailsChanged,
    FollowUpEvent,
    PatientDetail,
    PatientMerge,
)
from agent.db.models import Patient
from agent.db.patients import get_patient_identity, resolve_merged_patient
from agent.db.studies import get_patient_studies, get_scan_day
from agent.dicom.patient_identity import PatientIdentity, match_names
from agent.network.hl7.message import NULL_VALUE, Segment
from agent.screening.events.field_parser import MAX_FIELD_LENGTHS
from agent.screening.events.service import PendingEvent
from agent.screening.hl7_handlers.patient_matching import (
    MessageContext,
    NeedsReviewError,
    PatientMatch,
    strip_null_value,
)
from agent.screening.patient_merge import merge_records
from cadcore.errors import InputError


def may_be_corrected(context: MessageContext, match: PatientMatch) -> bool:
    """Return whether a message may overwrite the birth date or sex: no scan confirms the roster's."""
    previous, current = get_patient_identity(match.record), match.identity
    same_id_query = select(Patient.id).filter_by(external_id=previous.id)
    return (
        previous.issuer == current.issuer
        and bool(match_names(previous.name, current.name))
        and len(context.session.scalars(same_id_query).all()) == 1
        and not get_patient_studies(context.session, match.record.merged_into or match.record.id)
    )


def update_demographics(context: MessageContext, match: PatientMatch, pid: Segment) -> None:
    """Record the changes of name, birth date, sex, phone and address in the segment `pid`."""
    previous = get_patient_identity(match.record)
    current = previous.replace(
        **{name: value for name, value in match.identity if value and name not in ("id", "issuer")}
    )
    if current != previous:
        context.record_patient_event(
            match.record, DemographicsChanged(identity=current, previous_identity=previous)
        )
    patient = resolve_merged_patient(context.session, match.record)
    phone_number = pid.get_text(13, 12) or " ".join(
        filter(None, (pid.get_text(13, component) for component in (5, 6, 7)))
    )
    stated: dict[PatientDetail, str] = {
        "phone": pid.get_text(13) or phone_number,
        "address": ", ".join(
            filter(
                None, (strip_null_value(pid.get_text(11, component)) for component in range(1, 7))
            )
        ),
    }
    values = {
        name: None if pid.get_raw(field) == NULL_VALUE else stated[name][: MAX_FIELD_LENGTHS[name]]
        for name, field in zip(stated, (13, 11), strict=True)
        if stated[name] or pid.get_raw(field) == NULL_VALUE
    }
    if changed := {
        name: value for name, value in values.items() if value != getattr(patient, name)
    }:
        context.record_patient_event(patient, DetailsChanged(values=changed))


def record_death(context: MessageContext, patient: Patient, pid: Segment) -> None:
    """Record the death in PID-29 or PID-30. Raise `NeedsReviewError` if it is implausible."""
    events = load_event_log(context.session, patient.id).iter_events(FollowUpEvent)
    is_recorded = any(payload.reason == "died" for _, payload in events)
    indicator = pid.get_text(30).upper()[:1]
    day, today = pid.get_date(29), context.config.get_today()
    if indicator == "N" and (is_recorded or day):
        raise NeedsReviewError("It says that the patient is alive, but there is a date of death")
    if is_recorded or not (day or indicator == "Y"):
        return
    last_scan = max(
        map(get_scan_day, get_patient_studies(context.session, patient.id)), default=None
    )
    if day and not (last_scan or patient.birth_date or day) <= day <= today:
        raise NeedsReviewError(f"Its date of death, {day}, is in the future or before a scan")
    context.record_event(
        PendingEvent(FollowUpEvent(event="left", reason="died"), patient.id, occurred_on=day)
    )


def apply_merge(
    context: MessageContext,
    retired: PatientMatch | PatientIdentity,
    surviving: PatientMatch | PatientIdentity,
) -> None:
    """Merge `retired` into `surviving`. An unknown ID gets a record, so that its scans are found."""
    session = context.session
    source, target = (_get_or_create_record(context, party) for party in (retired, surviving))
    if (
        resolve_merged_patient(session, source) is resolve_merged_patient(session, target)
        and target.merged_into is None
    ):
        return
    if source.merged_into or target.merged_into:
        raise NeedsReviewError("It merges a record that is already merged in another way")
    # Records that were merged into the retired one are merged into the new survivor.
    earlier_merges = [
        event for event, _ in load_event_log(session, source.id).iter_events(PatientMerge)
    ]
    try:
        context.revert_events(
            earlier_merges, "the record that it was merged into is merged in turn"
        )
        for event in earlier_merges:
            context.record_event(PendingEvent(PatientMerge(target_id=target.id), event.patient_id))
        merge_records(session, context.config, source, target, context.author, confirmed=False)
    except InputError as error:
        raise NeedsReviewError(f"It merges two records, but {error}") from None


def _get_or_create_record(
    context: MessageContext, party: PatientMatch | PatientIdentity
) -> Patient:
    if isinstance(party, PatientMatch):
        return party.record
    row = Patient(external_id=party.id, **party.model_dump(exclude={"id"}))
    context.session.add(row)
    context.session.flush()
    return row
