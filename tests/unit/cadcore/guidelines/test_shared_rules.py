"""Rules that several guidelines share: work-ups, unconfirmed increases and the figures in a text."""

import pytest

from agent.reporting.text.reason_messages import format_reason
from cadcore.guidelines import GUIDELINES
from tests.support.screening.nodule_histories import (
    assess_nodules,
    get_next_step,
    make_cyst,
    make_ground_glass,
    make_part_solid,
    make_solid,
)

THICK = {"slice_mm": 5.0}
SUSPICIOUS = {"suspicious": ["spiculation"]}


@pytest.mark.parametrize("guideline", GUIDELINES)
@pytest.mark.parametrize(
    "timeline",
    [
        make_solid(30.1),
        make_solid(45),
        make_part_solid(35, 3),
        dict.fromkeys([0, 3, 12, 24, 60], make_solid(45)),
        {0: make_solid(45), 12: "unknown"},
        make_solid(5, **SUSPICIOUS),
        make_solid(9, **SUSPICIOUS),
        make_ground_glass(12, **SUSPICIOUS),
        make_solid(9, benign_calcification=True, **SUSPICIOUS),
        make_solid(15, spiculated=True),
    ],
)
def test_mass_or_suspicious_nodule_needs_work_up(guideline, timeline):
    assert assess_nodules(guideline, timeline).examination.work_up


@pytest.mark.parametrize("guideline", GUIDELINES)
@pytest.mark.parametrize(
    "timeline",
    [
        make_ground_glass(45),
        make_part_solid(30, 3),
        make_cyst(45, 1),
        make_solid(45, kind="fat"),
        make_solid(14.9, spiculated=True),
        {0: make_solid(45), 3: "absent"},
    ],
)
def test_other_lesion_needs_no_work_up(guideline, timeline):
    assert not assess_nodules(guideline, timeline).examination.work_up


@pytest.mark.parametrize("guideline", GUIDELINES)
def test_benign_work_up_clears_only_its_own_mass(guideline):
    mass = make_solid(45, **SUSPICIOUS)
    assert not assess_nodules(guideline, mass, benign=(1,)).after_work_up.work_up
    later = assess_nodules(guideline, {0: mass, 12: make_solid(45)}, benign=(1,))
    assert not later.examination.work_up
    other = make_part_solid(35, 3)
    assert assess_nodules(guideline, mass, other, benign=(1,)).after_work_up.work_up


def test_work_up_of_mass_keeps_lung_rads_categories():
    advice = assess_nodules("lung_rads", make_part_solid(35, 3), make_solid(9))
    assert [nodule.category for nodule in advice.nodules] == ["3", "4A"]
    assert (advice.examination.category, advice.examination.work_up) == ("4A", True)


@pytest.mark.parametrize(("mm", "expected"), [(35, False), (38, True)])
def test_final_category_holds_for_mass_until_it_increases(mm, expected):
    timeline = {0: make_part_solid(35, 3), 12: make_part_solid(mm, 3)}
    assert assess_nodules("lung_rads", timeline, finals={0: "2"}).examination.work_up == expected


@pytest.mark.parametrize(
    ("guideline", "timeline", "step"),
    [
        ("bts", {0: make_solid(4), 3: make_solid(4.6)}, "work-up"),
        ("bts", {0: make_solid(4), 3: make_solid(4.4, **THICK)}, 6),
        ("bts", {0: make_solid(4), 24: make_solid(4.4, **THICK)}, 36),
        ("bts", {0: make_ground_glass(3), 12: make_ground_glass(4)}, 24),
        ("bts", {0: make_ground_glass(20), 48: make_part_solid(20, 3)}, 51),
        ("fleischner", {0: make_solid(6), 12: make_solid(6.7), 24: make_solid(6.9)}, 30),
        (
            "bts",
            {0: make_solid(4), 3: make_solid(4.5), 6: make_solid(4.5, **THICK)},
            "work-up",
        ),
        ("fleischner", {0: make_ground_glass(20), 60: make_part_solid(20, 3)}, 63),
        ("fleischner", {0: make_ground_glass(28), 60: make_ground_glass(30)}, 63),
        ("fleischner", {0: make_solid(4), 12: make_solid(4.5, **THICK)}, 24),
        ("fleischner", {0: make_solid(7), 16: make_solid(7.7, **THICK)}, 18),
    ],
)
def test_increase_never_discharges_or_lengthens_interval(guideline, timeline, step):
    assert get_next_step(assess_nodules(guideline, timeline).examination) == step


@pytest.mark.parametrize(("mm", "step"), [(4.4, 15), (4.5, 9), (5.5, "work-up")])
def test_confirmation_scan_is_repeated_only_while_increase_continues(mm, step):
    timeline = {0: make_solid(4), 3: make_solid(4.4, **THICK), 6: make_solid(mm, **THICK)}
    advice = assess_nodules("bts", {-12: "absent", **timeline}, screening=True)
    assert get_next_step(advice.nodules[0]) == step


@pytest.mark.parametrize(
    ("guideline", "timeline", "expected_text"),
    [
        (
            "fleischner",
            {0: make_solid(6), 6: make_solid(7.5)},
            "(mean diameter 7.5 mm; counted as 8 mm; up by 1.5 mm)",
        ),
        (
            "fleischner",
            {0: make_part_solid(20.5, 3), 6: make_part_solid(19, 7)},
            "(mean diameter 19 mm; core up by 4 mm)",
        ),
        (
            "fleischner",
            {0: make_solid(5.4), 6: make_solid(5.6)},
            "(mean diameter 5.6 mm; counted as 5 mm; classed by its size on 2020-01-10)",
        ),
        (
            "lung_rads",
            {0: make_solid(4), 12: make_solid(4.8), 24: make_solid(5.6)},
            "up by 1.6 mm since 2020-01-10",
        ),
    ],
)
def test_rule_text_gives_reported_figures(guideline, timeline, expected_text):
    assert expected_text in format_reason(assess_nodules(guideline, timeline).examination.rule)
