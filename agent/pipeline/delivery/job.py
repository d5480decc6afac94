"""The delivery job: sends the outbox to one destination, with retries and storage commitment."""

import logging
from collections.abc import Sequence

from sqlalchemy import Select, select
from sqlalchemy.orm import joinedload

from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Job, PayloadRow, PeerState, Study
from agent.db.peers import get_peer_state
from agent.jobs.errors import EXPECTED_ERRORS, describe_exception
from agent.jobs.queue import get_current_job
from agent.jobs.state_machine import TRANSITIONS, apply_job_event, compute_retry_delay
from agent.network.interfaces import (
    Destination,
    GatewayError,
    Payload,
    PeerError,
    Refused,
    Stored,
    TransferAbortedError,
)
from agent.pipeline.delivery.withdrawals import prepare_withdrawal
from agent.pipeline.outbox import (
    authorize_delivery,
    build_payload,
    is_sending_suspended,
    is_withdrawal,
    reconcile_deliveries,
)
from agent.runtime import clock
from agent.runtime.heartbeats import Heartbeat

log = logging.getLogger(__name__)

_BATCH_SIZE = 100
_MAX_PEER_DELAY_SECONDS = 30
_COMMITMENT_RETRY_SECONDS = 600
# From the second failed commitment on, the backoff skips this many doublings: it starts at 64 s.
_COMMITMENT_BACKOFF_OFFSET = 5
# The database ID of each delivery job, with its payload.
DueDeliveries = Sequence[tuple[int, Payload]]


def deliver_results(context: AppContext, destination: Destination, heartbeat: Heartbeat) -> None:
    """Send the due payloads to `destination`, and request their commitment. Back off if it fails."""
    with context.database.read() as session:
        state = session.get(PeerState, destination.name)
        is_suspended = is_sending_suspended(session, context.config, destination.name)
    if is_suspended or (state and state.next_at > clock.get_time()):
        return
    _prepare_withdrawals(context, destination)
    try:
        has_succeeded = _send_payloads(
            context, destination, _load_due_deliveries(context, destination, "pending"), heartbeat
        )
        has_succeeded |= _request_commitment(
            context, destination, _load_due_deliveries(context, destination, "committing")
        )
    except PeerError as error:
        with context.database.write() as session:
            state = get_peer_state(session, destination.name)
            if state.store_error != str(error):
                log.warning("Results wait in the outbox: %s", error)
            state.next_at = clock.get_time() + compute_retry_delay(
                state.failures, _MAX_PEER_DELAY_SECONDS
            )
            state.failures, state.store_error = state.failures + 1, str(error)
    else:
        if has_succeeded and state and state.failures:
            with context.database.write() as session:
                state = get_peer_state(session, destination.name)
                state.failures, state.store_error = 0, ""


def _select_due_deliveries(destination: Destination, state: str) -> Select[Job]:
    query = select(Job).filter_by(kind="delivery", destination=destination.name, state=state)
    return query.where(Job.due_at <= clock.get_time()).order_by(Job.attempts, Job.id)


def _prepare_withdrawals(context: AppContext, destination: Destination) -> None:
    """Write the payloads of the due withdrawals. One that fails backs off, and stops no other."""
    query = _select_due_deliveries(destination, "pending").where(Job.payload_id.is_(None))
    with context.database.read() as session:
        withdrawals = session.scalars(query.limit(_BATCH_SIZE)).all()
    for withdrawal in withdrawals:
        try:
            with context.database.write() as session:
                if job := get_current_job(session, withdrawal):
                    prepare_withdrawal(context, session, job)
                    reconcile_deliveries(
                        session, context.config, session.get_one(Study, withdrawal.study_id)
                    )
        except DATABASE_UNAVAILABLE_ERRORS:
            raise
        except Exception as error:
            _record_failure(context, withdrawal.id, error)


def _load_due_deliveries(
    context: AppContext, destination: Destination, state: str
) -> DueDeliveries:
    """Return the due deliveries in `state` that have a payload."""
    query = _select_due_deliveries(destination, state).where(Job.payload_id.is_not(None))
    with context.database.read() as session:
        return [
            (delivery.id, build_payload(context.file_store, delivery.payload))
            for delivery in session.scalars(
                query.options(joinedload(Job.payload)).limit(_BATCH_SIZE)
            )
            if delivery.payload
        ]


def _send_payloads(
    context: AppContext, destination: Destination, deliveries: DueDeliveries, heartbeat: Heartbeat
) -> bool:
    """Send `deliveries` from the first that is permitted, and return whether any got an outcome."""
    for index, (job_id, _) in enumerate(deliveries):
        heartbeat.record_progress()
        if _authorize_store(context, job_id):
            return _send_batch(context, destination, deliveries[index:], heartbeat)
    return False


