"""Decides which of a study's annotations apply to the stack that is analysed."""

import math
from collections.abc import Sequence

from agent.dicom.annotations.types import Annotation
from agent.dicom.header import Header
from agent.dicom.series_selection import StudyContents
from agent.dicom.stack import Stack
from agent.dicom.stack_builder import is_axial_slice, list_slices
from cadcore.findings import UnprocessedAnnotation
from cadcore.reasons import make_reason

_MARGIN_RADIUS_MM = 30


def partition_annotations(
    annotations: Sequence[Annotation],
    stack: Stack,
    stacks: Sequence[Stack],
    contents: StudyContents,
) -> tuple[list[Annotation], list[UnprocessedAnnotation]]:
    """Return the `annotations` that can be used on `stack`, and the others with their reasons."""
    usable, frame = [], stack.series.frame_of_reference
    unprocessed = [
        UnprocessedAnnotation(reason=make_reason("other_patients_mark"))
        for header in contents.mismatched
        if header.kind == "mark"
    ]
    seed_positions = [annotation.seed.position for annotation in annotations if annotation.seed]
    for annotation in annotations:
        position = annotation.seed.position if annotation.seed else annotation.position
        if annotation.problem:
            # A margin with no seed inside it may be the only annotation of a tumour.
            is_isolated_margin = annotation.role == "margin" and not any(
                position is None or math.dist(position, seed_position) <= _MARGIN_RADIUS_MM
                for seed_position in seed_positions
            )
            unprocessed.append(
                UnprocessedAnnotation(
                    reason=annotation.problem,
                    position_mm=position,
                    could_be_nodule=is_isolated_margin or annotation.role is None,
                )
            )
        elif annotation.frame_of_reference and frame and annotation.frame_of_reference != frame:
            unprocessed.append(
                UnprocessedAnnotation(
                    reason=make_reason("other_frame_of_reference"), position_mm=position
                )
            )
        elif annotation.image and _is_other_acquisition(annotation.image, stack, stacks):
            unprocessed.append(
                UnprocessedAnnotation(reason=make_reason("other_breath"), position_mm=position)
            )
        else:
            usable.append(annotation)
    return usable, unprocessed


def _is_other_acquisition(image: Header, stack: Stack, stacks: Sequence[Stack]) -> bool:
    """Return whether `image` is of another acquisition than `stack`.

    A reformat may record the time of its computation, so it counts only if it matches another stack.
    """
    if stack.is_same_acquisition(image):
        return False
    return any(map(is_axial_slice, list_slices([image]))) or any(
        candidate.is_same_acquisition(image) for candidate in stacks
    )
