"""STOW-RS routes, which pass objects to the same inbox as C-STORE."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response
from pydicom import Dataset

from agent.config import PeerRole
from agent.dicom.elements import get_text
from agent.dicom.lenient_parsing import lenient_parsing
from agent.network.dicomweb.multipart import (
    BodyPart,
    MultipartReader,
    TooLargeError,
    parse_content_type,
)
from agent.network.dimse.storage_scp import (
    CANNOT_UNDERSTAND,
    OUT_OF_RESOURCES,
    read_file_meta,
    to_incoming_object,
)
from agent.reporting.text.report import format_sentence
from agent.runtime import limits
from agent.web.auth import SenderToken, get_app_context
from cadcore.errors import InputError

log = logging.getLogger(__name__)

STOW_PATH = "/api/v1/dicom-web/studies"
router = APIRouter()


class _StowSender(NamedTuple):
    ae_title: str
    roles: tuple[PeerRole, ...] = ("sender",)


async def read_multipart_body(
    request: Request,
    on_part: Callable[[BodyPart], None],
    max_part_bytes: int | None = None,
) -> None:
    """Call `on_part` for each part of the body. Raise HTTP 413 as soon as a size limit is passed."""
    byte_count = 0
    try:
        reader = MultipartReader(
            request.headers.get("content-type", ""),
            on_part,
            get_app_context(request).file_store.root,
            max_part_bytes,
        )
        async for chunk in request.stream():
            if (byte_count := byte_count + len(chunk)) > limits.MAX_UPLOAD_BYTES:
                raise TooLargeError(
                    f"the request is over the limit of {limits.MAX_UPLOAD_BYTES >> 30} GiB"
                )
            await run_in_threadpool(reader.write, chunk)
        reader.close()
    except TooLargeError as error:
        raise HTTPException(413, format_sentence(str(error))) from None


@router.post(STOW_PATH, response_class=Response)
async def store_instances(request: Request, user: SenderToken) -> Response:
    """Store objects by STOW-RS, sent as `multipart/related; type="application/dicom"`."""
    return await _handle_stow_request(request, user.name, None)


@router.post(STOW_PATH + "/{study_uid}", response_class=Response)
async def store_study(request: Request, user: SenderToken, study_uid: str) -> Response:
    """Store objects by STOW-RS, and refuse those whose Study Instance UID is not `study_uid`."""
    return await _handle_stow_request(request, user.name, study_uid)


async def _handle_stow_request(request: Request, user_name: str, study_uid: str | None) -> Response:
    content_type = parse_content_type(request.headers.get("content-type", ""))
    if (content_type.get_content_type(), content_type.get_param("type", "application/dicom")) != (
        "multipart/related",
        "application/dicom",
    ):
        raise HTTPException(
            415,
            f'Content-Type must be multipart/related; type="application/dicom", got {content_type.get_content_type()}.',
        )
    # The prefix keeps an account from being mistaken for a peer with the same name.
    sender, stored, failed = _StowSender(f"web:{user_name}"), list[Dataset](), list[Dataset]()
    counts_by_study = Counter[str]()

    @lenient_parsing
    def store_part(part: BodyPart) -> None:
        item = Dataset()
        try:
            meta = read_file_meta(part.file)
            item.ReferencedSOPClassUID = get_text(meta, "MediaStorageSOPClassUID")
            item.ReferencedSOPInstanceUID = get_text(meta, "MediaStorageSOPInstanceUID")
            received = to_incoming_object(sender.ae_title, part.file)
            counts_by_study[request.app.state.inbox.accept(received, sender, False, study_uid)] += 1
        except (InputError, OSError) as error:
            log.warning(
                "Refused an object from %s: %s", sender.ae_title, getattr(error, "strerror", error)
            )
            item.FailureReason = (
                OUT_OF_RESOURCES if isinstance(error, OSError) else CANNOT_UNDERSTAND
            )
            failed.append(item)
        else:
            stored.append(item)
        if len(stored) + len(failed) > limits.MAX_STUDY_INSTANCES:
            raise TooLargeError(
                f"the request is over the limit of {limits.MAX_STUDY_INSTANCES:,} objects"
            )

    await read_multipart_body(request, store_part)
    request.app.state.context.transfers.record_close(counts_by_study)
    if not (stored or failed):
        raise InputError("the request holds no object")
    response_dataset = Dataset()
    for keyword, items in (("ReferencedSOPSequence", stored), ("FailedSOPSequence", failed)):
        if items:
            setattr(response_dataset, keyword, items)
    status = 409 if not stored else 202 if failed else 200
    return JSONResponse(
        response_dataset.to_json_dict(), status, media_type="application/dicom+json"
    )
