"""Caches each stage's result under its inputs and the code version. It may be cleared at any time."""

import contextlib
import hashlib
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

from cadcore.base_model import FrozenModel

R = TypeVar("R", bound=FrozenModel)


@cache
def get_code_version() -> str:
    """Return a digest of the source of `cadcore`, so that no version is incremented by hand."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class StageCache:
    """Stage results as JSON, by key."""

    entries: MutableMapping[str, str] = field(default_factory=dict)

    def get_or_compute(self, result_type: type[R], compute: Callable[[], R], *inputs: object) -> R:
        """Return the cached result for `inputs`, or call `compute` and cache its result."""
        digest = hashlib.sha256(f"{get_code_version()} {inputs}".encode()).hexdigest()[:24]
        key = f"{result_type.__name__.lower()}-{digest}"
        # The cache is not synced, and each decoder raises its own exception for a damaged entry.
        with contextlib.suppress(Exception):
            return result_type.model_validate_json(self.entries[key])
        result = compute()
        with contextlib.suppress(OSError):
            self.entries[key] = result.model_dump_json()
        return result
