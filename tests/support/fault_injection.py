"""Replacements for `run_task`. They are outside the test modules, so that a worker imports them quickly."""

import os
import signal
import time

from agent.pipeline.analysis.task_runner import run_task

KILL_MARKER_NAME = "worker-killed"


class WorkerKilled(BaseException):
    """Raised within a task of the synchronous harness, it stands for the death of the worker."""


def run_fault_task(task, *_):
    """Kill, freeze or hang this process if `task` says so. Otherwise return its process ID."""
    if task == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif task == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif task == "hang":
        time.sleep(600)
    return os.getpid()


def kill_on_first_measurement(task, request, *arguments):
    """Kill this process in the first `measure`, after writing a marker into the data directory."""
    if task == "measure":
        marker = request.current.artifact_directory.parents[3] / KILL_MARKER_NAME
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    # Imported here, because the workers of `run_fault_task` must not load the analysis.
    import pytest

    from tests.support.caching import install_shared_caches

    with pytest.MonkeyPatch.context() as patch:
        install_shared_caches(patch)
        return run_task(task, request, *arguments)
