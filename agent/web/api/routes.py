"""Routes of the JSON API. They accept bearer tokens only, never a session cookie."""

from datetime import date
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Header, HTTPException, Path, Query, Request
from fastapi.responses import JSONResponse, Response

from agent.context import AppContext
from agent.db.models import Patient, Result, Study
from agent.db.patients import resolve_merged_patient
from agent.db.studies import find_study_by_uid, get_latest_result, load_findings
from agent.reporting.json_schema import PublicFindings, PublicModel, to_public_findings
from agent.runtime import limits
from agent.screening import worklist
from agent.screening.exports.registry import stream_export
from agent.screening.exports.released import build_released_bundle
from agent.screening.history import load_patient_history
from agent.screening.imports import importer
from agent.tabular.rows import Row
from agent.web.api.schemas import (
    PublicHistory,
    PublicPatient,
    PublicReviewItem,
    to_public_history,
    to_public_patient,
    to_public_review_item,
)
from agent.web.auth import AnyToken, ContextDependency, CoordinatorToken
from agent.web.rendering import (
    ShortText,
    get_or_404,
    make_download_response,
    record_access,
)
from cadcore.findings import Findings
from cadcore.guidelines.eligibility import Eligibility

router = APIRouter(prefix="/api/v1")
_PageNumber = Annotated[int, Query(ge=1, le=10**6)]
_DatabaseId = Annotated[int, Path(alias="number", ge=0, lt=2**31)]


class WorklistResponse(PublicModel):
    """One page of the worklist."""

    total: int
    patients: list[PublicPatient]


class ReviewItemsResponse(PublicModel):
    """One page of review items."""

    total: int
    items: list[PublicReviewItem]


class LatestFindings(PublicFindings):
    """A study's findings, with its patient's database ID and its latest revision."""

    patient: int
    revision: int | None


class ImportResponse(PublicModel):
    """The result or preview of an import."""

    rows: int
    problems: list[str]
    remarks: list[str]
    # The 1-based row numbers that must be listed in `confirm`.
    unconfirmed: list[int]
    # The import's database ID, for `/imports/{number}/undo`.
    number: int | None


class UndoRequest(PublicModel):
    """The reason for reverting an import."""

    reason: str


class UndoResponse(PublicModel):
    """The number of events that were reverted."""

    entries: int


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_document(request: Request, _: AnyToken) -> dict[str, Any]:
    """Return the OpenAPI document."""
    return request.app.openapi()  # type: ignore[no-any-return]


@router.get("/worklist")
def get_worklist(
    context: ContextDependency,
    user: AnyToken,
    view: Annotated[str, Query(pattern=f"^({'|'.join(worklist.VIEWS)})$")] = "open",
    search: Annotated[
        str, Query(max_length=200, description="A name, Patient ID or accession number.")
    ] = "",
    category: ShortText = "",
    referrer: ShortText = "",
    eligibility: Eligibility | Literal[""] = "",
    sort: Annotated[str, Query(pattern=f"^({'|'.join(worklist.SORTS)})$")] = "urgency",
    page: _PageNumber = 1,
) -> WorklistResponse:
    """Return a page of 50 patients. A non-empty `search` overrides `view` with `all`."""
    with context.database.read() as session:
        patient_filter = worklist.WorklistFilter(
            "all" if search.strip() else view, search, category, referrer, eligibility, sort
        )
        listing = worklist.load_worklist(session, patient_filter, page)
    record_access(
        context, user, "viewed worklist", patient_ids=[patient.id for patient in listing.patients]
    )
    return WorklistResponse(
        total=listing.total, patients=list(map(to_public_patient, listing.patients))
    )


@router.get("/attention")
def get_attention(
    context: ContextDependency, user: AnyToken, page: _PageNumber = 1
) -> ReviewItemsResponse:
    """Return a page of 50 review items, oldest first."""
    with context.database.read() as session:
        total, rows = worklist.load_review_items(session, page)
    record_access(
        context, user, "viewed worklist", patient_ids=[row.study.patient_id for row in rows]
    )
    return ReviewItemsResponse(total=total, items=list(map(to_public_review_item, rows)))


