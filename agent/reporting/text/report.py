"""The report's text, in dictation style. The SR, the PDF, FHIR and the study page all show it."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime

import numpy as np

from agent.reporting.text import interpretations
from agent.reporting.text.findings import (
    CALCIUM,
    TYPE_NAMES,
    format_cavity,
    format_coverage_gap,
    format_extent,
    format_heading,
    format_long_date,
    format_management,
    format_model_basis,
    format_nodule_name,
    format_percent,
    format_type,
    format_unprocessed_annotation,
    list_comparability_notes,
)
from agent.reporting.text.reason_messages import format_reason
from cadcore.findings import NOTICE, Findings, Growth, Measurement, Nodule
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.guidelines.priority import sort_worst_first
from cadcore.guidelines.rules import rank_category
from cadcore.reasons import Code, make_reason

_SMALL_MM = 6
_MASS_MM = 30
_MAX_IMPRESSION_NODULES = 3
# These explain the category and the class, or repeat what a sentence of the report already says.
_NO_CAVEATS: tuple[Code, ...] = (
    *("category", "advice", "class_above_category", "stable_two_years", "fast_doubling"),
    *("not_low_risk", "screening", "significant_finding", "nothing_found", "nothing_analysed"),
    "too_many_opacities",
)


def format_report(findings: Findings) -> str:
    """Return the report: technique and comparison, findings, impression and notes."""
    lines = [*_iter_nodule_lines(findings), *iter_further_findings(findings)]
    sections = (
        [_format_technique(findings), _format_comparison(findings)],
        ["Findings:", *lines] if lines else [],
        ["Impression:", *list_impression_lines(findings)],
        ["Notes:", *list_caveats(findings)],
    )
    return "\n\n".join(filter(None, ("\n".join(filter(None, section)) for section in sections)))


def is_minor_nodule(nodule: Nodule) -> bool:
    """Return whether `nodule` is confirmed, small, stable or at baseline, and needs no follow-up of its own."""
    measurement, recommendation = nodule.measurement, nodule.recommendation
    if (
        not (measurement and recommendation and nodule.confirmed)
        or measurement.mean_diameter_mm >= _SMALL_MM
    ):
        return False
    is_routine = nodule.category in ("1", "2") if nodule.category else recommendation.due is None
    is_remarkable = (
        nodule.treated
        or measurement.cavity
        or interpretations.format_nodule_interpretation(nodule.interpretation)
    )
    return is_routine and nodule.change in ("baseline", "stable") and not is_remarkable


def _format_scan_date(day: date | datetime | None) -> str:
    return format_long_date(day, "an undated scan")


def _join_with_and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def format_sentence(text: str) -> str:
    """Return `text` with a capital first letter and one full stop."""
    return text and f"{text[0].upper()}{text[1:].rstrip('.')}."


def _format_technique(findings: Findings) -> str:
    if (technique := findings.technique) is None:
        return ""
    contrast = {True: " with intravenous contrast", False: " without contrast", None: ""}
    phantom = " (head phantom)" if technique.ctdi_phantom == "head" else ""
    dose = f", CTDIvol {technique.ctdi_vol_mgy:g} mGy{phantom}" if technique.ctdi_vol_mgy else ""
    return f"Technique: Chest CT{contrast[technique.contrast]}, {technique.slice_mm:g} mm slices{dose}."


def _format_comparison(findings: Findings) -> str:
    if findings.refusal:
        return ""
    dates = [
        _format_scan_date(prior.acquired)
        for prior in reversed(findings.priors)
        if not prior.unusable
    ]
    may_have_priors = any(prior.may_show_lungs for prior in findings.priors) or any(
        note.code == "priors_unchecked" for note in findings.notes
    )
    return f"Comparison: {_join_with_and(dates) or ('None was available' if may_have_priors else 'None')}."


def _format_image_reference(nodule: Nodule) -> str:
    if nodule.image_number is None:
        return ""
    series = "" if nodule.series_number is None else f"series {nodule.series_number}, "
    return f"{series}image {nodule.image_number}"


def _format_lobe(nodule: Nodule) -> str:
    """Return the lobe without saying that it is estimated, which the notes say once."""
    return str(nodule.location.replace(lobe_estimated=False)) if nodule.location else "lung"


def format_location(nodule: Nodule, show_estimated: bool = False) -> str:
    """Return the lobe, series and image of `nodule`. `show_estimated` adds whether the lobe is estimated."""
    lobe = str(nodule.location) if show_estimated and nodule.location else _format_lobe(nodule)
    return ", ".join(filter(None, (lobe, _format_image_reference(nodule))))


def _iter_nodule_lines(findings: Findings) -> Iterator[str]:
    ordered = sort_worst_first(findings.nodules)
    minor = [nodule for nodule in ordered if is_minor_nodule(nodule)]
    if len(minor) == 1:
        minor = []
    for nodule in ordered:
        if nodule not in minor:
            description = format_sentence(f"{format_location(nodule)}: {describe_nodule(nodule)}")
            yield f"{format_nodule_name(nodule)}. {description}"
    if minor:
        yield _format_minor_nodules(minor)


def _format_minor_nodules(nodules: Sequence[Nodule]) -> str:
    """Return one line for all `nodules`, grouped by lobe, with their common attributes stated once."""
    are_all_stable = all(nodule.change == "stable" for nodule in nodules)
    kinds = {_format_kind(nodule) for nodule in nodules}
    by_lobe: dict[str, list[str]] = {}
    for nodule in sorted(nodules, key=lambda nodule: -_get_diameter_mm(nodule)):
        phrases = (
            f"{_get_diameter_mm(nodule):.1f} mm",
            _format_kind(nodule) if len(kinds) > 1 else "",
            "stable" if nodule.change == "stable" and not are_all_stable else "",
            f"(nodule {nodule.number}{f', image {nodule.image_number}' if nodule.image_number else ''})",
        )
        by_lobe.setdefault(_format_lobe(nodule), []).append(" ".join(filter(None, phrases)))
    shared_phrases = [
        "Small",
        "stable" if are_all_stable else "",
        kinds.pop() if len(kinds) == 1 else "",
        "nodules",
    ]
    series = "" if nodules[0].series_number is None else f", series {nodules[0].series_number}"
    lobes = "; ".join(
        f"{lobe} {_join_with_and(descriptions)}" for lobe, descriptions in by_lobe.items()
    )
    return f"{' '.join(filter(None, shared_phrases))}{series}: {lobes}."


def _get_diameter_mm(nodule: Nodule) -> float:
    return nodule.measurement.mean_diameter_mm if nodule.measurement else 0


def _format_kind(nodule: Nodule) -> str:
    measurement, stated_kind = nodule.measurement, nodule.interpretation.kind
    is_calcified = stated_kind == "benign_calcium" or (
        measurement and measurement.benign_calcification and stated_kind != "ordinary"
    )
    return "calcified" if is_calcified else TYPE_NAMES[nodule.type]


def format_type_and_size(nodule: Nodule) -> str:
    """Return a phrase such as "solid 7.2 mm"."""
    if nodule.is_opacity and nodule.measurement:
        return f"{format_type(nodule)} of {format_extent(nodule.measurement)}"
    return (
        f"{_format_kind(nodule)} {_get_diameter_mm(nodule):.1f} mm"
        if nodule.measurement
        else "not seen"
    )


def describe_nodule(nodule: Nodule) -> str:
    """Return the type, margin, size, appearance and change of `nodule` as one phrase."""
    type_name = TYPE_NAMES[nodule.type]
    if (measurement := nodule.measurement) is None:
        last_measurement, acquired = next(
            (timepoint.measurement, timepoint.acquired)
            for timepoint in reversed(nodule.history)
            if timepoint.measurement
        )
        outcome = (
            "has resolved" if nodule.change == "resolved" else "could not be matched on this scan"
        )
        size = f"{last_measurement.mean_diameter_mm:.1f} mm"
        return f"the {size} {type_name} nodule of {_format_scan_date(acquired)} {outcome}"
    if nodule.is_opacity and measurement.opacity_pattern:
        attenuation = (
            f" ({measurement.mean_hu:.0f} HU)" if measurement.opacity_pattern == "fat" else ""
        )
        return f"a {format_type(nodule)}{attenuation} of {format_extent(measurement)}"
    if nodule.is_opacity:
        return f"an opacity of {format_extent(measurement)} that could not be outlined"
    plane = measurement.calipers.plane if measurement.calipers else "axial"
    parts = (
        type_name,
        _format_margin(nodule),
        f"{measurement.long_axis_mm:.1f} x {measurement.short_axis_mm:.1f} mm "
        f"({'' if plane == 'axial' else f'{plane}, '}mean {measurement.mean_diameter_mm:.1f} mm)",
        f"solid component {measurement.solid_core_mm:.1f} mm"
        if nodule.type == "part_solid"
        else "",
        # A volume from the product's mask would contradict a reader's own axes.
        ""
        if nodule.reader_values and nodule.reader_values.long_axis_mm
        else f"{measurement.volume_mm3:,} mm3",
        *_iter_appearance_phrases(nodule, measurement),
        _format_change(nodule),
        "treated and not followed further" if nodule.treated else "",
    )
    return ", ".join(filter(None, parts))


def _format_margin(nodule: Nodule) -> str:
    """Return a reader's margin. The software's own is reported only if it is spiculated."""
    if "spiculation" in nodule.interpretation.suspicious:
        return "spiculated"
    reader_margin = nodule.reader_values and nodule.reader_values.margin
    return (
        str(nodule.margin).replace("_", " ")
        if reader_margin or nodule.margin == "spiculated"
        else ""
    )


def _iter_appearance_phrases(nodule: Nodule, measurement: Measurement) -> Iterator[str]:
    interpretation = nodule.interpretation
    if measurement.cavity:
        yield f"with {format_cavity(measurement.cavity)}"
    if measurement.calcification != "none" and interpretation.kind not in (
        "ordinary",
        "benign_calcium",
    ):
        yield (
            ("" if measurement.calcification == "complete" else "with ")
            + CALCIUM[measurement.calcification]
        )
    if measurement.fat and interpretation.kind is None:
        yield "possibly containing fat"
    if nodule.location and nodule.location.pleura_mm == 0 and interpretation.kind != "juxtapleural":
        yield "abutting the pleura"
    other_signs = tuple(sign for sign in interpretation.suspicious if sign != "spiculation")
    kind = None if interpretation.kind == "ordinary" else interpretation.kind
    yield interpretations.format_nodule_interpretation(
        interpretation.replace(kind=kind, suspicious=other_signs)
    ).replace(";", ",")


def _format_change(nodule: Nodule) -> str:
    if nodule.change == "new":
        absent_dates = [
            timepoint.acquired for timepoint in nodule.history if timepoint.presence == "absent"
        ]
        return f"new since {_format_scan_date(absent_dates[-1])}"
    if (growth := nodule.growth) is None:
        return "change uncertain" if nodule.change == "uncertain" else ""
    baseline = next(
        timepoint for timepoint in nodule.history if timepoint.study_uid == growth.since_study_uid
    )
    prior_date = _format_scan_date(baseline.acquired)
    prior = baseline.measurement
    current = nodule.history[-1].measurement
    if nodule.change == "stable":
        return f"{'stable' if growth.days else 'no measurable change'} since {prior_date}"
    assert prior and current
    if nodule.change == "uncertain":
        return f"change uncertain ({_describe_increase(growth, current)} on {prior_date})"
    verb = "grown" if nodule.change == "growing" else "decreased"
    if growth.ignores_prior_correction:
        sizes = f"{current.mean_diameter_mm - growth.diameter_mm:.1f} to {current.mean_diameter_mm:.1f} mm"
        return f"{verb} since {prior_date} (from {sizes} by Perinode's own outlines)"
    return _describe_size_change(growth, verb, prior, current, prior_date)


def _describe_increase(growth: Growth, measurement: Measurement) -> str:
    if "core" in growth.unconfirmed or growth.solid_core_mm > max(growth.diameter_mm, GROWTH_MM):
        return f"solid component {measurement.solid_core_mm - growth.solid_core_mm:.1f} mm"
    return f"mean {measurement.mean_diameter_mm - growth.diameter_mm:.1f} mm"


def _describe_size_change(
    growth: Growth, verb: str, prior: Measurement, current: Measurement, prior_date: str
) -> str:
    if verb == "decreased" or "volume" in growth.grown:
        doubling = f", volume doubling time {growth.doubling_time_days} days"
        text = f"{verb} from {prior.mean_diameter_mm:.1f} mm on {prior_date}"
        # A diameter that has hardly moved, or moved the other way, would read as an error.
        is_unclear = growth.diameter_mm * np.sign(growth.volume_percent) < 0.5
        if is_unclear and not growth.is_volume_estimated:
            size = f"{prior.volume_mm3:,} mm3 (mean {prior.mean_diameter_mm:.1f} mm)"
            text = f"{verb} in volume from {size} on {prior_date}"
        return text + doubling if growth.doubling_time_days else text
    if "core" in growth.grown:
        return f"solid component grown from {current.solid_core_mm - growth.solid_core_mm:.1f} mm on {prior_date}"
    part = next((name for name in growth.grown if name != "mass"), None)
    return f"{part} grown since {prior_date}" if part else f"increased in mass since {prior_date}"


def iter_further_findings(findings: Findings) -> Iterator[str]:
    """Yield the lines that follow the nodules: their absence, emphysema, coronary calcium and others."""
    interpretation = findings.interpretation
    if not (findings.nodules or findings.refusal):
        was_searched = any(note.code == "nothing_found" for note in findings.notes)
        yield format_reason(make_reason("nothing_found" if was_searched else "nothing_analysed"))
    if findings.emphysema and findings.emphysema.grade not in (None, "none"):
        laa950_percent = findings.emphysema.regions["lungs"].laa950_percent
        yield f"Emphysema: {findings.emphysema.grade} by density ({laa950_percent:.1f}% of the lungs below -950 HU)."
    if interpretation.coronary_calcium:
        yield f"Coronary calcium: {interpretation.coronary_calcium}."
    if interpretation.significant_finding:
        yield f"Other: {format_sentence(interpretation.significant_finding)}"


def _get_management_key(nodule: Nodule) -> object:
    return nodule.category or (nodule.recommendation and nodule.recommendation.action)


def _format_impression_line(nodule: Nodule) -> str:
    state = {"growing": "growing ", "new": "new ", "stable": "stable "}.get(nodule.change, "")
    noun = "mass" if _get_diameter_mm(nodule) > _MASS_MM else "nodule"
    name = f"nodule {nodule.number}{'' if nodule.confirmed else ', unconfirmed'}"
    probability_text = (
        f", with an estimated {format_percent(nodule.risk.probability)} probability of cancer"
        if nodule.risk
        else ""
    )
    return format_sentence(
        f"{state}{format_type_and_size(nodule)} {noun} in the {_format_lobe(nodule)} ({name}){probability_text}"
    )


def list_impression_lines(findings: Findings) -> list[str]:
    """Return the impression: the heading, the nodules that decide it, and the management."""
    return [line for line in _iter_impression_lines(findings) if line]


def _iter_impression_lines(findings: Findings) -> Iterator[str]:
    cause = f": {findings.refusal}" if findings.refusal and not findings.final else ""
    yield f"{format_heading(findings)}{cause}."
    ordered = [
        nodule
        for nodule in sort_worst_first(findings.nodules)
        if nodule.measurement and not (is_minor_nodule(nodule) or nodule.is_opacity)
    ]
    deciding = [
        nodule
        for nodule in ordered
        if _get_management_key(nodule) == _get_management_key(ordered[0])
    ]
    # Where a radiologist's category is lower, the software's estimate would contradict it.
    if not (
        deciding
        and findings.final
        and rank_category(deciding[0].category) > rank_category(findings.final.category)
    ):
        yield from map(_format_impression_line, deciding[:_MAX_IMPRESSION_NODULES])
    for opacity in (nodule for nodule in findings.nodules if nodule.is_opacity):
        yield format_sentence(
            f"{describe_nodule(opacity)} in the {_format_lobe(opacity)} (nodule {opacity.number}, unconfirmed)"
            " needs a radiologist's review"
        )
    if findings.interpretation.significant:
        yield f"Significant finding other than lung cancer (S): {findings.interpretation.significant}."
    yield from (format_reason(note) for note in findings.notes if note.code == "too_many_opacities")
    yield format_management(findings, _format_scan_date)


def list_caveats(findings: Findings) -> list[str]:
    """Return the report's notes, without duplicates."""
    return list(dict.fromkeys(_iter_caveats(findings)))


