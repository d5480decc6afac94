"""ORM and OMI messages: an order for a chest CT is an appointment, until it is cancelled."""

import re
from datetime import date, timedelta

from agent.db.event_log import load_event_log
from agent.db.event_types import FollowUpEvent
from agent.db.models import Patient
from agent.dicom.body_region import BodyRegion, infer_region_from_text, is_lung_screen
from agent.network.hl7.message import Message
from agent.runtime import clock
from agent.screening.events.field_parser import MAX_APPOINTMENT_INTERVAL
from agent.screening.events.service import PendingEvent
from agent.screening.hl7_handlers.patient_matching import (
    MessageContext,
    NeedsReviewError,
    strip_null_value,
)

_CANCELLED_CODES = ("CA", "CR", "OC", "DC", "DR", "OD")
_PLACED_CODES = ("NW", "XO", "XX", "SC", "SN", "NA")
# The values of ORC-5 for a scan that has started or is complete.
_STARTED_STATUSES = ("IP", "CM", "A")
# CPT, HCPCS and LOINC codes.
_CHEST_CT_CODES = {"71250", "71260", "71270", "71271", "G0297", "24627-2", "79086-5"}
_CT = re.compile(r"(?<![a-z])(ld|hr)?ct((?![a-z])|chest|thor|lung)|computed tomograph", re.I)
_OTHER_PROCEDURE = re.compile(r"biops|guid|drain|ablat|spine|aort|\bpet\b|spect\b", re.I)
# Where senders put the appointment, the most exact first: segment, field and component.
_APPOINTMENT_FIELDS = (
    ("TQ1", 7, 1),
    ("OBR", 36, 1),
    ("ORC", 7, 4),
    ("OBR", 27, 4),
    ("OBR", 6, 1),
    ("OBR", 7, 1),
)


def handle_order(context: MessageContext, patient: Patient, order: Message) -> None:
    """Record, move or revert the appointment of one ORC group, and schedule the prefetch of priors."""
    control, state = (order.get_segment("ORC").get_text(field).upper() for field in (1, 5))
    is_cancelled = control in _CANCELLED_CODES or state in _CANCELLED_CODES
    numbers = _get_order_numbers(order)
    if not is_cancelled and (control not in _PLACED_CODES or state in _STARTED_STATUSES):
        return
    events = load_event_log(context.session, patient.id).iter_events(FollowUpEvent)
    appointments = [
        event for event, payload in events if _is_same_order(dict(payload.order), numbers)
    ]
    # A change need not repeat the procedure.
    is_chest_ct = _is_chest_ct(order) if order.get_segment("OBR").get_raw(4) else bool(appointments)
    if is_cancelled or not is_chest_ct:
        if appointments:
            context.revert_events(
                appointments, "the order was cancelled" if is_cancelled else "the order was changed"
            )
            patient.priors_due_at = None
        return
    day, today = _get_appointment_date(order), context.config.get_today()
    if appointments and day in (None, appointments[-1].occurred_on):
        return
    if day is None:
        raise NeedsReviewError("It orders a chest CT, but names no day for it")
    if abs(day - today) > MAX_APPOINTMENT_INTERVAL:
        raise NeedsReviewError(f"It orders a chest CT for {day}, which is over two years away")
    context.revert_events(appointments, "the order was changed")
    context.record_event(
        PendingEvent(
            FollowUpEvent(event="scheduled", order=tuple(numbers.items())),
            patient.id,
            occurred_on=day,
        )
    )
    if context.config.get_peers("archive"):
        # Priors that are prefetched too early would be purged before the scan.
        prefetch_delay = day - today - timedelta(max(context.config.storage.retention_days - 2, 1))
        patient.priors_due_at = clock.get_time() + max(prefetch_delay.total_seconds(), 0)


def _get_order_numbers(order: Message) -> dict[str, str]:
    control, request = order.get_segment("ORC"), order.get_segment("OBR")
    numbers = {
        "placer": control.get_text(2) or request.get_text(2),
        "filler": control.get_text(3) or request.get_text(3),
        "accession": order.get_segment("IPC").get_text(1) or request.get_text(18),
    }
    return {kind: number[:200] for kind, number in numbers.items() if strip_null_value(number)}


def _is_same_order(first: dict[str, str], second: dict[str, str]) -> bool:
    """Compare all shared identifiers, because one placer number may cover several procedures."""
    shared = first.keys() & second.keys()
    return bool(shared) and all(first[kind] == second[kind] for kind in shared)


def _is_chest_ct(order: Message) -> bool:
    request = order.get_segment("OBR")
    names = [request.get_text(field, component) for field in (4, 44) for component in (1, 2, 4, 5)]
    if _CHEST_CT_CODES.intersection(names):
        return True
    is_ct = "CT" in (request.get_text(24), order.get_segment("IPC").get_text(5)) or any(
        map(_CT.search, names)
    )
    text = " ".join(names)
    is_chest = infer_region_from_text(text) == BodyRegion.CHEST and not _OTHER_PROCEDURE.search(
        text
    )
    return is_ct and (is_chest or is_lung_screen(text))


def _get_appointment_date(order: Message) -> date | None:
    days = (
        order.get_segment(name).get_date(field, component)
        for name, field, component in _APPOINTMENT_FIELDS
    )
    return next(filter(None, days), None)
