"""The input and output types that all guidelines share, and their date arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import NamedTuple, Protocol

from dateutil.relativedelta import relativedelta

from cadcore.findings import (
    Change,
    GuidelineName,
    Measurement,
    NoduleType,
    Recommendation,
    RiskFactors,
)
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation

# The placeholder for the date of an undated scan, which gets no due date.
UNDATED = date(2000, 1, 1)
# A scan is on time after this fraction of its interval, and at most this many days early.
MIN_INTERVAL_FRACTION = 0.75
_MAX_DAYS_EARLY = 46


@dataclass(frozen=True)
class SizeChange:
    """The change of a nodule since one earlier scan."""

    days: int
    diameter_mm: float
    volume_ratio: float
    core_mm: float = 0.0
    # Each of these is beyond measurement error.
    enlarged: bool = False
    shrunk: bool = False
    core_grew: bool = False
    wall_grew: bool = False
    # Each of these would be growth, but could not be confirmed.
    unconfirmed: bool = False
    core_unconfirmed: bool = False
    wall_unconfirmed: bool = False
    # As in `Growth.doubling_time_days`.
    doubling_days: int | None = None

    @property
    def increased(self) -> bool:
        """Whether it increased, confirmed or not, and therefore at any slice thickness."""
        return self.enlarged or self.unconfirmed

    @property
    def core_increased(self) -> bool:
        """Whether the core increased, confirmed or not."""
        return self.core_grew or self.core_unconfirmed

    @property
    def wall_increased(self) -> bool:
        """Whether a cyst's wall increased, confirmed or not."""
        return self.wall_grew or self.wall_unconfirmed


@dataclass(frozen=True)
class NoduleSnapshot:
    """A nodule on one scan, as a guideline reads it."""

    day: date
    type: NoduleType
    size: Measurement
    brock: float = 0.0
    benign_calcification: bool = False
    # By the software's criteria: solid, smooth and oval or flat, on the pleura.
    juxtapleural: bool = False
    spiculated: bool = False
    # Only where a radiologist gave one on this very scan.
    interpretation: NoduleInterpretation | None = None
    change: Change = "baseline"
    # By the index of each earlier snapshot that can be compared with it.
    changes: Mapping[int, SizeChange] = field(default_factory=dict)
    # The index of the earlier snapshot that the reported `Growth` is measured from.
    reference_index: int | None = None


@dataclass(frozen=True)
class NoduleHistory:
    """A nodule on each scan since it was last absent."""

    # Oldest first.
    snapshots: Sequence[NoduleSnapshot]
    # The last earlier scan that shows its position without it.
    absent_on: date | None = None
    resolved: bool = False
    # False if it has resolved, or could not be matched on this scan.
    is_present: bool = True
    # The days on which a work-up found it benign.
    benign_on: Sequence[date] = ()


class FinalCategory(NamedTuple):
    """A radiologist's Lung-RADS category of an examination, and the software's at the time."""

    day: date
    category: str
    provisional: str | None = None


@dataclass(frozen=True)
class Examination:
    """A guideline's input: one scan, with the history of each of its nodules."""

    day: date | None
    nodules: Sequence[NoduleHistory]
    lungs_covered: bool = True
    screening: bool = False
    # Of earlier examinations and of this one.
    finals: Sequence[FinalCategory] = ()
    interpretation: ExaminationInterpretation = field(default_factory=ExaminationInterpretation)
    factors: RiskFactors = field(default_factory=RiskFactors)


class Advice(NamedTuple):
    """A guideline's output: the recommendations for the examination and for each nodule."""

    # None if nothing is known that the guideline speaks of, which is no normal result.
    examination: Recommendation | None
    nodules: tuple[Recommendation, ...]
    # What is left to do, where a nodule has been found benign since this scan.
    after_work_up: Recommendation | None = None


class Guideline(Protocol):
    """A guideline for the management of lung nodules."""

    @property
    def name(self) -> GuidelineName: ...

    def assess(self, examination: Examination) -> Advice: ...


def compute_due_date(day: date, months: int) -> date:
    """Return the date `months` calendar months after `day`. Every due date is computed here."""
    return day + relativedelta(months=months)


def is_on_time(opened: date, due: date, scan_date: date) -> bool:
    """Return whether `scan_date` is late enough for the interval from `opened` to `due`."""
    return scan_date >= due - min(
        (1 - MIN_INTERVAL_FRACTION) * (due - opened), timedelta(_MAX_DAYS_EARLY)
    )


def count_follow_up_months(start: date, scan_date: date) -> int:
    """Return the longest interval in months from `start` for which `scan_date` is on time."""
    months = max((scan_date - start).days // 31, 0)
    while is_on_time(start, compute_due_date(start, months + 1), scan_date):
        months += 1
    return months
