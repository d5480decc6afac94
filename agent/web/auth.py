"""Authentication, role checks and CSRF protection, as FastAPI dependencies."""

import ipaddress
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import FormData
from wtforms import Form
from wtforms.csrf.session import SessionCSRF

from agent.config import WebConfig
from agent.context import AppContext
from agent.db import accounts
from agent.db.models import User
from agent.runtime import clock, limits

_BEARER = HTTPBearer(auto_error=False, description="From `perinode user token`.")

_MAX_FORM_FIELDS = limits.MAX_LETTERS + 50


class LoginRequiredError(Exception):
    """The request has no valid session, and is redirected to the login page."""


def get_app_context(request: Request) -> AppContext:
    """Return the application context of `request`."""
    return request.app.state.context  # type: ignore[no-any-return]


def get_web_config(request: Request) -> WebConfig:
    """Return the `web` configuration section of the application that serves `request`."""
    return request.app.state.settings  # type: ignore[no-any-return]


def get_client_address(request: Request) -> str:
    """Return the IP address of the TCP peer, or an empty string if it is unknown."""
    return request.client.host if request.client else ""


def is_from_proxy(request: Request) -> bool:
    """Return whether the TCP peer is within `web.proxy`."""
    proxy = get_web_config(request).proxy
    try:
        return proxy is not None and ipaddress.ip_address(get_client_address(request)) in proxy
    except ValueError:
        return False


def _authenticate_session(request: Request) -> User:
    settings, cookie = get_web_config(request), request.session
    proxy_user_name = (
        request.headers.get(settings.user_header)
        if settings.user_header and is_from_proxy(request)
        else None
    )
    with get_app_context(request).database.read() as session:
        user = accounts.find_user(session, proxy_user_name or cookie.get("user", ""))
    if proxy_user_name and user is None:
        raise HTTPException(403, "You have no account here. Ask for one to be added.")
    is_expired = clock.get_time() - cookie.get("last_request_at", 0) > 60 * settings.idle_minutes
    if user is None or (
        not proxy_user_name and (is_expired or cookie.get("key") != user.session_key)
    ):
        raise LoginRequiredError
    cookie["last_request_at"] = clock.get_time()
    return user


def _authenticate_token(
    request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> User:
    with get_app_context(request).database.read() as session:
        user = (
            accounts.find_user_by_token(session, credentials.credentials) if credentials else None
        )
    if user is None:
        raise HTTPException(
            401, "Send a valid token as `Authorization: Bearer`.", {"WWW-Authenticate": "Bearer"}
        )
    return user


def _require_role(authenticate: Callable[..., User], *roles: str) -> object:
    def check_role(request: Request, user: Annotated[User, Depends(authenticate)]) -> User:
        request.state.user = user
        if user.role not in roles:
            raise HTTPException(
                403, f"This needs the role of {' or '.join(roles)}, but yours is {user.role}."
            )
        # Just after midnight, the periodic task may not have updated the follow-up statuses yet.
        get_app_context(request).update_expired_statuses()
        return user

    return Depends(check_role)


def build_csrf_form(request: Request, data: FormData | None = None) -> Form:
    """Return a WTForms form that issues the session's CSRF token and validates the one in `data`."""
    meta = {
        "csrf": True,
        "csrf_class": SessionCSRF,
        "csrf_secret": request.app.state.secret.encode(),
        "csrf_context": request.session,
        "csrf_time_limit": None,
    }
    return Form(data, meta=meta)


def check_csrf_token(request: Request, data: FormData) -> None:
    """Raise HTTP 403 unless `data` holds the session's CSRF token."""
    build_csrf_form(request)
    if not isinstance(data.get("csrf_token"), str) or not build_csrf_form(request, data).validate():
        raise HTTPException(403, "This form has expired. Go back, reload the page and try again.")


async def _read_form(request: Request) -> FormData:
    check_csrf_token(request, data := await request.form(max_files=1, max_fields=_MAX_FORM_FIELDS))
    return data


ContextDependency = Annotated[AppContext, Depends(get_app_context)]
PostedForm = Annotated[FormData, Depends(_read_form)]
AnyUser = Annotated[User, _require_role(_authenticate_session, *accounts.ROLES)]
CoordinatorUser = Annotated[User, _require_role(_authenticate_session, "coordinator", "admin")]
RadiologistUser = Annotated[User, _require_role(_authenticate_session, "radiologist")]
AdminUser = Annotated[User, _require_role(_authenticate_session, "admin")]
AnyToken = Annotated[User, _require_role(_authenticate_token, *accounts.ROLES)]
SenderToken = Annotated[User, _require_role(_authenticate_token, *accounts.ROLES, "sender")]
CoordinatorToken = Annotated[User, _require_role(_authenticate_token, "coordinator", "admin")]


class LoginRateLimiter:
    """Sliding-window limit of `max_attempts` for each key within `window_seconds`."""

    def __init__(self, max_attempts: int, window_seconds: float) -> None:
        self._max_attempts, self._window_seconds = max_attempts, window_seconds
        self._attempts: dict[str, deque[float]] = {}
        self._lock = threading.Lock()

    def try_acquire(self, key: str) -> bool:
        """Count an attempt for `key` and return True, or return False if it is at the limit."""
        now = time.monotonic()
        with self._lock:
            self._attempts = {
                active_key: times
                for active_key, times in self._attempts.items()
                if now - times[-1] < self._window_seconds
            }
            times = self._attempts.setdefault(key, deque(maxlen=self._max_attempts))
            if len(times) == self._max_attempts and now - times[0] < self._window_seconds:
                return False
            times.append(now)
            return True

    def reset(self, key: str) -> None:
        """Discard the attempts of `key`."""
        with self._lock:
            self._attempts.pop(key, None)
