"""The ORU^R01 that retracts a message that was sent, under that message's own patient and order."""

from datetime import datetime
from pathlib import Path

from agent.dicom.patient_identity import SEXES, PatientIdentity
from agent.network.hl7.message import (
    APPLICATION,
    encode_header,
    encode_segment,
    format_timestamp,
    read_message,
)

# OBX-11: "Post original as wrong, e.g., transmitted for wrong patient".
_WRONG_STATUS = "W"
# OBR-25 has no such value in HL7 2.5.1, and its X would cancel the order.
_CORRECTED_STATUS = "C"
_STUDY_UID_CODE = "113014"
_MAX_FIELD_NUMBER = 25


def _split_segments(message: str, name: str) -> list[list[str]]:
    """Return the escaped fields of each segment called `name`, padded so that a field number indexes them."""
    rows = (line.split("|") for line in message.split("\r") if line.startswith(f"{name}|"))
    return [[*fields, *[""] * (_MAX_FIELD_NUMBER + 1 - len(fields))] for fields in rows]


def _join_fields(fields: list[str]) -> str:
    return "|".join(fields).rstrip("|") + "\r"


def build_retraction_message(sent_message: str, description: str, now: datetime) -> str:
    """Return the retraction of `sent_message`, which `build_oru_message` wrote.

    Each observation is repeated with the status W and no value, but the study UID stays, and each
    text is replaced by `description`. A receiver that ignores the status thus keeps no finding.
    """
    (patient,), (order,), (request,) = (
        _split_segments(sent_message, name) for name in ("PID", "ORC", "OBR")
    )
    request[22], request[25] = format_timestamp(now), _CORRECTED_STATUS
    observations = {
        (fields[3], fields[4]): fields for fields in _split_segments(sent_message, "OBX")
    }
    segments = [
        encode_header(("ORU", "R01", "ORU_R01"), now),
        *map(_join_fields, (patient, order, request)),
    ]
    for index, sent_fields in enumerate(observations.values(), 1):
        text = description if sent_fields[2] == "TX" else None
        encoded = encode_segment("OBX", {1: index, 5: text, 11: _WRONG_STATUS, 18: APPLICATION})
        (fields,) = _split_segments(encoded, "OBX")
        fields[2:5] = sent_fields[2:5]
        if sent_fields[3].startswith(f"{_STUDY_UID_CODE}^"):
            fields[5] = sent_fields[5]
        segments.append(_join_fields(fields))
    return "".join(segments)


def parse_patient_identity(content: bytes) -> PatientIdentity:
    """Return the patient of a message that this node wrote, or raise `InputError`."""
    patient = read_message(content).get_segment("PID")
    return PatientIdentity(
        id=patient.get_text(3),
        issuer=patient.get_text(3, 4),
        name=f"{patient.get_text(5)}^{patient.get_text(5, 2)}",
        birth_date=patient.get_date(7),
        sex=SEXES.get(patient.get_text(8)),
    )


def read_report_key(path: Path) -> tuple[str, str] | None:
    """Return the Patient ID and accession number of the message at `path`, or None if it is unreadable.

    A receiver replaces a report with the next message that has the same key.
    """
    try:
        message = path.read_bytes().decode()
        (patient,), (request,) = (_split_segments(message, name) for name in ("PID", "OBR"))
    except (OSError, ValueError):
        return None
    return patient[3], request[18]
