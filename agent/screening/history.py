"""One patient's nodules through all of their scans. The page, the PDF and the API show this."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from agent.db.event_log import EventLog, load_event_log
from agent.db.event_types import FollowUpEvent, Outcome
from agent.db.models import EventRecord, Patient, ReviewItem, Study
from agent.db.studies import get_studies_by_patient, load_findings
from agent.reporting.text import findings as findings_text
from agent.storage.artifacts import PatchReader, load_artifact_files
from agent.storage.file_store import FileStore
from cadcore.findings import Findings, Nodule, Timepoint
from cadcore.guidelines.priority import get_priority_key
from cadcore.guidelines.rules import rank_category


@dataclass(frozen=True)
class TimelinePoint:
    """A nodule on one scan. `nodule` is None where that scan was only used as a prior."""

    timepoint: Timepoint
    study: Study | None
    nodule: Nodule | None
    # The latest study whose findings include this timepoint.
    reported_in: Study
    # The risk model that gave the timepoint's probability.
    model: str | None

    @property
    def overruled_by(self) -> str | None:
        """The radiologist's final category if it is below the nodule's own, or else None."""
        final = self.study.final_category if self.study else None
        return (
            final
            if final and self.nodule and rank_category(self.nodule.category) > rank_category(final)
            else None
        )


@dataclass(frozen=True)
class NoduleTimeline:
    """One nodule on every scan that shows it, with its outcomes."""

    latest: Nodule
    points: Sequence[TimelinePoint]
    # Whether the newest analysis still follows it.
    current: bool
    outcomes: Sequence[tuple[EventRecord, Outcome]]

    @property
    def importance(self) -> tuple[object, ...]:
        """The sort key by which the most suspicious nodule is the greatest."""
        is_cancer = any(outcome.diagnosis == "cancer" for _, outcome in self.outcomes)
        return is_cancer, self.current, *get_priority_key(self.latest)


@dataclass(frozen=True)
class PatientHistory:
    """A patient's studies, nodules, events and review items.

    `withheld` holds the IDs of the studies whose unsigned findings are omitted.
    """

    patient: Patient
    studies: Sequence[tuple[Study, Findings | None]]
    timelines: Sequence[NoduleTimeline]
    # Newest first.
    events: Sequence[tuple[EventRecord, FollowUpEvent]]
    outcomes: Sequence[tuple[EventRecord, Outcome]]
    review_items: Sequence[ReviewItem]
    log: EventLog
    withheld: Collection[int]

    @property
    def nodule_numbers(self) -> dict[int, int]:
        """The nodule number of each outcome that names one, by event ID."""
        return {
            event.id: timeline.latest.number
            for timeline in self.timelines
            for event, _ in timeline.outcomes
        }


def load_patient_history(
    session: Session, patient: Patient, only_signed: bool = False
) -> PatientHistory:
    """Load the history of `patient`. With `only_signed`, omit the findings that are not signed."""
    rows = get_studies_by_patient(session, [patient.id], undefer(Study.findings))[patient.id]
    withheld = {study.id for study in rows if only_signed and study.has_unsigned_findings}
    study_findings = [
        (study, None if study.id in withheld else load_findings(study)) for study in rows
    ]
    studies = {study.uid: study for study, _ in study_findings}
    models = {
        study.uid: findings.models.get("risk") for study, findings in study_findings if findings
    }
    by_nodule: dict[str, dict[str, Nodule]] = {}
    for study, findings in study_findings:
        if findings is None:
            continue
        for nodule in findings.nodules:
            # Two nodules that matching has since joined form one timeline, under the later UID.
            reports = by_nodule.setdefault(nodule.tracking_uid, {})
            for alias in nodule.also_known_as:
                reports |= by_nodule.pop(alias, {})
            reports[study.uid] = nodule
    newest = next(
        (
            study.uid
            for study, findings in reversed(study_findings)
            if findings and not findings.refusal
        ),
        None,
    )
    timelines, log = [], load_event_log(session, patient.id)
    for reports in by_nodule.values():
        timepoints = {
            timepoint.study_uid: (timepoint, reporting_uid)
            for reporting_uid, nodule in reports.items()
            for timepoint in nodule.history
        }
        points = [
            TimelinePoint(
                timepoint,
                studies.get(uid),
                reports.get(uid),
                studies[reporting_uid],
                models[reporting_uid],
            )
            for uid, (timepoint, reporting_uid) in timepoints.items()
        ]
        points.sort(key=lambda point: str(point.timepoint.acquired or ""))
        tracking_uids = {
            uid
            for nodule in reports.values()
            for uid in (nodule.tracking_uid, *nodule.also_known_as)
        }
        outcomes = [
            (event, outcome)
            for event, outcome in log.get_outcomes()
            if outcome.tracking_uid in tracking_uids
        ]
        timelines.append(
            NoduleTimeline(list(reports.values())[-1], points, newest in reports, outcomes)
        )
    review_query = select(ReviewItem).where(ReviewItem.study_id.in_([study.id for study in rows]))
    return PatientHistory(
        patient,
        study_findings,
        sorted(timelines, key=lambda timeline: timeline.importance, reverse=True),
        list(log.iter_events(FollowUpEvent))[::-1],
        log.get_outcomes(),
        session.scalars(review_query.order_by(ReviewItem.id)).all(),
        log,
        withheld,
    )


def format_result_heading(study: Study, findings: Findings | None) -> str | None:
    """Return the heading of a study's result, or None if it has neither findings nor a category.

    A final category is shown as soon as it is recorded, before any findings hold it.
    """
    if findings and study.final_category in (None, findings.final_lung_rads):
        return findings_text.format_heading(findings)
    if study.final_category:
        return f"Lung-RADS {study.final_category}{'S' if study.has_s else ''} (final)"
    return None


def create_patch_reader(
    session: Session, file_store: FileStore, study_uids: Collection[str]
) -> PatchReader:
    """Return a reader of the retained patches of `study_uids`."""
    return PatchReader(load_artifact_files(session, file_store, study_uids))
