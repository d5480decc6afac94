"""Reads annotations from RT structure sets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydicom import Dataset
from skimage import draw

from agent.dicom.annotations.label_parser import AnnotationLabel, get_software_name, parse_label
from agent.dicom.annotations.masks import MaskSlice, stack_mask_slices
from agent.dicom.annotations.regions import (
    make_empty_annotation,
    reject_by_label_and_size,
    split_mask_into_annotations,
)
from agent.dicom.annotations.types import ROUNDING_MM, Annotation, ImageIndex, make_graphic_seed
from agent.dicom.elements import get_first_item, get_numbers, get_text, iter_items
from cadcore.base_model import Array
from cadcore.errors import InputError

_MAX_RASTER_SIZE = 300


def read_rtstruct(dataset: Dataset, images: ImageIndex) -> Iterator[Annotation]:
    """Yield the annotations of each ROI of the structure set `dataset`."""
    contours, observations = (
        {get_text(item, "ReferencedROINumber"): item for item in iter_items(dataset, sequence)}
        for sequence in ("ROIContourSequence", "RTROIObservationsSequence")
    )
    regions = {
        get_text(item, "ROINumber"): item for item in iter_items(dataset, "StructureSetROISequence")
    }
    for roi_number in regions | contours:
        region = regions.get(roi_number, Dataset())
        roi_contour = contours.get(roi_number, Dataset())
        observation = observations.get(roi_number, Dataset())
        label = parse_label(
            get_text(region, "ROIName"),
            interpreted_type=get_text(observation, "RTROIInterpretedType"),
            description=f"{get_text(region, 'ROIDescription')} {get_text(observation, 'ROIObservationLabel')}",
        )
        is_automatic = get_text(region, "ROIGenerationAlgorithm").upper() == "AUTOMATIC"
        template = Annotation(
            frame_of_reference=get_text(region, "ReferencedFrameOfReferenceUID"),
            image=images.find_header(
                get_first_item(roi_contour, "ContourSequence", "ContourImageSequence")
            ),
            software_name=get_software_name(dataset) if is_automatic else None,
        )
        try:
            yield from _read_structure(roi_contour, label, template, images)
        except InputError as error:
            yield template.reject(error)


def _read_structure(
    roi_contour: Dataset, label: AnnotationLabel, template: Annotation, images: ImageIndex
) -> Iterator[Annotation]:
    shapes = [
        (
            get_text(contour, "ContourGeometricType"),
            np.reshape(get_numbers(contour, "ContourData"), (-1, 3)),
        )
        for contour in iter_items(roi_contour, "ContourSequence")
    ]
    if not all(np.isfinite(points).all() for _, points in shapes):
        raise InputError("Contour Data cannot be read")
    closed = [
        points
        for geometric_type, points in shapes
        if geometric_type.startswith("CLOSED") and len(points) > 2
    ]
    if not shapes:
        yield make_empty_annotation(label, template)
    elif closed:
        span_mm = float(np.ptp(np.vstack(closed), axis=0).max())
        if rejected := reject_by_label_and_size(label, span_mm, template):
            yield rejected
            return
        mask_slices, plane_steps = _rasterize_contours(closed)
        thickness = (
            template.image.planes[0].thickness if template.image and template.image.planes else 0
        )
        mask = stack_mask_slices(mask_slices, plane_steps, images, thickness or 1.0)
        yield from (
            split_mask_into_annotations(mask, label, template)
            if mask.voxels.any()
            else [_make_point_annotation(closed[0], label, template)]
        )
    else:
        yield from (_make_point_annotation(points, label, template) for _, points in shapes)


def _make_point_annotation(
    points: Array, label: AnnotationLabel, template: Annotation
) -> Annotation:
    if label.role in ("helper", "margin"):
        return replace(template, problem=label.exclusion_reason, role=label.role)
    return replace(template, seed=make_graphic_seed("POLYLINE", points, label))


def _rasterize_contours(contours: list[Array]) -> tuple[list[MaskSlice], Array]:
    """Return mask slices and their in-plane steps, in the contours' own plane, which may be tilted."""
    widest = max(contours, key=lambda contour: float(np.ptp(contour, axis=0).sum()))
    normal = np.linalg.svd(widest - widest.mean(axis=0), full_matrices=False)[2][2]
    if abs(normal[2]) > 0.9999 or np.ptp(np.vstack(contours)[:, 2]) == 0:
        normal = np.array([0.0, 0.0, 1.0])
    across = np.cross(np.eye(3)[1 if abs(normal[1]) < 0.9 else 2], normal)
    axes = np.array([normal, np.cross(normal, across), across])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    rotated = [contour @ axes.T for contour in contours]
    points = np.vstack(rotated)[:, 1:]
    pixel_mm = max(0.2, float(np.ptp(points, axis=0).max()) / _MAX_RASTER_SIZE)
    corner, shape = points.min(axis=0), (np.ptp(points, axis=0) / pixel_mm + 2).astype(int)
    mask_slices: list[MaskSlice] = []
    previous_height = -np.inf
    for contour in sorted(rotated, key=lambda contour: float(contour[:, 0].mean())):
        height = contour[:, 0].mean()
        if height - previous_height > ROUNDING_MM:
            mask_slices.append(MaskSlice(np.r_[height, corner] @ axes, np.zeros(shape, bool)))
            previous_height = height
        # A contour inside another is a hole.
        mask_slices[-1].mask[:] ^= draw.polygon2mask(shape, (contour[:, 1:] - corner) / pixel_mm)
    return mask_slices, axes[1:] * pixel_mm
