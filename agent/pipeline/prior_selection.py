"""The rule that limits a study's priors, whether they are archived, stored or loaded."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from agent.dicom.body_region import BodyRegion

StudyT = TypeVar("StudyT")


def select_priors(
    candidates: Sequence[StudyT],
    get_region: Callable[[StudyT], BodyRegion],
    max_chest_count: int,
    max_other_count: int,
) -> list[StudyT]:
    """Select from `candidates`, which are sorted oldest first, and return the most useful first.

    Of the chests, the oldest and the latest ones are selected. Of the other studies, whose pixels
    may still show the lungs, those of the nearest region are selected, and then the latest.
    """
    chests = [study for study in candidates if get_region(study) == BodyRegion.CHEST]
    if len(chests) > max_chest_count:
        chests = [chests[0], *chests[1 - max_chest_count :]]
    non_chests = [study for study in reversed(candidates) if get_region(study) != BodyRegion.CHEST]
    return [*reversed(chests), *sorted(non_chests, key=get_region)[:max_other_count]]
