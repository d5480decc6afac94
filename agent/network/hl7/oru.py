"""Encodes findings as an HL7 2.5.1 ORU^R01 message."""

import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from pydicom.sr.coding import Code

from agent.dicom.header import SeriesAttributes
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.results import codes
from agent.network.hl7.message import (
    APPLICATION,
    NULL_VALUE,
    FieldValue,
    encode_header,
    encode_segment,
    format_timestamp,
)
from agent.reporting.text.reason_messages import TERMS
from agent.reporting.text.report import format_report, list_impression_lines
from cadcore.findings import Findings, Nodule

# The statuses of IHE RAD-128: not verified, final and corrected.
ResultStatus = Literal["R", "F", "C"]
_REPORT = Code("18748-4", "LN", "Diagnostic Imaging Report")
_IMPRESSION = Code("19005-8", "LN", "Radiology Imaging study Impression")
_PROCEDURE = Code("24627-2", "LN", "CT Chest")
_MAX_VALUE_LENGTH = 199
_UNSIGNED = "No radiologist has signed Perinode's measurements in this revision."


class _ObxObservation(NamedTuple):
    name: Code
    value: str | float | Code | None
    unit: Code | None = None
    # OBX-2, if `value` is a string.
    value_type: str = "ST"


def _to_coded_element(code: Code) -> tuple[str, str, str]:
    return code.value, code.meaning, code.scheme_designator


def build_oru_message(
    findings: Findings, series: SeriesAttributes, issuer: str, after_final: bool, now: datetime
) -> str:
    """Return the message for `findings`.

    `issuer` is the default Issuer of Patient ID. `after_final` says that an earlier revision was sent
    as final, which makes a final result a correction.
    """
    status: ResultStatus = "R"
    if findings.is_final:
        status = "C" if after_final else "F"
    orders: dict[int, FieldValue] = {
        2: series.request.get("PlacerOrderNumberImagingServiceRequest"),
        3: series.request.get("FillerOrderNumberImagingServiceRequest") or series.accession,
    }
    request: dict[int, FieldValue] = {
        1: 1,
        4: _to_coded_element(_PROCEDURE),
        7: format_timestamp(findings.acquired) if findings.acquired else None,
        18: series.accession,
        22: format_timestamp(now),
        24: "CT",
        25: status,
    }
    segments = [
        encode_header(("ORU", "R01", "ORU_R01"), now),
        _encode_patient_segment(series.patient.apply_default_issuer(issuer)),
        encode_segment("ORC", {1: "RE", **orders}),
        encode_segment("OBR", orders | request),
    ]
    grouped = [("", observation) for observation in _iter_examination_observations(findings)]
    for nodule in findings.nodules:
        grouped += [
            (str(nodule.number), observation) for observation in _iter_nodule_observations(nodule)
        ]
    for index, (sub_id, observation) in enumerate(
        (pair for pair in grouped if pair[1].value is not None), 1
    ):
        value: FieldValue
        if isinstance(observation.value, Code):
            value_type, value = "CE", _to_coded_element(observation.value)
        else:
            value_type, value = (
                observation.value_type if isinstance(observation.value, str) else "NM",
                observation.value,
            )
        fields: dict[int, FieldValue] = {
            1: index,
            2: value_type,
            3: _to_coded_element(observation.name),
            4: sub_id,
            5: value,
        }
        segments.append(
            encode_segment(
                "OBX",
                fields
                | {
                    6: observation.unit and _to_coded_element(observation.unit),
                    11: status,
                    18: APPLICATION,
                },
            )
        )
    return "".join(segments)


def has_final_status(message: str) -> bool:
    """Return whether OBR-25 of a `message` that `build_oru_message` wrote is F or C."""
    (request,) = (line for line in message.split("\r") if line.startswith("OBR|"))
    return request.split("|")[25] != "R"


def _encode_patient_segment(patient: PatientIdentity) -> str:
    family, given, middle, prefix, suffix = [
        *(patient.name.split("=")[0] or patient.name.strip("=")).split("^"),
        *[""] * 4,
    ][:5]
    return encode_segment(
        "PID",
        {
            1: 1,
            3: (patient.id or NULL_VALUE, "", "", patient.issuer, "MR"),
            5: (family or NULL_VALUE, given, middle, suffix, prefix),
            7: f"{patient.birth_date:%Y%m%d}" if patient.birth_date else None,
            8: (patient.sex or "U")[0].upper(),
        },
    )


