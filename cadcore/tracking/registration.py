"""Registers the lungs of two scans: a translation, an affine transform, then demons."""

import numpy as np
import scipy
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage

from cadcore.anatomy.chest_anatomy import ChestAnatomy
from cadcore.base_model import Array, FrozenModel
from cadcore.imaging.geometry import Grid, Volume

_FINE_SPACING_MM = 6.0
_COARSE_SPACING_MM = 12.0


class Alignment(FrozenModel):
    """For points of the current scan, the displacement in mm to the prior."""

    grid: Grid
    field: Array

    def to_prior(self, positions: ArrayLike) -> Array:
        """Map `positions` in mm from the current scan to the prior."""
        points = np.reshape(positions, (-1, 3))
        index = self.grid.to_index(points).T
        displacements = [
            ndimage.map_coordinates(component, index, order=1, mode="nearest")
            for component in self.field
        ]
        return np.asarray((points + np.transpose(displacements)).reshape(np.shape(positions)))

    def to_current(self, positions: ArrayLike) -> Array:
        """Map `positions` in mm from the prior to the current scan, by fixed-point iteration."""
        targets = np.asarray(positions, float)
        estimate = targets - self.field.mean(axis=(1, 2, 3))
        for _ in range(25):
            estimate = estimate + 0.6 * (targets - self.to_prior(estimate))
        return np.asarray(estimate)


def register_lungs(current: ChestAnatomy, prior: ChestAnatomy) -> Alignment:
    """Compute the displacement field from the lungs of `current` to those of `prior`."""
    fixed, moving = _make_lung_image(current), _make_lung_image(prior)
    fixed_coarse, moving_coarse = _downsample_image(fixed), _downsample_image(moving)
    affine = _fit_affine(
        fixed_coarse, moving_coarse, _estimate_translation(fixed_coarse, moving_coarse)
    )
    field = None
    for target, source, iterations in ((fixed_coarse, moving_coarse, 40), (fixed, moving, 14)):
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(1.3)
        demons.SetMaximumRMSError(0)
        warped = sitk.Resample(source, target, affine)
        if field is None:
            field = demons.Execute(target, warped)
        else:
            start = sitk.Resample(field, target, useNearestNeighborExtrapolator=True)
            field = demons.Execute(target, warped, start)
    assert field is not None
    grid = _get_image_grid(fixed)
    points = grid.compute_positions()
    centre = np.array(affine.GetCenter())
    moved = points + sitk.GetArrayFromImage(field) - centre
    moved = moved @ np.reshape(affine.GetMatrix(), (3, 3)).T + centre + affine.GetTranslation()
    return Alignment(grid=grid, field=np.moveaxis(moved - points, -1, 0).astype(np.float32))


def _make_lung_image(anatomy: ChestAnatomy) -> sitk.Image:
    """Air is 1 and all but the lungs 0, so arms, table and ribs, which move apart, do not count."""
    lung = anatomy.aerated_lung
    points = lung.crop_to_foreground().grid.compute_corners()
    crop = anatomy.coarse.crop_around(points, 25)
    # Scaled by the scan's own lung density, which breath depth changes.
    air = np.clip(crop.voxels / np.median(anatomy.coarse.voxels[lung.voxels]), 0, 1.05)
    shape = tuple(int(n) for n in (np.ptp(points, axis=0)[::-1] + 36) / _FINE_SPACING_MM)
    grid = Grid.from_centre(points.mean(axis=0), _FINE_SPACING_MM, shape)
    smooth = Volume(ndimage.gaussian_filter(air, 1.5 / crop.grid.spacing), crop.grid)
    image = sitk.GetImageFromArray(smooth.resample(grid))
    image.SetOrigin(grid.origin.tolist())
    image.SetSpacing([_FINE_SPACING_MM] * 3)
    return image


def _downsample_image(image: sitk.Image) -> sitk.Image:
    return sitk.Image(sitk.BinShrink(image, [2, 2, 2]))


def _get_image_grid(image: sitk.Image) -> Grid:
    return Grid.from_spacing(image.GetOrigin(), image.GetSpacing()[::-1], image.GetSize()[::-1])


def _estimate_translation(fixed: sitk.Image, moving: sitk.Image) -> Array:
    """The translation of best overlap, which holds when one scan misses part of the lungs."""
    first, second = sitk.GetArrayFromImage(fixed), sitk.GetArrayFromImage(moving)
    overlap = scipy.signal.correlate(second - second.mean(), first - first.mean(), method="fft")
    lag = np.array(np.unravel_index(overlap.argmax(), overlap.shape)) - (np.array(first.shape) - 1)
    return np.asarray(
        lag[::-1] * _COARSE_SPACING_MM + moving.GetOrigin() - np.array(fixed.GetOrigin())
    )


def _fit_affine(fixed: sitk.Image, moving: sitk.Image, shift: Array) -> sitk.AffineTransform:
    transform = sitk.AffineTransform(3)
    transform.SetCenter(_get_image_grid(fixed).centre.tolist())
    transform.SetTranslation(shift.tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(0.25, seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        4.0, 0.02, 50, relaxationFactor=0.7, gradientMagnitudeTolerance=1e-9
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform, inPlace=True)
    method.SetNumberOfWorkUnits(1)
    try:
        method.Execute(fixed, moving)
    except RuntimeError:
        # The scans hardly overlap. Each nodule's match confidence will show that.
        transform.SetParameters([*np.eye(3).ravel(), *shift])
    return transform
