"""Parses the attributes that the pipeline needs from a DICOM file, without decoding its pixels."""

import io
import math
import re
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from agent import PRODUCT
from agent.dicom.elements import (
    get_datetime,
    get_first_item,
    get_functional_group,
    get_numbers,
    get_optional_numbers,
    get_text,
    get_value,
    iter_items,
    parse_dicom_date,
)
from agent.dicom.encoding.bounded_reader import (
    PixelDataLocation,
    ensure_transfer_syntax,
    read_to_pixels,
)
from agent.dicom.encoding.header_cache import UNDEFINED_LENGTH
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.sop_classes import ANNOTATION_CLASSES, CT_CLASSES, DECODABLE_SYNTAXES
from agent.runtime import limits
from cadcore.base_model import FrozenModel
from cadcore.errors import InputError

InstanceKind = Literal["ct", "mark", "rejection", "own", "other"]

# IOCM: rejected for quality, for patient safety, or for a wrong worklist entry.
_REJECTION_TITLES = ("113001", "113037", "113038")
_IGNORED_TITLES = ("113039", "113701", "113030")  # Retention expired, dose report, manifest.
_SYNTAX = Tag("TransferSyntaxUID")
_CONTOUR_DATA = Tag("ContourData")
_INSTANCE_NUMBER = int(Tag("InstanceNumber"))
_FRAMES = int(Tag("NumberOfFrames"))
_PHANTOMS: dict[str, Literal["body", "head"]] = {"113690": "head", "113691": "body"}


class NotDicomError(InputError):
    """The file is no DICOM instance, as opposed to a damaged one."""


class ImagePlane(NamedTuple):
    """Geometry of one frame in patient coordinates (mm), and its rescale to HU. A missing tuple is empty."""

    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float
    slope: float
    intercept: float


class SopReference(NamedTuple):
    """Identifies a result object of an earlier revision."""

    sop_class: str
    sop_uid: str
    series_uid: str


class SeriesAttributes(FrozenModel):
    """The attributes that all images of one reconstruction share. Stored as JSON."""

    patient: Annotated[PatientIdentity, Field(alias="person")]
    age: float | None
    study_uid: str
    series_uid: str
    sop_class: str
    frame_of_reference: str
    accession: str
    study_date: datetime | None
    description: str
    series_description: str
    protocol: str
    body_part: str
    station: str
    image_type: str
    kernel: str
    lossy: bool
    # By keyword. They are copied into results, so that a PACS stores those with the study.
    study_attributes: Annotated[dict[str, str], Field(alias="filing")]
    rows: int
    columns: int
    # Bits Stored and whether signed, if the pixel data is uncompressed 16-bit little endian.
    native_format: Annotated[tuple[int, bool] | None, Field(alias="plain")]
    kvp: float | None = None
    ctdi_phantom: Literal["body", "head"] | None = None
    # Series Date and Content Date, which resolve a conflict of Study and Acquisition Date.
    other_dates: tuple[date, ...] = ()
    contrast_agent: bool = False
    series_number: Annotated[int | None, Field(alias="number")] = None
    scanner_model: str = ""
    # Attributes of the imaging request, by keyword.
    request: dict[str, str] = {}


class Header(FrozenModel):
    """The parsed attributes of one instance, with an `ImagePlane` for each CT frame. Stored as JSON."""

    path: Path
    sop_uid: str
    kind: InstanceKind
    series: SeriesAttributes
    acquired: datetime | None
    acquisition: str = ""
    instance_number: int = 0
    # CRC-32 of the middle of the pixel data, to detect duplicate images.
    pixel_checksum: Annotated[int, Field(alias="pixel_sample")] = 0
    planes: tuple[ImagePlane, ...] = ()
    pixel_offset: int = 0
    ctdi_vol: float | None = None
    # UIDs that an annotation or a rejection note references.
    referenced_series: tuple[str, ...] = ()
    referenced_instances: tuple[str, ...] = ()


