"""Radiologists' input on the scans that are passed to `analyze`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from cadcore.analysis.clinical_context import BenignOutcome, ClinicalContext, InterpretationRecord
from cadcore.analysis.observations import NumberedNodule, ScanSummary
from cadcore.base_model import FrozenModel
from cadcore.errors import InputError
from cadcore.findings import Category
from cadcore.guidelines.interface import FinalCategory
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation


class Read(FrozenModel):
    """A radiologist's input on one scan. Nodules have the numbers that `analyze` gives on these files."""

    # The scan's date. None means the current scan.
    day: date | None = None
    final_category: Category | None = None
    examination: ExaminationInterpretation | None = None
    nodules: dict[int, NoduleInterpretation] = {}
    # The numbers of nodules that a work-up found benign after this scan.
    benign: tuple[int, ...] = ()


def apply_reads(
    context: ClinicalContext,
    reads: Sequence[Read],
    summary: ScanSummary,
    nodules: Sequence[NumberedNodule],
) -> ClinicalContext:
    """Return `context` with the categories, interpretations and benign outcomes of `reads`."""
    current_date = summary.acquired and summary.acquired.date()
    used_priors = [prior for prior in summary.priors if not prior.unusable]
    study_uid_by_date = {
        prior.acquired and prior.acquired.date(): prior.study_uid for prior in used_priors
    }
    study_uid_by_date[current_date] = summary.study_uid
    tracking_uids = {nodule.number: nodule.tracking_uid for nodule in nodules}
    for read in sorted(reads, key=lambda read: read.day or date.max):
        if (day := read.day or current_date) not in study_uid_by_date:
            raise InputError(
                f"Read.day is {day}, and no scan of that day was used; "
                f"the scans are of {', '.join(map(str, study_uid_by_date))}"
            )
        if unknown_numbers := {*read.nodules, *read.benign} - tracking_uids.keys():
            raise InputError(
                f"a read names nodule {min(unknown_numbers)}, and there is none; "
                f"the nodule numbers are {sorted(tracking_uids)}"
            )
        interpretations = [
            InterpretationRecord(
                study_uid_by_date[day], tracking_uids[nodule_number], interpretation
            )
            for nodule_number, interpretation in read.nodules.items()
        ]
        benign = [
            BenignOutcome(day, tracking_uids[nodule_number]) for nodule_number in read.benign if day
        ]
        context = replace(
            context,
            nodule_interpretations=(*context.nodule_interpretations, *interpretations),
            benign_outcomes=(*context.benign_outcomes, *benign),
        )
        if examination := read.examination:
            context = replace(
                context,
                interpretation=examination
                if day == current_date
                else examination.keep_persistent_fields(),
            )
        if day == current_date:
            context = replace(context, final_category=read.final_category)
        elif day and read.final_category:
            final = FinalCategory(day, read.final_category)
            context = replace(context, earlier_finals=(*context.earlier_finals, final))
    return context
