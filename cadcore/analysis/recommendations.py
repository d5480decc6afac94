"""Applies the site's guideline to an examination, and also Lung-RADS, which triage needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import ScanSummary
from cadcore.findings import GuidelineName, Recommendation
from cadcore.guidelines import GUIDELINES
from cadcore.guidelines.interface import Advice, Examination, FinalCategory, NoduleHistory
from cadcore.guidelines.lung_rads import make_final_recommendation
from cadcore.reasons import make_reason


class GuidelineResult(NamedTuple):
    """The recommendations for an examination and its nodules."""

    # For each nodule: by Lung-RADS, and by the site's guideline.
    nodules: Sequence[tuple[Recommendation | None, Recommendation | None]]
    # The fields of `Findings` that hold the examination's recommendations.
    fields: dict[str, Any]


def apply_guidelines(
    summary: ScanSummary,
    histories: Sequence[NoduleHistory],
    confirmed: Sequence[bool],
    context: ClinicalContext,
) -> GuidelineResult:
    """Assess the examination. `confirmed` has one item for each of `histories`."""
    if context.exemption:
        final = build_final_recommendation(summary, context)
        return GuidelineResult([(None, None)] * len(histories), {"final": final})
    day = summary.acquired.date() if summary.acquired else None
    finals = list(context.earlier_finals)
    if day and context.final_category:
        finals.append(FinalCategory(day, context.final_category))
    examination = Examination(
        day=day,
        nodules=histories,
        lungs_covered=bool(summary.lungs_covered),
        screening=context.purpose == "screening",
        finals=finals,
        interpretation=context.interpretation,
        factors=context.factors,
    )
    lung_rads = _assess_confirmed_and_all("lung_rads", examination, confirmed)
    uses_other_guideline = context.guideline != "lung_rads"
    confirmed_advice, advice = lung_rads
    if uses_other_guideline:
        confirmed_advice, advice = _assess_confirmed_and_all(
            context.guideline, examination, confirmed
        )
    fields: dict[str, Any] = {
        "provisional": confirmed_advice.examination,
        "with_detections": advice.examination,
        "final": build_final_recommendation(summary, context, confirmed_advice.examination),
        "after_work_up": confirmed_advice.after_work_up,
    }
    if day and any(
        not outcome.tracking_uid and outcome.day >= day for outcome in context.benign_outcomes
    ):
        rule = make_reason("rule", name="found benign by a work-up")
        fields["after_work_up"] = make_final_recommendation("2", day).replace(rule=rule)
    if uses_other_guideline and examination.screening:
        fields["secondary_lung_rads"] = [
            result.examination and result.examination.category for result in lung_rads
        ]
    return GuidelineResult(list(zip(lung_rads[1].nodules, advice.nodules, strict=True)), fields)


def build_final_recommendation(
    summary: ScanSummary, context: ClinicalContext, provisional: Recommendation | None = None
) -> Recommendation | None:
    """Return the recommendation of the radiologist's category, even if the software has none."""
    if context.final_category is None:
        return None
    day = summary.acquired.date() if summary.acquired else None
    final = make_final_recommendation(context.final_category, day, provisional)
    has_modifier_s = context.final_has_modifier_s or context.interpretation.significant
    return final.replace(modifiers=("S",)) if has_modifier_s else final


def _assess_confirmed_and_all(
    name: GuidelineName, examination: Examination, confirmed: Sequence[bool]
) -> tuple[Advice, Advice]:
    """Assess without and with the unconfirmed nodules, which never affect a confirmed one."""
    advice = GUIDELINES[name].assess(examination)
    if all(confirmed):
        return advice, advice
    indices = [index for index, is_confirmed in enumerate(confirmed) if is_confirmed]
    confirmed_nodules = [examination.nodules[index] for index in indices]
    confirmed_advice = GUIDELINES[name].assess(replace(examination, nodules=confirmed_nodules))
    recommendations = list(advice.nodules)
    for index, recommendation in zip(indices, confirmed_advice.nodules, strict=True):
        recommendations[index] = recommendation
    return confirmed_advice, advice._replace(nodules=tuple(recommendations))
