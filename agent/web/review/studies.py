"""GET routes of the reading queue and the study's page."""

import math
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.db.models import Job, ReviewItem, Study
from agent.db.studies import get_latest_result, get_patient_studies, load_findings
from agent.network.peers import build_destinations
from agent.pipeline.outbox import get_delivered_revisions
from agent.runtime import clock
from agent.screening.exports.released import build_released_bundle
from agent.screening.history import format_result_heading
from agent.screening.hl7_handlers.dispatcher import count_pending_messages
from agent.screening.review import queue
from agent.screening.review import service as review_service
from agent.screening.review.decision_log import summarize_decisions
from agent.web.auth import AnyUser, ContextDependency
from agent.web.rendering import (
    PathInteger,
    get_or_404,
    record_access,
    render_page,
)
from cadcore.guidelines.priority import sort_worst_first

router = APIRouter()
_DELIVERY_GRACE_SECONDS = 3


def _is_changing(session: Session, study: Study) -> bool:
    """Return whether an analysis is pending, or a new result is still within its delivery grace time."""
    if study.has_pending_job("analysis"):
        return True
    result = get_latest_result(session, study)
    pending_jobs = select(Job.id).filter_by(study_id=study.id, state="pending")
    return bool(
        result
        and clock.get_time() - result.at < _DELIVERY_GRACE_SECONDS
        and session.scalar(pending_jobs.limit(1))
    )


@router.get("/queue")
def show_reading_queue(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    page_number: Annotated[int, Query(alias="page", ge=1, le=10**6)] = 1,
) -> Response:
    """Show one page of the reading queue."""
    with context.database.read() as session:
        total, queue_items = queue.load_reading_queue(session, page_number)
        pending_message_count = count_pending_messages(session)
    record_access(
        context, user, "viewed queue", patient_ids=[item.study.patient_id for item in queue_items]
    )
    page_count = math.ceil(total / queue.PAGE_SIZE)
    return render_page(
        request,
        "reading_queue",
        queue_items=queue_items,
        total=total,
        page_number=page_number,
        page_count=page_count,
        pending_message_count=pending_message_count,
    )


@router.get("/studies/{study_id}")
def show_study_page(
    request: Request,
    context: ContextDependency,
    user: AnyUser,
    study_id: PathInteger,
    match_study_id: Annotated[int, Query(alias="match", ge=0, lt=2**31)] = 0,
    nodule_number: Annotated[int, Query(alias="nodule", ge=0, lt=2**31)] = 0,
) -> Response:
    """Show a study. With `match_study_id`, a click locates `nodule_number` on that study's scan."""
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
        findings, patient = load_findings(study), study.patient
        studies_by_uid = {
            patient_study.uid: patient_study
            for patient_study in get_patient_studies(session, study.patient_id)
        }
        priors = reversed(findings.priors) if findings else ()
        values = {
            "priors": [
                studies_by_uid[prior.study_uid]
                for prior in priors
                if not prior.unusable and prior.study_uid in studies_by_uid
            ],
            "match_study": get_or_404(session, Study, match_study_id) if match_study_id else None,
            "match_nodule": review_service.get_study_nodule(study, nodule_number)
            if match_study_id
            else None,
            "decisions": list(summarize_decisions(session, study, findings)),
            "review_reasons": session.scalars(
                select(ReviewItem.kind).filter_by(study_id=study_id)
            ).all(),
            "ambiguous_patients": review_service.find_ambiguous_patients(session, study),
            "is_busy": _is_changing(session, study),
            "result": get_latest_result(session, study),
            "delivered_revisions": get_delivered_revisions(session, study),
            "findings_digest": review_service.compute_study_digest(study),
        }
    record_access(context, user, "viewed study", study)
    return render_page(
        request,
        "study",
        study=study,
        patient=patient,
        findings=findings,
        heading=format_result_heading(study, findings),
        studies_by_uid=studies_by_uid,
        nodules=sort_worst_first(findings.nodules) if findings else [],
        destinations=[destination.name for destination in build_destinations(context.config)],
        hold_for_review=context.config.analysis.hold_for_review,
        guideline=getattr(context.config.guidelines, findings.purpose if findings else "screening"),
        **values,
    )


@router.get("/studies/{study_id}/busy")
def is_study_busy(context: ContextDependency, _: AnyUser, study_id: PathInteger) -> bool:
    """Return whether the study's page should wait before it reloads."""
    with context.database.read() as session:
        return _is_changing(session, get_or_404(session, Study, study_id))


@router.get("/studies/{study_id}/fhir")
def download_fhir_bundle(
    context: ContextDependency, user: AnyUser, study_id: PathInteger
) -> Response:
    """Return the study's FHIR bundle, unless it is held for review."""
    with context.database.read() as session:
        study = get_or_404(session, Study, study_id)
        if study.findings is None:
            raise HTTPException(404, f"Study {study.id} has not been analysed.")
        bundle = build_released_bundle(session, context.config, study)
    record_access(context, user, "exported FHIR", study)
    return JSONResponse(bundle, media_type="application/fhir+json")
