"""Feature selection."""

import numpy as np
import pytest

from cadcore.training import selection
from cadcore.training.data import TrainingData


@pytest.mark.parametrize(
    "select",
    [
        selection.select_univariate,
        selection.select_forward_by_vote,
        selection.select_by_information,
        selection.select_stepwise_aic,
        lambda data: selection.select_by_forest_rank(data, 3),
    ],
)
def test_selector_finds_informative_columns(select):
    generator, y = np.random.default_rng(0), np.arange(300) % 2
    x = generator.normal(0, 1, (300, 30))
    x[:, [4, 17]] += 1.2 * (y[:, None] - 0.5)
    selected = select(TrainingData(x, y, np.arange(300).astype(str), np.ones(300)))
    assert {4, 17} <= set(selected) and len(selected) <= 12


@pytest.mark.parametrize("select", [selection.select_medoids, selection.drop_correlated])
def test_selector_keeps_one_column_per_correlated_group(select):
    generator = np.random.default_rng(0)
    x = np.repeat(generator.normal(0, 1, (200, 4)), 8, axis=1) + generator.normal(
        0, 0.05, (200, 32)
    )
    assert sorted(select(TrainingData(x, np.arange(200) % 2, None, None)) // 8) == [0, 1, 2, 3]
