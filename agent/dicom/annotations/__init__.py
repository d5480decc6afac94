"""Reads a study's annotations from SR, SEG, GSPS, RTSTRUCT and KO objects."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pydicom import Dataset, uid

from agent.dicom.annotations.gsps import read_gsps
from agent.dicom.annotations.rtstruct import read_rtstruct
from agent.dicom.annotations.seg import read_seg
from agent.dicom.annotations.sr import read_key_objects, read_sr
from agent.dicom.annotations.types import Annotation, ImageIndex
from agent.dicom.elements import get_text, iter_items
from agent.dicom.header import Header, read_dataset
from agent.dicom.sop_classes import LABEL_MAP_STORAGE
from agent.runtime import limits
from cadcore.errors import InputError
from cadcore.findings import ReaderValues

_READERS = {
    uid.SegmentationStorage: read_seg,
    LABEL_MAP_STORAGE: read_seg,
    uid.RTStructureSetStorage: read_rtstruct,
    uid.GrayscaleSoftcopyPresentationStateStorage: read_gsps,
    uid.KeyObjectSelectionDocumentStorage: read_key_objects,
}


def read_study_annotations(headers: Sequence[Header]) -> list[Annotation]:
    """Return the current annotations among a study's `headers`, oldest first.

    A later document adds to the earlier ones. It replaces a document that it names as its predecessor,
    and an annotation of the same modality with the same Tracking UID.
    """
    images = ImageIndex(headers)
    documents = sorted(
        (
            (header, read_dataset(header.path.read_bytes()))
            for header in headers
            if header.kind == "mark"
        ),
        key=lambda document: (document[0].acquired or datetime.min, document[0].sop_uid),
    )
    superseded_uids = {
        sop_uid for _, dataset in documents for sop_uid in _get_predecessor_uids(dataset)
    }
    current: list[tuple[str, Annotation]] = []
    for header, dataset in documents:
        if header.sop_uid not in superseded_uids:
            modality = get_text(dataset, "Modality")
            annotations = _read_document(header, dataset, images)
            replaced_keys = {
                (modality, annotation.tracking_uid)
                for annotation in annotations
                if annotation.tracking_uid
            }
            current = [
                (source_modality, annotation)
                for source_modality, annotation in current
                if (source_modality, annotation.tracking_uid) not in replaced_keys
            ]
            current += [(modality, annotation) for annotation in annotations]
    # A report may hold the reader's values for a mask in another object.
    reader_values = {
        annotation.tracking_uid: annotation.reader_values
        for _, annotation in current
        if annotation.tracking_uid and annotation.reader_values
    }
    annotations = [
        _set_seed_provenance(
            annotation, annotation.reader_values or reader_values.get(annotation.tracking_uid)
        )
        for _, annotation in current
        if annotation.seed or annotation.lobe or annotation.key_image or annotation.problem
    ]
    # Organs and planning aids are sorted last, so that they do not use up the limit.
    annotations.sort(key=lambda annotation: annotation.role is not None)
    if len(annotations) > limits.MAX_STUDY_SEEDS:
        message = f"the study has more than the limit of {limits.MAX_STUDY_SEEDS} marks; the rest are unread"
        annotations = [
            *annotations[: limits.MAX_STUDY_SEEDS],
            Annotation().reject(InputError(message)),
        ]
    return annotations


def _set_seed_provenance(annotation: Annotation, values: ReaderValues | None) -> Annotation:
    """Give the seed the software that made it or, if a reader did, the reader's `values`."""
    if annotation.seed is None:
        return annotation
    if annotation.software_name:
        return replace(annotation, seed=annotation.seed.replace(product=annotation.software_name))
    return replace(annotation, seed=annotation.seed.replace(reader_values=values))


def _read_document(header: Header, dataset: Dataset, images: ImageIndex) -> list[Annotation]:
    annotations: list[Annotation] = []
    try:
        for annotation in _READERS.get(uid.UID(header.series.sop_class), read_sr)(dataset, images):
            # The referenced images' frame of reference takes precedence over the stated one.
            frame_uid = annotation.image.series.frame_of_reference if annotation.image else ""
            if header.series.frame_of_reference:
                frame_uid = frame_uid or images.find_frame_of_reference(header.referenced_instances)
            annotations.append(
                replace(annotation, frame_of_reference=frame_uid or annotation.frame_of_reference)
            )
            if len(annotations) > limits.MAX_STUDY_SEEDS:
                break
    except InputError as error:
        annotations.append(Annotation().reject(error))
    except Exception as error:  # pydicom raises many exception types for a damaged object.
        sop_class_name = uid.UID(header.series.sop_class).name.removesuffix(" Storage")
        annotations.append(
            Annotation().reject(
                InputError(f"the {sop_class_name} is malformed ({type(error).__name__})")
            )
        )
    return annotations


def _get_predecessor_uids(dataset: Dataset) -> list[str]:
    references = [
        *iter_items(
            dataset,
            "PredecessorDocumentsSequence",
            "ReferencedSeriesSequence",
            "ReferencedSOPSequence",
        ),
        *iter_items(dataset, "PredecessorStructureSetSequence"),
    ]
    return [get_text(reference, "ReferencedSOPInstanceUID") for reference in references]
