"""Orders nodules by clinical priority, worst first."""

from collections.abc import Iterable

from cadcore.findings import Nodule
from cadcore.guidelines.rules import rank_category


def get_priority_key(nodule: Nodule) -> tuple[float, ...]:
    """Return a sort key that is greater for the worse nodule. The lower number breaks a tie."""
    return (
        nodule.change != "resolved",
        bool(nodule.recommendation and nodule.recommendation.work_up),
        rank_category(nodule.category),
        nodule.change in ("new", "growing"),
        nodule.risk.probability if nodule.risk else 0,
        nodule.measurement.mean_diameter_mm if nodule.measurement else 0,
        -nodule.number,
    )


def sort_worst_first(nodules: Iterable[Nodule]) -> list[Nodule]:
    """Return `nodules` in descending order of `get_priority_key`."""
    return sorted(nodules, key=get_priority_key, reverse=True)
