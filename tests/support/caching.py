"""Caches that all processes of one test run share. Their keys are contents, never UIDs."""

import fcntl
import hashlib
import os
import pickle
import weakref
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnxruntime
from sqlalchemy import create_engine
from sqlalchemy.util import LRUCache

from agent.db import database
from agent.pipeline.analysis.loading import anatomy_cache, study_loader
from cadcore.analysis import nodule_measurement
from cadcore.analysis.cache import StageCache, get_code_version
from cadcore.analysis.scan import Scan
from cadcore.anatomy.chest_anatomy import segment_chest
from cadcore.features.catalogue import compute_features
from cadcore.imaging.geometry import Volume

CACHE_VARIABLE = "PERINODE_TEST_CACHE"


def get_cache_path(*key):
    """Return the cache file for `key` and the current source of `cadcore`."""
    digest = hashlib.sha256(repr((get_code_version(), key)).encode()).hexdigest()
    return Path(os.environ[CACHE_VARIABLE], digest)


def memoize_on_disk(compute, *key):
    """Return a copy of what `compute` returned for `key`. One process computes it, and others wait."""
    if CACHE_VARIABLE not in os.environ:
        return compute()
    path = get_cache_path(*key)
    if not path.exists():
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                path.with_suffix(".part").write_bytes(pickle.dumps(compute()))
                path.with_suffix(".part").replace(path)
    return pickle.loads(path.read_bytes())


def hash_array(array):
    return hashlib.sha256(np.ascontiguousarray(array)).digest(), array.dtype, array.shape


def hash_grid(grid):
    return hash_array(grid.origin), hash_array(grid.steps), tuple(grid.shape)


def segment_chest_cached(scan, *options):
    """Call `segment_chest`, memoized by the voxels and the grid of `scan`."""
    voxels = np.ascontiguousarray(scan.voxels[:])
    return memoize_on_disk(
        lambda: segment_chest(Volume(voxels, scan.grid), *options),
        *("chest anatomy", all(options), hash_array(voxels), hash_grid(scan.grid)),
    )


class CachingInferenceSession(onnxruntime.InferenceSession):
    """An ONNX session whose outputs are memoized by its weights and its inputs."""

    def __init__(self, weights, *options, **keywords):
        super().__init__(weights, *options, **keywords)
        self._weights_digest = hashlib.sha256(weights).digest()

    def run(self, outputs, feed):
        inputs = {name: hash_array(array) for name, array in feed.items()}
        compute = partial(super().run, outputs, feed)
        return memoize_on_disk(compute, self._weights_digest, outputs, inputs)


@dataclass(frozen=True)
class SharedStageCache(StageCache):
    """The product's cache, whose misses go to the run's cache before they are computed."""

    def get_or_compute(self, kind, compute, *inputs):
        def load_or_compute():
            scans = SharedCacheScan.by_fingerprint
            key = [
                scans[part].content_key if isinstance(part, str) and part in scans else part
                for part in inputs
            ]
            return memoize_on_disk(compute, kind.__name__, key)

        return super().get_or_compute(kind, load_or_compute, *inputs)


class SharedCacheScan(Scan):
    """A scan that shares its stage results with every scan of the same pixels."""

    by_fingerprint = weakref.WeakValueDictionary()

    def __post_init__(self):
        super().__post_init__()
        self.by_fingerprint[self.fingerprint] = self
        self.cache = SharedStageCache(self.cache.entries)

    @cached_property
    def content_key(self):
        """The downsampled voxels stand for the pixels, so that no slice is read for the key."""
        grids = [hash_grid(volume.grid) for volume in self.pixels]
        return (
            hash_array(self.anatomy.coarse.voxels),
            grids,
            self.is_complete,
            bool(self.anatomy.fissures),
        )


class SharedStatementCache(LRUCache):
    """SQLAlchemy's compiled statements, by the dialect's name instead of by each engine's dialect."""

    def get(self, key, default=None):
        return super().get((key[0].name, *key[1:]), default)

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


def compute_features_cached(window, names):
    """Call `compute_features`, memoized by the contents of `window`."""
    names = list(names)
    key = hashlib.sha256(pickle.dumps(window)).digest()
    return memoize_on_disk(lambda: compute_features(window, names), "features", key, names)


def install_shared_caches(patch):
    """Replace the product's expensive functions with memoized ones, through the monkeypatch `patch`."""
    options = {"compiled_cache": SharedStatementCache(2000)}
    patch.setattr(database, "create_engine", partial(create_engine, execution_options=options))
    patch.setattr(nodule_measurement, "compute_features", compute_features_cached)
    patch.setattr(anatomy_cache, "segment_chest", segment_chest_cached)
    patch.setattr(study_loader, "Scan", SharedCacheScan)
    patch.setattr(onnxruntime, "InferenceSession", CachingInferenceSession)
