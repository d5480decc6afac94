"""Tracks whether each incoming study is still receiving, idle or closed.

This only lets analysis start early. The state is lost on a restart, and the debounce interval in
the database then applies.
"""

import statistics
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from agent.runtime import clock
from agent.runtime.notifier import Notifier

_MIN_IDLE_SECONDS = 0.3
# A transfer is idle after this many times its median gap between instances.
_IDLE_GAP_FACTOR = 3
_TRANSFER_TTL_SECONDS = 600
_MAX_TRANSFERS = 500


class TransferState(IntEnum):
    """How likely a transfer is to be finished, in ascending order."""

    RECEIVING = 0
    IDLE = 1
    CLOSED = 2


@dataclass
class _Transfer:
    last_at: float
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    # The instance count of the association that the sender closed, or 0 while it is open.
    count_at_close: int = 0

    def get_state(self, now: float) -> TransferState:
        median_gap = statistics.median(self.gaps) if self.gaps else 0
        idle_seconds = now - self.last_at
        # Some senders use one association for each instance, so that close alone is not the end.
        if self.count_at_close > 1 or (
            self.count_at_close and idle_seconds > _IDLE_GAP_FACTOR * median_gap
        ):
            return TransferState.CLOSED
        is_idle = idle_seconds > max(_MIN_IDLE_SECONDS, _IDLE_GAP_FACTOR * median_gap)
        return TransferState.IDLE if is_idle else TransferState.RECEIVING


class TransferTracker:
    """The recent incoming transfers, by Study Instance UID. It is thread-safe."""

    def __init__(self) -> None:
        self._transfers: dict[str, _Transfer] = {}
        self._lock, self.close_notifier = threading.Lock(), Notifier()

    def record_arrival(self, study_uid: str) -> None:
        """Record that an instance of the study has arrived."""
        now = clock.get_monotonic_time()
        with self._lock:
            if transfer := self._transfers.pop(study_uid, None):
                transfer.gaps.append(now - transfer.last_at)
                transfer.last_at, transfer.count_at_close = now, 0
            self._transfers[study_uid] = transfer or _Transfer(now)
            if len(self._transfers) > _MAX_TRANSFERS:
                del self._transfers[next(iter(self._transfers))]

    def record_close(self, instance_counts: Mapping[str, int]) -> None:
        """Record the end of an association or request, with its instance count for each study."""
        with self._lock:
            for study_uid in instance_counts.keys() & self._transfers.keys():
                self._transfers[study_uid].count_at_close = instance_counts[study_uid]
        self.close_notifier.notify()

    def get_states(self) -> dict[str, TransferState]:
        """Return the state of each transfer, and discard the expired ones."""
        now = clock.get_monotonic_time()
        with self._lock:
            self._transfers = {
                uid: transfer
                for uid, transfer in self._transfers.items()
                if now - transfer.last_at < _TRANSFER_TTL_SECONDS
            }
            return {uid: transfer.get_state(now) for uid, transfer in self._transfers.items()}
