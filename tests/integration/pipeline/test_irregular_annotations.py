"""Irregular but common annotations, and those of other products, on the phantom."""

import numpy as np
import pytest

from agent.dicom.results import codes, content
from agent.reporting.text import findings as findings_text
from tests.support.dicom.series_variants import (
    LESION_POSITION,
    get_phantom_grid,
    make_planar_annotation,
)
from tests.support.dicom.third_party_annotations import (
    make_contours,
    make_segmentation,
    make_structure_set,
)
from tests.support.factories import make_ct_series
from tests.support.screening.pipeline_steps import analyze_datasets


def make_lesion_mask():
    return np.linalg.norm(get_phantom_grid().compute_positions() - LESION_POSITION, axis=-1) <= 5


def make_lesion_contours(images, diameter_mm):
    return list(make_contours(images, LESION_POSITION, diameter_mm))


def make_fractional_seg_of_ones(images):
    seg = make_segmentation(images, make_lesion_mask() * 1.0, "FRACTIONAL")
    seg.PixelData = (seg.pixel_array > 0).tobytes()
    return seg


def make_seg_thinner_than_spacing(images):
    seg = make_segmentation(images, make_lesion_mask().view("u1"))
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness = measures.SpacingBetweenSlices = 1
    return seg


def make_radiotherapy_targets(images):
    diameters_mm = {"PTV_60": 30, "ctv1": 20, "GTVp": 10, "Heart": 70, "Unused": 0}
    structures = {name: make_lesion_contours(images, size) for name, size in diameters_mm.items()}
    return make_structure_set(images, {**structures, "Iso": [(images[9], [(0, 0, 0)])]}, "ORGAN")


def make_contours_with_rounding_errors(images):
    shifted_contours = [
        (image, np.add(points, (0, 0, 0.05 * (-1) ** index)))
        for index, (image, points) in enumerate(make_lesion_contours(images, 10))
    ]
    return make_structure_set(images, {"Nodule": shifted_contours})


def make_contours_with_skipped_slice(images):
    first, _, *remaining = make_lesion_contours(images, 10)
    return make_structure_set(images, {"GTV": [first, *remaining]})


@pytest.mark.parametrize(
    ("make_annotation", "unanalyzed_count"),
    [
        (make_fractional_seg_of_ones, 0),
        (make_seg_thinner_than_spacing, 0),
        (make_radiotherapy_targets, 5),
        (make_contours_with_rounding_errors, 0),
        (make_contours_with_skipped_slice, 0),
    ],
)
def test_irregular_segmentation_gives_one_nodule(tmp_path, make_annotation, unanalyzed_count):
    images = make_ct_series()
    findings = analyze_datasets(tmp_path, *images, make_annotation(images))
    (nodule,) = findings.nodules
    assert nodule.drawn_by_reader and nodule.lung_rads == "4A" and not findings.incomplete
    assert nodule.measurement.volume_mm3 == pytest.approx(524, rel=0.2)
    assert len(findings.unanalysed) == unanalyzed_count


def test_isolated_margin_and_empty_structure_need_review(tmp_path):
    images = make_ct_series()
    structures = {"PTV": make_lesion_contours(images, 30), "Nodule 2": ()}
    findings = analyze_datasets(tmp_path, *images, make_structure_set(images, structures))
    assert [nodule.source for nodule in findings.nodules] == ["finder"]
    assert [annotation.could_be_nodule for annotation in findings.unanalysed] == [True, True]


def test_segmentation_that_disagrees_with_pixels_is_reported(tmp_path):
    images = make_ct_series()
    annotation = make_structure_set(images, {"Nodule": make_lesion_contours(images, 20)})
    (nodule,) = analyze_datasets(tmp_path, *images, annotation).nodules
    assert "The mark's outline disagrees with the images" in findings_text.format_nodule_reasons(
        nodule
    )


def make_automatic_seg(images):
    seg = make_segmentation(images, make_lesion_mask().view("u1"))
    algorithm = {"SegmentAlgorithmType": "AUTOMATIC", "SegmentAlgorithmName": "Net"}
    seg.SegmentSequence[0].update(algorithm)
    return seg


def make_automatic_structure_set(images):
    structures = {"Nodule": make_lesion_contours(images, 10)}
    return make_structure_set(images, structures, ROIGenerationAlgorithm="AUTOMATIC")


def make_device_report(images):
    observer = content.make_code_item(
        codes.make_dcm_code(121005, "Observer Type"), codes.make_dcm_code(121007, "Device")
    )
    return make_planar_annotation(images, [observer])


@pytest.mark.parametrize(
    "make_annotation", [make_automatic_seg, make_automatic_structure_set, make_device_report]
)
def test_automatic_annotation_is_unconfirmed_and_names_manufacturer(tmp_path, make_annotation):
    images = make_ct_series()
    (annotation := make_annotation(images)).Manufacturer = "Acme"
    findings = analyze_datasets(tmp_path, *images, annotation)
    (nodule,) = findings.nodules
    assert (nodule.source, nodule.confirmed, nodule.drawn_by_reader) == ("finder", False, False)
    assert (findings.confirmed_lung_rads, findings.due) == (None, None)
    assert "It was marked by Acme" in findings_text.format_nodule_reasons(nodule)


def test_reader_calipers_and_type_are_reported_with_computed_values(tmp_path):
    images = make_ct_series()
    reader_items = [
        content.make_num_item(codes.LONG_AXIS, 7.2, codes.MM),
        content.make_num_item(codes.SHORT_AXIS, 6.4, codes.MM),
        content.make_code_item(codes.TYPE, codes.TYPES["part_solid"]),
    ]
    annotation = make_planar_annotation(images, reader_items)
    (nodule,) = analyze_datasets(tmp_path, *images, annotation).nodules
    size, computed = nodule.measurement, nodule.history[-1].automatic_measurement
    assert (size.long_axis_mm, size.short_axis_mm, nodule.type) == (7.2, 6.4, "part_solid")
    assert "Perinode takes it for solid" in findings_text.format_nodule_reasons(nodule)
    assert computed.mean_diameter_mm == pytest.approx(10, abs=1)
    assert "The size is the reader's; Perinode measures" in findings_text.format_nodule_reasons(
        nodule
    )
