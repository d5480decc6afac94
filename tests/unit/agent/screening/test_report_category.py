"""The Lung-RADS category in the free text of a radiologist's report (clinical rule 10)."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.network.hl7.message import read_message
from agent.screening.hl7_handlers.categories import MAX_TEXT_LENGTH, read_category
from agent.screening.hl7_handlers.patient_matching import NeedsReviewError
from agent.screening.hl7_handlers.report_text import get_report_text
from tests.support.peers.hl7 import make_message, make_segment
from tests.support.screening.report_texts import (
    CATEGORIES,
    NEUTRAL_SENTENCES,
    encode_report,
    generate_reports,
)

REVIEW = "review"
STRUCTURED_REPORT = """\
EXAM: CT chest, low dose, 2026-03-04 10:02
INDICATION: Screening. 30 pack-years, quit 3 years ago. Type 2 diabetes.
COMPARISON: CT of 3/4/2025.
TECHNIQUE: 1 mm slices. CTDIvol 2.4 mGy.
FINDINGS:
Nodule 1: right upper lobe, 4 x 3 mm (series 3, image 41), unchanged from prior.
There are 3 calcified granulomas of 3-4 mm. Old fracture of the 4th rib, and of T4.
Agatston score 0.
IMPRESSION:
1. Stable small nodules.
2. Mild emphysema.
3. Lung-RADS v2022 category 2: benign.
4. Continue screening in 12 months."""
STATED_CATEGORIES = [
    ("IMPRESSION: Lung-RADS 4A.", "4A"),
    ("Lung-RADS® v2022 Category: 4b - very suspicious", "4B"),
    ("LungRADS 1.1 category 2", "2"),
    ("Lung-RADS version 1.1: 3 (probably benign)", "3"),
    ("LUNG-RADS CATEGORY:\n4X\n", "4X"),
    ("Lung-RADS 4A - 3 month LDCT", "4A"),
    ("Lung-RADS 2 - 12 months. Lung-RADS 2S", "2S"),
    ("Lung-RADS 1. Modifier: S, aortic aneurysm", "1S"),
    ("Lung-RADS 1\nS modifier: none", "1"),
    ("No nodules. Lung-RADS 1: negative", "1"),
    ("Lung-RADS category: 1. Negative.", "1"),
    ("COMPARISON: None\nIMPRESSION: Lung-RADS 3", "3"),
    ("Lung\u2011RADS\u00a04B spiculated", "4B"),
    (STRUCTURED_REPORT, "2"),
]
AMBIGUOUS_TEXTS = [
    "Lung-RADS 3 or 4A",
    "Lung-RADS 3/4A",
    "Lung-RADS 2/3. Lung-RADS 2.",
    "Lung-RADS 3 vs. 4A",
    "Lung-RADS 4",
    "Lung-RADS 4B?",
    "Lung-RADS 4B (provisional).",
    "Lung-RADS: 3 nodules",
    "Previously Lung-RADS 3.",
    "Lung-RADS 3 on the prior scan.",
    "Lung-RADS 4A, now downgraded to 2",
    "If it persists, Lung-RADS 4A.",
    "Nodule 1: Lung-RADS 2. Overall Lung-RADS 4A.",
    "The category is changed to 4B.",
    "Lung-RADS 2. ADDENDUM: the category is changed to 4B.",
    "Lung-RADS 2. ADDENDUM: this should read 3.",
    "Lung-RADS 2. On review it is now 3 with new nodules.",
    "Lung-RADS 2. Correction: upgraded to 3 - 6 month CT.",
    "Lung-RADS 2. The category is three.",
    "Lung-RADS 2. Revised: 4X 20 mm nodule.",
    "1. Emphysema. 2. Lung-RADS 2. On review it merits 3. CT in 6 months.",
    "Last year a 1.5 cm nodule, seen by Dr. Roe, gave Lung-RADS 2.",
    "COMPARISON: CT of 2025. Lung-RADS 2. IMPRESSION: New 23 mm nodule.",
    "COMPARISON: Screening CT of last year, which at that time was reported as Lung-RADS 2. "
    "IMPRESSION: New 23 mm spiculated nodule. PET/CT and biopsy are advised.",
]


def get_outcome(text):
    try:
        final = read_category(text)
    except NeedsReviewError:
        return REVIEW
    return final and str(final)


def read_segments(*segments):
    return get_report_text(read_message(make_message("ORU^R01", "OBR|1", *segments).encode()))


def read_lines(lines):
    return read_segments(*(make_segment("OBX", f2="TX", f5=line, f11="F") for line in lines))


def wrap_at_words(text, width):
    return textwrap.fill(text, width, break_long_words=False)


def wrap_at_column(text, width):
    return "\n".join(text[start : start + width] for start in range(0, len(text), width))


@pytest.mark.parametrize(("text", "expected"), STATED_CATEGORIES)
def test_category_parser_reads_stated_category(text, expected):
    assert get_outcome(text) == expected


@pytest.mark.parametrize("wrap", [wrap_at_words, wrap_at_column])
def test_category_parser_reads_category_wrapped_at_any_column(wrap):
    text = "IMPRESSION: New spiculated nodule. Lung-RADS v2022 category 4B. Biopsy is advised."
    assert {get_outcome(wrap(text, width)) for width in range(1, len(text))} == {"4B"}


def test_category_parser_reads_structured_report_wrapped_at_words():
    lines = STRUCTURED_REPORT.splitlines()
    texts = ("\n".join(wrap_at_words(line, width) for line in lines) for width in range(30, 90))
    assert set(map(get_outcome, texts)) == {"2"}


@pytest.mark.parametrize(
    "text",
    [
        "Reported with Lung-RADS v2022.",
        "Reported with Lung-RADS 1.1",
        "A cyst in liver segment 4a. A Bosniak category 2 cyst.",
    ],
)
def test_category_parser_ignores_other_numbers(text):
    assert get_outcome(text) is None


@pytest.mark.parametrize(
    "text", ["Lung-RADS:\n1. A 9 mm nodule", "1. New 23 mm nodule, see Lung-RADS\n2. Emphysema"]
)
def test_category_parser_refuses_list_number_after_the_name(text):
    assert get_outcome(text) == REVIEW


@pytest.mark.parametrize("text", AMBIGUOUS_TEXTS)
def test_category_parser_refuses_ambiguous_text_wrapped_at_any_column(text):
    assert get_outcome(text) == REVIEW
    for wrap in (wrap_at_words, wrap_at_column):
        outcomes = {width: get_outcome(wrap(text, width)) for width in range(1, len(text))}
        assert {width: outcome for width, outcome in outcomes.items() if outcome != REVIEW} == {}


def test_category_parser_refuses_text_over_the_limit():
    assert get_outcome("Lung-RADS 2." + " " * MAX_TEXT_LENGTH) == REVIEW


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Lung-RADS \\H\\4B\\N\\"], "Lung-RADS 4B"),
        (["Lung-RADS \\X3442\\ \\XC3A4\\"], "Lung-RADS 4B ä"),
        (["Lung-RADS \\X34", "42\\"], "Lung-RADS 4B"),
        (["left\\right Lung-RADS 4B\\.br\\end"], "left\\right Lung-RADS 4B\nend"),
        (["\\Category 4B\\ \\Z4B\\ \\X4\\"], "\\Category 4B\\ \\Z4B\\ \\X4\\"),
        (["a\\.sp 2\\b\\.in+4\\c\\C2842\\~d\\F\\e^f&g"], "a\nb c\nd|e^f&g"),
        (["Lung-RADS 2|now 4B"], "Lung-RADS 2 | now 4B"),
    ],
)
def test_report_text_keeps_all_text_around_escapes(lines, expected):
    assert read_lines(lines) == expected


@pytest.mark.parametrize(
    "addendum",
    [
        "NTE|1||Changed to 4B",
        "OBX|2|CE|ADD||4B^Very suspicious",
        "OBX|2|CWE|ADD||A^Addendum~B^^^^Changed to 4B",
        "OBX|2|NM|LR^Lung-RADS||3",
        "OBX|2|TX|||Advised:\nPET\nChanged to 4B",
    ],
)
def test_report_text_includes_every_kind_of_segment(addendum):
    assert get_outcome(read_segments("OBX|1|TX|||Lung-RADS 2.", addendum)) == REVIEW


@pytest.mark.parametrize(
    ("name", "expected"), [("Lung-RADS category", "2"), ("Prior Lung-RADS", REVIEW)]
)
def test_report_text_labels_bare_value_with_its_name(name, expected):
    segments = ["OBX|1|TX|||Not changed", f"OBX|2|ST|LR^{name}||2", "OBX|3|NM|D^Diameter||4|mm"]
    assert get_outcome(read_segments(*segments)) == expected


@settings(max_examples=80)
@given(generate_reports())
def test_report_gives_no_category_but_the_only_one_in_its_text(report):
    outcome = get_outcome(read_lines(report.lines))
    assert outcome in (REVIEW, None) or {outcome} == report.categories


@settings(max_examples=50)
@given(st.data(), st.sampled_from(CATEGORIES), st.sampled_from(NEUTRAL_SENTENCES))
def test_report_with_quoted_category_alone_gives_no_category(data, category, sentence):
    text = f"The scan of last year, with a 5.5 mm nodule, was Lung-RADS {category}. {sentence}"
    assert get_outcome(read_lines(data.draw(encode_report(text)))) in (REVIEW, None)
