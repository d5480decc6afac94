"""Masks, contours and other annotations, through the analysis of a phantom with two nodules."""

import numpy as np
import pydicom
import pytest

from agent.demo.synthetic_dicom import build_ct_series, build_empty_instance
from agent.dicom.annotations import read_study_annotations
from agent.dicom.directory_reader import read_headers
from agent.dicom.results.content import make_dataset
from cadcore.imaging.geometry import Grid, Volume
from tests.support.dicom.files import save_datasets
from tests.support.dicom.offline_analysis import analyze_datasets, get_study_uids
from tests.support.dicom.structured_reports import walk_content_items
from tests.support.dicom.third_party_annotations import make_gsps, make_segmentation, make_viewer_sr
from tests.support.environment import TODAY
from tests.support.factories import (
    LOWER,
    TWO_LESIONS,
    UPPER,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
    make_volume,
)

PHANTOM = make_phantom(TWO_LESIONS)
UPPER_POSITION, LOWER_POSITION = (
    np.array(PHANTOM.to_scan_position(position)) for position in (UPPER, LOWER)
)


@pytest.fixture(scope="module")
def images():
    return make_ct_series(PHANTOM)


@pytest.fixture(scope="module")
def ct_directory(images, tmp_path_factory):
    return save_datasets(images, tmp_path_factory.mktemp("ct"))


@pytest.fixture(scope="module")
def grid():
    return make_volume(PHANTOM).grid


def make_sphere_mask(grid, centre=UPPER_POSITION, radius_mm=5):
    return np.linalg.norm(grid.compute_positions() - centre, axis=-1) <= radius_mm


@pytest.mark.parametrize("seg_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_gives_one_nodule_per_component_with_drawn_volume(
    images, ct_directory, grid, tmp_path, seg_type
):
    mask = make_sphere_mask(grid, radius_mm=6) | make_sphere_mask(grid, LOWER_POSITION, 3.5)
    seg = make_segmentation(
        images, mask * 0.8 if seg_type == "FRACTIONAL" else mask.astype(np.uint8), seg_type
    )
    nodules = analyze_datasets([seg], tmp_path, ct_directory, outputs=("sr", "seg"))["nodules"]
    assert sum(nodule["volume_mm3"] for nodule in nodules) == pytest.approx(
        mask.sum() * grid.voxel_mm3, abs=1
    )
    assert [nodule["drawn_by_reader"] for nodule in nodules] == [True, True]
    (timepoint,) = nodules[0]["history"]
    assert timepoint["measurement"]["volume_mm3"] == nodules[0]["volume_mm3"]
    assert timepoint["automatic_measurement"]["volume_mm3"] == pytest.approx(524, rel=0.2)


def analyze_drawn_nodule(annotation, directory, ct_directory):
    """Return the lobe and the volume of the one confirmed nodule."""
    nodules = analyze_datasets([annotation], directory, ct_directory)["nodules"]
    (nodule,) = (nodule for nodule in nodules if nodule["confirmed"])
    assert nodule["drawn_by_reader"]
    return nodule["location"]["lobe"], nodule["volume_mm3"]


def test_seg_on_finer_grid_keeps_its_volume(images, ct_directory, tmp_path):
    grid = Grid.from_centre(UPPER_POSITION, 0.6, (30, 40, 40))
    sources = build_ct_series(
        Volume(np.zeros(grid.shape, np.int16), grid), TODAY, **get_study_uids(images[0])
    )
    seg = make_segmentation(sources, make_sphere_mask(grid))
    assert analyze_drawn_nodule(seg, tmp_path, ct_directory) == (
        "right_upper",
        pytest.approx(524, rel=0.1),
    )


