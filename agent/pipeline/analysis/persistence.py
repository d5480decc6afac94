"""Stores the result of each stage of an analysis in the database."""

import logging
from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import ArtifactRecord, Patient, Result, Study
from agent.db.nodules import store_observations
from agent.db.patients import get_record_ids
from agent.db.studies import load_findings
from agent.dicom.header import SeriesAttributes
from agent.jobs.queue import request_history_pdf
from agent.network.interfaces import Payload
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA, MeasureResult
from agent.pipeline.outbox import build_payload_rows, get_output_destinations
from agent.pipeline.revocation import (
    REVOCATION_TEXTS,
    find_revocation_reason,
    revoke_results_of_removed_series,
)
from agent.reporting.text.reason_messages import format_reason
from agent.runtime import clock
from agent.runtime.pluralize import format_count
from agent.screening.follow_up.nodule_summary import store_nodule_summary
from agent.storage.artifacts import ArtifactFile
from cadcore.findings import Findings, Recommendation
from cadcore.guidelines.rules import rank_category

log = logging.getLogger(__name__)


def store_measurements(
    context: AppContext, session: Session, study: Study, result: MeasureResult
) -> None:
    """Store the summary, observations and artifacts of `result` for `study` and its priors."""
    study.measured_study = MEASURED_STUDY_SCHEMA.dump(result.study)
    study.fingerprint = result.study.fingerprint
    study.acquired = result.study.summary.acquired
    priors = result.study.summary.priors
    lungless_study_uids = [
        prior.study_uid for prior in priors if prior.unusable and prior.unusable.code == "no_lungs"
    ]
    session.execute(
        update(Study).where(Study.uid.in_(lungless_study_uids)).values(has_no_lungs=True)
    )
    store_observations(session, study, result.nodules)
    for uid in result.study.series_uids:
        study_id = session.scalars(select(Study.id).filter_by(uid=uid)).one()
        _store_artifacts(
            context,
            session,
            study_id,
            [artifact for artifact in result.artifacts if artifact.study_uid == uid],
        )


def _store_artifacts(
    context: AppContext, session: Session, study_id: int, files: Sequence[ArtifactFile]
) -> None:
    """Add rows for `files`. Patches accumulate; anatomy and detections replace those of their series."""
    rows = session.scalars(select(ArtifactRecord).filter_by(study_id=study_id)).all()
    known_files = {row.file for row in rows}
    for file in files:
        if (name := context.file_store.get_relative_path(file.path)) in known_files:
            continue
        known_files.add(name)
        for row in rows:
            if (
                file.kind != "patch"
                and row.kind == file.kind
                and row.series_uid in (file.series_uid, None)
            ):
                session.delete(row)
        coordinates = dict(zip("xyz", file.position or (), strict=False))
        session.add(
            ArtifactRecord(
                study_id=study_id,
                kind=file.kind,
                series_uid=file.series_uid,
                file=name,
                **coordinates,
            )
        )


def _needs_more_follow_up(current: Recommendation | None, previous: Recommendation | None) -> bool:
    """Return whether `current` is more urgent than `previous`, under a guideline without categories."""

    def get_urgency(recommendation: Recommendation | None) -> tuple[bool, bool]:
        if recommendation is None:
            return False, False
        return bool(recommendation.work_up), bool(recommendation.due)

    return bool(current and not current.category) and get_urgency(current) > get_urgency(previous)


def _is_worse(findings: Findings, previous: Findings | None) -> bool:
    """Return whether `findings` have worsened in a way that the final category may not reflect."""
    previous_nodules = previous.nodules if previous else ()
    previous_annotations = previous.unanalysed if previous else ()
    ranks = {
        nodule.tracking_uid: rank_category(nodule.lung_rads)
        for nodule in previous_nodules
        if nodule.confirmed
    }
    final_rank = rank_category(findings.final_lung_rads)
    known_positions = {annotation.marked_at_mm for annotation in previous_annotations}
    return any(
        nodule.confirmed
        and rank_category(nodule.lung_rads)
        > max(ranks.get(nodule.tracking_uid, final_rank), final_rank)
        for nodule in findings.nodules
    ) or any(
        annotation.could_be_nodule and annotation.marked_at_mm not in known_positions
        for annotation in findings.unanalysed
    )


def _is_refused_with_annotation(study: Study) -> bool:
    """The findings of a refused scan list no annotation, although none was analysed."""
    if not (study.refusal and study.measured_study and study.origin == "live"):
        return False
    return MEASURED_STUDY_SCHEMA.load(study.measured_study).has_annotations


