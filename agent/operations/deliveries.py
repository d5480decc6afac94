"""The commands that resend, redirect and drop deliveries."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from agent.config import Config, is_output_requested
from agent.context import AppContext
from agent.db import audit_actions
from agent.db.audit import record_audit
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import Job, PeerState, Study
from agent.db.studies import find_study, get_latest_result
from agent.jobs.queue import request_analysis
from agent.jobs.state_machine import apply_job_event
from agent.network.interfaces import Destination
from agent.network.peers import build_destinations
from agent.pipeline.outbox import (
    is_withdrawal,
    list_current_payloads,
    load_deliveries,
    queue_payload,
    reconcile_deliveries,
)
from agent.reporting.outputs import list_object_names
from cadcore.errors import InputError

# Only an unfinished delivery has a deadline.
IS_PENDING_DELIVERY: ColumnElement[bool] = (Job.kind == "delivery") & Job.deadline.is_not(None)


def get_destination(config: Config, name: str) -> Destination:
    """Return the destination called `name`, or raise `InputError`."""
    destinations = {destination.name: destination for destination in build_destinations(config)}
    if name not in destinations:
        raise InputError(
            f"{name} is not a destination; those are {', '.join(destinations) or 'none'}"
        )
    return destinations[name]


def _select_destinations(config: Config, name: str | None) -> Sequence[Destination]:
    if config.node.silent:
        raise InputError("the node is in silent mode, and sends nothing")
    if not (
        destinations := [get_destination(config, name)] if name else build_destinations(config)
    ):
        raise InputError("the node has no destination")
    return destinations


def resend_results(
    context: AppContext, study_identifiers: Sequence[str], to: str | None, actor: str
) -> int:
    """Queue each study's latest revision for the destination `to`, or for all. Return the study count.

    The hold for review still applies. Withdrawals that were dropped are queued again too.
    """
    destinations = _select_destinations(context.config, to)
    with context.database.write() as session:
        studies = {find_study(session, identifier) for identifier in study_identifiers}
        for study in studies:
            if not _enqueue_latest_result(session, context.config, study, destinations):
                raise InputError(f"study {study.id} has no result to send")
            record_audit(session, actor, audit_actions.RESULT_RESENT, study, to or "")
    return len(studies)


def _enqueue_latest_result(
    session: Session, config: Config, study: Study, destinations: Sequence[Destination]
) -> bool:
    """Queue the latest result, and request any output that it lacks. Return False if there is none."""
    if (result := get_latest_result(session, study)) is None:
        return False
    reconcile_deliveries(session, config, study)
    for destination in destinations:
        for delivery in load_deliveries(session, study):
            is_dropped_withdrawal = is_withdrawal(delivery) and delivery.state == "dropped"
            if is_dropped_withdrawal and delivery.destination == destination.name:
                # It is prepared again, since a later message may have replaced the wrong one.
                delivery.payload = None
                apply_job_event(delivery, "resent")
        for payload in list_current_payloads(result):
            if is_output_requested(payload.name, destination.outputs):
                _requeue_delivery(queue_payload(session, study, payload, destination.name))
    reconcile_deliveries(session, config, study)
    required_names = list_object_names(
        FINDINGS_SCHEMA.load(result.findings), [destination.outputs for destination in destinations]
    )
    if required_names - {payload.name for payload in result.payloads}:
        request_analysis(config, study, "rejudge", send=True)
    return True


def _requeue_delivery(delivery: Job) -> None:
    """Make `delivery` due now, even if it has been sent."""
    if delivery.state == "committing":
        apply_job_event(delivery, "dropped")
    if delivery.state not in ("held", "superseded"):
        apply_job_event(delivery, "hurried" if delivery.state == "pending" else "resent")


def drop_deliveries(
    context: AppContext,
    destination: str,
    study_identifiers: Sequence[str],
    actor: str,
    to: str | None = None,
) -> int:
    """Drop the pending deliveries to `destination`, and return the study count.

    An empty `study_identifiers` selects all studies. With `to`, queue the results there instead.
    """
    destinations = _select_destinations(context.config, to) if to else ()
    if to == destination:
        raise InputError(f"cannot redirect from {destination} to itself; name another destination")
    pending_query = select(Job).filter_by(destination=destination).where(IS_PENDING_DELIVERY)
    with context.database.read() as session:
        study_ids = set(session.scalars(pending_query.with_only_columns(Job.study_id)))
        study_ids &= {
            find_study(session, identifier).id for identifier in study_identifiers
        } or study_ids
    if not study_ids:
        subject = "nothing of those studies" if study_identifiers else "nothing"
        raise InputError(f"{subject} waits for {destination}")
    action = audit_actions.RESULT_REDIRECTED if to else audit_actions.RESULT_DROPPED
    detail = f"{destination} to {to}" if to else destination

    def drop_batch(session: Session, batch_ids: Sequence[int]) -> None:
        for delivery in session.scalars(pending_query.where(Job.study_id.in_(batch_ids))).all():
            apply_job_event(delivery, "dropped")
        for study in session.scalars(select(Study).where(Study.id.in_(batch_ids))).all():
            if destinations:
                _enqueue_latest_result(session, context.config, study, destinations)
            record_audit(session, actor, action, study, detail)

    context.database.write_in_batches(sorted(study_ids), drop_batch)
    return len(study_ids)


def delete_removed_peer_states(context: AppContext) -> None:
    """Delete the state of unconfigured peers, and the query error of those that are not archives."""
    archives = [peer.ae_title for peer in context.config.get_peers("archive")]
    peer_names = [
        *archives,
        *(destination.name for destination in build_destinations(context.config)),
    ]
    with context.database.write() as session:
        session.execute(delete(PeerState).where(PeerState.ae_title.not_in(peer_names)))
        session.execute(
            update(PeerState).where(PeerState.ae_title.not_in(archives)).values(query_error="")
        )
