"""Wakes waiting threads, so that a task starts without waiting for its polling interval."""

import threading


class Notifier:
    """A condition variable that counts notifications, so that a waiter cannot miss one."""

    def __init__(self) -> None:
        self._condition, self.notification_count = threading.Condition(), 0

    def notify(self) -> None:
        """Increment `notification_count`, and wake all waiting threads."""
        with self._condition:
            self.notification_count += 1
            self._condition.notify_all()

    def wait(self, notification_count: int, timeout_seconds: float) -> None:
        """Block until the count differs from `notification_count`, or for `timeout_seconds`."""
        with self._condition:
            self._condition.wait_for(
                lambda: self.notification_count != notification_count, timeout_seconds
            )
