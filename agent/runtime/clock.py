"""The clock for all due times, deadlines and timestamps. Tests replace its `TimeSource`."""

import threading
import time
from datetime import datetime, tzinfo


class TimeSource:
    """The operating system's clocks. A simulation overrides every method."""

    def get_time(self) -> float:
        """Return seconds since the epoch."""
        return time.time()

    def get_monotonic_time(self) -> float:
        """Return seconds from an arbitrary origin."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`."""
        time.sleep(seconds)

    def wait(self, event: threading.Event, timeout_seconds: float) -> bool:
        """Return True as soon as `event` is set, or False after `timeout_seconds`."""
        return event.wait(timeout_seconds)


_source = TimeSource()
_offset_seconds = 0.0


def get_time() -> float:
    """Return seconds since the epoch."""
    return _source.get_time() + _offset_seconds


def get_datetime(zone: tzinfo | None = None) -> datetime:
    """Return the current time in `zone`, or a naive local time if `zone` is None."""
    return datetime.fromtimestamp(get_time(), zone)


def get_monotonic_time() -> float:
    """Return seconds from an arbitrary origin. `set_time` does not change them."""
    return _source.get_monotonic_time()


def sleep(seconds: float) -> None:
    """Block for `seconds` of the time source."""
    _source.sleep(seconds)


def wait_for_event(event: threading.Event, timeout_seconds: float) -> bool:
    """Return True as soon as `event` is set, or False after `timeout_seconds`."""
    return _source.wait(event, timeout_seconds)


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives at least 2, such as "90 min"."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def set_time(new_time: datetime | None) -> None:
    """Offset this process's clock so that it runs on from `new_time`. None removes the offset."""
    global _offset_seconds
    _offset_seconds = new_time.timestamp() - _source.get_time() if new_time else 0.0


def set_source(source: TimeSource) -> None:
    """Read all time from `source` in this process, and discard the offset of `set_time`."""
    global _source
    _source = source
    set_time(None)
