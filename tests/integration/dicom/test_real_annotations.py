"""Annotations that other toolkits wrote."""

import numpy as np
import pydicom
import pytest

from agent.dicom.annotations import read_study_annotations
from agent.dicom.directory_reader import read_headers
from agent.reporting.text.reason_messages import format_reason
from tests.support.dicom.files import save_datasets
from tests.support.dicom.structured_reports import walk_content_items


def test_report_without_its_seg_gives_reason(data):
    report_path = next((data / "marks" / "LIDC-IDRI-0001").glob("SR_*"))
    annotations = read_study_annotations(
        read_headers([data / "series" / "LIDC-IDRI-0001" / "001.dcm", report_path])
    )
    assert (
        format_reason(annotations[0].problem)
        == "the segmentation that the report names is not here"
    )


@pytest.mark.parametrize(
    ("name", "pixel_positions"),
    [
        ("dcmjs/sample-sr.dcm", [(562.04, 1039.61)]),
        ("dcmjs/structured_report.dcm", [(169.5, 360), (342, 319.5), (105.5, 363), (255, 382)]),
        ("dwv/sr-arrow.dcm", [(6.19, 6.08), (12.34, 6.08), (18.19, 6)]),
        ("dwv/sr-circle.dcm", [(6.04, 6.08), (18.04, 5.85), (17.96, 17.77)]),
        ("dwv/sr-ellipse.dcm", None),
        ("dwv/sr-roi.dcm", None),
        ("dwv/sr-ruler.dcm", None),
        ("highdicom/sr_document.dcm", [(58, 52)]),
        ("highdicom/sr_document_with_multiple_groups.dcm", [(45, 55), (35, 55)]),
    ],
)
def test_report_of_other_toolkit_gives_positions_on_real_image(
    data, tmp_path, name, pixel_positions
):
    image = pydicom.dcmread(data / "series" / "LIDC-IDRI-0001" / "040.dcm")
    document = pydicom.dcmread(data / "marks" / name)
    for element in document.iterall():
        if element.keyword == "ReferencedSOPInstanceUID":
            element.value = image.SOPInstanceUID
    regions = [
        np.reshape(item.GraphicData, (-1, 2))
        for item in walk_content_items(document)
        if item.ValueType == "SCOORD" and item.RelationshipType == "CONTAINS"
    ]
    expected = np.array(
        pixel_positions or [(region.min(axis=0) + region.max(axis=0)) / 2 for region in regions]
    )
    annotations = read_study_annotations(read_headers([save_datasets([image, document], tmp_path)]))
    positions = np.array([annotation.seed.position for annotation in annotations][: len(expected)])
    np.testing.assert_allclose(
        positions[:, :2], (expected - 0.5) * 0.703125 + (-166, -171.7), atol=0.05
    )
    assert set(positions[:, 2]) == {image.ImagePositionPatient[2]}
