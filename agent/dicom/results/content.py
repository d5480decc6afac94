"""Factories for highdicom's SR content items."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import highdicom as hd
import numpy as np
from highdicom.sr import ContentItem
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.sr.coding import Code

from agent import PRODUCT, get_version
from agent.dicom.results import codes
from agent.dicom.results.source_images import get_frame_numbers
from agent.dicom.stack import SliceRef

CONTAINS = "CONTAINS"
MODIFIER = "HAS CONCEPT MOD"
CONTEXT = "HAS OBS CONTEXT"


def make_dataset(**attributes: Any) -> Dataset:
    """Return a dataset with `attributes` by keyword, leaving out those that are None."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


@cache
def _make_concept(value: str, scheme: str, meaning: str) -> hd.sr.CodedConcept:
    return hd.sr.CodedConcept(value, scheme, meaning)


def _get_concept(code: Code) -> hd.sr.CodedConcept:
    """Return a cached concept, since a report repeats a few dozen codes hundreds of times."""
    return _make_concept(code.value, code.scheme_designator, code.meaning)


def _add_children(item: ContentItem, children: Iterable[ContentItem]) -> ContentItem:
    if child_items := list(children):
        item.ContentSequence = hd.sr.ContentSequence(child_items)
    return item


def make_container(
    name: Code, children: Iterable[ContentItem], relation: str | None = CONTAINS, template: int = 0
) -> ContentItem:
    """Return a CONTAINER item. `relation` is None at the root, and `template` is a TID or 0."""
    template_id = str(template) if template else None
    return _add_children(
        hd.sr.ContainerContentItem(_get_concept(name), False, template_id, relation), children
    )


def make_code_item(
    name: Code, value: Code, relation: str = CONTAINS, children: Iterable[ContentItem] = ()
) -> ContentItem:
    """Return a CODE item."""
    return _add_children(
        hd.sr.CodeContentItem(_get_concept(name), _get_concept(value), relation), children
    )


def make_text_item(name: Code, value: str, relation: str = CONTAINS) -> ContentItem:
    """Return a TEXT item, with DICOM's line endings."""
    return hd.sr.TextContentItem(_get_concept(name), value.replace("\n", "\r\n"), relation)


def make_uid_item(name: Code, value: str, relation: str = CONTAINS) -> ContentItem:
    """Return a UIDREF item."""
    return hd.sr.UIDRefContentItem(_get_concept(name), value, relation)


def make_num_item(name: Code, value: float, unit: Code, relation: str = CONTAINS) -> ContentItem:
    """Return a NUM item, with `value` rounded to 8 decimals."""
    rounded = round(float(value), 8)
    return hd.sr.NumContentItem(
        _get_concept(name), rounded, _get_concept(unit), relationship_type=relation
    )


def make_image_item(slice_ref: SliceRef, relation: str) -> ContentItem:
    """Return an IMAGE item that references one slice."""
    header, name = slice_ref.header, _get_concept(codes.SOURCE_IMAGE)
    return hd.sr.ImageContentItem(
        name,
        header.series.sop_class,
        header.sop_uid,
        get_frame_numbers(slice_ref),
        relationship_type=relation,
    )


def make_scoord_item(
    name: Code, graphic_type: str, points: ArrayLike, slice_ref: SliceRef, relation: str
) -> ContentItem:
    """Return a SCOORD item. `points` are pairs of column and row on the slice."""
    pairs = np.reshape(np.asarray(points, float), (-1, 2))
    item = hd.sr.ScoordContentItem(
        _get_concept(name), graphic_type, pairs, relationship_type=relation
    )
    return _add_children(item, [make_image_item(slice_ref, "SELECTED FROM")])


def make_language_item() -> ContentItem:
    """Return the item that declares the content's language as English."""
    name = codes.make_dcm_code(121049, "Language of Content Item and Descendants")
    return make_code_item(name, Code("en", "RFC5646", "English"), MODIFIER)


def make_tracking_items(nodule_number: int, tracking_uid: str) -> list[ContentItem]:
    """Return the Tracking Identifier and the Tracking UID of a nodule."""
    return [
        make_text_item(
            codes.make_dcm_code(112039, "Tracking Identifier"), f"Nodule {nodule_number}", CONTEXT
        ),
        make_uid_item(codes.TRACKING_UID, tracking_uid, CONTEXT),
    ]


def make_algorithm_items(relation: str, models: dict[str, str]) -> list[ContentItem]:
    """Return the product's name and version, and the identity of each of `models` by role."""
    parameters = codes.make_dcm_code(111002, "Algorithm Parameters")
    return [
        make_text_item(codes.make_dcm_code(111001, "Algorithm Name"), PRODUCT, relation),
        make_text_item(codes.make_dcm_code(111003, "Algorithm Version"), get_version(), relation),
        *(
            make_text_item(parameters, f"{role} model: {model}", relation)
            for role, model in models.items()
        ),
    ]
