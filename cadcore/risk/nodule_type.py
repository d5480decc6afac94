"""Nodule type (solid, part-solid or non-solid): the predicted texture, reconciled with the measured core."""

from typing import NamedTuple

import numpy as np

from cadcore.findings import Measurement, NoduleType
from cadcore.risk.characteristics import NODULE_TYPES, CharacteristicsModel
from cadcore.risk.scorer import Features

# A core of this size changes the management of ground glass, so it overrides the texture score.
_SIGNIFICANT_CORE_MM = 3.0
# Anything smaller is noise or a vessel.
_MIN_CORE_MM = 2.0
# A type is borderline if these errors in the texture score and the core could change it.
_SCORE_ERROR = 0.3
_CORE_ERROR_MM = 0.8


class TypeEstimate(NamedTuple):
    """A nodule type, and the solid core diameter that is consistent with it."""

    type: NoduleType
    core_mm: float


def classify_nodule_type(
    model: CharacteristicsModel, features: Features, size: Measurement
) -> list[TypeEstimate]:
    """Return the most likely type, followed by one alternative if the type is borderline."""
    score = float(model.texture.score([features])[0])
    estimates = [
        _reconcile_type(
            NODULE_TYPES[int(np.digitize(score + sign * _SCORE_ERROR, model.type_cuts))],
            size,
            sign,
        )
        for sign in (0, 1, -1)
    ]
    return [
        estimates[0],
        *[estimate for estimate in estimates if estimate.type != estimates[0].type][:1],
    ]


def _reconcile_type(predicted: NoduleType, size: Measurement, error_sign: int) -> TypeEstimate:
    diameter_mm, core_mm, faint_core_mm = (
        size.mean_diameter_mm,
        size.solid_core_mm,
        size.faint_core_mm or 0,
    )
    solid, non_solid = TypeEstimate("solid", diameter_mm), TypeEstimate("non_solid", 0.0)
    # Air is not ground glass, so a cavitary nodule is classified by its wall.
    if size.cavity and (
        size.mean_hu > -450 or size.cavity.kind == "cyst" or core_mm >= 0.8 * diameter_mm
    ):
        return solid
    perturbed_core_mm = core_mm + error_sign * _CORE_ERROR_MM if core_mm else 0.0
    # Partial volume gives every solid nodule a rim below the solid threshold.
    rim_mm = diameter_mm - perturbed_core_mm
    if predicted == "solid":
        has_ggo_rim = core_mm and rim_mm > max(4.0, 0.4 * diameter_mm) and size.solid_share < 0.25
        return TypeEstimate("part_solid", core_mm) if has_ggo_rim else solid
    if core_mm and rim_mm < 1.0:
        return solid
    if predicted == "non_solid":
        return (
            TypeEstimate("part_solid", core_mm)
            if perturbed_core_mm >= _SIGNIFICANT_CORE_MM
            else non_solid
        )
    visible_core_mm = core_mm if core_mm >= _MIN_CORE_MM else faint_core_mm
    return (
        TypeEstimate("part_solid", min(visible_core_mm, diameter_mm))
        if visible_core_mm >= _MIN_CORE_MM
        else non_solid
    )
