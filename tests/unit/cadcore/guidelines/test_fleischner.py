"""Each row of Fleischner 2017, from baseline to discharge. Steps are months from the baseline."""

import pytest

from agent.reporting.text.reason_messages import format_reason
from tests.support.screening.nodule_histories import (
    assess_nodules,
    get_next_step,
    make_ground_glass,
    make_part_solid,
    make_solid,
)

LOW, HIGH = ({"interpretation": {"risk": risk}} for risk in ("low", "high"))


def get_recommendation(*timelines, **options):
    return assess_nodules("fleischner", *timelines, **options).examination


@pytest.mark.parametrize(
    ("nodules", "options", "steps"),
    [
        ([make_solid(5.4)], LOW, [None]),
        ([make_solid(5.4)], {}, [None]),
        ([make_solid(5.4)], HIGH, [12, None]),
        ([make_solid(5.4)], {"factors": {"pack_years": 30}}, [12, None]),
        ([make_solid(5.4)], {"factors": {"family_history": True}}, [12, None]),
        ([make_solid(5.5)], LOW, [6, None]),
        ([make_solid(5.5)], {"factors": {"pack_years": 0}}, [6, None]),
        ([make_solid(5.5)], {}, [6, 18, None]),
        ([make_solid(8.4)], HIGH, [6, 18, None]),
        ([make_solid(8.5)], LOW, [3, 9, 18, 24, None]),
        ([make_solid(4), make_solid(5.4)], LOW, [None]),
        ([make_solid(4), make_solid(5.4)], HIGH, [12, None]),
        ([make_solid(4), make_solid(5.5)], LOW, [3, None]),
        ([make_solid(4), make_solid(8.4)], HIGH, [3, 18, None]),
        ([make_solid(3), make_solid(25)], {}, [3, 9, 18, 24, None]),
        ([make_ground_glass(5.4)], HIGH, [None]),
        ([make_ground_glass(5.5)], {}, [6, 30, 54, 60, None]),
        ([make_ground_glass(25)], LOW, [6, 30, 54, 60, None]),
        ([make_part_solid(5.4, 2)], HIGH, [None]),
        ([make_part_solid(5.5, 2)], {}, [3, 15, 27, 39, 51, 60, None]),
        ([make_part_solid(15, 5.4)], {}, [3, 15, 27, 39, 51, 60, None]),
        ([make_part_solid(15, 5.5)], {}, [3, "work-up"]),
        ([make_part_solid(15, 8.4)], {}, [3, "work-up"]),
        ([make_part_solid(15, 8.5)], {}, ["work-up"]),
        ([make_part_solid(15, 3, suspicious=["lobulated_or_cystic"])], {}, ["work-up"]),
        ([make_ground_glass(4), make_part_solid(5.4, 2)], {}, [3, 24, 48, None]),
        ([make_ground_glass(4), make_ground_glass(5.4)], LOW, [3, None]),
        ([make_ground_glass(4), make_ground_glass(5.5)], LOW, [3, 27, 51, 60, None]),
        ([make_ground_glass(20), make_part_solid(9, 6)], {}, [3, "work-up"]),
        ([make_solid(20, benign_calcification=True)], {}, [None]),
        ([make_solid(20, benign_calcification=True), make_solid(7)], {}, [6, 18, None]),
        ([make_solid(20, kind="fat")], {}, [None]),
        ([make_solid(9, kind="juxtapleural")], {}, [None]),
        ([make_solid(4, kind="central_airway")], {}, ["work-up"]),
    ],
)
def test_fleischner_follows_stable_nodules_to_discharge(nodules, options, steps):
    for scan_count, step in enumerate(steps):
        timelines = [dict.fromkeys([0, *steps[:scan_count]], nodule) for nodule in nodules]
        assert get_next_step(get_recommendation(*timelines, **options)) == step


@pytest.mark.parametrize(
    ("timeline", "step"),
    [
        ({0: make_solid(6), 6: make_solid(7.5)}, "work-up"),
        ({0: make_solid(6), 6: make_solid(7.4)}, 12),
        ({0: make_solid(6), 18: make_solid(7.4)}, 24),
        ({0: make_solid(6), 6: make_solid(7), 12: make_solid(8)}, "work-up"),
        ({0: make_solid(6), 6: make_solid(8), 12: make_solid(8)}, "work-up"),
        ({0: make_solid(5.4), 6: make_solid(5.6)}, None),
        ({0: make_ground_glass(10), 6: make_ground_glass(12)}, "work-up"),
        ({0: make_ground_glass(10), 6: make_part_solid(10, 4)}, "work-up"),
        ({0: make_part_solid(12, 3), 3: make_part_solid(12, 5)}, "work-up"),
        ({0: make_solid(7), 12: make_solid(7)}, 18),
        ({0: make_solid(7), 2: make_solid(7)}, 6),
        ({0: make_solid(7), 12: make_solid(7), 16: make_solid(7)}, 18),
        ({0: make_solid(7), 12: make_solid(7), 17: make_solid(7)}, None),
        ({0: make_part_solid(15, 7), 1: make_part_solid(15, 7)}, 3),
        ({0: make_solid(25), 3: make_solid(4)}, None),
        ({0: make_solid(9), 3: "absent"}, None),
        ({0: make_solid(7), 18: "unknown"}, 24),
        ({0: make_solid(7), 18: make_solid(7, reliable=False)}, 24),
    ],
)
def test_fleischner_next_step_depends_on_change_and_timing(timeline, step):
    assert get_next_step(get_recommendation(timeline)) == step


def test_fleischner_keeps_action_for_large_nodule_beside_small_one():
    assert "PET/CT or tissue sampling" in format_reason(
        get_recommendation(make_solid(25), make_solid(3)).action
    )


def test_fleischner_ends_follow_up_after_benign_work_up():
    assert (
        get_next_step(
            get_recommendation({0: make_solid(6), 6: make_solid(9), 12: make_solid(9)}, benign=(7,))
        )
        is None
    )


@pytest.mark.parametrize("cause", ["other_cancer", "immunosuppression"])
def test_fleischner_reports_exclusion(cause):
    result = get_recommendation(make_solid(4), interpretation={"exclusion": cause})
    assert "does not apply" in format_reason(result.action) and result.due
