"""Measurement of a scan's sharpness and noise, and the blur that matches reconstruction kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import ndimage, special

from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Volume

_STEP_MM = 0.1
_PROFILE_OFFSETS_MM = np.arange(-45, 46) * _STEP_MM
_BLURS_MM = np.arange(0, 16) / 10
# The maximum edge slope of a general-purpose kernel, as a fraction of the edge height per mm.
_STANDARD_STEEPNESS = 0.58
_STANDARD_NOISE_HU = 35
_MIN_BLUR_MM = 0.3
_MIN_EDGE_COUNT = 20


class Sharpness(FrozenModel):
    """The edge spread function and the noise of a scan, measured from its voxels."""

    # The edge profile from lung (0) to chest wall (1). None if the scan has too little flat pleura.
    edge: Array | None = None
    # The standard deviation in the blood pool after each blur in `_BLURS_MM`.
    noise_hu: Array | None = None

    def compute_steepness(self, blur_mm: float = 0.0) -> float:
        """Return the maximum edge slope per mm after a blur of `blur_mm`, or 0 if it is unknown."""
        if self.edge is None:
            return 0.0
        edge = ndimage.gaussian_filter1d(self.edge, blur_mm / _STEP_MM + 1e-3, mode="nearest")
        return float((edge[14:] - edge[:-14]).max() / (14 * _STEP_MM))

    @property
    def is_sharp(self) -> bool:
        """Whether the kernel is sharper than a general-purpose one."""
        return self.compute_steepness() > 1.08 * _STANDARD_STEEPNESS

    def find_blur_for_steepness(self, steepness: float) -> float:
        """Return the smallest blur in mm that reduces the edge slope to `steepness`."""
        sufficient_blurs = (
            blur for blur in _BLURS_MM if self.compute_steepness(blur) <= 1.02 * steepness
        )
        return float(next(sufficient_blurs, _BLURS_MM[-1]))

    def find_blur_for_noise(self) -> float:
        """Return the smallest blur, up to 0.8 mm, that reduces the noise to `_STANDARD_NOISE_HU`."""
        noisy_count = (
            0 if self.noise_hu is None else int((self.noise_hu > _STANDARD_NOISE_HU).sum())
        )
        return float(_BLURS_MM[min(noisy_count, 8)])


def compute_matching_blurs(scans: Sequence[Sharpness]) -> list[float]:
    """Return a blur in mm for each of `scans` that matches the softest, and leaves none sharp or noisy."""
    steepnesses = [
        scan.compute_steepness(scan.find_blur_for_noise())
        for scan in scans
        if scan.edge is not None
    ]
    blurs = [
        scan.find_blur_for_steepness(min(_STANDARD_STEEPNESS, *steepnesses)) if steepnesses else 0.0
        for scan in scans
    ]
    return [blur if blur >= _MIN_BLUR_MM else 0.0 for blur in blurs]


def blur_volume(scan: Volume, blur_mm: float) -> Volume:
    """Blur each slice of `scan` lazily: voxels are computed only when the result is cropped."""
    return Volume(cast(Array, _LazyBlurredArray(scan, blur_mm)), scan.grid) if blur_mm else scan


@dataclass(frozen=True)
class _LazyBlurredArray:
    scan: Volume
    blur_mm: float

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        spacing = self.scan.grid.spacing
        radius = int(3 * self.blur_mm / spacing[1:].min()) + 2
        padded_box = [
            slice(max(axis_slice.start - radius, 0), axis_slice.stop + radius)
            for axis_slice in box[1:]
        ]
        voxels = _blur_slices(self.scan.voxels[box[0], *padded_box], self.blur_mm / spacing[1:])
        inner = (
            slice(a.start - b.start, a.stop - b.start)
            for a, b in zip(box[1:], padded_box, strict=True)
        )
        return voxels[:, *inner]


def _blur_slices(voxels: Array, sigmas: Array) -> Array:
    """Convolve with the discrete Gaussian (Bessel) kernel, whose variance is exact below a pixel."""
    voxels = np.maximum(voxels, -1100).astype(np.float32)
    for axis, sigma in enumerate(sigmas, 1):
        radius = int(3 * sigma) + 2
        kernel = special.ive(np.arange(-radius, radius + 1), sigma**2)
        voxels = ndimage.correlate1d(voxels, kernel / kernel.sum(), axis, mode="nearest")
    return voxels


def measure_sharpness(scan: Volume, pleura: Array, blood: Array) -> Sharpness:
    """Measure the edge profile and the noise of `scan`.

    `pleura` holds the positions where image rows enter and leave the lungs, and `blood` holds
    positions in the blood pool.
    """
    return Sharpness(edge=_measure_edge_profile(scan, pleura), noise_hu=_measure_noise(scan, blood))


def _measure_edge_profile(scan: Volume, pleura: Array) -> Array | None:
    """Use rows that are perpendicular to the pleura, so that only the kernel blurs the edge."""
    pixel_mm, shape = scan.grid.spacing[2], scan.grid.shape
    radius = int(9 / pixel_mm)
    index = np.rint(scan.grid.to_index(pleura)).astype(int)
    index = index[
        ((index > (0, 1, radius)) & (index < np.subtract(shape, (1, 2, radius + 1)))).all(axis=1)
    ]
    # Each row, and four neighbouring rows with independent noise.
    rows = index[:, None] + [(0, 0, 0), (-1, 0, 0), (1, 0, 0), (0, -2, 0), (0, 2, 0)]
    lines = scan.voxels[
        rows[..., :1], rows[..., 1:2], rows[..., 2:] + np.arange(-radius, radius + 1)
    ]
    lines = np.where(lines[..., :1] > lines[..., -1:], lines[..., ::-1], lines).astype(np.float32)
    crossings = np.clip((-200 - ndimage.uniform_filter1d(lines, 3)) / 450, 0, 1).sum(axis=-1) - 0.5
    slant = np.abs(crossings[:, 1:] - crossings[:, :1]).mean(axis=1)
    is_centred = np.abs(crossings[:, 0] - radius) * pixel_mm < 4
    if is_centred.sum() < 4 * _MIN_EDGE_COUNT:
        return None
    selected = is_centred & (slant <= np.quantile(slant[is_centred], 0.25))
    profiles = [
        np.interp(crossing + _PROFILE_OFFSETS_MM / pixel_mm, np.arange(2 * radius + 1), line)
        for line, crossing in zip(lines[selected, 0], crossings[selected, 0], strict=True)
    ]
    edge = np.median(profiles, axis=0)
    lung = edge[:15].mean()
    # Ribs lie just behind the pleura, so the wall is taken to be soft tissue.
    return np.asarray((np.minimum(edge, 250) - lung) / (30 - lung), np.float32)


def _measure_noise(scan: Volume, blood: Array) -> Array | None:
    if not len(blood):
        return None
    index = np.clip(
        np.rint(scan.grid.to_index(blood[:: len(blood) // 60 + 1])).astype(int),
        (0, 8, 8),
        np.subtract(scan.grid.shape, (1, 9, 9)),
    )
    patches = np.array([scan.voxels[z, y - 8 : y + 9, x - 8 : x + 9] for z, y, x in index])
    deviations = [
        _blur_slices(patches, blur / scan.grid.spacing[1:])[:, 4:-4, 4:-4].std(axis=(1, 2))
        for blur in _BLURS_MM
    ]
    return np.asarray(np.median(deviations, axis=1), np.float32)
