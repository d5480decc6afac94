"""Builds the worker's request for each stage of an analysis from the database."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import DEFAULT_OUTPUTS
from agent.context import AppContext
from agent.db.event_log import EventLog, load_event_log
from agent.db.event_types import (
    AnnotationDismissed,
    FinalCategorySet,
    NoduleDecided,
    NoduleInterpreted,
    PurposeSet,
    SignOff,
)
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import Study
from agent.db.nodules import load_known_nodules, load_observed_nodules
from agent.db.patients import get_patient_identity
from agent.db.studies import (
    get_latest_result,
    get_patient_studies,
    get_scan_day,
    load_findings,
    load_stored_headers,
)
from agent.network.peers import build_destinations
from agent.pipeline.analysis.requests import (
    MEASURED_STUDY_SCHEMA,
    FindingsRequest,
    MeasuredStudy,
    MeasureRequest,
    MeasureResult,
    PreviousRevision,
    RenderRequest,
)
from agent.pipeline.analysis.stored_priors import (
    build_prior_search,
    filter_earlier_studies,
    select_stored_priors,
)
from agent.pipeline.analysis.study_files import build_study_files
from agent.pipeline.outbox import build_payload, get_sent_objects, was_sent_as_final
from agent.pipeline.purpose import PurposeDecision, classify_purpose
from agent.reporting.text.reason_messages import format_reason
from cadcore.analysis.clinical_context import (
    AnnotationDismissal,
    BenignOutcome,
    ClinicalContext,
    InterpretationRecord,
    NoduleDecision,
)
from cadcore.analysis.observations import ScanSummary
from cadcore.findings import RiskFactors, Signature
from cadcore.guidelines.interface import FinalCategory
from cadcore.guidelines.rules import rank_category
from cadcore.interpretations import ExaminationInterpretation


def build_measure_request(context: AppContext, session: Session, study: Study) -> MeasureRequest:
    """Return the request of the measurement stage: `study`, its priors and the known nodules."""
    event_log = load_event_log(session, study.patient_id)
    current = build_study_files(context, session, study, event_log)
    priors, excluded_priors = select_stored_priors(context, session, study, event_log)
    return MeasureRequest(
        # After the series timeout, lung coverage decides: an archive may count what it cannot send.
        current=current if current.is_receiving else replace(current, expected_image_counts={}),
        today=context.config.get_today(),
        priors=priors,
        max_prior_count=context.config.priors.limit,
        excluded_priors=excluded_priors,
        birth_date=get_patient_identity(study.patient).known_birth_date,
        known_nodules=load_known_nodules(session, study.patient_id, event_log),
        model=context.config.analysis.model,
        operating_point=context.config.analysis.operating_point
        if context.config.analysis.detector_enabled
        else None,
        has_result=get_latest_result(session, study) is not None,
    )


def build_withdrawal_result(session: Session, study: Study) -> MeasureResult | None:
    """Return the refusal that replaces the result of a withdrawn `study`, or None if it has none."""
    if not (study.withdrawn and (result := get_latest_result(session, study))):
        return None
    series_sources = (
        [MEASURED_STUDY_SCHEMA.load(study.measured_study)]
        if study.measured_study
        else load_stored_headers(session, study)
    )
    summary = ScanSummary(
        study_uid=study.uid, acquired=FINDINGS_SCHEMA.load(result.findings).acquired
    )
    for source in series_sources[:1]:
        refusal = format_reason(study.ignore_reason)
        return MeasureResult(MeasuredStudy(summary=summary, refusal=refusal, series=source.series))
    return None


def _resolve_purpose(
    study: Study, measured: MeasuredStudy, studies: Sequence[Study], event_log: EventLog
) -> PurposeDecision:
    stated_purposes = [
        payload.purpose
        for event, payload in event_log.iter_events(PurposeSet)
        if event.study_id == study.id
    ]
    was_screened = any(
        prior.purpose == "screening" and prior.origin != "prior" and prior.findings_built_at
        for prior in filter_earlier_studies(study, studies)
    )
    summary = measured.summary
    return classify_purpose(
        measured.series,
        stated_purpose=stated_purposes[-1] if stated_purposes else None,
        rule_purpose=study.ruled_purpose,
        is_enrolled=was_screened or study.patient.enrolled_on is not None,
        is_enhanced=bool(summary.technique and summary.technique.contrast),
        length_mm=summary.length_mm,
        lungs_covered=bool(summary.lungs_covered),
    )


def _resolve_interpretation(
    study: Study, studies: Sequence[Study], event_log: EventLog
) -> ExaminationInterpretation:
    interpretations = event_log.get_interpretations()
    persistent = [
        interpretations[prior.id].keep_persistent_fields()
        for prior in filter_earlier_studies(study, studies)
        if prior.id in interpretations
    ]
    return interpretations.get(study.id) or (
        persistent[-1] if persistent else ExaminationInterpretation()
    )


def _iter_benign_outcomes(studies: Sequence[Study], event_log: EventLog) -> Iterator[BenignOutcome]:
    """Yield the benign outcomes. One that names no nodule is of the single most urgent one, if any."""
    for event, outcome in event_log.get_outcomes():
        if outcome.diagnosis != "benign":
            continue
        day, tracking_uids = event.occurred_on, [outcome.tracking_uid]
        earlier_studies = [
            study for study in studies if study.findings_built_at and get_scan_day(study) <= day
        ]
        if (
            not outcome.tracking_uid
            and earlier_studies
            and (findings := load_findings(earlier_studies[-1]))
        ):
            urgencies = {
                nodule.tracking_uid: (nodule.recommendation.work_up, rank_category(nodule.category))
                if nodule.recommendation
                else (nodule.lung_rads in ("4B", "4X"), rank_category(nodule.lung_rads))
                for nodule in findings.nodules
                if nodule.confirmed
            }
            tracking_uids = [
                uid for uid, urgency in urgencies.items() if urgency == max(urgencies.values())
            ] or [None]
        if len(tracking_uids) == 1 and (earlier_studies or outcome.tracking_uid):
            yield BenignOutcome(day, tracking_uids[0])


def build_findings_request(context: AppContext, session: Session, study: Study) -> FindingsRequest:
    """Return the request of the findings stage: observations, events and the patient's risk factors."""
    assert study.measured_study is not None
    patient, event_log = study.patient, load_event_log(session, study.patient_id)
    studies = get_patient_studies(session, patient.id)
    study_uid_by_id = {patient_study.id: patient_study.uid for patient_study in studies}
    measured = MEASURED_STUDY_SCHEMA.load(study.measured_study)
    purpose, purpose_reason = _resolve_purpose(study, measured, studies, event_log)
    decisions = [
        NoduleDecision(
            event.id, study_uid_by_id[event.study_id], decision.tracking_uid, decision.verdict
        )
        for event, decision in event_log.iter_events(NoduleDecided)
        if event.study_id in study_uid_by_id
    ]
    # A resected nodule is tracked up to the last scan before its resection.
    for event, outcome in event_log.get_outcomes():
        earlier_study_uids = [
            patient_study.uid
            for patient_study in studies
            if get_scan_day(patient_study) <= event.occurred_on
        ]
        if (
            outcome.method == "resection"
            and outcome.tracking_uid
            and study.uid not in earlier_study_uids
        ):
            decisions += [
                NoduleDecision(event.id, uid, outcome.tracking_uid, "treated")
                for uid in earlier_study_uids
            ]
    clinical_context = ClinicalContext(
        factors=RiskFactors.model_validate(patient, from_attributes=True),
        purpose=purpose,
        purpose_reason=purpose_reason,
        # Scans from before the diagnosis keep their probabilities, to be evaluated against it.
        has_lung_cancer=any(
            outcome.diagnosis == "cancer"
            and (study.acquired is None or event.occurred_on < study.acquired.date())
            for event, outcome in event_log.get_outcomes()
        ),
        prior_search=build_prior_search(session, study, event_log),
        decisions=tuple(decisions),
        dismissals=tuple(
            AnnotationDismissal(event.id, study_uid_by_id[event.study_id], dismissal.position_mm)
            for event, dismissal in event_log.iter_events(AnnotationDismissed)
            if event.study_id in study_uid_by_id
        ),
        guideline=getattr(context.config.guidelines, purpose),
        final_category=study.final_category,
        final_has_modifier_s=study.has_s,
        earlier_finals=tuple(
            FinalCategory(
                patient_study.acquired.date(), patient_study.final_category, patient_study.category
            )
            for patient_study in filter_earlier_studies(study, studies)
            if patient_study.acquired
            and patient_study.final_category
            and get_scan_day(patient_study) < get_scan_day(study)
        ),
        interpretation=_resolve_interpretation(study, studies, event_log),
        nodule_interpretations=tuple(
            InterpretationRecord(
                study_uid_by_id[event.study_id],
                payload.tracking_uid,
                payload.interpretation,
                payload.values,
            )
            for event, payload in event_log.iter_events(NoduleInterpreted)
            if event.study_id in study_uid_by_id
        ),
        benign_outcomes=tuple(_iter_benign_outcomes(studies, event_log)),
    )
    return FindingsRequest(
        measured,
        load_observed_nodules(session, study),
        clinical_context,
        get_patient_identity(patient).known_birth_date,
        context.config.analysis.model,
        _collect_signatures(study, event_log),
    )


