"""Reads annotations from grayscale softcopy presentation states."""

from collections.abc import Iterator

import numpy as np
from pydicom import Dataset

from agent.dicom.annotations.label_parser import (
    get_software_name,
    is_software_generated,
    parse_label,
)
from agent.dicom.annotations.types import (
    Annotation,
    ImageIndex,
    make_graphic_seed,
    pixel_to_patient_coordinates,
)
from agent.dicom.elements import get_first_item, get_numbers, get_text, iter_items
from agent.dicom.stack import SliceRef
from cadcore.base_model import Array
from cadcore.errors import InputError


def read_gsps(dataset: Dataset, images: ImageIndex) -> Iterator[Annotation]:
    """Yield an annotation for each graphic or anchored text of the presentation state `dataset`."""
    for item in iter_items(dataset, "GraphicAnnotationSequence"):
        try:
            yield from _read_graphic_annotation(dataset, item, images)
        except InputError as error:
            yield Annotation().reject(error)


def _read_graphic_annotation(
    dataset: Dataset, annotation: Dataset, images: ImageIndex
) -> Iterator[Annotation]:
    references = list(iter_items(annotation, "ReferencedImageSequence")) or list(
        iter_items(dataset, "ReferencedSeriesSequence", "ReferencedImageSequence")
    )
    referenced_slices = [
        image for reference in references for image in images.resolve_reference(reference)
    ]
    if len(referenced_slices) != 1:
        raise InputError("the annotation is on many images at once, so it marks no one place")
    image, texts = referenced_slices[0], list(iter_items(annotation, "TextObjectSequence"))
    compounds = list(iter_items(annotation, "CompoundGraphicSequence"))
    # Simple graphics repeat each compound one for viewers that cannot draw it.
    simple = [
        graphic
        for graphic in iter_items(annotation, "GraphicObjectSequence")
        if not (compounds and "CompoundGraphicInstanceID" in graphic)
    ]
    shapes = [
        (
            get_text(shape_item, "GraphicType"),
            get_numbers(shape_item, "GraphicData"),
            get_text(shape_item, "GraphicAnnotationUnits"),
        )
        for shape_item in simple
    ] + [
        (
            get_text(shape_item, "CompoundGraphicType"),
            get_numbers(shape_item, "GraphicData"),
            get_text(shape_item, "CompoundGraphicUnits"),
        )
        for shape_item in compounds
    ]
    labels = [get_text(item, "UnformattedTextValue") for item in texts]
    labelled = [(shape, " ".join(labels) if len(shapes) == 1 else "") for shape in shapes]
    for item, label in zip(texts, labels, strict=True):
        # Beside a graphic, text is its caption, unless a line ties it to a point of its own.
        if "AnchorPoint" in item and (not shapes or item.get("AnchorPointVisibility") == "Y"):
            anchor = (
                "POINT",
                get_numbers(item, "AnchorPoint"),
                get_text(item, "AnchorPointAnnotationUnits"),
            )
            labelled.append((anchor, label))
    if not labelled:
        raise InputError("the annotation is a label that points at nothing")
    for (graphic_type, data, units), label in labelled:
        points = np.reshape(data, (-1, 2))
        if units == "DISPLAY":
            points = _convert_display_units(dataset, image, points)
        seed = make_graphic_seed(
            graphic_type,
            pixel_to_patient_coordinates(image, points),
            parse_label(label),
            is_arrow=graphic_type == "ARROW",
        )
        software_name = get_software_name(dataset) if is_software_generated(dataset) else None
        yield Annotation(seed=seed, image=image.header, software_name=software_name)


def _convert_display_units(dataset: Dataset, image: SliceRef, fractions: Array) -> Array:
    """Convert `fractions` of the displayed area, after its rotation and flip, to pixel coordinates."""
    area = get_first_item(dataset, "DisplayedAreaSelectionSequence")
    for selection in iter_items(dataset, "DisplayedAreaSelectionSequence"):
        references = iter_items(selection, "ReferencedImageSequence")
        if any(
            get_text(reference, "ReferencedSOPInstanceUID") == image.header.sop_uid
            for reference in references
        ):
            area = selection
    series = image.header.series
    corners = np.array(
        [
            get_numbers(area, "DisplayedAreaTopLeftHandCorner") or (1, 1),
            get_numbers(area, "DisplayedAreaBottomRightHandCorner")
            or (series.columns, series.rows),
        ]
    )
    x, y = fractions.T
    if dataset.get("ImageHorizontalFlip") == "Y":
        x = 1 - x
    for _ in range(int(dataset.get("ImageRotation") or 0) // 90):
        x, y = y, 1 - x
    return np.asarray(
        corners.min(axis=0) - 1 + np.column_stack([x, y]) * (np.ptp(corners, axis=0) + 1)
    )
