"""The binary segmentation: one labelled, coloured segment for each nodule."""

import highdicom as hd
import numpy as np
from pydicom import uid

from agent import PRODUCT, get_version
from agent.dicom.results import codes
from agent.dicom.results.source_images import (
    ResultContext,
    SanitizedSourceImages,
    add_equipment,
    format_decimal_strings,
)
from agent.reporting.images.canvas import get_nodule_colour
from agent.reporting.text.findings import format_nodule_name
from cadcore.findings import Nodule


def build_seg(context: ResultContext) -> hd.seg.Segmentation:
    """Return a SEG of the segmented nodules, with only the slices that they cross."""
    stack, segmented = context.stack, context.segmented_nodules
    voxels = [
        np.rint(stack.grid.to_index(mask.get_foreground_positions())).astype(int)
        for _, mask in segmented
    ]
    slice_indices = np.unique(np.concatenate([index[:, 0] for index in voxels]))
    labels = np.zeros(
        (len(slice_indices), *stack.grid.shape[1:]), np.uint8 if len(voxels) < 256 else np.uint16
    )
    # Where two masks overlap, the smaller keeps its voxels.
    for segment, index in sorted(enumerate(voxels, 1), key=lambda entry: -len(entry[1])):
        labels[np.searchsorted(slice_indices, index[:, 0]), index[:, 1], index[:, 2]] = segment
    sources = SanitizedSourceImages(stack, slice_indices.tolist())
    images = list(sources.images.values())
    area = np.linalg.norm(np.cross(*stack.grid.steps[1:]))
    measures = hd.PixelMeasuresSequence(images[0].PixelSpacing, stack.thickness)
    measures[0].SpacingBetweenSlices = format_decimal_strings([stack.grid.voxel_mm3 / area])[0]
    seg = hd.seg.Segmentation(
        source_images=images,
        pixel_array=labels,
        segmentation_type="BINARY",
        segment_descriptions=[
            _describe_segment(segment_number, nodule)
            for segment_number, (nodule, _) in enumerate(segmented, 1)
        ],
        pixel_measures=measures,
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        content_label="NODULES",
        content_creator_name=f"{PRODUCT}^",
        **context.make_series_arguments("outlines", 1),
    )
    sources.restore_frame_references(seg)
    add_equipment(seg, context.findings.models)
    return seg


def _describe_segment(segment_number: int, nodule: Nodule) -> hd.seg.SegmentDescription:
    algorithm = hd.AlgorithmIdentificationSequence(
        PRODUCT, codes.ARTIFICIAL_INTELLIGENCE, get_version()
    )
    algorithm_type = "SEMIAUTOMATIC" if nodule.source == "reader" else "AUTOMATIC"
    return hd.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=format_nodule_name(nodule),
        segmented_property_category=codes.ABNORMAL_STRUCTURE,
        segmented_property_type=codes.OPACITY if nodule.is_opacity else codes.NODULE,
        algorithm_type="MANUAL" if nodule.drawn_by_reader else algorithm_type,
        algorithm_identification=None if nodule.drawn_by_reader else algorithm,
        tracking_uid=nodule.tracking_uid,
        tracking_id=f"Nodule {nodule.number}",
        anatomic_regions=[codes.LUNG],
        display_color=hd.color.CIELabColor.from_rgb(*get_nodule_colour(nodule.number)),
    )
