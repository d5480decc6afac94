"""The types that declare features and their families."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cadcore.base_model import Array
from cadcore.features.roi import FeatureWindow


@dataclass(frozen=True)
class Feature:
    """A feature's name, description, IBSI identifier and unit."""

    name: str
    description: str
    ibsi: str = ""
    unit: str = ""
    size_dependent: bool = False


@dataclass(frozen=True)
class FeatureFamily:
    """Features that one function computes together, on each of `regions`."""

    name: str
    definition: str
    features: Sequence[Feature]
    # Returns the values in the order of `features`. None if the caller supplies them.
    compute: Callable[[FeatureWindow, Array], Sequence[float] | Array] | None
    regions: Sequence[str] = ("nodule",)
