"""Classifies a nodule's change from its comparisons with every earlier timepoint."""

from collections.abc import Callable, Sequence

from cadcore.findings import Change, Growth, Timepoint
from cadcore.guidelines.lung_rads import GROWTH_MM
from cadcore.reasons import Reason, make_reason
from cadcore.tracking.growth import (
    MIN_INTERVAL_DAYS,
    GrowthComparator,
    count_days_between,
    is_outline_artifact,
)


def classify_change(
    history: Sequence[Timepoint], compare: GrowthComparator
) -> tuple[Change, Growth | None, Reason | None]:
    """Return the change on the last timepoint, its comparison, and the reason if it is uncertain.

    `history` is oldest first. An increase that is not confirmed is uncertain, and never stable.
    """
    *earlier, current = history
    known = [prior for prior in earlier if prior.presence != "unknown"]
    if current.presence != "present":
        return ("resolved" if current.presence == "absent" else "uncertain"), None, current.reason
    if not earlier:
        return "baseline", None, None
    if not known:
        return "uncertain", None, earlier[-1].reason
    if known[-1].presence == "absent":
        return "new", None, None
    priors = get_timepoints_since_absence(known)
    comparable = [prior for prior in priors if prior.reliable and current.reliable]
    latest = compare(comparable[-1], current) if comparable else None
    if latest and has_shrunk(latest, comparable[-1], current):
        return "shrinking", latest, None

    def has_grown(prior: Timepoint, later: Timepoint) -> bool:
        return is_growth(compare(prior, later), later)

    def has_increased(prior: Timepoint, later: Timepoint) -> bool:
        return _has_any_increase(compare(prior, later), prior, later)

    if prior := _find_reference(priors, current, has_grown):
        return "growing", compare(prior, current), None
    if prior := _find_reference(priors, current, has_increased):
        growth = compare(prior, current)
        reason = make_reason("only_outline_grew" if growth.grown else "increase_unconfirmed")
        return "uncertain", growth, reason
    if latest is None:
        return "uncertain", None, make_reason("outline_unreliable")
    # A scan of the same month does not make a new nodule an old one.
    age_days = count_days_between(priors[0], current)
    is_recent = len(priors) < len(known) and age_days is not None and age_days < MIN_INTERVAL_DAYS
    return ("new", None, None) if is_recent else ("stable", latest, None)


def _find_reference(
    priors: Sequence[Timepoint],
    current: Timepoint,
    shows_increase: Callable[[Timepoint, Timepoint], bool],
) -> Timepoint | None:
    """Return the latest prior against which `current` is the first scan to show an increase.

    Growth too slow to show between two screens still shows against an older one. It counts
    once, so a nodule that then stops growing is stable.
    """
    for index, prior in reversed(list(enumerate(priors))):
        between = [
            later
            for later in priors[index + 1 :]
            if (count_days_between(later, current) or 0) >= MIN_INTERVAL_DAYS
        ]
        if shows_increase(prior, current) and not any(
            shows_increase(prior, later) for later in between
        ):
            return prior
    return None


def _has_any_increase(growth: Growth, prior: Timepoint, current: Timepoint) -> bool:
    """Return whether any measure increased, confirmed or not."""
    # The core of a solid nodule is the segmenter's, even where a radiologist corrected the size.
    core_mm = 0 if prior.type == current.type == "solid" else growth.solid_core_mm
    return bool(growth.grown or growth.unconfirmed) or (
        prior.reliable and current.reliable and max(growth.diameter_mm, core_mm) > GROWTH_MM
    )


def is_growth(growth: Growth, current: Timepoint) -> bool:
    """Return whether something grew beyond its error, other than a solid nodule's outline alone."""
    return bool(growth.grown) and not is_outline_artifact(
        growth.grown, growth.mass_percent, current
    )


def has_shrunk(growth: Growth, prior: Timepoint, current: Timepoint) -> bool:
    """Return whether the volume fell beyond its error, and no other measure increased.

    A nodule can contract while it becomes denser, which is no improvement.
    """
    has_decreased = -growth.volume_percent > growth.error_percent
    return has_decreased and not _has_any_increase(growth, prior, current)


def get_timepoints_since_absence(history: Sequence[Timepoint]) -> list[Timepoint]:
    """Return the timepoints on which the nodule is present, since it was last absent."""
    present: list[Timepoint] = []
    for timepoint in history:
        if timepoint.presence == "absent":
            present = []
        elif timepoint.presence == "present":
            present.append(timepoint)
    return present
