"""Patient identity, and when two identities denote the same patient (clinical rule 1)."""

import re
import unicodedata
from datetime import date
from difflib import SequenceMatcher
from typing import Literal

from pydicom import Dataset

from agent.dicom.elements import get_text, parse_dicom_date
from cadcore.base_model import FrozenModel

Sex = Literal["female", "male"]
IdentityField = Literal["birth date", "sex", "name", "issuer"]
SEXES: dict[str, Sex] = {"F": "female", "M": "male"}
# Registration desks enter this, or an earlier day, for a birth date that they do not know.
_PLACEHOLDER_BIRTH_DATE = date(1901, 1, 1)
_TITLES = {"jr", "sr", "ii", "iii", "iv", "dr", "mr", "mrs", "ms", "miss", "md", "phd", "prof"}
_ASCII_FOLDING = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i", "'": ""}
)
_MIN_SIMILARITY = 0.88


class PatientIdentity(FrozenModel):
    """Patient ID, its issuer, and demographics. `name` is in DICOM's PN format."""

    id: str = ""
    issuer: str = ""
    name: str = ""
    birth_date: date | None = None
    sex: Sex | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "PatientIdentity":
        """Read the Patient module of `dataset`. A malformed birth date or sex becomes None."""
        return cls(
            id=get_text(dataset, "PatientID"),
            issuer=get_text(dataset, "IssuerOfPatientID"),
            name=get_text(dataset, "PatientName"),
            birth_date=parse_dicom_date(get_text(dataset, "PatientBirthDate")),
            sex=SEXES.get(get_text(dataset, "PatientSex").upper()[:1]),
        )

    @property
    def has_valid_id(self) -> bool:
        """Whether the ID is safe in a query. An empty one or a wildcard would match other patients."""
        return bool(self.id) and not set(self.id) & set("*?\\")

    @property
    def known_birth_date(self) -> date | None:
        """The birth date, or None if it is missing or a placeholder."""
        return (
            self.birth_date
            if self.birth_date and self.birth_date > _PLACEHOLDER_BIRTH_DATE
            else None
        )

    def apply_default_issuer(self, default_issuer: str) -> "PatientIdentity":
        """Return this identity, with `default_issuer` if it has no issuer."""
        return self if self.issuer else self.replace(issuer=default_issuer)

    def has_same_id(self, other: "PatientIdentity") -> bool:
        """Return whether both have the same valid ID, and issuers that do not conflict."""
        issuers = {self.issuer, other.issuer} - {""}
        return self.has_valid_id and self.id == other.id and len(issuers) < 2

    def find_conflicts(self, other: "PatientIdentity") -> list[IdentityField]:
        """Return the demographics that conflict. Names are compared only if a birth date is missing."""
        has_both_dates = self.known_birth_date and other.known_birth_date
        conflicts: dict[IdentityField, object] = {
            "birth date": has_both_dates and self.known_birth_date != other.known_birth_date,
            "sex": self.sex and other.sex and self.sex != other.sex,
            "name": not has_both_dates and match_names(self.name, other.name) is False,
        }
        return [field for field, differs in conflicts.items() if differs]

    def find_differences(self, other: "PatientIdentity") -> list[IdentityField]:
        """Return the conflicts. If the issuers differ, name and birth date must both match as well."""
        is_issuer_resolved = self.issuer == other.issuer or (
            self.known_birth_date and other.known_birth_date and match_names(self.name, other.name)
        )
        return self.find_conflicts(other) or ([] if is_issuer_resolved else ["issuer"])

    def is_same_patient(self, other: "PatientIdentity") -> bool:
        """Return whether `other` has the same ID and no differences."""
        return self.has_same_id(other) and not self.find_differences(other)


def match_names(first: str, second: str) -> bool | None:
    """Return whether two names match, or None if either is empty.

    Case, accents, order, middle names, initials and suffixes are ignored.
    """
    first_groups, second_groups = (
        [*filter(None, map(_split_name, name.split("=")))] for name in (first, second)
    )
    if not (first_groups and second_groups):
        return None
    return any(
        _contains_name(first_group, second_group) or _contains_name(second_group, first_group)
        for first_group in first_groups
        for second_group in second_groups
    )


def _normalize_name(name: str) -> str:
    decomposed = unicodedata.normalize("NFKD", name.casefold()).translate(_ASCII_FOLDING)
    # Umlauts may be transliterated, so Mueller, Müller and Muller must be equal.
    return re.sub(
        r"(?<=[aou])e",
        "",
        "".join(character for character in decomposed if not unicodedata.combining(character)),
    )


def split_search_terms(text: str) -> list[str]:
    """Return the words of `text`, without case, accents or punctuation."""
    words = (re.sub(r"[\W_]", "", word) for word in re.split(r"[\s^,=]", _normalize_name(text)))
    return [word for word in words if word]


def _split_name(name: str) -> list[list[str]]:
    """Return the words of each component of `name`, family and given name first."""
    tokenized = (
        [word for word in re.findall(r"[^\W_]+", component) if word not in _TITLES]
        for component in re.split(r"[\^,]", _normalize_name(name))
    )
    components = [words for words in tokenized if words]
    if len(components) == 1 and len(components[0]) > 1:
        return [components[0][:1], components[0][-1:], *([word] for word in components[0][1:-1])]
    return components


def _contains_name(name: list[list[str]], container: list[list[str]]) -> bool:
    """Return whether the family and the given name of `name` each match a distinct part of `container`."""
    unmatched = [[*words, "".join(words)] for words in container]
    for words in name[:2]:
        spellings = ("".join(words), max(words, key=len))
        matches = [
            component
            for component in unmatched
            if any(_are_similar(a, b) for a in spellings for b in component)
        ]
        # A middle initial would fit too many names.
        matches = [
            component
            for component in matches
            if len(component[-1]) > 1 or component[:-1] in container[:2]
        ]
        if not matches:
            return False
        unmatched.remove(matches[0])
    return True


def _are_similar(first: str, second: str) -> bool:
    if first == second or not (first + second).isalpha():
        return first == second
    if min(len(first), len(second)) == 1:
        return first[0] == second[0] and (first + second).isascii()
    return SequenceMatcher(None, first[:64], second[:64]).ratio() >= _MIN_SIMILARITY
