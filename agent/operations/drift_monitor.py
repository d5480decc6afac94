"""Detects scanner or protocol drift by comparing each scanner's month with a baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from statistics import fmean, median
from typing import NamedTuple

from dateutil.relativedelta import relativedelta
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from agent.db.event_types import NoduleDecided
from agent.db.models import EventRecord, Study
from cadcore.guidelines.rules import rank_category

_BASELINE_MONTHS = 6
_MIN_CURRENT_SCANS = 10
_MIN_BASELINE_SCANS = 30
# The critical value for p = 0.001 with one degree of freedom.
_CHI_SQUARED_THRESHOLD = 10.83
_MIN_FRACTION_DIFFERENCE = 0.05
_MIN_MEDIAN_RATIO = 1.2


class _ScanMetrics(NamedTuple):
    refused: bool
    slice_mm: float | None
    dose_mgy: float | None
    category: str | None
    rejected: bool


# Each returns whether a scan is positive, or None if the indicator does not apply to it.
_INDICATORS: dict[str, Callable[[_ScanMetrics], bool | None]] = {
    "refused scans": lambda scan: scan.refused,
    "Lung-RADS 0": lambda scan: scan.category == "0" if scan.category else None,
    "Lung-RADS 3 or 4": lambda scan: (
        rank_category(scan.category) >= rank_category("3") if scan.category else None
    ),
    "scans with a rejected nodule": lambda scan: None if scan.refused else scan.rejected,
}
HEADINGS = (
    "Month",
    "Scanner",
    "CTs",
    "Refused",
    "Slices, mm",
    "CTDIvol, mGy",
    "Lung-RADS",
    "Rejections",
)
_NUMERIC_METRICS = {"slice_mm": ("slice thickness", "mm"), "dose_mgy": ("CTDIvol", "mGy")}


@dataclass(frozen=True)
class ScannerMonth:
    """One scanner's screening scans in one month, with a description of each shift."""

    scanner: str
    month: date
    scans: Sequence[_ScanMetrics]
    shifts: Sequence[str]

    @property
    def cells(self) -> list[str]:
        """The table row, in the order of `HEADINGS`."""
        refused, rejected = (
            _get_indicator_values(self.scans, name)
            for name in ("refused scans", "scans with a rejected nodule")
        )
        fractions = [
            f"{sum(indicators) / len(indicators):.0%}" if indicators else ""
            for indicators in (refused, rejected)
        ]
        medians = [
            f"{median(values):.3g}" if (values := _get_metric_values(self.scans, name)) else ""
            for name in _NUMERIC_METRICS
        ]
        counts = Counter(scan.category for scan in self.scans if scan.category)
        category_distribution = ", ".join(
            f"{name}: {count / counts.total():.0%}" for name, count in sorted(counts.items())
        )
        return [
            f"{self.month:%Y-%m}",
            self.scanner,
            f"{len(self.scans):,}",
            fractions[0],
            *medians,
            category_distribution,
            fractions[1],
        ]


def _get_indicator_values(scans: Sequence[_ScanMetrics], name: str) -> list[bool]:
    return [indicators for scan in scans if (indicators := _INDICATORS[name](scan)) is not None]


def _get_metric_values(scans: Sequence[_ScanMetrics], name: str) -> list[float]:
    return [value for scan in scans if (value := getattr(scan, name))]


def _are_fractions_different(current: Sequence[bool], baseline: Sequence[bool]) -> bool:
    """Apply a likelihood-ratio test, which is also valid if one fraction is zero."""

    def compute_log_likelihood(indicators: Sequence[bool]) -> float:
        return sum(
            count * math.log(count / len(indicators)) for count in Counter(indicators).values()
        )

    difference = abs(sum(current) / len(current) - sum(baseline) / len(baseline))
    separate = compute_log_likelihood(current) + compute_log_likelihood(baseline)
    pooled = compute_log_likelihood([*current, *baseline])
    return (
        difference >= _MIN_FRACTION_DIFFERENCE and 2 * (separate - pooled) > _CHI_SQUARED_THRESHOLD
    )


