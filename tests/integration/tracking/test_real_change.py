"""Change and stability of real nodules in real lungs."""

import numpy as np
import pytest

from cadcore.imaging.geometry import Volume
from cadcore.models import load_models
from tests.integration.tracking.helpers import (
    CURRENT_YEAR,
    PRIOR_YEAR,
    compare_scans,
    make_scan,
    segment_with_fissures_of,
)
from tests.support.dicom.real_scans import load_real_scan, read_consensus_nodules
from tests.support.scan_transforms import (
    NODULE_CHANGES,
    find_clear_positions,
    paste_changing_nodules,
    simulate_kernel,
)

SOURCE_POSITION = (73.43, -78.73, -160.25)


@pytest.fixture(scope="module")
def pasted_nodules(data):
    """The findings for one nodule of scan 0012, pasted into scan 0001 with each change."""
    scan, anatomy = load_real_scan(data, "0001")
    crop, generator = (
        load_real_scan(data, "0012")[0].crop_around(SOURCE_POSITION, 25),
        np.random.default_rng(0),
    )
    mask = load_models().segmenter.segment(crop, SOURCE_POSITION).mask
    positions = find_clear_positions(scan, anatomy, len(NODULE_CHANGES), generator)
    sources = [(crop, Volume(mask.resample_mask(crop.grid), crop.grid))] * len(positions)
    prior, current = paste_changing_nodules(scan, positions, sources, generator)
    return compare_scans(
        make_scan(prior, PRIOR_YEAR, positions),
        make_scan(current, CURRENT_YEAR, anatomy=segment_with_fissures_of(current, anatomy)),
    ).nodules


def test_tracking_classifies_change_of_pasted_nodules(pasted_nodules):
    expected = [change.change for change in NODULE_CHANGES.values()]
    assert [nodule.change for nodule in pasted_nodules] == expected


def test_tracking_finds_cavity_only_in_cavitated_nodule(pasted_nodules):
    expected = [bool(change.air) for change in NODULE_CHANGES.values()]
    assert [
        bool(nodule.measurement and nodule.measurement.cavity) for nodule in pasted_nodules
    ] == expected


@pytest.fixture(scope="module", params=[-0.9, 1.5], ids=["smoother", "sharper"])
def other_kernel_findings(data, request):
    """The findings for a noisy copy of scan 0012 with another kernel, against the original."""
    scan, anatomy = load_real_scan(data, "0012")
    prior = make_scan(scan, PRIOR_YEAR, read_consensus_nodules(data, "0012"), "STANDARD", anatomy)
    copy = simulate_kernel(scan, request.param, 50, np.random.default_rng(0))
    current = make_scan(copy, CURRENT_YEAR, (), "OTHER", segment_with_fissures_of(copy, anatomy))
    return compare_scans(prior, current)


def test_tracking_finds_no_change_with_other_kernel_and_noise(data, other_kernel_findings):
    nodules = other_kernel_findings.nodules
    assert len(nodules) == len(read_consensus_nodules(data, "0012"))
    assert {(nodule.change, nodule.type == nodule.history[0].type) for nodule in nodules} == {
        ("stable", True)
    }


def test_prior_lists_differences_in_kernel_and_noise(other_kernel_findings):
    reasons = other_kernel_findings.priors[0].differs_in
    assert [reason.code for reason in reasons] == ["other_kernel", "other_noise"]
