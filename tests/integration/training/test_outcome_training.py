"""`perinode train-outcomes` on the NLST table."""

import json

import pytest

from cadcore.models import SHIPPED_MODEL_DIRECTORY


def test_journey_outcome_training_reproduces_shipped_model_and_meets_targets(data, cli, tmp_path):
    card = tmp_path / "card.md"
    card.write_text("# Card\n\n## Older\n")
    cli("train-outcomes", data / "nlst" / "nodules.csv", "--out", tmp_path, "--card", card)
    fitted, shipped = (
        json.loads((directory / "outcome.json").read_text())
        for directory in (tmp_path, SHIPPED_MODEL_DIRECTORY)
    )
    assert fitted["weights"] == pytest.approx(shipped["weights"], abs=0.02)
    lines = card.read_text().splitlines()
    cells = [line[2:].split(" | ") for line in reversed(lines)]
    table = {name: values for name, *values in cells}
    assert lines[2] == "## On NLST's cancers"
    assert float(table["Perinode's outcome model"][0].split()[0]) >= 0.875
    assert 0.9 < float(table["All"][3].split()[0]) < 1.1
    for change in ("Baseline", "New", "Stable", "Growing", "Uncertain"):
        assert 0.75 < float(table[change][3].split()[0]) < 1.33
