"""Routes of the patient's page: history, thumbnails, PDF and event forms."""

from dataclasses import dataclass, field
from typing import Annotated, get_args

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, Field
from starlette.datastructures import FormData

from agent.context import AppContext
from agent.db.event_types import (
    CancerStage,
    CorrectablePayload,
    DiagnosisMethod,
    FinalCategorySet,
    FollowUpEvent,
    LeavingReason,
    Outcome,
)
from agent.db.models import Patient, Study, User
from agent.db.patients import resolve_merged_patient
from agent.reporting.images.captures import render_thumbnail
from agent.reporting.text import events as events_text
from agent.reporting.text import findings as findings_text
from agent.reporting.trend_chart import build_trend_curves
from agent.screening.events.forms import (
    FormSubmission,
    StaleFormError,
    UnconfirmedError,
    is_correctable,
    submit_patient_form,
)
from agent.screening.exports.history_pdf_job import enqueue_history_pdf
from agent.screening.exports.released import load_released_history
from agent.screening.history import PatientHistory, create_patch_reader, load_patient_history
from agent.screening.imports.row_parser import IMPORT_SCHEMAS
from agent.screening.review import service as review_service
from agent.tabular.rows import CellError
from agent.web.auth import AnyUser, ContextDependency, PostedForm
from agent.web.rendering import (
    PathInteger,
    get_or_404,
    make_download_response,
    make_png_response,
    record_access,
    redirect_with_message,
    render_page,
)
from cadcore.errors import InputError

router = APIRouter()
_FORM_KINDS = ("events", "risk-factors", "outcomes")


@dataclass
class _PrefilledForm:
    """A form to show with its values: after an error, for confirmation, or for a correction."""

    kind: str
    values: dict[str, str] = field(default_factory=dict)
    reverted_event_id: int | None = None
    message: str = ""
    invalid_field: str | None = None
    # The warning that the next submission confirms.
    warning: str = ""


class _SubmissionFields(BaseModel):
    idempotency_key: str = Field("", alias="key")
    last_event_id: int | None = Field(None, alias="seen")
    confirmed_warning: str = Field("", alias="confirmed")
    reverted_event_id: int | None = Field(None, alias="undoes")
    revert_reason: str = Field("", alias="why")


@router.get("/patients/{patient_id}")
def show_patient_page(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    patient_id: PathInteger,
    corrected_event_id: Annotated[int, Query(alias="correct", ge=0)] = 0,
) -> Response:
    """Show a patient's page, with the form of `corrected_event_id` prefilled if that is given."""
    history = _load_patient_history(context, patient_id)
    if history.patient.id != patient_id:
        return RedirectResponse(f"/patients/{history.patient.id}", 303)
    return _render_patient_page(
        request, context, user, history, _build_correction_form(history, corrected_event_id)
    )


def _load_patient_history(context: AppContext, patient_id: int) -> PatientHistory:
    with context.database.read() as session:
        return load_patient_history(
            session, resolve_merged_patient(session, get_or_404(session, Patient, patient_id))
        )


def _build_correction_form(history: PatientHistory, event_id: int) -> _PrefilledForm | None:
    for event in history.log.get_active_events():
        if event.id == event_id and isinstance(event.payload, FollowUpEvent | Outcome):
            values = {name: events_text.format_event(value) for name, value in event.payload}
            nodule = str(history.nodule_numbers.get(event_id, "unknown"))
            return _PrefilledForm(
                f"{event.kind}s",
                values | {"date": str(event.occurred_on), "nodule": nodule},
                event_id,
            )
    return None


def _render_patient_page(
    request: Request,
    context: AppContext,
    user: User,
    history: PatientHistory,
    prefilled: _PrefilledForm | None,
    status: int = 200,
) -> Response:
    record_access(context, user, "viewed patient", history.patient.id)
    events, nodules = history.log.events, [timeline.latest for timeline in history.timelines]
    reversals = {event.reverted_event_id: event for event in events}
    return render_page(
        request,
        "patient",
        status,
        history=history,
        patient=history.patient,
        build_trend_curves=build_trend_curves,
        prefilled=prefilled,
        last_event_id=events[-1].id if events else 0,
        event_log=[
            (event, reversals.get(event.id))
            for event in events[::-1]
            if isinstance(event.payload, CorrectablePayload | FinalCategorySet)
        ],
        is_correctable=is_correctable,
        nodule_suffixes={
            event_id: f", nodule {nodule_number}"
            for event_id, nodule_number in history.nodule_numbers.items()
        },
        nodule_labels={
            str(nodule.number): findings_text.format_nodule_summary(nodule) for nodule in nodules
        },
        methods=get_args(DiagnosisMethod),
        stages=get_args(CancerStage),
        exit_reasons=get_args(LeavingReason),
    )