@router.get("/patients/{number}")
def get_patient(
    context: ContextDependency, user: AnyToken, patient_id: _DatabaseId
) -> PublicHistory:
    """Return every study, event and outcome of the patient with this database ID."""
    with context.database.read() as session:
        history = load_patient_history(
            session, resolve_merged_patient(session, get_or_404(session, Patient, patient_id))
        )
    record_access(context, user, "viewed patient", history.patient.id)
    return to_public_history(history)


def _load_analysed_study(
    context: AppContext, study_uid: str
) -> tuple[Study, Findings, Result | None]:
    with context.database.read() as session:
        study = find_study_by_uid(session, study_uid)
        if study is None or (findings := load_findings(study)) is None:
            raise HTTPException(404, "No analysed study has the requested study_uid.")
        session.refresh(study, ["patient"])
        return study, findings, get_latest_result(session, study)


@router.get("/studies/{study_uid}")
def get_findings(context: ContextDependency, user: AnyToken, study_uid: str) -> LatestFindings:
    """Return the study's latest findings, as in `findings.json`."""
    study, findings, result = _load_analysed_study(context, study_uid)
    record_access(context, user, "viewed study", study)
    revision = result.revision if result else None
    return LatestFindings(
        **dict(to_public_findings(findings)), patient=study.patient_id, revision=revision
    )


@router.get("/studies/{study_uid}/fhir")
def get_fhir(context: ContextDependency, user: AnyToken, study_uid: str) -> Response:
    """Return a FHIR R4 bundle: a DiagnosticReport, and an Observation for each nodule.

    A result that is held for review gives status 409.
    """
    study_id = _load_analysed_study(context, study_uid)[0].id
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
        bundle = build_released_bundle(session, context.config, study)
    record_access(context, user, "exported FHIR", study)
    return JSONResponse(bundle, media_type="application/fhir+json")


@router.post("/facts/{kind}", responses={422: {"model": ImportResponse}})
def post_facts(
    response: Response,
    context: ContextDependency,
    user: CoordinatorToken,
    kind: Literal["roster", "risk-factors", "final-categories", "outcomes", "events"],
    rows: Annotated[
        list[dict[str, str | bool | int | float | None]],
        Body(min_length=1, max_length=limits.MAX_TABLE_ROWS),
    ],
    preview: bool = False,
    confirm: Annotated[
        list[int] | None,
        Query(description="Rows that may overrule a radiologist or change a patient."),
    ] = None,
    idempotency_key: Annotated[
        str,
        Header(max_length=200, description="The same rows under the same key are recorded once."),
    ] = "",
) -> ImportResponse:
    """Import rows that have the columns of the import `kind`. Either all are recorded, or none."""
    table = [
        Row(
            line,
            {column: "" if value is None else str(value).strip() for column, value in row.items()},
        )
        for line, row in enumerate(rows, 1)
    ]
    report = importer.import_rows(
        context, kind, table, user.name, preview, idempotency_key, confirm or ()
    )
    response.status_code = 422 if report.problems else 200
    return ImportResponse(
        rows=report.row_count,
        problems=report.problems,
        remarks=report.remarks,
        unconfirmed=report.unconfirmed,
        number=report.import_id,
    )


@router.post("/imports/{number}/undo")
def undo_import(
    context: ContextDependency, user: CoordinatorToken, import_id: _DatabaseId, body: UndoRequest
) -> UndoResponse:
    """Revert every event of one import."""
    return UndoResponse(entries=importer.undo_import(context, import_id, user.name, body.reason))


@router.get("/exports/{by}.{extension}")
def get_export(
    context: ContextDependency,
    user: CoordinatorToken,
    table_name: Annotated[
        Literal["examinations", "nodules", "patients", "outcomes"], Path(alias="by")
    ],
    extension: Literal["csv", "xlsx"],
    since: date | None = None,
    until: date | None = None,
) -> Response:
    """Return a registry table as CSV or Excel."""
    return make_download_response(
        stream_export(context, table_name, extension, since, until, user.name),
        f"{table_name}.{extension}",
    )
