"""Converts a patient's rows to the exams and events that `compute_follow_up_status` takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from agent.config import Config
from agent.db.event_log import EventLog
from agent.db.event_types import Enrolment, FinalCategorySet, FollowUpEvent
from agent.db.models import Study
from agent.db.studies import get_scan_day, load_findings
from agent.screening.follow_up.undecided import get_rejected_uids
from cadcore.findings import Recommendation
from cadcore.guidelines.follow_up import ActionSource, PathwayEvent, ScreeningExam
from cadcore.guidelines.lung_rads import make_final_recommendation


def build_pathway_inputs(
    studies: Sequence[Study], log: EventLog, config: Config
) -> tuple[dict[Study, ScreeningExam], list[PathwayEvent]]:
    """Return the exams by study, and the pathway events.

    It has no side effects, so `log` may hold events that are not recorded.
    """
    finals = log.get_final_categories()
    exams = {
        study: exam
        for study in studies
        if (exam := _build_exam(study, finals.get(study.id, FinalCategorySet(category=None))))
    }
    _apply_rejections(exams, log)
    zone = config.node.time_zone
    events = [
        PathwayEvent(
            event.occurred_on,
            payload.event,
            ActionSource("entry", event.id),
            datetime.fromtimestamp(event.recorded_at, zone).date(),
        )
        for event, payload in log.iter_events(FollowUpEvent)
    ]
    return exams, [*_build_enrolment_events(log), *events, *_iter_outcome_events(exams, log)]


def _build_exam(study: Study, final: FinalCategorySet) -> ScreeningExam | None:
    analysed, incidental = study.state in ("done", "awaiting_flags"), study.purpose == "incidental"
    is_included = final.category or (
        analysed if incidental else study.state not in ("prior", "waiting")
    )
    if study.state == "ignored" or study.purpose == "ignore" or not is_included:
        return None
    day = get_scan_day(study)
    recommendation = study.provisional
    adequate = analysed and study.lungs_covered
    if final.category:
        recommendation = make_final_recommendation(final.category, day, recommendation)
        adequate = final.category != "0"
    elif recommendation and recommendation.category and study.acquired is None:
        # The report of an undated scan has no due date, but the worklist must.
        recommendation = make_final_recommendation(recommendation.category, day)
    return ScreeningExam(
        day,
        recommendation,
        adequate,
        final=bool(final.category),
        backfilled=study.origin != "live",
        incidental=incidental,
        has_modifier_s=study.has_s,
        source=ActionSource("study", study.id),
        followed_uids=_get_followed_uids(study, recommendation, bool(final.category)),
        measured_uids=frozenset(study.measured_uids),
    )


def _get_followed_uids(
    study: Study, recommendation: Recommendation | None, is_final: bool
) -> frozenset[str]:
    """Return the nodules that `recommendation` follows. Routine or repeated screening has none."""
    if recommendation is None or recommendation.category in ("0", "1", "2"):
        return frozenset()
    if is_final or study.purpose == "incidental":
        # Where no nodule's own recommendation explains it, it may depend on any of them.
        return frozenset(study.followed_uids or study.measured_uids)
    return frozenset(study.followed_uids if study.lungs_covered else ())


def _apply_rejections(exams: dict[Study, ScreeningExam], log: EventLog) -> None:
    """Add to each of `exams` its rejected nodules, and the earlier exams that they refute."""
    studies = list(exams)
    for index, study in enumerate(studies):
        if rejected_uids := get_rejected_uids(study, log):
            refuted = (
                prior for prior in studies[:index] if _is_based_only_on(prior, rejected_uids)
            )
            exams[study] = replace(
                exams[study],
                refutes=tuple(ActionSource("study", prior.id) for prior in refuted),
                measured_uids=exams[study].measured_uids | rejected_uids,
            )


def _is_based_only_on(study: Study, tracking_uids: set[str]) -> bool:
    """Return whether the recommendation of `study` follows from `tracking_uids` alone.

    This is never so for a final category, which a radiologist may have based on anything.
    """
    findings = None if study.final_category else load_findings(study)
    if not (findings and (recommendation := findings.provisional)):
        return False
    deciding = {
        nodule.tracking_uid
        for nodule in findings.nodules
        if nodule.confirmed
        if (nodule.recommendation.work_up if nodule.recommendation else False)
        == recommendation.work_up
        if nodule.category == recommendation.category
    }
    return bool(deciding) and deciding <= tracking_uids


def _build_enrolment_events(log: EventLog) -> list[PathwayEvent]:
    """Use the last date that a roster stated, or else the date of the first roster."""
    enrolments = list(log.iter_events(Enrolment))
    stated = [(event, enrolment) for event, enrolment in enrolments if enrolment.enrolled_on]
    return [
        PathwayEvent(
            enrolment.enrolled_on or event.occurred_on, "enrolled", ActionSource("entry", event.id)
        )
        for event, enrolment in stated[-1:] or enrolments[:1]
    ]


def _iter_outcome_events(
    exams: dict[Study, ScreeningExam], log: EventLog
) -> Iterator[PathwayEvent]:
    for event, outcome in log.get_outcomes():
        day, remaining_exam = event.occurred_on, None
        study = next(
            (candidate for candidate in reversed(exams) if exams[candidate].day <= day), None
        )
        if study and study.after_work_up:
            remaining_exam = replace(exams[study], recommendation=study.after_work_up, final=False)
        elif (
            study
            and study.confirmed_nodule_count <= 1
            and (action := exams[study].next_action)
            and action.work_up
        ):
            # Applies until the findings are rebuilt, or if they cannot be. It is the only nodule.
            recommendation = (
                None
                if exams[study].incidental
                else make_final_recommendation("2", exams[study].day)
            )
            remaining_exam = replace(exams[study], recommendation=recommendation, final=False)
        yield PathwayEvent(
            day, outcome.diagnosis, ActionSource("entry", event.id), remaining_exam=remaining_exam
        )
