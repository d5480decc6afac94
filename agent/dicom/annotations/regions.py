"""Splits a drawn mask into annotations with one seed each."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage

from agent.dicom.annotations.label_parser import AnnotationLabel, AnnotationRole
from agent.dicom.annotations.types import Annotation
from agent.runtime import limits
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM
from cadcore.imaging.geometry import Point, Volume, as_point
from cadcore.reasons import make_reason
from cadcore.seeds import AnnotationSeed

_MIN_COMPONENT_MM3 = 8
# Smaller masks that are labelled as an organ or a planning aid are analysed, in case they are nodules.
_MIN_ORGAN_MM = 40
_MAX_BODY_LENGTH_MM = 2500


def make_empty_annotation(label: AnnotationLabel, template: Annotation) -> Annotation:
    """Return the annotation for an empty mask. Only one that is labelled as a lesion needs review."""
    role: AnnotationRole | None = None if label.role == "lesion" else "helper"
    return replace(template, problem=make_reason("empty_outline"), role=role)


def reject_by_label_and_size(
    label: AnnotationLabel, span_mm: float, template: Annotation
) -> Annotation | None:
    """Return `template` with a problem if `label` and `span_mm` rule out a nodule, or else None."""
    is_organ = label.role == "anatomy" and label.lobe is None
    min_span_mm = (
        MAX_NODULE_SIZE_MM if label.keyword.startswith(("lung", "lobe")) else _MIN_ORGAN_MM
    )
    is_helper = label.role == "helper"
    if (is_helper and label.is_coded) or ((is_helper or is_organ) and span_mm > min_span_mm):
        return replace(template, problem=label.exclusion_reason, role=label.role)
    return _reject_too_large(span_mm, template) if span_mm > _MAX_BODY_LENGTH_MM else None


def _reject_too_large(span_mm: float, template: Annotation) -> Annotation:
    return template.reject(
        InputError(f"the outline is {span_mm:.0f} mm across, too large for a nodule")
    )


def split_mask_into_annotations(
    mask: Volume, label: AnnotationLabel, template: Annotation
) -> Iterator[Annotation]:
    """Yield a copy of `template` for each connected component of `mask`, since a segment may hold several."""
    mask = mask.crop(ndimage.find_objects(mask.voxels.view(np.uint8))[0])
    if (
        label.lobe
        and label.role in ("anatomy", None)
        and mask.foreground_mm3 > _get_min_lobe_mm3(label)
    ):
        yield replace(template, lobe=(label.lobe, mask))
        return
    if label.role == "margin":
        centre = as_point(mask.grid.centre)
        yield replace(template, problem=label.exclusion_reason, role="margin", position=centre)
        return
    component_labels, _ = ndimage.label(mask.voxels, np.ones((3, 3, 3)))
    volumes_mm3 = np.bincount(component_labels.ravel())[1:] * mask.grid.voxel_mm3
    boxes = ndimage.find_objects(component_labels)
    span_mm = max(mask.grid.crop(boxes[volumes_mm3.argmax()]).shape * mask.grid.spacing)
    if rejected := reject_by_label_and_size(label, span_mm, template):
        yield rejected
        return
    if span_mm > MAX_NODULE_SIZE_MM or volumes_mm3.max() > 500_000:
        yield _reject_too_large(span_mm, template)
        return
    components = [
        Volume(component_labels[boxes[index]] == index + 1, mask.grid.crop(boxes[index]))
        for index in np.argsort(-volumes_mm3)[: limits.MAX_STUDY_SEEDS + 1]
        if volumes_mm3[index] >= min(_MIN_COMPONENT_MM3, volumes_mm3.max())
    ]
    for component in _merge_nearby_components(components):
        depth = ndimage.distance_transform_edt(np.pad(component.voxels, 1), component.grid.spacing)
        deepest = component.grid.to_position(
            np.array(np.unravel_index(depth.argmax(), depth.shape)) - 1
        )
        yield _make_component_annotation(component, as_point(deepest), label, template)


def _make_component_annotation(
    component: Volume, position: Point, label: AnnotationLabel, template: Annotation
) -> Annotation:
    if label.role == "helper":
        # It has a nodule's size and only its label says otherwise. With no role, it awaits review.
        return replace(template, problem=label.exclusion_reason, position=position)
    if label.is_enclosure:
        # The role sorts it after the lesion's own mask, which then gives the measurement.
        return replace(
            template, seed=AnnotationSeed(position=position, lobe=label.lobe), role="margin"
        )
    seed = AnnotationSeed(
        position=position, mask=component, lobe=label.lobe, objection=label.exclusion_reason
    )
    return replace(template, seed=seed)


def _get_min_lobe_mm3(label: AnnotationLabel) -> int:
    """Return the volume above which a mask is a lobe. A mass may be labelled "RUL" too."""
    return 50_000 if label.role else 250_000


def _merge_nearby_components(components: list[Volume]) -> list[Volume]:
    """Merge each of `components`, which are sorted largest first, into a larger one within 3 mm."""
    merged: list[Volume] = []
    for component in components:
        nearby = (
            merged_index
            for merged_index, larger in enumerate(merged)
            if larger.compute_distance(component.centroid) < 3
        )
        if (target := next(nearby, None)) is None:
            merged.append(component)
            continue
        grid = merged[target].grid
        positions = [volume.get_foreground_positions() for volume in (merged[target], component)]
        index = np.rint(grid.to_index(np.vstack(positions)))
        low, high = index.min(axis=0).astype(int), index.max(axis=0).astype(int)
        voxels = np.zeros(high - low + 1, bool)
        voxels[tuple((index.astype(int) - low).T)] = True
        merged[target] = Volume(voxels, grid.crop(tuple(map(slice, low, high + 1))))
    return merged
