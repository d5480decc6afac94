"""The checkout, the real data and the external programs that tests use."""

import os
import shutil
import time
from datetime import date, timedelta
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASES = ROOT / "tests" / "data" / "releases"
SHARED = Path(os.environ.get("PERINODE_SHARED", ROOT.parent / "shared")) / "data"
TODAY = date.today()


def find_program(name, package):
    """Return the path of `name`, or skip the test and name the `package` that provides it."""
    # pynetdicom installs commands with DCMTK's names.
    directories = [
        directory
        for directory in os.get_exec_path()
        if package != "DCMTK" or not Path(directory, "qrscp").exists()
    ]
    path = shutil.which(name, path=os.pathsep.join([*directories, "/usr/sbin"]))
    if path is None:
        pytest.skip(f"needs {package}")
    return path


def format_days_ago(day_count):
    return str(TODAY - timedelta(day_count))


def wait_until(condition, timeout_seconds=240):
    """Poll `condition` in real time, and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result
