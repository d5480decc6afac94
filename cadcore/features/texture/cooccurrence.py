"""Grey-level co-occurrence matrix (GLCM) features."""

import numpy as np

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.intensity import build_texture_region, compute_entropy
from cadcore.features.roi import REGIONS
from cadcore.jit import jit_compile

FEATURES = (
    Feature("cm_joint_max", "joint maximum", "GYBY"),
    Feature("cm_joint_avg", "joint average", "60VM"),
    Feature("cm_joint_var", "joint variance", "UR99"),
    Feature("cm_joint_entr", "joint entropy", "TU9B"),
    Feature("cm_diff_avg", "difference average", "TF7R"),
    Feature("cm_diff_var", "difference variance", "D3YU"),
    Feature("cm_diff_entr", "difference entropy", "NTRS"),
    Feature("cm_sum_avg", "sum average", "ZGXS"),
    Feature("cm_sum_entr", "sum entropy", "P6QZ"),
    Feature("cm_energy", "angular second moment", "8ZQL"),
    Feature("cm_contrast", "contrast", "ACUI"),
    Feature("cm_inv_diff", "inverse difference", "IB1Z"),
    Feature("cm_inv_diff_norm", "normalised inverse difference", "NDRX"),
    Feature("cm_inv_diff_mom", "inverse difference moment", "WF0Z"),
    Feature("cm_inv_diff_mom_norm", "normalised inverse difference moment", "1QCO"),
    Feature("cm_inv_var", "inverse variance", "E8JP"),
    Feature("cm_corr", "correlation", "NI2N"),
    Feature("cm_auto_corr", "autocorrelation", "QWB0"),
    Feature("cm_clust_tend", "cluster tendency", "DG8W"),
    Feature("cm_clust_shade", "cluster shade", "7NFM"),
    Feature("cm_clust_prom", "cluster prominence", "AE86"),
    Feature("cm_info_corr1", "information correlation 1", "R8DG"),
    Feature("cm_info_corr2", "information correlation 2", "JN9H"),
)
_FEATURE_COUNT = len(FEATURES)


@jit_compile
def compute_cooccurrence_features(counts: Array) -> Array:
    """Return the values of `FEATURES` for the symmetric matrix `counts`, whose first row is level 1."""
    levels, total = len(counts), counts.sum()
    if not total:
        return np.full(_FEATURE_COUNT, np.nan)
    by_level, by_difference, by_sum = np.zeros(levels), np.zeros(levels), np.zeros(2 * levels)
    joint_max, mean, joint_entropy, energy, autocorrelation = 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(levels):
        for j in range(levels):
            if counts[i, j]:
                p = counts[i, j] / total
                by_level[i] += p
                by_difference[abs(i - j)] += p
                by_sum[i + j] += p
                joint_max = max(joint_max, p)
                mean += p * (i + 1)
                joint_entropy -= p * np.log2(p)
                energy += p * p
                autocorrelation += p * (i + 1) * (j + 1)

    variance, difference, contrast, inverse_variance = 0.0, 0.0, 0.0, 0.0
    inverse, inverse_normed, moment, moment_normed = 0.0, 0.0, 0.0, 0.0
    for k in range(levels):
        p = by_difference[k]
        variance += by_level[k] * (k + 1 - mean) ** 2
        difference += p * k
        contrast += p * k**2
        inverse += p / (1 + k)
        inverse_normed += p / (1 + k / levels)
        moment += p / (1 + k**2)
        moment_normed += p / (1 + (k / levels) ** 2)
        inverse_variance += p / k**2 if k else 0.0

    tendency, shade, prominence = 0.0, 0.0, 0.0
    for k in range(2 * levels):
        tendency += by_sum[k] * (k + 2 - 2 * mean) ** 2
        shade += by_sum[k] * (k + 2 - 2 * mean) ** 3
        prominence += by_sum[k] * (k + 2 - 2 * mean) ** 4

    marginal_entropy = compute_entropy(by_level)
    return np.array((
        joint_max, mean, variance, joint_entropy,
        difference, contrast - difference**2, compute_entropy(by_difference),
        2 * mean, compute_entropy(by_sum), energy, contrast,
        inverse, inverse_normed, moment, moment_normed, inverse_variance,
        (autocorrelation - mean**2) / variance if variance > 1e-12 else 1.0,
        autocorrelation, tendency, shade, prominence,
        (joint_entropy - 2 * marginal_entropy) / marginal_entropy if marginal_entropy > 1e-12 else 0.0,
        np.sqrt(max(0.0, 1 - np.exp(-2 * (2 * marginal_entropy - joint_entropy)))),
    ))  # fmt: skip


FAMILY = FeatureFamily(
    "cooccurrence",
    "Grey-level co-occurrence in 3-D, at one voxel's distance, with 13 directions merged.",
    FEATURES,
    lambda window, mask: compute_cooccurrence_features(
        window.compute_cached(build_texture_region, mask).compute_glcm()
    ),
    REGIONS,
)
