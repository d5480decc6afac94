"""Size and shape features in 3-D."""

import numpy as np
from scipy import ndimage, spatial

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.mesh import Mesh, build_mesh
from cadcore.features.roi import FeatureWindow
from cadcore.imaging.geometry import Grid


def _make_size_feature(name: str, description: str, ibsi: str, unit: str) -> Feature:
    return Feature(name, description, ibsi, unit, size_dependent=True)


IBSI_FEATURES = (
    _make_size_feature("morph_volume", "mesh volume", "RNU0", "mm³"),
    _make_size_feature("morph_vol_approx", "volume", "YEKZ", "mm³"),
    _make_size_feature("morph_area_mesh", "surface area", "C0JK", "mm²"),
    _make_size_feature("morph_av", "surface to volume ratio", "2PR5", "1/mm"),
    _make_size_feature("morph_diam", "longest diameter in 3-D", "L0JK", "mm"),
    _make_size_feature("morph_pca_maj_axis", "major axis", "TDIC", "mm"),
    _make_size_feature("morph_pca_min_axis", "minor axis", "P9VJ", "mm"),
    _make_size_feature("morph_pca_least_axis", "least axis", "7J51", "mm"),
    Feature("morph_sphericity", "sphericity", "QCFX"),
    Feature("morph_comp_2", "compactness", "BQWJ"),
    Feature("morph_pca_elongation", "minor to major axis ratio", "Q3CK"),
    Feature("morph_pca_flatness", "least to major axis ratio", "N17B"),
    Feature("morph_vol_dens_aabb", "share of the bounding box filled", "PBX1"),
    Feature("morph_vol_dens_conv_hull", "solidity", "R3ER"),
    Feature("morph_area_dens_conv_hull", "surface over convex surface", "7T7F"),
)
_OTHER_FEATURES = (
    _make_size_feature("effective_radius", "radius of the sphere of equal volume", "", "mm"),
    _make_size_feature("long_axis", "long axis (RECIST diameter)", "", "mm"),
    _make_size_feature("short_axis", "short axis", "", "mm"),
    Feature("sphere_gap_mean", "mean distance from the sphere of equal volume", "", "mm", True),
    Feature("sphere_gap_sd", "SD of the distance from that sphere", "", "mm", True),
    Feature("sphere_gap_range", "range of the distance from that sphere", "", "mm", True),
    Feature("radial_variation", "variation of the radius"),
    Feature("protrusion", "share of the volume in lobules and spurs"),
)


def compute_ibsi_morphology(mask: Array, spacing: Array) -> tuple[list[float], Mesh]:
    """Return the values of `IBSI_FEATURES` for `mask`, and its mesh."""
    voxels = np.array(np.unravel_index(np.flatnonzero(mask), mask.shape))
    mesh, voxel_count = build_mesh(voxels, spacing), voxels.shape[1]
    volume, area, hull = mesh.volume, mesh.area, mesh.compute_convex_hull()
    offsets = (voxels - voxels.mean(axis=1, keepdims=True)) * spacing[:, None]
    eigenvalues = np.linalg.eigvalsh(offsets @ offsets.T / max(voxel_count - 1, 1))
    least, minor, major = 4 * np.sqrt(np.maximum(eigenvalues, 1e-9))
    compactness = 36 * np.pi * volume**2 / area**3
    box_volume = (hull.max_bound - hull.min_bound).prod()
    return [
        *(volume, voxel_count * spacing.prod(), area, area / volume),
        np.sqrt(spatial.distance.pdist(hull.points[hull.vertices], "sqeuclidean").max()),
        *(major, minor, least, compactness ** (1 / 3), compactness, minor / major, least / major),
        *(volume / box_volume, volume / hull.volume, area / hull.area),
    ], mesh


def _compute_morphology_features(window: FeatureWindow, _: Array) -> list[float]:
    # Uses the whole mask, which for a mass extends beyond the window.
    size = window.size
    step = float(np.clip(size.long_axis_mm / 20, 0.5, 1.0)) * max(1.0, size.long_axis_mm / 40)
    box = window.mask.grid
    shape = (np.ptp(box.compute_corners(), axis=0)[::-1] + 2 * box.spacing) / step
    grid = Grid.from_centre(box.centre, step, tuple(int(n) + 3 for n in shape))
    coverage = window.mask.resample(grid, fill_value=0.0)
    mask = coverage >= min(0.5, coverage.max())
    ibsi_values, mesh = compute_ibsi_morphology(mask, grid.spacing)
    radius = (3 * size.volume_mm3 / (4 * np.pi)) ** (1 / 3)
    radii = np.linalg.norm(mesh.vertices - mesh.vertices.mean(axis=0), axis=1)
    depth = ndimage.distance_transform_edt(mask)
    opening_radius = 0.6 * depth.max()
    opened = ndimage.distance_transform_edt(depth <= opening_radius) <= opening_radius + 0.5
    return [
        *ibsi_values,
        *(radius, size.long_axis_mm, size.short_axis_mm),
        *(np.abs(radii - radius).mean(), radii.std(), np.ptp(radii), radii.std() / radii.mean()),
        1 - opened[mask].mean(),
    ]


FAMILY = FeatureFamily(
    "morphology",
    "Size and shape of the whole outline, from a mesh on an isotropic grid of 0.5 to 1 mm, "
    "and coarser for a mass over 40 mm.",
    IBSI_FEATURES + _OTHER_FEATURES,
    _compute_morphology_features,
)
