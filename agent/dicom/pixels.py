"""Decodes the pixel data of a stack to Hounsfield units."""

import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydicom.pixels import pixel_array  # type: ignore[attr-defined]

from agent.dicom.encoding.codec import get_decoding_plugin
from agent.dicom.header import read_dataset
from agent.dicom.lenient_parsing import lenient_parsing
from agent.dicom.stack import SliceRef, Stack
from agent.runtime.atomic_files import prefetch_file, write_cache_file
from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.parallel import map_parallel

# Consecutive slices that one thread decodes.
_SLICES_PER_TASK = 8
# Slices to prefetch before the worker checks for a job of higher priority.
_PREFETCH_BATCH_SIZE = 32


def _get_cache_name(slice_ref: SliceRef) -> str:
    """Return the name of the cache file. In the file store, a file's name includes its checksum."""
    return f"{slice_ref.header.path.stem}-{slice_ref.frame}.hu"


def _compute_checksum(hu: Array) -> bytes:
    return zlib.crc32(hu.data).to_bytes(4)


class _SliceDecoder:
    """Decodes slices. With a `cache_directory`, processes share each decoded compressed slice."""

    def __init__(self, cache_directory: Path | None) -> None:
        self._cache_directory = cache_directory
        # The frames of a multi-frame object are read consecutively.
        self._dataset = lru_cache(maxsize=1)(lambda path: read_dataset(path.read_bytes()))

    def read(self, slice_ref: SliceRef, out: Array) -> None:
        """Write the slice's Hounsfield units into the int16 array `out`."""
        if self._cache_directory is None or slice_ref.header.series.native_format:
            self._decode_slice(slice_ref, out)
            return
        cache_path = self._cache_directory / _get_cache_name(slice_ref)
        # Cache files are not synced, so a power failure may corrupt them.
        with suppress(OSError), cache_path.open("rb", buffering=0) as file:
            if file.readinto(out.data) == out.nbytes and file.read() == _compute_checksum(out):
                return
        self._decode_slice(slice_ref, out)
        with suppress(OSError):
            write_cache_file(cache_path, out.data, _compute_checksum(out))

    def _decode_slice(self, slice_ref: SliceRef, out: Array) -> None:
        header, plane = slice_ref.header, slice_ref.plane
        try:
            stored = self._read_stored_values(slice_ref, out)
        except OSError:
            raise
        except Exception as error:  # Each codec raises its own exception types.
            raise InputError(
                f"the pixel data of {header.path.name} cannot be decoded ({type(error).__name__})"
            ) from None
        is_integer_rescale = (
            stored.dtype == np.int16 and plane.slope == 1 and plane.intercept.is_integer()
        )
        if is_integer_rescale and abs(plane.intercept) <= 4096:
            # Padding far below air must not wrap around.
            np.clip(stored, -28000, 28000, out=out)
            out += int(plane.intercept)
        else:
            out[:] = np.clip(np.rint(stored * plane.slope + plane.intercept), -32768, 32767)

    def _read_stored_values(self, slice_ref: SliceRef, out: Array) -> Array:
        header = slice_ref.header
        if header.series.native_format is None:
            dataset = self._dataset(header.path)
            frame = pixel_array(
                dataset, index=slice_ref.frame, decoding_plugin=get_decoding_plugin(dataset)
            )
            return np.asarray(frame).reshape(out.shape)

        bits, signed = header.series.native_format
        with header.path.open("rb", buffering=0) as file:
            file.seek(header.pixel_offset + slice_ref.frame * out.nbytes)
            if file.readinto(out.data) != out.nbytes:
                raise EOFError
        if bits < 16 and signed:
            out <<= 16 - bits
            out >>= 16 - bits
        elif bits < 16:
            out &= (1 << bits) - 1
        return out if signed or bits < 16 or out.min() >= 0 else out.view(np.uint16)


class _LazyVoxelArray:
    """An array that decodes a slice when it is first indexed, so a late seed reads few files."""

    def __init__(self, stack: Stack, decoder: _SliceDecoder) -> None:
        self._stack, self._decoder = stack, decoder
        # Pages that are never written take no memory.
        self._voxels = np.empty(stack.grid.shape, np.int16)
        self._is_decoded = np.zeros(len(stack.slices), bool)
        self._lock = threading.Lock()

    def __getitem__(self, key: Any) -> Any:
        requested = np.atleast_1d(
            np.arange(len(self._is_decoded))[key[0] if isinstance(key, tuple) else key]
        )
        with self._lock, lenient_parsing:
            missing = requested[~self._is_decoded[requested]].tolist()
            map_parallel(
                self._decode_slices,
                [
                    missing[start : start + _SLICES_PER_TASK]
                    for start in range(0, len(missing), _SLICES_PER_TASK)
                ],
            )
        return self._voxels[key]

    def _decode_slices(self, indices: list[int]) -> None:
        for index in indices:
            self._decoder.read(self._stack.slices[index], self._voxels[index])
            self._is_decoded[index] = True


def prefetch_slices(slices: Sequence[SliceRef], cache_directory: Path) -> bool:
    """Decode the next batch of compressed `slices` into `cache_directory`; return whether more remain.

    Decoding errors are suppressed here, and raised by the analysis.
    """
    # The receiver has evicted the files from the page cache.
    for path in {
        slice_ref.header.path for slice_ref in slices if slice_ref.header.series.native_format
    }:
        prefetch_file(path)
    cached_names = {path.name for path in cache_directory.glob("*.hu")}
    remaining = [
        slice_ref
        for slice_ref in slices
        if not slice_ref.header.series.native_format
        and _get_cache_name(slice_ref) not in cached_names
    ]
    decoder = _SliceDecoder(cache_directory)

    def cache_slice(slice_ref: SliceRef) -> bool:
        series = slice_ref.header.series
        with suppress(InputError, OSError):
            decoder.read(slice_ref, np.empty((series.rows, series.columns), np.int16))
        return (cache_directory / _get_cache_name(slice_ref)).exists()

    return (
        any(map_parallel(cache_slice, remaining[:_PREFETCH_BATCH_SIZE]))
        and len(remaining) > _PREFETCH_BATCH_SIZE
    )


def open_volume(stack: Stack, cache_directory: Path | None = None) -> Volume:
    """Return a lazily decoded volume to crop and index. For arithmetic on all of it, take `voxels[:]`."""
    return Volume(cast(Array, _LazyVoxelArray(stack, _SliceDecoder(cache_directory))), stack.grid)
