"""Routes of the worklist: filtering, search, and bulk contacts and letters."""

import math
import secrets
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, Field, TypeAdapter
from sqlalchemy import select
from starlette.datastructures import FormData

from agent.context import AppContext
from agent.db.event_types import LetterKind
from agent.db.models import Patient
from agent.db.patients import find_patients_with_pending_messages
from agent.runtime import limits
from agent.runtime.pluralize import format_count
from agent.screening import statistics as screening_statistics
from agent.screening import worklist
from agent.screening.hl7_handlers.dispatcher import count_pending_messages
from agent.screening.imports import importer
from agent.web.auth import AnyUser, ContextDependency, PostedForm
from agent.web.rendering import (
    OptionalDate,
    ShortText,
    make_download_response,
    record_access,
    redirect_with_message,
    render_page,
)
from cadcore.errors import InputError

router = APIRouter()
_MAX_STORED_SEARCHES = 2000
_PATIENT_IDS = TypeAdapter(list[Annotated[int, Field(ge=1, lt=2**31)]])


class WorklistQuery(BaseModel):
    """The worklist's URL query parameters, which its forms repeat as hidden fields."""

    view: str = "open"
    # An opaque search token, which keeps names out of browser history and proxy logs.
    q: ShortText = ""
    category: ShortText = ""
    referrer: ShortText = ""
    eligibility: ShortText = ""
    sort: str = "urgency"
    figure: str = ""
    value: ShortText = ""
    since: OptionalDate = None
    until: OptionalDate = None
    page: Annotated[int, Field(ge=1, le=10**6)] = 1

    def to_fields(self, **overrides: Any) -> dict[str, Any]:
        """Return the parameters that differ from their defaults, after applying `overrides`."""
        return self.model_copy(update=overrides).model_dump(exclude_defaults=True)

    def to_url(self, **overrides: Any) -> str:
        """Return the worklist's URL with `overrides` applied, on page 1 unless they set `page`."""
        return f"/?{urlencode(self.to_fields(**{'page': 1} | overrides))}"

    def to_filter(self, request: Request, context: AppContext) -> worklist.WorklistFilter:
        """Return the filter for these parameters. Raise HTTP 404 if one is unknown or has expired."""
        for name, value, allowed in (
            ("view", self.view, tuple(worklist.VIEWS)),
            ("sort", self.sort, tuple(worklist.SORTS)),
            ("figure", self.figure, ("", *screening_statistics.PATIENT_LISTS)),
        ):
            if value not in allowed:
                raise HTTPException(404, f"{name}={value!r} must be one of {allowed}.")
        if self.q and self.q not in request.app.state.searches:
            raise HTTPException(404, "That search has expired. Search again on the worklist.")
        period = screening_statistics.Period.from_bounds(
            self.since, self.until, context.config.get_today()
        )
        return worklist.WorklistFilter(
            self.view,
            request.app.state.searches.get(self.q, ""),
            self.category,
            self.referrer,
            self.eligibility,
            self.sort,
            (self.figure, period, self.value) if self.figure else None,
        )


@router.get("/")
def show_worklist(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    worklist_query: Annotated[WorklistQuery, Query()],
) -> Response:
    """Show one page of the worklist."""
    patient_filter = worklist_query.to_filter(request, context)
    with context.database.read() as session:
        listing = worklist.load_worklist(session, patient_filter, worklist_query.page)
        referrers = worklist.list_referrers(session)
        pending_message_count = count_pending_messages(session)
        pending_ids = find_patients_with_pending_messages(session)
    action = "searched" if patient_filter.search else "viewed worklist"
    record_access(context, user, action, patient_ids=[patient.id for patient in listing.patients])
    return render_page(
        request,
        "worklist",
        listing=listing,
        pending_message_count=pending_message_count,
        pending_ids=pending_ids,
        query=worklist_query,
        patient_filter=patient_filter,
        referrers=referrers,
        statistic_lists=screening_statistics.PATIENT_LISTS,
        page_count=max(1, math.ceil(listing.total / worklist.PAGE_SIZE)),
    )


@router.post("/search")
def search_worklist(request: Request, _: AnyUser, form: PostedForm) -> Response:
    """Store the search text under a new token, and redirect to the worklist with that token."""
    worklist_query, searches = WorklistQuery.model_validate(dict(form)), request.app.state.searches
    if not (search_text := str(form.get("search", "")).replace("\0", "").strip()[:200]):
        return RedirectResponse(worklist_query.to_url(q=""), 303)
    searches[token := secrets.token_hex(8)] = search_text
    for oldest_token in list(searches)[:-_MAX_STORED_SEARCHES]:
        searches.pop(oldest_token, None)
    # A new search from the default view covers all patients, whether or not anything is due.
    view = "all" if worklist_query.view == "open" and not worklist_query.q else worklist_query.view
    return RedirectResponse(worklist_query.to_url(q=token, view=view), 303)


def _parse_selected_patient_ids(form: FormData) -> list[int]:
    return _PATIENT_IDS.validate_python(form.getlist("patient"))


@router.post("/contacts")
def record_contacts(
    request: Request, context: ContextDependency, user: AnyUser, form: PostedForm
) -> Response:
    """Record a contact with each selected patient."""
    if not (patient_ids := _parse_selected_patient_ids(form)):
        raise InputError("no patient is selected; select those whom you have contacted")
    note = str(form.get("note", "")).strip()
    importer.import_contacts(context, patient_ids, note, user.name, str(form.get("key", "")))
    message = f"Recorded a contact with {format_count(len(patient_ids), 'patient')}."
    return redirect_with_message(
        request, WorklistQuery.model_validate(dict(form)).to_url(), message
    )


class _LettersForm(BaseModel):
    letter: LetterKind
    commit: bool = False
    idempotency_key: str = Field("", alias="key")


@router.post("/letters")
def prepare_letters(
    request: Request, context: ContextDependency, user: AnyUser, form: PostedForm
) -> Response:
    """Preview or print letters for the selected patients, or else for the whole filtered list."""
    from agent.screening.exports.letters import compose_letters, print_letters

    fields = _LettersForm.model_validate(dict(form))
    worklist_query = WorklistQuery.model_validate(dict(form))
    patient_ids = _parse_selected_patient_ids(form)
    if not (patient_ids or fields.commit):
        patient_filter = worklist_query.to_filter(request, context)
        query = (
            select(Patient.id)
            .where(patient_filter.view_condition)
            .order_by(*patient_filter.sort_columns)
        )
        with context.database.read() as session:
            patient_ids = list(session.scalars(query.limit(limits.MAX_LETTERS + 1)))
    letters = compose_letters(context, fields.letter, patient_ids)
    if fields.commit:
        return make_download_response(
            [print_letters(context, letters, user.name, fields.idempotency_key)],
            f"{fields.letter}.pdf",
        )
    record_access(context, user, "previewed letters", patient_ids=patient_ids)
    back_url = f"/patients/{patient_ids[0]}" if len(patient_ids) == 1 else worklist_query.to_url()
    return render_page(request, "letters", letters=letters, back_url=back_url)
