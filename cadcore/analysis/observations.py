"""The output of the measurement stage and the input of the findings stage. It holds no pixels."""

import uuid
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cadcore.base_model import FrozenModel
from cadcore.findings import (
    CoverageGap,
    Density,
    Emphysema,
    Location,
    Presence,
    PriorStudy,
    ReaderValues,
    Technique,
    UnprocessedAnnotation,
)
from cadcore.imaging.geometry import Grid, Point
from cadcore.reasons import Reason
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation

READER = "reader"


class AnnotationSource(FrozenModel):
    """The stored origin of one seed of an observation."""

    source: Literal["reader", "finder"]
    # The event that recorded it, unless it came in a DICOM object.
    event_id: Annotated[int | None, Field(alias="entry")] = None
    force: Annotated[bool, Field(alias="insisted")] = False
    is_separate: Annotated[bool, Field(alias="apart")] = False
    product: Annotated[str | None, Field(alias="maker")] = None
    reader_values: Annotated[ReaderValues | None, Field(alias="stated")] = None


class Observation(FrozenModel):
    """What one scan shows at a nodule's position."""

    study_uid: str
    # The segmenter's identity, or `READER` for a mask that a person drew.
    made_by: str
    presence: Presence
    position_mm: Point
    match_confidence: float = 1.0
    # Why its presence is unknown.
    reason: Reason | None = None
    segmentation: Annotated[MeasuredSegmentation | None, Field(alias="assessment")] = None
    annotations: Annotated[tuple[AnnotationSource, ...], Field(alias="marks")] = ()
    # On the current scan only.
    location: Location | None = None
    # Of the lungs and the lobe, where the model reads them.
    lung_features: dict[str, float] = {}

    @property
    def is_separate(self) -> bool:
        """Whether a radiologist has split the nodule off, or merged it from parts."""
        return any(annotation.is_separate for annotation in self.annotations)

    @property
    def product(self) -> str | None:
        """The name of the first other product that detected the nodule."""
        return next(filter(None, (annotation.product for annotation in self.annotations)), None)


class ObservedNodule(FrozenModel):
    """A nodule's observations. Priors are remeasured for each later scan, under the same settings."""

    # Those of the known nodules that it matches, the primary one first. Empty for a new nodule.
    tracking_uids: Annotated[tuple[str, ...], Field(alias="known_as")]
    observations: tuple[Observation, ...]


class KnownNodule(FrozenModel):
    """A nodule that already has its number. Studies are identified by their UIDs."""

    tracking_uid: str
    number: int
    positions: Annotated[dict[str, Point], Field(alias="places")] = {}
    reported_in: frozenset[str] = frozenset()
    # A radiologist has decided on it there, so it is tracked even without a seed.
    decided_in: frozenset[str] = frozenset()
    accepted: bool = False


class InstanceNumbers(FrozenModel):
    """The Series Number of a scan, and the Instance Number of each slice of `grid`."""

    grid: Grid
    series: int | None
    images: tuple[int, ...]

    def get_image_number(self, position: Point) -> int | None:
        """Return the Instance Number of the slice nearest to `position`, if it has one."""
        return self.images[self.grid.find_nearest_index(position)[0]] or None


class ScanSummary(FrozenModel):
    """The measurements of the examination as a whole."""

    study_uid: str
    acquired: datetime | None
    # Those that were compared, oldest first, and then those that could not be.
    priors: tuple[PriorStudy, ...] = ()
    # Maps the UID of a study that duplicates another's scan to the UID of that original.
    copies: dict[str, str] = {}
    unanalysed: tuple[UnprocessedAnnotation, ...] = ()
    lungs: Density | None = None
    lungs_covered: bool | None = None
    missing_lung: tuple[CoverageGap, ...] = ()
    emphysema: Emphysema | None = None
    technique: Technique | None = None
    models: dict[str, str] = {}
    # About its date, excluded objects and diffuse disease.
    notes: tuple[Reason, ...] = ()
    length_mm: float = 0
    instance_numbers: Annotated[InstanceNumbers | None, Field(alias="numbering")] = None

    @property
    def searched(self) -> bool:
        """Whether the detector ran on the scan."""
        return "finder" in self.models

    def get_original_uid(self, study_uid: str) -> str:
        """Return the UID of the study that `study_uid` duplicates, or else `study_uid`."""
        return self.copies.get(study_uid, study_uid)


class NumberedNodule(ObservedNodule):
    """An observed nodule with its number and at least one Tracking UID."""

    number: int

    @property
    def tracking_uid(self) -> str:
        """The primary Tracking UID."""
        return self.tracking_uids[0]

    @property
    def automatic_observations(self) -> dict[str, Observation]:
        """The segmenter's observations by Study UID, oldest first."""
        return {
            observation.study_uid: observation
            for observation in self.observations
            if observation.made_by != READER
        }


def derive_uid(name: str) -> str:
    """Return a deterministic UID for `name`, so that an analysis is reproducible."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, name).int}"


def get_observations_since_absence(observations: Sequence[Observation]) -> list[Observation]:
    """Return the segmented observations after the last absence, or all for a resolved nodule."""
    absent_indices = [
        index for index, observation in enumerate(observations) if observation.presence == "absent"
    ]
    present = [
        (index, observation)
        for index, observation in enumerate(observations)
        if observation.segmentation
    ]
    recent = [
        observation for index, observation in present if index > max(absent_indices, default=-1)
    ]
    return recent or [observation for _, observation in present]


def assign_nodule_numbers(
    nodules: Sequence[ObservedNodule], known: Sequence[KnownNodule] = ()
) -> list[NumberedNodule]:
    """Number `nodules`. One that is in `known` keeps its number, and a new one gets the next."""
    numbers = {nodule.tracking_uid: nodule.number for nodule in known}
    result = []
    for nodule in nodules:
        tracking_uids = nodule.tracking_uids
        if not tracking_uids:
            first = get_observations_since_absence(nodule.observations)[0]
            number = 1 + max(numbers.values(), default=0)
            tracking_uids = (derive_uid(f"{first.study_uid} {first.position_mm} {number}"),)
            numbers[tracking_uids[0]] = number
        result.append(
            NumberedNodule(
                tracking_uids=tracking_uids,
                observations=nodule.observations,
                number=numbers[tracking_uids[0]],
            )
        )
    return result
