"""Border features, sampled along 360 rays from the centroid in its axial slice."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.roi import FeatureWindow
from cadcore.imaging.geometry import Volume
from cadcore.segmentation.chest_wall import TISSUE_HU

_STEP_MM = 0.25
_RADII = np.arange(0, 18, _STEP_MM)
_ANGLES = np.radians(np.arange(360))
_RAYS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES], -1)[:, None] * _RADII[:, None]
_OFFSETS = np.arange(-12, 17)

FEATURES = (
    Feature("border_width_mean", "border width", unit="mm"),
    Feature("border_width_sd", "variation in border width", unit="mm"),
    Feature("border_slope_mean", "border steepness", unit="HU/mm"),
    Feature("border_slope_sd", "variation in border steepness", unit="HU/mm"),
    Feature("border_slope_p10", "steepness of the faintest border", unit="HU/mm"),
    Feature("border_drop_mean", "fall in attenuation across the border", unit="HU"),
    Feature("border_drop_sd", "variation in that fall", unit="HU"),
    Feature("border_waviness", "waviness of the border", unit="mm"),
    Feature("border_streaks", "streaks just outside the border", unit="HU"),
    Feature("border_halo", "haze just outside the border", unit="HU"),
)


def _sample_rays(volume: Volume, centre: Array, mode: str) -> Array:
    index = np.moveaxis(volume.grid.to_index(centre + _RAYS), -1, 0)
    return np.asarray(ndimage.map_coordinates(volume.voxels, index, float, order=1, mode=mode))


def _compute_border_features(window: FeatureWindow, _: Array) -> list[float]:
    centre = window.grid.centre
    hu = _sample_rays(window.native, centre, "nearest")
    inside = _sample_rays(window.mask, centre, "grid-constant") >= 0.5
    # The outermost crossing, which tolerates a centroid in a cavity or outside a crescent.
    edge = len(_RADII) - 1 - inside[:, ::-1].argmax(axis=1)
    profiles = np.take_along_axis(hu, np.clip(edge[:, None] + _OFFSETS, 0, len(_RADII) - 1), 1)
    outside = profiles[:, _OFFSETS >= 6]
    ends_in_lung = inside.any(axis=1) & (outside.min(axis=1) < TISSUE_HU)
    if ends_in_lung.sum() < 10:
        return [np.nan] * len(FEATURES)
    streaks = outside.mean(axis=1) - ndimage.median_filter(outside.mean(axis=1), 45, mode="wrap")
    deviations = (edge - ndimage.gaussian_filter1d(edge.astype(float), 20, mode="wrap")) * _STEP_MM
    profiles, outside = profiles[ends_in_lung], outside[ends_in_lung]
    drop = np.maximum(profiles[:, _OFFSETS <= 0].max(axis=1) - outside.min(axis=1), 1)
    slope = np.maximum(-np.diff(profiles, axis=1).min(axis=1) / _STEP_MM, 1)
    width = np.minimum(drop / slope, 10)
    return [
        *(width.mean(), width.std(), slope.mean(), slope.std(), np.percentile(slope, 10)),
        *(
            drop.mean(),
            drop.std(),
            deviations[ends_in_lung].std(),
            np.abs(streaks[ends_in_lung]).mean(),
        ),
        np.median(outside[:, 0] - outside[:, -1]),
    ]


FAMILY = FeatureFamily(
    "border",
    "Rubber band straightening. Each ray that ends in lung is read from 3 mm inside its last exit "
    "to 4 mm outside. Slope is the steepest fall; width is the whole fall over that slope.",
    FEATURES,
    _compute_border_features,
)
