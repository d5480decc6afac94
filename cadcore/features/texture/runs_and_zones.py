"""Run-length (GLRLM) and size-zone (GLSZM) features, which share sixteen formulas."""

import numpy as np

from cadcore.base_model import Array
from cadcore.features.family import Feature, FeatureFamily
from cadcore.features.intensity import build_texture_region
from cadcore.features.matrices import TextureRegion
from cadcore.features.roi import REGIONS
from cadcore.jit import jit_compile

# The description, then IBSI's tag and identifier for runs and for zones.
_TABLE = (
    ("{small} {kind} emphasis", "sre 22OV", "sze 5QRC"),
    ("{large} {kind} emphasis", "lre W4KF", "lze 48P8"),
    ("low grey level {kind} emphasis", "lgre V3SW", "lgze XMSY"),
    ("high grey level {kind} emphasis", "hgre G3QZ", "hgze 5GN9"),
    ("{small} {kind} low grey level emphasis", "srlge HTZT", "szlge 5RAI"),
    ("{small} {kind} high grey level emphasis", "srhge GD3A", "szhge HW1V"),
    ("{large} {kind} low grey level emphasis", "lrlge IVPO", "lzlge YH51"),
    ("{large} {kind} high grey level emphasis", "lrhge 3KUM", "lzhge J17V"),
    ("grey level non-uniformity", "glnu R5YN", "glnu JNSA"),
    ("normalised grey level non-uniformity", "glnu_norm OVBL", "glnu_norm Y1RO"),
    ("{kind} {size} non-uniformity", "rlnu W92Y", "zsnu 4JP3"),
    ("normalised {kind} {size} non-uniformity", "rlnu_norm IC23", "zsnu_norm VB3A"),
    ("{kind} percentage", "r_perc 9ZK5", "z_perc P30P"),
    ("grey level variance", "gl_var 8CE5", "gl_var BYLV"),
    ("{kind} {size} variance", "rl_var SXLW", "zs_var 3NSA"),
    ("{kind} entropy", "rl_entr HJ9O", "zs_entr GU8N"),
)
_FEATURE_COUNT = len(_TABLE)
_SIZE_DEPENDENT_TAGS = {"glnu", "rlnu", "zsnu", "lze", "lzlge", "lzhge", "zs_var", "zs_entr"}


def _build_features(prefix: str, column: int, **terms: str) -> list[Feature]:
    rows = ((row[0].format(**terms), *row[column].split()) for row in _TABLE)
    return [
        Feature(f"{prefix}_{tag}", description, ibsi, size_dependent=tag in _SIZE_DEPENDENT_TAGS)
        for description, tag, ibsi in rows
    ]


@jit_compile
def _evaluate_formulas(counts: Array, sizes: Array) -> Array:
    """Row `n` of `counts` is grey level `n`, and column `n` is of size `sizes[n]`."""
    total, values = counts.sum(), np.zeros(_FEATURE_COUNT)
    by_level, by_size = np.zeros(len(counts)), np.zeros(len(sizes))
    mean_level, mean_size = 0.0, 0.0
    for level in range(len(counts)):
        for column in range(len(sizes)):
            if counts[level, column]:
                p, high, large = counts[level, column] / total, level**2.0, sizes[column] ** 2.0
                by_level[level] += p
                by_size[column] += p
                mean_level += p * level
                mean_size += p * sizes[column]
                emphases = (
                    1 / large, large, 1 / high, high,
                    1 / (high * large), high / large, large / high, high * large,
                )  # fmt: skip
                for index in range(len(emphases)):
                    values[index] += p * emphases[index]
                values[15] -= p * np.log2(p)
    for level in range(len(counts)):
        values[9] += by_level[level] ** 2
        values[13] += by_level[level] * (level - mean_level) ** 2
    for column in range(len(sizes)):
        values[11] += by_size[column] ** 2
        values[14] += by_size[column] * (sizes[column] - mean_size) ** 2
    values[8], values[10], values[12] = total * values[9], total * values[11], 1 / mean_size
    return values


def compute_run_features(region: TextureRegion) -> Array:
    """Return the values of `RUNS.features` for `region`."""
    runs = region.compute_glrlm()
    return _evaluate_formulas(runs, np.arange(runs.shape[1]))


def compute_zone_features(region: TextureRegion) -> Array:
    """Return the values of `ZONES.features` for `region`."""
    return _evaluate_formulas(*region.compute_glszm())


RUNS = FeatureFamily(
    "run_length",
    "Grey-level run lengths in 3-D, with 13 directions merged.",
    _build_features("rlm", 1, small="short", large="long", kind="run", size="length"),
    lambda window, mask: compute_run_features(window.compute_cached(build_texture_region, mask)),
    REGIONS,
)
ZONES = FeatureFamily(
    "size_zone",
    "Sizes of 26-connected zones of one grey level.",
    _build_features("szm", 2, small="small", large="large", kind="zone", size="size"),
    lambda window, mask: compute_zone_features(window.compute_cached(build_texture_region, mask)),
    REGIONS,
)
