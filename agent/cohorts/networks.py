"""Trains the segmenter, the nodule classifier and the detector on a cohort with masks."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from agent.cohorts.batch import BatchRunner
from agent.cohorts.images import load_image
from agent.cohorts.patient_lists import encode_patient_list
from agent.cohorts.table import read_cohort
from agent.cohorts.training import require_training_extra
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.detection.detector import DETECTOR_FILES
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.models import (
    DETECTOR_PATIENTS_FILE,
    NODULE_CLASSIFIER_FILE,
    REPEATABILITY_FILE,
    SEGMENTER_FILE,
    SEGMENTER_PATIENTS_FILE,
    Models,
)
from cadcore.training.cases import Case
from cadcore.training.folds import hash_patient_id
from cadcore.training.segmenter.cohort import load_segmented_case, select_training_cases
from cadcore.training.segmenter.repeatability import RepeatabilityEvaluator, summarize_repeats

_DEFAULT_DIAMETER_MM = 30.0


def train_segmenter(
    cohort_path: Path,
    output_directory: Path,
    steps: int,
    seed: int,
    report_progress: Callable[[int, float], None],
) -> None:
    """Write the segmenter, its training patients' hashes and its repeatability table."""
    cases = _load_training_cases(cohort_path)
    from cadcore.training.segmenter.training import train_segmentation_network

    output_directory.mkdir(parents=True, exist_ok=True)
    train_segmentation_network(
        [load_segmented_case(case, load_image) for case in cases],
        output_directory,
        steps,
        seed,
        report_progress,
    )
    _write_patient_hashes(cases, output_directory / SEGMENTER_PATIENTS_FILE)
    repeats = BatchRunner().map_cases(
        RepeatabilityEvaluator(load_image, output_directory),
        read_cohort(cohort_path)[0],
        "Rescanning",
    )
    # A network that segments nothing has no repeatability, so the shipped table applies.
    if measured := [repeat for nodule in repeats for repeat in nodule]:
        (output_directory / REPEATABILITY_FILE).write_text(
            summarize_repeats(measured).model_dump_json() + "\n"
        )


def train_nodule_classifier(
    cohort_path: Path,
    scan_paths: Sequence[Path],
    output_directory: Path,
    steps: int,
    seed: int,
    report_progress: Callable[[int, float], None],
) -> None:
    """Write the nodule classifier, initialized from the segmenter.

    A scan that is named for a patient of the cohort has that patient's nodules and fold.
    """
    cases = _load_training_cases(cohort_path)
    from cadcore.training.loop import TrainingSchedule
    from cadcore.training.nodule_classifier.samples import FullScan
    from cadcore.training.nodule_classifier.training import train_classifier_network

    held_out = {case.patient_id for case in read_cohort(cohort_path)[0]} - {
        case.patient_id for case in cases
    }
    full_scans = []
    for path in (path for path in scan_paths if path.name not in held_out):
        scan = load_image(path)
        fields = segment_chest(scan).lung_fields
        known_nodules = [
            (*case.position, case.reader_diameter_mm or _DEFAULT_DIAMETER_MM)
            for case in cases
            if case.patient_id == path.name
        ]
        lung = Volume(fields.voxels > 0, fields.grid)
        full_scans.append(
            FullScan(Volume(scan.voxels[:], scan.grid), lung, np.reshape(known_nodules, (-1, 4)))
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    nodules = [load_segmented_case(case, load_image) for case in cases]
    segmenter_path = Models(output_directory).resolve_path(SEGMENTER_FILE)
    train_classifier_network(
        nodules,
        full_scans,
        segmenter_path,
        output_directory / NODULE_CLASSIFIER_FILE,
        TrainingSchedule(steps, seed),
        report_progress,
    )


def train_detector(
    cohort_path: Path,
    scan_table_path: Path | None,
    excluded_patients: Sequence[str],
    output_directory: Path,
    steps: int,
    seed: int,
    report_progress: Callable[[int, float], None],
    classifier_only: bool = False,
) -> None:
    """Write the detector's networks and its training patients' hashes.

    `scan_table_path` is a cohort table with every nodule of some full scans. `excluded_patients`
    are dropped from both tables. `classifier_only` trains only the candidate classifier.
    """
    cases = [
        case
        for case in _load_training_cases(cohort_path)
        if case.patient_id not in excluded_patients
    ]
    from cadcore.training.detector.dataset import build_annotated_scan
    from cadcore.training.detector.training import DetectorTrainer

    scan_cases, row_errors = read_cohort(scan_table_path) if scan_table_path else ([], {})
    if row_errors:
        raise InputError(f"{scan_table_path}: {next(iter(row_errors.values()))}")
    scan_cases = [case for case in scan_cases if case.patient_id not in excluded_patients]
    annotated_scans = [
        build_annotated_scan(
            load_image(image),
            np.array(
                [
                    (*case.position, case.reader_diameter_mm or _DEFAULT_DIAMETER_MM)
                    for case in scan_cases
                    if case.image == image
                ]
            ),
        )
        for image in sorted({case.image for case in scan_cases})
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    nodules = [load_segmented_case(case, load_image) for case in cases]
    models = Models(output_directory)
    trainer = DetectorTrainer(
        nodules, annotated_scans, output_directory, steps, seed, report_progress
    )
    if not classifier_only:
        trainer.train_candidate_generator()
    trainer.train_candidate_classifier(
        models.resolve_path(DETECTOR_FILES.candidate_generator), models.resolve_path(SEGMENTER_FILE)
    )
    # Masses are pasted into full scans, so the mass detector cannot be trained without them.
    if annotated_scans and not classifier_only:
        trainer.train_mass_detector()
    _write_patient_hashes([*cases, *scan_cases], output_directory / DETECTOR_PATIENTS_FILE)


def _write_patient_hashes(cases: Sequence[Case], path: Path) -> None:
    digests = {hash_patient_id(case.patient_id) for case in cases}
    path.write_text(json.dumps(encode_patient_list(digests, path.parent)) + "\n")


def _load_training_cases(cohort_path: Path) -> list[Case]:
    require_training_extra()
    if not (cases := select_training_cases(read_cohort(cohort_path)[0])):
        raise InputError(f"{cohort_path} has no rows to train on")
    return cases
