"""Builds synthetic DICOM: a CT series from a volume, and an annotation SR from points."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from agent.dicom.results import codes, content
from agent.dicom.results.source_images import create_uid, format_decimal_strings
from agent.runtime import clock
from cadcore.imaging.geometry import Point, Volume

_STUDY_KEYWORDS = """SpecificCharacterSet PatientID IssuerOfPatientID PatientName PatientBirthDate PatientSex
    StudyInstanceUID StudyDate StudyTime StudyID AccessionNumber ReferringPhysicianName StudyDescription"""


def _add_file_meta(dataset: Dataset) -> Dataset:
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPInstanceUID = create_uid()
    return dataset


def build_ct_series(scan: Volume, day: date, **attributes: Any) -> list[Dataset]:
    """Build one CT image for each slice of `scan`. `attributes` override elements by keyword."""
    grid = scan.grid
    shared = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "Manufacturer": "Synthetic",
        "PatientID": "PHANTOM-1",
        "PatientName": "Synthetic^Phantom",
        "PatientBirthDate": "19600101",
        "PatientSex": "F",
        "PatientPosition": "HFS",
        "StudyInstanceUID": create_uid(),
        "SeriesInstanceUID": create_uid(),
        "FrameOfReferenceUID": create_uid(),
        **dict.fromkeys(("StudyDate", "AcquisitionDate"), f"{day:%Y%m%d}"),
        **dict.fromkeys(("StudyTime", "AcquisitionTime"), "090000"),
        **dict.fromkeys(("StudyID", "SeriesNumber", "AcquisitionNumber"), "1"),
        **dict.fromkeys(
            ("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator", "KVP"), ""
        ),
        "StudyDescription": "CT chest screening (synthetic)",
        "SeriesDescription": "Synthetic chest",
        "BodyPartExamined": "CHEST",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": format_decimal_strings(
            (grid.steps / grid.spacing[:, None])[:0:-1].ravel()
        ),
        "PixelSpacing": format_decimal_strings(grid.spacing[1:]),
        "SliceThickness": format_decimal_strings(grid.spacing)[0],
        "Rows": grid.shape[1],
        "Columns": grid.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "WindowCenter": -600,
        "WindowWidth": 1500,
        **attributes,
    }
    images = []
    for index, plane in enumerate(scan.voxels):
        image = _add_file_meta(content.make_dataset(**shared))
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = format_decimal_strings(grid.to_position((index, 0, 0)))
        image.add_new("PixelData", "OW", (np.maximum(plane, -1024) + 1024).astype("<u2").tobytes())
        images.append(image)
    return images


def build_empty_instance(image: Dataset, sop_class: str, modality: str) -> Dataset:
    """Build an instance with no content, in a new series of the study of `image`."""
    dataset = _add_file_meta(
        content.make_dataset(**{keyword: image.get(keyword) for keyword in _STUDY_KEYWORDS.split()})
    )
    dataset.SOPClassUID = sop_class
    dataset.Modality = modality
    dataset.SeriesInstanceUID = create_uid()
    dataset.SeriesNumber = 50
    dataset.InstanceNumber = 1
    dataset.Manufacturer = "Synthetic"
    dataset.ContentDate, dataset.ContentTime = (
        clock.get_datetime().strftime("%Y%m%d %H%M%S.%f").split()
    )
    return dataset


def build_annotation_sr(images: Sequence[Dataset], points: Sequence[Point]) -> Dataset:
    """Build a TID 1500 report with one SCOORD3D for each of `points`, in patient (LPS) mm."""
    groups = [
        content.make_container(
            codes.make_dcm_code(125007, "Measurement Group"),
            [
                *content.make_tracking_items(nodule_number, create_uid()),
                hd.sr.Scoord3DContentItem(
                    codes.make_dcm_code(111030, "Image Region"),
                    "POINT",
                    np.array([point], float),
                    images[0].FrameOfReferenceUID,
                    relationship_type=content.CONTAINS,
                ),
            ],
        )
        for nodule_number, point in enumerate(points, 1)
    ]
    report = build_empty_instance(images[0], uid.Comprehensive3DSRStorage, "SR")
    measurements = content.make_container(
        codes.make_dcm_code(126010, "Imaging Measurements"), groups
    )
    report.update(
        content.make_container(
            codes.make_dcm_code(126000, "Imaging Measurement Report"), [measurements], None, 1500
        )
    )
    report.SeriesDescription = "Flags"
    report.CompletionFlag = "COMPLETE"
    report.VerificationFlag = "UNVERIFIED"
    return report
