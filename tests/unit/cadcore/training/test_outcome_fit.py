"""Fitting the outcome model to examinations with a known risk."""

import numpy as np
import pytest
from scipy import special

from cadcore.risk.outcome import (
    ChangeTerms,
    NlstVariables,
    build_design_matrix,
    combine_examination_probabilities,
    encode_inputs,
)
from cadcore.training.outcomes import ScreeningData, fit_weights


@pytest.fixture(scope="module")
def fitted_logits():
    """The logits at 10, 20 and 33 mm: one row at baseline, and one for growing nodules."""
    generator, count = np.random.default_rng(0), 6000
    sizes, growing = np.exp(generator.uniform(1.2, 3.5, count)), generator.random(count) < 0.2
    # Masses get a lower risk than 20 mm nodules, which the fit must not follow.
    logits = -3 + 2 * np.log(sizes.clip(max=20) / 10) + 1.5 * growing - (sizes > 25)
    examinations = np.arange(count) // 2
    probabilities = combine_examination_probabilities(special.expit(logits), examinations)
    cancer = (generator.random(len(probabilities)) < probabilities)[examinations]
    nodules = [
        NlstVariables(mm, mm, "solid", "smooth", "lower", ChangeTerms(growing=is_growing))
        for mm, is_growing in zip(sizes, growing, strict=True)
    ]
    data = ScreeningData(
        encode_inputs(nodules), examinations, examinations.astype(str), cancer, cancer
    )
    weights = fit_weights(data, data.input_means, cancer)
    probes = [
        NlstVariables(mm, mm, "solid", "smooth", "lower", ChangeTerms(growing=is_growing))
        for is_growing in (0, 1)
        for mm in (10, 20, 33)
    ]
    return (build_design_matrix(encode_inputs(probes), data.input_means) @ weights).reshape(2, 3)


def test_outcome_fit_recovers_known_risk(fitted_logits):
    assert fitted_logits[:, 0] == pytest.approx((-3, -1.5), abs=0.4)


def test_outcome_fit_stays_monotone_in_size(fitted_logits):
    assert (fitted_logits[:, 2] >= fitted_logits[:, 1]).all()
