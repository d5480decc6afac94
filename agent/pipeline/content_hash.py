"""Hashes the clinical content of findings, which decides what is resent and what a signature covers.

The digest is stored in every signature, so its input is a stored format of its own:

- It holds codes, numbers and a radiologist's own input, and no sentence of the product.
- Its keys are literals that do not follow a renamed attribute.
- A key whose value is None is omitted, so a new key that is None in old findings is compatible.
- It holds the sizes that growth is computed from, and not the computed percentages or times.

Any other change needs a migration that recomputes the stored digests, as migration 0004 does.
"""

import hashlib
import json
from typing import Any

from cadcore.findings import Findings, Measurement, Nodule, Recommendation
from cadcore.reasons import Reason

DigestFields = dict[str, Any]
DIGEST_LENGTH = 32


def compute_signature_digest(findings: Findings) -> str:
    """Hash all that a radiologist reviews, apart from their own final category and signature."""
    text = json.dumps(_normalize_value(_describe_findings(findings)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def get_clinical_content(findings: Findings) -> object:
    """Return a value that differs between two findings only if they need separate revisions."""
    final = findings.final and (
        findings.final.category,
        findings.final.modifiers,
        findings.final.due,
    )
    # A refusal's cause has no code. A changed cause needs a revision, but invalidates no signature.
    return compute_signature_digest(findings), final, findings.signature, findings.refusal


def _normalize_value(value: Any) -> Any:
    """Drop None from mappings, and give equal numbers one spelling (6 and 6.0; 0.0 and -0.0)."""
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_normalize_value(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) + 0.0
    return value


def _describe_findings(findings: Findings) -> DigestFields:
    return {
        "acquired": findings.acquired and findings.acquired.isoformat(),
        "purpose": findings.purpose,
        "refused": bool(findings.refusal),
        "lungs_covered": findings.lungs_covered,
        "confirmed_advice": _describe_recommendation(findings.provisional),
        "advice": _describe_recommendation(findings.with_detections),
        "significant_finding": findings.interpretation.significant_finding,
        "coronary_calcium": findings.interpretation.coronary_calcium,
        "emphysema": findings.emphysema and findings.emphysema.grade,
        "open_marks": [
            [annotation.position_mm, annotation.marked_on] for annotation in findings.unanalysed
        ],
        "priors": [prior.study_uid for prior in findings.priors if not prior.unusable],
        "nodules": [_describe_nodule(nodule) for nodule in findings.nodules],
    }


def _describe_recommendation(recommendation: Recommendation | None) -> DigestFields | None:
    if recommendation is None:
        return None
    return {
        "guideline": recommendation.guideline,
        "category": recommendation.category,
        "modifiers": recommendation.modifiers,
        "due": recommendation.due and recommendation.due.isoformat(),
        "action": _describe_reason(recommendation.action),
    }


def _describe_reason(reason: Reason) -> list[Any]:
    """Return the code and its values. The code `text` holds only a sentence."""
    values = {} if reason.code == "text" else reason.values
    return [
        reason.code,
        {
            name: _describe_reason(value) if isinstance(value, Reason) else value
            for name, value in values.items()
        },
    ]


def _describe_nodule(nodule: Nodule) -> DigestFields:
    reader_values, interpretation = nodule.reader_values, nodule.interpretation
    return {
        "tracking_uid": nodule.tracking_uid,
        "number": nodule.number,
        "source": nodule.source,
        "position_mm": nodule.position_mm,
        "location": nodule.location and [nodule.location.side, nodule.location.lobe],
        "type": nodule.type,
        "opacity": nodule.is_opacity or None,
        "drawn": nodule.drawn_by_reader,
        "treated": nodule.treated,
        "measurement": _describe_measurement(nodule.measurement),
        "reader_values": reader_values
        and {
            "long_axis_mm": reader_values.long_axis_mm,
            "short_axis_mm": reader_values.short_axis_mm,
            "solid_core_mm": reader_values.solid_core_mm,
            "type": reader_values.type,
            "lobe": reader_values.lobe,
            "margin": reader_values.margin,
        },
        "interpretation": {
            "kind": interpretation.kind,
            "suspicious": interpretation.suspicious,
            "cyst_change": interpretation.cyst_change,
            "infection": interpretation.infection,
            "herder_percent": interpretation.herder_percent,
        },
        "change": nodule.change,
        "compared_with": _describe_growth_reference(nodule),
        "probability": nodule.risk and nodule.risk.probability,
        "triage": nodule.triage,
        "lung_rads": nodule.lung_rads,
    }


def _describe_measurement(measurement: Measurement | None) -> DigestFields | None:
    if measurement is None:
        return None
    cavity = measurement.cavity
    return {
        "volume_mm3": measurement.volume_mm3,
        "long_axis_mm": measurement.long_axis_mm,
        "short_axis_mm": measurement.short_axis_mm,
        "solid_core_mm": measurement.solid_core_mm,
        "calcification": measurement.calcification,
        "fat": measurement.fat,
        "cavity": cavity
        and {
            "kind": cavity.kind,
            "air_mm": cavity.air_mm,
            "wall_mm": cavity.wall_mm,
            "thickest_wall_mm": cavity.thickest_wall_mm,
            "mural_nodule_mm": cavity.mural_nodule_mm,
        },
    }


def _describe_growth_reference(nodule: Nodule) -> DigestFields | None:
    """Return the timepoint that `nodule.growth` is measured from."""
    for timepoint in nodule.history:
        if nodule.growth and timepoint.study_uid == nodule.growth.since_study_uid:
            return {
                "study_uid": timepoint.study_uid,
                "acquired": timepoint.acquired and timepoint.acquired.isoformat(),
                "measurement": _describe_measurement(timepoint.measurement),
            }
    return None
