"""Programme metrics. Each is defined by a set of patients, which the worklist can show."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any, NamedTuple, get_args

from dateutil.relativedelta import relativedelta
from sqlalchemy import ColumnElement, Select, extract, func, select
from sqlalchemy.orm import Session, joinedload

from agent.db.models import Patient, Study, StudyState
from agent.screening.follow_up.patient_projection import RETURN_GRACE_PERIOD
from cadcore.errors import InputError
from cadcore.findings import CATEGORIES

NO_CATEGORY = "None yet"
NO_STAGE = "Not recorded"
_CALIBRATION_BINS = ((0, 0.01), (0.01, 0.05), (0.05, 0.15), (0.15, 0.4), (0.4, 1))
_MAX_DISAGREEMENT_COUNT = 50
_MAX_PERIOD_YEARS = 30
_CATEGORY = func.coalesce(Study.final_category, Study.category, NO_CATEGORY)
_POSITIVE = _CATEGORY.in_(("3", "4A", "4B", "4X"))
# The first condition only lets the database start from the few patients with a cancer.
_CANCER = Study.patient_id.in_(select(Patient.id).where(Patient.cancer_on > date.min)) & (
    Study.days_to_cancer >= 0
)


class Period(NamedTuple):
    """The inclusive range of dates that the statistics cover."""

    since: date
    until: date
    today: date

    @classmethod
    def from_bounds(cls, since: date | None, until: date | None, today: date) -> "Period":
        """Validate the bounds. The default period is this month and the eleven before it."""
        until = until or today
        if not 1900 < until.year <= today.year + 1:
            raise InputError(f"`until` is {until}; the period must end between 1901 and next year")
        since = since or until.replace(day=1) - relativedelta(months=11)
        if not until - relativedelta(years=_MAX_PERIOD_YEARS) <= since <= until:
            raise InputError(
                f"`since` is {since} and `until` is {until}; "
                f"the period must start before its end, by {_MAX_PERIOD_YEARS} years at most"
            )
        return cls(since, until, today)

    @property
    def screens(self) -> ColumnElement[bool]:
        """The condition for an analysed screening study that was acquired in the period."""
        days = datetime.combine(self.since, time.min), datetime.combine(self.until, time.max)
        # NOT IN keeps the query planner from choosing the index on `state`.
        analysed = Study.state.not_in(sorted({*get_args(StudyState)} - {"done", "awaiting_flags"}))
        return Study.acquired.between(*days) & (Study.purpose == "screening") & analysed

    @property
    def follow_ups(self) -> ColumnElement[bool]:
        """The condition for a study whose follow-up was due in the period, and whose grace has ended."""
        ended = Study.next_ct_due < self.today - RETURN_GRACE_PERIOD
        return (
            Study.next_ct_due.between(self.since, self.until) & ended & Study.returned.is_not(None)
        )


def _make_stage_filter(stage: str) -> ColumnElement[bool]:
    return Study.patient_id.in_(
        select(Patient.id).where(func.coalesce(Patient.stage, NO_STAGE) == stage)
    )


# Each list's title, and the studies of its patients. Some take a category or a stage.
PATIENT_LISTS: dict[str, tuple[str, Callable[[Period, str], ColumnElement[bool]]]] = {
    "screened": ("Screened", lambda period, _: period.screens),
    "category": (
        "With a screening CT of category",
        lambda period, category: period.screens & (category == _CATEGORY),
    ),
    "followed": ("With a follow-up due", lambda period, _: period.follow_ups),
    "not-returned": (
        "Did not return in time",
        lambda period, _: period.follow_ups & ~Study.returned,
    ),
    "positive": ("With a positive screen", lambda period, _: period.screens & _POSITIVE),
    "cancer": (
        "With a cancer within a year of a screen",
        lambda period, _: period.screens & _CANCER,
    ),
    "true-positive": (
        "With a cancer within a year of a positive screen",
        lambda period, _: period.screens & _POSITIVE & _CANCER,
    ),
    "stage": (
        "With a cancer of stage",
        lambda period, stage: period.screens & _CANCER & _make_stage_filter(stage),
    ),
}


def select_listed_patients(list_name: str, period: Period, value: str = "") -> Select[Any]:
    """Return the query for the patient IDs in `PATIENT_LISTS[list_name]` with the argument `value`."""
    return select(Study.patient_id).where(PATIENT_LISTS[list_name][1](period, value))


@dataclass(frozen=True)
class Proportion:
    """A count of `hits` out of `total`, formatted as a percentage."""

    hits: int
    total: int

    def __str__(self) -> str:
        return f"{self.hits / self.total:.0%}" if self.total else "n/a"


@dataclass(frozen=True)
class ScreeningStatistics:
    """The programme's volume, category distribution, adherence and cancer detection."""

    monthly: dict[date, int]
    categories: dict[str, int]
    adherence: Proportion
    detection: Proportion
    ppv: Proportion
    stages: dict[str, int]
    days_to_diagnosis: float | None


