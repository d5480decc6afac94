"""Accuracy of coverage, lobes, seed rejection and change on whole real scans.

    python -m benchmarks.chest SCANS [coverage lobes vessels kernels changes] [--crops COHORT.csv]

SCANS holds a directory for each DICOM series, tables of readers' nodules named `*nodules.csv`, and
lobe maps named `<series>-lobes.nrrd` with labels 4 to 8. `changes` pastes nodules from COHORT.
Each check yields the name of a statistic and whether one trial counts towards it.
"""

import argparse
import csv
import time
import zlib
from collections import Counter
from datetime import datetime
from pathlib import Path

import numpy as np
from scipy import ndimage

from agent.cohorts.images import load_image
from agent.cohorts.table import read_cohort
from cadcore.analysis.scan import Scan, match_sharpness
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.anatomy.lobes import LOBE_LABELS, locate_nodule
from cadcore.api import analyze_prepared_scan
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume, as_point
from cadcore.models import load_models
from cadcore.seeds import PointSeed
from cadcore.training.nodule_classifier.vessels import sample_lung_vessel_points
from cadcore.training.segmenter.cohort import get_held_out_mask
from tests.support.scan_transforms import (
    NODULE_CHANGES,
    find_clear_positions,
    paste_changing_nodules,
    simulate_kernel,
    truncate_lungs,
)

# The nodule classifier was trained on vessels from these series.
TRAINED_ON = (
    "LIDC-IDRI-0005",
    "LIDC-IDRI-0007",
    "LIDC-IDRI-0008",
    "LIDC-IDRI-0009",
    "LIDC-IDRI-1011",
    "CPTAC",
    "LCTSC",
    "TCGA",
)


class BenchmarkSeries:
    """One real series, with its anatomy and its readers' nodules."""

    def __init__(self, directory, crops):
        self.directory, self.name, self.crops = directory, directory.name, crops
        scan = load_image(directory)
        self.scan = Volume(scan.voxels[:], scan.grid)
        start = time.perf_counter()
        self.anatomy = segment_chest(self.scan)
        self.seconds = time.perf_counter() - start
        self.generator = np.random.default_rng(zlib.crc32(self.name.encode()))
        self.nodules = [
            (*(float(row[axis]) for axis in "xyz"), float(row["reader_diameter_mm"]))
            for table in directory.parent.glob("*nodules.csv")
            for row in csv.DictReader(table.read_text().splitlines())
            if row["image"] == self.name
        ]

    def make_scan(self, scan=None, year=2020, points=()):
        """Return `scan`, or this series, as an examination in `year` with seeds at `points`."""
        anatomy = self.anatomy if scan is None else segment_chest(scan)
        seeds = [PointSeed(position=as_point(point)) for point in points]
        return Scan(
            str(year),
            datetime(year, 1, 1),
            str(year),
            anatomy,
            [scan or self.scan],
            load_models(),
            seeds=seeds,
        )


def check_coverage(series):
    """Check that complete scans count as covered, and truncated copies do not."""
    yield "Complete scans said to be covered", series.anatomy.is_covered
    yield (
        "Not covered when cut 20 mm below the apex",
        not segment_chest(truncate_lungs(series.scan, series.anatomy, apex_mm=20)).is_covered,
    )
    yield (
        "Not covered when cut 50 mm above the lowest point",
        not segment_chest(truncate_lungs(series.scan, series.anatomy, base_mm=50)).is_covered,
    )


def check_lobes(series):
    """Compare the lobe at random positions with the reference lobe map."""
    if not (path := series.directory.with_name(f"{series.name}-lobes.nrrd")).exists():
        return
    truth = load_image(path)
    labels = np.where((truth.voxels >= 4) & (truth.voxels <= 8), truth.voxels - 3, 0)
    is_far_from_fissure = np.zeros(labels.shape, bool)
    for lung in ((1, 2, 3), (4, 5)):
        for label in lung:
            other_lobes = np.isin(
                labels, [other_label for other_label in lung if other_label != label]
            )
            is_far_from_fissure |= (labels == label) & (
                ndimage.distance_transform_edt(~other_lobes, truth.grid.spacing) >= 5
            )
    for index in series.generator.choice(np.argwhere(is_far_from_fissure), 2000):
        location = locate_nodule(series.anatomy, truth.grid.to_position(index))
        is_correct = LOBE_LABELS[location.lobe] == labels[tuple(index)]
        yield f"Correct lobe, 5 mm or more from a fissure: {series.name}", is_correct
        if not is_correct:
            yield (
                "Wrong lobes that were called estimated, or given with the other",
                location.lobe_estimated or bool(location.other_lobe),
            )


