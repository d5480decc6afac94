"""Queries for studies, their order, their findings and their stored headers."""

import zlib
from collections.abc import Collection, Iterable
from datetime import date, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.config import Config
from agent.db.batch_queries import query_grouped_by
from agent.db.json_schemas import FINDINGS_SCHEMA, HEADER_SCHEMA
from agent.db.models import Instance, Result, Study
from agent.dicom.header import Header, SeriesAttributes
from cadcore.errors import InputError
from cadcore.findings import Findings

MAX_RECENT_AGE = timedelta(days=14)
# Followed by a user name, the sender of a study that was imported from media.
UPLOAD_SENDER_PREFIX = "upload:"


def get_study_sort_key(study: Study) -> tuple[datetime, datetime]:
    """Return the key that sorts studies chronologically, with undated ones first."""
    return study.acquired or datetime.min, study.study_date or datetime.min


def get_scan_day(study: Study) -> date:
    """Return the acquisition date of `study`, or the date of its receipt if it is undated."""
    return (study.acquired or datetime.fromtimestamp(study.received_at)).date()


def is_recent(config: Config, study: Study) -> bool:
    """Return whether `study` is live and recent, and so may get a revision that nobody requested."""
    is_within_age = (
        study.acquired is not None and config.get_today() - study.acquired.date() <= MAX_RECENT_AGE
    )
    return is_within_age and study.origin == "live"


def is_uploaded(study: Study) -> bool:
    """Return whether `study` was imported from media, so that no archive has it."""
    return study.origin == "prior" and study.sender.startswith(UPLOAD_SENDER_PREFIX)


def get_patient_studies(session: Session, patient_id: int) -> list[Study]:
    """Return the patient's chest CT studies, oldest first."""
    return get_studies_by_patient(session, [patient_id])[patient_id]


def get_studies_by_patient(
    session: Session, patient_ids: Collection[int], *options: Any
) -> dict[int, list[Study]]:
    """Return each patient's chest CT studies, oldest first. `options` are loader options."""
    query = select(Study).filter_by(ignore_reason=None).order_by(Study.id).options(*options)
    studies = query_grouped_by(session, query, Study.patient_id, patient_ids)
    return {
        patient_id: sorted(studies[patient_id], key=get_study_sort_key)
        for patient_id in patient_ids
    }


def find_study_by_uid(session: Session, uid: str) -> Study | None:
    """Return the study with the Study Instance UID `uid`, or None."""
    return session.scalar(select(Study).filter_by(uid=uid))


def find_study(session: Session, identifier: str) -> Study:
    """Return the study with a database ID or a Study Instance UID, or raise `InputError`."""
    is_database_id = identifier.isdecimal() and len(identifier) < 10
    study = (
        session.get(Study, int(identifier))
        if is_database_id
        else find_study_by_uid(session, identifier)
    )
    if study is None:
        raise InputError(
            f"there is no study {identifier}; give a database ID or a Study Instance UID"
        )
    return study


def get_latest_result(session: Session, study: Study) -> Result | None:
    """Return the last revision of `study`, or None."""
    query = select(Result).filter_by(study_id=study.id).order_by(Result.revision.desc())
    return session.scalars(query.limit(1)).first()


def load_findings(study: Study) -> Findings | None:
    """Return the latest findings of `study`, or None."""
    return FINDINGS_SCHEMA.load(study.findings) if study.findings else None


def load_raw_findings(stored: str | None) -> dict[str, Any]:
    """Return stored findings as unvalidated JSON, with no nodules if `stored` is None."""
    return FINDINGS_SCHEMA.load_raw(stored) if stored else {"nodules": []}


def pack_headers(headers: Iterable[Header]) -> bytes:
    """Compress `headers` for the column `Study.purged_headers`."""
    return zlib.compress("\n".join(map(HEADER_SCHEMA.dump, headers)).encode())


def load_stored_headers(session: Session, study: Study) -> list[Header]:
    """Return the headers of `study`, purged or not, with file names as their paths."""
    return load_study_headers(session, study, None)


def load_study_headers(session: Session, study: Study, directory: Path | None) -> list[Header]:
    """Return the headers of `study`, purged or not, with paths under `directory` if it is given."""
    purged = zlib.decompress(study.purged_headers).decode() if study.purged_headers else ""
    present = session.scalars(select(Instance.header).filter_by(study_id=study.id))
    headers = (
        _parse_header(text, directory) for text in [*filter(None, purged.split("\n")), *present]
    )
    return list({header.sop_uid: header for header in headers}.values())


@lru_cache(maxsize=2500)
def _parse_header(text: str, directory: Path | None) -> Header:
    """Cached, because every stage of a study loads all of its headers again."""
    header = HEADER_SCHEMA.load(text)
    series = _parse_series(header.series.model_dump_json())
    return header.replace(path=directory / header.path if directory else header.path, series=series)


# The slices of a series share one object, which saves memory and pickling time.
@lru_cache(maxsize=100)
def _parse_series(text: str) -> SeriesAttributes:
    return SeriesAttributes.model_validate_json(text)
