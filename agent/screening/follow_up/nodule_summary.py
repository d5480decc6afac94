"""Derives from a study's findings the columns that follow-up and the reading queue read."""

from agent.db.models import Study
from cadcore.findings import Findings, Nodule
from cadcore.guidelines.rules import rank_category
from cadcore.reasons import Code

# Risk scores are on the scale of a probability. These are the lower bounds of the cancer rates of
# Lung-RADS 4B, 4A and 3.
HIGH_RISK_SCORE = 0.15
MEDIUM_RISK_SCORE = 0.05
LOW_RISK_SCORE = 0.01
# For a nodule with no probability: the mean diameters at which a solid one enters those categories.
_SCORES_BY_DIAMETER_MM = ((15, HIGH_RISK_SCORE), (8, MEDIUM_RISK_SCORE), (6, LOW_RISK_SCORE))
# Any other action, even an optional CT, could lead to follow-up.
_NO_FOLLOW_UP_ACTIONS: tuple[Code, ...] = ("no_follow_up", "discharge", "with_the_others")


def store_nodule_summary(study: Study, findings: Findings | None) -> None:
    """Set the columns of `study` that summarize the nodules and annotations of `findings`."""
    nodules = findings.nodules if findings else ()
    present = [nodule for nodule in nodules if nodule.change != "resolved"]
    study.undecided_uids = [
        nodule.tracking_uid
        for nodule in present
        if not nodule.confirmed and could_need_follow_up(nodule)
    ]
    study.uncertain_growth_uids = [
        nodule.tracking_uid for nodule in present if _has_uncertain_growth(nodule)
    ]
    study.followed_uids = [
        nodule.tracking_uid
        for nodule in present
        if nodule.confirmed and not nodule.treated and _needs_follow_up(nodule)
    ]
    study.measured_uids = [
        tracking_uid
        for nodule in nodules
        if nodule.confirmed and (nodule.measurement or nodule.change == "resolved")
        for tracking_uid in (nodule.tracking_uid, *nodule.also_known_as)
    ]
    annotations = findings.unanalysed if findings else ()
    study.decidable_annotation_count = sum(
        bool(annotation.could_be_nodule and annotation.marked_on and annotation.marked_at_mm)
        for annotation in annotations
    )
    study.has_opacity = any(nodule.is_opacity for nodule in present)
    study.max_probability = max(
        (nodule.risk.probability for nodule in present if nodule.risk), default=None
    )
    study.risk_score = max(map(compute_risk_score, present), default=0.0)


def could_need_follow_up(nodule: Nodule) -> bool:
    """Return False only if `nodule` is known to need nothing beyond routine screening."""
    if nodule.is_opacity or nodule.triage == "high_risk" or _needs_follow_up(nodule):
        return True
    if nodule.category:
        return False
    if nodule.recommendation:
        return nodule.recommendation.action.code not in _NO_FOLLOW_UP_ACTIONS
    # No guideline was applied, as for a patient under 35.
    return nodule.change in ("new", "growing") or _compute_size_score(nodule) > 0


def compute_risk_score(nodule: Nodule) -> float:
    """Return the probability of `nodule`, or a substitute on that scale if it has none.

    An opacity, and a nodule that needs work-up, score at least `HIGH_RISK_SCORE`.
    """
    if nodule.is_opacity:
        return HIGH_RISK_SCORE
    score = nodule.risk.probability if nodule.risk else _compute_size_score(nodule)
    needs_work_up = nodule.recommendation is not None and nodule.recommendation.work_up
    return max(score, HIGH_RISK_SCORE) if needs_work_up else score


def _needs_follow_up(nodule: Nodule) -> bool:
    if nodule.category:
        return rank_category(nodule.category) >= rank_category("3")
    return bool(nodule.recommendation and nodule.recommendation.due)


def _has_uncertain_growth(nodule: Nodule) -> bool:
    return nodule.change == "uncertain" and nodule.growth is not None


def _compute_size_score(nodule: Nodule) -> float:
    """Score the latest measurement, which is a prior's if the nodule was not matched."""
    sizes = (nodule.measurement, *(timepoint.measurement for timepoint in reversed(nodule.history)))
    diameter_mm = next((size.mean_diameter_mm for size in sizes if size), 0.0)
    return next((score for min_mm, score in _SCORES_BY_DIAMETER_MM if diameter_mm >= min_mm), 0.0)
