"""Seeds: the points and masks from which nodules are segmented, with one class for each origin."""

from typing import Annotated, Literal

from pydantic import Field

from cadcore.base_model import FrozenModel
from cadcore.findings import Lobe, ReaderValues, Source
from cadcore.imaging.geometry import Point, Volume
from cadcore.reasons import Reason


class BaseSeed(FrozenModel):
    """What all seeds have in common. `position` is in patient (LPS) coordinates, in mm."""

    position: Point

    @property
    def source(self) -> Source:
        """Who claims that there is a nodule at `position`."""
        return "reader"


class PointSeed(BaseSeed):
    """A point that a person gave on the web page, on the command line or in Python."""

    kind: Literal["point"] = "point"
    # Measure it even if it is classified as a vessel or a wall.
    force: bool = False
    # The event that recorded it, if any.
    event_id: int | None = None


class AnnotationSeed(BaseSeed):
    """An annotation by a reader or by another product: a point, with its mask if it has one."""

    kind: Literal["annotation"] = "annotation"
    mask: Volume | None = None
    lobe: Lobe | None = None
    # Why it may not denote a nodule. It is then measured only if it clearly is one.
    objection: Reason | None = None
    # The name of the other product that created it. It is then an unconfirmed detection.
    product: str | None = None
    reader_values: ReaderValues | None = None

    @property
    def source(self) -> Source:
        """Who claims that there is a nodule at `position`."""
        return "finder" if self.product else "reader"


class DetectorSeed(BaseSeed):
    """A candidate of Perinode's detector. Only the mass detector gives a (coarse) `mask`."""

    kind: Literal["detector"] = "detector"
    mask: Volume | None = None

    @property
    def source(self) -> Source:
        """Who claims that there is a nodule at `position`."""
        return "finder"


class MaskCorrectionSeed(BaseSeed):
    """A mask that a radiologist has edited."""

    kind: Literal["mask_correction"] = "mask_correction"
    mask: Volume
    # The mask is exactly one nodule, whatever the segmenter would merge with it or split from it.
    is_separate: bool = False
    event_id: int | None = None


class MatchCorrectionSeed(BaseSeed):
    """A radiologist's position for the nodule `tracking_uid`, which overrides automatic matching."""

    kind: Literal["match_correction"] = "match_correction"
    tracking_uid: str
    # The nodule is not on this scan, and `position` is where it would be.
    absent: bool = False
    event_id: int | None = None


class DecisionSeed(BaseSeed):
    """The stored position of a detection that a radiologist has accepted or rejected."""

    kind: Literal["decision"] = "decision"

    @property
    def source(self) -> Source:
        """Who claims that there is a nodule at `position`."""
        return "prior"


Seed = Annotated[
    PointSeed
    | AnnotationSeed
    | DetectorSeed
    | MaskCorrectionSeed
    | MatchCorrectionSeed
    | DecisionSeed,
    Field(discriminator="kind"),
]


def get_seed_mask(seed: Seed) -> Volume | None:
    """Return the mask of `seed`, or None if it is only a point."""
    if isinstance(seed, AnnotationSeed | DetectorSeed | MaskCorrectionSeed):
        return seed.mask
    return None


def get_seed_event_id(seed: Seed) -> int | None:
    """Return the ID of the event that recorded `seed`, or None if no event did."""
    if isinstance(seed, PointSeed | MaskCorrectionSeed | MatchCorrectionSeed):
        return seed.event_id
    return None


def is_forced(seed: Seed) -> bool:
    """Return whether `seed` skips both the nodule check and the check that it is in a lung."""
    return isinstance(seed, DecisionSeed) or (isinstance(seed, PointSeed) and seed.force)


def is_third_party_detection(seed: Seed) -> bool:
    """Return whether another product created `seed`."""
    return isinstance(seed, AnnotationSeed) and bool(seed.product)
