"""A nodule's volume and probability over time, scaled to the unit square for any renderer."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from agent.reporting.text.findings import format_date, format_percent
from cadcore.findings import Timepoint

# As a fraction of the chart's width.
_LABEL_WIDTH = 0.2


class CurvePoint(NamedTuple):
    """One scan on a chart, with its value and its date as text."""

    # Both from 0 to 1. The y axis starts at zero, so that noise does not look like growth.
    x: float
    y: float
    value: str
    day: str
    # False where its value would overprint the next point's.
    labelled: bool


class Curve(NamedTuple):
    """A chart's title, and two or more points in order of time."""

    title: str
    points: Sequence[CurvePoint]


class ScoredTimepoint(Protocol):
    """A nodule on one scan, with the source of its probability."""

    @property
    def timepoint(self) -> Timepoint:
        """The nodule's measurement and probability."""

    @property
    def model(self) -> str | None:
        """The identity of the risk model that gave the probability."""


class ScoredTimeline(Protocol):
    """A nodule across a patient's scans."""

    @property
    def points(self) -> Sequence[ScoredTimepoint]:
        """In order of time."""


def build_trend_curves(timeline: ScoredTimeline) -> list[Curve]:
    """Return the volume and the probability curve, omitting one with fewer than two points."""
    curves = (
        build_volume_curve(point.timepoint for point in timeline.points),
        _build_probability_curve(timeline.points),
    )
    return [curve for curve in curves if curve]


def build_volume_curve(timepoints: Iterable[Timepoint]) -> Curve | None:
    """Return the volumes, with 0 where the nodule is absent, or None if fewer than two are known."""
    volumes = [
        (timepoint.acquired, timepoint.measurement.volume_mm3 if timepoint.measurement else 0)
        for timepoint in timepoints
        if timepoint.acquired and timepoint.presence != "unknown"
    ]
    return _scale_curve("Volume, mm3", volumes, "{:,}".format)


def _build_probability_curve(points: Sequence[ScoredTimepoint]) -> Curve | None:
    """Use only the latest model's values: another's would look like a change in the nodule."""
    scored = [point for point in points if point.timepoint.probability is not None]
    timepoints = (point.timepoint for point in scored if point.model == scored[-1].model)
    probabilities = [
        (timepoint.acquired, timepoint.probability)
        for timepoint in timepoints
        if timepoint.acquired and timepoint.probability
    ]
    return _scale_curve("Probability of cancer", probabilities, format_percent)


def _scale_curve(
    title: str, values: Sequence[tuple[datetime, float]], format_value: Callable[[float], str]
) -> Curve | None:
    if len(values) < 2:
        return None
    start, max_value = values[0][0], max(value for _, value in values) or 1
    span_seconds = (values[-1][0] - start).total_seconds() or 1
    points, next_label_x = [], 2.0
    for acquired, value in reversed(values):
        x = (acquired - start).total_seconds() / span_seconds
        is_labelled = x == 0 or (next_label_x - x >= _LABEL_WIDTH and x >= _LABEL_WIDTH)
        if is_labelled:
            next_label_x = x
        label, day = format_value(value), format_date(acquired)
        points.append(CurvePoint(x, value / max_value, label, day, is_labelled))
    return Curve(title, points[::-1])
