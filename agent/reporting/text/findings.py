"""Formats findings as text, for reports, images and pages."""

from collections.abc import Callable
from datetime import date, datetime

from agent.reporting.text import interpretations
from agent.reporting.text.reason_messages import TERMS, format_reason
from cadcore.findings import (
    NOTICE,
    Cavity,
    CoverageGap,
    Findings,
    Measurement,
    Nodule,
    Recommendation,
    Risk,
    Timepoint,
    UnprocessedAnnotation,
)
from cadcore.guidelines.eligibility import Criteria, Eligibility
from cadcore.guidelines.follow_up import (
    AppointmentStatus,
    ExitReason,
    NextAction,
    PathwayEventKind,
    ReviewReason,
    Urgency,
)

DateFormatter = Callable[[date | datetime | None], str]
_OPACITY_NAMES = {
    None: "opacity",
    "fat": "fat-attenuation opacity",
    "band": "band-like opacity",
    "consolidation": "diffuse opacity",
}
TYPE_NAMES = {"solid": "solid", "part_solid": "part-solid", "non_solid": "non-solid"}
TRIAGE_NAMES = {"low_risk": "Low risk", "indeterminate": "Indeterminate", "high_risk": "High risk"}
EVENTS: dict[PathwayEventKind, str] = {
    "contacted": "Contacted",
    "scheduled": "Scan scheduled",
    "referred": "Referred",
    "treated": "Treated",
    "resumed": "Back to screening",
    "left": "Left the programme",
    "finding_followed": "Significant finding followed up",
}
EXITS: dict[ExitReason, str] = {
    "left": "Left the programme",
    "cancer": "Lung cancer: screening has ended",
    "discharged": "Discharged from follow-up",
    "merged": "Merged into another record",
    "history_only": "History only: backfilled, with no scan since",
}
BOOKINGS: dict[AppointmentStatus, str] = {
    "in_time": "Scheduled for {}",
    "late": "Scheduled for {}, well after the due date",
    "missed": "Missed the appointment of {}",
}
ELIGIBILITY: dict[Eligibility, str] = {
    "eligible": "Eligible",
    "ending": "Eligibility ends before the next scan",
    "not_eligible": "Not eligible",
    "unknown": "Eligibility unknown",
}
CRITERIA: dict[Criteria, str] = {"uspstf": "USPSTF 2021", "cms": "CMS 2022"}
# These and REVIEW_REASONS are values of the API, so their text is public.
URGENCIES: dict[int, str] = {
    Urgency.WORK_UP_OVERDUE: "Work-up overdue",
    Urgency.WORK_UP: "Needs work-up",
    Urgency.OVERDUE: "Overdue",
    Urgency.DUE_SOON: "Due soon",
    Urgency.AWAITING_FLAGS: "Awaiting flags",
    Urgency.FAILED: "Failed",
    Urgency.REFERRED: "Referred",
    Urgency.LATER: "Not yet due",
}
REVIEW_REASONS: dict[ReviewReason, str] = {
    "contradicted": "Worse evidence has come since the final category",
    "finds": "Unconfirmed nodules await a radiologist",
    "raised": "An earlier scan's category was raised",
    "unconfirmed": "A detection that could need follow-up awaits a radiologist",
    "uncertain_growth": "An increase in size could not be confirmed",
    "unanalysed": "A mark that was not analysed awaits a radiologist",
    "doubtful_prior": "An earlier study may be of another patient",
    "doubtful_date": "A scan's date is in doubt",
    "other_patient": "The study holds objects of another patient",
    "awaiting_flags": "No nodule has been flagged",
    "refused": "The scan was refused",
    "failed": "The analysis failed",
    "unmatched": "A nodule could not be matched with a prior",
    "held": "The results wait for a radiologist's review",
}
_LEFT_TO_RADIOLOGIST = (
    "Airway nodules, fat, multilocular cysts, infection, 4X and S need a radiologist's word."
)
CALCIUM = {
    "complete": "completely calcified",
    "central": "central calcium",
    "concentric": "concentric calcium",
    "popcorn": "popcorn calcium",
    "other": "calcium in no benign pattern",
}
_BASES = {
    "ratings": "The probability is of a lung cancer diagnosis within two years, in a screening population. "
    "It was learned from NLST's cancers, and is moved by an image model that learned radiologists' ratings.",
    "outcomes": "The probability was learned from this site's outcomes, and is of a cancer as those record it.",
}
_ANCHORED = (
    "The probability was learned from radiologists' ratings and anchored on the Brock model."
)


