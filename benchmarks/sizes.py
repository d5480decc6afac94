"""Scaling: each operation at its typical input size and at ten times that size."""

import itertools
import shutil
import time
from datetime import date

import numpy as np
from pydicom import uid

from agent.cohorts.images import write_image
from agent.demo.phantom import ChestPhantom, Lesion
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from agent.pipeline.offline import analyze
from agent.tabular.writer import iter_csv_chunks
from benchmarks.timing import (
    CURRENT_CHEST,
    LESIONS,
    format_duration,
    make_full_scan,
    make_full_series,
    measure_memory,
    time_call,
    time_command,
)
from cadcore.imaging.geometry import Grid, Volume
from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import save_datasets
from tests.support.factories import make_sphere
from tests.support.live_node import LiveNode
from tests.support.peers.orthanc import run_storescu

SEED_POSITION = CURRENT_CHEST.to_scan_position(LESIONS[0].position)


def _time_python_api(series, positions=(SEED_POSITION,)):
    return format_duration(
        time_call(lambda: analyze([series], series.with_name("out"), positions), 1, warm_up=False)
    )


def _time_dicom_round_trip(live_node, series, first):
    start = time.perf_counter()
    run_storescu(live_node.port, "PERINODE", series, propose="--propose-j2k-lossless")
    live_node.send(build_annotation_sr([first], [SEED_POSITION]))
    assert [nodule.source for nodule in live_node.wait_for_findings([first]).nodules].count(
        "reader"
    ) == 1
    return format_duration(time.perf_counter() - start)


def _iter_scans():
    """Yield the images of a typical scan, of one with 3,000 slices, and of the first in JPEG 2000."""
    scan = make_full_scan()
    finer = Grid(scan.grid.origin, scan.grid.steps * [[0.1], [1], [1]], (3000, 512, 512))
    yield make_full_series(PatientID="plain")
    yield build_ct_series(Volume(scan.voxels.repeat(10, 0), finer), date.today(), PatientID="long")
    images = make_full_series(PatientID="compressed")
    for image in images:
        image.compress(uid.JPEG2000Lossless)
    yield images


def benchmark_slice_counts(directory):
    """Yield analysis times and memory for 300 slices, 3,000 slices and JPEG 2000."""
    live_node, columns = LiveNode(directory), []
    _time_python_api(save_datasets(make_full_series(), directory / "first"))
    with live_node.resources, live_node.running:
        live_node.configure(pacs={"roles": ["sender", "destination"]}).start_pacs()
        node = live_node.spawn()
        live_node.wait_until_listening()
        for images in _iter_scans():
            series = save_datasets(images, directory / "series")
            columns.append(
                {
                    "`analyze` in Python": _time_python_api(series),
                    "`perinode analyze`": format_duration(
                        time_command(
                            "analyze",
                            series,
                            format_at_option(SEED_POSITION),
                            "--out",
                            directory / "out",
                        )
                    ),
                    "From the first C-STORE to results stored": _time_dicom_round_trip(
                        live_node, series, images[0]
                    ),
                }
            )
            # Peak memory covers the worker's lifetime, so it is reported for the first two scans only.
            if len(columns) <= 2:
                names = ("The worker's peak memory", "The node's memory")
                columns[-1] |= zip(names, measure_memory(node), strict=True)
            shutil.rmtree(series)
    plain, *others = columns
    for description, large in zip(
        ("300 and 3,000 slices", "plain and JPEG 2000"), others, strict=True
    ):
        for name in large:
            yield f"{name}, {description}", plain[name], large[name]


def benchmark_seeds_and_priors(directory):
    """Yield analysis times by seed count and by prior count."""
    positions = list(itertools.product((-100, -78, 78, 100), (-20, 10, 40), (-50, -25, 0, 25, 50)))[
        :50
    ]
    multinodular_series = save_datasets(
        make_full_series(ChestPhantom(tuple(Lesion(position, 7) for position in positions))),
        directory / "many",
    )
    _time_python_api(multinodular_series, positions[:1])
    yield (
        "`analyze` in Python, 5 and 50 seeds",
        *(_time_python_api(multinodular_series, positions[:n]) for n in (5, 50)),
    )

    times = []
    for years in range(11):
        series = save_datasets(make_full_series(days_ago=365 * years), directory / "history")
        if years in (1, 10):
            times.append(_time_python_api(series))
    yield "`analyze` in Python, 1 and 10 priors", *times


def _write_cohort(directory, row_count):
    """Write a cohort that repeats twenty spheres, with labels that correlate loosely with size."""
    generator = np.random.default_rng(0)
    for n in range(20):
        scan = make_sphere(5 + n / 2, seed=n)
        write_image(
            Volume((scan.voxels > -400).astype(np.uint8), scan.grid), directory / f"m{n}.nrrd"
        )
        # A false positive, since the detector is trained on its own hard negatives.
        scan.voxels[3:8, 3:10, 3:10] = 30
        write_image(scan, directory / f"{n}.nii.gz")
    lines = [
        f"n{n},p{n},{n % 20}.nii.gz,m{n % 20}.nrrd,0,0,0,{int(n % 20 + generator.normal(0, 5) > 9.5)}"
        for n in range(row_count)
    ]
    table = directory / f"{row_count}.csv"
    table.write_text("\n".join(["nodule_id,patient_id,image,mask,x,y,z,label", *lines]))
    return table


def benchmark_cohorts(directory):
    """Yield the duration of each cohort command by row count."""
    for name, counts in (
        ("features", (60, 600)),
        ("train", (60, 600)),
        ("evaluate", (60, 600)),
        ("score", (1000, 10_000)),
    ):
        yield (
            "`perinode {}`, {:,} and {:,} rows".format(name, *counts),
            *(
                format_duration(
                    time_command(
                        name, _write_cohort(directory, n), "--out", directory / f"{name}{n}"
                    )
                )
                for n in counts
            ),
        )


def benchmark_tabular_risk(directory):
    """Yield the duration of `perinode risk`. Sizes have 0.1 mm steps, so that few rows repeat."""
    generator, times = np.random.default_rng(0), []
    for count in (10_000, 100_000):
        long = generator.lognormal(1.9, 0.5, count).clip(3).round(1)
        columns = {
            "patient_id": np.arange(count) // 6,
            "round": np.arange(count) // 2 % 3,
            "exam_id": np.arange(count) // 2,
            "long_axis_mm": long,
            "short_axis_mm": (long * generator.uniform(0.6, 1, count)).round(1),
            "type": generator.choice(["solid", "part_solid", "non_solid", ""], count),
            "margin": generator.choice(["smooth", "spiculated", ""], count),
            "lobe": generator.choice(["right_upper", "left_lower"], count),
            "change": generator.choice(["baseline", "new", "stable", "growing"], count),
            "age": generator.integers(50, 80, count),
            "sex": generator.choice(["F", "M"], count),
        }
        table = directory / f"reported{count}.csv"
        table.write_text(
            "".join(iter_csv_chunks([list(columns), *zip(*columns.values(), strict=True)]))
        )
        times.append(format_duration(time_command("risk", table, "--out", directory / "risks.csv")))
    yield "`perinode risk`, 10,000 and 100,000 rows", *times


def benchmark_training(directory):
    """Yield network training times by step count. Requires the `training` extra."""
    table = _write_cohort(directory, 20)
    for name in ("train-segmenter", "train-finder"):
        yield (
            f"`perinode {name}`, 30 and 300 steps",
            *(
                format_duration(
                    time_command(name, table, "--out", directory / str(n), "--steps", n)
                )
                for n in (30, 300)
            ),
        )
