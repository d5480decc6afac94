"""One nodule over time: its change, its history for the guidelines, and its probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.nodule_findings.nodule_scores import NoduleScores
from cadcore.analysis.scoring import ScoredNodule, apply_history
from cadcore.findings import Change, Growth, PriorStudy, Timepoint
from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import NoduleHistory, NoduleSnapshot
from cadcore.interpretations import NoduleInterpretation
from cadcore.models import Models
from cadcore.reasons import Reason, make_reason
from cadcore.risk.model import RiskModel
from cadcore.tracking.change import classify_change
from cadcore.tracking.growth import GrowthComparator, make_growth_comparator
from cadcore.tracking.history import build_nodule_history, get_timepoint_date


@dataclass(frozen=True)
class NoduleProgression:
    """What the comparison of a nodule's scans gives."""

    # Oldest first. The last is the current scan's.
    timepoints: Sequence[Timepoint]
    history: NoduleHistory
    change: Change
    growth: Growth | None
    # Why `change` is uncertain.
    uncertainty: Reason | None
    # None if the nodule is not present on the current scan.
    current: ScoredNodule | None

    @property
    def interpretation(self) -> NoduleInterpretation:
        """The radiologist's interpretation that applies to the latest scan of the nodule."""
        return HistoryView.from_history(self.history).interpretation


def get_acquisition_sort_key(study: PriorStudy | Timepoint) -> datetime:
    """Return the acquisition time. An undated study sorts first."""
    return study.acquired or datetime.min


def assess_progression(
    scores: NoduleScores,
    priors: Sequence[PriorStudy],
    context: ClinicalContext,
    models: Models,
    is_opacity: bool,
) -> NoduleProgression:
    """Compare the scans in `scores`. `priors` include those that could not be used."""
    timepoints = _insert_unusable_priors(scores.build_timepoints(), priors)
    compare = make_growth_comparator(models.repeatability, scores.corrected)
    change, growth, uncertainty = classify_change(timepoints, compare)
    if change == "baseline" and context.prior_search.unchecked:
        change, uncertainty = "uncertain", make_reason("no_prior_checked")
    if is_opacity and growth:
        change, growth, uncertainty = "uncertain", None, make_reason("opacity_not_compared")
    current = scores.score_current(growth)
    snapshots = _build_snapshots(scores, current, timepoints)
    history = build_nodule_history(timepoints, snapshots, compare, scores.reader_input.benign_dates)
    progression = NoduleProgression(timepoints, history, change, growth, uncertainty, current)
    if context.exemption or is_opacity:
        return progression
    return _add_probabilities(progression, scores, snapshots, compare, models.risk)


def _insert_unusable_priors(
    timepoints: Sequence[Timepoint], priors: Sequence[PriorStudy]
) -> list[Timepoint]:
    """Add a timepoint of unknown presence for each unusable prior that may show the lungs."""
    unknown = [
        Timepoint(
            study_uid=prior.study_uid,
            acquired=prior.acquired,
            presence="unknown",
            reason=prior.unusable,
        )
        for prior in priors
        if prior.unusable and prior.may_show_lungs
    ]
    *earlier, current = timepoints
    return [*sorted([*earlier, *unknown], key=get_acquisition_sort_key), current]


def _build_snapshots(
    scores: NoduleScores, current: ScoredNodule | None, timepoints: Sequence[Timepoint]
) -> dict[str, NoduleSnapshot]:
    """Return the guidelines' input for each scan that shows the nodule, by Study UID."""
    scored = dict(scores.reported)
    if current:
        scored[scores.current_uid] = current
    # The guidelines' volume thresholds apply to the radiologist's size too.
    for study_uid, versions in scores.corrected.items():
        if versions.reported.measurement:
            scored[study_uid] = replace(scored[study_uid], size=versions.reported.measurement)
    present = [timepoint for timepoint in timepoints if timepoint.study_uid in scored]
    # If any date is missing, no time is known to have passed.
    is_dated = all(timepoint.acquired for timepoint in (*present, timepoints[-1]))
    return {
        timepoint.study_uid: scored[timepoint.study_uid].to_snapshot(
            get_timepoint_date(timepoint if is_dated else timepoints[-1]),
            scores.reader_input.interpretations.get(timepoint.study_uid),
        )
        for timepoint in present
    }


def _add_probabilities(
    progression: NoduleProgression,
    scores: NoduleScores,
    snapshots: dict[str, NoduleSnapshot],
    compare: GrowthComparator,
    model: RiskModel,
) -> NoduleProgression:
    """Give each timepoint the probability that the scans up to it support."""
    timepoints, growth, current = progression.timepoints, progression.growth, progression.current
    probabilities = {}
    for index, timepoint in enumerate(timepoints[:-1]):
        if timepoint.measurement is not None:
            history = build_nodule_history(timepoints[: index + 1], snapshots, compare)
            scored = scores.reported[timepoint.study_uid]
            scored = apply_history(scored, model, HistoryView.from_history(history))
            probabilities[timepoint.study_uid] = scored.risk.probability
    if current:
        view = HistoryView.from_history(progression.history)
        current = apply_history(current, model, view, progression.change)
        probabilities[timepoints[-1].study_uid] = current.risk.probability
        if growth:
            increase = current.risk.probability - probabilities[growth.since_study_uid]
            growth = growth.replace(probability=round(increase, 4))
    timepoints = [
        timepoint.replace(probability=probabilities.get(timepoint.study_uid))
        for timepoint in timepoints
    ]
    return replace(progression, timepoints=timepoints, growth=growth, current=current)