def _send_batch(
    context: AppContext, destination: Destination, deliveries: DueDeliveries, heartbeat: Heartbeat
) -> bool:
    """Authorize each delivery again just before its store, and stop at the first that may not be sent."""
    pending_job_ids = [job_id for job_id, _ in deliveries]
    first_store_ids: set[int] = set()

    def record_outcome(outcome: Stored | Refused) -> None:
        _record_outcome(context, pending_job_ids[0], outcome, pending_job_ids[0] in first_store_ids)
        del pending_job_ids[0]

    try:
        for outcome in destination.send(
            [payload for _, payload in deliveries],
            lambda _: _authorize_store(context, pending_job_ids[0], first_store_ids),
        ):
            record_outcome(outcome)
            heartbeat.record_progress()
    except TransferAbortedError as error:
        # A payload that makes the peer abort is delayed, so that it does not block the queue.
        if pending_job_ids:
            record_outcome(Refused(str(error), may_be_stored=True))
        raise
    except (GatewayError, *DATABASE_UNAVAILABLE_ERRORS):
        raise
    except PeerError:
        if pending_job_ids and pending_job_ids[0] in first_store_ids:
            with context.database.write() as session:
                if delivery := session.get(Job, pending_job_ids[0]):
                    delivery.may_be_stored = False
        raise
    except Exception as error:
        if not pending_job_ids:
            raise
        cause = f"it cannot be sent to {destination.name} ({type(error).__name__})"
        record_outcome(Refused(cause, may_be_stored=True))
    return len(pending_job_ids) < len(deliveries)


def _authorize_store(
    context: AppContext, job_id: int, first_store_ids: set[int] | None = None
) -> bool:
    """Return whether the delivery `job_id` may be sent now.

    With `first_store_ids` its store follows, and the response may be lost. So `may_be_stored` is
    committed first, and `job_id` joins that set unless an earlier attempt had set the flag.
    """
    try:
        with context.database.write() as session:
            delivery = session.get(Job, job_id)
            if not (delivery and authorize_delivery(session, context.config, delivery)):
                return False
            if first_store_ids is not None and not delivery.may_be_stored:
                first_store_ids.add(job_id)
                delivery.may_be_stored = True
            return True
    except DATABASE_UNAVAILABLE_ERRORS:
        raise
    except Exception as error:
        _record_failure(context, job_id, error)
        return False


def _record_failure(context: AppContext, job_id: int, error: Exception) -> None:
    """Back off a delivery that failed before its store, so that one study blocks no other."""
    cause = describe_exception(error, context)
    log.warning(
        "Delivery job %d will be retried: %s",
        job_id,
        cause,
        exc_info=not isinstance(error, EXPECTED_ERRORS),
    )
    with context.database.write(run_hooks=False) as session:
        if (delivery := session.get(Job, job_id)) and delivery.state == "pending":
            apply_job_event(delivery, "failed", compute_retry_delay(delivery.attempts), cause)


def _record_outcome(
    context: AppContext, job_id: int, outcome: Stored | Refused, is_first_store: bool
) -> None:
    with context.database.write() as session:
        delivery = session.get(Job, job_id)
        # An operator may have dropped or resent it meanwhile.
        if not (
            delivery and delivery.payload and "stored" in TRANSITIONS["delivery"][delivery.state]
        ):
            return
        if isinstance(outcome, Refused):
            if is_first_store and not outcome.may_be_stored:
                delivery.may_be_stored = False
            delay_seconds = compute_retry_delay(delivery.attempts)
            apply_job_event(delivery, "failed", delay_seconds, outcome.cause)
            log.warning("A result of study %d was not stored: %s", delivery.study_id, outcome.cause)
            return
        study = session.get_one(Study, delivery.study_id)
        # An archive hides or deletes a rejection note with its objects, and may not commit to it.
        awaits_commitment = outcome.awaits_commitment and not is_withdrawal(delivery)
        apply_job_event(delivery, "stored_uncommitted" if awaits_commitment else "stored")
        record_audit(
            session,
            context.config.node.ae_title,
            audit_actions.RESULT_DELIVERED,
            study,
            f"{delivery.payload.name} to {delivery.destination}",
        )
        if is_withdrawal(delivery):
            reconcile_deliveries(session, context.config, study)


def _request_commitment(
    context: AppContext, destination: Destination, deliveries: DueDeliveries
) -> bool:
    if not deliveries:
        return False
    destination.request_commitment(
        [payload for _, payload in deliveries], lambda *report: record_commitment(context, *report)
    )
    query = (
        select(Job)
        .filter_by(state="committing")
        .where(Job.id.in_([job_id for job_id, _ in deliveries]))
    )
    with context.database.write() as session:
        for delivery in session.scalars(query):
            apply_job_event(
                delivery, "commitment_requested", _COMMITMENT_RETRY_SECONDS, delivery.error
            )
    return True


def record_commitment(
    context: AppContext, destination: str, committed_uids: list[str], failed_uids: list[str]
) -> None:
    """Record a storage commitment report of `destination`. Failed instances are sent again."""
    query = select(Job, PayloadRow.sop_uid).filter_by(destination=destination, state="committing")
    query = query.join(Job.payload).where(PayloadRow.sop_uid.in_([*committed_uids, *failed_uids]))
    with context.database.write() as session:
        for delivery, sop_uid in session.execute(query):
            if sop_uid in committed_uids:
                apply_job_event(delivery, "committed")
            else:
                failure_count = delivery.attempts and delivery.attempts + _COMMITMENT_BACKOFF_OFFSET
                cause = f"{destination} did not commit to keeping it"
                apply_job_event(delivery, "failed", compute_retry_delay(failure_count), cause)
