"""Reads annotations from binary, fractional and label map segmentations, on any grid."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.pixels import iter_pixels  # type: ignore[attr-defined]
from scipy import ndimage

from agent.dicom.annotations.label_parser import AnnotationLabel, get_software_name, parse_label
from agent.dicom.annotations.masks import MaskSlice, stack_mask_slices
from agent.dicom.annotations.regions import make_empty_annotation, split_mask_into_annotations
from agent.dicom.annotations.types import Annotation, ImageIndex, join_code_meanings
from agent.dicom.elements import (
    get_first_item,
    get_functional_group,
    get_optional_numbers,
    get_text,
    iter_items,
)
from agent.dicom.encoding.codec import get_decoding_plugin
from agent.dicom.header import Header, ImagePlane, parse_frame_planes
from agent.dicom.stack import find_missing_geometry, get_plane_steps
from agent.runtime import limits
from cadcore.base_model import Array
from cadcore.errors import InputError

# Anatomical Structure, in SNOMED CT and in its older codes.
_ANATOMY = ("91723000", "123037004", "T-D000A", "T-D0005")


class _FrameCrop(NamedTuple):
    plane: ImagePlane
    corner: tuple[int, int]
    values: Array
    image: Header | None


def read_seg(dataset: Dataset, images: ImageIndex) -> Iterator[Annotation]:
    """Yield the annotations of each segment of `dataset`."""
    crops_by_segment = _crop_frames(dataset, images)
    first_frame = get_first_item(dataset, "PerFrameFunctionalGroupsSequence")
    measures = get_functional_group(dataset, first_frame, "PixelMeasuresSequence")
    nominal_spacings = [
        abs(value)
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
        for value in get_optional_numbers(measures, keyword)
        if 0.01 < abs(value) < 100
    ]
    for segment in iter_items(dataset, "SegmentSequence"):
        is_automatic = get_text(segment, "SegmentAlgorithmType").upper() == "AUTOMATIC"
        crops = crops_by_segment.get(segment.SegmentNumber, [])
        label = _parse_segment_label(segment)
        template = Annotation(
            frame_of_reference=get_text(dataset, "FrameOfReferenceUID"),
            tracking_uid=get_text(segment, "TrackingUID"),
            software_name=get_software_name(dataset, get_text(segment, "SegmentAlgorithmName"))
            if is_automatic
            else None,
        )
        if not (mask_slices := _threshold_crops(dataset, crops)):
            # A label map lists its background as a segment.
            if segment.SegmentNumber:
                yield make_empty_annotation(label, template)
            continue
        template = replace(template, image=crops[len(crops) // 2].image)
        try:
            mask = stack_mask_slices(
                mask_slices, get_plane_steps(crops[0].plane), images, [*nominal_spacings, 1.0][0]
            )
        except InputError as error:
            yield template.reject(error)
        else:
            yield from split_mask_into_annotations(mask, label, template)


def _crop_frames(dataset: Dataset, images: ImageIndex) -> dict[int, list[_FrameCrop]]:
    """Return, by segment number, each frame cropped to the bounding box of its nonzero pixels."""
    frames = list(iter_items(dataset, "PerFrameFunctionalGroupsSequence"))
    if dataset.Rows * dataset.Columns > limits.MAX_SLICE_PIXELS:
        raise InputError(
            f"the segmentation is over the limit of {limits.MAX_SLICE_PIXELS:,} pixels a frame"
        )
    if not frames or int(dataset.get("NumberOfFrames") or 1) != len(frames):
        raise InputError("the segmentation's Number of Frames does not match its functional groups")
    crops: dict[int, list[_FrameCrop]] = {}
    decoded, voxel_count = iter_pixels(dataset, decoding_plugin=get_decoding_plugin(dataset)), 0
    is_label_map = get_text(dataset, "SegmentationType") == "LABELMAP"
    for frame, plane, pixels in zip(frames, parse_frame_planes(dataset), decoded, strict=False):
        source = get_first_item(frame, "DerivationImageSequence", "SourceImageSequence")
        if find_missing_geometry(plane):
            plane = images.resolve_reference(source)[0].plane
        identification = get_functional_group(dataset, frame, "SegmentIdentificationSequence")
        labels = pixels.astype(np.uint16) if is_label_map else (pixels > 0).view(np.uint8)
        for segment_number, box in enumerate(ndimage.find_objects(labels), 1):
            if box is not None:
                values = pixels[box] == segment_number if is_label_map else pixels[box].copy()
                crop = _FrameCrop(
                    plane, (box[0].start, box[1].start), values, images.find_header(source)
                )
                crops.setdefault(
                    segment_number if is_label_map else identification.ReferencedSegmentNumber, []
                ).append(crop)
                if (voxel_count := voxel_count + values.size) > limits.MAX_SERIES_VOXELS:
                    raise InputError(
                        f"the segmentation is over the limit of {limits.MAX_SERIES_VOXELS:,} voxels"
                    )
    return crops


def _threshold_crops(dataset: Dataset, crops: list[_FrameCrop]) -> list[MaskSlice]:
    max_value = max((crop.values.max() for crop in crops), default=0)
    # Some tools write a binary mask of 0 and 1, and state a maximum of 255.
    full_scale = (
        1
        if max_value <= 1
        else (*get_optional_numbers(dataset, "MaximumFractionalValue"), max_value)[0]
    )
    return [
        MaskSlice(crop.plane.position + crop.corner @ get_plane_steps(crop.plane), mask)
        for crop in crops
        if (mask := crop.values >= max(full_scale / 2, 1)).any()
    ]


def _parse_segment_label(segment: Dataset) -> AnnotationLabel:
    property_type = join_code_meanings(segment, sequences=["SegmentedPropertyTypeCodeSequence"])
    site_items = [segment, *iter_items(segment, "AnatomicRegionSequence")]
    site_items += iter_items(segment, "SegmentedPropertyTypeCodeSequence")
    modifiers = ["AnatomicRegionModifierSequence", "SegmentedPropertyTypeModifierCodeSequence"]
    site = join_code_meanings(*site_items, sequences=["AnatomicRegionSequence", *modifiers])
    label = f"{get_text(segment, 'SegmentLabel')} {property_type}"
    parsed = parse_label(label, site, description=get_text(segment, "SegmentDescription"))
    category = get_text(
        get_first_item(segment, "SegmentedPropertyCategoryCodeSequence"), "CodeValue"
    )
    if parsed.role is None and category in _ANATOMY:
        return replace(parsed, role="anatomy", keyword="anatomical structure")
    return parsed
