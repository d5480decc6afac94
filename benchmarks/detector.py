"""The detector on whole real scans: cross-validated on annotated scans, and as shipped on others.

    python -m benchmarks.detector SCANS FOLD... [--card CARD] [--images DIRECTORY]

SCANS has a directory for each series, and a nodules.csv for the annotated ones. Each FOLD is the
output of `perinode train-finder --leave-out`, and each annotated patient must be held out of one.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image, ImageDraw
from skimage.measure import points_in_poly

from agent.cohorts.images import load_image
from agent.cohorts.patient_lists import PatientList
from agent.cohorts.table import read_cohort
from agent.dicom.directory_reader import read_headers
from agent.dicom.pixels import open_volume
from agent.dicom.series_selection import partition_study_objects, rank_stacks
from cadcore.analysis.nodule_measurement import MeasurementSettings, segment_seed
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.detection.detector import DETECTOR_FILES
from cadcore.detection.postprocessing import (
    SCORE_THRESHOLDS,
    segment_candidates,
    select_reported_detections,
)
from cadcore.imaging.geometry import Grid, Volume
from cadcore.imaging.sharpness import compute_matching_blurs
from cadcore.models import load_models
from cadcore.training.evaluation.detection import (
    DetectionEvaluator,
    compute_operating_point,
    find_threshold,
)
from cadcore.training.evaluation.report import write_card_section
from cadcore.training.evaluation.tables import ReportTable
from cadcore.training.folds import hash_patient_id

_FALSE_POSITIVES_PER_SCAN = (0.25, 0.5, 1, 2, 4)


def _format_row(name, results, thresholds):
    sensitivity, false_positive_rate = compute_operating_point(results, thresholds)
    return (
        name,
        f"{sensitivity.value:.0%} ({sensitivity.low:.0%} to {sensitivity.high:.0%})",
        "{:.1f} ({:.1f} to {:.1f})".format(*false_positive_rate),
    )


def evaluate_folds(cases, folds, image_directory):
    """Return the FROC table and the operating-point table, each scan scored by the fold that omits it."""
    results, scan_folds = [], []
    for image in sorted({case.image for case in cases}):
        scan_cases = [case for case in cases if case.image == image]
        fold = next(
            item
            for item in folds
            if hash_patient_id(scan_cases[0].patient_id)
            not in PatientList(load_models(item).detector_patients)
        )
        results.append(result := DetectionEvaluator(load_image, fold)(scan_cases))
        scan_folds.append(fold)
        print(
            image.name,
            [round(item.score, 3) for item in result.ground_truth],
            [round(item.score, 3) for item in result.false_positives],
            flush=True,
        )
        false_positives = [
            item for item in result.false_positives if item.score >= SCORE_THRESHOLDS["sensitive"]
        ]
        save_montage(
            load_image(image),
            false_positives,
            image_directory and image_directory / f"false-{image.name}.png",
        )
    other_results = {
        fold: [r for r, f in zip(results, scan_folds, strict=True) if f != fold] for fold in folds
    }
    header, nodule_count = (
        ("Sensitivity", "False positives per scan"),
        sum(len(item.ground_truth) for item in results),
    )
    shared_networks = (
        "The segmenter, from which the candidate classifier starts, and the nodule classifier"
    )
    if not all((fold / DETECTOR_FILES.candidate_generator).exists() for fold in folds):
        shared_networks = (
            "Each fold has its own candidate classifier. "
            "The other networks, including the candidate generator and the mass detector,"
        )
    curve = [
        _format_row(rate, results, [find_threshold(other_results[f], rate) for f in scan_folds])
        for rate in _FALSE_POSITIVES_PER_SCAN
    ]
    points = [
        _format_row(f"`{name}`", results, [threshold] * len(results))
        for name, threshold in SCORE_THRESHOLDS.items()
    ]
    return [
        ReportTable(
            "FROC",
            ("Target false positives", *header),
            curve,
            f"{nodule_count} nodules of 5 mm or more with three or more readers, on {len(results)} LIDC-IDRI scans of "
            f"{len({item.patient_id for item in results})} patients, in {len(folds)} folds by patient. "
            "Each threshold is set on the other folds' scans. "
            "A detection on any reader's nodule is not a false positive. "
            f"{shared_networks} were not refitted, and had seen some or all of these patients. "
            "The score's weights were not chosen inside the folds.",
        ),
        ReportTable(
            "Operating points",
            ("", *header),
            points,
            "The same folds at the shipped thresholds. Those were chosen on these scans, so the figures flatter them.",
        ),
    ]


def read_tumour_contours(directory):
    """Yield the name and the contour points of each gross tumour volume in the RTSTRUCT files."""
    for path in directory.rglob("*"):
        dataset = (
            pydicom.dcmread(path, force=True, stop_before_pixels=True) if path.is_file() else {}
        )
        names = {
            item.ROINumber: item.ROIName for item in dataset.get("StructureSetROISequence", ())
        }
        for roi in dataset.get("ROIContourSequence", ()):
            if "gtv" in (name := names[roi.ReferencedROINumber]).lower():
                yield (
                    name,
                    np.concatenate(
                        [np.reshape(item.ContourData, (-1, 3)) for item in roi.ContourSequence]
                    ),
                )


def _is_inside_contours(position, contours):
    nearest = contours[np.abs(contours[:, 2] - position[2]).argmin(), 2]
    on_slice = contours[contours[:, 2] == nearest, :2]
    return abs(nearest - position[2]) <= 3 and points_in_poly([position[:2]], on_slice)[0]


def load_best_series(directory):
    """Load the series that the node would select, which may have a gap outside the lungs."""
    return open_volume(rank_stacks(partition_study_objects(read_headers([directory])))[0][0])


def evaluate_unread_series(directory, image_directory):
    """Run the shipped detector on a series, and print which contoured tumours it detects."""
    scan, models = load_best_series(directory), load_models()
    anatomy = segment_chest(scan := Volume(scan.voxels[:], scan.grid))
    settings = MeasurementSettings(
        models, (), anatomy, compute_matching_blurs([anatomy.sharpness])[0]
    )
    start = time.perf_counter()
    result = models.detector.detect(scan, anatomy.aerated_lung)
    duration = time.perf_counter() - start
    detections = segment_candidates(
        result, partial(segment_seed, scan, settings=settings), SCORE_THRESHOLDS["balanced"]
    )
    reported = select_reported_detections(detections)
    tiles = [
        (
            detection.score,
            detection.seed.position,
            detection.segmentation.measurement.mean_diameter_mm,
        )
        for detection in reported
    ]
    print(
        f"{directory.name}: detected in {duration:.1f} s; {len(detections)} detections;",
        [(round(s, 3), mm) for s, _, mm in tiles],
        flush=True,
    )
    missed = []
    for name, points in read_tumour_contours(directory):
        centre, size = points.mean(axis=0), np.ptp(points, axis=0).max()
        is_found = any(
            _is_inside_contours(detection.seed.position, points) for detection in reported
        )
        print(
            f"  {name}, {size:.0f} mm, {anatomy.compute_distance(centre):.0f} mm from the lung:",
            "found" if is_found else "missed",
        )
        if not is_found:
            missed.append((0, centre, size))
    save_montage(
        scan, [*tiles, *missed], image_directory and image_directory / f"{directory.name}.png"
    )


def save_montage(scan, tiles, path):
    """Save an axial and a coronal image of each (score, position, size) in `tiles` to `path`."""
    if not (tiles and path):
        return
    montage = Image.new("L", (160 * len(tiles), 320))
    for column, (score, position, size) in enumerate(tiles):
        for row, shape in enumerate(((1, 160, 160), (160, 1, 160))):
            hu = scan.resample(Grid.from_centre(position, max(70, 3 * size) / 160, shape)).squeeze()
            grey = np.clip((hu[::-1] if row else hu) + 1200, 0, 1500) * (255 / 1500)
            montage.paste(Image.fromarray(grey.astype(np.uint8)), (160 * column, 160 * row))
        ImageDraw.Draw(montage).text(
            (160 * column + 2, 2),
            f"{path.stem[-10:]} {score:.2f} {size:.0f}mm",
            255,
            stroke_width=1,
            stroke_fill=0,
        )
    path.parent.mkdir(exist_ok=True)
    montage.save(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("folds", type=Path, nargs="*")
    parser.add_argument("--card", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument(
        "--unread", nargs="*", default=(), help="series to run the shipped detector on"
    )
    options = parser.parse_args()
    if options.folds:
        tables = evaluate_folds(
            read_cohort(options.scans / "nodules.csv")[0], options.folds, options.images
        )
        print(*(parts := [table.to_markdown() for table in tables]), sep="\n\n")
        if options.card:
            write_card_section(options.card, "The detector on whole scans", parts)
    for name in options.unread:
        evaluate_unread_series(options.scans / name, options.images)
