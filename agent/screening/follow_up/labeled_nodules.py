"""Nodules with a known outcome, for evaluating the risk model and for training the next one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agent.db.event_types import Outcome
from agent.db.models import EventRecord, Study
from agent.db.studies import get_scan_day, load_raw_findings


@dataclass(frozen=True)
class LabeledNodule:
    """A nodule, as raw JSON, on the last scan before its outcome."""

    study: Study
    nodule: dict[str, Any]
    is_cancer: bool


def find_labeled_nodules(
    studies: Sequence[Study], outcomes: Sequence[tuple[EventRecord, Outcome]]
) -> list[LabeledNodule]:
    """Label the measured, confirmed nodules of one patient's `studies` with their `outcomes`.

    A benign outcome without a nodule applies to all of them. A cancer must name its nodule, unless
    there is only one: choosing the most probable would train the model on its own predictions.
    """
    measured = [
        (study, nodule)
        for study in studies
        for nodule in load_raw_findings(study.findings)["nodules"]
        if nodule["measurement"] and nodule["confirmed"]
    ]
    labeled: dict[str, LabeledNodule] = {}
    for event, outcome in outcomes:
        latest = {
            nodule["tracking_uid"]: LabeledNodule(study, nodule, outcome.diagnosis == "cancer")
            for study, nodule in measured
            if get_scan_day(study) <= event.occurred_on
        }
        if outcome.tracking_uid:
            labeled |= {
                uid: candidate for uid, candidate in latest.items() if uid == outcome.tracking_uid
            }
        elif outcome.diagnosis == "benign":
            labeled = latest | labeled
        elif len(latest) == 1:
            labeled |= latest
    return sorted(labeled.values(), key=lambda candidate: candidate.nodule["number"])
