"""Formats user events as text."""

from agent.db.event_types import (
    DemographicsChanged,
    DetailsChanged,
    Enrolment,
    ExternalPrior,
    FinalCategorySet,
    FollowUpEvent,
    LetterKind,
    Outcome,
    RiskFactorsChanged,
)
from agent.reporting.text import findings as findings_text

LETTER_TITLES: dict[LetterKind, str] = {
    "result": "Result letter",
    "reminder": "Reminder",
    "overdue": "Overdue notice",
    "referrer": "Letter to the referrer",
}


def format_event(value: object) -> str:
    """Format an event's payload, or one of its values. A coordinator's note is private, and omitted."""
    match value:
        case FollowUpEvent(letter=letter) if letter:
            return LETTER_TITLES[letter]
        case FollowUpEvent():
            return findings_text.EVENTS[value.event] + (f": {value.reason}" if value.reason else "")
        case Outcome():
            parts = (
                f"{value.diagnosis.capitalize()} by {value.method}",
                value.stage and f"stage {value.stage}",
            )
            return ", ".join(filter(None, (*parts, value.histology)))
        case Enrolment():
            return "On the roster" + (
                f" as {findings_text.format_person_name(value.identity.name)}"
                if value.identity.name
                else ""
            )
        case DemographicsChanged():
            changes = (
                f"{name.replace('_', ' ')} {format_event(new_value)}"
                for name, new_value in value.identity
                if new_value != getattr(value.previous_identity, name)
            )
            return f"Changed: {'; '.join(changes).replace('^', ' ')}"
        case ExternalPrior():
            name = findings_text.format_person_name(value.media_identity.name)
            label = f"{name}, ID {value.media_identity.id or 'none'}"
            suffix = f", confirmed although labelled {label}" if value.confirmed else ""
            return f"Outside prior of {value.day}{suffix}"
        case RiskFactorsChanged() | DetailsChanged():
            changes = (
                f"{name.replace('_', ' ')} {format_event(new_value) or 'cleared'}"
                for name, new_value in value.values.items()
            )
            return f"Changed: {'; '.join(changes)}"
        case FinalCategorySet():
            return f"Final category {value}"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:g}"
    return "" if value is None else str(value)
