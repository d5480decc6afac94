"""Whether a chest CT is screening or incidental (clinical rule 9)."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.config import Config
from agent.dicom.body_region import (
    BodyRegion,
    get_series_region,
    infer_region_from_text,
    infer_series_region,
)
from agent.dicom.directory_reader import read_headers
from agent.pipeline.purpose import classify_purpose, match_purpose_rule
from tests.support.dicom.files import save_datasets
from tests.support.dicom.free_text import MISLEADING_WORDS, add_words
from tests.support.dicom.series_variants import make_blank_series

RULES = [
    {"field": "station", "matches": "^ed", "purpose": "incidental"},
    {"field": "protocol", "matches": "trial", "purpose": "screening"},
]


@pytest.mark.parametrize(
    ("attributes", "arguments", "expected_purpose", "expected_reason"),
    [
        ({}, {}, "screening", "nothing_against"),
        ({"ProtocolName": "CAP staging"}, {}, "incidental", "other_protocol"),
        ({"ContrastBolusAgent": "Iohexol"}, {}, "incidental", "enhanced"),
        ({}, {"is_enhanced": True}, "incidental", "enhanced"),
        ({}, {"length_mm": 700}, "incidental", "far_beyond_chest"),
        ({}, {"is_enhanced": True, "is_enrolled": True}, "screening", "enrolled"),
        ({"StationName": "ED-CT"}, {"is_enrolled": True}, "incidental", "purpose_ruled"),
        ({"ProtocolName": "Trial"}, {"is_enhanced": True}, "screening", "purpose_ruled"),
        ({"StationName": "ED-CT"}, {"stated_purpose": "screening"}, "screening", "purpose_stated"),
    ],
)
def test_purpose_follows_clinical_rule_9(
    tmp_path, attributes, arguments, expected_purpose, expected_reason
):
    images = make_blank_series(1, **{"StudyDescription": "CT chest"} | attributes)
    (header,) = read_headers([save_datasets(images, tmp_path)])
    rule_purpose = match_purpose_rule(Config(data_dir=tmp_path, rules=RULES), header.series, "PACS")
    defaults = {"stated_purpose": None, "rule_purpose": rule_purpose, "is_enrolled": False}
    result = classify_purpose(header.series, **defaults | arguments)
    assert (result.purpose, result.reason.code) == (expected_purpose, expected_reason)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """The attributes of a series with no descriptions."""
    (header,) = read_headers([save_datasets(make_blank_series(1), tmp_path_factory.mktemp("ct"))])
    return header.series.replace(description="", series_description="", protocol="", body_part="")


def get_purpose(series, **arguments):
    return classify_purpose(
        series, **{"stated_purpose": None, "rule_purpose": None, "is_enrolled": False} | arguments
    )


@pytest.mark.parametrize(
    ("description", "arguments"),
    [
        ("LDCT lung screening with coronary calcium score", {}),
        ("CT lung screening, Dept of Oncology", {}),
        ("CT lung screening", {"is_enhanced": True}),
        ("CT lung screening", {"length_mm": 700}),
        ("LDCT, Dept of Oncology", {}),
        ("Screening CT with coronary calcium", {"lungs_covered": True}),
    ],
)
def test_description_that_names_screen_gives_screening(series, description, arguments):
    result = get_purpose(series.replace(description=description), **arguments)
    assert (result.purpose, result.reason.code) == ("screening", "purpose_described")


@pytest.mark.parametrize(
    ("attributes", "is_covered"),
    [
        ({"description": "CT colonography screening"}, False),
        ({"description": "Low dose CT abdomen"}, False),
        ({"description": "PET whole body", "series_description": "LDCT"}, True),
        ({"description": "Chest trauma", "series_description": "Screen Save"}, True),
    ],
)
def test_description_that_names_no_lung_screen_gives_incidental(series, attributes, is_covered):
    assert (
        get_purpose(series.replace(**attributes), lungs_covered=is_covered).purpose == "incidental"
    )


def test_series_of_screening_study_are_still_ranked_by_their_own_region(series):
    cardiac_series = series.replace(description="Lung screening", body_part="HEART")
    assert infer_series_region(cardiac_series) == BodyRegion.CHEST
    assert get_series_region(cardiac_series) == BodyRegion.NEAR


@settings(max_examples=100)
@given(
    text=add_words(["lung screening", "LDCT chest", "LDCT screening", "Lung health check"]),
    field=st.sampled_from(["description", "protocol", "series_description"]),
    other_words=st.fixed_dictionaries(
        dict.fromkeys(
            ["description", "protocol", "series_description", "body_part"],
            st.sampled_from(["", *MISLEADING_WORDS]),
        )
    ),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["is_enrolled", "is_enhanced", "lungs_covered"], st.booleans())
    ),
    length_mm=st.integers(100, 2000),
)
def test_words_added_to_lung_screen_keep_purpose_and_region(
    series, text, field, other_words, flags, length_mm
):
    described = series.replace(**other_words | {field: text})
    assert get_purpose(described, length_mm=length_mm, **flags).purpose == "screening"
    assert infer_series_region(described) == infer_region_from_text(text) == BodyRegion.CHEST


@settings(max_examples=100)
@given(text=add_words(["screening", "LDCT"]))
def test_words_added_to_screen_of_covered_lungs_keep_purpose(series, text):
    assert get_purpose(series.replace(description=text), lungs_covered=True).purpose == "screening"
    assert infer_region_from_text(text) <= BodyRegion.UNSTATED
