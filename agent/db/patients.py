"""Patient lookup and identity matching (clinical rule 1)."""

import re
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.models import MessageRow, Patient, Study
from agent.dicom.patient_identity import PatientIdentity
from cadcore.errors import InputError

DATABASE_ID_PATTERN = re.compile(r"#\d{1,9}")


def get_patient_identity(patient: Patient) -> PatientIdentity:
    """Return the ID, issuer, name, birth date and sex of `patient`."""
    return PatientIdentity.model_validate(
        {
            "id": patient.external_id,
            "issuer": patient.issuer,
            "name": patient.name,
            "birth_date": patient.birth_date,
            "sex": patient.sex,
        }
    )


def find_missing_issuers(session: Session, config: Config) -> list[dict[str, object]]:
    """Return bulk-update rows that give patients without an issuer that of their first sender."""
    if not (config.node.issuer or any(peer.issuer for peer in config.peers)):
        return []
    first_sender = select(Study.sender).where(Study.patient_id == Patient.id).order_by(Study.id)
    rows = select(Patient.id, first_sender.limit(1).scalar_subquery()).filter(Patient.issuer == "")
    return [
        {"id": patient_id, "issuer": issuer}
        for patient_id, sender in session.execute(rows)
        if (issuer := config.get_issuer(sender or ""))
    ]


def find_same_id_patients(session: Session, patient_id: int) -> list[int]:
    """Return the database IDs of other patients with the same Patient ID and no different issuer."""
    rows = session.scalars(
        select(Patient).where(Patient.id.in_(get_record_ids(session, patient_id)))
    ).all()
    same_id_query = select(Patient).where(
        Patient.external_id.in_([row.external_id for row in rows if row.external_id])
    )
    surviving_ids = {
        resolve_merged_patient(session, candidate).id
        for candidate in session.scalars(same_id_query).all()
        if any(
            get_patient_identity(row).has_same_id(get_patient_identity(candidate)) for row in rows
        )
    }
    return sorted(surviving_ids - {patient_id})


def find_or_add_patient(
    session: Session, config: Config, identity: PatientIdentity, sender: str, rename: bool
) -> Patient:
    """Return the patient that matches `identity` from the peer `sender`, creating it if needed."""
    identity = identity.apply_default_issuer(config.get_issuer(sender))
    rows = session.scalars(select(Patient).filter_by(external_id=identity.id)).all()
    session.add(patient := match_patient(rows, identity, rename))
    session.flush()
    return patient


def find_matching_patient(rows: Sequence[Patient], identity: PatientIdentity) -> Patient | None:
    """Return the one of `rows` that is the patient `identity`, or None if none or several are."""
    matching = [row for row in rows if get_patient_identity(row).is_same_patient(identity)]
    # A missing birth date cannot select between two patients who share an ID.
    exact = [
        row for row in matching if (row.birth_date, row.sex) == (identity.birth_date, identity.sex)
    ]
    return next(iter(exact or (matching if len(matching) == 1 else [])), None)


def match_patient(
    rows: Sequence[Patient], identity: PatientIdentity, rename: bool = True
) -> Patient:
    """Return the matching one of `rows`, with missing demographics filled in, or a new patient.

    With `rename=False`, as for a prior with an old name, an existing name is kept.
    """
    patient = find_matching_patient(rows, identity) or Patient(
        external_id=identity.id, issuer=identity.issuer
    )
    patient.name = (identity.name if rename else patient.name) or patient.name or identity.name
    patient.birth_date = patient.birth_date or identity.birth_date
    patient.sex = patient.sex or identity.sex
    return patient


def get_record_ids(session: Session, patient_id: int) -> list[int]:
    """Return `patient_id` and the IDs of the records that were merged into it."""
    return [patient_id, *session.scalars(select(Patient.id).filter_by(merged_into=patient_id))]


def resolve_merged_patient(session: Session, patient: Patient) -> Patient:
    """Follow the merges of `patient` to the surviving record."""
    while patient.merged_into is not None:
        patient = session.get_one(Patient, patient.merged_into)
    return patient


def find_patients_with_pending_messages(session: Session) -> set[int]:
    """Return the surviving record's ID for each patient with an HL7 message that awaits review."""
    query = select(func.coalesce(Patient.merged_into, Patient.id)).select_from(MessageRow)
    return set(
        session.scalars(query.join(MessageRow.patient).where(MessageRow.review_reason != ""))
    )


def find_patient(
    session: Session,
    patient_id: str,
    issuer: str | None = None,
    candidates: Sequence[Patient] | None = None,
) -> Patient:
    """Return the patient with a Patient ID, or with a database ID written as `#12`.

    `candidates`, if given, are the preloaded rows with that Patient ID. Raise `InputError` unless
    exactly one patient matches.
    """
    query = select(Patient).filter_by(external_id=patient_id)
    if DATABASE_ID_PATTERN.fullmatch(patient_id):
        query, candidates = select(Patient).filter_by(id=int(patient_id[1:])), None
    same_id_rows = session.scalars(query) if candidates is None else candidates
    rows = [row for row in same_id_rows if issuer in (None, row.issuer)]
    # Merged records with the same ID count as one patient.
    rows = [row for row in rows if row.merged_into not in {candidate.id for candidate in rows}]
    if not rows:
        raise InputError("no patient has that Patient ID or database ID")
    if len(rows) > 1:
        choices = ", ".join(
            f"#{row.id} (issuer {row.issuer or 'none'}, born {row.birth_date})" for row in rows
        )
        raise InputError(f"several patients have that ID; name one of {choices}")
    return rows[0]
