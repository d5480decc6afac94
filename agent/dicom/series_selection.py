"""Partitions a study's objects by patient, and ranks its stacks for analysis."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agent.dicom.acquisition import is_sharp_kernel
from agent.dicom.body_region import BodyRegion, get_series_region, infer_series_region
from agent.dicom.header import Header
from agent.dicom.patient_identity import PatientIdentity
from agent.dicom.stack import MIN_SLICE_COUNT, IncompleteSeriesError, NotAxialError, Stack
from agent.dicom.stack_builder import build_stacks, is_axial_slice, list_slices
from cadcore.errors import InputError

# A match with the prior is worth thicker slices only within the limit for screening.
_MAX_MATCHED_THICKNESS_MM = 2.5
_THICKNESS_CLASSES_MM = (1.5, 2.0, 2.5, 3.0)


class NoChestError(InputError):
    """The study is no chest CT, and is only counted."""


@dataclass(frozen=True)
class StudyContents:
    """A study's objects, without those that a rejection note has withdrawn."""

    matching: list[Header]
    # Objects of a different patient, which are excluded.
    mismatched: list[Header]
    # The patient's largest series; only its axial slices, if the study has any.
    images: list[Header]


def partition_study_objects(headers: Iterable[Header]) -> StudyContents:
    """Split `headers` by whether they belong to the study's patient.

    That is the patient whom most slices name, so the result is independent of the order of arrival.
    """
    headers = list(headers)
    rejected_uids = {
        uid
        for header in headers
        if header.kind == "rejection"
        for uid in header.referenced_instances
    }
    current = [header for header in headers if header.sop_uid not in rejected_uids]
    images = [header for header in current if header.kind == "ct"]
    if not images:
        return StudyContents(current, [], [])
    axial = [entry.header for entry in list_slices(images) if is_axial_slice(entry)] or images
    counts = Counter(header.series.patient for header in axial)
    patient = max(counts, key=lambda identity: (counts[identity], str(identity)))
    is_same_patient = {
        identity: _may_be_same_patient(patient, identity)
        for identity in {header.series.patient for header in current}
    }
    matching_uids = {header.sop_uid for header in images if is_same_patient[header.series.patient]}

    def is_matching(header: Header) -> bool:
        # An annotation belongs to the CT that it references, whatever its patient attributes are.
        lacks_other_id = header.kind != "ct" and header.series.patient.id in ("", patient.id)
        return (
            is_same_patient[header.series.patient]
            or lacks_other_id
            or not matching_uids.isdisjoint(header.referenced_instances)
        )

    series = group_ct_series(header for header in axial if header.series.patient == patient)
    largest = max(series.values(), key=lambda entry: (len(entry), entry[0].series.series_uid))
    return StudyContents(
        [*filter(is_matching, current)],
        [header for header in current if not is_matching(header)],
        largest,
    )


def _may_be_same_patient(patient: PatientIdentity, other: PatientIdentity) -> bool:
    issuers = {patient.issuer, other.issuer} - {""}
    return patient.id == other.id and len(issuers) < 2 and not patient.find_conflicts(other)


def group_ct_series(headers: Iterable[Header]) -> dict[str, list[Header]]:
    """Return the CT images among `headers`, by Series Instance UID."""
    series: dict[str, list[Header]] = {}
    for header in headers:
        if header.kind == "ct":
            series.setdefault(header.series.series_uid, []).append(header)
    return series


def find_annotated_images(headers: Sequence[Header]) -> list[Header]:
    """Return the CT images that annotations reference or, if none, all images of the referenced series."""
    annotations = [header for header in headers if header.kind == "mark"]
    images = [header for header in headers if header.kind == "ct"]
    instance_uids = {uid for annotation in annotations for uid in annotation.referenced_instances}
    series_uids = {uid for annotation in annotations for uid in annotation.referenced_series}
    referenced = [image for image in images if image.sop_uid in instance_uids]
    return referenced or [image for image in images if image.series.series_uid in series_uids]


def build_study_stacks(headers: Iterable[Header]) -> list[Stack]:
    """Return the stacks of every CT series among `headers`, unranked."""
    return [
        stack for images in group_ct_series(headers).values() for stack in build_stacks(images)[0]
    ]


def rank_stacks(
    contents: StudyContents, reference: Stack | None = None, annotated_images: Sequence[Header] = ()
) -> tuple[list[Stack], InputError | None]:
    """Return the usable stacks, best first, and the error of the likeliest unusable series.

    In order of priority, the best stack is: in the acquisition of `annotated_images`, described as a
    chest, long enough to hold the lungs, original, reconstructed like `reference` (the scan that it
    will be compared with), thin, with that scan's kernel or one as soft, thinnest, and annotated.
    """
    annotated_images = annotated_images or find_annotated_images(contents.matching)
    annotated_series = group_ct_series(annotated_images)
    mismatched_series = group_ct_series(contents.mismatched)
    stacks, failures = [], []
    for series_uid, images in group_ct_series(contents.matching).items():
        series_stacks, errors = build_stacks(images)
        if len(mismatched_series.get(series_uid, ())) >= MIN_SLICE_COUNT:
            series_stacks = []
            errors = [IncompleteSeriesError("its images disagree about the patient")]
        stacks += series_stacks
        # A series that gives no stack is classified by its description.
        may_be_chest = (
            series_uid in annotated_series
            or infer_series_region(images[0].series) <= BodyRegion.UNSTATED
        )
        if errors and may_be_chest and not series_stacks:
            has_enough_slices = sum(len(image.planes) for image in images) >= MIN_SLICE_COUNT
            failures.append(
                (
                    not isinstance(errors[0], NotAxialError),
                    has_enough_slices,
                    len(images),
                    errors[0],
                )
            )
    max_length_mm = max((stack.length_mm for stack in stacks), default=0)

    def get_sort_key(stack: Stack) -> tuple[object, ...]:
        series, grid = stack.series, stack.grid
        is_narrow = grid.shape[2] * grid.spacing[2] < 230
        thickness = round(max(stack.thickness, grid.spacing[0]), 1)
        has_same_kernel = reference is not None and series.kernel == reference.series.kernel
        has_same_thickness = (
            reference is not None and abs(stack.thickness / reference.thickness - 1) <= 0.26
        )
        return (
            -stack.count_images_in_acquisition(annotated_images),
            get_series_region(series) > BodyRegion.UNSTATED,
            stack.length_mm < min(0.9 * max_length_mm, 250) or is_narrow,
            series.image_type.startswith("DERIVED"),
            not (has_same_kernel and has_same_thickness and thickness <= _MAX_MATCHED_THICKNESS_MM),
            bisect.bisect_left(_THICKNESS_CLASSES_MM, thickness),
            not has_same_kernel,
            reference is not None
            and is_sharp_kernel(series.kernel) != is_sharp_kernel(reference.series.kernel),
            thickness,
            is_sharp_kernel(series.kernel),
            series.series_uid not in annotated_series,
            stack.key,
        )

    stacks.sort(key=get_sort_key)
    if not failures:
        return stacks, None if stacks else NoChestError("the study has no chest CT")
    is_axial, is_long_enough, _, error = max(failures, key=lambda entry: entry[:3])
    if stacks and not (is_long_enough and isinstance(error, IncompleteSeriesError)):
        return stacks, None
    return stacks, wrap_series_error(error, type(error) if is_axial else NotAxialError)


def wrap_series_error(error: InputError, error_type: type[InputError] | None = None) -> InputError:
    """Return `error` as the reason to refuse a series, as an `error_type` or else its own type."""
    return (error_type or type(error))(f"the CT series cannot be analysed: {error}")
