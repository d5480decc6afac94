"""Resolves the date of a scan, whose attributes a clock, an import or an anonymiser may have changed."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from agent.dicom.header import Header
from cadcore.reasons import Reason, make_reason

_FIRST_BODY_CT = date(1975, 1, 1)
# Time zones and midnight make the dates of one examination differ by less than this.
_MAX_DATE_DIFFERENCE = timedelta(days=2)
# An Acquisition Date this long before the Study Date indicates a clock reset, not an import.
_MAX_IMPORT_DELAY = timedelta(days=15 * 365)
_CLOCK_RESET_DATES = {date(1980, 1, 1), date(2000, 1, 1), date(2001, 1, 1)}


class ScanDateResult(NamedTuple):
    """The time of acquisition, or None if unknown, and the reason if the attributes conflict."""

    acquired: datetime | None
    conflict: Reason | None = None


def resolve_scan_date(
    images: Sequence[Header],
    today: date,
    override_date: date | None = None,
    birth_date: date | None = None,
) -> ScanDateResult:
    """Return when `images` were acquired. `override_date`, from a user, takes precedence.

    A date after tomorrow, before `birth_date` or before 1975 is implausible, and is not used.
    """
    acquired = min((image.acquired for image in images if image.acquired), default=None)
    if override_date:
        return ScanDateResult(
            datetime.combine(override_date, acquired.time() if acquired else time())
        )
    if acquired is None:
        return ScanDateResult(None)
    study_date, other_dates = images[0].series.study_date, images[0].series.other_dates

    def is_plausible(timestamp: datetime) -> bool:
        return (
            max(_FIRST_BODY_CT, birth_date or date.min) <= timestamp.date() <= today + timedelta(1)
        )

    def is_corroborated(timestamp: datetime) -> bool:
        return any(
            abs(other_date - timestamp.date()) <= _MAX_DATE_DIFFERENCE for other_date in other_dates
        )

    if (
        study_date
        and is_plausible(study_date)
        and abs(study_date - acquired) > _MAX_DATE_DIFFERENCE
    ):
        is_clock_reset = (
            acquired.date() in _CLOCK_RESET_DATES or study_date - acquired > _MAX_IMPORT_DELAY
        )
        if is_clock_reset or not is_plausible(acquired):
            return ScanDateResult(study_date)
        # An imported scan has the day of its import as Study Date, which is the later date.
        use_acquisition_date = is_corroborated(acquired) or (
            acquired < study_date and not is_corroborated(study_date)
        )
        used_date, other_date = (
            (acquired, study_date) if use_acquisition_date else (study_date, acquired)
        )
        return ScanDateResult(
            used_date,
            make_reason("dates_disagree", used=str(used_date.date()), other=str(other_date.date())),
        )
    if is_plausible(acquired):
        return ScanDateResult(acquired)
    cause = "future" if acquired.date() > today else "before_birth" if birth_date else "too_early"
    return ScanDateResult(
        None, make_reason("impossible_date", day=acquired.date().isoformat(), why=cause)
    )
