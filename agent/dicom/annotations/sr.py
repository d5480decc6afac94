"""Reads annotations from structured reports, at any depth of their tree, and from key object selections."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydicom import Dataset, uid

from agent.dicom.annotations.label_parser import get_software_name, parse_label
from agent.dicom.annotations.types import (
    Annotation,
    ImageIndex,
    join_code_meanings,
    make_graphic_seed,
    pixel_to_patient_coordinates,
)
from agent.dicom.elements import (
    get_first_item,
    get_numbers,
    get_optional_numbers,
    get_text,
    iter_items,
)
from agent.dicom.header import Header
from agent.dicom.sop_classes import LABEL_MAP_STORAGE
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM, NoduleType, ReaderValues

_GROUPS = ("125007", "111059")  # Measurement Group, Single Image Finding.
_CENTRE = "111010"
_TRACKING_ID = "112039"
_TRACKING_UID = "112040"
_LABELS = ("121071", "121106", "125309", "112024", _TRACKING_ID)
_SITES = ("363698007", "G-C0E3")
_RENDERING = "111056"
_HIDDEN = "111152"
# Where dwv draws an arrow's tail or a label, which is not the annotated position.
_HANDLES = "Reference Points"
_OBSERVER_TYPE = "121005"
_DEVICE = "121007"
_PERSON = ("121006", "121008")
_ALGORITHM_NAME = "111001"
_LONG_AXIS = ("103339001", "G-A185")
_SHORT_AXIS = ("103340004", "G-A186")
_UNITS_MM = {"mm": 1, "cm": 10}
# The first that matches decides. Some name a mixture, which is no one type.
_TYPE_WORDS: tuple[tuple[str, NoduleType | None], ...] = (
    (r"(part|partly|partially|semi).?solid", "part_solid"),
    (r"mixed|sub.?solid", None),
    (r"non.?solid|ground.?glass", "non_solid"),
    (r"\bsolid\b", "solid"),
)
# Also in a tool's name, such as "ArrowAnnotate", but not in "narrow".
_ARROW = re.compile(r"(?<![A-Za-z])(?i:arrow)|Arrow")
_COMPONENT_CONCEPT = re.compile("calcif|component|core", re.IGNORECASE)


def _get_concept_code(item: Dataset) -> str:
    return get_text(get_first_item(item, "ConceptNameCodeSequence"), "CodeValue")


def _iter_descendants(item: Dataset) -> Iterator[tuple[Dataset, Dataset]]:
    """Yield each item below `item` with its parent, without entering nested groups."""
    for child in iter_items(item, "ContentSequence"):
        yield child, item
        if _get_concept_code(child) not in _GROUPS:
            yield from _iter_descendants(child)


def read_sr(dataset: Dataset, images: ImageIndex) -> Iterator[Annotation]:
    """Yield an annotation for each measurement group, and for each coordinate item outside one."""
    pending = [dataset]
    context = [item for item, _ in _iter_descendants(dataset)]
    while pending:
        group = pending.pop(0)
        content = list(_iter_descendants(group))
        group_items = [item for item, _ in content]
        pending += [item for item in group_items if _get_concept_code(item) in _GROUPS]
        template = Annotation(software_name=_find_software_name(dataset, [*group_items, *context]))
        yield from _read_group(dataset, content, images, template, is_group=group is not dataset)


def _find_software_name(root: Dataset, context: list[Dataset]) -> str | None:
    """Return the authoring software, or None if a person observed or verified it, or no source is named."""
    items_by_concept = {_get_concept_code(item): item for item in reversed(context)}
    observers = {
        get_text(get_first_item(item, "ConceptCodeSequence"), "CodeValue")
        for item in context
        if _get_concept_code(item) == _OBSERVER_TYPE
    }
    is_cad_report = get_text(root, "SOPClassUID") == uid.ChestCADSRStorage
    has_person_observer = not {*items_by_concept, *observers}.isdisjoint(_PERSON)
    is_automatic = is_cad_report or (
        not has_person_observer and (_DEVICE in observers or _ALGORITHM_NAME in items_by_concept)
    )
    if not is_automatic or get_text(root, "VerificationFlag") == "VERIFIED":
        return None
    return get_software_name(
        root, get_text(items_by_concept.get(_ALGORITHM_NAME, Dataset()), "TextValue")
    )


def _parse_reader_values(content: list[Dataset]) -> ReaderValues | None:
    def find_length_mm(concepts: tuple[str, ...]) -> float | None:
        for item in (item for item in content if _get_concept_code(item) in concepts):
            value = get_first_item(item, "MeasuredValueSequence")
            mm_per_unit = _UNITS_MM.get(
                get_text(get_first_item(value, "MeasurementUnitsCodeSequence"), "CodeValue"), 0
            )
            for length in get_optional_numbers(value, "NumericValue"):
                if 1 <= length * mm_per_unit <= MAX_NODULE_SIZE_MM:
                    return round(length * mm_per_unit, 1)
        return None

    code_meanings = join_code_meanings(
        *(
            content_item
            for content_item in content
            if not _COMPONENT_CONCEPT.search(
                join_code_meanings(content_item, sequences=["ConceptNameCodeSequence"])
            )
        ),
        sequences=["ConceptCodeSequence"],
    )
    nodule_type = next(
        (
            nodule_type
            for pattern, nodule_type in _TYPE_WORDS
            if re.search(pattern, code_meanings, re.IGNORECASE)
        ),
        None,
    )
    values = ReaderValues(
        long_axis_mm=find_length_mm(_LONG_AXIS),
        short_axis_mm=find_length_mm(_SHORT_AXIS),
        type=nodule_type,
    )
    return values if values != ReaderValues() else None


def _read_group(
    root: Dataset,
    content: list[tuple[Dataset, Dataset]],
    images: ImageIndex,
    template: Annotation,
    is_group: bool,
) -> Iterator[Annotation]:
    def join_values(*concepts: str) -> str:
        matching_items = [item for item, _ in content if _get_concept_code(item) in concepts]
        matching_items += [
            child for item in matching_items for child in iter_items(item, "ContentSequence")
        ]
        texts = (get_text(item, "TextValue") or get_text(item, "UID") for item in matching_items)
        return " ".join(
            [*texts, join_code_meanings(*matching_items, sequences=["ConceptCodeSequence"])]
        ).strip()

    for item, _ in content:
        if (
            _get_concept_code(item) == _RENDERING
            and get_first_item(item, "ConceptCodeSequence").CodeValue == _HIDDEN
        ):
            return
    graphics = [
        item
        for item, _ in content
        if get_text(item, "ValueType") in ("SCOORD", "SCOORD3D")
        and get_text(get_first_item(item, "ConceptNameCodeSequence"), "CodeMeaning") != _HANDLES
    ]
    label = join_values(*_LABELS) if is_group else ""
    if is_group:
        reader_values = (
            None if template.software_name else _parse_reader_values([item for item, _ in content])
        )
        template = replace(
            template,
            tracking_uid=join_values(_TRACKING_UID).split(" ")[0],
            reader_values=reader_values,
        )
    if template.reader_values and not graphics:
        yield template
    if is_group and graphics:
        # A group is one finding, however many axes and contours measure it.
        centres = [item for item in graphics if _get_concept_code(item) == _CENTRE]
        graphics = centres[:1] or [graphics[(len(graphics) - 1) // 2]]
    for graphic in graphics:
        try:
            points, image = _resolve_coordinates(root, graphic, images)
            graphic_type = get_text(graphic, "GraphicType")
            for shape in points[:, None] if graphic_type == "MULTIPOINT" else [points]:
                parsed_label = parse_label(label, join_values(*_SITES))
                seed = make_graphic_seed(
                    graphic_type, shape, parsed_label, bool(_ARROW.search(label))
                )
                frame_uid = get_text(graphic, "ReferencedFrameOfReferenceUID")
                yield replace(template, seed=seed, image=image, frame_of_reference=frame_uid)
        except InputError as error:
            yield template.reject(error)
    if graphics:
        return
    for item, _ in content:
        reference = get_first_item(item, "ReferencedSOPSequence")
        is_seg = reference.get("ReferencedSOPClassUID") in (
            uid.SegmentationStorage,
            LABEL_MAP_STORAGE,
        )
        if is_seg and get_text(reference, "ReferencedSOPInstanceUID") not in images:
            yield template.reject(InputError("the segmentation that the report names is not here"))


def _resolve_coordinates(
    root: Dataset, graphic: Dataset, images: ImageIndex
) -> tuple[np.ndarray, Header | None]:
    data = get_numbers(graphic, "GraphicData")
    if graphic.ValueType == "SCOORD3D":
        return np.reshape(data, (-1, 3)), None
    source = get_first_item(graphic, "ContentSequence")
    # A CAD report points into its image library by position in the tree.
    if path := get_numbers(source, "ReferencedContentItemIdentifier"):
        source = root
        for position in path[1:]:
            source = source.ContentSequence[int(position) - 1]
    referenced_slices = images.resolve_reference(get_first_item(source, "ReferencedSOPSequence"))
    if len(referenced_slices) != 1:
        raise InputError("the mark does not say which frame it is on")
    (image,) = referenced_slices
    return pixel_to_patient_coordinates(image, np.reshape(data, (-1, 2))), image.header


def read_key_objects(dataset: Dataset, images: ImageIndex) -> Iterator[Annotation]:
    """Yield an annotation for each key image of the key object selection `dataset`."""
    for reference in iter_items(dataset, "ContentSequence", "ReferencedSOPSequence"):
        # A key image with a presentation state is annotated by that state.
        if not reference.get("ReferencedSOPSequence"):
            for image in images.resolve_reference(reference)[:1]:
                yield Annotation(key_image=image, image=image.header)
