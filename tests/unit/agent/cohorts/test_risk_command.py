"""`perinode risk`: probabilities for a table of reported nodules."""

import csv

import pytest

from cadcore.models import load_models
from cadcore.risk.outcome import ChangeTerms, NlstVariables
from cadcore.risk.probability import to_reported_probability

HEADER = "exam_id,long_axis_mm,short_axis_mm,type,margin,lobe,change,age"


@pytest.fixture
def run_risk(cli, tmp_path):
    """A function from a table's lines to the output rows and the command's messages."""

    def run_command(*lines, fails=False):
        (tmp_path / "in.csv").write_text("\n".join(lines), encoding="utf-8")
        output = cli("risk", tmp_path / "in.csv", "--out", tmp_path / "out.csv", fails=fails)
        with (tmp_path / "out.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file)), output

    return run_command


@pytest.fixture
def rows(run_risk):
    return run_risk(
        HEADER,
        "a,9,8,solid,spiculated,right_upper,new,",
        "b,4,4,solid,smooth,left_lower,stable,",
        "a,5,4,solid,smooth,left_lower,baseline,",
        "c,6,6,solid,smooth,left_lower,stable,",
        "d,6,6,non_solid,smooth,left_lower,growing,",
        "e,30,28,solid,spiculated,lingula,growing,70",
    )[0]


def test_risk_gives_probability_of_outcome_model(rows):
    terms = NlstVariables(9, 8, "solid", "spiculated", "upper", ChangeTerms(new=1))
    assert (
        float(rows[0]["probability"])
        == to_reported_probability(load_models().outcome.predict_logits([terms]))[0]
    )


def test_risk_combines_nodules_of_one_examination(rows):
    assert rows[0]["exam_probability"] == rows[2]["exam_probability"] > rows[0]["probability"]
    assert rows[1]["exam_probability"] == rows[1]["probability"]


def test_risk_assigns_triage_class(rows):
    assert [row["triage"] for row in rows[3:]] == ["low_risk", "indeterminate", "high_risk"]


def test_risk_keeps_input_cells_and_lists_unknown_factors(rows):
    assert (rows[5]["lobe"], rows[5]["unknown"]) == ("lingula", "sex family_history emphysema")


def test_risk_accepts_spreadsheet_dialect(run_risk):
    expected, _ = run_risk(HEADER, "a,9.5,8,part_solid,poorly_defined,right_upper,new,70")
    header = HEADER.replace(",", ";").upper()
    actual, _ = run_risk(
        "Nodules of March", "", header, "a;9,5;8;Part-solid;Poorly defined;RUL;NEW;70"
    )
    assert actual[0]["probability"] == expected[0]["probability"]


INVALID_TABLE = (HEADER, "a,9", "a,large", "b,9,,fluffy", "c,9,,,,,,30", "d,,", "e,6,48", "f,6")


def test_risk_names_line_and_column_of_invalid_cell(run_risk):
    _, output = run_risk(*INVALID_TABLE)
    for line, column in enumerate(
        ("long_axis_mm", "type", "age", "long_axis_mm", "short_axis_mm"), 3
    ):
        assert f"line {line}: `{column}`" in output


def test_risk_omits_probability_of_invalid_row_and_its_examination(run_risk):
    rows, _ = run_risk(*INVALID_TABLE)
    assert [index for index, row in enumerate(rows) if not row["probability"]] == [1, 2, 3]
    assert (len(rows), rows[0]["exam_probability"]) == (7, "")


def test_risk_is_indeterminate_without_size(run_risk):
    assert run_risk(*INVALID_TABLE)[0][4]["triage"] == "indeterminate"


def test_risk_ignores_short_axis_above_long_axis(run_risk):
    rows, _ = run_risk(*INVALID_TABLE)
    assert rows[5]["probability"] == rows[6]["probability"]


def test_risk_fails_without_valid_row(run_risk):
    assert "no row could be read" in run_risk(HEADER, "a,-3", fails=True)[1]


@pytest.mark.parametrize(
    ("lower_risk_prior", "higher_risk_prior", "current"),
    [
        ((11, "baseline"), (6, "baseline"), (12, "growing")),
        ((12, "stable"), (12, "baseline"), (12, "stable")),
    ],
)
def test_risk_uses_previous_round_of_patient(
    run_risk, lower_risk_prior, higher_risk_prior, current
):
    def compute_probability(prior):
        lines = [
            f"{index},p,{index},{mm},right_upper,{change}"
            for index, (mm, change) in enumerate([prior, current])
        ]
        rows, _ = run_risk("exam_id,patient_id,round,long_axis_mm,lobe,change", *lines)
        return float(rows[-1]["probability"])

    assert compute_probability(lower_risk_prior) < compute_probability(higher_risk_prior)
