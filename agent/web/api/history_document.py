"""Builds the JSON document of a patient's history that `perinode report` writes."""

from typing import Any

from agent.screening.exports.released import WITHHELD_NEXT_STEP
from agent.screening.history import PatientHistory
from agent.web.api.schemas import to_public_history

# Replaces the fields of `PublicPatient` that unsigned findings may have set.
_WITHHELD_STATUS: dict[str, Any] = {
    **dict.fromkeys(("status", "due", "category", "exit_reason", "booking", "finding_due")),
    **dict.fromkeys(("from_study", "from_entry")),
    "task": "",
    "category_is_final": False,
    "attention": "held",
    "why": WITHHELD_NEXT_STEP,
}


def build_history_json(history: PatientHistory) -> dict[str, Any]:
    """Return the public JSON of `history`, with no follow-up status if a study is withheld."""
    document = to_public_history(history).model_dump(mode="json")
    return document | _WITHHELD_STATUS if history.withheld else document
