"""Findings that only a radiologist's decision closes (clinical rules 6 and 7)."""

from collections.abc import Iterator, Sequence

from agent.db.event_log import EventLog
from agent.db.event_types import NoduleDecided
from agent.db.models import Study
from agent.db.studies import get_scan_day
from cadcore.guidelines.follow_up import ReviewReason

UNDECIDED_KINDS: tuple[ReviewReason, ...] = ("unanalysed", "unconfirmed", "uncertain_growth")


def get_rejected_uids(study: Study, log: EventLog) -> set[str]:
    """Return the Tracking UIDs of the nodules whose last decision on `study` is a rejection."""
    verdicts = {
        decision.tracking_uid: decision.verdict
        for event, decision in log.iter_events(NoduleDecided)
        if event.study_id == study.id
    }
    return {tracking_uid for tracking_uid, verdict in verdicts.items() if verdict == "reject"}


def find_undecided_kinds(
    study: Study, later_studies: Sequence[Study], log: EventLog
) -> Iterator[ReviewReason]:
    """Yield the kinds of undecided finding on `study`, whatever its purpose, guideline or origin.

    A decision on a nodule in one of `later_studies` holds for `study` too. A later scan alone,
    a signature or a final category decides no detection.
    """
    if study.state in ("ignored", "prior") or study.purpose == "ignore":
        return
    # An annotation with no position has no decision form, so reading the study settles it.
    is_read = study.signed or study.final_category
    if study.decidable_annotation_count or (study.unprocessed_annotation_count and not is_read):
        yield "unanalysed"
    if not (study.undecided_uids or study.uncertain_growth_uids):
        return
    later = [later_study for later_study in later_studies if later_study.state != "ignored"]
    # A diagnosis says nothing of a scan that came after it.
    closed_uids = {
        outcome.tracking_uid
        for event, outcome in log.get_outcomes()
        if event.occurred_on >= get_scan_day(study)
    }
    closed_uids.update(uid for later_study in later for uid in get_rejected_uids(later_study, log))
    confirmed_uids = {uid for later_study in later for uid in later_study.measured_uids}
    if set(study.undecided_uids) - closed_uids - confirmed_uids:
        yield "unconfirmed"
    signed_uids = {
        uid for later_study in later if later_study.signed for uid in later_study.measured_uids
    }
    if not study.signed and set(study.uncertain_growth_uids) - closed_uids - signed_uids:
        yield "uncertain_growth"