def format_percent(probability: float) -> str:
    """Return `probability`, from 0 to 1, as a percentage."""
    # Close to the 1% threshold, one decimal could contradict the class.
    return f"{probability:.2%}" if probability < 0.02 else f"{probability:.1%}"


def format_date(value: date | datetime | None, missing: str = "undated") -> str:
    """Return the ISO date of `value`, or `missing` for None."""
    return value.isoformat()[:10] if value else missing


def format_long_date(value: date | datetime | None, missing: str = "") -> str:
    """Return a date such as "9 March 2024", or `missing` for None."""
    return f"{value.day} {value:%B %Y}" if value else missing


def apply_typography(text: str) -> str:
    """Replace "mm3" and "x" by their symbols, for images and pages. Reports stay ASCII for any PACS."""
    return text.replace("mm3", "mm³").replace(" x ", " \u00d7 ").replace("odds x", "odds \u00d7")


def format_person_name(dicom_name: str) -> str:
    """Return a DICOM person name as "Family, Given Middle"."""
    family, *given_names = (dicom_name.split("=")[0] or dicom_name).split("^")
    return ", ".join(filter(None, [family, " ".join(filter(None, given_names[:2]))])) or "No name"


def format_nodule_name(nodule: Nodule) -> str:
    """Return "Nodule N", and whether it is unconfirmed."""
    return f"Nodule {nodule.number}" + ("" if nodule.confirmed else " (unconfirmed)")


def format_type(nodule: Nodule) -> str:
    """Return the nodule's type. For an opacity, return its pattern if it has one."""
    if not nodule.is_opacity:
        return TYPE_NAMES[nodule.type]
    return _OPACITY_NAMES[nodule.measurement.opacity_pattern if nodule.measurement else None]


def format_extent(measurement: Measurement) -> str:
    """Return the only size that is reported of an opacity."""
    return f"about {measurement.long_axis_mm:.0f} mm"


def format_nodule_summary(nodule: Nodule) -> str:
    """Return the name, size, type, location and category, which distinguish a patient's nodules."""
    size = ""
    if measurement := nodule.measurement:
        size = (
            format_extent(measurement)
            if nodule.is_opacity
            else f"{measurement.mean_diameter_mm:.0f} mm"
        )
    parts = (size, format_type(nodule), str(nodule.location or ""), nodule.category)
    return f"{format_nodule_name(nodule)}: {', '.join(filter(None, parts))}"


def format_size(nodule: Nodule) -> str:
    """Return the axes, mean diameter and volume of `nodule`, or why it has none."""
    if (measurement := nodule.measurement) is None:
        return "no longer seen" if nodule.change == "resolved" else "not found on this scan"
    if nodule.is_opacity:
        suffix = "" if measurement.opacity_pattern else ", could not be outlined"
        return format_extent(measurement) + suffix
    core = f", core {measurement.solid_core_mm:.1f} mm" if nodule.type == "part_solid" else ""
    plane = measurement.calipers.plane if measurement.calipers else "axial"
    return (
        f"{measurement.long_axis_mm:.1f} x {measurement.short_axis_mm:.1f} mm "
        f"({'' if plane == 'axial' else f'{plane}, '}mean {measurement.mean_diameter_mm:.1f}), "
        f"{measurement.volume_mm3:,} mm3{core}"
    )


def format_cavity(cavity: Cavity) -> str:
    """Return the size, wall thickness and mural nodule of `cavity`."""
    is_uneven = cavity.thickest_wall_mm >= cavity.wall_mm + 1 and not cavity.mural_nodule_mm
    thickest = f", up to {cavity.thickest_wall_mm:.1f} mm" if is_uneven else ""
    mural = (
        f" and a mural nodule of {cavity.mural_nodule_mm:.1f} mm" if cavity.mural_nodule_mm else ""
    )
    return (
        f"a {cavity.kind} of {cavity.air_mm:.1f} mm (wall {cavity.wall_mm:.1f} mm{thickest}){mural}"
    )


