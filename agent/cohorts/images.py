"""A cohort's images: files in any format that SimpleITK reads, and DICOM directories."""

import gzip
import os
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from agent.runtime import limits
from cadcore.errors import InputError
from cadcore.imaging.geometry import Volume
from cadcore.imaging.itk_conversion import from_itk_image, get_itk_grid, to_itk_image


# A table often lists several nodules of one scan in a row.
@lru_cache(maxsize=1)
def load_image(path: Path) -> Volume:
    """Load an image file or a DICOM directory, with axial slices from the feet to the head."""
    if path.is_dir():
        return _load_dicom(path)
    return from_itk_image(_read_image(path), path.name)


def write_mask(mask: Volume, image_path: Path, output_path: Path) -> None:
    """Write `mask` on the stored grid of the image at `image_path`."""
    grid = (
        load_image(image_path).grid
        if image_path.is_dir()
        else get_itk_grid(_read_image(image_path))
    )
    voxels = np.zeros(grid.shape, np.uint8)
    voxels[tuple(np.rint(grid.to_index(mask.get_foreground_positions())).astype(int).T)] = 1
    write_image(Volume(voxels, grid), output_path)


def write_image(volume: Volume, output_path: Path) -> None:
    """Write `volume` in the format that the suffix of `output_path` names."""
    sitk.WriteImage(to_itk_image(volume), output_path, useCompression=True)


def _read_image(path: Path) -> sitk.Image:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
            raise InputError(
                f"{path.name} has {reader.GetDimension()} dimensions and {reader.GetNumberOfComponents()} components; "
                "it must be a 3-D image with one value per voxel"
            )
        if np.prod(reader.GetSize(), dtype=float) > limits.MAX_SERIES_VOXELS:
            raise InputError(
                f"{path.name} is over the limit of {limits.MAX_SERIES_VOXELS:,} voxels"
            )
        if reader.HasMetaDataKey("vox_offset"):
            _check_nifti_length(path, reader)
        return reader.Execute()  # type: ignore[no-any-return]
    except (RuntimeError, EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(
            f"{path.name} is truncated, or is in no image format that SimpleITK reads"
        ) from None


def _check_nifti_length(path: Path, reader: sitk.ImageFileReader) -> None:
    """Raise EOFError for a truncated file, which ITK would pad with zeros: the HU of tissue."""
    expected_bytes = (
        float(reader.GetMetaData("vox_offset"))
        + np.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) / 8
    )
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if file.seek(0, os.SEEK_END) < expected_bytes:
            raise EOFError


def _load_dicom(directory: Path) -> Volume:
    # DICOM support takes a third of a second to import, and most cohorts need none.
    from agent.dicom.completeness import find_truncation_error
    from agent.dicom.directory_reader import read_headers
    from agent.dicom.pixels import open_volume
    from agent.dicom.series_selection import partition_study_objects, rank_stacks

    headers = read_headers([directory])
    if len({header.series.study_uid for header in headers if header.kind == "ct"}) > 1:
        raise InputError(f"{directory.name} holds several studies; name the directory of one")
    stacks, problem = rank_stacks(partition_study_objects(headers))
    if not stacks:
        raise InputError(f"{directory.name}: {problem}")
    # There is no lung segmentation here to show that the irregular slices miss the lungs.
    if fault := find_truncation_error(stacks[0]):
        raise InputError(f"{directory.name}: {fault}")
    return open_volume(stacks[0])
