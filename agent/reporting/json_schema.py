"""The public schema of `findings.json` and the API. Unlike the stored models, it must not change."""

from datetime import date, datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from agent.reporting.text.reason_messages import format_reason
from agent.reporting.text.report import format_report
from cadcore.findings import (
    NOTICE,
    Acquisition,
    Calcification,
    Calipers,
    Category,
    Cavity,
    Change,
    Characteristic,
    CoverageGap,
    Density,
    EmphysemaGrade,
    Findings,
    Growth,
    GuidelineName,
    LabelBasis,
    Location,
    LowAttenuation,
    Measurement,
    Nodule,
    NoduleType,
    OpacityPattern,
    Presence,
    Purpose,
    ReaderValues,
    ReadMargin,
    RiskFactors,
    Signature,
    Source,
    Structure,
    Triage,
)
from cadcore.imaging.geometry import Point
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation
from cadcore.reasons import Reason

ReasonText = Annotated[
    str,
    BeforeValidator(
        lambda value: format_reason(value) if isinstance(value, Reason | None) else value
    ),
]


class PublicModel(BaseModel):
    """Base of the public schemas, which are filled from the attributes of internal objects."""

    model_config = ConfigDict(from_attributes=True, defer_build=True)


class PublicTimepoint(PublicModel):
    """A nodule on one scan."""

    study_uid: str
    acquired: datetime | None
    presence: Presence
    reason: ReasonText
    position_mm: Point | None
    match_confidence: float | None
    measurement: Measurement | None
    automatic_measurement: Measurement | None
    reliable: bool
    type: NoduleType | None
    probability: float | None


class PublicRecommendation(PublicModel):
    """The result of one guideline."""

    guideline: GuidelineName
    category: str | None
    modifiers: tuple[str, ...]
    rule: ReasonText | None
    action: ReasonText
    due: date | None
    work_up: bool


class PublicDriver(PublicModel):
    """One factor's contribution to a nodule's probability of cancer."""

    aspect: str
    odds_ratio: float
    told: ReasonText | None


class PublicNodule(PublicModel):
    """A nodule, with the fields of its measurement and its risk at the top level."""

    tracking_uid: str
    number: int
    source: Source
    confirmed: bool
    position_mm: Point
    location: Location | None
    series_number: int | None
    image_number: int | None
    type: NoduleType
    margin: ReadMargin | None
    treated: bool
    borderline_type: NoduleType | None
    triage: Triage | None
    lung_rads: Category | None
    recommendation: PublicRecommendation | None
    interpretation: NoduleInterpretation
    change: Change
    doubling_time_days: int | None
    growth: Growth | None
    reasons: tuple[ReasonText, ...]
    # A nodule that is not seen on this scan has no measurements.
    volume_mm3: int | None = None
    long_axis_mm: float | None = None
    short_axis_mm: float | None = None
    mean_diameter_mm: float | None = None
    mass_mg: float | None = None
    excess_mass_mg: float | None = None
    mean_hu: float | None = None
    solid_core_mm: float | None = None
    faint_core_mm: float | None = None
    solid_share: float | None = None
    calcification: Calcification | None = None
    fat: bool | None = None
    opacity_pattern: OpacityPattern | None = None
    cavity: Cavity | None = None
    pleural_contact: float | None = None
    slice_mm: float | None = None
    calipers: Calipers | None = None
    drawn_by_reader: bool
    is_opacity: bool
    found_by: str | None
    reader_values: ReaderValues | None
    outline_confidence: float | None
    characteristics: dict[str, Characteristic]
    probability: float | None = None
    interval: tuple[float, float] | None = None
    brock: float | None = None
    five_year_probability: float | None = None
    base_rate: float | None = None
    drivers: tuple[PublicDriver, ...] = ()
    assumed: tuple[ReasonText, ...] = ()
    outside_training: ReasonText | None = None
    history: tuple[PublicTimepoint, ...]


class PublicUnanalysed(PublicModel):
    """An annotation that gave no nodule, and the reason."""

    reason: ReasonText
    position_mm: Point | None
    seems_to_be: Structure | None
    marked_on: str | None
    marked_at_mm: Point | None
    could_be_nodule: bool


class PublicPrior(PublicModel):
    """An earlier study, and whether it could be compared."""

    study_uid: str
    acquired: datetime | None
    unusable: ReasonText | None
    differs_in: tuple[ReasonText, ...]


class PublicEmphysema(PublicModel):
    """Low-attenuation measures by lung region, and their grade."""

    kernel: str
    slice_mm: float
    regions: dict[str, LowAttenuation]
    lobes_estimated: bool
    grade: EmphysemaGrade | None
    ungraded_because: tuple[ReasonText, ...]


class PublicTechnique(Acquisition, from_attributes=True):
    """The acquisition parameters, and their departures from the limits for screening."""

    contrast: bool | None
    blood_hu: float | None
    noise_hu: int | None
    departures: tuple[ReasonText, ...]


class PublicFindings(PublicModel):
    """The root of `findings.json`."""

    study_uid: str
    acquired: datetime | None
    purpose: Purpose
    refusal: str | None
    lung_rads: Category | None
    final_lung_rads: Category | None
    confirmed_lung_rads: Category | None
    incomplete: bool
    is_final: bool
    exam_probability: float | None
    management: ReasonText | None
    due: date | None
    recommendation: PublicRecommendation | None
    after_work_up: PublicRecommendation | None
    interpretation: ExaminationInterpretation
    nodules: tuple[PublicNodule, ...]
    unanalysed: tuple[PublicUnanalysed, ...]
    priors: tuple[PublicPrior, ...]
    factors: RiskFactors
    lungs: Density | None
    lungs_covered: bool | None
    missing_lung: tuple[CoverageGap, ...]
    emphysema: PublicEmphysema | None
    technique: PublicTechnique | None
    notes: tuple[ReasonText, ...]
    models: dict[str, str]
    label_basis: LabelBasis | None
    signature: Signature | None
    # The text to paste, as the SR has it.
    report: str
    notice: str = NOTICE


def _collect_nodule_fields(nodule: Nodule) -> dict[str, Any]:
    doubling = nodule.growth.doubling_time_days if nodule.growth else None
    parts = (nodule.measurement or (), nodule.risk or (), nodule)
    return {name: value for part in parts for name, value in part} | {
        "doubling_time_days": doubling
    }


def to_public_findings(findings: Findings) -> PublicFindings:
    """Convert `findings` to the public schema, with reasons formatted as text."""
    categories = ("lung_rads", "final_lung_rads", "confirmed_lung_rads")
    derived = (*categories, "incomplete", "is_final", "due")
    return PublicFindings.model_validate(
        {
            **dict(findings),
            **{name: getattr(findings, name) for name in derived},
            "management": findings.headline and findings.headline.action,
            "recommendation": findings.binding,
            "report": format_report(findings),
            "nodules": [_collect_nodule_fields(nodule) for nodule in findings.nodules],
        }
    )
