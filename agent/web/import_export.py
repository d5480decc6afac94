"""Routes that import and export tables."""

import secrets
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field
from sqlalchemy import select
from starlette.datastructures import FormData, UploadFile

from agent.db.models import ImportRecord
from agent.runtime.pluralize import format_count
from agent.screening.exports.registry import stream_export
from agent.screening.imports import importer
from agent.screening.imports.row_parser import IMPORT_SCHEMAS
from agent.tabular.reader import AmbiguousSheetError, MissingColumnsError, ReadOptions
from agent.tabular.rows import DateOrder
from agent.web.auth import ContextDependency, CoordinatorUser, PostedForm
from agent.web.rendering import (
    OptionalDate,
    PathInteger,
    make_download_response,
    redirect_with_message,
    render_page,
)
from agent.web.worklist import WorklistQuery
from cadcore.errors import InputError

router = APIRouter()
_MAX_RECENT_IMPORTS = 20


class _ImportForm(BaseModel):
    kind: str
    dates: DateOrder | Literal[""] = ""
    sheet: str = ""
    upload: str = ""
    commit: bool = False
    confirm: list[int] = []


class _ExportForm(BaseModel):
    table_name: Literal["examinations", "nodules", "patients", "outcomes"] = Field(alias="by")
    format: Literal["csv", "xlsx"] = "xlsx"
    since: OptionalDate = None
    until: OptionalDate = None


@router.get("/data")
def show_import_export_page(
    request: Request, context: ContextDependency, _: CoordinatorUser
) -> Response:
    """Show the import and export forms, and the recent imports."""
    with context.database.read() as session:
        recent_imports = session.scalars(
            select(ImportRecord).order_by(ImportRecord.id.desc()).limit(_MAX_RECENT_IMPORTS)
        ).all()
    return render_page(
        request, "import_export", schemas=IMPORT_SCHEMAS, recent_imports=recent_imports
    )


def _parse_column_mapping(form: FormData) -> dict[str, str]:
    pairs = zip(map(str, form.getlist("heading")), map(str, form.getlist("column")), strict=False)
    return dict(pairs)


@router.post("/data/import")
def import_table(
    request: Request, context: ContextDependency, user: CoordinatorUser, form: PostedForm
) -> Response:
    """Preview or commit an import. One uploaded file for each user stays in memory in between."""
    fields = _ImportForm.model_validate(dict(form) | {"confirm": form.getlist("confirm")})
    if fields.kind not in IMPORT_SCHEMAS:
        raise InputError(f"kind={fields.kind!r} must be one of {', '.join(IMPORT_SCHEMAS)}")
    uploads = request.app.state.table_uploads
    if isinstance(file := form.get("table"), UploadFile):
        fields.upload, fields.commit = secrets.token_hex(8), False
        uploads[user.name] = fields.upload, file.file.read()
    upload_id, content = uploads.get(user.name, (None, b""))
    if upload_id != fields.upload:
        raise InputError("that upload has expired; choose the file again")
    # A committed import replaces the file with its message, so a repeated submission only shows that.
    if isinstance(content, str):
        return redirect_with_message(request, "/data", content)
    values: dict[str, Any] = {
        "import_form": fields,
        "schema": IMPORT_SCHEMAS[fields.kind],
        "sheet_names": (),
        "headings": {},
        "table": None,
        "report": None,
    }
    read_options = ReadOptions(
        fields.dates or None, fields.sheet or None, _parse_column_mapping(form)
    )
    try:
        table = importer.read_import(content, fields.kind, read_options)
    except AmbiguousSheetError as error:
        return render_page(
            request,
            "import_preview",
            **values | {"sheet_names": error.sheets},
            error_message=str(error),
        )
    except MissingColumnsError as error:
        return render_page(
            request,
            "import_preview",
            **values | {"headings": error.headings},
            error_message=str(error),
        )
    report = importer.import_rows(
        context,
        fields.kind,
        table.rows,
        user.name,
        not fields.commit,
        fields.upload,
        fields.confirm,
        from_file=True,
    )
    if fields.commit and not report.problems:
        uploads[user.name] = (
            upload_id,
            (message := f"{format_count(report.row_count, 'row')} imported."),
        )
        return redirect_with_message(request, "/data", message)
    return render_page(
        request,
        "import_preview",
        **values | {"headings": table.headings, "table": table, "report": report},
        error_message="",
    )


@router.post("/data/imports/{import_id}/undo")
def undo_import(
    request: Request,
    context: ContextDependency,
    user: CoordinatorUser,
    form: PostedForm,
    import_id: PathInteger,
) -> Response:
    """Revert every event of an import."""
    event_count = importer.undo_import(context, import_id, user.name, str(form.get("why", "")))
    return redirect_with_message(
        request, "/data", f"Reverted {format_count(event_count, 'event')}."
    )


@router.post("/data/export")
def export_table(
    request: Request, context: ContextDependency, user: CoordinatorUser, form: PostedForm
) -> Response:
    """Stream a registry table, limited to the worklist's filter if the form has `listed`."""
    fields = _ExportForm.model_validate(dict(form))
    patient_filter = (
        WorklistQuery.model_validate(dict(form)).to_filter(request, context)
        if "listed" in form
        else None
    )
    content = stream_export(
        context,
        fields.table_name,
        fields.format,
        fields.since,
        fields.until,
        user.name,
        patient_filter,
    )
    return make_download_response(content, f"{fields.table_name}.{fields.format}")