_STUDY_KEYWORDS = (
    "StudyID",
    "StudyTime",
    "PatientSex",
    "PatientAge",
    "ReferringPhysicianName",
    "PositionReferenceIndicator",
)
_REQUEST_KEYWORDS = (
    "RequestedProcedureID",
    "RequestedProcedureDescription",
    "PlacerOrderNumberImagingServiceRequest",
    "FillerOrderNumberImagingServiceRequest",
)
_SERIES_TAGS = [
    int(Tag(keyword))
    for keyword in """SpecificCharacterSet PatientID IssuerOfPatientID PatientName PatientBirthDate
    PatientSex PatientAge StudyInstanceUID SeriesInstanceUID SOPClassUID FrameOfReferenceUID
    AccessionNumber StudyDate StudyTime StudyDescription SeriesDescription ProtocolName
    BodyPartExamined StationName ImageType ConvolutionKernel Rows Columns BitsAllocated BitsStored
    PixelRepresentation SamplesPerPixel Manufacturer ManufacturerModelName ImageOrientationPatient
    PixelSpacing SliceThickness RescaleSlope RescaleIntercept LossyImageCompression StudyID
    ReferringPhysicianName PositionReferenceIndicator KVP CTDIPhantomTypeCodeSequence SeriesDate
    ContentDate ContrastBolusAgent SeriesNumber RequestAttributesSequence""".split()  # noqa: SIM905
] + [int(Tag(keyword)) for keyword in _REQUEST_KEYWORDS]
_TIME_TAGS = [
    int(Tag(keyword))
    for keyword in """AcquisitionDateTime AcquisitionDate AcquisitionTime AcquisitionNumber SeriesDate
    SeriesTime StudyDate StudyTime TimezoneOffsetFromUTC""".split()  # noqa: SIM905
]
_DOSE_TAGS = [int(Tag("CTDIvol"))]
_parse_cache: dict[tuple[Any, ...], Any] = {}


def read_dataset(content: bytes) -> Dataset:
    """Parse the bytes of a file. Reading from memory bounds the allocation for a corrupt element length."""
    return ensure_transfer_syntax(dcmread(io.BytesIO(content), force=True))


def may_be_dicom(prefix: bytes) -> bool:
    """Return whether a file's first 132 bytes have the DICM marker, or start with group 2 or 8."""
    return prefix[128:132] == b"DICM" or prefix[:2] in (b"\x02\0", b"\x08\0")


def check_object_size(size: int) -> None:
    """Raise `InputError` if `size`, in bytes, exceeds the limit for one object."""
    if size > limits.MAX_OBJECT_BYTES:
        raise InputError(
            f"the object is over the limit of {limits.MAX_OBJECT_BYTES >> 20:,} MiB: size={size:,} bytes"
        )


def read_header(path: Path) -> Header:
    """Parse the file at `path`. Raise `InputError` if it is truncated, malformed or exceeds a limit."""
    with path.open("rb") as file:
        check_object_size(path.stat().st_size)
        if not may_be_dicom(file.read(132)):
            raise NotDicomError("not a DICOM file")
        return _read_checked_header(path, file)


def _read_checked_header(path: Path, file: IO[bytes]) -> Header:
    try:
        return _build_header(path, *read_to_pixels(file))
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"sequences are nested over {limits.MAX_SR_DEPTH} deep") from None
    except Exception as error:  # pydicom raises many exception types for a damaged file.
        raise InputError(f"the file is truncated or damaged ({type(error).__name__})") from None


