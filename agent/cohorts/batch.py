"""Maps a function over many rows in parallel. An invalid row is recorded and does not stop the rest."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from agent.reporting.text.reason_messages import format_input_error
from cadcore.errors import InputError
from cadcore.training.cases import Case

T = TypeVar("T")
R = TypeVar("R")
# Starting a process costs as much as this many nodules.
_MIN_ROWS_PER_PROCESS = 15


def _call_or_return_error(function: Callable[[T], R], item: T) -> R | InputError:
    try:
        return function(item)
    except InputError as error:
        return InputError(format_input_error(error))
    except OSError as error:
        return InputError(f"{error.filename}: {error.strerror}")


@dataclass
class BatchRunner:
    """A process pool with a progress bar. `errors` maps a nodule ID to its error message."""

    worker_count: int | None = None
    errors: dict[str, str] = field(default_factory=dict)

    def map(
        self, function: Callable[[T], R], items: Sequence[T], label: str, is_expensive: bool = False
    ) -> Iterator[R | InputError]:
        """Yield the result or the InputError of each item, in order.

        With `is_expensive`, one item is enough to justify a process.
        """
        process_count = min(
            self.worker_count or os.cpu_count() or 1,
            len(items) // (1 if is_expensive else _MIN_ROWS_PER_PROCESS),
        )
        console = Console(stderr=True)
        with ExitStack() as stack:
            stack.enter_context(threadpool_limits(1))
            results: Iterator[R | InputError] = map(partial(_call_or_return_error, function), items)
            if process_count > 1:
                context = multiprocessing.get_context("spawn")
                pool = ProcessPoolExecutor(
                    process_count, context, initializer=threadpool_limits, initargs=(1,)
                )
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(
                    partial(_call_or_return_error, function),
                    items,
                    chunksize=1 if is_expensive else 4,
                )
            yield from track(
                results,
                label,
                len(items),
                console=console,
                transient=True,
                disable=not console.is_terminal,
            )

    def map_cases(
        self, function: Callable[[Case], R], cases: Sequence[Case], label: str
    ) -> Iterator[R]:
        """Yield the result of each case that succeeds, and record the others in `errors`."""
        for result, case in zip(self.map(function, cases, label), cases, strict=True):
            if isinstance(result, InputError):
                self.errors[case.nodule_id] = str(result)
            else:
                yield result
