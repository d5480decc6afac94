"""Statistics and co-occurrence of wavelet bands."""

import itertools

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.features import intensity
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.matrices import TextureRegion
from cadcore.features.roi import FeatureWindow
from cadcore.features.texture import cooccurrence

_HAAR = {"L": np.array([1, 1]) / np.sqrt(2), "H": np.array([-1, 1]) / np.sqrt(2)}
_BANDS = ["".join(band) for band in itertools.product(_HAAR, repeat=3)]
_LEVEL_COUNT = 32


def _compute_wavelet_features(window: FeatureWindow, mask: Array) -> list[float]:
    values: list[float] = []
    for band in _BANDS:
        image = window.hu
        for axis, filter_name in zip((2, 1, 0), band, strict=True):
            image = ndimage.convolve1d(image, _HAAR[filter_name], axis=axis)
        inside = image[mask]
        scaled = (image - inside.min()) * _LEVEL_COUNT / max(np.ptp(inside), 1e-6)
        levels = np.clip(scaled, 0, _LEVEL_COUNT - 1).astype(np.uint8) + 1
        values += intensity.compute_statistics(inside)
        values.extend(
            cooccurrence.compute_cooccurrence_features(TextureRegion(levels, mask).compute_glcm())
        )
    return values


FAMILY = FeatureFamily(
    "wavelet",
    "Intensity statistics and co-occurrence (32 bins) of the eight bands of an undecimated Haar "
    "transform, named along x, y and z.",
    [
        Feature(
            f"wavelet_{band}_{feature.name}",
            f"{feature.description} in wavelet band {band}",
            size_dependent=feature.size_dependent,
        )
        for band in _BANDS
        for feature in intensity.STATISTICS + cooccurrence.FEATURES
    ],
    _compute_wavelet_features,
)
