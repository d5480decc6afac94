"""`perinode risk` and `perinode evaluate-risk` on LUNA25, to which nothing is fitted."""

import csv

import pytest
from sklearn.metrics import roc_auc_score

from cadcore.models import SHIPPED_MODEL_DIRECTORY

MIN_AUC = 0.805


def compute_auc(path, column):
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return roc_auc_score([int(row["cancer"]) for row in rows], [float(row[column]) for row in rows])


def test_risk_reaches_auc_of_model_card_on_luna25(cli, data, tmp_path):
    cli("risk", data / "nlst" / "luna25.csv", "--out", tmp_path / "risks.csv")
    auc = compute_auc(tmp_path / "risks.csv", "probability")
    assert auc >= MIN_AUC
    assert f"| `perinode risk` | {auc:.3f} (" in (SHIPPED_MODEL_DIRECTORY / "card.md").read_text(
        encoding="utf-8"
    )


def test_evaluate_risk_writes_auc_of_each_score_to_card(cli, data, tmp_path):
    table, card = tmp_path / "sample.csv", tmp_path / "card.md"
    lines = (data / "nlst" / "luna25.csv").read_text(encoding="utf-8").splitlines()[:300]
    table.write_text("\n".join(lines), encoding="utf-8")
    card.write_text("# Card\n", encoding="utf-8")
    cli("risk", table, "--out", tmp_path / "risks.csv")
    cli("evaluate-risk", table, "--card", card, "--credit", "Source and licence.")
    text = card.read_text(encoding="utf-8")
    assert "Source and licence." in text
    for name, column in {
        "`perinode risk`": "probability",
        "Volume alone": "volume_mm3",
        "The published network": "network_probability",
    }.items():
        assert f"| {name} | {compute_auc(tmp_path / 'risks.csv', column):.3f} (" in text


@pytest.mark.parametrize(
    ("line", "expected"),
    [("b,q,9,0", "`cancer` is 0 in every row"), ("b,q,9,", "`cancer`"), ("b,q,x,1", "`long_axis")],
)
def test_evaluate_risk_rejects_invalid_table(cli, tmp_path, line, expected):
    table = tmp_path / "table.csv"
    table.write_text(f"exam_id,patient_id,long_axis_mm,cancer\na,p,6,0\n{line}\n", encoding="utf-8")
    assert expected in cli("evaluate-risk", table, fails=True)
