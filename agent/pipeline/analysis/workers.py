"""Runs analysis tasks in a warm local process or on a Dask cluster."""

import contextlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ProcessPoolExecutor
from typing import Any

from agent.config import AnalysisConfig
from agent.jobs.errors import WorkerUnavailableError
from agent.pipeline.analysis.task_runner import TaskName, run_task
from cadcore.errors import InputError

# Replacing the process periodically bounds the effect of a slow leak in a codec.
_MAX_TASKS_PER_WORKER = 600
_RESTART_TIMEOUT_SECONDS = 30


class WorkerError(Exception):
    """The task killed its worker, or hung it."""


def _exit_with_parent_process() -> None:
    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # The node decides when a worker stops, also when a signal goes to the whole group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _restart_dask_workers(client: Any, future: Any) -> None:
    """Cancel `future`, and restart the worker that runs it. Dask cannot interrupt a running task."""
    # ValueError is for a worker without a nanny, which nothing can restart.
    with contextlib.suppress(OSError, ValueError):
        addresses = [address for address, keys in client.processing().items() if future.key in keys]
        future.cancel()
        if addresses:
            client.restart_workers(addresses, _RESTART_TIMEOUT_SECONDS, raise_for_error=False)


class Worker:
    """Runs one task at a time, so that a crash or a kill affects no other study."""

    def __init__(self, settings: AnalysisConfig) -> None:
        self._settings = settings
        self._executor: Executor | None = None
        self._client: Any = None
        self._pid: int | None = None
        self._task_count = 0
        self._is_closed = False
        self._crash_errors: tuple[type[BaseException], ...] = (BrokenExecutor, CancelledError)

    def prepare(self) -> None:
        """Start the process or connect to Dask, if needed."""
        if self._is_closed:
            raise WorkerUnavailableError("the node is stopping")
        if self._task_count >= _MAX_TASKS_PER_WORKER and not self._settings.scheduler:
            self.stop()
        if self._executor is None and self._client is None:
            self._task_count = 0
            if self._settings.scheduler:
                self._client = self._connect()
            else:
                self._executor = self._spawn()

    def run(self, task: TaskName, *arguments: Any) -> Any:
        """Return the result of `task`. Raise `WorkerError` if it times out or kills the process."""
        self.prepare()
        self._task_count += 1
        client = self._client
        try:
            future = self._submit(task, arguments)
        except (BrokenExecutor, OSError, RuntimeError) as error:
            self.stop()
            raise WorkerUnavailableError(f"the worker has gone ({type(error).__name__})") from None
        try:
            return future.result(self._settings.timeout_seconds)
        except TimeoutError:
            if client is not None:
                _restart_dask_workers(client, future)
            self.stop()
            raise WorkerError(
                f"the analysis took over {self._settings.timeout_seconds:g} s"
            ) from None
        except self._crash_errors:
            self.stop()
            if self._is_closed:
                raise WorkerUnavailableError("the node is stopping") from None
            raise WorkerError("the analysis killed its worker") from None

    def _submit(self, task: TaskName, arguments: tuple[Any, ...]) -> Any:
        """Return the future of `task`, from the local executor or from Dask."""
        executor, client = self._executor, self._client
        if executor is not None:
            return executor.submit(run_task, task, *arguments)
        if client is None:
            raise WorkerUnavailableError("the node is stopping")
        if not client.nthreads():
            raise WorkerUnavailableError("the Dask scheduler has no workers")
        return client.submit(run_task, task, *arguments, pure=False)

    def close(self) -> None:
        """Stop, and refuse any further task."""
        self._is_closed = True
        self.stop()

    def stop(self) -> None:
        """Kill the process, or disconnect from Dask. The next task starts a new one."""
        executor, client, pid = self._executor, self._client, self._pid
        self._executor = self._client = self._pid = None
        if pid is not None:
            for child in multiprocessing.active_children():
                if child.pid == pid:
                    child.kill()
        if executor is not None:
            # A killed process is gone at once, and only then are its semaphores freed.
            executor.shutdown(wait=pid is not None)
        if client is not None:
            with contextlib.suppress(OSError, TimeoutError):
                client.close(timeout=2)

    def _spawn(self) -> Executor:
        context = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(1, context, initializer=_exit_with_parent_process)
        try:
            self._pid = executor.submit(os.getpid).result()
            executor.submit(run_task, "warm_up", self._settings.model).result()
        except BrokenExecutor:
            raise WorkerUnavailableError("a worker died as it started") from None
        return executor

    def _connect(self) -> Any:
        try:
            from distributed import Client, KilledWorker, Security
        except ModuleNotFoundError:
            raise InputError("analysis.scheduler needs the `dask` extra") from None
        self._crash_errors = (CancelledError, KilledWorker)
        security = None
        if tls := self._settings.scheduler_tls:
            security = Security(
                require_encryption=True,
                tls_ca_file=str(tls.authority),
                tls_client_cert=str(tls.certificate),
                tls_client_key=str(tls.key),
            )
        try:
            return Client(
                self._settings.scheduler, timeout=5, security=security, set_as_default=False
            )
        except OSError:
            raise WorkerUnavailableError("the Dask scheduler does not answer") from None
