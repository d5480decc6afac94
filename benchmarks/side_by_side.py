"""In-process operations compared with peer libraries. The results of both are checked to agree."""

from datetime import date
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from agent.cohorts.images import write_image
from agent.dicom.directory_reader import read_headers
from agent.dicom.results.source_images import ResultContext
from agent.dicom.series_selection import build_study_stacks
from agent.pipeline.analysis.measure import measure_study
from agent.pipeline.analysis.render import write_results
from agent.pipeline.analysis.requests import FindingsRequest, MeasureRequest, StudyFiles
from agent.pipeline.analysis.tasks import run_findings_task
from benchmarks.real_series import DEFAULT_SERIES, copy_series
from benchmarks.timing import (
    CURRENT_CHEST,
    LESIONS,
    format_comparison_row,
    make_full_scan,
    make_full_series,
    run_peer_script,
    time_alternately,
    time_call,
)
from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import assign_nodule_numbers
from cadcore.features import intensity, morphology
from cadcore.features.matrices import TextureRegion
from cadcore.features.texture import cooccurrence, grey_tone, runs_and_zones
from cadcore.imaging.geometry import Grid, Volume
from cadcore.seeds import PointSeed
from tests.support.dicom.files import read_volume, save_datasets


def _compute_features(hu, masks):
    levels, rows = intensity.to_grey_levels(hu), []
    morphology.compute_ibsi_morphology(masks[0], np.ones(3))
    for mask in masks:
        voxels = TextureRegion(levels, mask)
        intensity.compute_histogram_features(levels[mask])
        rows.append(
            [
                cooccurrence.compute_cooccurrence_features(voxels.compute_glcm())[10],
                runs_and_zones.compute_run_features(voxels)[0],
                runs_and_zones.compute_zone_features(voxels)[0],
                grey_tone.compute_grey_tone_features(voxels)[0],
                intensity.compute_statistics(hu[mask])[1],
            ]
        )
    return rows


def benchmark_features(directory):
    """Yield feature extraction times, with those of pyradiomics and pictologics."""
    files = {diameter: directory / f"{diameter}.npz" for diameter in (10, 25)}
    for diameter, file in files.items():
        grid = Grid.from_centre(
            CURRENT_CHEST.to_scan_position(LESIONS[0].position), 1.0, (3 * diameter + 3,) * 3
        )
        nodule = np.linalg.norm(grid.compute_positions() - grid.centre, axis=-1) <= diameter / 2
        band = np.ceil(ndimage.distance_transform_edt(~nodule) / (diameter / 4))
        hu, masks = (
            make_full_scan().resample(grid).round().clip(-1024, 300),
            np.array([band == n for n in range(5)]),
        )
        np.savez(file, hu=hu, masks=masks)
    tasks = [partial(_compute_features, **np.load(file)) for file in files.values()]

    def run_peer(peer):
        results = run_peer_script(peer, "features.py", peer, *files.values())
        for task, result in zip(tasks, results, strict=True):
            np.testing.assert_allclose(task(), result["values"], rtol=1e-4)
        return [result["seconds"] for result in results]

    for peer in ("pyradiomics", "pictologics"):
        times = time_alternately(
            lambda: [time_call(task, 15) for task in tasks], partial(run_peer, peer)
        )
        for diameter, *durations in zip(files, *times, strict=True):
            yield format_comparison_row(
                f"Six feature families of a {diameter} mm nodule and four bands", peer, *durations
            )


def benchmark_loading(directory):
    """Yield the time to load a series, with SimpleITK's."""
    series = save_datasets(images := copy_series(DEFAULT_SERIES, "P"), directory / "series")

    def run_perinode():
        return read_volume(build_study_stacks(read_headers([series]))[0]).voxels

    def run_peer():
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))

    np.testing.assert_array_equal(run_perinode(), sitk.GetArrayFromImage(run_peer()))
    yield format_comparison_row(
        f"{len(images)} real files to a volume",
        "SimpleITK",
        *time_alternately(partial(time_call, run_perinode), partial(time_call, run_peer)),
    )


def benchmark_analysis(directory):
    """Yield the time from a stored series to SR and SEG, with that of a plain script."""
    series = save_datasets(make_full_series(), directory / "analysed")
    headers = tuple(read_headers([series]))
    seeds = tuple(
        PointSeed(position=CURRENT_CHEST.to_scan_position(lesion.position)) for lesion in LESIONS
    )
    files = StudyFiles(headers[0].series.study_uid, headers, seeds)

    def run_perinode():
        measured, (used,) = measure_study(MeasureRequest(files, date.today()))
        context = ClinicalContext()
        findings = run_findings_task(
            FindingsRequest(measured.study, assign_nodule_numbers(measured.nodules), context)
        )
        result_context = ResultContext(findings, used.stack.series, {files.study_uid: used.stack})
        write_results(result_context, [["sr", "seg"]], directory)
        return findings

    nodules, grid = run_perinode().nodules, build_study_stacks(headers)[0].grid
    labels = np.zeros(grid.shape, np.uint8)
    for nodule in nodules:
        labels[
            tuple(np.rint(grid.to_index(nodule.mask.get_foreground_positions())).astype(int).T)
        ] = nodule.number
    write_image(Volume(labels, grid), directory / "masks.nrrd")

    def run_peer():
        result = run_peer_script(
            "pyradiomics", "plain_script.py", series, directory / "masks.nrrd", directory
        )
        volumes = [nodule.measurement.volume_mm3 for nodule in nodules]
        np.testing.assert_allclose(volumes, result["values"], atol=1)
        return result["seconds"]

    times = time_alternately(lambda: time_call(run_perinode), run_peer)
    yield format_comparison_row(
        "A stored series and three seeds to SR and SEG", "a plain script, given the masks,", *times
    )
