"""Neighbourhood grey-tone difference matrix (NGTDM) features."""

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.intensity import build_texture_region
from cadcore.features.matrices import TextureRegion
from cadcore.features.roi import REGIONS
from cadcore.jit import jit_compile

FEATURES = (
    Feature("ngt_coarseness", "coarseness", "QCDE", size_dependent=True),
    Feature("ngt_contrast", "grey-tone contrast", "65HE"),
    Feature("ngt_busyness", "busyness", "NQ30", size_dependent=True),
    Feature("ngt_complexity", "complexity", "HDEZ"),
    Feature("ngt_strength", "strength", "1X9X", size_dependent=True),
)
# IBSI's value for a region of one grey level.
_FLAT_COARSENESS = 1e6


def compute_grey_tone_features(region: TextureRegion) -> tuple[float, ...]:
    """Return the values of `FEATURES` for `region`."""
    return _evaluate_formulas(*region.compute_ngtdm())


@jit_compile
def _evaluate_formulas(counts: Array, s: Array) -> tuple[float, ...]:
    total, difference, levels = counts.sum(), s.sum(), 0
    weighted, contrast, imbalance, complexity, strength = 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(counts.size):
        levels += counts[i] > 0
        for j in range(counts.size if counts[i] else 0):
            if counts[j]:
                p_i, p_j, gap = counts[i] / total, counts[j] / total, abs(i - j)
                if i == j:
                    weighted += p_i * s[i]
                contrast += p_i * p_j * gap**2
                imbalance += abs(i * counts[i] - j * counts[j]) / total
                complexity += gap * (p_i * s[i] + p_j * s[j]) / (p_i + p_j)
                strength += (p_i + p_j) * gap**2
    if levels < 2 or not difference:
        return _FLAT_COARSENESS, 0.0, 0.0, 0.0, 0.0
    return (
        1 / weighted,
        contrast / (levels * (levels - 1)) * difference / total,
        weighted / imbalance if imbalance else 0.0,
        complexity / total,
        strength / difference,
    )


FAMILY = FeatureFamily(
    "grey_tone",
    "Differences between each voxel and the mean of its 26 neighbours.",
    FEATURES,
    lambda window, mask: compute_grey_tone_features(
        window.compute_cached(build_texture_region, mask)
    ),
    REGIONS,
)
