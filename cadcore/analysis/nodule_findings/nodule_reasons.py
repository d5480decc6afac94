"""The reasons that a nodule's report gives: cautions, the reader's differences and the advice."""

from cadcore.analysis.nodule_findings.nodule_progression import NoduleProgression
from cadcore.analysis.nodule_findings.nodule_scores import NoduleScores
from cadcore.analysis.scoring import TriageResult
from cadcore.findings import Growth, ReaderValues, Recommendation
from cadcore.reasons import Reason, filter_reasons, make_reason
from cadcore.segmentation.point_segmenter import MIN_NODULE_LOGIT
from cadcore.tracking.change import get_timepoints_since_absence

# Radiologists' masks of one nodule seldom differ by more than a factor of two in volume.
_MAX_VOLUME_RATIO = 3


def list_cautions(
    scores: NoduleScores, progression: NoduleProgression, is_opacity: bool
) -> list[Reason]:
    """Return the reasons to distrust the nodule's measurements or its change."""
    reasons = []
    if progression.change == "uncertain":
        reasons.append(make_reason("change_uncertain", cause=progression.uncertainty))
    if (current := progression.current) is None:
        return reasons
    is_forced = any(
        source.force
        for observation in scores.observations.values()
        for source in observation.annotations
    )
    is_uninterpreted = progression.interpretation.kind is None
    pattern = current.size.opacity_pattern
    reasons += filter_reasons(
        (pattern and is_uninterpreted, make_reason("opacity_pattern", pattern=pattern)),
        (is_opacity, make_reason("opacity_not_segmented")),
        (current.segmentation.cut_off, make_reason("cut_off")),
        (progression.growth and progression.growth.discordant, make_reason("discordant")),
        (current.size.fat and is_uninterpreted, make_reason("fat")),
        (scores.location.in_airway and is_uninterpreted, make_reason("in_airway")),
        (
            is_forced and current.segmentation.nodule_logit < MIN_NODULE_LOGIT,
            make_reason("insisted"),
        ),
    )
    return reasons


def list_reader_differences(scores: NoduleScores, growth: Growth | None) -> tuple[Reason, ...]:
    """Return the automatic values that a radiologist's values replace on the current scan."""
    study_uid = scores.current_uid
    if (automatic := scores.automatic.get(study_uid)) is None:
        return ()
    observation = scores.observations[study_uid]
    values = scores.reader_values.get(study_uid, ReaderValues())
    reader_segmentation = scores.reader_input.segmentations.get(study_uid)
    size, margin = automatic.size, automatic.risk_inputs.variables.margin
    reader_size = reader_segmentation.measurement if reader_segmentation else size
    smaller_mm3, larger_mm3 = sorted((reader_size.volume_mm3, size.volume_mm3))
    has_automatic_mask = bool(automatic.segmentation.confidence)
    axes_mm = [mm for mm in (values.long_axis_mm, values.short_axis_mm) if mm]
    return filter_reasons(
        (observation.is_separate, make_reason("set_apart")),
        (growth and growth.ignores_prior_correction, make_reason("growth_by_our_sizes")),
        (
            reader_segmentation and not (has_automatic_mask or observation.is_separate),
            make_reason("outline_unsupported"),
        ),
        (
            has_automatic_mask and larger_mm3 > _MAX_VOLUME_RATIO * smaller_mm3,
            make_reason("outline_disagrees", volume_mm3=size.volume_mm3),
        ),
        (
            len(axes_mm) == 2,
            make_reason("reader_size", long_mm=size.long_axis_mm, short_mm=size.short_axis_mm),
        ),
        (len(axes_mm) == 1, make_reason("reader_length", mm=sum(axes_mm))),
        (
            values.type not in (None, automatic.type),
            make_reason("reader_type", type=automatic.type),
        ),
        (values.solid_core_mm, make_reason("reader_core", mm=size.solid_core_mm)),
        (
            scores.location != observation.location,
            make_reason("reader_lobe", place=str(observation.location)),
        ),
        (values.margin not in (None, margin), make_reason("reader_margin", margin=margin)),
    )


def list_triage_reasons(
    triage: TriageResult,
    advice: Recommendation,
    progression: NoduleProgression,
    thresholds: tuple[float, float],
) -> list[Reason]:
    """Return the reasons for `advice` and `triage`. `thresholds` bound the indeterminate class."""
    reasons = list(triage.reasons)
    if advice.guideline != "lung_rads":
        advice_reason = make_reason(
            "advice", guideline=advice.guideline, rule=advice.rule, action=advice.action
        )
        reasons = [advice_reason, *triage.triage_reasons]
    if progression.current is None:
        return reasons[:1]
    # A nodule that has not changed should not rise from the lowest class to the highest.
    low, high = thresholds
    probabilities = [
        timepoint.probability
        for timepoint in get_timepoints_since_absence(progression.timepoints)
        if timepoint.probability is not None
    ]
    if progression.change == "stable" and probabilities[-2] < low and probabilities[-1] > high:
        after = progression.current.risk.probability
        reasons.append(make_reason("implausible_swing", before=probabilities[-2], after=after))
    return reasons
