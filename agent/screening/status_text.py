"""Formats a patient's follow-up status and a nodule's outcomes, from their database rows."""

from collections.abc import Iterator

from agent.db.models import Patient
from agent.reporting.text import findings as findings_text
from agent.reporting.text.events import format_event
from agent.screening.history import NoduleTimeline


def format_verdicts(timeline: NoduleTimeline) -> Iterator[str]:
    """Yield the outcomes and any overruling category of a nodule, which outrank the software's."""
    for event, outcome in timeline.outcomes:
        yield f"{format_event(outcome)}, {event.occurred_on}."
    reported = [point for point in timeline.points if point.nodule]
    if reported and (final := reported[-1].overruled_by):
        yield f"Perinode's {timeline.latest.category} was overruled: the radiologist's final category is {final}."


def format_urgency(patient: Patient) -> str:
    """Return the label of the patient's urgency, or why there is none."""
    if patient.urgency is None:
        return "Exited" if patient.exit else "Not enrolled"
    return findings_text.URGENCIES[patient.urgency]


def format_patient_action(patient: Patient) -> str:
    """Return the patient's next action, or else the reason for the exit."""
    return patient.next_action or patient.exit_reason or "Nothing is due"


def format_cautions(patient: Patient) -> Iterator[str]:
    """Yield the remarks that are shown beside the next action."""
    if patient.next_action and patient.exit_reason:
        yield patient.exit_reason
    if patient.appointment_status:
        yield findings_text.BOOKINGS[patient.appointment_status].format(patient.scheduled_for)
    if patient.finding_due:
        yield f"A significant finding (S) needs follow-up by {patient.finding_due}"


def format_eligibility(patient: Patient) -> str:
    """Return the patient's eligibility with its criteria and reason, or an empty string."""
    if not (patient.eligibility and patient.eligibility_criteria):
        return ""
    reason = f": {patient.eligibility_reason}" if patient.eligibility_reason else ""
    criteria = findings_text.CRITERIA[patient.eligibility_criteria]
    return f"{findings_text.ELIGIBILITY[patient.eligibility]} ({criteria}){reason}"


def format_follow_up_status(patient: Patient) -> str:
    """Return the complete follow-up status as one paragraph."""
    due = f", due {patient.due}" if patient.due else ""
    return (
        ". ".join(
            (
                f"{format_urgency(patient)}: {format_patient_action(patient)}{due}",
                *format_cautions(patient),
                patient.status_explanation,
            )
        )
        + "."
    )
