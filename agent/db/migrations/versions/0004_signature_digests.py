"""Signatures hash codes and values, where 0.3.0 hashed field names and English sentences.

A signature names findings by their digest. Each is looked up among the stored findings of its
study and of that study's revisions, and is given the new digest of the same findings. One that
matches none could not apply in 0.3.0 either, and is left as it is.

Both digests are frozen here, as functions of version 2 of the stored JSON. Import no product code.
"""

import hashlib
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Json = dict[str, Any]
_FINDINGS_VERSION = 2
_DIGEST_LENGTH = 32
_ENTRIES = sa.table("entries", *map(sa.column, ("id", "study_id", "kind", "content")))
_STUDIES = sa.table("studies", *map(sa.column, ("id", "findings")))
_RESULTS = sa.table("results", *map(sa.column, ("study_id", "revision", "findings")))

_SIZE_FIELDS = (
    *("volume_mm3", "long_axis_mm", "short_axis_mm"),
    *("solid_core_mm", "calcification", "fat", "cavity"),
)
_ADVICE_FIELDS = ("guideline", "category", "modifiers", "due")
# What 0.3.0 hashed. None selects a whole value, and a selection of a list applies to each item.
_OLD_SELECTION: Json = {
    **dict.fromkeys(("acquired", "purpose", "refusal", "lungs_covered")),
    "provisional": dict.fromkeys(_ADVICE_FIELDS),
    "with_finds": dict.fromkeys(_ADVICE_FIELDS),
    "interpretation": dict.fromkeys(("significant_finding", "coronary_calcium")),
    "emphysema": dict.fromkeys(("grade",)),
    "unanalysed": dict.fromkeys(("position_mm", "marked_on")),
    "nodules": {
        **dict.fromkeys(("tracking_uid", "number", "source", "position_mm", "type", "triage")),
        **dict.fromkeys(("lung_rads", "change", "drawn_by_reader", "reader_values", "treated")),
        "interpretation": None,
        "location": dict.fromkeys(("side", "lobe")),
        "measurement": dict.fromkeys(_SIZE_FIELDS),
        "risk": dict.fromkeys(("probability",)),
        "growth": dict.fromkeys(
            ("since_study_uid", "volume_percent", "diameter_mm", "doubling_time_days")
        ),
    },
}
# The sentence of each guideline's action in 0.3.0.
_OLD_ACTIONS = {
    "text": "{text}",
    "complete_the_scan": "Incomplete: obtain priors or rescan the missing lung",
    "obtain_priors": "Incomplete: compare with the prior CT",
    "ct_after_infection": "Low-dose CT in 1 to 3 months",
    "ct_in_months": "Low-dose CT in {months} months",
    "ct_or_pet": "Low-dose CT in 3 months; PET/CT may be used if the solid part is 8 mm or more",
    "work_up": "Diagnostic CT, PET/CT, tissue sampling or referral",
    "ct_as_planned": "CT on the date that was already set",
    "ct_to_find_it": "CT in 3 months, unless a radiologist settles the match",
    "ct_in": "CT in {months} months",
    "ct_at": "CT {months} months after the first scan of this follow-up",
    "no_follow_up": "No routine follow-up",
    "with_the_others": "No follow-up of its own",
    "discharge": "Discharge from follow-up",
    "back_to_screening": "No nodule needs an earlier scan: screening CT in 12 months",
    "individual_plan": "Refer for an individual plan, such as bronchoscopy",
    "fleischner_does_not_apply": "Fleischner 2017 does not apply: the treating physician decides the follow-up",
    "optional_ct": "No routine follow-up; if at high risk, optional CT in 12 months",
    "optional_later_ct": "No routine follow-up; CT at {months} months from the first scan is optional",
    "suspicious": "Suspicious: consider PET/CT, tissue sampling or resection",
    "two_cts": "CT in {earliest} to {latest} months, then at 18 to 24 months (optional if at low risk)",
    "ct_pet_or_sampling": "Consider CT in 3 months, PET/CT or tissue sampling",
    "ct_for_core": "CT in 3 to 6 months, and work-up if the core persists",
    "ct_every_two_years": "CT in 6 to 12 months, then every 2 years until 5 years",
    "ct_yearly": "CT in 3 to 6 months, then yearly for 5 years",
    "ct_until_five_years": "CT in {months} months, and no later than 5 years from the first scan",
    "ct_then_by_worst": "CT in 3 to 6 months, then manage by the most suspicious nodule",
    "ct_then_at_two_and_four_years": "CT in 3 to 6 months; if stable, consider CT at 2 and 4 years",
    "pet_ct_then_herder": "PET-CT, then assess the risk with Herder's model",
    "biopsy": "Consider image-guided biopsy",
    "excise_or_treat": "Excision or non-surgical treatment",
    "definitive_work_up": "Work-up with a view to definitive treatment",
    "biopsy_or_surveillance": "Biopsy or further CT surveillance, as the patient prefers",
    "consider_discharge": "Consider discharge; otherwise CT in 12 months",
    "favour_resection": "Favour resection or non-surgical treatment over surveillance",
    "surveil_biopsy_or_resect": "Discuss CT surveillance, biopsy or resection with the patient",
}


