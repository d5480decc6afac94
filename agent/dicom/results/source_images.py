"""Sanitized copies of the source images' attributes, which are all that the writers reference.

highdicom rejects sources with missing or malformed attributes, and scanners send both.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import format_number_as_ds

from agent import PRODUCT, get_version
from agent.dicom.elements import parse_dicom_time
from agent.dicom.header import SeriesAttributes, SopReference
from agent.dicom.stack import SliceRef, Stack
from agent.reporting.images.captures import PixelSource
from cadcore.analysis.observations import derive_uid
from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.base_model import Array
from cadcore.findings import Findings, Nodule
from cadcore.imaging.geometry import Point, Volume

_FIRST_SERIES_NUMBER = 9000


def _read_no_pixels(_study_uid: str, _position: Point) -> None:
    return None


@dataclass(frozen=True)
class ResultContext:
    """A revision of one study's findings, and the scans that they refer to."""

    findings: Findings
    series: SeriesAttributes
    stacks: Mapping[str, Stack] = field(default_factory=dict)
    read_pixels: PixelSource = _read_no_pixels
    anatomy: ChestAnatomy | None = None
    revision: int = 1
    predecessors: Sequence[SopReference] = ()

    @property
    def stack(self) -> Stack:
        """The stack of the study that the findings are about."""
        return self.stacks[self.findings.study_uid]

    @property
    def segmented_nodules(self) -> list[tuple[Nodule, Volume]]:
        """Each nodule that has a mask, with that mask, in the order of the SEG's segments."""
        return [(nodule, nodule.mask) for nodule in self.findings.nodules if nodule.mask]

    def locate_position(self, position: Point, study_uid: str = "") -> tuple[SliceRef, Array]:
        """Return the slice through `position` (mm), and its column and row in graphic coordinates.

        `study_uid` selects a prior; the default is the current study.
        """
        stack = self.stacks[study_uid] if study_uid else self.stack
        index = np.clip(stack.grid.to_index(position), 0, np.array(stack.grid.shape) - 1)
        return stack.slices[round(index[0])], index[:0:-1] + 0.5

    def make_series_arguments(self, title: str, number_offset: int) -> dict[str, Any]:
        """Return highdicom's series, instance and equipment arguments for a new series of this revision."""
        return {
            "series_instance_uid": create_uid(),
            "series_number": _FIRST_SERIES_NUMBER + 10 * self.revision + number_offset,
            "series_description": f"{PRODUCT} {title}, revision {self.revision}",
            "sop_instance_uid": create_uid(),
            "instance_number": 1,
            "manufacturer": PRODUCT,
            "manufacturer_model_name": PRODUCT,
            "software_versions": get_version(),
            "device_serial_number": "1",
        }


def load_standard_tables() -> None:
    """Make highdicom load its IOD tables, which otherwise delays the first object by a second."""
    hd.SOPClass(create_uid(), create_uid(), 1, create_uid(), uid.SegmentationStorage, 1, "SEG")


def create_uid() -> str:
    """Return a new UUID-derived UID."""
    return uid.generate_uid(prefix=None)


def add_equipment(dataset: Dataset, models: Mapping[str, str]) -> None:
    """Add a Contributing Equipment item for each of `models`, as IHE's AI Results profile requires.

    The Device UID derives from the model's identity, so retraining changes it.
    """
    for role, model in models.items():
        item = Dataset()
        item.PurposeOfReferenceCodeSequence = [
            hd.sr.CodedConcept("109102", "DCM", "Processing Equipment")
        ]
        item.Manufacturer, item.ManufacturerModelName = PRODUCT, f"{PRODUCT} {role} model"
        item.SoftwareVersions, item.DeviceUID = clean_text(model, 64), derive_uid(model)
        dataset.ContributingEquipmentSequence = [
            *dataset.get("ContributingEquipmentSequence", ()),
            item,
        ]


def replace_equipment(dataset: Dataset, models: Mapping[str, str]) -> None:
    """List only `models` as Contributing Equipment, without the item that highdicom adds for itself."""
    del dataset.ContributingEquipmentSequence
    add_equipment(dataset, models)


def format_decimal_strings(values: Iterable[float]) -> list[str]:
    """Return `values` as valid DS strings."""
    return [format_number_as_ds(round(float(value), 8)) for value in values]


def clean_text(value: str, max_length: int) -> str:
    """Replace control characters and backslashes, and truncate to `max_length` characters (PS3.5)."""
    return re.sub(r"[\x00-\x1f\\]", " ", value)[:max_length]


def _clean_person_name(value: str) -> str:
    groups = (clean_text("^".join(group.split("^")[:5]), 64) for group in value.split("=")[:3])
    return "=".join(groups)


