"""POST routes of the study's page. Each records one decision of a radiologist."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, Field, Json
from starlette.datastructures import FormData

from agent.context import AppContext
from agent.db.event_types import MaskEditOperation
from agent.db.models import Study, User
from agent.screening.history import create_patch_reader
from agent.screening.review import service as review_service
from agent.screening.review.queue import load_reading_queue
from agent.web.auth import ContextDependency, PostedForm, RadiologistUser
from agent.web.rendering import NonNegativeInteger, PathInteger, get_or_404, redirect_with_message
from cadcore.analysis.clinical_context import Verdict
from cadcore.findings import Category, ImagePlane, Purpose, ReaderValues
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation

router = APIRouter()
_Millimetres = Annotated[float, Field(ge=-1e6, le=1e6)]
_Point = tuple[_Millimetres, _Millimetres, _Millimetres]


class _PositionForm(BaseModel):
    x: _Millimetres
    y: _Millimetres
    z: _Millimetres

    @property
    def position(self) -> _Point:
        return self.x, self.y, self.z


class _VerdictForm(BaseModel):
    decision: Verdict


class _AnnotationForm(_PositionForm):
    decision: Literal["insist", "reject"]
    source_study_id: NonNegativeInteger = Field(alias="other")


class _MatchForm(BaseModel):
    match_study_id: NonNegativeInteger = Field(alias="other")
    absent: bool = False


class _MaskEditForm(BaseModel):
    operation: MaskEditOperation = Field(alias="how")
    findings_digest: str = Field(alias="seen")
    points: Json[list[_Point]] = Field(default=[])
    plane: ImagePlane = "axial"
    join_number: NonNegativeInteger = Field(0, alias="other")


class _SignOffForm(BaseModel):
    findings_digest: str = Field("", alias="seen")
    category: Category | None = None
    has_s: bool = False
    open_next: bool = Field(False, alias="next")


class _PurposeForm(BaseModel):
    purpose: Purpose


class _ScanDateForm(BaseModel):
    day: date


class _AmbiguousPatientForm(BaseModel):
    patient_id: NonNegativeInteger = Field(alias="other")
    is_same_patient: bool = Field(alias="same")


@contextmanager
def _open_review(
    context: AppContext, study_id: int, user: User, form: FormData
) -> Iterator[review_service.ReviewService]:
    with context.database.write() as session:
        study = get_or_404(session, Study, study_id)
        yield review_service.ReviewService(
            session, context.config, study, user.name, str(form.get("key", ""))
        )


def _get_non_empty_fields(form: FormData, model: type[BaseModel]) -> dict[str, object]:
    """Return the non-empty values of `form` that are fields of `model`, keyed by form field name."""
    names = (field.alias or name for name, field in model.model_fields.items())
    return {name: form[name] for name in names if form.get(name)}


def _redirect_to_study(study_id: int) -> Response:
    """Redirect without a flash message: the page shows the decision's effect once it is known."""
    return RedirectResponse(f"/studies/{study_id}", 303)


