"""A label that names a nodule is believed over any other word in it (clinical rule 10)."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.dicom.annotations import read_study_annotations
from agent.dicom.annotations.label_parser import parse_label
from agent.dicom.annotations.regions import split_mask_into_annotations
from agent.dicom.annotations.types import Annotation
from agent.dicom.directory_reader import read_headers
from agent.dicom.results.content import make_dataset
from cadcore.imaging.geometry import Volume
from tests.support.dicom import third_party_annotations as annotations
from tests.support.dicom.files import save_datasets
from tests.support.dicom.free_text import add_words
from tests.unit.agent.dicom.helpers import GRID, make_small_series

POSITION = np.array((-44.0, -9.0, 1.0))
SLICE_INDEX = GRID.find_nearest_index(POSITION)[0]
POINT = (GRID.to_index(POSITION)[:0:-1] + 0.5).tolist()
MASK = np.linalg.norm(GRID.compute_positions() - POSITION, axis=-1) <= 5


@pytest.fixture(scope="module")
def images():
    return make_small_series()


@pytest.fixture
def read_annotations(images, tmp_path):
    return lambda dataset: read_study_annotations(
        read_headers([save_datasets([*images, dataset], tmp_path)])
    )


def make_contours(images, diameter_mm=10):
    return list(annotations.make_contours(images, POSITION, diameter_mm))


def make_seg(images, label):
    return annotations.make_segmentation(images, MASK.view("u1"), labels=[label])


def make_rt_contour(images, label, interpreted_type="MARKER", **attributes):
    structures = {label: make_contours(images)}
    return annotations.make_structure_set(images, structures, interpreted_type, **attributes)


def make_rt_point(images, label):
    return annotations.make_structure_set(
        images, {label: [(images[SLICE_INDEX], [POSITION])]}, "MARKER"
    )


def make_sr(images, label):
    return annotations.make_viewer_sr(images[SLICE_INDEX], "POINT", POINT, label=label)


def make_gsps(images, label):
    texts = [make_dataset(UnformattedTextValue=label)]
    return annotations.make_gsps(
        images[SLICE_INDEX], [annotations.make_graphic("POINT", POINT)], texts
    )


@pytest.mark.parametrize("make", [make_seg, make_rt_contour, make_rt_point, make_sr, make_gsps])
@pytest.mark.parametrize("label", ["Nodule marker", "low dose CT nodule", "Nodule, smooth margin"])
def test_label_that_names_nodule_gives_seed(images, read_annotations, make, label):
    (annotation,) = read_annotations(make(images, label))
    assert (annotation.problem, annotation.seed.objection) == (None, None)
    assert annotation.seed.position == pytest.approx(POSITION, abs=2.5)
    assert (annotation.seed.mask is not None) == (make in (make_seg, make_rt_contour))


@pytest.mark.parametrize("label", ["PTV nodule", "GTV+5mm", "IGTV", "Nodule with 5 mm margin"])
def test_expansion_of_nodule_gives_point_after_the_nodules_mask(images, read_annotations, label):
    structures = {label: make_contours(images, 20), "GTV": make_contours(images)}
    nodule, expansion = read_annotations(annotations.make_structure_set(images, structures))
    assert nodule.seed.mask.foreground_mm3 == pytest.approx(524, rel=0.2)
    assert expansion.seed.mask is None
    assert expansion.seed.position == pytest.approx(POSITION, abs=2.5)


@pytest.mark.parametrize(
    ("label", "interpreted_type", "expected_role"),
    [("PTV_60", "", "margin"), ("Fiducial", "MARKER", "helper"), ("Marker 1", "", None)],
)
def test_planning_structure_gives_no_seed(
    images, read_annotations, label, interpreted_type, expected_role
):
    """An annotation with a problem and no role awaits a radiologist."""
    (annotation,) = read_annotations(make_rt_contour(images, label, interpreted_type))
    assert (annotation.seed, annotation.role) == (None, expected_role)
    assert annotation.problem.code == "labelled_otherwise"


def test_description_that_names_nodule_outranks_label(images, read_annotations):
    (annotation,) = read_annotations(make_rt_contour(images, "Marker", ROIDescription="A nodule"))
    assert annotation.seed.position == pytest.approx(POSITION, abs=2.5)


def test_lungs_without_target_are_anatomy():
    assert parse_label("Lungs-GTV").role == "anatomy"


def test_word_that_contains_arrow_does_not_move_seed(images, read_annotations):
    ruler = [POINT[0] - 8, POINT[1], POINT[0] + 8, POINT[1]]
    report = annotations.make_viewer_sr(
        images[SLICE_INDEX], "POLYLINE", ruler, label="Narrow nodule"
    )
    assert read_annotations(report)[0].seed.position[:2] == pytest.approx(POSITION[:2])


@settings(max_examples=100)
@given(
    add_words(["nodule", "Nodule 2", "lesion", "mass", "tumour", "GGO"]),
    st.sampled_from(["", "PTV", "MARKER", "EXTERNAL", "ORGAN"]),
)
def test_words_added_to_nodule_label_keep_its_seed(label, interpreted_type):
    meaning = parse_label(label, interpreted_type=interpreted_type)
    (annotation,) = split_mask_into_annotations(Volume(MASK, GRID), meaning, Annotation())
    assert (meaning.role, annotation.problem, annotation.seed.objection) == ("lesion", None, None)