def upgrade() -> None:
    connection = op.get_bind()
    query = sa.select(_ENTRIES).where(_ENTRIES.c.kind == "release")
    for entry in connection.execute(query).all():
        document = json.loads(entry.content)
        # A release of 0.2.0 has no digest.
        if not (old_digest := document.get("content", document).get("seen")):
            continue
        for stored in _read_findings(connection, entry.study_id):
            if compute_old_digest(stored) == old_digest:
                content = entry.content.replace(old_digest, compute_new_digest(stored))
                connection.execute(
                    _ENTRIES.update().where(_ENTRIES.c.id == entry.id).values(content=content)
                )
                break


def _read_findings(connection: sa.Connection, study_id: int) -> Iterator[str]:
    """Yield the study's current findings, and then those of its revisions, newest first."""
    current = sa.select(_STUDIES.c.findings).where(_STUDIES.c.id == study_id)
    revisions = sa.select(_RESULTS.c.findings).where(_RESULTS.c.study_id == study_id)
    for query in (current, revisions.order_by(_RESULTS.c.revision.desc())):
        yield from filter(None, connection.scalars(query).all())


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


class _NumberLiteral(str):
    """A float as it is spelled in the stored JSON, which is the spelling that 0.3.0 hashed."""


def compute_old_digest(stored: str) -> str | None:
    """Return the digest that 0.3.0 gave, or None for findings that it did not write."""
    document = json.loads(stored, parse_float=_NumberLiteral, parse_constant=_NumberLiteral)
    if document.get("version") != _FINDINGS_VERSION:
        return None
    findings, sentence = document["content"], ""
    if advice := findings["with_finds"]:
        action = advice["action"]
        sentence = _OLD_ACTIONS.get(action["code"], "").format(**action.get("values", {}))
    content = _dump_selection(findings, _OLD_SELECTION), _list_compared_priors(findings), sentence
    return _hash_text(repr(content))


def _dump_selection(value: Any, selection: Json | None) -> str:
    """Return compact JSON of the keys in `selection`, in their stored order."""
    if isinstance(value, dict):
        members = (
            f'"{key}":{_dump_selection(item, selection and selection[key])}'
            for key, item in value.items()
            if selection is None or key in selection
        )
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(_dump_selection(item, selection) for item in value)}]"
    return (
        str(value) if isinstance(value, _NumberLiteral) else json.dumps(value, ensure_ascii=False)
    )


def _list_compared_priors(findings: Json) -> list[str]:
    return [prior["study_uid"] for prior in findings["priors"] if not prior["unusable"]]


def compute_new_digest(stored: str) -> str:
    """Return what `agent.pipeline.content_hash.evidence_digest` gives as of this migration."""
    findings = json.loads(stored)["content"]
    content = {
        **_select_keys(findings, "purpose", "lungs_covered"),
        **_select_keys(findings["interpretation"], "significant_finding", "coronary_calcium"),
        "acquired": _format_datetime(findings["acquired"]),
        "refused": bool(findings["refusal"]),
        "confirmed_advice": _describe_recommendation(findings["provisional"]),
        "advice": _describe_recommendation(findings["with_finds"]),
        "emphysema": findings["emphysema"] and findings["emphysema"]["grade"],
        "open_marks": [[mark["position_mm"], mark["marked_on"]] for mark in findings["unanalysed"]],
        "priors": _list_compared_priors(findings),
        "nodules": [_describe_nodule(nodule) for nodule in findings["nodules"]],
    }
    return _hash_text(json.dumps(_normalize_value(content), sort_keys=True))


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_normalize_value(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) + 0.0
    return value


def _select_keys(document: Json, *keys: str) -> Json:
    return {key: document[key] for key in keys}


def _format_datetime(stored: str | None) -> str | None:
    return stored and datetime.fromisoformat(stored).isoformat()


def _describe_recommendation(advice: Json | None) -> Json | None:
    if advice is None:
        return None
    code = advice["action"]["code"]
    values = {} if code == "text" else advice["action"]["values"]
    return _select_keys(advice, *_ADVICE_FIELDS) | {"action": [code, values]}


def _describe_measurement(measurement: Json | None) -> Json | None:
    return measurement and _select_keys(measurement, *_SIZE_FIELDS)


def _describe_nodule(nodule: Json) -> Json:
    location, growth = nodule["location"], nodule["growth"]
    references = (
        {
            "study_uid": timepoint["study_uid"],
            "acquired": _format_datetime(timepoint["acquired"]),
            "measurement": _describe_measurement(timepoint["measurement"]),
        }
        for timepoint in nodule["history"]
        if growth and timepoint["study_uid"] == growth["since_study_uid"]
    )
    return {
        **_select_keys(nodule, "tracking_uid", "number", "source", "position_mm", "type"),
        **_select_keys(nodule, "treated", "reader_values", "interpretation"),
        **_select_keys(nodule, "change", "triage", "lung_rads"),
        "location": location and [location["side"], location["lobe"]],
        "drawn": nodule["drawn_by_reader"],
        "measurement": _describe_measurement(nodule["measurement"]),
        "compared_with": next(references, None),
        "probability": nodule["risk"] and nodule["risk"]["probability"],
    }
