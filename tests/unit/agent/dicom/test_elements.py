"""Numbers and dates as devices write them."""

from datetime import date, datetime

import pytest

from agent.dicom.dates import resolve_scan_date
from agent.dicom.directory_reader import read_headers
from agent.dicom.elements import get_datetime, get_numbers, parse_dicom_date
from agent.dicom.results.content import make_dataset
from cadcore.errors import InputError
from tests.support.dicom.files import save_datasets, set_raw_decimal_string
from tests.unit.agent.dicom.helpers import make_small_series

TODAY = date(2026, 6, 1)


@pytest.mark.parametrize(
    "raw", [b"0,7\\0,75", b" 0.7 \\0.75\0", b"0.7,0.75", b"+7e-1\\.750000000000000000"]
)
def test_decimal_string_is_parsed_in_any_format(raw):
    assert get_numbers(
        set_raw_decimal_string(make_dataset(), "PixelSpacing", raw), "PixelSpacing"
    ) == (
        0.7,
        0.75,
    )


def test_header_error_names_attribute(tmp_path):
    image = set_raw_decimal_string(make_small_series(1)[0], "PixelSpacing", b"wide\\narrow")
    with pytest.raises(InputError, match="Pixel Spacing cannot be read"):
        read_headers([save_datasets([image], tmp_path)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, date(2024, 3, 9))
            for text in ("20240309", "2024.03.09", "2024-3-9", "09.03.2024")
        ),
        *((text, None) for text in ("2024", "202403", "20240000", "20240230", "03/09/2024", "")),
    ],
)
def test_date_is_none_unless_complete_and_unambiguous(text, expected):
    assert parse_dicom_date(text) == expected


def test_datetime_uses_time_zone_of_object():
    image = make_dataset(AcquisitionDateTime="20240310013000+0000", TimezoneOffsetFromUTC="-0500")
    assert get_datetime(image, "Acquisition") == datetime(2024, 3, 9, 20, 30)


@pytest.mark.parametrize(
    ("dates", "expected_date", "conflict_code"),
    [
        ({"AcquisitionDate": "20000101"}, "2026-05-20", None),
        ({"AcquisitionDate": "20370520"}, "2026-05-20", None),
        ({"StudyDate": "20370520"}, "2026-05-20", None),
        ({"StudyTime": "235800", "AcquisitionTime": "000300"}, "2026-05-21", None),
        ({"StudyDate": "20260519", "StudyTime": "235800"}, "2026-05-20", None),
        ({"AcquisitionDate": "20240101"}, "2024-01-01", "dates_disagree"),
        ({"AcquisitionDate": "20240101", "SeriesDate": "20260520"}, "2026-05-20", "dates_disagree"),
        ({"AcquisitionDate": "20370520", "StudyDate": "20370520"}, None, "impossible_date"),
        ({"AcquisitionDate": "19790520", "StudyDate": "19790520"}, None, "impossible_date"),
        ({"AcquisitionDate": "", "StudyDate": "2026"}, None, None),
    ],
)
def test_scan_date_ignores_implausible_dates(tmp_path, dates, expected_date, conflict_code):
    image = make_small_series(
        1, **{"AcquisitionDate": "20260520", "StudyDate": "20260520", **dates}
    )[0]
    dated = resolve_scan_date(
        read_headers([save_datasets([image], tmp_path)]), TODAY, birth_date=date(1980, 1, 1)
    )
    assert (
        dated.acquired and str(dated.acquired.date()),
        dated.conflict and dated.conflict.code,
    ) == (
        expected_date,
        conflict_code,
    )
