"""Matching and growth on pairs made from real series by a known deformation.

    python -m benchmarks.matching SERIES_DIRECTORY [--copies N]

The directory holds DICOM series and a `nodules.csv` of readers' nodules. Each copy of a series is
translated, rotated, deformed by breathing, given new noise and sometimes thicker slices, and is
then the prior of the original. In a copy, a nodule is unchanged, half its volume (so that it has
doubled), or removed.
"""

import argparse
import csv
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from agent.cohorts.images import load_image
from cadcore.analysis.scan import Scan, match_sharpness
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.api import analyze_prepared_scan
from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid, Volume
from cadcore.models import load_models
from cadcore.seeds import PointSeed

CHANGE_PROBABILITIES = {"unchanged": 0.6, "doubled": 0.2, "removed": 0.2}


class Deformation:
    """A random map from positions in the copy to positions in the original."""

    def __init__(self, anatomy, generator):
        points = anatomy.aerated_lung.get_foreground_positions()
        self.centre, self.top, self.height = (
            points.mean(axis=0),
            points[:, 2].max(),
            np.ptp(points[:, 2]),
        )
        self.rotation = Rotation.from_rotvec(generator.uniform(-5, 5, 3), degrees=True).as_matrix()
        self.shift = generator.uniform(-1, 1, 3) * (30, 30, 300)
        self.breathing_mm = generator.uniform(-15, 15)
        self.phase = generator.uniform(0, 2 * np.pi, 3)

    def __call__(self, points):
        rigid = (points - self.shift - self.centre) @ self.rotation + self.centre
        depth = np.clip((self.top - rigid[..., 2:]) / self.height, 0, 1.1)
        ripple = 1.5 * np.sin(rigid[..., [2, 0, 1]] / 45 + self.phase)
        return rigid + self.breathing_mm * depth**1.5 * np.array([0, 0.2, 1]) + ripple

    def invert(self, point):
        """Return the position in the copy that maps to `point`, by fixed-point iteration."""
        estimate = point + self.shift
        for _ in range(30):
            estimate = estimate + (point - self(estimate))
        return estimate


def apply_nodule_changes(scan, nodules, true_changes, generator):
    """Return a copy of `scan` in which each of `nodules` is unchanged, halved in volume or removed."""
    voxels = np.maximum(scan.voxels[:], -1024).astype(np.float32)
    for nodule, true_change in zip(nodules, true_changes, strict=True):
        centre, radius = (
            np.array(nodule.measurement.position_mm),
            nodule.measurement.long_axis_mm / 2,
        )
        crop = Volume(voxels, scan.grid).crop_around(centre, 2 * radius + 10)
        offsets = crop.grid.compute_positions() - centre
        if true_change == "doubled":
            inner = radius / 2 ** (1 / 3) + 1
            magnification = 1 + (2 ** (1 / 3) - 1) * np.clip(
                1 - (np.linalg.norm(offsets, axis=-1) - inner) / (radius + 6), 0, 1
            )
            index = np.moveaxis(
                crop.grid.to_index(centre + offsets * magnification[..., None]), -1, 0
            )
            crop.voxels[...] = ndimage.map_coordinates(
                crop.voxels.copy(), index, order=1, mode="nearest"
            )
        elif true_change == "removed":
            mask = nodule.mask.resample_mask(crop.grid)
            removed = ndimage.distance_transform_edt(~mask, crop.grid.spacing) <= max(
                2, crop.grid.spacing[0]
            )
            if nodule.measurement.pleural_contact > 0.05:
                removed &= ~ndimage.binary_opening((crop.voxels > -400) & ~mask, np.ones((1, 7, 7)))
            lung = np.median(crop.voxels[crop.voxels < -600])
            crop.voxels[removed] = lung + generator.normal(0, 15, removed.sum())
    return Volume(voxels, scan.grid)


def simulate_rescan(scan, deformation, generator):
    """Return `scan` resampled through `deformation`, with new noise and a random slice spacing."""
    slice_mm = generator.choice([scan.grid.spacing[0], scan.grid.spacing[0], 4.0, 5.0])
    blur = np.sqrt(max(slice_mm**2 - scan.grid.spacing[0] ** 2, 0) / 12) / scan.grid.spacing[0]
    source = ndimage.gaussian_filter1d(scan.voxels, blur, axis=0) if blur else scan.voxels
    count = int(scan.grid.shape[0] * scan.grid.spacing[0] / slice_mm) + 8
    grid = Grid.from_centre(
        scan.grid.centre + deformation.shift, (slice_mm, *scan.grid.spacing[1:]), (count, 512, 512)
    )
    coarse = np.moveaxis(np.indices((count, 65, 65)), 0, -1) * (1, 8, 8)
    index = scan.grid.to_index(deformation(grid.to_position(coarse))).astype(np.float32)
    upsampling = ndimage.map_coordinates(
        np.eye(65, dtype=np.float32),
        np.meshgrid(np.arange(512) / 8, np.arange(65), indexing="ij"),
        order=1,
    )
    voxels, noise = np.empty(grid.shape, np.int16), generator.uniform(10, 40)
    for slice_index in range(count):
        coordinates = upsampling @ np.moveaxis(index[slice_index], -1, 0) @ upsampling.T
        plane = ndimage.map_coordinates(source, coordinates, order=1, mode="nearest")
        voxels[slice_index] = plane + noise * generator.standard_normal(plane.shape, np.float32)
    return Volume(voxels, grid)


