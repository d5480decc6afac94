"""Classifies a chest CT as screening or incidental (clinical rule 9)."""

import re
from typing import NamedTuple

from agent.config import SCREENING_PATTERN, Config
from agent.db.models import StudyPurpose
from agent.dicom.body_region import (
    BodyRegion,
    get_descriptions,
    get_series_region,
    infer_region_from_text,
    is_lung_screen,
)
from agent.dicom.header import SeriesAttributes
from cadcore.findings import Purpose
from cadcore.reasons import Reason, make_reason

_OTHER_PROTOCOL = re.compile(
    r"trauma|staging|oncolog|angio|embol|aort|dissect|cardiac|coronary|biops|radiother|planning"
    r"|pneumonia|covid|interstitial|emergenc|abdom|pelvi|whole.?body|thigh"
    r"|(?<![a-z])(cta|ctpa|pe|pet|petct|rt|cap|tap|hrct|ild)(?![a-z])",
    re.IGNORECASE,
)
# The longest lungs measure about 350 mm.
_MAX_CHEST_LENGTH_MM = 500


class PurposeDecision(NamedTuple):
    """A study's purpose, and the reason for it."""

    purpose: Purpose
    reason: Reason


def match_purpose_rule(
    config: Config, series: SeriesAttributes, sender: str
) -> StudyPurpose | None:
    """Return the purpose of the first configured rule that matches `series` or `sender`, or None."""
    values = {**dict(series), "sender": sender}
    for rule in config.rules:
        if re.search(rule.matches.pattern, values[rule.field], re.IGNORECASE):
            return rule.purpose
    return None


def classify_purpose(
    series: SeriesAttributes,
    *,
    stated_purpose: Purpose | None,
    rule_purpose: StudyPurpose | None,
    is_enrolled: bool,
    is_enhanced: bool = False,
    length_mm: float = 0,
    lungs_covered: bool = False,
) -> PurposeDecision:
    """Decide by `stated_purpose`, `rule_purpose`, `is_enrolled`, the descriptions and then the scan.

    `is_enhanced` means that the scan shows contrast, and `length_mm` is its craniocaudal extent.
    """
    if stated_purpose:
        return PurposeDecision(stated_purpose, make_reason("purpose_stated"))
    if rule_purpose in ("screening", "incidental"):
        return PurposeDecision(rule_purpose, make_reason("purpose_ruled"))
    descriptions = get_descriptions(series)
    text = " ".join(descriptions)
    is_described = is_lung_screen(*descriptions, lungs_covered=lungs_covered)
    # Body Part Examined is often wrong, so it does not outrank a low-dose scan of the lungs.
    is_low_dose_chest = bool(re.search(SCREENING_PATTERN.pattern, text, re.IGNORECASE)) and (
        lungs_covered or infer_region_from_text(text) == BodyRegion.CHEST
    )
    is_other_region = get_series_region(series) > BodyRegion.UNSTATED and not (
        is_described or is_low_dose_chest
    )
    # A neck or abdomen scan that shows part of the lungs is not screening, even if enrolled.
    if is_enrolled and (lungs_covered or not is_other_region):
        return PurposeDecision("screening", make_reason("enrolled"))
    if protocol := _OTHER_PROTOCOL.search(text):
        incidental_reason = make_reason("other_protocol", word=protocol[0].lower())
    elif is_other_region:
        incidental_reason = make_reason("other_region")
    elif is_enhanced or series.contrast_agent:
        incidental_reason = make_reason("enhanced")
    elif length_mm > _MAX_CHEST_LENGTH_MM:
        incidental_reason = make_reason("far_beyond_chest", mm=round(length_mm))
    else:
        return PurposeDecision("screening", make_reason("nothing_against"))
    if is_described:
        return PurposeDecision("screening", make_reason("purpose_described"))
    return PurposeDecision("incidental", incidental_reason)
