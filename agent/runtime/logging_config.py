"""Structured logging. A log record identifies a study by database ID, and never names a patient."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime


class JsonLinesFormatter(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as JSON, with the type and stack frames of its exception if it has one."""
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Log the stack frames but not the exception's message, which may contain patient data.
            frames = [
                f"{frame.filename}:{frame.lineno}"
                for frame in traceback.extract_tb(error.__traceback__)
            ]
            worker_frames = [
                line.strip()
                for line in str(error.__cause__ or "").splitlines()
                if line.startswith('  File "')
            ]
            entry |= {"error": type(error).__name__, "frames": frames + worker_frames}
        return json.dumps(entry)


def configure_logging(level: int = logging.INFO) -> None:
    """Log JSON lines to stderr, at `level` for this package and at WARNING for libraries."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLinesFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("agent").setLevel(level)