def _collect_signatures(study: Study, event_log: EventLog) -> dict[str, Signature]:
    """Return, by findings digest, the signatures that were given with the current final category."""
    final = str(event_log.get_final_categories().get(study.id, FinalCategorySet(category=None)))
    return {
        sign_off.findings_digest: Signature(
            by=event.author, at=datetime.fromtimestamp(event.recorded_at, UTC)
        )
        for event, sign_off in event_log.iter_events(SignOff)
        if event.study_id == study.id and sign_off.findings_digest and str(sign_off.final) == final
    }


def build_render_request(context: AppContext, session: Session, study: Study) -> RenderRequest:
    """Return the request of the render stage: findings, destinations' outputs and the last revision."""
    findings, result = load_findings(study), get_latest_result(session, study)
    assert findings is not None and study.measured_study is not None
    measured, previous = MEASURED_STUDY_SCHEMA.load(study.measured_study), None
    if result:
        payloads = [build_payload(context.file_store, row) for row in result.payloads]
        previous = PreviousRevision(
            result.revision,
            FINDINGS_SCHEMA.load(result.findings),
            result.series_uid,
            payloads,
            bool(result.revocation),
        )
    used_studies = select(Study).where(Study.uid.in_([study.uid, *measured.series_uids]))
    return RenderRequest(
        findings,
        measured,
        {
            used_study.uid: build_study_files(context, session, used_study, EventLog(()))
            for used_study in session.scalars(used_studies).all()
        },
        context.file_store.make_revision_path(study.uid),
        [destination.outputs for destination in build_destinations(context.config)]
        or [DEFAULT_OUTPUTS],
        previous,
        get_sent_objects(session, study),
        study.patient.issuer,
        was_sent_as_final(session, context.file_store, study),
    )
