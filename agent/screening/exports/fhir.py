"""Builds a FHIR R4 DiagnosticReport with its Observations from a study's findings."""

import uuid
from datetime import UTC, datetime
from typing import Any

from agent.db.models import Patient, Result, Study
from agent.reporting.text import findings as findings_text
from agent.reporting.text.report import format_report
from agent.screening.status_text import format_patient_action, format_urgency
from cadcore.findings import Findings, Nodule

Json = dict[str, Any]
_SNOMED = "http://snomed.info/sct"
_DICOM = "http://dicom.nema.org/resources/ontology/DCM"


def _build_concept(text: str, system: str = "", code: str = "") -> Json:
    return (
        {"coding": [{"system": system, "code": code, "display": text}], "text": text}
        if code
        else {"text": text}
    )


_LONG_AXIS = _build_concept("Long axis", _SNOMED, "103339001")


def _build_quantity(concept: Json, value: float, unit: str) -> Json:
    return {
        "code": concept,
        "valueQuantity": {
            "value": value,
            "unit": unit,
            "system": "http://unitsofmeasure.org",
            "code": unit,
        },
    }


def _build_uid_identifier(value: str) -> list[Json]:
    return [{"system": "urn:dicom:uid", "value": f"urn:oid:{value}"}]


def _describe_finding(nodule: Nodule) -> Json:
    if nodule.is_opacity:
        return _build_concept("Abnormal opacity", _DICOM, "112033")
    return _build_concept("Nodule", _SNOMED, "27925004")


def _build_components(nodule: Nodule) -> list[Json]:
    coded_values = {
        "Nodule type": None if nodule.is_opacity else nodule.type,
        "Change": nodule.change,
        "Triage class": nodule.triage,
        "Lung-RADS": nodule.category,
        "Marked by": nodule.source,
    }
    components = [
        {"code": _build_concept(name), "valueCodeableConcept": _build_concept(value)}
        for name, value in coded_values.items()
        if value
    ]
    measurement = nodule.measurement
    if measurement and nodule.is_opacity:
        components.append(_build_quantity(_LONG_AXIS, measurement.long_axis_mm, "mm"))
    elif measurement:
        components += [
            _build_quantity(
                _build_concept("Volume", _SNOMED, "118565006"), measurement.volume_mm3, "mm3"
            ),
            _build_quantity(
                _build_concept("Diameter", _SNOMED, "81827009"), measurement.mean_diameter_mm, "mm"
            ),
            _build_quantity(_LONG_AXIS, measurement.long_axis_mm, "mm"),
            _build_quantity(
                _build_concept("Short axis", _SNOMED, "103340004"), measurement.short_axis_mm, "mm"
            ),
        ]
    if nodule.risk:
        components.append(
            _build_quantity(
                _build_concept("Probability of cancer", _DICOM, "111047"),
                round(100 * nodule.risk.probability, 2),
                "%",
            )
        )
    if nodule.growth and nodule.growth.doubling_time_days:
        components.append(
            _build_quantity(_build_concept("Doubling time"), nodule.growth.doubling_time_days, "d")
        )
    return components


def _build_follow_up_extension(patient: Patient) -> Json:
    """Return the patient's current follow-up status, which later scans and events may have set."""
    texts = {
        "status": format_urgency(patient),
        "nextStep": format_patient_action(patient),
        "why": patient.status_explanation,
    }
    extensions = [{"url": name, "valueString": text} for name, text in texts.items()]
    extensions += [{"url": "due", "valueDate": str(patient.due)}] if patient.due else []
    return {"url": "urn:perinode:standing", "extension": extensions}


def build_fhir_bundle(
    study: Study, findings: Findings, result: Result | None, include_status: bool = True
) -> Json:
    """Return a collection bundle. The patient is given by identifier, for the receiver to resolve.

    `include_status` adds the patient's follow-up status, which other studies may have set.
    """
    patient = study.patient
    identifier: Json = {"value": patient.external_id or "unknown"}
    if patient.issuer:
        identifier["assigner"] = {"display": patient.issuer}
    common: Json = {
        "status": "final" if findings.is_final else "preliminary",
        "subject": {"type": "Patient", "identifier": identifier},
        **(
            {"effectiveDateTime": findings_text.format_date(findings.acquired)}
            if findings.acquired
            else {}
        ),
    }
    observations = {
        f"urn:uuid:{uuid.uuid5(uuid.NAMESPACE_OID, f'{study.uid} {nodule.tracking_uid}')}": {
            "resourceType": "Observation",
            **common,
            "identifier": _build_uid_identifier(nodule.tracking_uid),
            "code": _describe_finding(nodule),
            "bodySite": _build_concept("Lung", _SNOMED, "39607008")
            | {"text": str(nodule.location)},
            "note": [{"text": " ".join(findings_text.list_nodule_lines(nodule))}],
            "component": _build_components(nodule),
        }
        for nodule in findings.nodules
    }
    report = {
        "resourceType": "DiagnosticReport",
        **common,
        **({"extension": [_build_follow_up_extension(patient)]} if include_status else {}),
        "identifier": _build_uid_identifier(study.uid),
        "category": [
            _build_concept("Radiology", "http://terminology.hl7.org/CodeSystem/v2-0074", "RAD")
        ],
        "code": _build_concept("CT Chest", "http://loinc.org", "24627-2"),
        **(
            {"issued": datetime.fromtimestamp(result.at, UTC).isoformat(timespec="seconds")}
            if result
            else {}
        ),
        **({"result": [{"reference": url} for url in observations]} if observations else {}),
        "conclusion": format_report(findings),
        "conclusionCode": [_build_concept(findings_text.format_heading(findings))],
    }
    entries = {f"urn:uuid:{uuid.uuid5(uuid.NAMESPACE_OID, study.uid)}": report, **observations}
    return {
        "resourceType": "Bundle",
        "type": "collection",
        "entry": [{"fullUrl": url, "resource": resource} for url, resource in entries.items()],
    }
