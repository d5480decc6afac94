"""Tells an unavailable database from one that refuses the data being written.

Drivers do not: pg8000 raises `ProgrammingError` for a shutdown or a read-only database, and sqlite3
a plain `DatabaseError` for a corrupt file. Work waits for an unavailable database, and only refused
data may be quarantined.
"""

from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import InterfaceError, OperationalError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

# These mean that the database is unavailable. Any other error is caused by the data being written.
DATABASE_UNAVAILABLE_ERRORS = (OperationalError, InterfaceError, PoolTimeoutError)
# The SQLSTATE classes that a statement or its data causes: unsupported feature, cardinality, data,
# integrity, syntax and program limit. Every other class describes the server or the connection.
_STATEMENT_SQLSTATE_CLASSES = ("0A", "21", "22", "23", "42", "54")
# Insufficient privilege and undefined table are in class 42, but fail whatever the data.
_UNAVAILABLE_SQLSTATES = ("42501", "42P01")
_SQLITE_CORRUPTION_NAMES = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def classify_driver_error(context: ExceptionContext) -> OperationalError | None:
    """Return the `OperationalError` that replaces an error of availability, for `handle_error`."""
    error = context.original_exception
    if getattr(error, "sqlite_errorname", "").startswith(_SQLITE_CORRUPTION_NAMES):
        return OperationalError(None, None, error)
    if isinstance(error, OSError):
        context.is_disconnect = True
        return OperationalError(None, None, error)
    # pg8000 passes the fields of the server's ErrorResponse: C is the SQLSTATE, and M the message.
    fields = error.args[0] if error.args else None
    if not isinstance(fields, dict):
        return None
    sqlstate = fields["C"]
    if sqlstate.startswith(_STATEMENT_SQLSTATE_CLASSES) and sqlstate not in _UNAVAILABLE_SQLSTATES:
        return None
    # After a failover, a new connection may reach a server that accepts writes.
    context.is_disconnect = context.is_disconnect or sqlstate.startswith(("08", "25006", "57P"))
    return OperationalError(None, None, ConnectionError(f"{fields['M']} (SQLSTATE {sqlstate})"))


def describe_database_error(error: SQLAlchemyError) -> str:
    """Describe `error` in one line. A refusal of data is named by type, since it may quote a row."""
    cause = getattr(error, "orig", error)
    if isinstance(error, DATABASE_UNAVAILABLE_ERRORS):
        return f"the database does not answer: {cause}"
    return f"the database refused a statement ({type(cause).__name__})"
