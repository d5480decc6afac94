"""Formats a radiologist's interpretations, for forms and reports."""

from typing import get_args

from cadcore.findings import Lobe, ReaderValues, ReadMargin
from cadcore.interpretations import (
    CoronaryCalcium,
    CystChange,
    ExaminationInterpretation,
    Exclusion,
    Incomplete,
    LesionKind,
    NoduleInterpretation,
    PatientRisk,
    Suspicion,
)

KINDS: dict[LesionKind, str] = {
    "ordinary": "an ordinary nodule",
    "fat": "contains fat",
    "benign_calcium": "benign pattern of calcification",
    "juxtapleural": "juxtapleural, smooth, and oval, lentiform or triangular",
    "subsegmental_airway": "in a subsegmental airway",
    "central_airway": "in a segmental or larger airway",
    "secretions": "secretions in an airway",
    "thick_walled_cyst": "a thick-walled cyst",
    "multilocular_cyst": "a multilocular cyst",
    "unclassified_cyst": "a thin-walled, fluid-filled or multiple cyst",
}
SUSPICIONS: dict[Suspicion, str] = {
    "spiculation": "spiculation",
    "enlarged_nodes": "enlarged lymph nodes",
    "metastases": "metastases",
    "doubling": "doubled within a year",
    "lobulated_or_cystic": "lobulated or cystic shape",
    "other": "another suspicious feature",
}
CYST_CHANGES: dict[CystChange, str] = {
    "wall": "its wall or nodularity has grown",
    "loculation": "it is more loculated or denser",
}
INCOMPLETE: dict[Incomplete, str] = {
    "priors_awaited": "a prior is awaited",
    "not_assessable": "part of the lungs cannot be assessed",
    "infection": "findings suggest infection or inflammation",
}
LOBES = {lobe: f"{lobe.replace('_', ' ')} lobe" for lobe in get_args(Lobe)}
MARGINS = {margin: margin.replace("_", " ") for margin in get_args(ReadMargin)}
CORONARY_CALCIUM = {grade: grade for grade in get_args(CoronaryCalcium)}
RISKS: dict[PatientRisk, str] = {"low": "low risk", "high": "high risk"}
EXCLUSIONS: dict[Exclusion, str] = {
    "other_cancer": "another cancer",
    "immunosuppression": "immunosuppression",
}


def format_nodule_interpretation(interpretation: NoduleInterpretation) -> str:
    """Return the stated attributes of a nodule joined by semicolons, or "" if there are none."""
    parts = [
        interpretation.kind and KINDS[interpretation.kind],
        *(SUSPICIONS[sign] for sign in interpretation.suspicious),
        interpretation.cyst_change and CYST_CHANGES[interpretation.cyst_change],
        "likely infection or inflammation" if interpretation.infection else None,
        None
        if interpretation.herder_percent is None
        else f"Herder {interpretation.herder_percent:g}%",
    ]
    return "; ".join(filter(None, parts))


def format_reader_values(values: ReaderValues | None) -> str:
    """Return a reader's own type, size, lobe and margin joined by semicolons, or ""."""
    if values is None:
        return ""
    parts = [
        values.type and values.type.replace("_", "-"),
        values.long_axis_mm and f"{values.long_axis_mm:g} x {values.short_axis_mm or 0:g} mm",
        values.solid_core_mm and f"core {values.solid_core_mm:g} mm",
        values.lobe and LOBES[values.lobe],
        values.margin and MARGINS[values.margin],
    ]
    return "; ".join(str(part) for part in parts if part)


def format_examination_interpretation(interpretation: ExaminationInterpretation) -> str:
    """Return the stated attributes of an examination joined by semicolons, or "" if there are none."""
    parts = [
        interpretation.incomplete and INCOMPLETE[interpretation.incomplete],
        interpretation.significant_finding and f"S for {interpretation.significant_finding}",
        interpretation.coronary_calcium and f"coronary calcium {interpretation.coronary_calcium}",
        interpretation.risk and RISKS[interpretation.risk],
        interpretation.exclusion and EXCLUSIONS[interpretation.exclusion],
    ]
    return "; ".join(filter(None, parts))
