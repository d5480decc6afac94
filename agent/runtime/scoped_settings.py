"""Temporary overrides of a library's process-wide settings."""

import logging
import threading
from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack


class ScopedOverride(ContextDecorator):
    """A reentrant, thread-safe context that calls `apply` on the first entry.

    `apply` registers cleanup callbacks on the stack that it is given, and the last exit runs them.
    """

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._lock = apply, threading.Lock()
        self._entry_count, self._exit_stack = 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._apply(self._exit_stack)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._exit_stack.close()


def override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Set the attribute `name` of `owner` to `value` until `stack` closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def suppress_logger(stack: ExitStack, logger_name: str) -> None:
    """Raise the level of a logger to CRITICAL until `stack` closes."""
    logger = logging.getLogger(logger_name)
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.CRITICAL)
