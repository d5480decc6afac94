"""Loads a study for the CAD core: its best series, its chest anatomy and its seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, partial
from typing import Any

from agent.db.models import ArtifactKind
from agent.dicom.acquisition import get_acquisition
from agent.dicom.annotations import read_study_annotations
from agent.dicom.dates import resolve_scan_date
from agent.dicom.pixels import open_volume
from agent.dicom.series_selection import (
    build_study_stacks,
    find_annotated_images,
    partition_study_objects,
    rank_stacks,
)
from agent.dicom.stack import Stack, get_image_grid
from agent.pipeline.analysis.loading.anatomy_cache import (
    ANATOMY_FORMAT,
    DETECTION_FORMAT,
    get_anatomy_path,
)
from agent.pipeline.analysis.loading.annotation_filter import partition_annotations
from agent.pipeline.analysis.loading.stack_selection import select_best_stack
from agent.pipeline.analysis.requests import NotReadyError, StudyFiles
from agent.runtime.atomic_files import DirectoryCache
from agent.storage.artifacts import (
    PATCH_FORMAT,
    ArtifactFile,
    ArtifactFormat,
    get_artifact_paths,
    get_patch_file_name,
    read_patches,
)
from cadcore.analysis.cache import StageCache
from cadcore.analysis.observations import ObservedNodule
from cadcore.analysis.scan import Scan
from cadcore.analysis.seed_detection import detect_key_image_seeds
from cadcore.errors import InputError
from cadcore.findings import UnprocessedAnnotation
from cadcore.imaging.geometry import Volume
from cadcore.imaging.patches import extract_patch
from cadcore.models import Models
from cadcore.reasons import Reason, get_error_reason
from cadcore.seeds import is_third_party_detection


@dataclass(frozen=True, eq=False)
class LoadedStudy:
    """A study's selected stack and its `Scan`, with what could not be used."""

    files: StudyFiles
    stack: Stack
    scan: Scan
    unprocessed_annotations: list[UnprocessedAnnotation]
    date_conflict: Reason | None
    foreign_object_count: int

    def write_artifacts(self, nodules: Sequence[ObservedNodule]) -> Iterator[ArtifactFile]:
        """Write the anatomy, the detections and a patch for each of `nodules`, and yield their files."""
        scan, directory, series_uid = self.scan, self.files.artifact_directory, self.stack.key
        if directory is None or not scan.is_complete:
            return
        anatomy_path = get_anatomy_path(directory, self.stack, bool(scan.anatomy.fissures))
        yield ArtifactFile(scan.study_uid, "lung_map", series_uid, anatomy_path)
        if detection_result := scan.detection_result:
            detector_hash = scan.models.detector.identity.split()[-1]
            path = directory / f"search-{scan.fingerprint}-{detector_hash}.json"
            DETECTION_FORMAT.read_or_build(path, lambda: detection_result)
            yield ArtifactFile(scan.study_uid, "search", series_uid, path)
        for nodule in nodules:
            sizes = [
                observation.segmentation.measurement
                for observation in nodule.observations
                if observation.segmentation
            ]
            max_diameter_mm = max(size.long_axis_mm for size in sizes)
            for position in (
                observation.position_mm
                for observation in nodule.observations
                if observation.study_uid == scan.study_uid
            ):
                if pixels := scan.get_volume_at(position):
                    path = directory / get_patch_file_name(scan.fingerprint, position)
                    PATCH_FORMAT.read_or_build(
                        path, partial(extract_patch, pixels, position, max_diameter_mm)
                    )
                    yield ArtifactFile(scan.study_uid, "patch", series_uid, path, position)
        # Patches accumulate, so those of nodules that are not measured now need a repair too.
        for artifact in self.files.artifacts:
            if (
                artifact.position
                and artifact.series_uid == series_uid
                and (pixels := scan.get_volume_at(artifact.position))
            ):
                PATCH_FORMAT.read_or_build(
                    artifact.path, partial(extract_patch, pixels, artifact.position, 0)
                )


def has_lost_artifacts(study: StudyFiles) -> bool:
    """Return whether an artifact of `study` is missing or damaged, with no images to rebuild it."""
    if all(header.path.exists() for header in study.headers):
        return False
    stacks = build_study_stacks(partition_study_objects(study.headers).matching)
    formats: dict[ArtifactKind, ArtifactFormat[Any]] = {
        "lung_map": ANATOMY_FORMAT,
        "search": DETECTION_FORMAT,
        "patch": PATCH_FORMAT,
    }
    return not any(stack.is_on_disk for stack in stacks) and any(
        formats[artifact.kind].read(artifact.path) is None for artifact in study.artifacts
    )


def load_study(
    study: StudyFiles,
    models: Models,
    today: date,
    reference_stack: Stack | None = None,
    cache_volumes: bool = False,
    birth_date: date | None = None,
) -> LoadedStudy:
    """Load the best stack of `study`, preferring the one most similar to `reference_stack`.

    With `cache_volumes`, slices that were decoded for the anatomy stay in memory for later stages.
    `birth_date` rules out implausible scan dates.
    """
    load_volume: Callable[[Stack], Volume] = partial(
        open_volume, cache_directory=study.decoded_directory
    )
    load_volume = cache(load_volume) if cache_volumes else load_volume
    contents = partition_study_objects(study.headers)
    all_annotations = read_study_annotations(contents.matching)
    # A reader's nodule annotations select the acquisition, before any other annotation.
    seed_images = [
        annotation.image
        for annotation in all_annotations
        if annotation.image and annotation.seed and not annotation.software_name
    ]
    stacks, stack_error = rank_stacks(
        contents,
        reference_stack,
        annotated_images := seed_images or find_annotated_images(contents.matching),
    )
    stack, anatomy = select_best_stack(study, stacks, stack_error, annotated_images, load_volume)
    if study.is_receiving and not anatomy.is_covered:
        raise NotReadyError("the images so far do not cover the lungs")
    annotations, unprocessed = partition_annotations(all_annotations, stack, stacks, contents)
    images = [slice_ref.header for slice_ref in stack.slices]
    acquired, date_conflict = resolve_scan_date(images, today, study.stated_date, birth_date)
    patch_paths, detection_paths = (
        () if stack.is_on_disk else get_artifact_paths(study.artifacts, kind, stack.key)
        for kind in ("patch", "search")
    )
    scan = Scan(
        study_uid=study.study_uid,
        acquired=acquired,
        fingerprint=stack.fingerprint,
        anatomy=anatomy,
        pixels=[load_volume(stack)] if stack.is_on_disk else read_patches(patch_paths),
        models=models,
        is_complete=stack.is_on_disk,
        seeds=sorted(
            [*(annotation.seed for annotation in annotations if annotation.seed), *study.seeds],
            key=is_third_party_detection,
        ),
        lobes=dict(annotation.lobe for annotation in annotations if annotation.lobe),
        cache=StageCache(DirectoryCache(study.cache_directory) if study.cache_directory else {}),
        acquisition=get_acquisition(stack),
        detection_result=DETECTION_FORMAT.read(detection_paths[0]) if detection_paths else None,
    )
    for image in (annotation.key_image for annotation in annotations if annotation.key_image):
        try:
            scan.seeds = [*scan.seeds, *detect_key_image_seeds(scan, get_image_grid(image))]
        except InputError as error:
            unprocessed.append(UnprocessedAnnotation(reason=get_error_reason(error)))
    return LoadedStudy(study, stack, scan, unprocessed, date_conflict, len(contents.mismatched))