@router.post("/studies/{study_id}/flags")
def submit_seed(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Add a seed at the position that the radiologist clicked."""
    position = _PositionForm.model_validate(dict(form)).position
    with _open_review(context, study_id, user, form) as review:
        review.add_seed(position)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/marks")
def submit_annotation_decision(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Dismiss an unprocessed annotation, or force its measurement."""
    fields = _AnnotationForm.model_validate(dict(form))
    with _open_review(context, study_id, user, form) as review:
        source_study = get_or_404(review.session, Study, fields.source_study_id)
        review.resolve_annotation(source_study, fields.position, fields.decision == "insist")
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/nodules/{nodule_number}")
def submit_verdict(
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
    nodule_number: PathInteger,
) -> Response:
    """Record a nodule as accepted, rejected or treated."""
    decision = _VerdictForm.model_validate(dict(form)).decision
    with _open_review(context, study_id, user, form) as review:
        review.record_verdict(nodule_number, decision)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/nodules/{nodule_number}/interpretation")
def submit_nodule_interpretation(
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
    nodule_number: PathInteger,
) -> Response:
    """Record the radiologist's interpretation and measurements of a nodule."""
    fields = _get_non_empty_fields(form, NoduleInterpretation)
    interpretation = NoduleInterpretation.model_validate(
        fields | {"suspicious": form.getlist("suspicious")}
    )
    reader_values = _get_non_empty_fields(form, ReaderValues)
    with _open_review(context, study_id, user, form) as review:
        review.record_nodule_interpretation(
            nodule_number,
            interpretation,
            ReaderValues.model_validate(reader_values) if reader_values else None,
        )
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/nodules/{nodule_number}/outline")
def submit_mask_edit(
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
    nodule_number: PathInteger,
) -> Response:
    """Compute an edited mask outside the write lock, and record it if the findings are unchanged."""
    # Imported lazily: otherwise only the worker processes load the segmentation code.
    from agent.screening.review.mask_edits import MaskEditRequest, apply_mask_edit

    fields = _MaskEditForm.model_validate(_get_non_empty_fields(form, _MaskEditForm))
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
        review_service.check_findings_unchanged(study, fields.findings_digest)
        join_target = (
            review_service.get_study_nodule(study, fields.join_number)
            if fields.operation == "join"
            else None
        )
        nodule = review_service.get_study_nodule(study, nodule_number)
        pixels = create_patch_reader(session, context.file_store, [study.uid])
    correction = apply_mask_edit(
        nodule, MaskEditRequest(fields.operation, fields.points, fields.plane, join_target), pixels
    )
    with _open_review(context, study_id, user, form) as review:
        review_service.check_findings_unchanged(review.study, fields.findings_digest)
        review.correct_mask(correction)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/interpretation")
def submit_examination_interpretation(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Record the radiologist's interpretation of the whole examination."""
    fields = _get_non_empty_fields(form, ExaminationInterpretation)
    with _open_review(context, study_id, user, form) as review:
        review.record_examination_interpretation(ExaminationInterpretation.model_validate(fields))
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/nodules/{nodule_number}/match")
def submit_match_correction(
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
    nodule_number: PathInteger,
) -> Response:
    """Record a nodule's position on another study, or that it is absent there."""
    fields = _MatchForm.model_validate(dict(form))
    position = None if fields.absent else _PositionForm.model_validate(dict(form)).position
    with _open_review(context, study_id, user, form) as review:
        review.correct_match(
            nodule_number, get_or_404(review.session, Study, fields.match_study_id), position
        )
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/undo/{event_id}")
def undo_decision(
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
    event_id: PathInteger,
) -> Response:
    """Revert one decision."""
    with _open_review(context, study_id, user, form) as review:
        review.revert_decision(event_id)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/sign")
def sign_study(
    request: Request,
    context: ContextDependency,
    user: RadiologistUser,
    form: PostedForm,
    study_id: PathInteger,
) -> Response:
    """Sign the study, and open the next one in the reading queue if the form asks for that."""
    fields = _SignOffForm.model_validate(_get_non_empty_fields(form, _SignOffForm))
    with _open_review(context, study_id, user, form) as review:
        review.sign(fields.category, fields.has_s, fields.findings_digest)
    if not fields.open_next:
        return _redirect_to_study(study_id)
    # A study that was just signed stays in the queue until its revision is built.
    with context.database.read() as session:
        _, queue_items = load_reading_queue(session)
        next_study_id = next(
            (
                item.study.id
                for item in queue_items
                if item.study.id != study_id and not item.study.has_pending_job("analysis")
            ),
            None,
        )
    return redirect_with_message(
        request,
        f"/studies/{next_study_id}" if next_study_id else "/queue",
        "The previous study is signed.",
    )


@router.post("/studies/{study_id}/purpose")
def submit_purpose(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Set the study's purpose to screening or incidental."""
    purpose = _PurposeForm.model_validate(dict(form)).purpose
    with _open_review(context, study_id, user, form) as review:
        review.set_purpose(purpose)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/date")
def submit_scan_date(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Set the study's scan date."""
    day = _ScanDateForm.model_validate(dict(form)).day
    with _open_review(context, study_id, user, form) as review:
        review.set_scan_date(day)
    return _redirect_to_study(study_id)


@router.post("/studies/{study_id}/records")
def submit_patient_decision(
    context: ContextDependency, user: RadiologistUser, form: PostedForm, study_id: PathInteger
) -> Response:
    """Record whether an ambiguous patient record is this study's patient."""
    fields = _AmbiguousPatientForm.model_validate(dict(form))
    with _open_review(context, study_id, user, form) as review:
        review.resolve_ambiguous_patient(fields.patient_id, fields.is_same_patient)
    return _redirect_to_study(study_id)
