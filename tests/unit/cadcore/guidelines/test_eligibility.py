"""USPSTF 2021 and CMS 2022, on both sides of each limit."""

from datetime import date

import pytest

from cadcore.guidelines.eligibility import assess_eligibility

TODAY = date(2026, 6, 15)
DEFAULT_FACTS = {
    "birth_date": date(1960, 1, 1),
    "smoking": "current",
    "pack_years": 30,
    "quit_on": None,
}


@pytest.mark.parametrize(
    ("criteria", "facts", "expected"),
    [
        ("uspstf", {"birth_date": date(1976, 6, 15)}, "eligible"),
        ("uspstf", {"birth_date": date(1976, 6, 16)}, "not_eligible"),
        ("uspstf", {"birth_date": date(1945, 6, 16)}, "eligible"),
        ("uspstf", {"birth_date": date(1945, 6, 15)}, "not_eligible"),
        ("cms", {"birth_date": date(1948, 6, 16)}, "eligible"),
        ("cms", {"birth_date": date(1948, 6, 15)}, "not_eligible"),
        ("cms", {"birth_date": date(1948, 9, 1), "next_scan": date(2026, 8, 31)}, "eligible"),
        ("cms", {"birth_date": date(1948, 9, 1), "next_scan": date(2026, 9, 1)}, "ending"),
        ("cms", {"pack_years": 20}, "eligible"),
        ("cms", {"pack_years": 19.9}, "not_eligible"),
        ("uspstf", {"smoking": "former", "quit_on": date(2011, 6, 15)}, "eligible"),
        ("uspstf", {"smoking": "former", "quit_on": date(2011, 6, 14)}, "not_eligible"),
        ("uspstf", {"quit_on": date(2001, 1, 1)}, "eligible"),
        ("uspstf", {"smoking": "never"}, "not_eligible"),
        ("uspstf", {"smoking": "former"}, "unknown"),
        ("uspstf", {"pack_years": None}, "unknown"),
        ("uspstf", {"pack_years": None, "birth_date": date(1930, 1, 1)}, "not_eligible"),
    ],
)
def test_eligibility_applies_limits_of_criteria(criteria, facts, expected):
    assert assess_eligibility(criteria, TODAY, **DEFAULT_FACTS | facts).eligibility == expected
