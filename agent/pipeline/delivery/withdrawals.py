"""Writes the payload of a withdrawal job: a DICOM rejection note or an HL7 retraction."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent import PRODUCT
from agent.context import AppContext
from agent.db.models import Job, PayloadRow, Result, Study
from agent.dicom.header import read_dataset
from agent.dicom.results.withdrawal import (
    PATIENT_SAFETY_TITLE,
    QUALITY_TITLE,
    build_withdrawal_note,
)
from agent.jobs.state_machine import apply_job_event
from agent.network.hl7.retraction import build_retraction_message, read_report_key
from agent.network.interfaces import Payload
from agent.pipeline.outbox import (
    WITHDRAWAL_NAME,
    build_payload_rows,
    get_sop_references,
    is_withdrawable,
    load_deliveries,
)
from agent.pipeline.payloads import write_dicom, write_message
from agent.pipeline.revocation import REVOCATION_TEXTS
from agent.runtime import clock
from cadcore.errors import InputError


def prepare_withdrawal(context: AppContext, session: Session, withdrawal: Job) -> None:
    """Give `withdrawal` its payload, or end it if its destination holds nothing to withdraw.

    Only the destination's own task calls this, so no store of the revoked revision is in progress.
    Raises `InputError` if the identity that the revision was sent with cannot be read.
    """
    assert withdrawal.arguments is not None
    study = session.get_one(Study, withdrawal.study_id)
    result = session.scalar(
        select(Result).filter_by(study_id=study.id, revision=withdrawal.arguments["revision"])
    )
    stored_payloads = [
        delivery.payload
        for delivery in load_deliveries(session, study)
        if delivery.payload
        and delivery.destination == withdrawal.destination
        and is_withdrawable(delivery)
    ]
    targets = [row for row in stored_payloads if result and row.result_id == result.id]
    if not (result and result.revocation and targets):
        session.delete(withdrawal)
        return
    root, directory = context.file_store.root, context.file_store.make_revision_path(study.uid)
    description = (
        f"Revision {result.revision} of {PRODUCT}'s result is withdrawn, "
        f"because {REVOCATION_TEXTS[result.revocation]}. Do not use it."
    )
    if targets[0].sop_uid:
        payload = _write_rejection_note(root, result, targets, description, directory)
    elif _is_replaced(root, targets[0], stored_payloads):
        apply_job_event(withdrawal, "superseded")
        return
    else:
        payload = _write_retraction(root / targets[0].file, result, description, directory)
    result.payloads += build_payload_rows(context.file_store, [payload])
    withdrawal.payload = result.payloads[-1]


def _is_replaced(root: Path, message: PayloadRow, stored_payloads: Sequence[PayloadRow]) -> bool:
    """Return whether a later message has replaced `message`. A retraction would remove that one."""
    key = read_report_key(root / message.file)
    return key is not None and any(
        row.id > message.id and read_report_key(root / row.file) == key for row in stored_payloads
    )


def _make_unreadable_error(result: Result) -> InputError:
    return InputError(
        f"revision {result.revision} of study {result.study_id} cannot be withdrawn, "
        "because its files are missing or damaged; remove it at the destination"
    )


def _write_retraction(
    sent_path: Path, result: Result, description: str, directory: Path
) -> Payload:
    if read_report_key(sent_path) is None:
        raise _make_unreadable_error(result)
    now = clock.get_datetime().astimezone()
    text = build_retraction_message(sent_path.read_bytes().decode(), description, now)
    return write_message(WITHDRAWAL_NAME, text, directory)


def _write_rejection_note(
    root: Path, result: Result, targets: Sequence[PayloadRow], description: str, directory: Path
) -> Payload:
    """Take the identity from the first readable object of `result`. All of them have the same one."""
    title = QUALITY_TITLE if result.revocation == "signature_reverted" else PATIENT_SAFETY_TITLE
    note = None
    for row in result.payloads:
        # pydicom raises many types of exception for a damaged file.
        with suppress(Exception):
            if note is None and row.sop_uid:
                note = build_withdrawal_note(
                    read_dataset((root / row.file).read_bytes()),
                    get_sop_references(targets),
                    result.revision,
                    title,
                    description,
                    clock.get_datetime(),
                )
    if note is None:
        raise _make_unreadable_error(result)
    return write_dicom(WITHDRAWAL_NAME, note, directory)
