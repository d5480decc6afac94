"""The catalogue of features by full name, `region.feature`, and the function that computes them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cadcore.features import (
    border,
    context,
    intensity,
    morphology,
    planar,
    surroundings,
    wavelet,
)
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.roi import FeatureWindow
from cadcore.features.texture import cooccurrence, grey_tone, laws, runs_and_zones

FAMILIES = (
    intensity.FAMILY,
    morphology.FAMILY,
    border.FAMILY,
    surroundings.FAMILY,
    cooccurrence.FAMILY,
    runs_and_zones.RUNS,
    runs_and_zones.ZONES,
    grey_tone.FAMILY,
    laws.VOLUMETRIC,
    laws.PLANAR,
    wavelet.FAMILY,
    planar.SHAPE,
    planar.TEXTURE,
    context.LUNG,
    context.PATIENT,
    context.CHANGE,
)
_NODULE_REGIONS = ("nodule", "core", "margin")


class FeatureSpec(NamedTuple):
    """One feature on one region."""

    region: str
    family: FeatureFamily
    feature: Feature

    @property
    def is_perinodular(self) -> bool:
        """Whether the region is in the lung around the nodule."""
        return self.family.compute is not None and self.region not in _NODULE_REGIONS

    @property
    def description(self) -> str:
        """The feature's description, qualified by its region."""
        suffix = " of the surrounding lung" if self.is_perinodular else ""
        if self.region in _NODULE_REGIONS[1:]:
            suffix = f" of the {self.region}"
        return self.feature.description + suffix


CATALOGUE = {
    f"{region}.{feature.name}": FeatureSpec(region, family, feature)
    for family in FAMILIES
    for region in family.regions
    for feature in family.features
}


def compute_features(window: FeatureWindow, names: Iterable[str]) -> dict[str, float]:
    """Compute the features in `names` that derive from `window`. A missing region gives NaN."""
    names = [name for name in names if CATALOGUE[name].family.compute is not None]
    values: dict[str, float] = {}
    masks = {
        region: window.get_region_mask(region)
        for region in {CATALOGUE[name].region for name in names}
    }
    for name in names:
        region, family, _ = CATALOGUE[name]
        if name not in values and family.compute is not None:
            mask = masks[region]
            row = [np.nan] * len(family.features) if mask is None else family.compute(window, mask)
            for feature, value in zip(family.features, row, strict=True):
                values[f"{region}.{feature.name}"] = float(value)
    return {name: values[name] for name in names}
