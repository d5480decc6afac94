"""Conversion between SimpleITK images and volumes."""

import numpy as np
import SimpleITK as sitk

from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid, Volume


def get_itk_grid(image: sitk.Image) -> Grid:
    """Return the grid of `image`, with its axes in the order of the image's array."""
    steps = np.reshape(image.GetDirection(), (3, 3)).T * np.array(image.GetSpacing())[:, None]
    return Grid(np.array(image.GetOrigin()), steps[::-1], image.GetSize()[::-1])


def from_itk_image(image: sitk.Image, name: str = "image") -> Volume:
    """Return `image` as axial slices from the feet to the head. Errors call it `name`."""
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
        raise InputError(
            f"{name} has {image.GetDimension()} dimensions and {image.GetNumberOfComponentsPerPixel()} "
            "values a voxel; expected 3 dimensions and 1 value"
        )
    oriented = sitk.DICOMOrient(image, "LPS")
    voxels = sitk.GetArrayFromImage(oriented)
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise InputError(f"{name} has values that are not numbers (NaN or infinite)")
    return Volume(voxels, get_itk_grid(oriented))


def to_itk_image(volume: Volume) -> sitk.Image:
    """Return `volume` as a SimpleITK image. A boolean mask becomes 8-bit."""
    grid, voxels = volume.grid, volume.voxels
    image = sitk.GetImageFromArray(voxels.astype(np.uint8) if voxels.dtype == bool else voxels)
    image.SetOrigin(grid.origin.tolist())
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection((grid.steps / grid.spacing[:, None])[::-1].T.ravel().tolist())
    return image
