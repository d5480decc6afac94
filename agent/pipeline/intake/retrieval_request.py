"""Tells the responses to a retrieval from a push of the same series by the same archive.

An archive need not name the originator of a C-MOVE, so a single instance does not show which it is.
The arrivals together do: a retrieval delivers each instance once, and names either all or none.
"""

from collections import Counter
from dataclasses import dataclass, field

from agent.db.models import Origin


@dataclass
class RetrievalRequest:
    """The concurrent retrievals of one series from `archive`, and the instances that have arrived."""

    origin: Origin
    archive: str
    # The archive's count for the series, if it gave one.
    instance_count: int | None
    # Until when a response may still arrive after a retrieval has failed.
    expires_at: float = 0
    started_count: int = 0
    active_count: int = 0
    # The inbox files that stay live unless a retrieval succeeds with no sign of a push.
    deferred_names: list[str] = field(default_factory=list)
    _has_named_arrival: bool = False
    # By SOP Instance UID, the arrivals that may be either a response or a push.
    _unnamed_counts: Counter[str] = field(default_factory=Counter)
    _has_surplus_arrival: bool = False

    def record_arrival(self, sop_uid: str, is_named: bool) -> None:
        """Count an instance from the archive. It `is_named` if it is marked as a response."""
        if is_named:
            self._has_named_arrival = True
        else:
            self._unnamed_counts[sop_uid] += 1
            self._has_surplus_arrival |= self._unnamed_counts[sop_uid] > self.started_count

    @property
    def is_pushed(self) -> bool:
        """Whether an instance has arrived that the retrievals do not account for."""
        return self._has_surplus_arrival or (self._has_named_arrival and bool(self._unnamed_counts))

    @property
    def should_defer(self) -> bool:
        """Whether the last unnamed arrival may have completed a push, so that no other may follow.

        Without an instance count that is true of any, and deferring the first one suffices.
        """
        return not self.deferred_names and len(self._unnamed_counts) >= (self.instance_count or 0)