def compute_screening_statistics(session: Session, period: Period) -> ScreeningStatistics:
    """Compute the programme's statistics for `period`."""

    def count_patients(list_name: str) -> int:
        query = select(func.count(Study.patient_id.distinct())).where(
            PATIENT_LISTS[list_name][1](period, "")
        )
        return session.scalar(query) or 0

    by_month = (
        extract("year", Study.acquired).label("y"),
        extract("month", Study.acquired).label("m"),
    )
    rows = select(*by_month, _CATEGORY.label("c"), func.count()).where(period.screens)
    monthly, category_counts = Counter[date](), Counter[str]()
    for year, month, category, study_count in session.execute(rows.group_by("y", "m", "c")):
        monthly[date(int(year), int(month), 1)] += study_count
        category_counts[category] += study_count
    stages: dict[int, str] = {}
    days: dict[int, int] = {}
    cancers = select(Patient.id, Patient.stage, Study.days_to_cancer, _POSITIVE).join(Study)
    for patient_id, stage, days_to_cancer, positive in session.execute(
        cancers.where(period.screens, _CANCER)
    ):
        stages[patient_id] = stage or NO_STAGE
        if positive:
            days[patient_id] = max(days_to_cancer or 0, days.get(patient_id, 0))
    span = relativedelta(period.until, first := period.since.replace(day=1))
    followed = count_patients("followed")
    months = (
        first + relativedelta(months=offset) for offset in range(12 * span.years + span.months + 1)
    )
    return ScreeningStatistics(
        monthly={month: monthly[month] for month in months},
        categories={
            name: category_counts[name] for name in (*CATEGORIES["lung_rads"], NO_CATEGORY)
        },
        adherence=Proportion(followed - count_patients("not-returned"), followed),
        detection=Proportion(len(stages), count_patients("screened")),
        ppv=Proportion(len(days), count_patients("positive")),
        stages=dict(sorted(Counter(stages.values()).items())),
        days_to_diagnosis=statistics.median(days.values()) if days else None,
    )


@dataclass(frozen=True)
class ModelStatistics:
    """Turnaround (median and 95th percentile), agreement with radiologists, and calibration."""

    turnaround_seconds: tuple[float, float] | None
    agreement: Proportion
    disagreements: Sequence[Study]
    accuracy: dict[str, Proportion]
    # For each probability bin: its bounds, the mean prediction, and the proportion of cancers.
    calibration: list[tuple[float, float, float, Proportion]]


def compute_model_statistics(session: Session, period: Period) -> ModelStatistics:
    """Compute the model's statistics for `period`.

    Accuracy and calibration cover all dates, because outcomes are few.
    """
    timed = period.screens, Study.origin == "live", Study.first_result_at > Study.last_image_at
    turnarounds: Sequence[Any] = sorted(
        session.connection().scalars(
            select(Study.first_result_at - Study.last_image_at).where(*timed)
        )
    )
    is_comparable = (
        period.screens
        & Study.final_category.is_not(None)
        & Study.category_with_detections.is_not(None)
    )
    differs = Study.final_category != Study.category_with_detections
    total, differing = session.execute(
        select(func.count(), func.count().filter(differs)).where(is_comparable)
    ).one()
    latest = (
        select(Study)
        .where(is_comparable, differs)
        .order_by(Study.acquired.desc())
        .options(joinedload(Study.patient))
    )
    labeled = session.scalars(
        select(Patient.labeled_nodules).where(Patient.labeled_nodules.is_not(None))
    )
    scored = [nodule for nodules in labeled for nodule in nodules or ()]
    cancers = [triage for _, triage, cancer in scored if cancer]
    return ModelStatistics(
        turnaround_seconds=(
            statistics.median(turnarounds),
            turnarounds[int(0.95 * len(turnarounds))],
        )
        if turnarounds
        else None,
        agreement=Proportion(total - differing, total),
        disagreements=session.scalars(latest.limit(_MAX_DISAGREEMENT_COUNT)).all()
        if differing
        else [],
        accuracy={
            "Sensitivity: cancers called high risk": _compute_proportion(
                [triage == "high_risk" for triage in cancers]
            ),
            "Cancers not called low risk": _compute_proportion(
                [triage != "low_risk" for triage in cancers]
            ),
            "PPV: high risk that was cancer": _compute_proportion(
                [cancer for _, triage, cancer in scored if triage == "high_risk"]
            ),
        },
        calibration=[
            (
                low,
                high,
                statistics.fmean(probability for probability, _ in samples),
                _compute_proportion([cancer for _, cancer in samples]),
            )
            for low, high in _CALIBRATION_BINS
            if (
                samples := [
                    (probability, cancer)
                    for probability, _, cancer in scored
                    if low <= probability < high
                ]
            )
        ],
    )


def _compute_proportion(hits: Sequence[bool]) -> Proportion:
    return Proportion(sum(hits), len(hits))
