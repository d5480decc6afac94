"""The decorator for just-in-time compilation with numba."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def jit_compile(function: F) -> F:
    """Compile `function` with a disk cache and without the GIL. Sums may be reassociated."""
    jit = partial(numba.njit, nogil=True, fastmath={"reassoc"}, error_model="numpy")
    try:
        return cast(F, jit(function, cache=True))
    except RuntimeError:
        # No cache directory is writable, as in many containers.
        return cast(F, jit(function))