def format_appearance(nodule: Nodule) -> str:
    """Return the attenuation and contents of `nodule`, and the structures that it adjoins."""
    if (measurement := nodule.measurement) is None or nodule.is_opacity:
        return ""
    parts = [f"{measurement.mean_hu:.0f} HU"]
    if measurement.cavity:
        parts.append(format_cavity(measurement.cavity))
    if measurement.calcification != "none":
        parts.append(CALCIUM[measurement.calcification])
    if measurement.fat:
        parts.append("fat")
    if (location := nodule.location) and location.in_airway:
        parts.append("in an airway")
    if location and location.pleura_mm is not None:
        parts.append(
            f"{location.pleura_mm} mm from the pleura" if location.pleura_mm else "on the pleura"
        )
    if location and location.fissure_mm is not None and location.fissure_mm <= 10:
        fissure = "a fissure" if location.fissure_seen else "a fissure's estimated course"
        parts.append(
            f"{location.fissure_mm} mm from {fissure}" if location.fissure_mm else f"on {fissure}"
        )
    return "; ".join(parts)


def format_change(nodule: Nodule) -> str:
    """Return the change of `nodule` since its prior, with measurement errors and doubling time."""
    if (growth := nodule.growth) is None:
        return nodule.change
    verdict = "too soon to tell" if nodule.change == "stable" and not growth.days else nodule.change
    since = next(
        timepoint.acquired
        for timepoint in nodule.history
        if timepoint.study_uid == growth.since_study_uid
    )
    increases = {*growth.grown, *growth.unconfirmed}
    volume = "estimated volume" if growth.is_volume_estimated else "volume"
    text = (
        f"{verdict}: {volume} {growth.volume_percent:+z.0f}% (error {growth.error_percent:.0f}%)"
        f" and diameter {growth.diameter_mm:+z.1f} mm since {format_date(since)}"
    )
    shows_mass = "mass" in increases or (nodule.type != "solid" and growth.mass_error_percent)
    if shows_mass and not growth.is_volume_estimated:
        text += f", mass {growth.mass_percent:+z.0f}% (error {growth.mass_error_percent:.0f}%)"
    if "core" in increases or nodule.type == "part_solid":
        text += f", solid core {growth.solid_core_mm:+z.1f} mm"
    for part, change_mm in (("wall", growth.wall_mm), ("mural nodule", growth.mural_nodule_mm)):
        if change_mm is not None:
            text += f", {part} {change_mm:+z.1f} mm"
    if growth.doubling_time_days and growth.doubling_interval_days:
        fastest, slowest = growth.doubling_interval_days
        bounds = f"{fastest} to {slowest}" if slowest else f"at least {fastest}"
        text += f", doubling in {growth.doubling_time_days} days ({bounds})"
    return text


def format_probability(risk: Risk) -> str:
    """Return the probability of cancer with its interval, the five-year probability and Brock's."""
    low, high = map(format_percent, risk.interval)
    five_year = risk.five_year_probability
    five_year_text = f"; {format_percent(five_year)} within five years" if five_year else ""
    return f"{format_percent(risk.probability)} ({low} to {high}){five_year_text}; Brock {format_percent(risk.brock)}"


def format_risk_contributions(risk: Risk) -> str:
    """Return a sentence on what raised or lowered the probability, or "" if nothing did."""
    if risk.base_rate is None:
        effects = ", ".join(
            f"{'raised' if contribution.odds_ratio > 1 else 'lowered'} by {contribution.aspect} "
            f"(odds x{contribution.odds_ratio:.2f})"
            for contribution in risk.drivers
        )
        return effects and f"The probability was {effects}."
    start = "a smooth solid 6 mm nodule in a lower lobe on a first scan"
    if not any(step.aspect in ("size", "appearance") for step in risk.drivers):
        start = "this scan alone"
    steps = "; ".join(
        f"{format_reason(contribution.told)} (odds x{contribution.odds_ratio:.3g})"
        for contribution in risk.drivers
    )
    return steps and f"From {format_percent(risk.base_rate)} for {start}: {steps}."


def format_exam_probability(findings: Findings) -> str:
    """Return a sentence with the examination's probability of cancer, or "" if it has none."""
    if (overall := findings.exam_probability) is None:
        return ""
    return f"Probability of cancer for the examination, from its measured nodules: {format_percent(overall)}."


def format_nodule_reasons(nodule: Nodule) -> str:
    """Return the reasons of `nodule` as sentences."""
    return ". ".join(map(format_reason, nodule.reasons))


def _format_category(recommendation: Recommendation) -> str:
    return f"Lung-RADS {recommendation.category}{''.join(recommendation.modifiers)}"


def format_status(findings: Findings) -> str:
    """Return the word for `findings.is_final`."""
    return "final" if findings.is_final else "provisional"


