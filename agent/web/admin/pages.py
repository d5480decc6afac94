"""The administrator's pages: health, queues, peers, accounts, study timelines and scanner drift."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.models import Job, PeerState, Study, User
from agent.network.peers import build_destinations
from agent.operations import drift_monitor, timeline
from agent.operations.deliveries import IS_PENDING_DELIVERY
from agent.operations.diagnostics import check_peers
from agent.operations.status import read_status
from agent.pipeline.priors.backfill import count_backfill_jobs
from agent.web.auth import AdminUser, ContextDependency, PostedForm
from agent.web.rendering import record_access, render_page
from cadcore.errors import InputError

router = APIRouter()
_MAX_FAILED_STUDIES = 50


def _list_peers(context: AppContext, session: Session) -> list[dict[str, Any]]:
    """Return the configured peers, and removed destinations that still have pending deliveries."""
    config = context.config
    destinations = {destination.name for destination in build_destinations(context.config)}
    configured = {
        peer.ae_title: (peer.url or f"{peer.host}:{peer.port}", list(map(str, peer.roles)))
        for peer in config.peers
    }
    configured |= {
        peer.title: (f"{peer.host}:{peer.port}", ["HL7 destination"])
        for peer in config.hl7.destinations
    }
    count_query = select(Job.destination, func.count(Job.study_id.distinct())).where(
        IS_PENDING_DELIVERY
    )
    pending_counts = {
        str(name): study_count
        for name, study_count in session.execute(count_query.group_by(Job.destination))
    }
    return [
        {
            "name": name,
            "address": configured.get(name, ("",))[0],
            "roles": configured[name][1] if name in configured else [],
            "is_destination": name in destinations,
            "waiting": pending_counts.get(name, 0),
            "state": session.get(PeerState, name),
        }
        for name in configured | pending_counts
    ]


def render_admin_page(request: Request, context: AppContext, **form_results: Any) -> Response:
    """Render the administrator's page, with the template variables of a form's result if given."""
    status = read_status(context)
    with context.database.read() as session:
        failed_query = (
            select(Study)
            .filter_by(state="failed")
            .order_by(Study.id.desc())
            .limit(_MAX_FAILED_STUDIES)
        )
        backfilled_query = (
            select(func.count(Study.id))
            .filter_by(origin="backfill")
            .where(Study.state != "waiting")
        )
        values = {
            "peers": _list_peers(context, session),
            "failed_studies": session.scalars(failed_query).all(),
            "backfill_counts": count_backfill_jobs(session),
            "backfilled_count": session.scalar(backfilled_query),
            "users": session.scalars(select(User).order_by(User.name)).all(),
            "turnaround": timeline.compute_turnaround(session, context.config),
        }
    result_values = (
        dict.fromkeys(("check_results", "timelines", "new_token", "study_query")) | form_results
    )
    return render_page(
        request,
        "admin",
        status=status,
        config=context.config,
        study_not_found_text=timeline.STUDY_NOT_FOUND_TEXT,
        **values,
        **result_values,
    )


@router.get("/admin")
def show_admin_page(request: Request, context: ContextDependency, _: AdminUser) -> Response:
    """Show the administrator's page."""
    return render_admin_page(request, context)


@router.post("/admin/timeline")
def find_timeline(
    request: Request, context: ContextDependency, user: AdminUser, form: PostedForm
) -> Response:
    """Show the timelines of matching studies. POST keeps the accession number out of URL logs."""
    study_query = str(form.get("accession", "")).replace("\0", "")[:100]
    with context.database.read() as session:
        timelines = timeline.find_timelines(session, context.config, study_query)
    record_access(
        context,
        user,
        "viewed timeline",
        patient_ids=[match.study.patient_id for match in timelines],
    )
    return render_admin_page(request, context, timelines=timelines, study_query=study_query)


@router.post("/admin/test")
def check_peer_connection(
    request: Request, context: ContextDependency, _: AdminUser, form: PostedForm
) -> Response:
    """Run the connection diagnostics for the peer that the form names."""
    peer_name = str(form.get("peer", ""))
    if not (check_results := list(check_peers(context.config, peer_name))):
        raise InputError(f"peer={peer_name!r} must be an archive or a destination to be tested")
    return render_admin_page(request, context, check_results=check_results)


@router.get("/admin/quality")
def show_drift_page(request: Request, context: ContextDependency, _: AdminUser) -> Response:
    """Show each scanner's monthly statistics and drift warnings."""
    with context.database.read() as session:
        rows = drift_monitor.compute_scanner_months(session, context.config.get_today())
    return render_page(request, "drift", rows=rows, headings=drift_monitor.HEADINGS)
