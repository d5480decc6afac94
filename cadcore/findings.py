"""`Findings`, the one result that every writer reads, and its parts."""

import math
from datetime import date, datetime
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from cadcore.base_model import FrozenModel
from cadcore.imaging.geometry import Point, Volume
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation
from cadcore.reasons import Code, Reason

OperatingPoint = Literal["sensitive", "balanced", "specific"]
Source = Literal["reader", "prior", "finder"]
NoduleType = Literal["solid", "part_solid", "non_solid"]
Triage = Literal["low_risk", "indeterminate", "high_risk"]
Change = Literal["baseline", "new", "stable", "growing", "shrinking", "resolved", "uncertain"]
Category = Literal["0", "1", "2", "3", "4A", "4B", "4X"]
ReadMargin = Literal["smooth", "lobulated", "poorly_defined", "spiculated"]
Calcification = Literal["none", "complete", "central", "concentric", "popcorn", "other"]
Side = Literal["right", "left"]
Zone = Literal["upper", "middle", "lower"]
Lobe = Literal["right_upper", "right_middle", "right_lower", "left_upper", "left_lower"]
LabelBasis = Literal["ratings", "outcomes"]
Purpose = Literal["screening", "incidental"]
Presence = Literal["present", "absent", "unknown"]
ImagePlane = Literal["axial", "coronal", "sagittal"]
Structure = Literal["vessel", "airway", "lung", "bone", "mediastinum", "wall", "air"]
OpacityPattern = Literal["fat", "band", "consolidation"]
Measure = Literal["volume", "core", "mass", "wall", "mural nodule"]
EmphysemaGrade = Literal["none", "mild", "moderate", "severe"]
GuidelineName = Literal["lung_rads", "fleischner", "bts"]

CATEGORIES: dict[GuidelineName, tuple[str, ...]] = {"lung_rads": get_args(Category)}
# The first of each purpose is its default.
GUIDELINES_BY_PURPOSE: dict[Purpose, tuple[GuidelineName, ...]] = {
    "screening": ("lung_rads", "bts"),
    "incidental": ("fleischner", "bts"),
}
# A mask's expected Dice, below which it is not compared with another.
MIN_RELIABLE_CONFIDENCE = 0.65
SAME_SEED_DISTANCE_MM = 1.0
MAX_NODULE_SIZE_MM = 150.0
NOTICE = "Perinode is a second reader and not a cleared medical device."
_CODES_WITHOUT_LUNGS: tuple[Code, ...] = (
    "no_ct",
    "no_lungs",
    "too_few_images",
    "withdrawn",
    "other_patient",
)


def round_half_up(value: float, digits: int = 0) -> float:
    """Round `value` to `digits` decimals. Halves go up, as radiologists round, not to even."""
    return math.floor(value * 10.0**digits + 0.5 + 1e-9) / 10.0**digits


class ReaderValues(FrozenModel):
    """The values that a reader states for a nodule, in a report or as a correction."""

    long_axis_mm: float | None = None
    short_axis_mm: float | None = None
    type: NoduleType | None = None
    solid_core_mm: float | None = None
    lobe: Lobe | None = None
    margin: ReadMargin | None = None

    def apply_to(self, base: "ReaderValues | None") -> "ReaderValues":
        """Return `base` with each value that is set here overriding its own."""
        overrides = {name: value for name, value in self if value is not None}
        if self.type in ("solid", "non_solid"):
            overrides["solid_core_mm"] = None
        return (base or ReaderValues()).replace(**overrides)


class UnprocessedAnnotation(FrozenModel):
    """An annotation that gave no nodule, with the reason."""

    reason: Reason
    # On the current scan.
    position_mm: Point | None = None
    image_number: int | None = None
    seems_to_be: Structure | None = None
    # The annotation's study and its position there, where a radiologist can force or dismiss it.
    marked_on: str | None = None
    marked_at_mm: Point | None = None
    # An organ, a margin or a set-up point is listed, but needs no review.
    could_be_nodule: bool = True
    event_id: Annotated[int | None, Field(alias="entry")] = None


class RiskFactors(FrozenModel):
    """What is known of the patient and the nodule's location. `None` takes a stated default."""

    age: float | None = None
    sex: Literal["female", "male"] | None = None
    upper_lobe: bool | None = None
    nodule_count: int | None = None
    family_history: bool | None = None
    emphysema: bool | None = None
    pack_years: float | None = None


class Calipers(FrozenModel):
    """The long and short axis in one image plane, with their end points in patient coordinates."""

    plane: ImagePlane
    long_mm: float
    short_mm: float
    long_ends: tuple[Point, Point]
    short_ends: tuple[Point, Point]


