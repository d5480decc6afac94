"""What the software asks a radiologist to look at. None of it changes a category."""

from collections.abc import Sequence

from cadcore.guidelines.history_view import HistoryView
from cadcore.guidelines.interface import NoduleHistory
from cadcore.guidelines.rules import rank_category
from cadcore.reasons import Reason, filter_reasons, make_reason

_SHORT_INTERVAL_DAYS = 183
_MAX_NEW_NODULE_COUNT = 6


def get_nodule_suggestions(history: NoduleHistory, category: str | None) -> tuple[Reason, ...]:
    """Return what a radiologist should check in a nodule of the Lung-RADS `category`."""
    view = HistoryView.from_history(history)
    current, diameter_mm = view.current, view.current.size.mean_diameter_mm
    is_positive = category in ("3", "4A", "4B")
    has_doubled = current.type != "solid" and any(
        change.days <= 366 and 2 * change.diameter_mm >= diameter_mm
        for change in current.changes.values()
    )
    days = (
        (current.day - history.absent_on).days
        if history.absent_on and not current.changes
        else None
    )
    is_sudden = (
        days is not None
        and days <= _SHORT_INTERVAL_DAYS
        and current.type == "solid"
        and diameter_mm >= 8
    )
    seems_juxtapleural = (
        current.juxtapleural and diameter_mm < 10 and not view.has_increased_since(0)
    )
    return filter_reasons(
        (is_positive and current.spiculated, make_reason("suggest_4x", sign="spiculation")),
        (is_positive and has_doubled, make_reason("suggest_4x", sign="doubling")),
        (
            seems_juxtapleural
            and view.interpretation.kind is None
            and rank_category(category) > rank_category("3"),
            make_reason("suggest_shape"),
        ),
        (is_sudden and category != "0", make_reason("suggest_infection", days=days)),
    )


def get_examination_suggestions(
    nodules: Sequence[NoduleHistory], priors_unchecked: bool
) -> tuple[Reason, ...]:
    """Return what a radiologist should check in the examination as a whole."""
    new_count = sum(
        bool(nodule.absent_on) and len(nodule.snapshots) == 1 and nodule.is_present
        for nodule in nodules
    )
    return filter_reasons(
        (new_count > _MAX_NEW_NODULE_COUNT, make_reason("suggest_many_new", count=new_count)),
        (priors_unchecked and nodules, make_reason("suggest_priors_awaited")),
    )
