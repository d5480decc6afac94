"""Routes a message to its handlers in one transaction, which commits before the acknowledgment."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sqlalchemy import func, select
from sqlalchemy.orm import Session, joinedload, undefer

from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.models import EventRecord, MessageRow, Patient
from agent.db.patients import resolve_merged_patient
from agent.dicom.patient_identity import PatientIdentity
from agent.network.hl7.message import APPLICATION, Message
from agent.screening.follow_up.change_tracking import mark_patient_changed
from agent.screening.hl7_handlers import adt
from agent.screening.hl7_handlers.orm import handle_order
from agent.screening.hl7_handlers.oru import handle_report, split_reports
from agent.screening.hl7_handlers.patient_matching import (
    MessageContext,
    NeedsReviewError,
    PatientMatch,
    match_identities,
    parse_identities,
)
from cadcore.errors import InputError

_MESSAGE_TYPES = ("ADT", "ORM", "OMI", "ORU")
_UPDATE_EVENTS = ("A08", "A31")
_MERGE_EVENTS = ("A40", "A34")
_MAX_GROUP_COUNT = 200
NEEDS_REVIEW = MessageRow.review_reason != ""


def handle_message(app_context: AppContext, message: Message) -> None:
    """Apply each PID group of `message` once. Ignore unsupported types and our own messages.

    Raise `InputError` if the message is invalid.
    """
    header = message.header
    if header.get_text(9) not in _MESSAGE_TYPES or header.get_text(3) == APPLICATION:
        return
    if header.get_text(11) in ("T", "D"):
        raise InputError(f"MSH-11 is {header.get_text(11)} (training or debugging); it must be P")
    if not (groups := message.split_groups("PID")):
        raise InputError("the message has no PID segment")
    if max(len(message.get_segments(name)) for name in ("PID", "ORC", "OBR")) > _MAX_GROUP_COUNT:
        raise InputError(f"the message is over the limit of {_MAX_GROUP_COUNT} patients or orders")
    name = (
        f"hl7:{'@'.join(filter(None, (header.get_text(3), header.get_text(4))))[:100] or 'unnamed'}"
    )
    with app_context.database.write() as session:
        for group in groups:
            # Without the header, whose time may differ when the message is sent again.
            key = hashlib.sha256(
                repr((name, header.get_raw(9), header.get_text(10), group.lines[1:])).encode()
            ).hexdigest()
            if not session.scalar(select(MessageRow.id).filter_by(key=key)):
                _handle_patient_group(MessageContext(session, app_context.config, name, key), group)


def _handle_patient_group(context: MessageContext, group: Message) -> None:
    session = context.session
    pid = group.get_segment("PID")
    is_merge = group.header.get_text(9, 2) in _MERGE_EVENTS
    identities = parse_identities(context.config, pid, 3, pid)
    retired_identities = (
        parse_identities(context.config, group.get_segment("MRG"), 1, pid) if is_merge else []
    )
    if is_merge and not (identities and retired_identities):
        raise InputError("a merge needs a record number in both PID-3 and MRG-1")
    match = match_identities(session, identities)
    retired_match = match_identities(session, retired_identities)
    if not (matches := [candidate for candidate in (match, retired_match) if candidate]):
        return
    handlers: Sequence[Callable[[], None]] = (
        [
            partial(
                _handle_merge,
                context,
                matches,
                retired_match or retired_identities[0],
                match or identities[0],
            )
        ]
        if is_merge
        else list(_iter_handlers(context, matches[0], group))
    )
    review_reasons = []
    for handler in handlers:
        try:
            with session.begin_nested():
                handler()
        except NeedsReviewError as error:
            review_reasons.append(f"{error}.")
    should_store_text = (
        review_reasons
        or is_merge
        or session.scalar(select(EventRecord.id).filter_by(batch=context.batch).limit(1))
    )
    row = MessageRow(
        key=context.batch,
        sender=context.author,
        review_reason=" ".join(dict.fromkeys(review_reasons)),
    )
    row.patient_id, row.other_patient_id = matches[0].record.id, matches[-1].record.id
    row.text = "\n".join(group.lines) if should_store_text else ""
    session.add(row)
    if row.review_reason:
        mark_patient_changed(session, row.patient_id)


def _require_review(reason: str) -> None:
    raise NeedsReviewError(reason)


def _handle_merge(
    context: MessageContext, matches: Sequence[PatientMatch], *pair: PatientMatch | PatientIdentity
) -> None:
    for match in matches:
        if match.conflict:
            raise NeedsReviewError(f"It merges two records. {match.conflict}")
    adt.apply_merge(context, *pair)


def _iter_handlers(
    context: MessageContext, match: PatientMatch, group: Message
) -> Iterator[Callable[[], None]]:
    message_type = group.header.get_text(9)
    event = group.header.get_text(9, 2)
    pid = group.get_segment("PID")
    patient = resolve_merged_patient(context.session, match.record)
    is_update = event in _UPDATE_EVENTS
    if match.conflict and not (is_update and adt.may_be_corrected(context, match)):
        yield partial(_require_review, match.conflict)
    elif message_type == "ORU":
        yield from (
            partial(handle_report, context, patient, report) for report in split_reports(group)
        )
    elif message_type != "ADT":
        yield from (
            partial(handle_order, context, patient, order) for order in group.split_groups("ORC")
        )
    else:
        if is_update:
            yield partial(adt.update_demographics, context, match, pid)
        yield partial(adt.record_death, context, patient, pid)


def count_pending_messages(session: Session) -> int:
    """Return the number of messages that await review."""
    return session.scalar(select(func.count()).where(NEEDS_REVIEW)) or 0


def list_pending_messages(
    session: Session, max_count: int, patient_id: int = 0
) -> Sequence[MessageRow]:
    """Return the messages that await review: those of `patient_id` first, then the oldest."""
    records = select(Patient.id).filter_by(merged_into=patient_id)
    is_requested = (MessageRow.patient_id == patient_id) | MessageRow.patient_id.in_(records)
    query = select(MessageRow).where(NEEDS_REVIEW).order_by(is_requested.desc(), MessageRow.id)
    query = query.limit(max_count)
    return session.scalars(
        query.options(joinedload(MessageRow.patient), undefer(MessageRow.text))
    ).all()


def resolve_message(session: Session, row: MessageRow, actor: str) -> None:
    """Mark the message `row` as reviewed by `actor`."""
    if row.review_reason:
        row.review_reason = ""
        mark_patient_changed(session, row.patient_id)
        record_audit(session, actor, "settled a message", row.patient_id, f"message {row.id}")
