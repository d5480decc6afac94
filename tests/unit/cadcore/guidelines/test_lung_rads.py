"""Each row and note of Lung-RADS v2022, on both sides of each threshold."""

from datetime import date

import pytest

from agent.reporting.text.reason_messages import format_reason
from cadcore.guidelines.lung_rads import make_final_recommendation
from tests.support.screening.nodule_histories import (
    assess_nodules,
    get_next_step,
    get_scan_date,
    make_cyst,
    make_ground_glass,
    make_part_solid,
    make_solid,
)


def get_recommendation(*timelines, **options):
    return assess_nodules("lung_rads", *timelines, screening=True, **options).examination


def make_new(nodule):
    return {0: "absent", 12: nodule}


def make_follow_up(prior, current):
    return {0: prior, 12: current}


JUXTAPLEURAL, AIRWAY, MULTILOCULAR = (
    {"kind": kind} for kind in ("juxtapleural", "central_airway", "multilocular_cyst")
)
ROWS = {
    "solid at baseline": [
        (make_solid(mm), category)
        for mm, category in {
            5.9: "2",
            5.94: "2",
            5.95: "3",
            6: "3",
            7.9: "3",
            8: "4A",
            14.9: "4A",
            14.95: "4B",
            15: "4B",
        }.items()
    ],
    "new solid": [
        (make_new(make_solid(mm)), category)
        for mm, category in {3.9: "2", 4: "3", 5.9: "3", 6: "4A", 7.9: "4A", 8: "4B"}.items()
    ],
    "growing solid": [
        (make_follow_up(make_solid(4), make_solid(5.5)), "2"),
        (make_follow_up(make_solid(4), make_solid(5.6)), "4A"),
        (make_follow_up(make_solid(6), make_solid(7.9)), "4A"),
        (make_follow_up(make_solid(6), make_solid(8)), "4B"),
        ({0: make_solid(4), 6: make_solid(4.8), 12: make_solid(5.6)}, "4A"),
        ({0: make_solid(4), 30: make_solid(5.6)}, "4A"),
        (make_follow_up(make_solid(25), make_solid(26.6)), "4B"),
    ],
    "part-solid at baseline": [
        (make_part_solid(5.9, 3), "2"),
        (make_part_solid(6, 3), "3"),
        (make_part_solid(20, 5.9), "3"),
        (make_part_solid(20, 6), "4A"),
        (make_part_solid(20, 7.9), "4A"),
        (make_part_solid(20, 8), "4B"),
    ],
    "new part-solid": [
        (make_new(make_part_solid(5.9, 2)), "3"),
        (make_new(make_part_solid(5.9, 4.5)), "3"),
        (make_new(make_part_solid(6, 3.9)), "4A"),
        (make_new(make_part_solid(6, 4)), "4B"),
    ],
    "new or growing core": [
        (make_follow_up(make_ground_glass(12), make_part_solid(12, 3.9)), "4A"),
        (make_follow_up(make_ground_glass(12), make_part_solid(12, 4)), "4B"),
        (make_follow_up(make_part_solid(8, 2), make_part_solid(8, 3.9)), "4A"),
        (make_follow_up(make_part_solid(8, 2), make_part_solid(8, 4)), "4B"),
        (make_follow_up(make_part_solid(12, 4), make_part_solid(12, 5.5)), "2"),
        (make_follow_up(make_part_solid(12, 5), make_solid(12)), "4B"),
        (make_follow_up(make_part_solid(7, 3), make_solid(7)), "4B"),
    ],
    "ground glass alone grew": [
        (make_follow_up(make_part_solid(11, 4.6), make_part_solid(15, 4.6)), "4A"),
        (make_follow_up(make_part_solid(11, 7.9), make_part_solid(15, 7.9)), "4A"),
        (make_follow_up(make_part_solid(11, 8), make_part_solid(15, 8)), "4B"),
    ],
    "slow growth": [
        ({0: make_solid(4), 12: make_solid(4.8), 24: make_solid(5.6)}, "4B"),
        ({0: make_solid(4), 12: make_solid(4.8), 24: make_solid(5.5)}, "2"),
        ({0: make_solid(10), 12: make_solid(10.8), 24: make_solid(11.6)}, "4B"),
        ({0: make_part_solid(8, 2), 12: make_part_solid(9, 2), 24: make_part_solid(10, 2)}, "4B"),
        ({0: make_solid(4), 12: make_solid(5.5), 24: make_solid(5.6)}, "2"),
        (
            {
                0: make_solid(5),
                12: make_solid(7),
                15: make_solid(7),
                21: make_solid(7),
                33: make_solid(7.1),
            },
            "2",
        ),
        ({0: make_solid(5), 12: make_solid(7), 15: make_solid(7.5)}, "3"),
        ({0: make_solid(5), 12: make_solid(7), 15: make_solid(7.7)}, "4B"),
    ],
    "non-solid": [
        (make_ground_glass(29.9), "2"),
        (make_ground_glass(30), "3"),
        (make_new(make_ground_glass(29.9)), "2"),
        (make_new(make_ground_glass(30)), "3"),
        (make_follow_up(make_ground_glass(20), make_ground_glass(29.9)), "2"),
        (make_follow_up(make_ground_glass(28), make_ground_glass(31)), "3"),
        ({0: make_ground_glass(32), 6: make_ground_glass(32)}, "2"),
        ({0: make_ground_glass(10), 12: make_ground_glass(11), 24: make_ground_glass(12)}, "2"),
        ({0: make_ground_glass(31), 12: make_ground_glass(32.4), 24: make_ground_glass(33.8)}, "2"),
    ],
    "juxtapleural": [
        (make_solid(9.9, **JUXTAPLEURAL), "2"),
        (make_new(make_solid(9.9, **JUXTAPLEURAL)), "2"),
        (make_solid(10, **JUXTAPLEURAL), "4A"),
        (make_new(make_solid(10, **JUXTAPLEURAL)), "4B"),
        (make_part_solid(9, 3, **JUXTAPLEURAL), "3"),
        (make_follow_up(make_solid(9, **JUXTAPLEURAL), make_solid(9)), "2"),
        (make_follow_up(make_solid(9.8, **JUXTAPLEURAL), make_solid(10)), "4A"),
        (make_follow_up(make_solid(6, **JUXTAPLEURAL), make_solid(8)), "4B"),
        ({0: make_solid(6, **JUXTAPLEURAL), 12: make_solid(8), 15: make_solid(8)}, "4B"),
    ],
    "juxtapleural by the software alone": [
        (make_solid(7.9, juxtapleural=True), "2"),
        (make_solid(8, juxtapleural=True), "4A"),
        (make_new(make_solid(5.9, juxtapleural=True)), "2"),
        (make_new(make_solid(6, juxtapleural=True)), "4A"),
        (make_new(make_solid(9.9, juxtapleural=True)), "4B"),
        (make_solid(7, juxtapleural=True, kind="ordinary"), "3"),
    ],
    "airway": [
        (make_solid(9, kind="subsegmental_airway"), "2"),
        (make_new(make_solid(9, kind="subsegmental_airway")), "2"),
        (make_follow_up(make_solid(9, kind="subsegmental_airway"), make_solid(9)), "2"),
        (make_follow_up(make_solid(7, kind="subsegmental_airway"), make_solid(9)), "4B"),
        (make_solid(3, **AIRWAY), "4A"),
        (make_solid(20, **AIRWAY), "4A"),
        (make_new(make_solid(9, **AIRWAY)), "4A"),
        ({0: make_solid(5, **AIRWAY), 1: make_solid(5)}, "4A"),
        ({0: make_solid(5, **AIRWAY), 3: make_solid(5)}, "4B"),
        ({0: make_solid(5, **AIRWAY), 1: make_solid(7)}, "4B"),
        ({0: make_solid(9, **AIRWAY), 3: make_solid(5)}, "4B"),
        ({0: make_solid(5), 12: make_solid(5, **AIRWAY)}, "4B"),
        (make_solid(9, kind="secretions"), "2"),
    ],
    "cyst": [
        (make_cyst(20, 1.9), "2"),
        (make_cyst(20, 2), "4A"),
        (make_cyst(20, 1, kind="thick_walled_cyst"), "4A"),
        (make_cyst(20, 3, kind="unclassified_cyst"), "2"),
        (make_cyst(20, 1, **MULTILOCULAR), "4A"),
        (
            {
                0: make_cyst(20, 2),
                3: make_cyst(20, 2),
                9: make_cyst(20, 2),
                21: make_cyst(20, 2, **MULTILOCULAR),
            },
            "4A",
        ),
        (
            {0: make_cyst(20, 2), 3: make_cyst(20, 2), 9: make_cyst(20, 2), 21: make_cyst(23, 2)},
            "3",
        ),
        ({0: make_cyst(20, 2), 3: make_cyst(23, 2)}, "3"),
        (make_follow_up(make_cyst(20, 2), make_cyst(20, 3.5)), "4B"),
        (make_follow_up(make_cyst(20, 1, 4), make_cyst(20, 1, 7)), "4B"),
        (make_follow_up(make_cyst(20, 2), make_cyst(20, 2, cyst_change="wall")), "4B"),
        (make_follow_up(make_cyst(20, 1, **MULTILOCULAR), make_cyst(23, 1)), "4B"),
        (
            make_follow_up(
                make_cyst(20, 1, **MULTILOCULAR),
                make_cyst(20, 1, **MULTILOCULAR, cyst_change="loculation"),
            ),
            "4B",
        ),
        ({0: make_cyst(20, 1, **MULTILOCULAR), 3: make_cyst(20, 1)}, "3"),
        (make_cyst(30, 1, 7), "3"),
        (make_cyst(30, 2, 7), "4A"),
        (make_cyst(30, 2, 15), "4B"),
        (make_follow_up(make_solid(16), make_cyst(22, 1.5)), "4B"),
        (make_follow_up(make_solid(9), make_cyst(14, 1.5)), "4B"),
    ],
    "a size threshold": [
        (make_follow_up(make_solid(5.5), make_solid(6.1)), "3"),
        ({0: make_solid(7.5), 6: make_solid(8.1)}, "4A"),
        ({0: make_solid(14.5), 3: make_solid(15)}, "4B"),
        (make_follow_up(make_ground_glass(29), make_ground_glass(30)), "3"),
        ({0: make_solid(6.1), 6: make_solid(5.9), 18: make_solid(6.1)}, "2"),
    ],
    "category 1": [
        (make_solid(20, benign_calcification=True), "1"),
        (make_solid(20, kind="fat"), "1"),
        (make_follow_up(make_solid(20, kind="fat"), make_solid(20)), "1"),
        (make_follow_up(make_solid(20), "absent"), "1"),
        (
            make_follow_up(
                make_solid(10, benign_calcification=True), make_solid(15, benign_calcification=True)
            ),
            "4B",
        ),
        (make_follow_up(make_solid(10, kind="fat"), make_solid(15)), "4B"),
        (make_follow_up(make_solid(10), make_solid(15, kind="fat")), "1"),
        (make_new(make_solid(9, benign_calcification=True)), "4B"),
        (
            {
                m: make_solid(mm, benign_calcification=True)
                for m, mm in {0: 10, 12: 15, 15: 15}.items()
            },
            "4B",
        ),
    ],
    "4X": [
        (make_solid(5.9, suspicious=["spiculation"]), "2"),
        (make_solid(6, suspicious=["spiculation"]), "4X"),
        (make_solid(16, suspicious=["enlarged_nodes"]), "4X"),
        (
            make_follow_up(make_ground_glass(10), make_ground_glass(20, suspicious=["doubling"])),
            "2",
        ),
        (make_solid(9, spiculated=True), "4A"),
        ({0: make_solid(9, suspicious=["metastases"]), 3: make_solid(9)}, "4X"),
    ],
    "infection": [
        (make_new(make_solid(9, infection=True)), "0"),
        ({0: "absent", 12: make_solid(9, infection=True), 14: make_solid(9)}, "4B"),
        ({0: "absent", 12: make_solid(9, infection=True), 14: make_solid(4)}, "3"),
        ({0: "absent", 12: make_solid(9, infection=True), 14: "absent"}, "1"),
    ],
    "a 4B that shrinks": [
        (make_follow_up(make_solid(16), make_solid(5)), "3"),
        (make_follow_up(make_solid(16), make_solid(10)), "4A"),
        (make_follow_up(make_solid(20), make_solid(15)), "4B"),
        (make_follow_up(make_solid(15.2), make_solid(14.5)), "4B"),
        ({0: make_solid(16), 12: make_solid(15), 24: make_solid(14)}, "4A"),
        ({0: make_solid(16), 12: make_solid(5), 18: make_solid(5)}, "2"),
    ],
}