def _build_header(path: Path, dataset: Dataset, pixels: PixelDataLocation | None) -> Header:
    if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        raise NotDicomError("a DICOMDIR")
    # Raw elements, keyed by int because pydicom's tags compare slowly.
    elements: dict[int, Any] = {int(tag): element for tag, element in dataset.items()}
    last_element = elements[max(elements)]
    if isinstance(last_element, RawDataElement) and UNDEFINED_LENGTH > last_element.length > len(
        last_element.value or b""
    ):
        raise InputError("the file is truncated")
    series, is_own_result, shared_plane = _parse_cached(
        dataset, elements, _SERIES_TAGS, _parse_series_attributes
    )
    sop_uid = get_text(dataset, "SOPInstanceUID")
    if not (sop_uid and series.series_uid and series.study_uid):
        raise InputError("the file is truncated, or lacks a study, series or instance UID")
    kind = "own" if is_own_result else _classify_instance(dataset, series.sop_class)
    if pixels and kind in ("ct", "mark"):
        frame_count = _parse_raw_integer(elements.get(_FRAMES)) or 1
        decoded_bits = (
            frame_count
            * series.rows
            * series.columns
            * (1 if get_value(dataset, "BitsAllocated") == 1 else 16)
        )
        if decoded_bits > 8 * limits.MAX_OBJECT_BYTES:
            raise InputError(
                f"its pixels unpack to over the limit of {limits.MAX_OBJECT_BYTES >> 20:,} MiB"
            )
    if kind != "ct":
        referenced_series, referenced_instances = (
            _collect_references(dataset) if kind in ("mark", "rejection") else ((), ())
        )
        return Header(
            path=path,
            sop_uid=sop_uid,
            kind=kind,
            series=series,
            acquired=get_datetime(
                dataset, "Content", "PresentationCreation", "StructureSet", "Series"
            ),
            referenced_series=referenced_series,
            referenced_instances=referenced_instances,
        )
    if min(series.rows, series.columns) < 0:
        raise InputError(f"Rows={series.rows} and Columns={series.columns} must not be negative")
    if series.rows * series.columns > limits.MAX_SLICE_PIXELS:
        raise InputError(f"the image is over the limit of {limits.MAX_SLICE_PIXELS:,} pixels")
    planes = _parse_planes(dataset, series, shared_plane)
    if pixels is None or (
        series.native_format and pixels.length < 2 * series.rows * series.columns * len(planes)
    ):
        raise InputError("the file is truncated: pixel data is missing")
    acquired, acquisition = _parse_cached(dataset, elements, _TIME_TAGS, _parse_timing)
    return Header(
        path=path,
        sop_uid=sop_uid,
        kind=kind,
        series=series,
        acquired=acquired,
        acquisition=acquisition,
        instance_number=_parse_raw_integer(elements.get(_INSTANCE_NUMBER)),
        pixel_checksum=pixels.checksum,
        planes=planes,
        pixel_offset=pixels.offset,
        ctdi_vol=_parse_cached(dataset, elements, _DOSE_TAGS, _parse_dose)[0]
        if series.sop_class == uid.CTImageStorage
        else _parse_dose(dataset)[0],
    )


def _parse_raw_integer(element: Any) -> int:
    """Parse an IS element without pydicom's slow conversion. Return 0 if it is missing or malformed."""
    raw = element.value if element is not None else None
    digits = raw.strip(b" \0+") if isinstance(raw, bytes) else b""
    return int(digits) if digits.isdigit() and len(digits) < 13 else 0


def _parse_cached(dataset: Dataset, elements: dict[int, Any], tags: list[int], parse: Any) -> Any:
    """Return `parse(dataset)`, memoized on the raw values of `tags`.

    Slices repeat most of their header, and converting it costs more than reading the file.
    """
    values = (elements[tag].value if tag in elements else None for tag in tags)
    key = (
        parse,
        dataset.file_meta[_SYNTAX].value,
        *(raw if isinstance(raw, bytes) else repr(raw) for raw in values),
    )
    if (parsed := _parse_cache.get(key)) is None:
        if len(_parse_cache) > 512:
            _parse_cache.clear()
        parsed = _parse_cache[key] = parse(dataset)
    return parsed


def _parse_dose(dataset: Dataset) -> tuple[float | None]:
    return (_get_mean_over_frames(dataset, "CTExposureSequence", "CTDIvol"),)


def _parse_timing(dataset: Dataset) -> tuple[datetime | None, str]:
    acquired = get_datetime(dataset, "Acquisition", "Series", "Study")
    study_time = get_datetime(dataset, "Study")
    # Some scanners keep the study's date for a series made after midnight.
    if (
        acquired
        and study_time
        and acquired.date() == study_time.date() < date.max
        and study_time - acquired > timedelta(hours=22)
    ):
        acquired += timedelta(days=0 if acquired.time() == time() else 1)
    return acquired, get_text(dataset, "AcquisitionNumber")


