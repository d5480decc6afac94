"""Wraps rendered images as secondary captures, and the history as an encapsulated PDF."""

from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import uid

from agent.dicom.results.source_images import (
    ResultContext,
    add_equipment,
    create_uid,
    make_study_dataset,
    replace_equipment,
)


def build_capture(
    context: ResultContext,
    image: Image.Image,
    series_arguments: dict[str, Any],
    instance_number: int,
) -> hd.sc.SCImage:
    """Return the RGB `image` as a secondary capture in the series of `series_arguments`."""
    arguments: dict[str, Any] = {
        **series_arguments,
        "sop_instance_uid": create_uid(),
        "instance_number": instance_number,
    }
    capture = hd.sc.SCImage(
        pixel_array=np.asarray(image),
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=context.series.study_uid,
        **arguments,
    )
    capture.update(make_study_dataset(context.series))
    # highdicom requires an orientation, but a page of several sections has none.
    capture.PatientOrientation = []
    capture.ConversionType = "WSD"
    capture.ImageType = ["DERIVED", "SECONDARY"]
    capture.BodyPartExamined = "CHEST"
    # The image shows the examination's date.
    capture.BurnedInAnnotation = "YES"
    replace_equipment(capture, context.findings.models)
    return capture


def build_pdf_document(context: ResultContext, pdf: bytes) -> hd.SOPClass:
    """Return the patient's history `pdf` as an Encapsulated PDF in a new series."""
    document = hd.SOPClass(
        study_instance_uid=context.series.study_uid,
        sop_class_uid=uid.EncapsulatedPDFStorage,
        modality="DOC",
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        **context.make_series_arguments("history", 5),
    )
    document.update(make_study_dataset(context.series))
    document.ConversionType = "WSD"
    document.BurnedInAnnotation = "YES"
    document.AcquisitionDateTime = ""
    document.ConceptNameCodeSequence = []
    document.DocumentTitle = "Lung nodule history"
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.EncapsulatedDocumentLength = len(pdf)
    document.EncapsulatedDocument = pdf + b"\0" if len(pdf) % 2 else pdf
    add_equipment(document, context.findings.models)
    return document