def store_findings(study: Study, findings: Findings, will_send: bool) -> None:
    """Store `findings` and the columns derived from them. `will_send` says if they will be delivered."""
    is_category_raised = rank_category(findings.confirmed_lung_rads) > rank_category(study.category)
    if (
        study.findings_built_at
        and not will_send
        and (is_category_raised or _needs_more_follow_up(findings.provisional, study.provisional))
    ):
        study.category_raised_at = clock.get_time()
    if _is_worse(findings, load_findings(study)):
        study.findings_worsened_at = clock.get_time()
    study.signed = findings.signature is not None
    study.findings, study.findings_built_at = FINDINGS_SCHEMA.dump(findings), clock.get_time()
    study.purpose = findings.purpose
    if technique := findings.technique:
        study.slice_mm, study.ctdi_vol_mgy = technique.slice_mm, technique.ctdi_vol_mgy
    reason_codes = {
        reason.code
        for reason in (*findings.notes, *(prior.unusable for prior in findings.priors))
        if reason
    }
    study.has_ambiguous_prior = "doubtful_patient" in reason_codes
    study.has_date_conflict = bool(
        reason_codes & {"date_not_believed", "dates_disagree", "impossible_date"}
    )
    study.refusal, study.provisional = findings.refusal, findings.provisional
    study.guideline = findings.headline.guideline if findings.headline else None
    study.after_work_up = findings.after_work_up
    study.category = findings.confirmed_lung_rads
    study.category_with_detections = findings.lung_rads
    study.lungs_covered = bool(findings.lungs_covered)
    study.unprocessed_annotation_count = sum(
        annotation.could_be_nodule for annotation in findings.unanalysed
    )
    if _is_refused_with_annotation(study):
        study.unprocessed_annotation_count = 1
    study.confirmed_nodule_count = sum(nodule.confirmed for nodule in findings.nodules)
    study.unconfirmed_nodule_count = len(findings.nodules) - study.confirmed_nodule_count
    study.unmatched_nodule_count = sum(
        any(
            timepoint.presence == "unknown" and timepoint.position_mm
            for timepoint in nodule.history
        )
        for nodule in findings.nodules
    )
    store_nodule_summary(study, findings)
    if findings.refusal:
        log.warning("Study %d is refused: %s", study.id, findings.refusal)
    for annotation in findings.unanalysed:
        if not annotation.could_be_nodule:
            continue
        log.warning(
            "An annotation in study %d was not analysed: %s",
            study.id,
            format_reason(annotation.reason),
        )


class WrongResultError(Exception):
    """The rendered revision is already wrong, so it must not be stored or sent."""


def _find_named_record(session: Session, study: Study, series: SeriesAttributes) -> int:
    """Return the record of the patient of `study` whose Patient ID the images of `series` carry."""
    for record_id in (study.original_patient_id, *get_record_ids(session, study.patient_id)):
        if (record := session.get(Patient, record_id)) and record.external_id == series.patient.id:
            return record_id
    raise WrongResultError(
        "its images name another patient than the one that it now belongs to; send them again"
    )


def store_revision(
    context: AppContext,
    session: Session,
    study: Study,
    series: SeriesAttributes,
    payloads: Sequence[Payload],
) -> None:
    """Store the current findings of `study` as its next revision, with the `payloads` of `series`.

    Raises `WrongResultError` if the revision would be revoked at once.
    """
    earlier_results = session.scalars(select(Result).filter_by(study_id=study.id)).all()
    result = Result(
        study_id=study.id,
        revision=max((earlier.revision for earlier in earlier_results), default=0) + 1,
        series_uid=series.series_uid,
        findings=study.findings,
        is_signed=study.signed,
        patient_id=_find_named_record(session, study, series),
        payloads=build_payload_rows(context.file_store, payloads),
    )
    if reason := find_revocation_reason(session, context.config, study, result):
        raise WrongResultError(f"its result cannot be sent, since {REVOCATION_TEXTS[reason]}")
    session.add(result)
    session.flush()
    other_series_results = [
        earlier
        for earlier in earlier_results
        if not earlier.revocation and (study.refusal or earlier.series_uid != series.series_uid)
    ]
    revoke_results_of_removed_series(session, context.config, study, other_series_results)
    if get_output_destinations(context.config, "pdf"):
        request_history_pdf(study, send=False)
    study.first_result_at = study.first_result_at or clock.get_time()
    log.info(
        "Study %d has revision %d, in %s",
        study.id,
        result.revision,
        format_count(len(payloads), "object"),
    )
