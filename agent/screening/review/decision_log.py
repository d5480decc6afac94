"""Lists a study's active decisions, each with its text and whether it had an effect."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy.orm import Session

from agent.db.models import EventRecord, Study
from agent.db.nodules import get_patient_nodules
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA
from agent.reporting.text.decisions import format_decision
from agent.reporting.text.reason_messages import format_reason
from agent.screening.review.service import load_study_decisions
from cadcore.findings import Findings


class DecisionSummary(NamedTuple):
    """A decision event and its text."""

    event: EventRecord
    text: str
    # Why the decision had no effect; empty if it had one.
    failure: str


def summarize_decisions(
    session: Session, study: Study, findings: Findings | None
) -> Iterator[DecisionSummary]:
    """Yield the study's active decisions, newest first."""
    if not (events := load_study_decisions(session, study)):
        return
    nodule_numbers = {
        row.tracking_uid: row.number for row in get_patient_nodules(session, study.patient_id)
    }
    nodules, annotations = (findings.nodules, findings.unanalysed) if findings else ((), ())
    failures = {annotation.event_id: format_reason(annotation.reason) for annotation in annotations}
    instance_numbers = None
    if study.measured_study:
        instance_numbers = MEASURED_STUDY_SCHEMA.load(study.measured_study).summary.instance_numbers
    for event in reversed(events):
        text = format_decision(
            event.payload, event.patient_id, nodule_numbers, nodules, instance_numbers
        )
        yield DecisionSummary(event, text, failures.get(event.id, ""))