@pytest.mark.parametrize(
    ("timeline", "category"),
    [
        pytest.param(*case, id=f"{row} {index}")
        for row in ROWS
        for index, case in enumerate(ROWS[row])
    ],
)
def test_lung_rads_assigns_category(timeline, category):
    assert get_recommendation(timeline).category == category


@pytest.mark.parametrize(
    ("mm", "times", "category", "due"),
    [
        (5, [0], "2", 12),
        (7, [0], "3", 6),
        (10, [0], "4A", 3),
        (16, [0, 12], "4B", "work-up"),
        (10, [0, 3], "3", 9),
        (10, [0, 3, 9], "2", 21),
        (7, [0, 6], "2", 18),
        (7, [0, 5], "2", 17),
        # A late scan still lowers the category by one step.
        (10, [0, 12], "3", 18),
        (10, [0, "68d"], "4A", 3),
        (10, [0, "69d"], "3", date(2020, 9, 19)),
        (7, [0, "136d"], "3", 6),
        (7, [0, "137d"], "2", date(2021, 5, 26)),
        (7, [0, 1, 2, 3], "3", 6),
        (7, [0, 3, 6], "2", 18),
        (10, [0, 3, 6], "3", 9),
        (5, [0, 3], "2", 15),
    ],
)
def test_lung_rads_steps_stable_nodule_down_only_after_its_interval(mm, times, category, due):
    result = get_recommendation({scan_time: make_solid(mm) for scan_time in times})
    assert (result.category, get_next_step(result)) == (category, due)


