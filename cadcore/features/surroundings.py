"""Features of the nodule's interface with the lung: 3-D margin, vessels and density profile."""

import numpy as np
from scipy import ndimage

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.roi import SHELL_REGIONS, FeatureWindow
from cadcore.imaging.geometry import IN_PLANE_STRUCTURE
from cadcore.segmentation.preprocessing import HU_RANGE

_SATURATED_HU = HU_RANGE[1] - 20
_LAYERS_MM = (-3, -2, -1, 1, 2, 3, 4)

FEATURES = (
    Feature("margin_gradient", "steepness of the margin", unit="HU/mm"),
    Feature("margin_second_gradient", "second gradient in the margin", unit="HU/mm²"),
    Feature("margin_radial_index", "how evenly the margin faces outward"),
    Feature("density_change", "relative fall in density from nodule to lung"),
    Feature("pleural_contact", "share of the surface on the pleura"),
    Feature("vessel_count", "vessels that reach the nodule", "", "", True),
    Feature("vessel_share", "share of the surface that vessels meet"),
    Feature("vessel_reach", "attached vessels and spicules, by volume", "", "mm³", True),
    *(
        Feature(f"convergence_{shell}", f"convergence of {shell} lung markings")
        for shell in SHELL_REGIONS
    ),
    *(
        Feature(f"layer_{'in' if mm < 0 else 'out'}_{abs(mm)}", f"density {mm:+} mm from the edge")
        for mm in _LAYERS_MM
    ),
    Feature("calcium_share", "calcified share"),
    Feature("calcium_centre", "calcified share of the centre"),
    Feature("dense_share", "share above 120 HU"),
    Feature("peak_hu", "peak attenuation", unit="HU"),
    Feature("centre_hu", "attenuation of the centre", unit="HU"),
    Feature("centre_sd", "unevenness of the centre", unit="HU"),
    Feature("best_slice_hu", "attenuation in the densest slice", unit="HU"),
    Feature("solid_share", "solid share"),
    Feature("solid_core_ratio", "solid core over diameter"),
    Feature("glass_share", "ground-glass share of the centre"),
    Feature("slices_spanned", "diameter in slices", size_dependent=True),
)


def _compute_mean(values: Array) -> float:
    return float(values.mean()) if values.size else np.nan


def _compute_surroundings_features(window: FeatureWindow, nodule: Array) -> list[float]:
    hu, distance, lung, size = window.hu, window.distance, window.lung, window.size
    gradient = np.array(np.gradient(ndimage.gaussian_filter(hu, 0.6)))
    steepness = np.linalg.norm(gradient, axis=0)
    outward = np.indices(hu.shape) - (np.array(hu.shape)[:, None, None, None] - 1) / 2
    outward /= np.maximum(np.linalg.norm(outward, axis=0), 1)
    radial = (gradient * outward).sum(axis=0)
    margin = (np.abs(distance) < 1.5) & (nodule | lung)
    surrounding_hu = hu[lung & (distance > 2) & (distance <= 8)]
    background = float(np.median(surrounding_hu)) if surrounding_hu.size else np.nan
    shells = [
        lung & (distance > low + 1) & (distance <= high) for low, high in SHELL_REGIONS.values()
    ]
    return [
        _compute_mean(steepness[margin]),
        _compute_mean(np.linalg.norm(np.gradient(steepness), axis=0)[margin]),
        _compute_mean(-radial[margin]) / (_compute_mean(steepness[margin]) + 1),
        (hu[nodule].mean() - background) / (hu[nodule].mean() - HU_RANGE[0] + 1),
        size.pleural_contact,
        *_compute_vessel_features(window, background),
        # Markings that run towards the nodule have gradients across the radius.
        *(
            1 - _compute_mean(radial[shell] ** 2) / (_compute_mean(steepness[shell] ** 2) + 1)
            for shell in shells
        ),
        *(_measure_layer_hu(window, mm) - background for mm in _LAYERS_MM),
        *_compute_density_features(window),
        size.mean_diameter_mm / size.slice_mm,
    ]


def _measure_layer_hu(window: FeatureWindow, mm: int) -> float:
    depth = max(mm, np.ceil(window.distance.min()))
    layer = (np.abs(window.distance - depth) < 0.75) & (window.nodule | window.lung)
    return _compute_mean(window.hu[layer])


def _compute_vessel_features(window: FeatureWindow, background: float) -> list[float]:
    shell = window.lung & (window.distance > 1.5) & (window.distance <= 8)
    collar = shell & (window.distance <= 3)
    labels, _ = ndimage.label(shell & (window.hu > background + 200), np.ones((3, 3, 3)))
    sizes = np.bincount(labels.ravel())
    attached = [label for label in np.unique(labels[collar]) if label and sizes[label] >= 4]
    return [len(attached), _compute_mean(np.isin(labels[collar], attached)), sizes[attached].sum()]


def _compute_density_features(window: FeatureWindow) -> list[float]:
    """Use the scan's own voxels, because resampling would blur away a small calcification."""
    crop = window.native.crop_around(window.mask.grid.compute_corners(), 1.0)
    hu, mask, size = crop.voxels, window.mask.resample_mask(crop.grid), window.size
    if not mask.any():
        return [np.nan] * 10
    centre = ndimage.binary_erosion(mask, IN_PLANE_STRUCTURE)
    centre = centre if centre.any() else mask
    areas = centre.sum(axis=(1, 2))
    large_slices = areas >= 0.5 * areas.max()
    return [
        *((hu[mask] >= _SATURATED_HU).mean(), (hu[centre] >= _SATURATED_HU).mean()),
        *((hu[mask] > 120).mean(), hu[mask].max(), np.median(hu[centre]), hu[centre].std()),
        ((hu * centre).sum(axis=(1, 2))[large_slices] / areas[large_slices]).max(),
        *(size.solid_fraction, size.solid_core_mm / size.mean_diameter_mm),
        (hu[large_slices][centre[large_slices]] < -350).mean(),
    ]


FAMILY = FeatureFamily(
    "surroundings",
    "The margin's gradients, vessels (lung voxels 200 HU above the median that join the nodule), "
    "density by distance from the edge relative to the lung, and calcium and solid shares.",
    FEATURES,
    _compute_surroundings_features,
)
