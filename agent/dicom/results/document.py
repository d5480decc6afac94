"""Wraps a content tree in an SR document, with its request, signature, evidence and predecessors."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset, uid

from agent import PRODUCT
from agent.dicom.header import SopReference
from agent.dicom.results import codes
from agent.dicom.results.content import make_dataset
from agent.dicom.results.source_images import (
    ResultContext,
    clean_text,
    create_uid,
    make_study_dataset,
    replace_equipment,
)
from cadcore.findings import Findings

_MAX_REQUEST_LENGTHS = {
    "RequestedProcedureID": 16,
    "RequestedProcedureDescription": 64,
    "PlacerOrderNumberImagingServiceRequest": 64,
    "FillerOrderNumberImagingServiceRequest": 64,
}


def build_sr_document(
    context: ResultContext,
    sop_class: str,
    root: Dataset,
    evidence: Sequence[Dataset],
    title: str,
    series_number_offset: int,
) -> hd.SOPClass:
    """Return an SR of `sop_class` whose content tree is `root`.

    `evidence` identifies each instance that `root` references, starting with one of the current
    study. `title` goes into the Series Description.
    """
    findings = context.findings
    predecessors = [item for item in context.predecessors if item.sop_class == sop_class]
    # highdicom requires evidence, but a report without nodules references no instance.
    placeholder = SopReference(uid.CTImageStorage, create_uid(), context.series.series_uid)
    # highdicom deep-copies and searches the tree that it is given, which takes 0.1 s for each
    # nodule. It therefore gets only the root item, and the children are attached afterwards.
    root_item = Dataset(dict(root.items()))
    root_item.add_new("ContentSequence", "SQ", [])
    document = hd.sr.Comprehensive3DSR(
        content=root_item,
        previous_versions=make_reference_datasets(context, predecessors) or None,
        coding_schemes=[
            hd.coding_schemes.CodingSchemeIdentificationItem(
                codes.PRIVATE_SCHEME, f"{PRODUCT} terms"
            )
        ],
        **_make_status_arguments(findings),
        **make_source_arguments(
            context, evidence or make_reference_datasets(context, [placeholder])
        ),
        **context.make_series_arguments(title, series_number_offset),
    )
    document.add(root["ContentSequence"])
    if not evidence:
        del document.CurrentRequestedProcedureEvidenceSequence
    if signature := findings.signature:
        # highdicom writes the current time.
        document.VerifyingObserverSequence[
            0
        ].VerificationDateTime = f"{signature.at:%Y%m%d%H%M%S%z}"
    # highdicom has no class for the Chest CAD SR, whose IOD has the same modules.
    document.SOPClassUID = document.file_meta.MediaStorageSOPClassUID = uid.UID(sop_class)
    replace_equipment(document, findings.models)
    return document


def make_source_arguments(context: ResultContext, evidence: Sequence[Dataset]) -> dict[str, Any]:
    """Return highdicom's `evidence` and `requested_procedures` for an SR or a key object selection.

    highdicom copies patient and study from the first evidence, so that gets the sanitized attributes.
    """
    source = make_study_dataset(context.series)
    for keyword in ("SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID"):
        setattr(source, keyword, evidence[0].get(keyword))
    request = context.series.request
    procedure = make_dataset(
        StudyInstanceUID=source.StudyInstanceUID,
        AccessionNumber=source.AccessionNumber,
        ReferencedStudySequence=[],
        RequestedProcedureCodeSequence=[],
        **{
            keyword: clean_text(request.get(keyword, ""), max_length)
            for keyword, max_length in _MAX_REQUEST_LENGTHS.items()
        },
    )
    return {
        "evidence": [source, *evidence[1:]],
        "requested_procedures": [procedure] if request or source.AccessionNumber else None,
    }


def make_reference_datasets(
    context: ResultContext, references: Iterable[SopReference]
) -> list[Dataset]:
    """Return a dataset with the identifying UIDs of each of `references`, in the current study."""
    return [
        make_dataset(
            StudyInstanceUID=context.series.study_uid,
            SeriesInstanceUID=reference.series_uid,
            SOPClassUID=reference.sop_class,
            SOPInstanceUID=reference.sop_uid,
        )
        for reference in references
    ]


def _make_status_arguments(findings: Findings) -> dict[str, Any]:
    """DICOM allows VERIFIED only with COMPLETE, so a signed report is never PARTIAL."""
    if signature := findings.signature:
        return {
            "is_complete": True,
            "is_final": findings.is_final,
            "is_verified": True,
            "verifying_observer_name": clean_text(re.sub("[=^]", " ", signature.by), 63) + "^",
            "verifying_organization": f"{PRODUCT} at this site",
        }
    is_complete = findings.is_final or not (findings.incomplete or findings.refusal)
    return {"is_complete": is_complete, "is_final": findings.is_final}
