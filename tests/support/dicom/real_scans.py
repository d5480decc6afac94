"""The real series in the shared data as volumes, each decoded once in a test run."""

import csv
import hashlib
from contextlib import contextmanager
from functools import cache, partial

import pytest
from pydicom.pixels import pixel_array

from agent.cohorts.images import load_image
from agent.dicom import pixels
from cadcore.imaging.geometry import Volume
from tests.support.caching import memoize_on_disk, segment_chest_cached


@contextmanager
def cache_decoded_frames():
    """Meanwhile, the product decodes each compressed frame once in a test run."""

    def decode_frame(dataset, **options):
        key = hashlib.sha256(dataset.PixelData).digest(), options
        return memoize_on_disk(partial(pixel_array, dataset, **options), "decoded frame", key)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "pixel_array", decode_frame)
        yield


@cache
def load_real_scan(data, name):
    """Return the volume of `LIDC-IDRI-{name}`, which must not be modified, and its anatomy."""
    scan = load_image(data / "series" / f"LIDC-IDRI-{name}")
    with cache_decoded_frames():
        scan = Volume(scan.voxels[:], scan.grid)
    return scan, segment_chest_cached(scan)


def read_consensus_nodules(data, name):
    """Return the readers' volume in mm3 by position, for the nodules of 3 or more readers."""
    with (data / "series" / "nodules.csv").open(newline="") as table:
        return {
            tuple(float(row[axis]) for axis in "xyz"): float(row["reader_volume_mm3"])
            for row in csv.DictReader(table)
            if row["image"] == f"LIDC-IDRI-{name}" and int(row["n_readers"]) >= 3
        }
