"""Thread parallelism within one study. Different studies run in different processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a network's working memory, so more would exceed a worker's memory budget.
_THREAD_COUNT = 2


def run_concurrently(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Call `first` in this thread and `second` in another, and return both results."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(second)
        return first(), future.result()


def map_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `function` to `items` in threads, and return the results in order.

    This is faster only if `function` releases the GIL, as networks and codecs do.
    """
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return list(pool.map(function, items))
