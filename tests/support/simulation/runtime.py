"""Replaces time, randomness, threads and disk syncs, so that a run depends on its seed alone."""

import os
import random
import secrets
import uuid
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from datetime import datetime, time

import pytest

from agent.db import database as db_database
from agent.runtime import clock
from agent.storage.file_store import FileStore
from cadcore import parallel
from tests.support.environment import TODAY

FREE_DISK_BYTES = 100 * 10**9
# Each reading of the clock advances it by this, so that consecutive events are ordered.
TICK_SECONDS = 1e-5


class SimulatedTime(clock.TimeSource):
    """Starts at noon on `day`. Sleeping and waiting advance it, and take no real time."""

    def __init__(self, day=TODAY):
        self._start_time = datetime.combine(day, time(12)).timestamp()
        self.elapsed_seconds = 0.0

    def get_time(self):
        self.elapsed_seconds += TICK_SECONDS
        return self._start_time + self.elapsed_seconds

    def get_monotonic_time(self):
        return 1e6 + self.elapsed_seconds

    def sleep(self, seconds):
        self.elapsed_seconds += seconds

    def wait(self, event, timeout_seconds):
        if not event.is_set():
            self.sleep(timeout_seconds)
        return event.is_set()


class InlineExecutor(Executor):
    """Runs each call as it is submitted. It takes the arguments of `ThreadPoolExecutor`."""

    def __init__(self, *_):
        pass

    def submit(self, function, /, *arguments, **keywords):
        future = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def seed_identifiers(seed):
    """Draw UIDs, batch IDs and tokens from `seed`."""
    generator = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(bytes=generator.randbytes(16), version=4))
        patch.setattr(secrets, "token_bytes", lambda count=None: generator.randbytes(count or 32))
        yield


@contextmanager
def simulate_runtime(seed, day=TODAY):
    """Yield the `SimulatedTime` that the product's clock reads meanwhile."""
    configure_sqlite = db_database._configure_sqlite

    def configure_sqlite_without_sync(connection, record):
        configure_sqlite(connection, record)
        connection.execute("PRAGMA synchronous=OFF")

    with seed_identifiers(seed), pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "ThreadPoolExecutor", InlineExecutor)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(os, "sync", lambda: None)
        patch.setattr(db_database, "_configure_sqlite", configure_sqlite_without_sync)
        patch.setattr(FileStore, "get_free_bytes", lambda _: FREE_DISK_BYTES)
        clock.set_source(simulated_time := SimulatedTime(day))
        try:
            yield simulated_time
        finally:
            clock.set_source(clock.TimeSource())