def _parse_age(dataset: Dataset) -> float | None:
    """Return the age in years. Anonymisers write 000Y if it is unknown, or keep only the year of birth."""
    age = get_text(dataset, "PatientAge").upper()
    birth_year = get_text(dataset, "PatientBirthDate")[:4]
    years_per_unit = {"Y": 1, "M": 1 / 12, "W": 1 / 52, "D": 1 / 365}.get(age[-1:], 1)
    if (digits := age.rstrip("YMWD")).isdecimal() and len(digits) < 4 and int(digits):
        return int(digits) * years_per_unit
    study_date = get_datetime(dataset, "Study")
    is_known = study_date and birth_year.isdecimal() and 1901 < int(birth_year) < study_date.year
    return study_date.year - int(birth_year) if study_date and is_known else None


def _has_contrast_agent(dataset: Dataset) -> bool:
    agent = get_text(dataset, "ContrastBolusAgent").lower()
    return agent not in ("", "no", "none", "n/a", "0") and not agent.startswith(
        ("no ", "oral", "without")
    )


def _parse_series_attributes(dataset: Dataset) -> tuple[SeriesAttributes, bool, ImagePlane]:
    """Return the attributes, whether the object is one of the product's results, and its plane."""
    is_native = (
        dataset.file_meta.TransferSyntaxUID in DECODABLE_SYNTAXES[:2]
        and dataset.get("BitsAllocated") == 16
        and dataset.get("SamplesPerPixel", 1) == 1
    )
    series = SeriesAttributes(
        patient=PatientIdentity.from_dataset(dataset),
        age=_parse_age(dataset),
        study_uid=get_text(dataset, "StudyInstanceUID"),
        series_uid=get_text(dataset, "SeriesInstanceUID"),
        sop_class=get_text(dataset, "SOPClassUID"),
        frame_of_reference=get_text(dataset, "FrameOfReferenceUID"),
        accession=get_text(dataset, "AccessionNumber"),
        study_date=get_datetime(dataset, "Study"),
        description=get_text(dataset, "StudyDescription"),
        series_description=get_text(dataset, "SeriesDescription"),
        protocol=get_text(dataset, "ProtocolName"),
        body_part=get_text(dataset, "BodyPartExamined"),
        station=get_text(dataset, "StationName"),
        image_type=get_text(dataset, "ImageType").upper(),
        kernel=get_text(
            _get_technique_group(dataset, "CTReconstructionSequence"), "ConvolutionKernel"
        ),
        lossy=get_text(dataset, "LossyImageCompression") == "01",
        study_attributes={keyword: get_text(dataset, keyword) for keyword in _STUDY_KEYWORDS},
        rows=get_value(dataset, "Rows") or 0,
        columns=get_value(dataset, "Columns") or 0,
        native_format=(dataset.get("BitsStored") or 16, bool(dataset.get("PixelRepresentation")))
        if is_native
        else None,
        other_dates=tuple(
            day
            for keyword in ("SeriesDate", "ContentDate")
            if (day := parse_dicom_date(get_text(dataset, keyword)))
        ),
        scanner_model=" ".join(
            filter(
                None,
                (
                    get_text(dataset, keyword)
                    for keyword in ("Manufacturer", "ManufacturerModelName")
                ),
            )
        ),
        contrast_agent=_has_contrast_agent(dataset),
        series_number=int(digits)
        if re.fullmatch(r"[+-]?\d{1,10}", digits := get_text(dataset, "SeriesNumber"))
        else None,
        request={
            keyword: value
            for source in (dataset, get_first_item(dataset, "RequestAttributesSequence"))
            for keyword in _REQUEST_KEYWORDS
            if (value := get_text(source, keyword))
        },
        kvp=_get_mean_over_frames(dataset, "CTXRayDetailsSequence", "KVP"),
        ctdi_phantom=_PHANTOMS.get(
            get_text(
                get_first_item(
                    _get_technique_group(dataset, "CTExposureSequence"),
                    "CTDIPhantomTypeCodeSequence",
                ),
                "CodeValue",
            )
        ),
    )
    is_own_result = PRODUCT in (
        get_text(dataset, "Manufacturer"),
        get_text(dataset, "ManufacturerModelName"),
    )
    return (
        series,
        is_own_result and series.sop_class not in CT_CLASSES,
        _parse_plane(dataset, dataset, dataset, dataset),
    )