@pytest.mark.parametrize(
    ("timeline", "category", "due"),
    [
        ({0: make_solid(5), 12: make_solid(7), 15: make_solid(7.1)}, "3", 21),
        ({0: make_solid(5), 6: make_solid(7), 9: make_solid(7.1)}, "3", 15),
        ({0: make_solid(4), 12: make_solid(5.6), 13: make_solid(5.6)}, "4A", 15),
        ({0: make_solid(10), 3: make_solid(8.5)}, "3", 9),
        ({0: make_solid(10), 3: make_solid(11)}, "4A", 6),
        ({0: make_solid(10), 3: make_solid(4, reliable=False)}, "4A", 6),
        ({0: make_solid(10), 1: "unknown"}, "4A", 3),
        ({0: make_solid(10), 12: "unknown"}, "4A", 15),
    ],
)
def test_lung_rads_steps_down_only_with_established_stability(timeline, category, due):
    result = get_recommendation(timeline)
    assert (result.category, get_next_step(result)) == (category, due)


def test_lung_rads_examination_takes_category_of_worst_nodule():
    assert get_recommendation(make_solid(5), make_solid(9), make_solid(7)).category == "4A"


def test_lung_rads_examination_interval_starts_at_current_scan():
    result = get_recommendation(*({0: make_solid(mm), 3: make_solid(mm)} for mm in (10, 7)))
    assert (result.category, get_next_step(result)) == ("3", 9)


