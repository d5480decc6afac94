"""Routes that show the audit trail and download it as CSV."""

from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from agent.db.models import AuditRecord
from agent.screening.exports.audit_trail import AuditFilter, iter_audit_rows, resolve_patient_id
from agent.tabular.writer import iter_csv_chunks
from agent.web.auth import AdminUser, ContextDependency, PostedForm
from agent.web.rendering import (
    NonNegativeInteger,
    OptionalDate,
    ShortText,
    make_download_response,
    record_access,
    render_page,
)

router = APIRouter()
_PAGE_SIZE = 100


class _AuditQuery(BaseModel):
    patient: NonNegativeInteger = 0
    user: ShortText = ""
    action: ShortText = ""
    since: OptionalDate = None
    until: OptionalDate = None
    before: NonNegativeInteger = 0

    @property
    def audit_filter(self) -> AuditFilter:
        return AuditFilter(self.patient, self.user, self.action, self.since, self.until)

    def to_query_string(self, before: int = 0) -> str:
        return urlencode(
            self.model_copy(update={"before": before}).model_dump(exclude_defaults=True)
        )


def _list_distinct_values(session: Session, column: InstrumentedAttribute[str]) -> list[str]:
    """Return the distinct values of `column` by a loose index scan: few among millions of rows."""
    values = [""]
    while value := session.scalar(select(func.min(column)).where(column > values[-1])):
        values.append(value)
    return values[1:]


@router.get("/audit")
def show_audit_page(
    request: Request,
    context: ContextDependency,
    _: AdminUser,
    audit_query: Annotated[_AuditQuery, Query()],
) -> Response:
    """Show one page of matching audit records, newest first."""
    with context.database.read() as session:
        query = audit_query.audit_filter.build_query(context, session).where(
            AuditRecord.id < (audit_query.before or 2**31 - 1)
        )
        records = session.scalars(query.order_by(AuditRecord.id.desc()).limit(_PAGE_SIZE + 1)).all()
        users, actions = (
            _list_distinct_values(session, column)
            for column in (AuditRecord.actor, AuditRecord.action)
        )
    older_query = audit_query.to_query_string(records[-2].id) if len(records) > _PAGE_SIZE else None
    return render_page(
        request,
        "audit",
        records=records[:_PAGE_SIZE],
        query=audit_query,
        older_query=older_query,
        users=users,
        actions=actions,
    )


@router.post("/audit")
def search_audit(context: ContextDependency, _: AdminUser, form: PostedForm) -> Response:
    """Redirect to the filtered audit page. POST keeps the Patient ID out of URL logs."""
    with context.database.read() as session:
        patient_reference = str(form.get("patient", "")).replace("\0", "").strip()
        patient_id = resolve_patient_id(session, patient_reference) if patient_reference else 0
    return RedirectResponse(
        f"/audit?{_AuditQuery.model_validate(dict(form) | {'patient': patient_id}).to_query_string()}",
        303,
    )


@router.get("/audit.csv")
def download_audit_csv(
    context: ContextDependency, user: AdminUser, audit_query: Annotated[_AuditQuery, Query()]
) -> Response:
    """Stream the matching audit records as CSV."""
    record_access(context, user, "exported audit trail", audit_query.patient or None)
    return make_download_response(
        map(str.encode, iter_csv_chunks(iter_audit_rows(context, audit_query.audit_filter))),
        "audit.csv",
    )
