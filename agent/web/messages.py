"""Routes that list and resolve the HL7 messages that need review."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field

from agent.db.event_types import FinalCategorySet
from agent.db.models import MessageRow
from agent.screening.hl7_handlers.confirmation import confirm_category, load_pending_report
from agent.screening.hl7_handlers.dispatcher import (
    count_pending_messages,
    list_pending_messages,
    resolve_message,
)
from agent.web.auth import AnyUser, ContextDependency, PostedForm
from agent.web.rendering import (
    NonNegativeInteger,
    PathInteger,
    get_or_404,
    record_access,
    redirect_with_message,
    render_page,
)
from cadcore.findings import Category

router = APIRouter()
_MAX_LISTED_MESSAGES = 50


class _CategoryConfirmationForm(BaseModel):
    study_id: NonNegativeInteger
    category: Category
    has_s: bool = False
    expected_summary: str = Field(alias="seen")


@router.get("/messages")
def show_messages_page(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    patient_id: Annotated[int, Query(alias="patient", ge=0, lt=2**31)] = 0,
) -> Response:
    """Show the pending messages, of all patients if `patient_id` is 0."""
    with context.database.read() as session:
        total = count_pending_messages(session)
        messages = list_pending_messages(session, _MAX_LISTED_MESSAGES, patient_id)
        reports = {
            message.id: load_pending_report(session, context.config, message)
            for message in messages
        }
    record_access(
        context, user, "viewed messages", patient_ids=[message.patient_id for message in messages]
    )
    return render_page(request, "messages", total=total, messages=messages, reports=reports)


@router.post("/messages/{message_id}/confirm")
def confirm_report_category(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    form: PostedForm,
    message_id: PathInteger,
) -> Response:
    """Record the category that a user read in a pending report as the final one."""
    fields = _CategoryConfirmationForm.model_validate(dict(form))
    final = FinalCategorySet(category=fields.category, has_s=fields.has_s, imported=True)
    with context.database.write() as session:
        confirm_category(
            session,
            context.config,
            get_or_404(session, MessageRow, message_id),
            user,
            study_id=fields.study_id,
            final=final,
            expected_summary=fields.expected_summary,
        )
    return redirect_with_message(
        request, "/messages", f"Lung-RADS {final} is recorded as the final category."
    )


@router.post("/messages/{message_id}/settle")
def close_message(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    _: PostedForm,
    message_id: PathInteger,
) -> Response:
    """Mark a pending message as resolved."""
    with context.database.write() as session:
        resolve_message(session, get_or_404(session, MessageRow, message_id), user.name)
    return redirect_with_message(request, "/messages", "The message is resolved.")