@router.get("/studies/{study_id}/nodules/{nodule_number}/on/{scan_study_id}")
def get_nodule_thumbnail(
    context: ContextDependency,
    _: AnyUser,
    study_id: PathInteger,
    nodule_number: PathInteger,
    scan_study_id: PathInteger,
) -> Response:
    """Return a PNG of a nodule of `study_id` as it appears on the scan of `scan_study_id`."""
    with context.database.read() as session:
        nodule = review_service.get_study_nodule(
            get_or_404(session, Study, study_id), nodule_number
        )
        scan_study = get_or_404(session, Study, scan_study_id)
        pixels = create_patch_reader(session, context.file_store, [scan_study.uid])
    timepoint = next(
        (timepoint for timepoint in nodule.history if timepoint.study_uid == scan_study.uid), None
    )
    return make_png_response(
        render_thumbnail(nodule, timepoint, pixels, 200) if timepoint else None
    )


@router.get("/patients/{patient_id}/pdf")
def download_history_pdf(
    context: ContextDependency, user: AnyUser, patient_id: PathInteger
) -> Response:
    """Return the patient's history PDF, without findings that are held for review."""
    from agent.screening.exports.pdf import render_history_pdf

    with context.database.read() as session:
        patient = resolve_merged_patient(session, get_or_404(session, Patient, patient_id))
        history = load_released_history(session, context.config, patient)
        pixels = create_patch_reader(
            session, context.file_store, [study.uid for study, _ in history.studies]
        )
    record_access(context, user, "exported history", patient_id)
    return make_download_response(
        [render_history_pdf(history, pixels, context.config.get_today())],
        f"history-{patient_id}.pdf",
    )


@router.post("/patients/{patient_id}/pdf")
def send_history_pdf(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    _: PostedForm,
    patient_id: PathInteger,
) -> Response:
    """Queue the patient's history PDF for delivery."""
    with context.database.write() as session:
        enqueue_history_pdf(context, session, patient_id, user.name)
    hold_notice = (
        " Unless a radiologist has released the study, it waits for that."
        if context.config.analysis.hold_for_review
        else ""
    )
    return redirect_with_message(
        request, f"/patients/{patient_id}", f"The PDF is on its way to the PACS.{hold_notice}"
    )


@router.post("/patients/{patient_id}/facts/{kind}")
def submit_event_form(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    form: PostedForm,
    patient_id: PathInteger,
    kind: str,
) -> Response:
    """Record a follow-up event, an outcome or changed risk factors, as `kind` says."""
    if kind not in _FORM_KINDS:
        raise HTTPException(404, f"kind={kind!r} must be one of {', '.join(_FORM_KINDS)}.")
    submitted_values = {
        name: str(form[name]).strip()
        for name in (*IMPORT_SCHEMAS[kind].required, *IMPORT_SCHEMAS[kind].optional)
        if name in form
    }
    values = submitted_values
    if kind == "risk-factors":
        # Only edited fields are submitted, so that a stale tab overwrites no newer value.
        submitted_values = {
            name: value
            for name, value in submitted_values.items()
            if value != form.get(f"was_{name}", "")
        }
        values = {name: value or "unknown" for name, value in submitted_values.items()}
    return _submit_form(
        request, context, user, form, patient_id, _PrefilledForm(kind, submitted_values), values
    )


@router.post("/patients/{patient_id}/undo")
def submit_undo_form(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    form: PostedForm,
    patient_id: PathInteger,
) -> Response:
    """Revert the event that the form's `undoes` field names."""
    if "undoes" not in form:
        raise InputError("the form field `undoes` must hold the ID of the event to revert")
    return _submit_form(request, context, user, form, patient_id, _PrefilledForm("undo"), {})


def _submit_form(
    request: Request,
    context: AppContext,
    user: User,
    form: FormData,
    patient_id: int,
    prefilled: _PrefilledForm,
    values: dict[str, str],
) -> Response:
    fields = _SubmissionFields.model_validate(dict(form))
    kind = None if prefilled.kind == "undo" else prefilled.kind
    with context.database.read() as session:
        patient_id = resolve_merged_patient(session, get_or_404(session, Patient, patient_id)).id
    try:
        if values.get("event") == "left" and not values.get("reason"):
            raise CellError(None, "reason", "is needed for a patient who leaves")
        submission = FormSubmission(
            user.name,
            fields.idempotency_key,
            fields.last_event_id,
            fields.confirmed_warning,
            fields.reverted_event_id,
            fields.revert_reason,
        )
        submit_patient_form(context, patient_id, kind, values, submission)
    except InputError as error:
        prefilled.values["why"] = fields.revert_reason
        prefilled.reverted_event_id = fields.reverted_event_id
        prefilled.message = str(error).rstrip(".") + "."
        prefilled.invalid_field = error.column if isinstance(error, CellError) else None
        prefilled.warning = str(error) if isinstance(error, UnconfirmedError) else ""
        is_conflict = isinstance(error, UnconfirmedError | StaleFormError)
        return _render_patient_page(
            request,
            context,
            user,
            _load_patient_history(context, patient_id),
            prefilled,
            409 if is_conflict else 400,
        )
    return redirect_with_message(
        request, f"/patients/{patient_id}#main", "Recorded." if kind else "Undone."
    )
