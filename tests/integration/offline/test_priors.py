"""Which study `analyze` takes as the prior, and what an incomplete prior shows."""

from datetime import timedelta

import pytest

from agent.demo.phantom import Lesion
from tests.support.dicom.offline_analysis import analyze_datasets
from tests.support.environment import TODAY
from tests.support.factories import LOWER, TWO_LESIONS, UPPER, make_ct_series, make_phantom

POSITION = make_phantom().to_scan_position(UPPER)
IMPORT_DATE = f"{TODAY + timedelta(1):%Y%m%d}"


def test_analyze_takes_no_reimported_copy_as_prior(tmp_path):
    images = [*make_ct_series(), *make_ct_series(StudyDate=IMPORT_DATE)]
    findings = analyze_datasets(images, tmp_path, at=[POSITION])
    assert (findings["priors"], findings["nodules"][0]["change"]) == ([], "baseline")


def test_analyze_orders_studies_by_acquisition_date(tmp_path):
    prior = make_ct_series(make_phantom([Lesion(UPPER, 7)]), 365, StudyDate=IMPORT_DATE)
    findings = analyze_datasets([*make_ct_series(), *prior], tmp_path, at=[POSITION])
    assert findings["nodules"][0]["change"] == "growing"


@pytest.mark.parametrize("missing_indices", [range(28), [9]], ids=["truncated", "gap"])
def test_analyze_gives_uncertain_change_with_incomplete_prior(tmp_path, missing_indices):
    phantom = make_phantom(TWO_LESIONS)
    prior = [
        image
        for index, image in enumerate(make_ct_series(phantom, 365))
        if index not in missing_indices
    ]
    findings = analyze_datasets(
        [*make_ct_series(phantom), *prior], tmp_path, at=[phantom.to_scan_position(LOWER)]
    )
    assert [nodule["change"] for nodule in findings["nodules"] if nodule["confirmed"]] == [
        "uncertain"
    ]
