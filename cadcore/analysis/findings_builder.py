"""The findings stage: from observations and users' events to `Findings`, with no pixels."""

import math
from collections.abc import Sequence

import numpy as np

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.nodule_findings.nodule_builder import NoduleBuilder
from cadcore.analysis.nodule_findings.nodule_progression import get_acquisition_sort_key
from cadcore.analysis.observations import NumberedNodule, Observation, ScanSummary
from cadcore.analysis.recommendations import apply_guidelines
from cadcore.findings import SAME_SEED_DISTANCE_MM, Findings, Nodule, Source, UnprocessedAnnotation
from cadcore.guidelines.suggestions import get_examination_suggestions
from cadcore.models import Models
from cadcore.reasons import Reason, filter_reasons, make_reason
from cadcore.risk.outcome import combine_examination_probabilities


def build_findings(
    summary: ScanSummary,
    observed: Sequence[NumberedNodule],
    context: ClinicalContext,
    models: Models,
) -> Findings:
    """Build the findings of the study that `summary` describes, from its `observed` nodules."""
    reported = [
        (nodule, source)
        for nodule in sorted(observed, key=lambda nodule: nodule.number)
        if (source := _resolve_source(nodule, summary, context, models))
    ]
    confirmed_count = sum(
        source != "finder" and _is_present(nodule, summary.study_uid) for nodule, source in reported
    )
    factors = context.factors.replace(nodule_count=max(confirmed_count, 1))
    measured_uids = {prior.study_uid for prior in summary.priors}
    unusable = [
        prior for prior in context.prior_search.unusable if prior.study_uid not in measured_uids
    ]
    priors = sorted([*unusable, *summary.priors], key=get_acquisition_sort_key)
    builders = [
        NoduleBuilder(nodule, summary, priors, context, factors, models, source)
        for nodule, source in reported
    ]
    assessed = [builder for builder in builders if not builder.is_opacity]
    histories = [builder.history for builder in assessed]
    confirmed = [builder.is_confirmed for builder in assessed]
    guideline_result = apply_guidelines(summary, histories, confirmed, context)
    advice = dict(zip(assessed, guideline_result.nodules, strict=True))
    nodules = tuple(builder.build(*advice.get(builder, (None, None))) for builder in builders)
    notes = _build_notes(summary, context, nodules)
    if (
        context.guideline == "lung_rads"
        and not context.exemption
        and not context.interpretation.incomplete
    ):
        notes += get_examination_suggestions(histories, bool(context.prior_search.unchecked))
    return Findings(
        study_uid=summary.study_uid,
        acquired=summary.acquired,
        purpose=context.purpose,
        **guideline_result.fields,
        interpretation=context.interpretation,
        exam_probability=_compute_exam_probability(nodules),
        nodules=nodules,
        unanalysed=tuple(
            _add_image_number(annotation, summary)
            for annotation in summary.unanalysed
            if not _is_dismissed(annotation, context)
        ),
        priors=tuple(priors),
        factors=factors,
        lungs=summary.lungs,
        lungs_covered=summary.lungs_covered,
        missing_lung=summary.missing_lung,
        emphysema=summary.emphysema,
        technique=summary.technique,
        notes=notes,
        models=summary.models,
        label_basis=models.risk.label_basis,
    )


def _compute_exam_probability(nodules: Sequence[Nodule]) -> float | None:
    probabilities = np.array(
        [nodule.risk.probability for nodule in nodules if nodule.risk and nodule.confirmed]
    )
    if not len(probabilities):
        return None
    examination_indices = np.zeros(len(probabilities), int)
    return float(round(combine_examination_probabilities(probabilities, examination_indices)[0], 4))


def _is_present(nodule: NumberedNodule, study_uid: str) -> bool:
    return any(
        observation.study_uid == study_uid and observation.segmentation
        for observation in nodule.observations
    )


def _resolve_source(
    nodule: NumberedNodule, summary: ScanSummary, context: ClinicalContext, models: Models
) -> Source | None:
    """Return who claims that this is a nodule: None if nobody, or if it was rejected or treated.

    The last verdict on the newest scan that has one decides. Treatment takes effect after its
    scan. A rejected nodule is reported again only if it has grown since.
    """
    observations = list(nodule.automatic_observations.values())
    latest = observations[-1]
    for observation in reversed(observations):
        verdicts = [
            (annotation.event_id or 0, "accept")
            for annotation in observation.annotations
            if annotation.source == "reader"
        ]
        verdicts += [
            (decision.event_id, decision.verdict)
            for decision in context.decisions
            if decision.tracking_uid in nodule.tracking_uids
            and summary.get_original_uid(decision.study_uid) == observation.study_uid
        ]
        if not verdicts:
            continue
        is_rejected = max(verdicts)[1] == "reject"
        if observation is latest:
            return None if is_rejected else "reader"
        if any(verdict == "treated" for _, verdict in verdicts):
            return None
        if not is_rejected:
            return "prior"
        return "finder" if latest.annotations and _has_grown(observation, latest, models) else None
    return "finder" if latest.annotations else None


def _has_grown(prior: Observation, current: Observation, models: Models) -> bool:
    if not (prior.segmentation and current.segmentation):
        return False
    before, after = prior.segmentation.measurement, current.segmentation.measurement
    _, max_log_rise = models.repeatability.get_log_limits(before, after)
    return math.log(after.volume_mm3 / before.volume_mm3) > max_log_rise


def _add_image_number(
    annotation: UnprocessedAnnotation, summary: ScanSummary
) -> UnprocessedAnnotation:
    numbers, position = summary.instance_numbers, annotation.position_mm
    if numbers and position and numbers.grid.contains(position):
        return annotation.replace(image_number=numbers.get_image_number(position))
    return annotation


def _is_dismissed(annotation: UnprocessedAnnotation, context: ClinicalContext) -> bool:
    return annotation.marked_at_mm is not None and any(
        dismissal.study_uid == annotation.marked_on
        and dismissal.event_id > (annotation.event_id or 0)
        and math.dist(dismissal.position_mm, annotation.marked_at_mm) <= SAME_SEED_DISTANCE_MM
        for dismissal in context.dismissals
    )


def _build_notes(
    summary: ScanSummary, context: ClinicalContext, nodules: Sequence[Nodule]
) -> tuple[Reason, ...]:
    exemption, unchecked = context.exemption, context.prior_search.unchecked
    finding = context.interpretation.significant
    used_uids = {prior.study_uid for prior in summary.priors if not prior.unusable}
    incomplete_priors = tuple(
        make_reason(
            "prior_incomplete",
            day=str(prior.acquired.date()) if prior.acquired else "no date",
            cause=prior.unusable,
        )
        for prior in context.prior_search.unusable
        if prior.study_uid in used_uids
        and prior.unusable
        and prior.unusable.code == "retrieval_failed"
    )
    return (
        *summary.notes,
        *context.prior_search.notes,
        *incomplete_priors,
        *filter_reasons(
            (exemption, make_reason("exempt", cause=exemption)),
            (
                exemption and context.guideline != "lung_rads",
                make_reason("guideline_does_not_apply", guideline=context.guideline),
            ),
            (finding, make_reason("significant_finding", finding=finding)),
            (not exemption, make_reason(context.purpose, cause=context.purpose_reason)),
            (unchecked, make_reason("priors_unchecked", cause=unchecked)),
            (not nodules, make_reason("nothing_found" if summary.searched else "nothing_analysed")),
            (not all(nodule.confirmed for nodule in nodules), make_reason("unconfirmed_finds")),
        ),
    )
