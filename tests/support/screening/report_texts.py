"""Hypothesis strategies for a radiologist's report, escaped and wrapped as senders do."""

import textwrap
from typing import NamedTuple

from hypothesis import strategies as st

CATEGORIES = ("0", "1", "2", "3", "4A", "4B", "4X")
STATEMENTS = ("Lung-RADS {}.", "IMPRESSION: Lung-RADS v2022 category {}.", "LUNGRADS: {}.")
MENTIONS = (
    *STATEMENTS,
    "ADDENDUM: the category is changed to {}.",
    "Correction: the category should read {}, with CT to follow.",
    "Last year it was reported as Lung-RADS {}.",
    "The second nodule is category {}.",
    "On review, {} is the right category.",
)
NEUTRAL_SENTENCES = (
    "Mild emphysema.",
    "A 4 x 3 mm nodule (series 2, image 31).",
    "Discussed with Dr. Roe on 2026-03-04.",
    "The left\\right ratio is normal.",
    "Follow-up in 3 months.",
)


class GeneratedReport(NamedTuple):
    """The OBX-5 values of a report, and every category that its text names."""

    lines: list[str]
    categories: set[str]


@st.composite
def encode_report(draw, text):
    """Draw the OBX-5 values of `text`, with escapes at any offset and a wrap at any column."""
    characters = [character.replace("\\", "\\E\\") for character in text]
    for index in draw(st.sets(st.integers(0, len(text) - 1), max_size=6)):
        escapes = ("\\H\\{}\\N\\", "\\.br\\{}", "\\.fi\\{}", f"\\X{ord(text[index]):02X}\\")
        characters[index] = draw(st.sampled_from(escapes)).format(characters[index])
    escaped, width = "".join(characters), draw(st.integers(1, 120))
    if draw(st.booleans()):
        return textwrap.wrap(escaped, width)
    return [escaped[start : start + width] for start in range(0, len(escaped), width)]


@st.composite
def generate_reports(draw):
    """Draw a report with one statement, and any other sentences before and after it."""
    categories = draw(st.lists(st.sampled_from(CATEGORIES), min_size=1, max_size=3))
    sentences = [
        draw(st.sampled_from(MENTIONS if index else STATEMENTS)).format(category)
        for index, category in enumerate(categories)
    ]
    sentences += draw(st.lists(st.sampled_from(NEUTRAL_SENTENCES), max_size=3))
    text = " ".join(draw(st.permutations(sentences)))
    return GeneratedReport(draw(encode_report(text)), set(categories))