def _detect_shifts(
    scans: Sequence[_ScanMetrics], baseline_scans: Sequence[_ScanMetrics]
) -> Iterator[str]:
    """Yield a description of each significant difference between `scans` and `baseline_scans`."""
    for name in _INDICATORS:
        current_indicators, baseline_indicators = (
            _get_indicator_values(scans, name),
            _get_indicator_values(baseline_scans, name),
        )
        if (
            len(current_indicators) >= _MIN_CURRENT_SCANS
            and len(baseline_indicators) >= _MIN_BASELINE_SCANS
            and _are_fractions_different(current_indicators, baseline_indicators)
        ):
            yield (
                f"the fraction of {name} went from {fmean(baseline_indicators):.0%} "
                f"to {fmean(current_indicators):.0%}"
            )
    for field, (name, unit) in _NUMERIC_METRICS.items():
        current_values, baseline_values = (
            _get_metric_values(scans, field),
            _get_metric_values(baseline_scans, field),
        )
        if (
            len(current_values) >= _MIN_CURRENT_SCANS
            and len(baseline_values) >= _MIN_BASELINE_SCANS
        ):
            baseline_median, current_median = median(baseline_values), median(current_values)
            beyond_baseline = [
                [
                    value > baseline_median
                    if current_median > baseline_median
                    else value < baseline_median
                    for value in values
                ]
                for values in (current_values, baseline_values)
            ]
            ratio = max(baseline_median / current_median, current_median / baseline_median)
            if ratio >= _MIN_MEDIAN_RATIO and _are_fractions_different(*beyond_baseline):
                yield f"the median {name} went from {baseline_median:.3g} to {current_median:.3g} {unit}"


def _find_studies_with_rejections(session: Session, since: datetime) -> set[int | None]:
    decisions = (
        select(EventRecord)
        .join(Study)
        .where(EventRecord.kind == "decision", Study.acquired >= since)
    )
    reverted_ids = select(EventRecord.reverted_event_id).where(
        EventRecord.reverted_event_id.is_not(None)
    )
    return {
        event.study_id
        for event in session.scalars(decisions.where(EventRecord.id.not_in(reverted_ids)))
        if isinstance(event.payload, NoduleDecided) and event.payload.verdict == "reject"
    }


def compute_scanner_months(session: Session, today: date, months: int = 12) -> list[ScannerMonth]:
    """Return a row for each scanner in each of the last `months` months, latest first.

    The baseline is the scanner's previous six months, or the whole site's if it has too few scans.
    """
    first_month = today.replace(day=1) - relativedelta(months=months - 1)
    since = datetime.combine(first_month - relativedelta(months=_BASELINE_MONTHS), time())
    query = select(
        *(Study.id, Study.scanner, Study.acquired, Study.state, Study.slice_mm, Study.ctdi_vol_mgy),
        func.coalesce(Study.category_with_detections, Study.final_category),
    ).where(Study.acquired >= since, Study.purpose == "screening", Study.scanner.is_not(None))
    scans_by_key: dict[tuple[date, str], list[_ScanMetrics]] = defaultdict(list)
    rejected = _find_studies_with_rejections(session, since)
    is_processed = Study.state.in_(("done", "awaiting_flags", "refused", "failed"))
    for study_id, scanner, acquired, state, thickness, dose, category in session.execute(
        query.where(is_processed)
    ):
        scan = _ScanMetrics(
            state in ("refused", "failed"), thickness, dose, category, study_id in rejected
        )
        assert acquired and scanner is not None
        scans_by_key[acquired.date().replace(day=1), scanner].append(scan)
    rows = []
    for month, scanner in sorted(
        (key for key in scans_by_key if key[0] >= first_month),
        key=lambda key: (-key[0].toordinal(), key[1]),
    ):
        baseline_keys = [
            key
            for key in scans_by_key
            if month - relativedelta(months=_BASELINE_MONTHS) <= key[0] < month
        ]
        scanner_baseline = [
            scan for key in baseline_keys if key[1] == scanner for scan in scans_by_key[key]
        ]
        site_baseline = [scan for key in baseline_keys for scan in scans_by_key[key]]
        is_new = not scanner_baseline and len(site_baseline) >= _MIN_BASELINE_SCANS
        shifts = ["it is new here"] if is_new else []
        shifts += _detect_shifts(
            scans_by_key[month, scanner],
            scanner_baseline if len(scanner_baseline) >= _MIN_BASELINE_SCANS else site_baseline,
        )
        rows.append(ScannerMonth(scanner, month, scans_by_key[month, scanner], shifts))
    return rows


def get_drift_warnings(session: Session, today: date) -> list[str]:
    """Return scanner drift warnings for the month of `today` and the previous month."""
    return [
        f"Scanner {row.scanner} in {row.month:%Y-%m}: {'; '.join(row.shifts)}. Check its protocol."
        for row in compute_scanner_months(session, today, 2)
        if row.shifts
    ]
