"""Parses an annotation's label into a role and a lobe, and names the software that made it."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from pydicom import Dataset

from agent.dicom.elements import get_text
from cadcore.findings import Lobe
from cadcore.reasons import Reason, make_reason

AnnotationRole = Literal["lesion", "margin", "anatomy", "helper"]

# A volume that was expanded around a lesion, whose contour is therefore not the lesion's border.
_EXPANSION = (
    r"<i?[cpi]tv|<igtv|<expan(ded|sion)|\+ ?\d[\d.]* ?[cm]m|(planning|clinical|internal) target"
    r"|\d ?[cm]m.?margin|margin.?\d"
)
# < and > bound a word. Unlike \b, they also hold at digits and underscores, which names are full of.
# The first role that matches decides, so a label that names a lesion is one (clinical rule 10).
_ROLE_EXPRESSIONS: dict[AnnotationRole, str] = {
    "lesion": r"n[oó]dul|lesion|mass(es)?>|tumou?r|neoplas|opacit|cancer|carcinom|metast|gtv|gg[on]"
    r"|ground.?glass|<s[ps]n>|rundherd",
    "margin": rf"{_EXPANSION}|expan|margin>|<ring>",
    "helper": r"<iso(cent\w*|dose)?>|<marker|fiducial|set.?up|<ref(erence)?.?(point|pt)|<bb>|<laser|<tattoo"
    r"|couch|<table>|bolus|<avoid|<opti?>|<dose>|<wire>|artifact",
    "anatomy": r"aort|arter|vein|vessel|heart|trache|bronch|o?esophag|spin(e|al)|vertebr|<rib|liver|spleen"
    r"|kidney|adrenal|thyroid|breast|lymph|effusion|<body>|external|skin|<lungs?>|lobe>|<cord>"
    r"|chest.?wall|plexus|carina|stomach|sternum|<bone|mediastin|diaphragm|muscle",
}


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("<", "(?<![a-z])").replace(">", "(?![a-z])"), re.IGNORECASE)


_ROLE_PATTERNS = {role: _compile_words(pattern) for role, pattern in _ROLE_EXPRESSIONS.items()}
_EXPANSION_WORDS = _compile_words(_EXPANSION)
# "Lungs-GTV" is one term, for the lungs without the tumour.
_SUBTRACTED_TARGET = _compile_words(r"(<lungs?).?(-|minus|sub).?i?gtv")
# RT ROI Interpreted Type. ORGAN says little, since planning systems give it to tumours too.
_INTERPRETED_TYPE_ROLES: dict[str, AnnotationRole] = {
    **dict.fromkeys(("PTV", "CTV", "TREATED_VOLUME", "IRRAD_VOLUME"), "margin"),
    **dict.fromkeys(("MARKER", "REGISTRATION", "ISOCENTER", "SUPPORT", "FIXATION"), "helper"),
    **dict.fromkeys(("BOLUS", "AVOIDANCE", "CONTROL", "DOSE_REGION", "DOSE_MEASUREMENT"), "helper"),
    "EXTERNAL": "anatomy",
    "GTV": "lesion",
}
_SOFTWARE = re.compile(r"(?<![a-z])(cad[ex]?|ai)(?![a-z])", re.IGNORECASE)
_MAX_SOFTWARE_NAME_LENGTH = 64


@dataclass(frozen=True)
class AnnotationLabel:
    """The parsed label of an annotation."""

    # None if the label names no role.
    role: AnnotationRole | None = None
    # The label is the reader's own text, so only this word of it is repeated in logs and reports.
    keyword: str = ""
    lobe: Lobe | None = None
    # It names a lesion, but its mask may be larger: "PTV nodule". Only its position is used.
    is_enclosure: bool = False
    # A coded attribute gives the same role as the label, so the role does not rest on free text.
    is_coded: bool = False

    @property
    def exclusion_reason(self) -> Reason | None:
        """Why the annotation may not be a nodule, or None if the label gives no such reason."""
        if self.role in (None, "lesion"):
            return None
        return make_reason("labelled_otherwise", role=self.role, word=self.keyword)


def parse_label(
    label: str, site: str = "", interpreted_type: str = "", description: str = ""
) -> AnnotationLabel:
    """Return the role and the lobe that an annotation's `label` names.

    `label` outranks `interpreted_type`, the RT ROI Interpreted Type. `site` only names the lobe.
    `description` can make the annotation a lesion, and nothing else.
    """
    lobe = _parse_lobe(f"{site} {label}")
    coded_role = _INTERPRETED_TYPE_ROLES.get(interpreted_type.upper())
    label, description = (_SUBTRACTED_TARGET.sub(r"\1 ", text) for text in (label, description))
    role, keyword = coded_role, interpreted_type.lower() if coded_role else ""
    for named_role, pattern in _ROLE_PATTERNS.items():
        if match := pattern.search(label):
            role, keyword = named_role, match[0].lower()
            break
    if role == "lesion":
        return AnnotationLabel(
            role, keyword, lobe, is_enclosure=bool(_EXPANSION_WORDS.search(label))
        )
    if match := _ROLE_PATTERNS["lesion"].search(description):
        return AnnotationLabel("lesion", match[0].lower(), lobe, is_enclosure=role is not None)
    return AnnotationLabel(role, keyword, lobe, is_coded=role is not None and role == coded_role)


def get_software_name(dataset: Dataset, algorithm: str = "") -> str:
    """Return the Manufacturer of `dataset`, with `algorithm` or else its model name, safe to print."""
    manufacturer = get_text(dataset, "Manufacturer")
    product = algorithm or get_text(dataset, "ManufacturerModelName")
    name = " ".join(dict.fromkeys(filter(None, (manufacturer, product))))
    printable = "".join(filter(str.isprintable, name))
    return printable[:_MAX_SOFTWARE_NAME_LENGTH] or "another product"


def is_software_generated(dataset: Dataset) -> bool:
    """Return whether a description of `dataset` names CAD or AI, for IODs with no attribute for that."""
    keywords = ("SeriesDescription", "ContentLabel", "ContentDescription", "ManufacturerModelName")
    return any(_SOFTWARE.search(get_text(dataset, keyword)) for keyword in keywords)


def _parse_lobe(label: str) -> Lobe | None:
    text = label.lower().replace("_", " ")
    abbreviation = re.search(r"\b([rl])([uml])l\b", text)
    side = "right" if "right" in text else "left" if "left" in text else ""
    level = next((word for word in ("upper", "middle", "lower") if word in text), "")
    if abbreviation:
        side = {"r": "right", "l": "left"}[abbreviation[1]]
        level = {"u": "upper", "m": "middle", "l": "lower"}[abbreviation[2]]
    elif "lobe" not in text:
        return None
    name = f"{side or ('right' if level == 'middle' else '')}_{level}"
    return next((lobe for lobe in get_args(Lobe) if lobe == name), None)