def _iter_caveats(findings: Findings) -> Iterator[str]:
    if findings.refusal and findings.final:
        yield f"Not analysed: {findings.refusal}."
    computed, final = findings.confirmed_lung_rads, findings.final_lung_rads
    if final and rank_category(computed) > rank_category(final):
        yield f"By Perinode's measurements, the category would be {computed}."
    yield from map(
        format_unprocessed_annotation,
        (item for item in findings.unanalysed if item.could_be_nodule),
    )
    yield from map(
        format_coverage_gap,
        (item for item in findings.missing_lung if item.could_hide_nodule),
    )
    numbers_by_text: dict[str, list[str]] = {}
    for nodule in findings.nodules:
        texts = [format_reason(item) for item in nodule.reasons if item.code not in _NO_CAVEATS]
        if nodule.location and nodule.location.lobe_estimated:
            texts.append("The lobe is estimated, since the fissure could not be traced")
        for text in texts:
            numbers_by_text.setdefault(text, []).append(str(nodule.number))
    for text, numbers in numbers_by_text.items():
        subject = f"Nodule{'s' if len(numbers) > 1 else ''} {_join_with_and(numbers)}"
        yield f"{'All nodules' if len(numbers) == len(findings.nodules) > 2 else subject}: {format_sentence(text)}"
    for prior in findings.priors:
        if prior.unusable and prior.may_show_lungs:
            yield f"The study of {_format_scan_date(prior.acquired)} was not used: {format_reason(prior.unusable)}."
    yield from list_comparability_notes(findings, _format_scan_date)
    yield from (format_reason(note) for note in findings.notes if note.code not in _NO_CAVEATS)
    if findings.purpose == "screening" and findings.technique and findings.technique.departures:
        yield f"Outside the limits for screening: {'; '.join(map(format_reason, findings.technique.departures))}."
    yield " ".join(filter(None, (format_model_basis(findings).strip(), NOTICE)))
