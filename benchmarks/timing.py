"""Shared by the benchmarks: timers, table output, peer environments and synthetic scans."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from datetime import date, timedelta
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from agent.demo.phantom import ChestPhantom, Lesion
from agent.demo.synthetic_dicom import build_ct_series

BENCHMARK_DIRECTORY = Path(__file__).parent
PERFORMANCE_PAGE = BENCHMARK_DIRECTORY.parent / "docs" / "performance.md"
LESIONS = (
    Lesion((-88, -18, 62), 12, spicules=9),
    Lesion((-92, 38, -52), 6),
    Lesion((96, 34, 18), 16, hu=-600, core_mm=6),
)
CURRENT_CHEST = ChestPhantom(LESIONS, vessel_seed=3)
PRIOR_CHEST = ChestPhantom(LESIONS, vessel_seed=3, inflation=0.95, table_mm=(6, -4, -200))
# A rule for a node that is to receive scans and analyse none.
IGNORE_ALL_RULE = {"matches": ".*", "purpose": "ignore"}
# Each peer's interpreter, and the arguments of its `pip install` commands in order.
_PEERS = {
    "pyradiomics": (
        sys.executable,
        ["numpy versioneer setuptools wheel highdicom", "--no-build-isolation pyradiomics"],
    ),
    "pictologics": ("python3.12", ["pictologics"]),
}


def run_in_temp_directory(benchmark):
    """Yield the rows of `benchmark`, called with a temporary directory."""
    with TemporaryDirectory() as directory:
        yield from benchmark(Path(directory))


def write_table(name, header, rows):
    """Print each of `rows` as it is produced, then replace the table `name` in docs/performance.md."""
    lines = []
    for row in chain([header, ("-",) * len(header)], rows):
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    table = "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    pattern = f"<!-- {name} -->.*?<!-- end -->"
    PERFORMANCE_PAGE.write_text(
        re.sub(pattern, table, PERFORMANCE_PAGE.read_text(), count=1, flags=re.S)
    )


def time_call(function, run_count=5, warm_up=True):
    """Return the median seconds of `run_count` calls, after one untimed call if `warm_up` is set."""
    if warm_up:
        function()
    times = []
    for _ in range(run_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_alternately(time_perinode, time_peer):
    """Return each timer's best of three alternating rounds, since a shared machine's speed drifts."""
    return np.min([(time_perinode(), time_peer()) for _ in range(3)], axis=0)


def time_command(*arguments, config="", check=True, **options):
    """Return the seconds that the `perinode` command takes, including its startup."""
    command = [Path(sys.executable).with_name("perinode"), *map(str, arguments)]
    environment = os.environ | {"PERINODE_CONFIG": str(config)}
    start = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert not (check and result.returncode), (arguments, result.stdout, result.stderr)
    return time.perf_counter() - start


def measure_memory(node):
    """Return the peak memory of the largest worker, and the current memory of the process `node`."""

    def read_kilobytes(pid, field):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    children = Path(f"/proc/{node.pid}/task").glob("*/children")
    peak = max(
        read_kilobytes(pid, "VmHWM") for file in children for pid in file.read_text().split()
    )
    return [
        f"{kilobytes / 1000:,.0f} MB" for kilobytes in (peak, read_kilobytes(node.pid, "VmRSS"))
    ]


def format_duration(duration):
    """Format `duration`, which is in seconds, as ms, s or min."""
    if duration > 600:
        return f"{duration / 60:.0f} min"
    return f"{1000 * duration:.3g} ms" if duration < 0.9995 else f"{duration:.3g} s"


def format_comparison_row(name, peer, seconds, peer_seconds):
    """Return a table row with both durations and the speedup."""
    return (
        name,
        format_duration(seconds),
        f"{peer} {format_duration(peer_seconds)}",
        f"{peer_seconds / seconds:.1f}",
    )


def ensure_peer_python(name):
    """Return the interpreter of the peer `name`, creating its virtual environment if it is missing."""
    directory, (python, installs) = BENCHMARK_DIRECTORY / ".peers" / name, _PEERS[name]
    if not directory.exists():
        try:
            subprocess.run([python, "-m", "venv", directory], check=True)
            for packages in installs:
                subprocess.run(
                    [directory / "bin" / "pip", "install", "--quiet", *packages.split()], check=True
                )
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    return directory / "bin" / "python"


def run_peer_script(name, script, *arguments):
    """Run `script` from `peers/` in the environment of peer `name`, and parse its last line as JSON."""
    settings = {"PICTOLOGICS_DISABLE_WARMUP": "1", "NUMBA_NUM_THREADS": "1", "PYTHONPATH": ""}
    command = [
        ensure_peer_python(name),
        BENCHMARK_DIRECTORY / "peers" / script,
        *map(str, arguments),
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | settings).splitlines()[-1])


@cache
def make_full_scan(chest=CURRENT_CHEST, slice_count=300):
    """Return a 512 by 512 scan of the phantom `chest`."""
    return chest.scan(310 / (slice_count + 0.01), 0.7, noise=40, seed=slice_count, matrix=512)


def make_full_series(chest=CURRENT_CHEST, days_ago=0, **attributes):
    """Return the datasets of a 300-slice scan of the phantom `chest`."""
    return build_ct_series(make_full_scan(chest), date.today() - timedelta(days_ago), **attributes)