def run_trials(directory, copies, seed):
    """Yield the true and the reported change of each nodule in each copy, with the match error in mm."""
    models = load_models()
    with (directory / "nodules.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    for series_index, name in enumerate(sorted({row["image"] for row in rows})):
        scan = load_image(directory / name)
        current = Scan("current", datetime(2020, 1, 1), name, segment_chest(scan), [scan], models)
        seeds, nodules = [], []
        for row in (row for row in rows if row["image"] == name):
            nodule_seed = PointSeed(position=tuple(float(row[axis]) for axis in "xyz"))
            try:
                nodules.append(current.measure_seed(nodule_seed))
                seeds.append(nodule_seed)
            except InputError as error:
                print(f"{row['nodule_id']} is left out: {error}")
        current.seeds = seeds
        for copy in range(copies if len(seeds) > 1 else 2):
            generator = np.random.default_rng([seed, series_index, copy])
            true_changes = generator.choice(
                list(CHANGE_PROBABILITIES), len(nodules), p=list(CHANGE_PROBABILITIES.values())
            )
            deformation = Deformation(current.anatomy, generator)
            prior_volume = simulate_rescan(
                apply_nodule_changes(scan, nodules, true_changes, generator), deformation, generator
            )
            start = time.perf_counter()
            prior = Scan(
                "prior",
                datetime(2019, 7, 1),
                f"{name} {copy}",
                segment_chest(prior_volume),
                [prior_volume],
                models,
            )
            match_sharpness([current, prior])
            findings = analyze_prepared_scan(current, [prior])
            seconds = time.perf_counter() - start
            for nodule, true_change in zip(nodules, true_changes, strict=True):
                size = nodule.measurement
                result = min(
                    findings.nodules,
                    key=lambda n: np.linalg.norm(np.subtract(n.position_mm, size.position_mm)),
                )
                prior_timepoint = result.history[0]
                error = np.linalg.norm(
                    deformation.invert(np.array(size.position_mm)) - prior_timepoint.position_mm
                )
                yield (
                    true_change,
                    size,
                    result.change,
                    prior_timepoint,
                    error,
                    prior_volume.grid.spacing[0],
                    seconds,
                )


def main():
    """Run the trials, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--copies", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    hits, totals = Counter(), Counter()

    def record_trial(name, hit):
        hits[name] += bool(hit)
        totals[name] += 1

    for true_change, size, change, prior_timepoint, error, slice_mm, _ in run_trials(
        options.directory, options.copies, options.seed
    ):
        present, is_correct = (
            prior_timepoint.presence == "present",
            error <= max(3, size.mean_diameter_mm / 2),
        )
        if true_change == "removed":
            record_trial("Removed nodules given a match", present)
            record_trial("Removed nodules called `new`", change == "new")
        else:
            record_trial("Matched", present and is_correct)
            record_trial(
                f"Matched, prior slices {'over' if slice_mm > 3 else 'up to'} 3 mm",
                present and is_correct,
            )
            record_trial("Given a wrong match", present and not is_correct)
            record_trial("Wrongly called `new`", change == "new")
        if true_change == "unchanged":
            record_trial("Unchanged nodules called `growing`", change == "growing")
        if true_change == "doubled" and size.mean_diameter_mm >= 6:
            record_trial("Doubled volume recognised, from 6 mm", change == "growing")
        if (
            options.verbose
            and change
            != {"unchanged": "stable", "doubled": "growing", "removed": "new"}[true_change]
        ):
            print(
                true_change,
                size.position_mm,
                size.mean_diameter_mm,
                change,
                prior_timepoint.presence,
                prior_timepoint.match_confidence,
                f"{error:.1f} mm",
                slice_mm,
                size.volume_mm3,
                prior_timepoint.measurement and prior_timepoint.measurement.volume_mm3,
                prior_timepoint.reason and prior_timepoint.reason.code,
                flush=True,
            )
    print("| | Pairs | Percent |\n| - | - | - |")
    for name in sorted(totals):
        print(f"| {name} | {hits[name]} of {totals[name]} | {hits[name] / totals[name]:.1%} |")


if __name__ == "__main__":
    main()
