"""Versioned JSON in the database, with a chain of upgrades from every earlier version."""

import json
import re
from collections.abc import Callable
from datetime import date
from functools import cached_property
from typing import Any, Generic, TypeVar

from dateutil.relativedelta import relativedelta
from pydantic import TypeAdapter
from pydantic_core import from_json

from agent.dicom.header import Header
from cadcore.analysis.clinical_context import PriorSearchResult
from cadcore.errors import InputError
from cadcore.findings import Findings, Recommendation
from cadcore.imaging.patches import Patch
from cadcore.reasons import Reason

T = TypeVar("T")
Json = dict[str, Any]
_ENVELOPE = re.compile(r'\{"version":(\d+),"content":')


class VersionedSchema(Generic[T]):
    """Serializes one type of record in a versioned envelope. JSON without one is version 1.

    To change a stored record, append a function to `upgrades` that converts the previous version.
    """

    def __init__(self, record_type: Any, *upgrades: Callable[[Json], Json]) -> None:
        self.record_type = record_type
        self.version = 1 + len(upgrades)
        self._upgrades = upgrades

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self.record_type)

    def dump(self, record: T, exclude: Any = None) -> str:
        """Return `record` as JSON of the current version, without the fields in `exclude`."""
        content = self._adapter.dump_json(record, exclude=exclude).decode()
        return f'{{"version":{self.version},"content":{content}}}'

    def load(self, stored: str) -> T:
        """Upgrade and validate the JSON text `stored`."""
        version, content = self._split_envelope(stored)
        current = content if version == self.version else json.dumps(self.load_raw(stored))
        return self._adapter.validate_json(current)

    def load_raw(self, stored: str) -> Json:
        """Upgrade `stored` without validating it, which is ten times faster if it holds masks."""
        version, content = self._split_envelope(stored)
        document: Json = from_json(content)
        for upgrade in self._upgrades[version - 1 :]:
            document = upgrade(document)
        return document

    def _split_envelope(self, stored: str) -> tuple[int, str]:
        if (envelope := _ENVELOPE.match(stored)) is None:
            return 1, stored
        if int(envelope[1]) > self.version:
            raise InputError(
                f"a stored record has version {envelope[1]}, which a newer release wrote; "
                f"this release reads up to version {self.version}"
            )
        return int(envelope[1]), stored[envelope.end() : -1]


def make_text_reason_json(sentence: str | None) -> Json | None:
    """Return the JSON of a `Reason` that holds `sentence` verbatim, or None if it is empty."""
    return {"code": "text", "values": {"text": sentence}} if sentence else None


def upgrade_findings_to_v2(old: Json) -> Json:
    """Convert sentences to reasons, and the Lung-RADS fields to recommendations."""
    actions: dict[str, Json] = {
        "0": {"code": "complete_the_scan"},
        **{
            category: {"code": "ct_in_months", "values": {"months": value}}
            for category, value in _MONTHS.items()
            if value > 3
        },
        "4A": {"code": "ct_or_pet"},
        **{category: {"code": "work_up"} for category in ("4B", "4X")},
    }
    with_detections, confirmed, final = (
        old.pop(f"{value}lung_rads") for value in ("", "confirmed_", "final_")
    )
    management, due = old.pop("management"), old.pop("due")

    def make_recommendation(category: str | None) -> Json | None:
        if category is None:
            return None
        scanned = old["acquired"] and date.fromisoformat(old["acquired"][:10])
        return {
            "guideline": "lung_rads",
            "category": category,
            "rule": None,
            "action": actions[category],
            "due": scanned and str(scanned + relativedelta(months=_MONTHS[category])),
            "work_up": category in ("4B", "4X"),
        }

    categories = {"provisional": confirmed, "with_finds": with_detections, "final": final}
    new: Json = old | {name: make_recommendation(category) for name, category in categories.items()}
    if old["purpose"] == "incidental" and management:
        advice = {
            "guideline": "fleischner",
            "rule": None,
            "action": make_text_reason_json(management),
        }
        new["provisional"] = new["with_finds"] = advice | {"due": due}
    new["notes"] = list(map(make_text_reason_json, old["notes"]))
    for annotation in new["unanalysed"]:
        annotation["reason"] = make_text_reason_json(annotation["reason"])
    for prior in new["priors"]:
        prior["unusable"] = make_text_reason_json(prior["unusable"])
    for nodule in new["nodules"]:
        nodule["reasons"] = list(map(make_text_reason_json, nodule["reasons"]))
        for timepoint in nodule["history"]:
            timepoint["reason"] = make_text_reason_json(timepoint["reason"])
        if risk := nodule["risk"]:
            risk["assumed"] = list(map(make_text_reason_json, risk["assumed"]))
            risk["outside_training"] = make_text_reason_json(risk["outside_training"])
    return new


def _upgrade_header_to_v2(old: Json) -> Json:
    return {"series": old.pop("facts"), **old}


# The follow-up interval of each category in 0.2.0.
_MONTHS = {"0": 1, "1": 12, "2": 12, "3": 6, "4A": 3, "4B": 1, "4X": 1}

FINDINGS_SCHEMA: VersionedSchema[Findings] = VersionedSchema(Findings, upgrade_findings_to_v2)
HEADER_SCHEMA: VersionedSchema[Header] = VersionedSchema(Header, _upgrade_header_to_v2)
RECOMMENDATION_SCHEMA: VersionedSchema[Recommendation] = VersionedSchema(Recommendation)
PRIOR_SEARCH_SCHEMA: VersionedSchema[PriorSearchResult] = VersionedSchema(PriorSearchResult)
REASON_SCHEMA: VersionedSchema[Reason] = VersionedSchema(Reason)
PATCH_SCHEMA: VersionedSchema[Patch] = VersionedSchema(Patch)
