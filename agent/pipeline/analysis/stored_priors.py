"""Selects a study's priors from the database, and gives the reason for each that is excluded."""

from collections.abc import Iterable
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.context import AppContext
from agent.db.event_log import EventLog
from agent.db.event_types import DifferentPatient, ReviewPayload
from agent.db.models import Instance, Study
from agent.db.patients import find_same_id_patients, get_patient_identity, get_record_ids
from agent.db.studies import get_patient_studies, get_study_sort_key
from agent.dicom.body_region import BodyRegion, infer_region_from_text
from agent.pipeline.analysis.requests import StudyFiles
from agent.pipeline.analysis.study_files import build_study_files, collect_event_seeds
from agent.pipeline.prior_selection import select_priors
from cadcore.analysis.clinical_context import PriorSearchResult
from cadcore.findings import PriorStudy
from cadcore.reasons import Reason, make_reason


def filter_earlier_studies(study: Study, candidates: Iterable[Study]) -> list[Study]:
    """Return the `candidates` with images that are not later than `study`; all, if it is undated."""
    return [
        candidate
        for candidate in candidates
        if candidate is not study and candidate.last_image_at
        if study.acquired is None or get_study_sort_key(candidate) <= get_study_sort_key(study)
    ]


def _build_unusable_prior(study: Study, reason: Reason) -> PriorStudy:
    return PriorStudy(study_uid=study.uid, acquired=study.acquired, unusable=reason)


def select_stored_priors(
    context: AppContext, session: Session, study: Study, event_log: EventLog
) -> tuple[list[StudyFiles], list[PriorStudy]]:
    """Return the files of the priors to load, and the other earlier studies with their reasons."""
    search = study.prior_search or PriorSearchResult()
    lookup_reasons = {prior.study_uid: prior.unusable for prior in search.unusable}
    candidates, excluded_priors = [], []
    for prior in filter_earlier_studies(study, get_patient_studies(session, study.patient_id)):
        if reason := _get_exclusion_reason(prior, lookup_reasons.get(prior.uid)):
            excluded_priors.append(_build_unusable_prior(prior, reason))
        else:
            candidates.append(prior)
    reviewed_ids = _find_reviewed_study_ids(session, candidates, event_log)
    settings = context.config.priors
    selected_priors = select_priors(
        candidates, _get_region, settings.limit, settings.unspecified_region_limit
    )
    prior_files = []
    for prior in candidates:
        is_reviewed = prior.id in reviewed_ids
        if is_reviewed or prior in selected_priors:
            files = build_study_files(context, session, prior, event_log)
            prior_files.append(replace(files, is_reviewed=is_reviewed))
        else:
            excluded_priors.append(_build_unusable_prior(prior, make_reason("beyond_limit")))
    return prior_files, excluded_priors


def _get_region(study: Study) -> BodyRegion:
    return BodyRegion.CHEST if study.lungs_covered else infer_region_from_text(study.description)


def _get_exclusion_reason(prior: Study, lookup_reason: Reason | None) -> Reason | None:
    if prior.has_no_lungs:
        return make_reason("no_lungs")
    if lookup_reason is None or lookup_reason.code in ("no_lungs", "not_in_archive"):
        return lookup_reason
    # Without an instance count, only the failed retrieval shows that a series may be incomplete.
    has_failed = lookup_reason.code == "retrieval_failed"
    if has_failed and prior.origin == "prior" and not prior.fetched_series:
        return lookup_reason
    return None


def _find_reviewed_study_ids(
    session: Session, studies: list[Study], event_log: EventLog
) -> set[int | None]:
    """Return the IDs of studies with an annotation, a review event or a user's seed."""
    query = select(Instance.study_id).filter_by(kind="mark")
    events = event_log.get_active_events()
    return {
        *session.scalars(query.where(Instance.study_id.in_([study.id for study in studies]))),
        *(event.study_id for event in events if isinstance(event.payload, ReviewPayload)),
        *(study.id for study in studies if collect_event_seeds(study, event_log)),
    }


def build_prior_search(session: Session, study: Study, event_log: EventLog) -> PriorSearchResult:
    """Return the lookup's result, with the studies of same-ID patients and users' decisions on them."""
    search = study.prior_search or PriorSearchResult()
    if not get_patient_identity(study.patient).has_valid_id:
        search = search.replace(unchecked=make_reason("no_patient_id"))
    priors_by_uid = {prior.study_uid: prior for prior in search.unusable}
    for patient_id in find_same_id_patients(session, study.patient_id):
        for candidate in filter_earlier_studies(study, get_patient_studies(session, patient_id)):
            reason = (
                make_reason("no_lungs")
                if candidate.has_no_lungs
                else make_reason("doubtful_patient", patient=patient_id)
            )
            priors_by_uid[candidate.uid] = _build_unusable_prior(candidate, reason)
    different_patient_ids = {
        payload.other_patient_id for _, payload in event_log.iter_events(DifferentPatient)
    }
    merged_patient_ids = get_record_ids(session, study.patient_id)
    unusable = []
    for prior in priors_by_uid.values():
        named_patient_id = prior.unusable.values.get("patient") if prior.unusable else None
        if named_patient_id not in merged_patient_ids:
            is_different = named_patient_id in different_patient_ids
            unusable.append(
                prior.replace(unusable=make_reason("other_patient")) if is_different else prior
            )
    return search.replace(unusable=tuple(unusable))