def test_structure_set_without_image_references_keeps_its_volume(images, ct_directory, tmp_path):
    angles = np.linspace(0, 2 * np.pi, 30, endpoint=False)
    x, y = LOWER_POSITION[0] + 4 * np.cos(angles), LOWER_POSITION[1] + 4 * np.sin(angles)
    rings = [np.column_stack([x, y, np.full(30, z)]) for z in (-26.25, -23.75, -21.25)]
    structures = build_empty_instance(images[0], pydicom.uid.RTStructureSetStorage, "RTSTRUCT")
    structures.StructureSetROISequence = [
        make_dataset(
            ROINumber=1,
            ROIName="GTV LLL",
            ReferencedFrameOfReferenceUID=images[0].FrameOfReferenceUID,
        )
    ]
    contours = [
        make_dataset(
            ContourGeometricType="CLOSED_PLANAR", ContourData=ring.round(3).ravel().tolist()
        )
        for ring in rings
    ]
    structures.ROIContourSequence = [make_dataset(ReferencedROINumber=1, ContourSequence=contours)]
    assert analyze_drawn_nodule(structures, tmp_path, ct_directory) == (
        "left_lower",
        pytest.approx(377, rel=0.1),
    )


@pytest.fixture(scope="module")
def mixed_findings(images, ct_directory, grid, tmp_path_factory):
    """The findings with one annotated nodule, a lobe mask, and four unusable annotations."""
    image = images[grid.find_nearest_index(UPPER_POSITION)[0]]
    x, _, z = np.moveaxis(grid.compute_positions(), -1, 0)
    lung = (np.abs(make_volume(make_phantom()).voxels + 750) < 170) | make_sphere_mask(grid)
    other_frame = make_annotation_sr(images, lesions=TWO_LESIONS[1:])
    point = next(item for item in walk_content_items(other_frame) if item.ValueType == "SCOORD3D")
    point.ReferencedFrameOfReferenceUID = "1.2.3"
    annotations = [
        make_segmentation(
            images, (lung & (x < 0) & (z > -10)).astype(np.uint8), labels=["Right upper lobe"]
        ),
        make_viewer_sr(image, "POLYLINE", [85, 75, 95, 75], label="Aorta"),
        make_gsps(
            image,
            texts=[make_dataset(UnformattedTextValue="R", BoundingBoxTopLeftHandCorner=[0.0, 0.0])],
        ),
        make_viewer_sr(image, "POLYLINE", [0, 60, 179, 60]),
        other_frame,
        make_annotation_sr(images),
    ]
    return analyze_datasets(
        annotations, tmp_path_factory.mktemp("mixed"), ct_directory, outputs=("sr",)
    )


def test_lobe_mask_names_lobe_and_adds_no_nodule(mixed_findings):
    confirmed = [nodule for nodule in mixed_findings["nodules"] if nodule["confirmed"]]
    assert [nodule["location"]["lobe"] for nodule in confirmed] == ["right_upper"]


@pytest.mark.parametrize(
    "cause", ["(aort", "points at nothing", "too large", "another frame of reference"]
)
def test_unusable_annotation_is_listed_with_cause(mixed_findings, cause):
    assert any(cause in annotation["reason"] for annotation in mixed_findings["unanalysed"])


def test_own_results_are_read_as_annotations_of_another_manufacturer(
    cli, images, ct_directory, tmp_path
):
    annotation_directory = save_datasets([make_annotation_sr(images)], tmp_path / "annotation")
    cli.analyze(tmp_path / "out", ct_directory, annotation_directory, "--all-outputs")
    image_headers = read_headers([ct_directory])
    for name in ("cad_sr", "gsps", "seg"):
        result = pydicom.dcmread(tmp_path / "out" / f"{name}.dcm")
        result.Manufacturer = result.ManufacturerModelName = "Other"
        annotations = read_study_annotations(
            image_headers + read_headers([save_datasets([result], tmp_path / name)])
        )
        distances = [
            np.linalg.norm(annotation.seed.position - UPPER_POSITION) for annotation in annotations
        ]
        assert min(distances) < 2, name