def make_study_dataset(series: SeriesAttributes) -> Dataset:
    """Return the patient and study attributes of `series`, with invalid values emptied or truncated."""
    patient, attributes = series.patient, series.study_attributes
    dataset = Dataset()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.PatientID = clean_text(patient.id, 64)
    dataset.PatientName = _clean_person_name(patient.name)
    dataset.PatientBirthDate = (
        patient.birth_date.isoformat().replace("-", "") if patient.birth_date else ""
    )
    dataset.PatientSex = (patient.sex or "")[:1].upper() or (
        "O" if attributes["PatientSex"] == "O" else ""
    )
    dataset.StudyInstanceUID = series.study_uid
    dataset.StudyDate = (
        series.study_date.date().isoformat().replace("-", "") if series.study_date else ""
    )
    raw_time, time = attributes["StudyTime"], parse_dicom_time(attributes["StudyTime"])
    is_valid_time = re.fullmatch(r"\d{6}(\.\d{1,6})?", raw_time)
    dataset.StudyTime = "" if time is None else raw_time if is_valid_time else f"{time:%H%M%S}"
    dataset.StudyID = clean_text(attributes["StudyID"], 16)
    dataset.AccessionNumber = clean_text(series.accession, 16)
    dataset.ReferringPhysicianName = _clean_person_name(attributes["ReferringPhysicianName"])
    if patient.issuer:
        dataset.IssuerOfPatientID = clean_text(patient.issuer, 64)
    if series.description:
        dataset.StudyDescription = clean_text(series.description, 64)
    if re.fullmatch(r"\d{3}[DWMY]", attributes["PatientAge"]):
        dataset.PatientAge = attributes["PatientAge"]
    return dataset


def make_evidence_dataset(slice_ref: SliceRef) -> Dataset:
    """Return the four UIDs that identify the instance of a slice."""
    dataset = Dataset()
    series = slice_ref.header.series
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = series.study_uid, series.series_uid
    dataset.SOPClassUID, dataset.SOPInstanceUID = series.sop_class, slice_ref.header.sop_uid
    return dataset


def get_frame_numbers(slice_ref: SliceRef) -> list[int] | None:
    """Return the Referenced Frame Number of a slice, or None for a single-frame image."""
    return (
        None if slice_ref.header.series.sop_class == uid.CTImageStorage else [slice_ref.frame + 1]
    )


def _make_shared_dataset(stack: Stack) -> Dataset:
    series, image = stack.series, make_study_dataset(stack.series)
    image.SeriesInstanceUID = series.series_uid
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID, image.Modality = uid.CTImageStorage, "CT"
    image.FrameOfReferenceUID = series.frame_of_reference or series.series_uid
    image.PositionReferenceIndicator = clean_text(
        series.study_attributes["PositionReferenceIndicator"], 64
    )
    image.ImageOrientationPatient = format_decimal_strings(stack.slices[0].plane.orientation)
    image.PixelSpacing = format_decimal_strings(stack.slices[0].plane.spacing)
    image.SliceThickness = format_decimal_strings([stack.thickness])[0]
    image.Rows, image.Columns, image.SamplesPerPixel = series.rows, series.columns, 1
    image.PhotometricInterpretation, image.RescaleType = "MONOCHROME2", "HU"
    image.LossyImageCompression = "01" if series.lossy else "00"
    return image


class SanitizedSourceImages:
    """The slices at `indices` of a stack as valid single-frame CT headers, by index in `images`."""

    def __init__(self, stack: Stack, indices: Iterable[int]) -> None:
        self._original_slices: dict[str, SliceRef] = {}
        shared = _make_shared_dataset(stack)
        self.images = {index: self._make_image(shared, stack.slices[index]) for index in indices}

    def _make_image(self, shared: Dataset, slice_ref: SliceRef) -> Dataset:
        image = Dataset(dict(shared.items()))
        image.file_meta = shared.file_meta
        image.SOPInstanceUID = (
            create_uid() if get_frame_numbers(slice_ref) else slice_ref.header.sop_uid
        )
        self._original_slices[image.SOPInstanceUID] = slice_ref
        image.ImagePositionPatient = format_decimal_strings(slice_ref.plane.position)
        image.RescaleSlope, image.RescaleIntercept = format_decimal_strings(
            [slice_ref.plane.slope, slice_ref.plane.intercept]
        )
        return image

    def restore_frame_references(self, result: Dataset) -> None:
        """Redirect the references in `result` from the single-frame copies to the multi-frame originals."""
        if not any(get_frame_numbers(slice_ref) for slice_ref in self._original_slices.values()):
            return
        for element in list(result.iterall()):
            if element.VR != "SQ":
                continue
            unique = {}
            for item in element.value:
                if slice_ref := self._original_slices.get(item.get("ReferencedSOPInstanceUID", "")):
                    item.ReferencedSOPClassUID = slice_ref.header.series.sop_class
                    item.ReferencedSOPInstanceUID = slice_ref.header.sop_uid
                    is_whole_instance = element.keyword == "ReferencedInstanceSequence"
                    if not is_whole_instance:
                        item.ReferencedFrameNumber = get_frame_numbers(slice_ref)
                    unique[slice_ref.header.sop_uid, is_whole_instance or slice_ref.frame] = item
            if unique:
                element.value = list(unique.values())
