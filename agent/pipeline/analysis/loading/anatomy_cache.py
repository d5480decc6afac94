"""Segments a stack's chest anatomy, and retains it as an artifact."""

from collections.abc import Callable
from pathlib import Path

from agent.db.json_schemas import VersionedSchema
from agent.dicom.stack import Stack
from agent.pipeline.analysis.requests import StudyFiles
from agent.storage.artifacts import ArtifactFormat, get_artifact_paths
from cadcore.analysis.cache import get_code_version
from cadcore.anatomy.chest_anatomy import (
    ChestAnatomy,
    add_estimated_fissures,
    segment_chest,
    upgrade_chest_anatomy,
)
from cadcore.detection.detector import DetectionResult
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.reasons import NotAnalysedError, make_reason

ANATOMY_SCHEMA: VersionedSchema[ChestAnatomy] = VersionedSchema(
    ChestAnatomy, lambda old: upgrade_chest_anatomy(old).model_dump(mode="json")
)
DETECTION_SCHEMA: VersionedSchema[DetectionResult] = VersionedSchema(DetectionResult)
ANATOMY_FORMAT = ArtifactFormat(ANATOMY_SCHEMA, cache_size=6)
DETECTION_FORMAT = ArtifactFormat(DETECTION_SCHEMA, cache_size=0)
_NO_LOBES_SUFFIX = "-lungs-only"


def load_retained_anatomy(study: StudyFiles, series_uid: str) -> ChestAnatomy | None:
    """Return the newest retained anatomy of `series_uid`, or None if it is missing or damaged."""
    retained = get_artifact_paths(study.artifacts, "lung_map", series_uid)
    return ANATOMY_FORMAT.read(retained[0]) if retained else None


def get_anatomy_path(directory: Path, stack: Stack, has_lobes: bool) -> Path:
    """Return the path of the anatomy that the current code computes for `stack`."""
    suffix = "" if has_lobes else _NO_LOBES_SUFFIX
    return directory / f"lung-map-{stack.fingerprint}-{get_code_version()[:8]}{suffix}.json"


def load_or_segment_anatomy(
    study: StudyFiles, stack: Stack, load_volume: Callable[[Stack], Volume]
) -> ChestAnatomy:
    """Return the anatomy of `stack`. One from older code is used only if the scan has been purged."""
    retained_paths = get_artifact_paths(study.artifacts, "lung_map", stack.key)
    if not stack.is_on_disk:
        if retained := load_retained_anatomy(study, stack.key):
            return add_estimated_fissures(retained) if study.needs_lobes else retained
        if retained_paths:
            raise NotAnalysedError(make_reason("artifact_damaged"))
        raise InputError("its images are no longer here")
    if study.artifact_directory is None:
        return segment_chest(load_volume(stack), study.needs_lobes)
    # The new anatomy replaces the retained one, so it needs lobes if that has them.
    needs_lobes = study.needs_lobes or any(
        not path.stem.endswith(_NO_LOBES_SUFFIX) for path in retained_paths
    )
    if not needs_lobes and (
        anatomy := ANATOMY_FORMAT.read(get_anatomy_path(study.artifact_directory, stack, True))
    ):
        return anatomy
    return ANATOMY_FORMAT.read_or_build(
        get_anatomy_path(study.artifact_directory, stack, needs_lobes),
        lambda: segment_chest(load_volume(stack), needs_lobes),
    )
