"""Each kind of annotation gives its seed at the correct position."""

import numpy as np
import pytest
from pydicom import uid

from agent.dicom.annotations import read_study_annotations
from agent.dicom.directory_reader import read_headers
from agent.dicom.results import codes
from agent.dicom.results.content import make_dataset
from cadcore.errors import InputError
from tests.support.dicom import third_party_sr
from tests.support.dicom.files import save_datasets
from tests.support.dicom.third_party_annotations import (
    make_graphic,
    make_gsps,
    make_reference,
    make_segmentation,
    make_viewer_sr,
)
from tests.unit.agent.dicom.helpers import GRID, make_small_series

POSITION = np.array((-44.0, -9.0, 1.0))
SLICE_INDEX = GRID.find_nearest_index(POSITION)[0]
POINT = GRID.to_index(POSITION)[:0:-1] + 0.5
ON_SLICE = (*POSITION[:2], GRID.to_position((SLICE_INDEX, 0, 0))[2])


@pytest.fixture(scope="module")
def images():
    return make_small_series()


@pytest.fixture
def read_annotations(images, tmp_path):
    """A function that adds its datasets to the study, and reads all of the study's annotations."""
    return lambda *datasets: read_study_annotations(
        read_headers([save_datasets([images[SLICE_INDEX], *datasets], tmp_path)])
    )


def make_graphic_data(*offsets):
    return (POINT + np.array(offsets)).ravel().tolist()


SHAPES = [
    ("POINT", make_graphic_data((0, 0))),
    ("POLYLINE", make_graphic_data((-5, -1), (5, 1))),
    ("POLYLINE", make_graphic_data((-4, -4), (4, -4), (4, 4), (-4, 4), (-4, -4))),
    ("CIRCLE", make_graphic_data((0, 0), (7, 0))),
    ("ELLIPSE", make_graphic_data((-8, 0), (8, 0), (0, -5), (0, 5))),
]


@pytest.mark.parametrize(("kind", "data"), SHAPES)
def test_graphic_in_gsps_or_sr_gives_its_centre(images, read_annotations, kind, data):
    annotations = read_annotations(
        make_gsps(images[SLICE_INDEX], [make_graphic(kind, data)]),
        make_viewer_sr(images[SLICE_INDEX], kind, data),
    )
    assert [annotation.seed.position for annotation in annotations] == [
        pytest.approx(ON_SLICE, abs=1e-3)
    ] * 2


def test_arrow_gives_its_tip_and_text_its_anchor(images, read_annotations):
    anchored = make_dataset(
        UnformattedTextValue="here", AnchorPoint=POINT.tolist(), AnchorPointAnnotationUnits="PIXEL"
    )
    annotations = read_annotations(
        make_viewer_sr(
            images[SLICE_INDEX], "POLYLINE", make_graphic_data((0, 0), (40, 30)), "ArrowAnnotate"
        ),
        make_gsps(images[SLICE_INDEX], texts=[anchored]),
    )
    assert [annotation.seed.position for annotation in annotations] == [
        pytest.approx(ON_SLICE, abs=1e-3)
    ] * 2


@pytest.mark.parametrize(
    ("rotation", "flip", "display_point"),
    [
        (0, "N", (0.25, 0.75)),
        (0, "Y", (0.75, 0.75)),
        (90, "N", (0.25, 0.25)),
        (180, "N", (0.75, 0.25)),
        (270, "Y", (0.25, 0.75)),
    ],
)
def test_display_units_follow_zoom_rotation_and_flip(
    images, read_annotations, rotation, flip, display_point
):
    area = make_dataset(
        DisplayedAreaTopLeftHandCorner=[21, 11], DisplayedAreaBottomRightHandCorner=[100, 50]
    )
    state = make_gsps(
        images[SLICE_INDEX],
        [make_graphic("POINT", display_point, "DISPLAY")],
        DisplayedAreaSelectionSequence=[area],
        ImageRotation=rotation,
        ImageHorizontalFlip=flip,
    )
    assert read_annotations(state)[0].seed.position == pytest.approx(
        GRID.to_position((SLICE_INDEX, 39.5, 39.5)), abs=1e-3
    )


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless])
def test_compressed_seg_gives_drawn_mask(images, tmp_path, syntax):
    drawn = np.linalg.norm(GRID.compute_positions() - POSITION, axis=-1) <= 6
    seg = make_segmentation(images, drawn * 0.8, "FRACTIONAL")
    seg.compress(syntax)
    (annotation,) = read_study_annotations(read_headers([save_datasets([*images, seg], tmp_path)]))
    assert annotation.seed.mask.foreground_mm3 == pytest.approx(drawn.sum() * GRID.voxel_mm3)


@pytest.fixture
def saved_reports(images):
    """Two reports with one point each, in columns 1 and 2."""
    return [
        make_viewer_sr(
            images[SLICE_INDEX], "POINT", [float(column), 5.0], tracking_uid=f"1.{column}"
        )
        for column in (1, 2)
    ]


def test_later_report_adds_annotation(read_annotations, saved_reports):
    assert len(read_annotations(*saved_reports)) == 2


def test_later_report_moves_annotation_with_same_tracking_uid(
    images, read_annotations, saved_reports
):
    moved = make_viewer_sr(
        images[SLICE_INDEX], "POINT", make_graphic_data((0, 0)), tracking_uid="1.2"
    )
    _, annotation = read_annotations(*saved_reports, moved)
    assert annotation.seed.position == pytest.approx(ON_SLICE, abs=1e-3)


def test_later_report_replaces_its_predecessor(images, read_annotations, saved_reports):
    successor = make_viewer_sr(images[SLICE_INDEX], "POINT", [9.0, 9.0])
    series = make_dataset(ReferencedSOPSequence=[make_reference(saved_reports[0])])
    successor.PredecessorDocumentsSequence = [make_dataset(ReferencedSeriesSequence=[series])]
    annotations = read_annotations(*saved_reports, successor)
    assert [
        round(GRID.to_index(annotation.seed.position)[2] + 0.5) for annotation in annotations
    ] == [
        2,
        9,
    ]


def test_report_nested_too_deep_is_rejected(images, read_annotations):
    deep = make_viewer_sr(images[SLICE_INDEX], "POINT", [1.0, 1.0])
    for _ in range(40):
        deep.ContentSequence = [third_party_sr.make_container(codes.COMMENT, deep.ContentSequence)]
    with pytest.raises(InputError, match="nested over 32"):
        read_annotations(deep)
