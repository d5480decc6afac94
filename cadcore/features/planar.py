"""Size, shape, intensity and texture on the nodule's largest axial slice."""

import itertools

import numpy as np
from scipy import ndimage, spatial
from skimage import feature, filters, measure

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.roi import FeatureWindow
from cadcore.features.texture import cooccurrence
from cadcore.imaging.geometry import Grid, keep_largest_component
from cadcore.segmentation.calipers import extract_contour
from cadcore.segmentation.preprocessing import HU_RANGE

_PIXEL_MM = 0.5
_ANGLES = (0, 45, 90, 135)
_FREQUENCIES = (0.1, 0.2, 0.3)
_SUMMARIES = ("min", "max", "mean", "sd")


def _extract_largest_slice(window: FeatureWindow) -> tuple[Array, Array]:
    """Return the largest slice and its mask, cropped to the bounding box plus 2.5 mm."""
    nodule = window.mask
    index = nodule.voxels.sum(axis=(1, 2)).argmax()
    centre = nodule.grid.to_position((index, *np.argwhere(nodule.voxels[index]).mean(axis=0)))
    grid = Grid.from_centre(centre, _PIXEL_MM, (1, 73, 73))
    coverage = nodule.resample(grid, fill_value=0.0)[0]
    mask = keep_largest_component(coverage >= min(0.5, coverage.max()))
    bounding_box = ndimage.find_objects(mask.view(np.uint8))[0]
    box = tuple(
        slice(max(axis_slice.start - 5, 0), axis_slice.stop + 5) for axis_slice in bounding_box
    )
    return window.native.resample(grid)[0][box], mask[box]


def _compute_shape_features(window: FeatureWindow, _: Array) -> list[float]:
    hu, mask = window.compute_cached(_extract_largest_slice)
    region = measure.regionprops(mask.view(np.uint8), spacing=(_PIXEL_MM, _PIXEL_MM))[0]
    points = extract_contour(ndimage.binary_fill_holes(mask)) * _PIXEL_MM
    perimeter = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    # In 2-D, Qhull's "area" is the perimeter and its "volume" the area.
    hull = spatial.ConvexHull(points)
    radii = np.linalg.norm(points - region.centroid, axis=1)
    inside, background = hu[mask], hu[~mask] if not mask.all() else hu
    return [
        *(region.area, perimeter, hull.area, region.equivalent_diameter_area),
        *(region.axis_major_length, region.axis_minor_length, radii.std()),
        4 * np.pi * region.area / hull.area**2,
        *(1 - hull.area / perimeter, region.eccentricity, region.solidity, region.extent),
        *(
            float(statistic(values))
            for values in (inside, background)
            for statistic in (np.min, np.max, np.mean, np.std)
        ),
        abs(inside.mean() - background.mean()),
    ]


def _compute_texture_features(window: FeatureWindow, _: Array) -> list[float]:
    hu, mask = window.compute_cached(_extract_largest_slice)
    return [
        *_compute_haralick_features(hu, mask),
        *_compute_gabor_features(hu, mask),
        *_compute_markov_features(hu, mask),
    ]


def _compute_haralick_features(hu: Array, mask: Array) -> Array:
    levels = ((hu - HU_RANGE[0]) // 50 + 1).astype(np.uint8) * mask
    counts = feature.graycomatrix(levels, range(1, 6), np.radians(_ANGLES), 28, symmetric=True)
    by_direction = np.moveaxis(counts[1:, 1:].sum(axis=2), -1, 0).astype(np.int64, order="C")
    return np.asarray(
        np.fmin.reduce([cooccurrence.compute_cooccurrence_features(m) for m in by_direction])
    )


def _compute_gabor_features(hu: Array, mask: Array) -> list[float]:
    values = []
    for angle, frequency in itertools.product(_ANGLES, _FREQUENCIES):
        kernel = filters.gabor_kernel(frequency, np.radians(angle), sigma_x=2, sigma_y=2, n_stds=2)
        response = np.abs(ndimage.convolve(hu.astype(float), kernel - kernel.mean()))[mask]
        values += [response.mean(), response.std()]
    return values


def _compute_markov_features(hu: Array, mask: Array) -> list[float]:
    """Fit a Gaussian Markov field: regress each pixel on its four pairs of opposite neighbours."""
    dilated = ndimage.binary_dilation(mask, iterations=2)
    centred = hu.astype(float) - hu[dilated].mean()
    shifts = ((0, 2), (2, 2), (2, 0), (2, -2))
    pairs = np.transpose(
        [sum(np.roll(centred, sign * np.array(s), (0, 1)) for sign in (1, -1)) for s in shifts],
        (1, 2, 0),
    )[dilated]
    weights = np.linalg.lstsq(pairs, centred[dilated], rcond=1e-4)[0]
    return [*weights, (centred[dilated] - pairs @ weights).var()]


def _make_size_feature(name: str, description: str, unit: str = "mm") -> Feature:
    return Feature(f"slice_{name}", description, "", unit, size_dependent=True)


SHAPE = FeatureFamily(
    "planar_shape",
    "Size, shape and attenuation on the largest axial slice, at 0.5 mm. The background is the "
    "bounding box and 2.5 mm around it.",
    (
        _make_size_feature("area", "largest cross-section", "mm²"),
        _make_size_feature("perimeter", "perimeter"),
        _make_size_feature("convex_perimeter", "convex perimeter"),
        _make_size_feature("diameter", "diameter of the circle of equal area"),
        _make_size_feature("major_axis", "major axis in the slice"),
        _make_size_feature("minor_axis", "minor axis in the slice"),
        Feature("slice_radial_sd", "SD of the radius in the slice", "", "mm", True),
        Feature("slice_circularity", "circularity"),
        Feature("slice_roughness", "roughness of the outline"),
        Feature("slice_eccentricity", "eccentricity"),
        Feature("slice_solidity", "solidity in the slice"),
        Feature("slice_extent", "share of the bounding rectangle filled"),
        *(
            Feature(f"slice_{region}_{statistic}", f"{region} {statistic} in the slice", "", "HU")
            for region in ("nodule", "background")
            for statistic in _SUMMARIES
        ),
        Feature("slice_contrast", "contrast with the background", "", "HU"),
    ),
    _compute_shape_features,
)
TEXTURE = FeatureFamily(
    "planar_texture",
    "On the same slice: Haralick features (distances 1 to 5 merged, the least of four directions), "
    "Gabor responses (four angles, three frequencies a pixel) and a Gaussian Markov field.",
    (
        *(
            Feature(f"slice_{f.name}", f"{f.description} in the slice")
            for f in cooccurrence.FEATURES
        ),
        *(
            Feature(
                f"gabor_{angle}_{round(10 * frequency)}_{statistic}", f"Gabor response at {angle}°"
            )
            for angle, frequency, statistic in itertools.product(
                _ANGLES, _FREQUENCIES, ("mean", "sd")
            )
        ),
        *(Feature(f"markov_{angle}", f"Markov weight at {angle}°") for angle in _ANGLES),
        Feature("markov_variance", "Markov residual variance", unit="HU²"),
    ),
    _compute_texture_features,
)
