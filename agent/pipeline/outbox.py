"""Makes each destination converge on the current permitted revision of each study.

A delivery job exists for each payload and destination. Together they record what the destination
should hold, and `Job.may_be_stored` records what it has been sent. `reconcile_deliveries` queues
the difference, and `authorize_delivery` repeats that immediately before each store.

A withdrawal is a delivery job with a `key`. It gets its payload just before it is first sent.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, joinedload, selectinload

from agent.config import Config, is_output_requested
from agent.db.models import Job, PayloadRow, PeerState, Result, Study
from agent.dicom.header import SopReference
from agent.jobs.queue import request_analysis, request_history_pdf
from agent.jobs.state_machine import apply_job_event, create_job
from agent.network.hl7.oru import has_final_status
from agent.network.hl7.retraction import read_report_key
from agent.network.interfaces import Destination, Payload
from agent.network.peers import build_destinations
from agent.pipeline.revocation import revoke_wrong_results
from agent.runtime import clock
from agent.storage.file_store import FileStore

DELIVERED_STATES = ("sent", "committing", "committed")
WITHDRAWAL_NAME = "withdrawal"
_UNSENT_STATES = ("held", "pending")
# A delivery that waits for another job is woken when that ends. These bound the fallback's delay.
_MIN_WAIT_SECONDS = 30
_MAX_WAIT_SECONDS = 3600


def reconcile_deliveries(
    session: Session, config: Config, study: Study, send: bool = False
) -> None:
    """Queue the difference between what each destination should hold of `study` and what it was sent.

    A wrong revision is withdrawn wherever it may have arrived, and an outdated one is not sent. The
    latest goes to each destination that had an earlier one or, with `send`, to all. It is idempotent.
    """
    query = select(Result).filter_by(study_id=study.id).options(selectinload(Result.payloads))
    if not (results := session.scalars(query.order_by(Result.revision)).all()):
        return
    latest = results[-1]
    if latest in revoke_wrong_results(session, config, study, results):
        _request_replacement(config, study)
    deliveries = load_deliveries(session, study)
    _queue_withdrawals(session, results, deliveries)
    superseded = _supersede_deliveries(study, results, deliveries)
    destinations = build_destinations(config)
    destination_names = {destination.name for destination in destinations}
    if not latest.revocation:
        # A result that waited for a removed destination must not be lost with its revision.
        send |= bool(superseded - destination_names)
        recipients = [
            destination
            for destination in destinations
            if (send and not config.node.silent) or _is_subscribed(destination.name, deliveries)
        ]
        _queue_latest_result(session, study, latest, recipients, deliveries)
    deliveries = load_deliveries(session, study)
    for delivery in deliveries:
        is_unsent = delivery.state in _UNSENT_STATES and not is_withdrawal(delivery)
        if is_unsent and delivery.destination in destination_names:
            _apply_hold(config, latest, delivery)
            _apply_wait(delivery, _find_blocking_job(session, config, delivery, deliveries))


def authorize_delivery(session: Session, config: Config, delivery: Job) -> bool:
    """Reconcile the study of `delivery`, and return whether its payload may be sent at this moment."""
    study = session.get_one(Study, delivery.study_id)
    reconcile_deliveries(session, config, study)
    if not (delivery.destination and delivery.payload):
        return False
    if delivery.state != "pending" or (delivery.due_at or 0) > clock.get_time():
        return False
    if (sources := delivery.payload.sources) and sources != describe_sources(
        study, _load_source_studies(session, delivery.payload)
    ):
        apply_job_event(delivery, "superseded")
        request_history_pdf(study, send=True)
        return False
    return not is_sending_suspended(session, config, delivery.destination)


def is_sending_suspended(session: Session, config: Config, destination: str) -> bool:
    """Return whether silent mode or a pause stops everything to `destination`, withdrawals included."""
    state = session.get(PeerState, destination)
    return config.node.silent or bool(state and state.paused)


def load_deliveries(session: Session, study: Study) -> Sequence[Job]:
    """Return the delivery jobs of `study` with their payloads, oldest first."""
    query = select(Job).filter_by(study_id=study.id, kind="delivery").order_by(Job.id)
    return session.scalars(query.options(joinedload(Job.payload))).all()


def is_withdrawal(delivery: Job) -> bool:
    """Return whether `delivery` sends a withdrawal, and not an object of a revision."""
    return delivery.key is not None


def is_withdrawable(delivery: Job) -> bool:
    """Return whether the destination may hold the payload of `delivery`, which is no rejection."""
    return bool(
        delivery.may_be_stored
        and delivery.payload
        and delivery.payload.name not in (WITHDRAWAL_NAME, "rejection_note")
    )


def list_current_payloads(result: Result) -> list[PayloadRow]:
    """Return the payloads that destinations should hold while `result` is the latest revision."""
    # A newer history PDF replaces an older one of the same revision.
    return [] if result.revocation else list({row.name: row for row in result.payloads}.values())


def queue_payload(session: Session, study: Study, payload: PayloadRow, destination: str) -> Job:
    """Return the delivery of `payload` to `destination`. A new one is held until it is reconciled."""
    delivery_key = {"payload_id": payload.id, "destination": destination}
    if (delivery := session.scalar(select(Job).filter_by(**delivery_key))) is None:
        session.add(delivery := create_job("delivery", study_id=study.id, **delivery_key))
    return delivery


def _request_replacement(config: Config, study: Study) -> None:
    """Make sure that a render follows, which has seen the revocation of the latest revision."""
    analysis = study.get_job("analysis")
    if study.ignore_reason and not study.withdrawn:
        return
    if analysis is None or analysis.state not in ("measuring", "judging"):
        request_analysis(config, study, "rejudge", send=False)


def _queue_withdrawals(
    session: Session, results: Sequence[Result], deliveries: Sequence[Job]
) -> None:
    """Queue one withdrawal for each revoked revision and each destination that may hold it."""
    revoked = {result.id: result for result in results if result.revocation}
    keys = {delivery.key for delivery in deliveries}
    for delivery in filter(is_withdrawable, deliveries):
        assert delivery.payload is not None
        if (result := revoked.get(delivery.payload.result_id)) is None:
            continue
        key = f"study {result.study_id} revision {result.revision} at {delivery.destination}"
        if key not in keys:
            keys.add(key)
            withdrawal = create_job(
                "delivery",
                study_id=result.study_id,
                destination=delivery.destination,
                key=key,
                arguments={"revision": result.revision},
            )
            # It holds no finding, so the hold does not apply.
            apply_job_event(withdrawal, "released")
            session.add(withdrawal)


def _supersede_deliveries(
    study: Study, results: Sequence[Result], deliveries: Sequence[Job]
) -> set[str | None]:
    """End the deliveries of payloads that are not current, and return the destinations of unsent ones."""
    latest = results[-1]
    current_ids = {payload.id for payload in list_current_payloads(latest)}
    revoked_ids = {result.id for result in results if result.revocation}
    destination_names = set()
    for delivery in deliveries:
        if is_withdrawal(delivery) or not delivery.payload or delivery.payload_id in current_ids:
            continue
        is_revoked = delivery.payload.result_id in revoked_ids
        if delivery.state in _UNSENT_STATES:
            apply_job_event(delivery, "superseded")
            destination_names.add(delivery.destination)
            is_replaced = delivery.payload.result_id == latest.id and not is_revoked
            if delivery.payload.name == "pdf" and not is_replaced:
                request_history_pdf(study, send=True)
        elif delivery.state == "committing" and is_revoked:
            apply_job_event(delivery, "dropped")
    return destination_names


def _is_subscribed(destination: str, deliveries: Sequence[Job]) -> bool:
    """Return whether `destination` was sent a revision, or had one queued that nobody dropped."""
    # A user can send a history PDF into a study whose revisions were never sent.
    revision_deliveries = [
        delivery
        for delivery in deliveries
        if delivery.destination == destination and not is_withdrawal(delivery)
        if delivery.payload and delivery.payload.name != "pdf"
    ]
    return bool(revision_deliveries) and (
        revision_deliveries[-1].state != "dropped"
        or any(delivery.may_be_stored for delivery in revision_deliveries)
    )


def _queue_latest_result(
    session: Session,
    study: Study,
    latest: Result,
    destinations: Sequence[Destination],
    deliveries: Sequence[Job],
) -> None:
    """Queue the payloads of `latest` that `destinations` lack, and the history PDF if it is missing."""
    payloads = list_current_payloads(latest)
    existing_keys = {(delivery.payload_id, delivery.destination) for delivery in deliveries}
    for destination in destinations:
        for payload in payloads:
            is_requested = is_output_requested(payload.name, destination.outputs)
            if is_requested and (payload.id, destination.name) not in existing_keys:
                queue_payload(session, study, payload, destination.name)
    is_pdf_missing = all(payload.name != "pdf" for payload in payloads) and any(
        "pdf" in destination.outputs for destination in destinations
    )
    history = study.get_job("history")
    if (is_pdf_missing or (history and history.send)) and not study.has_pending_job("history"):
        request_history_pdf(study, send=False)


def _apply_hold(config: Config, latest: Result, delivery: Job) -> None:
    """Hold or release `delivery`. While the signature of `latest` is in doubt, `_apply_wait` stops it."""
    should_hold = config.analysis.hold_for_review and not latest.is_signed
    if should_hold != (delivery.state == "held"):
        apply_job_event(delivery, "held" if should_hold else "released")


def _find_blocking_job(
    session: Session, config: Config, delivery: Job, deliveries: Sequence[Job]
) -> Job | None:
    """Return an unfinished job that could outdate the payload of `delivery`, or must precede it."""
    assert delivery.payload is not None
    if delivery.state != "pending":
        return None
    analysis = session.get_one(Study, delivery.study_id).get_job("analysis")
    if analysis and analysis.state != "idle":
        return analysis
    for source in _load_source_studies(session, delivery.payload):
        if source.has_pending_job("analysis"):
            return source.get_job("analysis")
    if delivery.payload.name != "oru":
        return None
    # A retraction that arrived after a message with the same key would remove that message.
    for other in deliveries:
        is_unsent_withdrawal = is_withdrawal(other) and other.state == "pending"
        if is_unsent_withdrawal and other.destination == delivery.destination:
            key = other.payload and read_report_key(config.data_dir / other.payload.file)
            if key in (None, read_report_key(config.data_dir / delivery.payload.file)):
                return other
    return None


def _apply_wait(delivery: Job, blocking_job: Job | None) -> None:
    """Postpone `delivery` while there is a `blocking_job`, and make it due again afterwards."""
    now = clock.get_time()
    if delivery.due_at is None:
        return
    if blocking_job and delivery.due_at <= now:
        # Otherwise a result could wait for weeks behind a bulk reprocessing.
        blocking_job.priority = min(blocking_job.priority, 0)
        remaining_seconds = blocking_job.due_at - now if blocking_job.due_at else _MAX_WAIT_SECONDS
        delay_seconds = min(max(remaining_seconds, _MIN_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        apply_job_event(delivery, "postponed", delay_seconds, delivery.error)
    elif not blocking_job and delivery.due_at > now and not delivery.attempts:
        apply_job_event(delivery, "hurried")


def describe_sources(study: Study, source_studies: Iterable[Study]) -> dict[str, Any]:
    """Return `PayloadRow.sources` for a history PDF in `study` that shows `source_studies`."""
    return {
        "patient_id": study.patient_id,
        "digests": {
            str(source.id): hashlib.sha256(
                f"{source.signed} {source.findings}".encode()
            ).hexdigest()
            for source in source_studies
        },
    }


def _load_source_studies(session: Session, payload: PayloadRow) -> list[Study]:
    """Return the studies that `payload` shows and that still exist. Only a history PDF has any."""
    study_ids = map(int, payload.sources["digests"]) if payload.sources else ()
    return [study for study_id in study_ids if (study := session.get(Study, study_id))]


def get_sop_references(payloads: Iterable[PayloadRow]) -> list[SopReference]:
    """Return a reference to each distinct DICOM object among `payloads`."""
    references = {
        row.id: SopReference(row.sop_class, row.sop_uid, row.series_uid)
        for row in payloads
        if row.sop_class and row.sop_uid and row.series_uid
    }
    return [references[payload_id] for payload_id in sorted(references)]


def get_sent_objects(session: Session, study: Study) -> list[SopReference]:
    """Return the objects of the last completely delivered revision, and any that may have followed.

    Revoked revisions have their own withdrawal, and are not counted.
    """
    query = select(Job, PayloadRow).join(Job.payload).join(Result)
    rows = session.execute(query.where(Job.study_id == study.id, Result.revocation.is_(None))).all()
    incomplete_result_ids = {
        row.result_id for job, row in rows if job.state not in DELIVERED_STATES
    }
    complete_result_id = max(
        (row.result_id for _, row in rows if row.result_id not in incomplete_result_ids), default=0
    )
    return get_sop_references(
        row for job, row in rows if row.result_id >= complete_result_id and is_withdrawable(job)
    )


def was_sent_as_final(session: Session, file_store: FileStore, study: Study) -> bool:
    """Return whether an HL7 destination may have received a message of `study` with status F or C.

    The stored messages decide, whichever release wrote them. One that is missing may have been final.
    Those that went out under the wrong patient do not count.
    """
    query = (
        select(PayloadRow.file)
        .filter_by(name="oru")
        .join(Result)
        .join(Job, Job.payload_id == PayloadRow.id)
        .where(Result.study_id == study.id, Job.may_be_stored)
        .where(Result.revocation.is_distinct_from("wrong_patient"))
    )
    paths = (file_store.root / name for name in session.scalars(query).all())
    return any(not path.exists() or has_final_status(path.read_bytes().decode()) for path in paths)


def get_delivered_revisions(session: Session, study: Study) -> dict[str | None, int]:
    """Return the number of the latest unrevoked revision of `study` that has reached each destination."""
    query = select(Job.destination, func.max(Result.revision)).join(Job.payload).join(Result)
    query = query.where(
        Job.study_id == study.id, Job.state.in_(DELIVERED_STATES), Result.revocation.is_(None)
    )
    return dict(session.execute(query.group_by(Job.destination)).all())


def get_output_destinations(config: Config, output: str) -> Sequence[Destination]:
    """Return the destinations that are configured to receive `output`."""
    return [
        destination
        for destination in build_destinations(config)
        if is_output_requested(output, destination.outputs)
    ]


def build_payload_rows(file_store: FileStore, payloads: Iterable[Payload]) -> list[PayloadRow]:
    """Return a database row for each of `payloads`, with its path relative to the data directory."""
    return [
        PayloadRow(
            name=payload.name,
            media_type=payload.media_type,
            file=file_store.get_relative_path(payload.path),
            sop_class=payload.sop_class,
            sop_uid=payload.sop_uid,
            series_uid=payload.series_uid,
        )
        for payload in payloads
    ]


def build_payload(file_store: FileStore, row: PayloadRow) -> Payload:
    """Return the payload that `row` describes, with its absolute path."""
    path = file_store.root / row.file
    return Payload(row.name, path, row.media_type, row.sop_class, row.sop_uid, row.series_uid)
