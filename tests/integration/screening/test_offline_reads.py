"""The radiologist's input to `analyze`."""

from datetime import timedelta

import pytest

from agent.pipeline.offline import analyze
from agent.pipeline.reads import Read
from cadcore.errors import InputError
from tests.support.dicom.files import save_datasets
from tests.support.environment import TODAY
from tests.support.factories import make_annotation_sr, make_ct_series

PRIOR_DAY = TODAY - timedelta(100)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    prior = make_ct_series(days_ago=100)
    datasets = [*prior, *make_ct_series(), make_annotation_sr(prior)]
    return save_datasets(datasets, tmp_path_factory.mktemp("ct"))


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        ({"day": PRIOR_DAY, "nodules": {1: {"kind": "central_airway"}}}, "4B"),
        ({"day": PRIOR_DAY, "final_category": "4B"}, "4B"),
        ({"day": PRIOR_DAY, "final_category": "4B", "benign": [1]}, "2"),
        ({"examination": {"incomplete": "priors_awaited"}}, "0"),
    ],
)
def test_analyze_applies_read(input_directory, tmp_path, read, expected):
    findings = analyze([input_directory], tmp_path, outputs=(), reads=[Read(**read)])
    assert findings.lung_rads == expected


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        ({"benign": [2]}, "names nodule 2"),
        ({"day": PRIOR_DAY - timedelta(1)}, "no scan of that day"),
    ],
)
def test_analyze_refuses_read_that_matches_nothing(input_directory, tmp_path, read, cause):
    with pytest.raises(InputError, match=cause):
        analyze([input_directory], tmp_path, outputs=(), reads=[Read(**read)])


def test_analyze_refuses_guideline_of_another_purpose(input_directory, tmp_path):
    with pytest.raises(InputError, match=r"screening.*'lung_rads' or 'bts'"):
        analyze([input_directory], tmp_path, guideline="fleischner")
