"""Routes that upload a patient's media and attach its studies as external priors."""

from contextlib import ExitStack

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from starlette.datastructures import FormData

from agent.context import AppContext
from agent.db.models import Patient
from agent.db.patients import resolve_merged_patient
from agent.network.dicomweb.multipart import BodyPart
from agent.runtime import limits
from agent.runtime.pluralize import format_count
from agent.screening.media_import.reconciliation import (
    attach_external_priors,
    list_import_candidates,
)
from agent.screening.media_import.upload import MediaUpload
from agent.web.auth import AnyUser, ContextDependency, PostedForm, check_csrf_token
from agent.web.rendering import PathInteger, get_or_404, redirect_with_message, render_page
from agent.web.stow import read_multipart_body
from cadcore.errors import InputError

router = APIRouter()


def _load_patient(context: AppContext, patient_id: int) -> Patient:
    with context.database.read() as session:
        return resolve_merged_patient(session, get_or_404(session, Patient, patient_id))


@router.post("/patients/{patient_id}/disc")
async def upload_media(
    request: Request, context: ContextDependency, user: AnyUser, patient_id: PathInteger
) -> Response:
    """Store an upload and preview its studies. Each user has at most one pending upload.

    The CSRF token must be the first part of the multipart body.
    """
    if not request.headers.get("content-type", "").startswith("multipart/"):
        check_csrf_token(request, await request.form())
        raise InputError("the request must be multipart/form-data with a ZIP or a folder")
    upload, is_csrf_checked = MediaUpload(context), False

    def handle_part(part: BodyPart) -> None:
        nonlocal is_csrf_checked
        if not is_csrf_checked:
            check_csrf_token(request, FormData({part.name: part.file.read(500).decode("latin-1")}))
            is_csrf_checked = True
        elif part.is_file:
            upload.add(part.file)

    with ExitStack() as cleanup:
        cleanup.callback(upload.discard)
        await read_multipart_body(request, handle_part, limits.MAX_UPLOAD_BYTES)
        if not upload.images:
            raise InputError("the upload holds no CT image")
        preview = await run_in_threadpool(
            _render_preview, request, context, upload, patient_id, FormData()
        )
        cleanup.pop_all()
    if previous_upload := request.app.state.media_uploads.get(user.name):
        previous_upload.discard()
    request.app.state.media_uploads[user.name] = upload
    return preview


def _render_preview(
    request: Request,
    context: AppContext,
    upload: MediaUpload,
    patient_id: int,
    form: FormData,
    error_message: str = "",
) -> Response:
    patient = _load_patient(context, patient_id)
    with context.database.read() as session:
        candidates = list_import_candidates(session, context.config, upload, patient)
    selected_uids = (
        form.getlist("study") if error_message else [candidate.uid for candidate in candidates]
    )
    values = {
        "patient": patient,
        "candidates": candidates,
        "selected_uids": selected_uids,
        "upload_id": upload.directory.name,
    }
    return render_page(
        request,
        "media_import",
        400 if error_message else 200,
        error_message=error_message,
        **values,
    )


@router.post("/patients/{patient_id}/priors")
def attach_priors(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    form: PostedForm,
    patient_id: PathInteger,
) -> Response:
    """Attach the selected studies of the user's pending upload, or cancel it."""
    upload = request.app.state.media_uploads.get(user.name)
    if upload is None or upload.directory.name != form.get("disc") or not upload.directory.exists():
        raise InputError("that upload was already processed or has expired; see the patient's page")
    selected_uids, confirmed_uids = (
        [*map(str, form.getlist(name))] for name in ("study", "confirmed")
    )
    message = "Nothing was attached."
    if "cancel" not in form:
        try:
            prior_count = attach_external_priors(
                context,
                upload,
                _load_patient(context, patient_id),
                selected_uids,
                confirmed_uids,
                user.name,
            )
        except InputError as error:
            return _render_preview(request, context, upload, patient_id, form, f"{error}.")
        message = f"Attached {format_count(prior_count, 'prior')}. Later scans are compared again; the log can undo it."
    request.app.state.media_uploads.pop(user.name, upload).discard()
    return redirect_with_message(request, f"/patients/{patient_id}", message)
