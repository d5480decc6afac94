"""Login and logout routes."""

import re
import threading
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import RedirectResponse, Response

from agent.db import accounts
from agent.db.audit import record_audit
from agent.runtime import clock
from agent.web.auth import AnyUser, ContextDependency, PostedForm, get_client_address, is_from_proxy
from agent.web.rendering import render_page

router = APIRouter()
# Argon2 uses 64 MB for each verification by design, so verifications are serialized.
_PASSWORD_CHECK_LOCK = threading.Lock()


@router.get("/sign-in")
def show_login_page(
    request: Request, next_url: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    """Show the login form."""
    return render_page(request, "login", next_url=next_url, error_message=None)


@router.post("/sign-in")
def sign_in(request: Request, context: ContextDependency, form: PostedForm) -> Response:
    """Verify the password, start a session, and redirect to the form's local `next` path."""
    name, next_url = str(form.get("name", "")).strip().lower()[:100], str(form.get("next", "/"))
    address = get_client_address(request)
    if is_from_proxy(request):
        address = request.headers.get("x-forwarded-for", address).rpartition(",")[2].strip()[:64]
    state = request.app.state
    if not (
        state.address_rate_limiter.try_acquire(address)
        and state.name_rate_limiter.try_acquire(name)
    ):
        return render_page(
            request,
            "login",
            429,
            next_url=next_url,
            error_message="Too many attempts. Try again in a few minutes.",
        )
    with context.database.read() as session:
        user = accounts.find_user(session, name)
    with _PASSWORD_CHECK_LOCK:
        is_valid = accounts.verify_password(user, str(form.get("password", "")))
    with context.database.write() as session:
        # A wrong name is often a password typed into the wrong field, so it is not recorded.
        record_audit(
            session,
            user.name if user else "unknown",
            "signed in" if is_valid else "failed to sign in",
            detail=address,
        )
    if user is None or not is_valid:
        return render_page(
            request,
            "login",
            401,
            next_url=next_url,
            error_message="The name or the password is wrong.",
        )
    state.name_rate_limiter.reset(name)
    request.session.clear()
    request.session.update(user=user.name, key=user.session_key, last_request_at=clock.get_time())
    return RedirectResponse(next_url if re.fullmatch(r"(/[a-z0-9-]+)+", next_url) else "/", 303)


@router.post("/sign-out")
def sign_out(
    request: Request, context: ContextDependency, user: AnyUser, _: PostedForm
) -> Response:
    """Revoke all of the user's sessions."""
    with context.database.write() as session:
        accounts.revoke_sessions(accounts.get_user(session, user.name))
        record_audit(session, user.name, "signed out")
    request.session.clear()
    return RedirectResponse("/sign-in", 303)