class Cavity(FrozenModel):
    """A cavity is mostly wall, and a cyst mostly air."""

    kind: Literal["cavity", "cyst"]
    air_mm: float
    wall_mm: float
    thickest_wall_mm: float
    mural_nodule_mm: float | None


class Measurement(FrozenModel):
    """The size, density and composition of a nodule on one scan."""

    position_mm: Point
    volume_mm3: int
    mass_mg: float
    long_axis_mm: float
    short_axis_mm: float
    mean_diameter_mm: float
    mean_hu: float
    solid_core_mm: float
    solid_share: float
    calcification: Calcification
    pleural_contact: float
    slice_mm: float
    # Results of 0.2.0 have none of these.
    excess_mass_mg: float | None = None
    # The part that is nearly solid, as a small core is on thick slices.
    faint_core_mm: float | None = None
    calipers: Calipers | None = None
    cavity: Cavity | None = None
    fat: bool = False
    # Set if the attenuation or the shape is not a nodule's. `fat` above is a patch within a nodule.
    opacity_pattern: OpacityPattern | None = None

    @property
    def benign_calcification(self) -> bool:
        """Whether the calcification has a benign pattern."""
        return self.calcification not in ("none", "other")


class Characteristic(FrozenModel):
    """A rating on LIDC's scale of 1 to 5, with the decision rule that gave it."""

    rating: int
    rule: str


class RiskContribution(FrozenModel):
    """An aspect of the nodule, and the factor by which it moved the odds."""

    aspect: str
    odds_ratio: float
    # Its description, under the key that `findings.json` has. Results of 0.2.0 have none.
    told: Reason | None = None


class Risk(FrozenModel):
    """A nodule's probability of lung cancer within two years, and what contributed to it."""

    probability: float
    interval: tuple[float, float]
    # Only of a subsolid nodule, whose cancers surface later.
    five_year_probability: float | None = None
    brock: float
    # Its odds, times those of all `drivers`, are the probability's. Results of 0.2.0 have none.
    base_rate: float | None = None
    drivers: tuple[RiskContribution, ...]
    assumed: tuple[Reason, ...]
    outside_training: Reason | None


class Location(FrozenModel):
    """A nodule's side, zone and lobe, and its distances to the pleura and a fissure."""

    side: Side
    zone: Zone
    lobe: Lobe | None
    upper_lobe: bool
    lobe_estimated: bool = False
    # The lobe across a fissure that is too near to tell.
    other_lobe: Lobe | None = None
    # From the nodule's surface.
    pleura_mm: int | None = None
    fissure_mm: int | None = None
    fissure_seen: bool = False
    in_airway: bool = False

    def __str__(self) -> str:
        if self.lobe is None:
            return f"{self.side} {self.zone} zone"
        name = self.lobe.replace("_", " ")
        if self.other_lobe:
            return f"{name} or {self.other_lobe.split('_')[1]} lobe"
        return f"{name} lobe (estimated)" if self.lobe_estimated else f"{name} lobe"


class Timepoint(FrozenModel):
    """An observation as it is reported, with the type and probability derived from it."""

    study_uid: str
    acquired: datetime | None
    presence: Presence
    reason: Reason | None = None
    position_mm: Point | None = None
    match_confidence: float | None = None
    # With a radiologist's values, where there are any. `mask` is the segmenter's.
    measurement: Measurement | None = None
    # The segmenter's own, only where a radiologist's values replace it.
    automatic_measurement: Measurement | None = None
    mask: Annotated[Volume | None, Field(alias="outline")] = None
    reliable: bool = True
    type: NoduleType | None = None
    probability: float | None = None


class Growth(FrozenModel):
    """Change since one earlier examination."""

    since_study_uid: str
    days: int | None
    volume_percent: float
    # What measurement error can explain in the direction of that change.
    error_percent: float
    diameter_mm: float
    mass_percent: float
    solid_core_mm: float
    probability: float | None
    doubling_time_days: int | None
    # The slower bound is None when it cannot be told from no growth.
    doubling_interval_days: tuple[int, int | None] | None
    # What grew beyond its error, and the error of `mass_percent`.
    grown: tuple[Measure, ...] = ()
    mass_error_percent: float | None = None
    # What would be growth under the best protocol, but is within the error of these two scans.
    unconfirmed: tuple[Measure, ...] = ()
    # A radiologist corrected the axes, so volume and mass were scaled by the cube of the diameter.
    is_volume_estimated: bool = False
    # Only the prior's size was corrected, and the segmenter's own sizes show a greater increase.
    ignores_prior_correction: bool = False
    # Volume and diameter moved in opposite directions, each by more than its error.
    discordant: bool = False
    # Where either scan shows a cavity or cyst.
    wall_mm: float | None = None
    mural_nodule_mm: float | None = None