def format_heading(findings: Findings) -> str:
    """Return the heading of a report: its category or guideline, and whether it is final."""
    headline, remarks = findings.headline, []
    if headline:
        title = _format_category(headline) if headline.category else TERMS[headline.guideline]
    elif findings.refusal:
        title = "Not analysed"
    elif findings.purpose == "screening":
        title = "No Lung-RADS category"
    elif findings.depends_on_unconfirmed:
        title = "Advice depends on an unconfirmed finding"
    else:
        title = "No advice"
    if headline or findings.is_final:
        remarks.append(format_status(findings))
    if headline and findings.depends_on_unconfirmed and not findings.is_final:
        remarks.append("rests on an unconfirmed nodule")
    if findings.incomplete:
        subject = (
            "an opacity" if any(nodule.is_opacity for nodule in findings.nodules) else "a mark"
        )
        remarks.append(f"incomplete: {subject} awaits a radiologist")
    return f"{title} ({'; '.join(remarks)})" if remarks else title


def format_management(findings: Findings, date_formatter: DateFormatter = format_date) -> str:
    """Return the examination's recommended action and due date, or "" if it has none."""
    due = f"Due by {date_formatter(findings.due)}." if findings.due else ""
    if due and findings.depends_on_unconfirmed and not findings.is_final:
        due = f"Without the unconfirmed nodules, due by {date_formatter(findings.due)}."
    return f"{format_reason(findings.headline.action)}. {due}".strip() if findings.headline else ""


def format_recommendation(recommendation: Recommendation) -> str:
    """Return the action and the due date of `recommendation`."""
    return f"{format_reason(recommendation.action)}." + (
        f" Due by {format_date(recommendation.due)}." if recommendation.due else ""
    )


def format_next_action(action: NextAction) -> str:
    """Return `action`, prefixed with its guideline unless a Lung-RADS category already identifies that."""
    prefix = f"{TERMS[action.guideline]}: " if action.guideline and not action.category else ""
    return prefix + format_reason(action.action)


def format_rule(findings: Findings) -> str:
    """Return the guideline rule that was met, counting unconfirmed detections, or ""."""
    recommendation = findings.with_detections
    return (
        f"By {TERMS[recommendation.guideline]}: {format_reason(recommendation.rule)}."
        if recommendation and recommendation.rule
        else ""
    )


def format_unprocessed_annotation(annotation: UnprocessedAnnotation) -> str:
    """Return a sentence on where `annotation` is and why it was not analysed."""
    location = (
        " at {:.1f}, {:.1f}, {:.1f}".format(*annotation.position_mm)
        if annotation.position_mm
        else ""
    )
    location = f" on image {annotation.image_number}" if annotation.image_number else location
    return f"A mark{location} was not analysed: {format_reason(annotation.reason)}."


def format_priors(findings: Findings) -> str:
    """Return the dates of the priors, with the reason for each that was not used, or ""."""
    descriptions = [
        format_date(prior.acquired)
        + (f" (not used: {format_reason(prior.unusable)})" if prior.unusable else "")
        for prior in findings.priors
    ]
    return f"Priors: {'; '.join(descriptions)}." if descriptions else ""


def list_comparability_notes(
    findings: Findings, date_formatter: DateFormatter = format_date
) -> list[str]:
    """Return a sentence for each prior whose technique differs from the current scan's."""
    return [
        f"The prior of {date_formatter(prior.acquired)} differs in {', '.join(map(format_reason, prior.differs_in))}."
        for prior in findings.priors
        if prior.differs_in
    ]


def format_coverage_gap(gap: CoverageGap) -> str:
    """Return a sentence on the part of a lung that the scan does not cover."""
    part = {"apex": "apex", "base": "base", "edge": "outer edge"}[gap.part]
    if gap.side is None:
        return f"The scan does not cover a lung's {part}."
    amount = f"about {gap.missing_mm} mm"
    if gap.could_hide_nodule:
        return (
            f"The scan misses {amount} of the {gap.side} lung's {part}, which could hide a nodule."
        )
    sliver = "costophrenic recess" if gap.part == "base" else f"lung's {part}"
    return f"A sliver of the {gap.side} {sliver}, {amount}, is outside the scan."


