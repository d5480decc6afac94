"""`perinode risk` with `volume_mm3`, `prior_volume_mm3` and `interval_days`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cohorts.tabular_risk import REQUIRED_RISK_COLUMNS, score_rows
from agent.cohorts.volumetry import get_sphere_diameter
from agent.tabular.reader import read_table
from cadcore.findings import RiskFactors
from cadcore.models import load_models
from cadcore.risk.nlst_mapping import build_history_steps
from cadcore.risk.outcome import NlstVariables
from cadcore.risk.probability import RiskInputs, estimate_risk
from tests.support.screening.nodule_histories import make_history, make_solid

DEFAULT_CELLS = {
    "exam_id": "a",
    "long_axis_mm": 10,
    "short_axis_mm": 10,
    "type": "solid",
    "margin": "smooth",
    "lobe": "right_upper",
    "volume_mm3": 524,
    "prior_volume_mm3": 524,
    "interval_days": 365,
}


def score_table(*overrides):
    """Return the added cells of a table with one row for each mapping in `overrides`."""
    rows = [DEFAULT_CELLS | cells for cells in overrides]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    return score_rows(read_table("\n".join(map(";".join, lines)).encode(), REQUIRED_RISK_COLUMNS))[
        0
    ]


def score_row(**cells):
    return score_table(cells)[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"prior_volume_mm3": 800}, "shrinking"),
        ({"prior_volume_mm3": 430}, "stable"),
        ({"prior_volume_mm3": 400}, "growing"),
        ({"prior_volume_mm3": 400, "slice_mm": 2.5}, "growing"),
        ({"prior_volume_mm3": 400, "slice_mm": 2.5, "prior_slice_mm": 1}, "uncertain"),
        ({"prior_volume_mm3": ""}, None),
    ],
)
def test_risk_derives_change_from_volumes(cells, expected):
    assert score_row(**cells)["derived_change"] == expected


@pytest.mark.parametrize("days", [14, 92, 365, 800])
@pytest.mark.parametrize("prior_mm", [6, 9, 9.8, 12])
def test_risk_gives_probability_of_service(prior_mm, days):
    history = make_history({"0d": make_solid(prior_mm), f"{days}d": make_solid(10)})
    evidence = RiskInputs(
        NlstVariables(10, 10, "solid", "smooth", "upper"), RiskFactors(), 0, np.zeros(5), None
    )
    models = load_models()
    expected = estimate_risk(
        models.outcome, models.risk, evidence, build_history_steps(history.snapshots)
    )
    actual = score_row(prior_volume_mm3=history.snapshots[0].size.volume_mm3, interval_days=days)
    assert actual["probability"] == expected.probability


@given(st.integers(30, 40_000), st.integers(1, 1500), st.sampled_from(["solid", "non_solid", ""]))
def test_risk_is_monotone_in_volume_ratio(volume_mm3, days, nodule_type):
    cells = {"long_axis_mm": "", "volume_mm3": volume_mm3, "interval_days": days}
    priors_mm3 = ["", *(round(volume_mm3 / ratio) for ratio in (0.5, 1, 1.2, 1.3, 1.6, 2, 5))]
    first, *rows = score_table(
        *(cells | {"type": nodule_type, "prior_volume_mm3": mm3} for mm3 in priors_mm3)
    )
    probabilities = [row["probability"] for row in rows]
    assert probabilities == sorted(probabilities)
    assert min(probabilities[3:]) >= first["probability"]


@pytest.mark.parametrize("change", ["baseline", "stable", "shrinking"])
def test_risk_prefers_measured_growth_to_stated_change(change):
    assert score_row(prior_volume_mm3=300, change=change) == score_row(prior_volume_mm3=300)


@pytest.mark.parametrize("change", ["new", "growing", "uncertain"])
def test_risk_keeps_stated_increase_with_stable_volumes(change):
    actual, expected = score_row(change=change), score_row(change=change, prior_volume_mm3="")
    assert actual == expected | {"derived_change": "stable"}


def test_risk_counts_stated_density_with_volumes():
    assert score_row(denser="yes")["probability"] > score_row(denser="no")["probability"]


def test_risk_classifies_fast_doubling_as_high_risk():
    row = score_row(long_axis_mm="", volume_mm3=60, prior_volume_mm3=40, interval_days=90)
    assert (row["triage"], row["probability"] < 0.15) == ("high_risk", True)


def test_risk_takes_missing_size_from_volume():
    assert get_sphere_diameter(524) == 10
    assert score_row(long_axis_mm="", short_axis_mm="") == score_row()


@pytest.mark.parametrize(("patient_id", "expected"), [("p", "growing"), ("other", "stable")])
def test_risk_finds_slow_growth_over_two_rounds_of_one_patient(patient_id, expected):
    later, earlier = score_table(
        {"patient_id": "p", "round": 2, "prior_volume_mm3": 450},
        {"patient_id": patient_id, "round": 1, "volume_mm3": 450, "prior_volume_mm3": 390},
    )
    assert (earlier["derived_change"], later["derived_change"]) == ("stable", expected)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *(("volume_mm3", value) for value in ("", "large", 0, -5, "inf", 1.2, "1,162")),
        *(("prior_volume_mm3", value) for value in ("12 ml", 0, 1e9, "1,162", "1.162")),
        *(("interval_days", value) for value in ("", "1 year", 0, -365, "1,095")),
        ("slice_mm", 0),
        ("prior_slice_mm", "thin"),
    ],
)
def test_risk_names_column_of_invalid_volumetry(column, value):
    row = score_row(**{column: value})
    assert row["probability"] is None
    assert row["error"].startswith(f"line 2: `{column}`")


def test_risk_accepts_volume_with_three_decimals():
    assert score_row(volume_mm3="523.599", prior_volume_mm3="523,599") == score_row()
