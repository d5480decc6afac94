"""POST routes of the administrator's page. Each calls the same function as a CLI command."""

from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field

from agent.db import accounts
from agent.db.audit import record_audit
from agent.db.models import UserRole
from agent.operations import admin_commands, deliveries
from agent.runtime.pluralize import format_count
from agent.web.admin.pages import render_admin_page
from agent.web.auth import AdminUser, ContextDependency, PostedForm
from agent.web.rendering import OptionalDate, ShortText, redirect_with_message
from cadcore.errors import InputError

router = APIRouter()


class _JobActionForm(BaseModel):
    action: Literal["pause", "resume", "drop", "redirect", "resend", "retry", "reprocess"]
    peer: ShortText = ""
    target: ShortText = Field("", alias="to")
    study: ShortText = ""
    is_confirmed: bool = Field(False, alias="sure")


@router.post("/admin/work")
def run_job_action(
    request: Request, context: ContextDependency, user: AdminUser, form: PostedForm
) -> Response:
    """Pause, resume, drop, redirect, resend, retry or reprocess, as the form's `action` says."""
    fields, actor = _JobActionForm.model_validate(dict(form)), user.name
    studies = [fields.study] if fields.study else []
    match fields.action:
        case "pause" | "resume":
            admin_commands.set_paused(context, fields.peer, fields.action == "pause", actor)
            message = f"Delivery to {fields.peer} is {fields.action}d."
        case "drop":
            if not fields.is_confirmed:
                raise InputError(
                    f"dropping the results for peer={fields.peer!r} requires the confirmation checkbox"
                )
            study_count = deliveries.drop_deliveries(context, fields.peer, studies, actor)
            message = f"Dropped the results of {format_count(study_count, 'study')}."
        case "redirect":
            deliveries.get_destination(context.config, fields.target)
            study_count = deliveries.drop_deliveries(
                context, fields.peer, studies, actor, fields.target
            )
            message = (
                f"The results of {format_count(study_count, 'study')} now go to {fields.target}."
            )
        case "retry":
            study_count = admin_commands.retry_studies(context, studies, actor)
            message = f"{format_count(study_count, 'study')} will be tried again."
        case _ if not studies:
            raise InputError(f"action={fields.action!r} requires a study")
        case "resend":
            deliveries.resend_results(context, studies, fields.target or None, actor)
            message = f"The result of study {fields.study} is queued."
        case "reprocess":
            admin_commands.reprocess_studies(context, studies, True, actor)
            message = f"Study {fields.study} is analysed again."
    return redirect_with_message(request, "/admin", message)


class _BackfillForm(BaseModel):
    since: OptionalDate = None
    until: OptionalDate = None
    cancel: bool = False


@router.post("/admin/backfill")
def submit_backfill(
    request: Request, context: ContextDependency, user: AdminUser, form: PostedForm
) -> Response:
    """Queue a backfill for a date range, or cancel the pending one."""
    fields = _BackfillForm.model_validate(dict(form))
    if fields.cancel:
        return redirect_with_message(
            request,
            "/admin",
            f"Dropped {format_count(admin_commands.cancel_backfill(context, user.name), 'task')}.",
        )
    if fields.since is None:
        raise InputError("the backfill's start date (`since`) is required")
    date_range = fields.since, fields.until or context.config.get_today()
    search_count = admin_commands.queue_backfill(context, date_range, None, False, user.name)
    return redirect_with_message(
        request, "/admin", f"Queued {format_count(search_count, 'search')}."
    )


class _AccountForm(BaseModel):
    action: Literal["add", "role", "password", "token", "revoke", "remove"]
    name: ShortText
    role: UserRole = "coordinator"
    password: str = ""


@router.post("/admin/users")
def update_account(
    request: Request, context: ContextDependency, user: AdminUser, form: PostedForm
) -> Response:
    """Add or remove a user, or change their role, password or API token."""
    fields, token = _AccountForm.model_validate(dict(form)), None
    with context.database.write() as session:
        is_new = fields.action == "add"
        account = (
            accounts.add_user(session, fields.name, fields.role)
            if is_new
            else accounts.get_user(session, fields.name)
        )
        # This keeps the last administrator from locking everyone out.
        if account.id == user.id and fields.action in ("role", "remove"):
            raise InputError(
                f"action={fields.action!r} on your own account requires another administrator"
            )
        if fields.action == "password" or (is_new and fields.password):
            accounts.set_password(account, fields.password)
        match fields.action:
            case "role":
                account.role = fields.role
            case "token":
                token = accounts.create_token(account)
            case "revoke":
                account.token_digest = None
            case "remove":
                session.delete(account)
        audit_action = {
            "add": f"added {fields.role}",
            "role": f"made {fields.role}",
            "password": "set password",
            "token": "issued token",
            "revoke": "revoked token",
            "remove": "removed user",
        }[fields.action]
        record_audit(session, user.name, audit_action, detail=account.name)
    # The token is rendered once, because a flash message would store it in the session cookie.
    if token:
        return render_admin_page(request, context, new_token=(account.name, token))
    return redirect_with_message(request, "/admin", f"{audit_action.capitalize()}: {account.name}.")
