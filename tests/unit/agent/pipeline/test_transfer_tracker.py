"""The state of an incoming transfer."""

from agent.network.transfer_tracker import TransferState, TransferTracker
from agent.runtime import clock
from tests.support.simulation.runtime import SimulatedTime


def track_one_association_per_slice(interval_seconds):
    clock.set_source(SimulatedTime())
    tracker = TransferTracker()
    for _ in range(5):
        tracker.record_arrival("1.2")
        tracker.record_close({"1.2": 1})
        clock.sleep(interval_seconds)
    return tracker


def test_transfer_stays_open_between_single_slice_associations():
    assert track_one_association_per_slice(0.5).get_states() == {"1.2": TransferState.RECEIVING}


def test_transfer_of_single_slice_associations_ends_after_three_intervals():
    tracker = track_one_association_per_slice(0.5)
    clock.sleep(1.1)
    assert tracker.get_states() == {"1.2": TransferState.CLOSED}