class Recommendation(FrozenModel):
    """What any guideline says of an examination or of one nodule."""

    guideline: GuidelineName
    category: str | None = None
    modifiers: tuple[Literal["S"], ...] = ()
    # Results of 0.2.0 name none.
    rule: Reason | None
    action: Reason
    due: date | None
    # No later scan closes it; only a person does.
    work_up: bool = False

    @model_validator(mode="after")
    def _validate_category(self) -> Self:
        if self.category not in (None, *CATEGORIES.get(self.guideline, ())):
            raise ValueError(
                f"guideline={self.guideline!r} has no category {self.category!r}; "
                f"allowed are {(None, *CATEGORIES.get(self.guideline, ()))}"
            )
        return self


class Nodule(FrozenModel):
    """The findings for one nodule on the current scan, with its history."""

    tracking_uid: str
    number: int
    # Tracking UIDs under which other studies have reported it.
    also_known_as: tuple[str, ...] = ()
    source: Source
    confirmed: bool
    position_mm: Point
    location: Location | None
    # As the PACS numbers them.
    series_number: int | None = None
    image_number: int | None = None
    type: NoduleType
    margin: ReadMargin | None = None
    # The alternative type, if the classification is close.
    borderline_type: NoduleType | None = None
    # A resolved nodule has no mask or measurement.
    mask: Annotated[Volume | None, Field(alias="outline")] = None
    drawn_by_reader: bool = False
    # A radiologist has split it off, or merged it from parts.
    is_separate: Annotated[bool, Field(alias="set_apart")] = False
    # It is not followed beyond this scan.
    treated: bool = False
    # An unconfirmed detection that could not be segmented, or that has an `opacity_pattern`. It has
    # no probability, growth or category.
    is_opacity: bool = False
    # The other product that detected it.
    found_by: str | None = None
    # Where there are any, they are applied to `type` and `measurement`.
    reader_values: ReaderValues | None = None
    outline_confidence: float | None = None
    measurement: Measurement | None = None
    characteristics: dict[str, Characteristic] = {}
    risk: Risk | None = None
    triage: Triage | None = None
    # Of every screening scan, whichever guideline the site follows.
    lung_rads: Category | None = None
    recommendation: Recommendation | None = None
    interpretation: NoduleInterpretation = NoduleInterpretation()
    change: Change
    growth: Growth | None = None
    reasons: tuple[Reason, ...] = ()
    history: tuple[Timepoint, ...] = ()

    @property
    def category(self) -> str | None:
        """The category that reports give: None under a guideline that has no categories."""
        return self.recommendation.category if self.recommendation else self.lung_rads


class Density(FrozenModel):
    """Attenuation statistics of a lung region."""

    mean_hu: float
    sd_hu: float
    air_ml: float
    tissue_ml: float
    share_below_950: float
    perc15_hu: int | None = None


class LowAttenuation(FrozenModel):
    """The emphysema indices of a lung region: LAA-950 and Perc15."""

    laa950_percent: float
    perc15_hu: int
    volume_ml: int


class Emphysema(FrozenModel):
    """Emphysema indices by region, and a grade if the technique allows one."""

    kernel: str
    slice_mm: float
    # `lungs`, `right_lung`, `left_lung`, and each lobe by its name.
    regions: dict[str, LowAttenuation]
    lobes_estimated: bool
    grade: EmphysemaGrade | None
    ungraded_because: tuple[Reason, ...]


class Acquisition(FrozenModel):
    """The acquisition parameters that a series' headers state."""

    kernel: str = ""
    sharp_kernel: bool = False
    slice_mm: float
    interval_mm: float
    kvp: float | None = None
    ctdi_vol_mgy: float | None = None
    ctdi_phantom: Literal["body", "head"] | None = None


class Technique(Acquisition):
    """An acquisition with what its pixels show, and its departures from a screening protocol."""

    contrast: bool | None
    blood_hu: float | None
    noise_hu: int | None
    departures: tuple[Reason, ...]


class CoverageGap(FrozenModel):
    """Lung that lies outside the scan. Results of 0.2.0 knew only the part."""

    part: Literal["apex", "base", "edge"]
    side: Side | None = None
    # Estimated from how the lung tapers towards the cut.
    missing_mm: int | None = None
    could_hide_nodule: bool = True