def format_emphysema(findings: Findings) -> str:
    """Return LAA-950, Perc15 and the emphysema grade, or "" if they were not measured."""
    if (emphysema := findings.emphysema) is None:
        return ""
    lungs = emphysema.regions["lungs"]
    grade = f"Emphysema by density: {emphysema.grade}."
    if emphysema.grade is None:
        grade = f"Emphysema is not graded, because {' and '.join(map(format_reason, emphysema.ungraded_because))}."
    return (
        f"LAA-950 is {lungs.laa950_percent:.1f}% and Perc15 {lungs.perc15_hu} HU "
        f"({emphysema.kernel or 'unnamed'} kernel, {emphysema.slice_mm:g} mm). {grade}"
    )


def format_technique(findings: Findings) -> str:
    """Return the dose and, for screening, any departure from the protocol's limits."""
    if (technique := findings.technique) is None:
        return ""
    phantom = " (head phantom)" if technique.ctdi_phantom == "head" else ""
    dose = (
        f"{technique.ctdi_vol_mgy:g} mGy{phantom}"
        if technique.ctdi_vol_mgy
        else "not stated in the images"
    )
    if findings.purpose != "screening":
        return f"CTDIvol is {dose}."
    if technique.departures:
        departures = "; ".join(map(format_reason, technique.departures))
        return f"CTDIvol is {dose}. Outside the limits for screening: {departures}."
    return f"CTDIvol is {dose}. What is known of the protocol is within the limits for screening."


def format_model_basis(findings: Findings) -> str:
    """Return the models' identities, what the probability was trained on, and the assumed risk factors."""
    risks = [nodule.risk for nodule in findings.nodules if nodule.risk]
    assumed = dict.fromkeys(format_reason(factor) for risk in risks for factor in risk.assumed)
    text = f"Models: {', '.join(findings.models.values())}." if findings.models else ""
    if risks and findings.label_basis:
        is_anchored = findings.label_basis == "ratings" and risks[0].base_rate is None
        text += f" {_ANCHORED if is_anchored else _BASES[findings.label_basis]}"
    return text + (f" Assumed: {'; '.join(assumed)}." if assumed else "")


def list_remarks(findings: Findings) -> list[str]:
    """Return the technical remarks of the SR and the study page."""
    lines = (
        [f"Not analysed: {findings.refusal}."]
        if findings.refusal
        else [format_rule(findings), format_exam_probability(findings)]
    )
    lines += [
        *map(format_unprocessed_annotation, findings.unanalysed),
        *map(format_coverage_gap, findings.missing_lung),
    ]
    lines += [
        format_priors(findings),
        *list_comparability_notes(findings),
        *map(format_reason, findings.notes),
    ]
    lines += [format_emphysema(findings), format_technique(findings)]
    if findings.headline and findings.headline.category:
        lines.append(_LEFT_TO_RADIOLOGIST)
    return [line for line in (*lines, format_model_basis(findings), NOTICE) if line]


def list_nodule_lines(nodule: Nodule) -> list[str]:
    """Return the lines of a nodule's comment in the SR."""
    lines = [
        f"{format_nodule_name(nodule)}: {format_type(nodule)}, {nodule.location}, {format_size(nodule)}."
    ]
    if appearance := format_appearance(nodule):
        lines.append(f"Appearance: {appearance}.")
    if interpretation := interpretations.format_nodule_interpretation(nodule.interpretation):
        lines.append(f"By a radiologist's word: {interpretation}.")
    lines.append(f"Change: {format_change(nodule)}.")
    if nodule.risk and nodule.triage:
        lines.append(
            f"{TRIAGE_NAMES[nodule.triage]}. Probability of cancer {format_probability(nodule.risk)}."
        )
        if nodule.risk.drivers:
            lines.append(format_risk_contributions(nodule.risk))
    return lines + [f"{format_reason(reason)}." for reason in nodule.reasons]


def list_timepoint_lines(timepoint: Timepoint, nodule: Nodule | None) -> list[str]:
    """Return the caption of a nodule's thumbnail. `nodule` is None if that scan was only a prior."""
    if timepoint.measurement is None:
        return ["Not there" if timepoint.presence == "absent" else "Not matched"]
    if nodule and nodule.is_opacity:
        return [f"Opacity of {format_extent(timepoint.measurement)}"]
    lines = [
        f"{timepoint.measurement.mean_diameter_mm:.1f} mm, {timepoint.measurement.volume_mm3:,} mm3"
    ]
    if nodule and nodule.triage:
        lines.append(
            TRIAGE_NAMES[nodule.triage] + (f", {nodule.category}" if nodule.category else "")
        )
    return lines