@pytest.mark.parametrize(
    ("nodules", "options", "category", "due"),
    [
        ([], {"lungs_covered": False}, "0", 1),
        ([make_solid(7)], {"lungs_covered": False}, "0", 1),
        ([make_solid(8)], {"lungs_covered": False}, "4A", 3),
        *(
            ([make_solid(7)], {"interpretation": {"incomplete": cause}}, "0", 1)
            for cause in ("priors_awaited", "not_assessable", "infection")
        ),
        ([make_solid(16)], {"interpretation": {"incomplete": "infection"}}, "4B", "work-up"),
    ],
)
def test_lung_rads_category_0_outranks_only_non_urgent_categories(nodules, options, category, due):
    result = get_recommendation(*nodules, **options)
    assert (result.category, get_next_step(result)) == (category, due)


def test_lung_rads_s_modifier_keeps_category_and_due_date():
    plain, with_s = (
        get_recommendation(make_solid(7)),
        get_recommendation(make_solid(7), interpretation={"significant_finding": "Aneurysm"}),
    )
    assert with_s == plain.replace(modifiers=("S",))


@pytest.mark.parametrize(
    ("sizes", "finals", "categories"),
    [
        ([10], {0: "2"}, ["2"]),
        ([16], {0: "3"}, ["2"]),
        ([10], {0: "4X"}, ["4X"]),
        ([7], {0: "4A"}, ["3"]),
        ([10], {0: "0"}, ["3"]),
        ([10, 7, 5], {0: "4B"}, ["4B", "2", "2"]),
        ([7, 7.5], {0: "4B"}, ["2", "4B"]),
        ([16, 10], {0: "2"}, ["2", "2"]),
    ],
)
def test_lung_rads_steps_down_from_final_category(sizes, finals, categories):
    timelines = [{0: make_solid(mm), 6: make_solid(mm)} for mm in sizes]
    nodules = assess_nodules("lung_rads", *timelines, finals=finals).nodules
    assert [nodule.category for nodule in nodules] == categories