class PriorStudy(FrozenModel):
    """A prior study. `unusable` is the reason if it was not compared."""

    study_uid: str
    acquired: datetime | None
    unusable: Reason | None = None
    # How its technique differs from the current scan's.
    differs_in: tuple[Reason, ...] = ()

    @property
    def may_show_lungs(self) -> bool:
        """False only if the study is known not to show this patient's lungs."""
        return self.unusable is None or self.unusable.code not in _CODES_WITHOUT_LUNGS


class Signature(FrozenModel):
    """Who signed the findings, and when."""

    by: str
    at: datetime


class Findings(FrozenModel):
    """The result of one study: its nodules, recommendations and whole-scan measurements."""

    study_uid: str
    acquired: datetime | None
    purpose: Purpose = "screening"
    refusal: str | None = None
    # From the confirmed nodules, from those and the detections, and from a radiologist's category.
    provisional: Recommendation | None = None
    with_detections: Annotated[Recommendation | None, Field(alias="with_finds")] = None
    final: Recommendation | None = None
    # What is left to do, where a nodule has been found benign since this scan.
    after_work_up: Recommendation | None = None
    # Where screening follows another guideline: Lung-RADS without and with the detections.
    secondary_lung_rads: Annotated[
        tuple[Category | None, Category | None], Field(alias="lung_rads_aside")
    ] = (None, None)
    interpretation: ExaminationInterpretation = ExaminationInterpretation()
    # From the confirmed nodules that have a probability.
    exam_probability: float | None = None
    nodules: tuple[Nodule, ...] = ()
    unanalysed: tuple[UnprocessedAnnotation, ...] = ()
    priors: tuple[PriorStudy, ...] = ()
    factors: RiskFactors = RiskFactors()
    lungs: Density | None = None
    lungs_covered: bool | None = None
    missing_lung: tuple[CoverageGap, ...] = ()
    emphysema: Emphysema | None = None
    technique: Technique | None = None
    notes: tuple[Reason, ...] = ()
    models: dict[str, str] = {}
    label_basis: LabelBasis | None = None
    # Only while the findings are those that the radiologist saw.
    signature: Signature | None = None

    @property
    def binding(self) -> Recommendation | None:
        """The recommendation that sets the due date. Unconfirmed detections have no part in it."""
        return self.final or self.provisional

    @property
    def headline(self) -> Recommendation | None:
        """The recommendation that heads the report. It includes unconfirmed detections."""
        return self.final or self.with_detections

    @property
    def due(self) -> date | None:
        """The date on which the next step is due."""
        return self.binding.due if self.binding else None

    @property
    def lung_rads(self) -> str | None:
        """The software's Lung-RADS category, including unconfirmed detections."""
        return _get_lung_rads_category(self.with_detections) or self.secondary_lung_rads[1]

    @property
    def confirmed_lung_rads(self) -> str | None:
        """The software's Lung-RADS category from the confirmed nodules."""
        return _get_lung_rads_category(self.provisional) or self.secondary_lung_rads[0]

    @property
    def final_lung_rads(self) -> str | None:
        """The radiologist's Lung-RADS category."""
        return _get_lung_rads_category(self.final)

    @property
    def incomplete(self) -> bool:
        """Whether an undecided annotation or opacity could still change the category."""
        has_open_annotation = any(annotation.could_be_nodule for annotation in self.unanalysed)
        has_opacity = any(nodule.is_opacity for nodule in self.nodules)
        return (has_open_annotation or has_opacity) and self.final is None

    @property
    def depends_on_unconfirmed(self) -> bool:
        """Whether the software's category or advice depends on a detection that is undecided."""
        advice, confirmed = self.with_detections, self.provisional
        if advice is None:
            return not all(nodule.confirmed for nodule in self.nodules)
        if advice.category:
            return self.lung_rads != self.confirmed_lung_rads
        return confirmed is None or (advice.action, advice.due) != (confirmed.action, confirmed.due)

    @property
    def is_final(self) -> bool:
        """Whether the result is final. Every writer reads this, and decides nothing itself.

        A radiologist's final category makes it so, signed or imported. A result that has no
        category is final once it is signed, unless an undecided finding could still change it.
        """
        if self.final:
            return True
        awaits_category = bool(self.with_detections and self.with_detections.category)
        is_undecided = awaits_category or self.incomplete or self.depends_on_unconfirmed
        return self.signature is not None and not is_undecided


def _get_lung_rads_category(recommendation: Recommendation | None) -> str | None:
    return (
        recommendation.category
        if recommendation and recommendation.guideline == "lung_rads"
        else None
    )
