"""Routes that show the statistics of the screening programme and of the model."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from agent.screening.statistics import (
    Period,
    compute_model_statistics,
    compute_screening_statistics,
)
from agent.web.auth import AnyUser, ContextDependency
from agent.web.rendering import OptionalDate, record_access, render_page
from agent.web.worklist import WorklistQuery

router = APIRouter()


@router.get("/programme")
def show_programme_statistics(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    since: OptionalDate = None,
    until: OptionalDate = None,
) -> Response:
    """Show adherence, detection rate, PPV and the category mix for a period."""
    period = Period.from_bounds(since, until, context.config.get_today())
    record_access(context, user, "viewed programme")
    with context.database.read() as session:
        statistics = compute_screening_statistics(session, period)
    worklist_query = WorklistQuery(view="all", since=period.since, until=period.until)
    return render_page(
        request, "statistics", statistics=statistics, period=period, worklist_query=worklist_query
    )


@router.get("/programme/model")
def show_model_statistics(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    since: OptionalDate = None,
    until: OptionalDate = None,
) -> Response:
    """Show the model's accuracy, calibration and disagreements with signed reports."""
    period = Period.from_bounds(since, until, context.config.get_today())
    with context.database.read() as session:
        statistics = compute_model_statistics(session, period)
    record_access(
        context,
        user,
        "viewed programme",
        patient_ids=[study.patient_id for study in statistics.disagreements],
    )
    return render_page(request, "model_statistics", statistics=statistics, period=period)
