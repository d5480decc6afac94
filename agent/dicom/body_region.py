"""Infers the body region from descriptions. It only orders the search; pixels decide what a scan shows."""

import re
from enum import IntEnum

from agent.dicom.header import SeriesAttributes

_LUNG = re.compile(r"chest|thor|lung|pulm|t[oó]rax|poumon", re.IGNORECASE)
_CHEST = re.compile(rf"{_LUNG.pattern}|ldct|\bcap\b|\btap\b", re.IGNORECASE)
_LDCT = re.compile("ldct", re.IGNORECASE)
# A "screen save" is a secondary capture. "Low dose" is a technique that many protocols use.
_SCREEN = re.compile(
    r"screen(?![ _-]?(save|capture|shot))|lung.?health.?check|lung.?rads"
    r"|d[eé]pistage|fr[uü]e?herkennung|cribado",
    re.IGNORECASE,
)
_NEAR = re.compile(
    r"neck|spine|abd|liver|pancrea|kidney|renal|colon|shoulder|heart|cardiac|coronary",
    re.IGNORECASE,
)
_FAR = re.compile(
    r"head|brain|sinus|orbit|pelvi|hip\b|knee|ankle|foot|elbow|wrist|hand|extremit|kopf|sch[aä]del",
    re.IGNORECASE,
)
_REFORMAT = re.compile(
    r"scout|topo|locali|survi|\bcor(onal)?\b|\bsag|\bmip|minip|\bmpr\b|dose rep|\b3d\b",
    re.IGNORECASE,
)


class BodyRegion(IntEnum):
    """Body regions, from the likeliest to include the lungs to the least likely."""

    CHEST = 0
    UNSTATED = 1
    NEAR = 2
    FAR = 3


def _find_region(text: str) -> BodyRegion:
    patterns = ((BodyRegion.CHEST, _CHEST), (BodyRegion.NEAR, _NEAR), (BodyRegion.FAR, _FAR))
    return next(
        (region for region, pattern in patterns if pattern.search(text)), BodyRegion.UNSTATED
    )


def infer_region_from_text(*descriptions: str) -> BodyRegion:
    """Return the likeliest region in `descriptions`. A screen is never less likely than UNSTATED."""
    text = " ".join(descriptions)
    return min(_find_region(text), BodyRegion.UNSTATED if _SCREEN.search(text) else BodyRegion.FAR)


def get_series_region(series: SeriesAttributes) -> BodyRegion:
    """Return the region that `series` names or else its study names, to rank it within the study."""
    region = _find_region(f"{series.series_description} {series.body_part}")
    if region == BodyRegion.UNSTATED:
        return _find_region(f"{series.description} {series.protocol}")
    return region


def infer_series_region(series: SeriesAttributes) -> BodyRegion:
    """Return `get_series_region(series)`, or a likelier region if any description names a screen."""
    descriptions = get_descriptions(series)
    if _SCREEN.search(" ".join(descriptions)) or is_lung_screen(*descriptions):
        return infer_region_from_text(*descriptions)
    return get_series_region(series)


def get_descriptions(series: SeriesAttributes) -> tuple[str, str, str, str]:
    """Return the study description, protocol name, series description and body part."""
    return series.description, series.protocol, series.series_description, series.body_part


def is_lung_screen(description: str, *details: str, lungs_covered: bool = False) -> bool:
    """Return whether a study's `description` and `details` name a lung screen (clinical rule 10).

    A screen that names the chest counts whatever else the text says. One that names only another
    region, such as a colonography, counts if `lungs_covered`. "LDCT" alone counts only in
    `description`, because PET/CT protocols give that name to their attenuation series.
    """
    text = " ".join((description, *details))
    has_screen = bool(_SCREEN.search(text))
    if (has_screen and _CHEST.search(text)) or (_LDCT.search(text) and _LUNG.search(text)):
        return True
    names_other_region = bool(_NEAR.search(text) or _FAR.search(text))
    is_screen = has_screen or bool(_LDCT.search(description))
    return is_screen and (lungs_covered or not names_other_region)


def is_reformat_description(description: str) -> bool:
    """Return whether a Series Description names a localizer, reformat, projection or dose report."""
    return bool(_REFORMAT.search(description))
