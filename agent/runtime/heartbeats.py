"""The liveness of each periodic task, in a file that is readable while the database is locked."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from agent.runtime import clock

FILE_NAME = "heartbeats.json"
# The file has a fixed size and is overwritten in place, so writing succeeds on a full disk.
_FILE_SIZE_BYTES = 1 << 16
# A task that finishes no run for this many times its timeout is hung, and needs a restart.
_HUNG_TIMEOUT_FACTOR = 4
# The stored key of each `Heartbeat` field that has a different name in the file.
_STORED_KEYS = {"timeout_seconds": "patience", "succeeded_at": "well_at", "activity": "doing"}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}


@dataclass
class Heartbeat:
    """The liveness of one task. Its times are monotonic, so a clock change does not affect them."""

    name: str
    timeout_seconds: float
    # When the task last finished a run, and when it last finished one without an error.
    alive_at: float = field(default_factory=clock.get_monotonic_time)
    succeeded_at: float = field(default_factory=clock.get_monotonic_time)
    activity: str = ""
    error: str = ""

    def record_progress(self, activity: str = "") -> None:
        """Record a success, and clear the error. `activity` describes what the task does next."""
        self.alive_at = self.succeeded_at = clock.get_monotonic_time()
        self.activity, self.error = activity, ""

    def record_failure(self, error: str) -> None:
        """Record that the task is alive, and that its run failed with `error`."""
        self.alive_at, self.error = clock.get_monotonic_time(), error[:200]

    @property
    def seconds_since_progress(self) -> float:
        """The time since the last `record_progress`."""
        return max(0.0, clock.get_monotonic_time() - self.succeeded_at)


class HeartbeatRegistry:
    """The heartbeats of this process, by task name."""

    def __init__(self) -> None:
        self._heartbeats: dict[str, Heartbeat] = {}

    def register(self, name: str, timeout_seconds: float) -> Heartbeat:
        """Return the heartbeat called `name`, creating it with `timeout_seconds` if it is new."""
        return self._heartbeats.setdefault(name, Heartbeat(name, timeout_seconds))

    @property
    def is_responsive(self) -> bool:
        """Whether no task is hung.

        A failing task is not hung, since a restart fixes neither a locked database nor a full disk.
        """
        now = clock.get_monotonic_time()
        return all(
            now - heartbeat.alive_at < _HUNG_TIMEOUT_FACTOR * heartbeat.timeout_seconds
            for heartbeat in list(self._heartbeats.values())
        )

    def write(self, data_directory: Path) -> None:
        """Overwrite the heartbeat file in `data_directory`."""
        (path := data_directory / FILE_NAME).touch(0o600)
        with path.open("r+b", buffering=0) as file:
            records = [
                _rename_keys(asdict(heartbeat), _STORED_KEYS)
                for heartbeat in list(self._heartbeats.values())
            ]
            file.write(json.dumps(records).encode().ljust(_FILE_SIZE_BYTES))


def _rename_keys(record: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in record.items()}


def read_heartbeats(data_directory: Path) -> list[Heartbeat]:
    """Return the heartbeats in `data_directory`, or an empty list if the file is unreadable.

    The read is retried, since it may overlap a write.
    """
    for _ in range(5):
        try:
            records = json.loads((data_directory / FILE_NAME).read_bytes())
            return [Heartbeat(**_rename_keys(record, _FIELD_NAMES)) for record in records]
        except (OSError, ValueError):
            time.sleep(0.05)
    return []