def test_lung_rads_final_category_does_not_hide_growth():
    assert (
        get_recommendation({0: make_solid(10), 12: make_solid(12)}, finals={0: "2"}).category
        == "4B"
    )


@pytest.mark.parametrize(("final_month", "category"), [(12, "4B"), (24, "2")])
def test_lung_rads_final_category_covers_only_earlier_slow_growth(final_month, category):
    timeline = {0: make_solid(4), 12: make_solid(4.8), 24: make_solid(5.6), 36: make_solid(5.6)}
    assert get_recommendation(timeline, finals={final_month: "2"}).category == category


def test_lung_rads_final_category_does_not_pass_to_another_nodule():
    resolved, small = {0: make_solid(10), 6: "absent"}, {0: make_solid(5), 6: make_solid(5)}
    assert get_recommendation(resolved, small, finals={0: "4B"}).category == "2"


@pytest.mark.parametrize(("final_category", "due"), [("3", 6), ("4A", 5)])
def test_final_recommendation_keeps_due_date_only_for_same_category(final_category, due):
    provisional = get_recommendation({0: make_solid(7), 2: make_solid(7)})
    assert (
        get_next_step(make_final_recommendation(final_category, get_scan_date(2), provisional))
        == due
    )


@pytest.mark.parametrize(
    ("timeline", "work_up_month", "category"),
    [
        ({0: make_solid(16), 12: make_solid(16)}, 1, "2"),
        ({0: make_solid(16), 12: make_solid(19)}, 1, "4B"),
        ({0: make_solid(5), 12: make_solid(9), 24: make_solid(9)}, 13, "2"),
        ({0: make_solid(5, **AIRWAY), 12: make_solid(5)}, 1, "2"),
    ],
)
def test_lung_rads_benign_work_up_returns_nodule_to_screening_until_growth(
    timeline, work_up_month, category
):
    assert get_recommendation(timeline, benign=(work_up_month,)).category == category


@pytest.mark.parametrize(
    ("other_nodules", "due"), [([], 12), ([make_solid(7)], 6), ([make_solid(20)], "work-up")]
)
def test_lung_rads_step_after_work_up_follows_other_nodules(other_nodules, due):
    result = assess_nodules("lung_rads", make_solid(16), *other_nodules, benign=(1,))
    assert (result.examination.category, get_next_step(result.after_work_up)) == ("4B", due)


@pytest.mark.parametrize(
    ("timeline", "expected_text"),
    [
        (make_solid(6.4), "solid, 6 to under 8 mm (at baseline; mean diameter 6.4 mm)"),
        (make_follow_up(make_solid(5), make_solid(7)), "mean diameter 7 mm; up by 2 mm"),
        (make_new(make_part_solid(5, 2)), "Perinode's reading"),
        (make_follow_up(make_part_solid(11, 4.6), make_part_solid(15, 4.6)), "Perinode's reading"),
        (make_follow_up(make_solid(16), make_solid(5)), "Perinode's reading"),
        (make_follow_up(make_solid(16), make_solid(10)), "Perinode's reading"),
        ({0: make_solid(7), 2: make_solid(7)}, "too early"),
    ],
)
def test_lung_rads_rule_text_names_rule_and_measurements(timeline, expected_text):
    assert expected_text in format_reason(get_recommendation(timeline).rule)
