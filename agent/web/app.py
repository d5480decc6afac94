"""Builds the FastAPI application: routers, middleware and exception handlers."""

import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.middleware.sessions import SessionMiddleware

from agent import PRODUCT, get_version
from agent.config import WebConfig
from agent.context import AppContext
from agent.db.audit import record_audit
from agent.pipeline.intake.inbox import Inbox
from agent.runtime import limits
from agent.screening.exports.released import HeldResultError
from agent.web import audit, import_export, login, media_import, messages, patients, stow, worklist
from agent.web import statistics as web_statistics
from agent.web.admin import actions, pages
from agent.web.api import routes
from agent.web.auth import LoginRateLimiter, LoginRequiredError, is_from_proxy
from agent.web.rendering import render_page
from agent.web.review import forms, studies, viewer
from cadcore.errors import InputError

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
PAGE_MODULES = (
    login,
    worklist,
    patients,
    media_import,
    messages,
    studies,
    viewer,
    forms,
    web_statistics,
    import_export,
    audit,
    pages,
    actions,
)
_MAX_FORM_BYTES = 64 * 1024


def create_app(context: AppContext, settings: WebConfig) -> FastAPI:
    """Return the application for `context`, configured by the `web` section in `settings`."""
    app = FastAPI(
        title=PRODUCT, version=get_version(), openapi_url=None, docs_url=None, redoc_url=None
    )
    # The secret is generated at each start, so it is never stored and a restart ends all sessions.
    app.state.context = context
    app.state.settings = settings
    app.state.secret = secrets.token_hex(32)
    app.state.name_rate_limiter = LoginRateLimiter(max_attempts=5, window_seconds=300)
    app.state.address_rate_limiter = LoginRateLimiter(max_attempts=30, window_seconds=60)
    app.state.table_uploads = {}
    app.state.media_uploads = {}
    app.state.searches = {}
    for module in PAGE_MODULES:
        app.include_router(module.router, include_in_schema=False)
    app.state.inbox = Inbox(context, is_drained=False)
    app.include_router(routes.router)
    app.include_router(stow.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for exception_type in (
        HTTPException,
        InputError,
        LoginRequiredError,
        RequestValidationError,
        ValidationError,
        DBAPIError,
    ):
        app.add_exception_handler(exception_type, _handle_exception)
    is_https = bool(settings.certificate or settings.proxy)
    app.add_middleware(
        SessionMiddleware,
        app.state.secret,
        "perinode",
        max_age=None,
        same_site="lax",
        https_only=is_https,
    )
    app.middleware("http")(_enforce_request_policy)
    return app


async def _enforce_request_policy(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Enforce the proxy and body size limits, and add the security headers to the response."""
    settings: WebConfig = request.app.state.settings
    has_token = request.url.path.startswith("/api/") and "authorization" in request.headers
    # These bodies are streamed, and only after the sender is authenticated.
    is_streamed = request.url.path.startswith(stow.STOW_PATH) or request.url.path.endswith("/disc")
    may_hold_table = has_token or request.url.path == "/data/import"
    max_body_bytes = _MAX_FORM_BYTES
    if is_streamed:
        max_body_bytes = limits.MAX_UPLOAD_BYTES
    elif may_hold_table:
        max_body_bytes += limits.MAX_TABLE_BYTES
    if settings.proxy and not settings.certificate and not is_from_proxy(request):
        response: Response = PlainTextResponse("Only the address in web.proxy may connect.", 403)
    elif "transfer-encoding" in request.headers and not is_streamed:
        response = PlainTextResponse("The Content-Length header is required.", 411)
    elif (content_length := int(request.headers.get("content-length", 0))) > max_body_bytes:
        response = PlainTextResponse(
            f"Content-Length={content_length} is over the limit of {max_body_bytes // 1024:,} KiB.",
            413,
        )
    else:
        response = await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    return response


def _handle_exception(request: Request, error: Exception) -> Response:
    """Convert `error` to a login redirect, a JSON error or the error page, and audit refusals."""
    if isinstance(error, LoginRequiredError):
        return RedirectResponse(
            f"/sign-in?next={quote(request.url.path if request.method == 'GET' else '/')}", 303
        )
    status, message, headers = 400, f"{str(error)[:1].upper()}{str(error)[1:]}.", None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError | ValidationError):
        status = 422
        message = "; ".join(
            f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors()[:5]
        )
    elif isinstance(error, HeldResultError):
        status = 409
    elif isinstance(error, DBAPIError):
        status = 503
        message = "The database is unavailable. Nothing was changed; try again."
    if status == 403 and (user := getattr(request.state, "user", None)):
        with request.app.state.context.database.write() as session:
            route = f"{request.method} {request.scope['route'].path}"
            record_audit(session, user.name, "was refused", detail=route)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": message}, status, headers)
    return render_page(request, "error", status, message=message)
