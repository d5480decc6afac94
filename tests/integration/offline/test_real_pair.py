"""`analyze`, with the detector on, follows real nodules between two scans of one patient."""

import math

import pytest

from agent.config import DEFAULT_OUTPUTS
from agent.demo.synthetic_dicom import build_annotation_sr
from tests.support.dicom.files import save_datasets
from tests.support.dicom.offline_analysis import analyze_datasets
from tests.support.dicom.real_scans import cache_decoded_frames
from tests.support.dicom.real_series import A_1, A_2, A_3, B_1, B_2, B_4, B_6, load_real_pair


@pytest.fixture(scope="module")
def saved_pair(data, tmp_path_factory):
    """The directory of both scans, and an annotation of each."""
    prior, current = load_real_pair(data)
    annotations = {
        "prior": build_annotation_sr(prior, [A_1, A_2, A_3]),
        "current": build_annotation_sr(current, [B_1, B_4, B_6, B_2]),
    }
    return save_datasets([*prior, *current], tmp_path_factory.mktemp("pair")), annotations


@pytest.fixture(scope="module", params=["current", "prior"])
def annotated_scan(request):
    return request.param


@pytest.fixture(scope="module")
def findings(saved_pair, annotated_scan, tmp_path_factory):
    ct_directory, annotations = saved_pair
    directory = tmp_path_factory.mktemp("analysis")
    with cache_decoded_frames():
        return analyze_datasets(
            [annotations[annotated_scan]], directory, ct_directory, outputs=DEFAULT_OUTPUTS
        )


def find_nodule_at(nodules, position):
    (nodule,) = (nodule for nodule in nodules if math.dist(nodule["position_mm"], position) < 3)
    return nodule


@pytest.mark.parametrize(("prior_position", "position"), [(A_1, B_1), (A_2, B_4), (A_3, B_6)])
def test_real_pair_matches_nodule_from_either_scan(findings, prior_position, position):
    prior, current = find_nodule_at(findings["nodules"][:3], position)["history"]
    assert math.dist(prior["position_mm"], prior_position) < 3
    assert prior["presence"] == current["presence"] == "present"


def test_real_pair_is_category_4b_with_growing_nodule(findings):
    assert (findings["lung_rads"], findings["nodules"][0]["change"]) == ("4B", "growing")


def test_real_pair_confirms_new_nodule_only_if_annotated(findings, annotated_scan):
    changes = [nodule["change"] for nodule in findings["nodules"][3:] if nodule["confirmed"]]
    assert changes == (["new"] if annotated_scan == "current" else [])


def test_real_pair_lists_new_nodule_with_or_without_annotation(findings):
    assert find_nodule_at(findings["nodules"], B_2)["change"] == "new"
