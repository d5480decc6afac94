"""The IOCM rejection note that withdraws a wrong revision.

It is built from an object that was sent, and not from the study, which may have moved to another
patient since. The node's own process writes it, so this module does not import highdicom.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydicom import Dataset, FileMetaDataset, uid

from agent import PRODUCT, get_version
from agent.dicom.header import SopReference

PATIENT_SAFETY_TITLE = "113037", "Rejected for Patient Safety Reasons"
QUALITY_TITLE = "113001", "Rejected for Quality Reasons"
IMAGE_CLASSES = (uid.SecondaryCaptureImageStorage, uid.SegmentationStorage)
_DESCRIPTION_CONCEPT = "113012", "Key Object Description"
_COPIED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL_COPIED_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
# The last series number of a revision's block of ten, which starts at 9000 + 10 * revision.
_SERIES_NUMBER_BASE = 9009


def build_withdrawal_note(
    sent_object: Dataset,
    references: Sequence[SopReference],
    revision: int,
    title: tuple[str, str],
    description: str,
    now: datetime,
) -> Dataset:
    """Return a key object selection (TID 2010) that rejects `references`, the objects of `revision`.

    Patient and study are those of `sent_object`. `title` is a DCM code value with its meaning.
    """
    note = _make_item(
        SpecificCharacterSet="ISO_IR 192",
        **{keyword: str(sent_object.get(keyword) or "") for keyword in _COPIED_KEYWORDS},
        **{
            keyword: sent_object.get(keyword)
            for keyword in _OPTIONAL_COPIED_KEYWORDS
            if keyword in sent_object
        },
        SOPClassUID=uid.KeyObjectSelectionDocumentStorage,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        Modality="KO",
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        SeriesNumber=_SERIES_NUMBER_BASE + 10 * revision,
        SeriesDescription=f"{PRODUCT} withdrawal of revision {revision}",
        ReferencedPerformedProcedureStepSequence=[],
        Manufacturer=PRODUCT,
        ManufacturerModelName=PRODUCT,
        SoftwareVersions=get_version(),
        InstanceNumber=1,
        ContentDate=f"{now:%Y%m%d}",
        ContentTime=f"{now:%H%M%S}",
        CurrentRequestedProcedureEvidenceSequence=[
            _make_evidence_item(sent_object.StudyInstanceUID, references)
        ],
        ValueType="CONTAINER",
        ConceptNameCodeSequence=[_make_code_item(*title)],
        ContinuityOfContent="SEPARATE",
        ContentTemplateSequence=[_make_item(MappingResource="DCMR", TemplateIdentifier="2010")],
        ContentSequence=[
            _make_item(
                RelationshipType="CONTAINS",
                ValueType="TEXT",
                ConceptNameCodeSequence=[_make_code_item(*_DESCRIPTION_CONCEPT)],
                TextValue=description,
            ),
            *(
                _make_item(
                    RelationshipType="CONTAINS",
                    ValueType="IMAGE" if reference.sop_class in IMAGE_CLASSES else "COMPOSITE",
                    ReferencedSOPSequence=[_make_sop_item(reference)],
                )
                for reference in references
            ),
        ],
    )
    note.file_meta = FileMetaDataset()
    note.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return note


def _make_item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def _make_code_item(value: str, meaning: str) -> Dataset:
    return _make_item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _make_sop_item(reference: SopReference) -> Dataset:
    return _make_item(
        ReferencedSOPClassUID=reference.sop_class, ReferencedSOPInstanceUID=reference.sop_uid
    )


def _make_evidence_item(study_uid: str, references: Sequence[SopReference]) -> Dataset:
    items_by_series: dict[str, list[Dataset]] = {}
    for reference in references:
        items_by_series.setdefault(reference.series_uid, []).append(_make_sop_item(reference))
    return _make_item(
        StudyInstanceUID=study_uid,
        ReferencedSeriesSequence=[
            _make_item(SeriesInstanceUID=series_uid, ReferencedSOPSequence=items)
            for series_uid, items in items_by_series.items()
        ],
    )