def _get_technique_group(dataset: Dataset, group: str) -> Dataset:
    """Return the functional group `group` of an enhanced object, or else `dataset` itself."""
    return (
        get_functional_group(
            dataset, get_first_item(dataset, "PerFrameFunctionalGroupsSequence"), group
        )
        or dataset
    )


def _get_mean_over_frames(dataset: Dataset, group: str, keyword: str) -> float | None:
    """Return the mean of the positive values of `keyword`. Unreadable values are ignored."""
    sources = [*iter_items(dataset, "PerFrameFunctionalGroupsSequence", group)] or [
        _get_technique_group(dataset, group)
    ]
    values = [
        value
        for source in sources
        for value in get_optional_numbers(source, keyword)
        if 0 < value < math.inf
    ]
    return sum(values) / len(values) if values else None


def _classify_instance(dataset: Dataset, sop_class: str) -> InstanceKind:
    if sop_class in CT_CLASSES:
        return "ct"
    title = get_text(get_first_item(dataset, "ConceptNameCodeSequence"), "CodeValue")
    if sop_class not in ANNOTATION_CLASSES or title in _IGNORED_TITLES:
        return "other"
    return "rejection" if title in _REJECTION_TITLES else "mark"


def _parse_plane(
    position: Dataset, orientation: Dataset, measures: Dataset, rescale: Dataset
) -> ImagePlane:
    return ImagePlane(
        _get_finite_numbers(position, "ImagePositionPatient"),
        _get_finite_numbers(orientation, "ImageOrientationPatient"),
        _get_finite_numbers(measures, "PixelSpacing"),
        next((mm for mm in get_optional_numbers(measures, "SliceThickness") if 0 < mm < 1000), 0.0),
        (*_get_finite_numbers(rescale, "RescaleSlope"), 1.0)[0],
        (*_get_finite_numbers(rescale, "RescaleIntercept"), 0.0)[0],
    )


def _get_finite_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    values = get_numbers(dataset, keyword)
    return values if all(map(math.isfinite, values)) else ()


def parse_frame_planes(dataset: Dataset) -> tuple[ImagePlane, ...]:
    """Return the plane of each frame of a multi-frame object, from its functional groups."""
    groups = ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation")
    return tuple(
        _parse_plane(
            *(get_functional_group(dataset, frame, f"{group}Sequence") for group in groups)
        )
        for frame in iter_items(dataset, "PerFrameFunctionalGroupsSequence")
    )


def _parse_planes(
    dataset: Dataset, series: SeriesAttributes, shared_plane: ImagePlane
) -> tuple[ImagePlane, ...]:
    if series.sop_class == uid.CTImageStorage:
        return (
            shared_plane._replace(position=_get_finite_numbers(dataset, "ImagePositionPatient")),
        )
    return parse_frame_planes(dataset)


def _collect_references(dataset: Dataset) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the Series Instance UIDs and the SOP Instance UIDs that any sequence references."""
    series: dict[str, None] = {}
    instances: dict[str, None] = {}
    pending = [(dataset, 0)]
    while pending:
        item, depth = pending.pop()
        if depth > limits.MAX_SR_DEPTH:
            raise InputError(f"sequences are nested over {limits.MAX_SR_DEPTH} deep")
        if depth:
            series[get_text(item, "SeriesInstanceUID")] = instances[
                get_text(item, "ReferencedSOPInstanceUID")
            ] = None
        # Converting a structure set's coordinates takes seconds.
        elements = (item[tag] for tag in sorted(item.keys() - {_CONTOUR_DATA}))
        pending += [
            (child, depth + 1)
            for element in elements
            if element.VR == "SQ"
            for child in element.value
        ]
    return tuple(filter(None, series)), tuple(filter(None, instances))
