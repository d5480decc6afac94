"""Selects the stack to analyse, by how much of the lungs its pixels cover."""

from collections.abc import Callable, Sequence

from agent.dicom.body_region import BodyRegion, infer_series_region
from agent.dicom.completeness import find_incomplete_series, find_truncation_error
from agent.dicom.header import Header
from agent.dicom.series_selection import NoChestError, wrap_series_error
from agent.dicom.stack import IncompleteSeriesError, Stack
from agent.pipeline.analysis.loading.anatomy_cache import load_or_segment_anatomy
from agent.pipeline.analysis.requests import NotReadyError, StudyFiles
from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.anatomy.lungs import NoLungsError
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume

_MAX_CANDIDATE_STACK_COUNT = 6


def select_best_stack(
    study: StudyFiles,
    stacks: Sequence[Stack],
    stack_error: InputError | None,
    annotated_images: Sequence[Header],
    load_volume: Callable[[Stack], Volume],
) -> tuple[Stack, ChestAnatomy]:
    """Return the first of the ranked `stacks` that covers the lungs, with its anatomy.

    If none does, return the one with the most lung in the acquisition of `annotated_images`.
    `stack_error` is why other series gave no stack. It is raised if no stack is usable.
    """

    def count_annotated(stack: Stack) -> int:
        return stack.count_images_in_acquisition(annotated_images)

    if study.is_receiving and isinstance(stack_error, IncompleteSeriesError):
        raise NotReadyError(str(stack_error))
    partial_stacks: list[tuple[Stack, ChestAnatomy]] = []
    for stack in stacks[:_MAX_CANDIDATE_STACK_COUNT]:
        if partial_stacks and count_annotated(stack) < count_annotated(partial_stacks[0][0]):
            break
        try:
            anatomy = _segment_complete_stack(study, stack, load_volume)
        except InputError as error:
            if study.is_receiving and isinstance(error, IncompleteSeriesError):
                raise NotReadyError(str(error)) from None
            is_other_region = (
                isinstance(error, NoLungsError)
                and infer_series_region(stack.series) != BodyRegion.CHEST
            )
            if stack_error is None or (
                isinstance(stack_error, NoChestError) and not is_other_region
            ):
                stack_error = NoChestError(str(error)) if is_other_region else error
            continue
        if anatomy.is_covered:
            return stack, anatomy
        partial_stacks.append((stack, anatomy))
    if partial_stacks:
        max_lung_mm3 = max(anatomy.aerated_lung.foreground_mm3 for _, anatomy in partial_stacks)
        return next(
            candidate
            for candidate in partial_stacks
            if candidate[1].aerated_lung.foreground_mm3 >= 0.9 * max_lung_mm3
        )
    assert stack_error is not None
    if (
        study.is_receiving
        and stacks
        and all(infer_series_region(candidate.series) < BodyRegion.FAR for candidate in stacks)
    ):
        raise NotReadyError(str(stack_error))
    raise stack_error


def _segment_complete_stack(
    study: StudyFiles, stack: Stack, load_volume: Callable[[Stack], Volume]
) -> ChestAnatomy:
    """Return the anatomy of `stack`. Raise `InputError` if slices are missing within the lungs."""
    count_errors = find_incomplete_series(study.headers, study.expected_image_counts)
    if stack.series.series_uid in count_errors:
        raise count_errors[stack.series.series_uid]
    try:
        anatomy = load_or_segment_anatomy(study, stack, load_volume)
    except NoLungsError:
        if truncation_error := find_truncation_error(stack):
            raise wrap_series_error(truncation_error) from None
        raise
    if truncation_error := find_truncation_error(stack, anatomy.coverage_gaps):
        raise wrap_series_error(truncation_error)
    return anatomy
