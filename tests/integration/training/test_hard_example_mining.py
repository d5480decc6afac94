"""The candidate classifier is trained on hard negatives. Modules that need torch load late."""

import numpy as np
import pytest

from cadcore.detection.detector import DETECTOR_FILES, CandidateGenerator
from cadcore.models import SHIPPED_MODEL_DIRECTORY
from tests.support.factories import (
    LOWER,
    TWO_LESIONS,
    UPPER,
    make_phantom,
    make_sphere,
    make_volume,
)


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch", reason="needs the training extra")


def test_hard_negatives_are_highest_peaks_away_from_listed_nodules():
    from cadcore.training.detector.dataset import build_annotated_scan
    from cadcore.training.detector.hard_negatives import NEGATIVES_PER_SCAN, mine_hard_negatives

    phantom = make_phantom(TWO_LESIONS)
    listed, unlisted = phantom.to_scan_position(UPPER), phantom.to_scan_position(LOWER)
    scan = build_annotated_scan(make_volume(phantom), np.array([(*listed, 12)]))
    negatives, scores = mine_hard_negatives(
        CandidateGenerator(SHIPPED_MODEL_DIRECTORY / DETECTOR_FILES.candidate_generator), [], [scan]
    )
    assert len(scores) == NEGATIVES_PER_SCAN
    assert negatives.positions[0] == pytest.approx(unlisted, abs=2)
    assert np.linalg.norm(negatives.positions - listed, axis=1).min() > 8


def test_mining_samples_misclassified_negatives_most_often(torch, monkeypatch):
    from cadcore.training.detector.hard_example_mining import HardExampleMiner
    from cadcore.training.detector.samples import DetectorSampler, SourcePoints
    from cadcore.training.segmenter.samples import SegmentedCase

    scan = make_sphere(9, slice_mm=2)
    sampler = DetectorSampler([SegmentedCase(scan, *[scan.voxels > -400] * 3)], [])
    candidates = SourcePoints(np.zeros(2, int), np.array([[12.0, 0, 0], [-12.0, 0, 0]]))
    miner = HardExampleMiner(torch.nn.Identity(), sampler, candidates, np.ones(2))
    misclassified_samples = []

    def make_logits(nodules, negatives, pasted_count, _):
        misclassified_samples.extend(is_misclassified := negatives.positions[:, 0] > 0)
        negative_logits = np.where(is_misclassified, 9, -9)
        return torch.tensor([*[9.0] * len(nodules), *negative_logits, *[9.0] * pasted_count])

    monkeypatch.setattr(sampler, "sample_candidates", make_logits)
    for step in range(60):
        miner.compute_loss(lambda logits: logits, 10, np.random.default_rng(step))
    assert miner.state_dict()["errors"].tolist() == pytest.approx([0.03, 0.3, 0.03])
    assert 0.8 < np.mean(misclassified_samples[100:]) < 1
