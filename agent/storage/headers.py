"""The stored headers of a study, with the paths of their files."""

from sqlalchemy.orm import Session

from agent.db.models import Study
from agent.db.studies import load_study_headers
from agent.dicom.header import Header
from agent.storage.file_store import FileStore


def load_received_headers(
    session: Session, file_store: FileStore, study: Study
) -> tuple[Header, ...]:
    """Return the headers of `study`, with absolute paths. Purged files no longer exist."""
    return tuple(load_study_headers(session, study, file_store.get_received_directory(study.uid)))