def check_vessels(series):
    """Check that seeds on vessels are rejected."""
    if series.name.startswith(TRAINED_ON):
        return
    lung, current = (
        Volume(series.anatomy.lung_fields.voxels > 0, series.anatomy.lung_fields.grid),
        series.make_scan(),
    )
    points = sample_lung_vessel_points(
        series.scan, lung, np.reshape(series.nodules, (-1, 4)), 50, series.generator
    )
    contrast = "with" if series.anatomy.blood_hu > 110 else "without"
    for result in current.measure_seeds([PointSeed(position=as_point(point)) for point in points]):
        is_accepted = not isinstance(result, InputError)
        yield f"Vessel points taken for nodules, {contrast} contrast", is_accepted
        yield (
            "Vessel points called calcified",
            is_accepted and result.measurement.calcification != "none",
        )
        if not is_accepted:
            yield (
                "Rejected vessel points that were named a vessel",
                result.reason.values.get("structure") == "vessel",
            )


def check_kernels(series):
    """Check that another kernel and more noise cause no growth and no change of type."""
    points = [nodule[:3] for nodule in series.nodules]
    if not points:
        return
    for sharpening in (-0.9, 1.5):
        copy = series.make_scan(
            simulate_kernel(series.scan, sharpening, 50, series.generator), 2021
        )
        prior = series.make_scan(points=points)
        baseline_nodules = analyze_prepared_scan(prior, []).nodules
        match_sharpness([prior, copy])
        for nodule in analyze_prepared_scan(copy, [prior]).nodules:
            baseline = min(
                baseline_nodules,
                key=lambda n: np.linalg.norm(np.subtract(n.position_mm, nodule.position_mm)),
            )
            is_unchanged = nodule.change != "growing" and nodule.type == baseline.type
            yield "No growth and the same type, with another kernel and more noise", is_unchanged
            yield "Called stable, with another kernel and more noise", nodule.change == "stable"


def check_changes(series):
    """Paste solid nodules of held-out patients into this lung, change them, and check the result."""
    if not (series.crops and series.nodules):
        return
    positions = find_clear_positions(
        series.scan, series.anatomy, len(NODULE_CHANGES), series.generator
    )
    cases = [
        series.crops[n] for n in series.generator.choice(len(series.crops), len(positions), False)
    ]
    sources = [
        (load_image(case.image), Volume((mask := load_image(case.mask)).voxels > 0, mask.grid))
        for case in cases
    ]
    before, after = paste_changing_nodules(series.scan, positions, sources, series.generator)
    prior, current = series.make_scan(before, points=positions), series.make_scan(after, 2021)
    match_sharpness([prior, current])
    nodules = analyze_prepared_scan(current, [prior]).nodules
    for position, (name, expected) in zip(positions, NODULE_CHANGES.items(), strict=True):
        nearby = [n for n in nodules if np.linalg.norm(n.position_mm - position) < 18]
        yield (
            f"A real nodule that {name} is `{expected.change}`",
            [n.change for n in nearby] == [expected.change],
        )


def main():
    """Run the selected checks on every series, and print a Markdown table."""
    checks = {
        "coverage": check_coverage,
        "lobes": check_lobes,
        "vessels": check_vessels,
        "kernels": check_kernels,
        "changes": check_changes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--crops", type=Path)
    options = parser.parse_args()
    cases = read_cohort(options.crops)[0] if options.crops else []
    crops = [
        case
        for case, is_held_out in zip(cases, get_held_out_mask(cases), strict=True)
        if is_held_out
        and case.has_enough_readers
        and min(case.ratings["texture"]) >= 4
        and not case.calcified
        and 6 <= case.reader_diameter_mm <= 12
    ]
    hits, totals, seconds = Counter(), Counter(), []
    for directory in sorted(path for path in options.scans.iterdir() if path.is_dir()):
        series = BenchmarkSeries(directory, crops)
        seconds.append(series.seconds)
        results = Counter(result for name in options.checks for result in checks[name](series))
        for (name, hit), count in results.items():
            hits[name] += count if hit else 0
            totals[name] += count
            print(f"{series.name}: {name}: {count} {'yes' if hit else 'no'}", flush=True)
    print("| | Count | Percent |\n| - | - | - |")
    for name in sorted(totals):
        print(f"| {name} | {hits[name]:,} of {totals[name]:,} | {hits[name] / totals[name]:.1%} |")
    print(
        f"Chest segmentation took {np.median(seconds):.1f} s at the median, "
        f"and {max(seconds[1:] or seconds):.1f} s at most."
    )


if __name__ == "__main__":
    main()
