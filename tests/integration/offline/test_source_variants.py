"""Series as scanners send them, and their results as validators and other toolkits read them."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from agent.demo.synthetic_dicom import build_ct_series
from agent.pipeline.offline import analyze
from cadcore.findings import Nodule
from cadcore.imaging.geometry import Grid, Volume
from tests.support.dicom.files import load_datasets, save_datasets
from tests.support.environment import TODAY, find_program
from tests.support.factories import (
    UPPER,
    make_ct_series,
    make_multi_frame,
    make_phantom,
    make_reoriented_series,
)

POSITION = make_phantom().to_scan_position(UPPER)


def make_tilted_series():
    # From thin slices, so that the tilted ones are not blurred twice.
    scan, (sin, cos) = make_phantom().scan(1.0, 1.0), (np.sin(0.2), np.cos(0.2))
    steps = np.array([[0, 0, 2.5], [0, cos, -sin], [1, 0, 0]])
    grid = Grid(
        scan.grid.centre - Grid(np.zeros(3), steps, (74, 140, 180)).centre, steps, (74, 140, 180)
    )
    return build_ct_series(Volume(scan.resample(grid).astype(np.int16), grid), TODAY)


def make_series_without(*keywords):
    images = make_ct_series()
    for image in images:
        for keyword in keywords:
            delattr(image, keyword)
    return images


SOURCES = {
    "plain": make_ct_series,
    "empty fields": lambda: make_ct_series(
        PatientID="", PatientName="", PatientBirthDate="", PatientSex="", StudyTime=""
    ),
    "missing fields": lambda: make_series_without(
        "PatientID",
        "PatientName",
        "PatientSex",
        "StudyID",
        "AccessionNumber",
        "StudyDate",
        "SliceThickness",
        "FrameOfReferenceUID",
    ),
    "malformed fields": lambda: make_ct_series(
        PatientSex="U",
        PatientBirthDate="00000000",
        StudyTime="12:30:00",
        AccessionNumber="A" * 30,
        PatientName="a^b^c^d^e^f^g",
    ),
    "non-Latin name": lambda: make_ct_series(
        PatientName="Wang^XiaoDong=王^小東", IssuerOfPatientID="Ωmega"
    ),
    "reversed": lambda: make_reoriented_series(np.diag([1, 1, -1])),
    "prone": lambda: make_reoriented_series(np.diag([-1, -1, 1])),
    "decubitus": lambda: make_reoriented_series([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
    "non-square pixels": lambda: make_reoriented_series(np.eye(3), (1, 0.7, 1)),
    "gantry tilt": make_tilted_series,
    "multi-frame": lambda: [make_multi_frame(make_ct_series())],
}


# Detection on their distinct pixels would take 4 s each, so it runs only on the other sources.
RESAMPLED_SOURCES = {"prone", "decubitus", "non-square pixels", "reversed"}


class AnalyzedSource(NamedTuple):
    name: str
    ct_directory: Path
    output_directory: Path
    nodule: Nodule


@pytest.fixture(scope="module")
def analyze_source(tmp_path_factory):
    """A function that analyzes each of `SOURCES` once."""
    sources, outputs = {}, ("sr", "seg", "summary", "captures", "gsps", "cad_sr")

    def get_analyzed_source(name):
        if name not in sources:
            directory = tmp_path_factory.mktemp("source")
            ct_directory = save_datasets(SOURCES[name](), directory / "ct")
            (nodule,) = analyze(
                [ct_directory],
                directory / "out",
                [POSITION],
                finder=name not in RESAMPLED_SOURCES,
                outputs=outputs,
            ).nodules
            sources[name] = AnalyzedSource(name, ct_directory, directory / "out", nodule)
        return sources[name]

    return get_analyzed_source


@pytest.fixture(params=SOURCES)
def source(request, analyze_source):
    return analyze_source(request.param)


def get_source_references(seg):
    return [
        frame.DerivationImageSequence[0].SourceImageSequence[0]
        for frame in seg.PerFrameFunctionalGroupsSequence
    ]


def test_analyze_measures_same_nodule_from_each_source(source):
    assert source.nodule.position_mm == pytest.approx(POSITION, abs=1)
    assert source.nodule.measurement.volume_mm3 == pytest.approx(524, rel=0.2)
    assert source.nodule.location.lobe == "right_upper"


def test_seg_references_source_images(source):
    references = get_source_references(pydicom.dcmread(source.output_directory / "seg.dcm"))
    source_uids = {path.stem for path in source.ct_directory.iterdir()}
    assert {reference.ReferencedSOPInstanceUID for reference in references} <= source_uids


def test_seg_references_frame_of_multi_frame_source(analyze_source):
    source = analyze_source("multi-frame")
    seg = pydicom.dcmread(source.output_directory / "seg.dcm")
    (image,) = load_datasets(source.ct_directory)
    frame = image.PerFrameFunctionalGroupsSequence[
        get_source_references(seg)[0].ReferencedFrameNumber - 1
    ]
    assert (
        frame.PlanePositionSequence == seg.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence
    )


def test_results_keep_non_latin_patient_name(analyze_source):
    results = load_datasets(analyze_source("non-Latin name").output_directory)
    assert {str(result.PatientName) for result in results} == {"Wang^XiaoDong=王^小東"}


def test_report_groups_share_tracking_uid_with_seg(source):
    report = hd.sr.srread(source.output_directory / "sr.dcm").content
    (volumetric,) = report.get_volumetric_roi_measurement_groups()
    (planar,) = report.get_planar_roi_measurement_groups()
    segment = pydicom.dcmread(source.output_directory / "seg.dcm").SegmentSequence[0]
    assert (
        volumetric.tracking_uid
        == planar.tracking_uid
        == segment.TrackingUID
        == source.nodule.tracking_uid
    )
    assert planar.roi.GraphicType == "CIRCLE"


def test_results_pass_validators(source):
    results = sorted(source.output_directory.glob("*.dcm"))
    assert len(results) == 6
    commands = [[find_program("dciodvfy", "dicom3tools"), path] for path in results]
    commands += [
        [find_program("dsrdump", "DCMTK"), path] for path in results if path.stem.endswith("sr")
    ]
    # A malformed source disagrees with any valid result.
    images = [] if source.name == "malformed fields" else sorted(source.ct_directory.iterdir())[:3]
    for command in [*commands, [find_program("dcentvfy", "dicom3tools"), *images, *results]]:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert [
            line for line in process.stderr.splitlines() if line.startswith(("Error", "E:", "F:"))
        ] == []


def read_positions_with_dcmqi(path):
    command = [
        find_program("segimage2itkimage", "dcmqi"),
        "--inputDICOM",
        path,
        "--outputDirectory",
    ]
    subprocess.run([*command, path.parents[1]], check=True, capture_output=True)
    image = sitk.ReadImage(path.parents[1] / "1.nrrd")
    indices = np.argwhere(sitk.GetArrayFromImage(image))
    return [image.TransformIndexToPhysicalPoint(index[::-1].tolist()) for index in indices]


def read_positions_with_highdicom(path):
    seg = hd.seg.segread(path)
    return np.concatenate(
        [
            hd.spatial.PixelToReferenceTransformer.for_image(seg, number)(np.argwhere(frame.T))
            for number, frame in enumerate(seg.pixel_array, 1)
        ]
    )


def test_seg_reads_back_voxel_for_voxel(source):
    # ITK's images cannot be sheared, so dcmqi refuses or misplaces tilted slices.
    read_positions = (
        read_positions_with_highdicom if source.name == "gantry tilt" else read_positions_with_dcmqi
    )
    positions, mask = read_positions(source.output_directory / "seg.dcm"), source.nodule.mask
    assert len(positions) == mask.voxels.sum()
    assert mask.voxels[tuple(np.rint(mask.grid.to_index(positions)).astype(int).T)].all()
