"""Compares two volumes as scans that are one year apart."""

from datetime import datetime

from cadcore.analysis.cache import StageCache
from cadcore.analysis.scan import Scan
from cadcore.api import analyze_prepared_scan
from cadcore.findings import Acquisition
from cadcore.imaging.geometry import as_point
from cadcore.models import load_models
from cadcore.seeds import PointSeed
from tests.support.caching import hash_array, hash_grid, segment_chest_cached

PRIOR_YEAR, CURRENT_YEAR = 2020, 2021
# Its keys are hashes of the pixels, so tests of the same pair share one registration.
STAGE_CACHE = StageCache()


def segment_with_fissures_of(volume, anatomy):
    """Segment `volume`, but reuse the fissures in `anatomy`, which is of the same lungs."""
    return segment_chest_cached(volume, False).replace(fissures=anatomy.fissures)


def make_scan(volume, year, seeds=(), kernel="", anatomy=None):
    """As in the node, fissures are traced only on the current scan."""
    slice_mm = volume.grid.spacing[0]
    return Scan(
        str(year),
        datetime(year, 1, 1),
        repr((hash_array(volume.voxels), hash_grid(volume.grid))),
        anatomy or segment_chest_cached(volume, year == CURRENT_YEAR),
        [volume],
        load_models(),
        seeds=[PointSeed(position=as_point(seed)) for seed in seeds],
        cache=STAGE_CACHE,
        acquisition=Acquisition(kernel=kernel, slice_mm=slice_mm, interval_mm=slice_mm),
    )


def compare_scans(prior, current):
    return analyze_prepared_scan(current, [prior])
