"""Whether a series is complete, by instance count, slice spacing and instance numbers."""

import pytest

from agent.dicom.completeness import (
    find_incomplete_series,
    find_truncation_error,
    has_consecutive_numbers,
    is_series_complete,
)
from agent.dicom.directory_reader import read_headers
from agent.dicom.series_selection import build_study_stacks
from cadcore.findings import CoverageGap
from tests.support.dicom.files import save_datasets
from tests.unit.agent.dicom.helpers import make_small_series


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """The headers of 12 slices, without the second from the apex."""
    images = make_small_series()
    del images[10]
    return read_headers([save_datasets(images, tmp_path_factory.mktemp("ct"))])


@pytest.mark.parametrize(
    ("received_count", "expected_count", "was_retrieved", "expected"),
    [
        (12, 12, False, True),
        (11, 12, True, False),
        (12, None, False, False),
        (12, None, True, True),
        (0, None, True, False),
    ],
)
def test_series_is_complete_by_count_or_else_by_retrieval(
    received_count, expected_count, was_retrieved, expected
):
    assert is_series_complete(received_count, expected_count, was_retrieved) is expected


def test_incomplete_series_error_gives_both_counts(headers):
    series_uid = headers[0].series.series_uid
    assert find_incomplete_series(headers, {series_uid: 11}) == {}
    error = find_incomplete_series(headers, {series_uid: 12})[series_uid]
    assert str(error) == "only 11 of the series' 12 images arrived"


def test_truncation_counts_only_where_it_could_hide_nodule(headers):
    (stack,) = build_study_stacks(headers)
    assert "a slice is missing" in str(find_truncation_error(stack))
    assert find_truncation_error(stack, [CoverageGap(part="apex")])
    harmless_gaps = [CoverageGap(part="base"), CoverageGap(part="apex", could_hide_nodule=False)]
    assert find_truncation_error(stack, harmless_gaps) is None


@pytest.mark.parametrize(
    ("instance_numbers", "expected"), [((1, 2, 3), True), ((3, 2, 1), True), ((1, 3, 5), False)]
)
def test_instance_numbers_are_consecutive_in_either_direction(instance_numbers, expected):
    assert has_consecutive_numbers(instance_numbers) is expected
