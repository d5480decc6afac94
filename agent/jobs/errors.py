"""Classifies and describes the exceptions of jobs, without revealing patient data."""

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from agent.context import AppContext
from agent.db.drivers.errors import describe_database_error
from agent.network.interfaces import PeerError
from cadcore.errors import InputError


class WorkerUnavailableError(Exception):
    """No worker is available. It does not count as a failed attempt of the job."""


# These are logged without a traceback.
EXPECTED_ERRORS = (DBAPIError, OSError, WorkerUnavailableError, PeerError, InputError)


def format_internal_error(error: BaseException) -> str:
    """Describe `error` by its type alone, since its message might quote patient data."""
    return f"an internal error ({type(error).__name__})"


def describe_exception(error: BaseException, context: AppContext) -> str:
    """Describe `error` for the log and `status`, omitting messages that might quote a header or row."""
    if isinstance(error, SQLAlchemyError):
        return describe_database_error(error)
    if isinstance(error, EXPECTED_ERRORS):
        return getattr(error, "strerror", None) or str(error)
    return format_internal_error(error)
