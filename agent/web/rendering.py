"""The Jinja environment, and the parameter types and response helpers that the routes share."""

import io
import secrets
from collections.abc import Iterable
from datetime import date, datetime
from typing import Annotated, Any, TypeVar

import jinja2
from fastapi import HTTPException, Path, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from PIL import Image
from pydantic import BeforeValidator, Field, StringConstraints
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.audit import record_audit
from agent.db.models import Study, User
from agent.reporting.text import events as events_text
from agent.reporting.text import findings as findings_text
from agent.reporting.text import interpretations as interpretation_text
from agent.reporting.text import report as report_text
from agent.runtime.clock import format_duration
from agent.runtime.pluralize import format_count
from agent.screening import status_text, worklist
from agent.web.auth import build_csrf_form, get_app_context, get_web_config
from cadcore.findings import CATEGORIES, NOTICE

T = TypeVar("T")
PathInteger = Annotated[int, Path(ge=0, lt=2**31)]
NonNegativeInteger = Annotated[int, Field(ge=0, lt=2**31)]
# A form submits an empty date field as an empty string.
OptionalDate = Annotated[date | None, BeforeValidator(lambda value: value or None)]
ShortText = Annotated[str, StringConstraints(max_length=200, pattern=r"^[^\x00]*$")]
MEDIA_TYPES = {
    "csv": "text/csv; charset=utf-8",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "pdf": "application/pdf",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("agent.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "findings_text": findings_text,
    "interpretation_text": interpretation_text,
    "report_text": report_text,
    "status_text": status_text,
    "notice": NOTICE,
    "categories": CATEGORIES["lung_rads"],
    "worklist": worklist,
    "events_text": events_text,
    "format_count": format_count,
    "format_duration": format_duration,
}
_TEMPLATES.filters |= {
    "apply_typography": findings_text.apply_typography,
    "format_date": findings_text.format_date,
    "format_person_name": findings_text.format_person_name,
    "capitalize_first": lambda text: text[:1].upper() + text[1:],
}


def render_page(
    request: Request, template: str, status: int = 200, /, **values: Any
) -> HTMLResponse:
    """Render `{template}.html` with `values` and the variables that every page has."""
    time_zone = get_app_context(request).config.node.time_zone
    html = _TEMPLATES.get_template(f"{template}.html").render(
        user=getattr(request.state, "user", None),
        path=request.url.path,
        csrf_token=build_csrf_form(request)["csrf_token"].current_token,  # type: ignore[attr-defined]
        idempotency_key=secrets.token_hex(8),
        flash=request.session.pop("flash", None),
        today=get_app_context(request).config.get_today(),
        format_time=lambda seconds, with_seconds=False: datetime.fromtimestamp(
            seconds, time_zone
        ).strftime("%Y-%m-%d %H:%M:%S" if with_seconds else "%Y-%m-%d %H:%M"),
        idle_seconds=int(60 * get_web_config(request).idle_minutes),
        **values,
    )
    return HTMLResponse(html, status)


def redirect_with_message(request: Request, url: str, message: str) -> RedirectResponse:
    """Redirect to `url`, whose page shows `message` once."""
    request.session["flash"] = message
    return RedirectResponse(url, 303)


def get_or_404(session: Session, model: type[T], row_id: int) -> T:
    """Return the row of `model` whose primary key is `row_id`, or raise HTTP 404."""
    if (row := session.get(model, row_id)) is None:
        noun = model.__name__.lower().removesuffix("row")
        raise HTTPException(404, f"There is no {noun} with the database ID {row_id}.")
    return row


def record_access(
    context: AppContext,
    user: User,
    action: str,
    subject: Study | int | None = None,
    patient_ids: Iterable[int] = (),
) -> None:
    """Audit that `user` accessed `subject` (a study or a patient's database ID) and `patient_ids`."""
    with context.database.write() as session:
        record_audit(session, user.name, action, subject, patient_ids=patient_ids)


def make_png_response(image: Image.Image | None) -> Response:
    """Return `image` as a PNG, or raise HTTP 404 if it is None."""
    if image is None:
        raise HTTPException(404, "Those images are no longer here.")
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return Response(buffer.getvalue(), media_type="image/png")


def make_download_response(content: Iterable[bytes], file_name: str) -> StreamingResponse:
    """Stream `content` as an attachment, with the media type of the extension of `file_name`."""
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return StreamingResponse(
        content, media_type=MEDIA_TYPES[file_name.rpartition(".")[2]], headers=headers
    )