def _split_text_observations(name: Code, text: str) -> Iterator[_ObxObservation]:
    """Yield one observation for each wrapped line, since receivers may limit any value to ST length."""
    for line in text.split("\n"):
        # An escape takes three characters.
        width = _MAX_VALUE_LENGTH // 3 if set(line) & set("|^~\\&") else _MAX_VALUE_LENGTH
        for part in textwrap.wrap(line, width, break_on_hyphens=False) or [""]:
            yield _ObxObservation(name, part, value_type="TX")


def _iter_examination_observations(findings: Findings) -> Iterator[_ObxObservation]:
    unsigned = [_UNSIGNED] if findings.is_final and findings.signature is None else []
    yield _ObxObservation(codes.STUDY, findings.study_uid)
    yield from _split_text_observations(
        _IMPRESSION, "\n".join([*list_impression_lines(findings), *unsigned])
    )
    yield from _split_text_observations(_REPORT, format_report(findings))
    if headline := findings.headline:
        if headline.category:
            for name in (headline.category, *headline.modifiers):
                yield _ObxObservation(codes.LUNG_RADS, codes.CATEGORIES[name])
        yield _ObxObservation(codes.GUIDELINE, TERMS[headline.guideline])
    yield _ObxObservation(
        codes.make_private_code("DUE", "Follow-up due"),
        f"{findings.due:%Y%m%d}" if findings.due else None,
        value_type="DT",
    )
    if findings.exam_probability:
        yield _ObxObservation(
            codes.EXAM_PROBABILITY, 100 * findings.exam_probability, codes.PERCENT
        )
    yield _ObxObservation(
        codes.make_private_code("SIGNER", "Signed by"),
        findings.signature.by if findings.signature else None,
    )


def _iter_nodule_observations(nodule: Nodule) -> Iterator[_ObxObservation]:
    yield _ObxObservation(codes.TRACKING_UID, nodule.tracking_uid)
    yield _ObxObservation(codes.SOURCE, codes.make_enum_code(nodule.source))
    if location := nodule.location:
        yield _ObxObservation(
            codes.FINDING_SITE,
            codes.LOBES[location.lobe.split("_")[1]] if location.lobe else codes.LUNG,
        )
        yield _ObxObservation(codes.LATERALITY, codes.SIDES[location.side])
    if nodule.is_opacity and nodule.measurement:
        yield _ObxObservation(codes.make_dcm_code(121071, "Finding"), codes.OPACITY)
        yield _ObxObservation(codes.LONG_AXIS, nodule.measurement.long_axis_mm, codes.MM)
        return
    yield _ObxObservation(codes.TYPE, codes.TYPES[nodule.type])
    if size := nodule.measurement:
        yield _ObxObservation(codes.LONG_AXIS, size.long_axis_mm, codes.MM)
        yield _ObxObservation(codes.SHORT_AXIS, size.short_axis_mm, codes.MM)
        yield _ObxObservation(codes.DIAMETER, size.mean_diameter_mm, codes.MM)
        yield _ObxObservation(codes.VOLUME, size.volume_mm3, codes.MM3)
        if nodule.type == "part_solid":
            yield _ObxObservation(codes.SOLID_CORE, size.solid_core_mm, codes.MM)
    yield _ObxObservation(codes.CHANGE, codes.make_enum_code(nodule.change))
    if nodule.growth:
        yield _ObxObservation(codes.DOUBLING_TIME, nodule.growth.doubling_time_days, codes.DAYS)
    if nodule.risk and nodule.triage:
        yield _ObxObservation(codes.PROBABILITY, 100 * nodule.risk.probability, codes.PERCENT)
        yield _ObxObservation(codes.TRIAGE, codes.make_enum_code(nodule.triage))
    if nodule.category:
        # A separate code, so that no receiver mistakes it for the examination's category.
        yield _ObxObservation(
            codes.make_private_code("NODULERADS", "Category of the nodule"),
            codes.CATEGORIES[nodule.category],
        )
