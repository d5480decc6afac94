"""What radiologists have recorded about one nodule, gathered from observations and events."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date

from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import READER, NumberedNodule, Observation, ScanSummary
from cadcore.findings import Location, ReaderValues
from cadcore.interpretations import NoduleInterpretation
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation


@dataclass(frozen=True)
class ReaderInput:
    """Radiologists' input on one nodule. The dictionaries are keyed by Study UID."""

    segmentations: dict[str, MeasuredSegmentation]
    interpretations: dict[str, NoduleInterpretation]
    # Oldest scan first.
    corrections: dict[str, ReaderValues]
    # The dates on which a work-up found the nodule benign.
    benign_dates: list[date]
    # It was treated after the current scan.
    is_treated: bool


def collect_reader_input(
    nodule: NumberedNodule, summary: ScanSummary, context: ClinicalContext
) -> ReaderInput:
    """Select the input on `nodule`. Input on a duplicate study counts for its original."""
    records = {
        summary.get_original_uid(record.study_uid): record
        for record in context.nodule_interpretations
        if record.tracking_uid in nodule.tracking_uids
    }
    return ReaderInput(
        segmentations={
            observation.study_uid: observation.segmentation
            for observation in nodule.observations
            if observation.made_by == READER and observation.segmentation
        },
        interpretations={uid: record.interpretation for uid, record in records.items()},
        corrections={
            uid: values
            for uid in nodule.automatic_observations
            if uid in records and (values := records[uid].values)
        },
        benign_dates=[
            outcome.day
            for outcome in context.benign_outcomes
            if outcome.tracking_uid in nodule.tracking_uids
        ],
        is_treated=any(
            decision.verdict == "treated"
            and decision.tracking_uid in nodule.tracking_uids
            and summary.get_original_uid(decision.study_uid) == summary.study_uid
            for decision in context.decisions
        ),
    )


def correct_location(location: Location, reader_input: ReaderInput) -> Location:
    """Return `location` with the lobe of the latest correction that names one."""
    lobes = [values.lobe for values in reader_input.corrections.values() if values.lobe]
    if not lobes:
        return location
    side, level = lobes[-1].split("_")
    return location.replace(
        side=side,
        lobe=lobes[-1],
        upper_lobe=level == "upper",
        lobe_estimated=False,
        other_lobe=None,
    )


def resolve_reader_values(
    observations: dict[str, Observation],
    reader_input: ReaderInput,
    is_unchanged: Callable[[str, str], bool],
) -> dict[str, ReaderValues]:
    """Return the reader's values that apply to each scan, by Study UID.

    Axes apply to one scan. A type, a core and a margin also apply to a later scan if
    `is_unchanged(corrected_uid, later_uid)`. `observations` are by Study UID, oldest first.
    """
    resolved = {}
    earlier_corrections: list[tuple[str, ReaderValues]] = []
    for study_uid, observation in observations.items():
        annotated = (source.reader_values for source in reversed(observation.annotations))
        values = next(filter(None, annotated), None)
        if correction := reader_input.corrections.get(study_uid):
            values = correction.apply_to(values)
        for corrected_uid, earlier in reversed(earlier_corrections):
            persistent = ReaderValues(
                type=earlier.type, margin=earlier.margin, solid_core_mm=earlier.solid_core_mm
            )
            if persistent != ReaderValues() and is_unchanged(corrected_uid, study_uid):
                values = (values or ReaderValues()).apply_to(persistent)
        if values:
            resolved[study_uid] = values
        if correction:
            earlier_corrections.append((study_uid, correction))
    return resolved
