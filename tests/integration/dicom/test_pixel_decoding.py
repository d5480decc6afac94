"""Pixel data in each transfer syntax, from other encoders and from published files."""

import subprocess

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from agent.cohorts.images import load_image
from agent.dicom.directory_reader import read_headers
from agent.dicom.series_selection import build_study_stacks
from cadcore.imaging.geometry import Volume
from tests.support.cli_runner import format_at_option
from tests.support.dicom.files import read_volume, save_datasets
from tests.support.environment import TODAY, find_program
from tests.support.factories import convert_to_ct_series, make_phantom, make_volume

SINGLE_FRAME_FILES = ["CT2_J2KI", "CT2_J2KR", "CT2_JLSL", "CT2_JPLL", "CT2_RLE"]
OTHER_FILES = ["enhanced_ct_jpeg_ls.dcm", "explicit_VR-UN.dcm", "legacy_converted_enhanced_ct.dcm"]


def make_short_series(**attributes):
    """Return the phantom's first 10 slices, which is the minimum for a stack."""
    volume = make_volume(make_phantom())
    return convert_to_ct_series(Volume(volume.voxels[:10], volume.grid), TODAY, **attributes)


def read_voxels(directory):
    return read_volume(build_study_stacks(read_headers([directory]))[0]).voxels


@pytest.mark.parametrize(
    "syntax",
    [
        uid.RLELossless,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
    ],
)
def test_decoder_reads_each_transfer_syntax(tmp_path, syntax):
    images = make_short_series()
    for image in images:
        if syntax.is_compressed:
            image.compress(syntax)
        image.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(
        read_voxels(save_datasets(images, tmp_path)),
        make_volume(make_phantom()).voxels[:10],
    )


@pytest.mark.parametrize(
    ("bits", "signed", "slope"), [(12, 0, 1), (12, 1, 1), (16, 1, 0.5), (16, 0, 1)]
)
def test_decoder_matches_pydicom_on_uncompressed_pixels(tmp_path, bits, signed, slope):
    images = make_short_series(
        BitsStored=bits, HighBit=bits - 1, PixelRepresentation=signed, RescaleSlope=slope
    )
    for image in images:
        image.PixelData = np.random.default_rng(0).bytes(len(image.PixelData))
    expected = np.rint(pydicom.pixels.apply_rescale(images[0].pixel_array, images[0]))
    actual = read_voxels(save_datasets(images, tmp_path))[0]
    np.testing.assert_array_equal(actual.clip(-9000, 9000), expected.clip(-9000, 9000))


@pytest.mark.parametrize(("bits", "signed"), [(12, 0), (12, 1), (16, 0), (16, 1)])
@pytest.mark.parametrize(
    "encoder", ["dcmcjpeg", "dcmcjpeg +el +sv 6", "dcmcjpls", "JPEG 2000", "HTJ2K"]
)
def test_decoder_keeps_sign_and_depth_of_compressed_pixels(tmp_path, encoder, bits, signed):
    images = make_short_series(BitsStored=bits, HighBit=bits - 1, PixelRepresentation=signed)
    for image in images:
        stored = image.pixel_array.astype("<i2") - 1000 * signed
        image.PixelData = stored.clip(-2048, 2047).tobytes()
    directory = save_datasets(images, tmp_path)
    expected = read_voxels(directory)
    for path in directory.iterdir():
        if encoder == "JPEG 2000":
            image = pydicom.dcmread(path)
            image.compress(uid.JPEG2000Lossless)
            image.save_as(path)
        elif encoder == "HTJ2K":
            image = pydicom.dcmread(path)
            stream = imagecodecs.htj2k_encode(image.pixel_array, reversible=True)
            image.PixelData, image["PixelData"].VR = encapsulate([stream]), "OB"
            image["PixelData"].is_undefined_length = True
            image.file_meta.TransferSyntaxUID = uid.HTJ2KLossless
            image.save_as(path)
        else:
            program, *options = encoder.split()
            subprocess.run([find_program(program, "DCMTK"), *options, path, path], check=True)
    np.testing.assert_array_equal(read_voxels(directory), expected)


@pytest.mark.parametrize("name", [*SINGLE_FRAME_FILES, *OTHER_FILES])
def test_analyze_rejects_published_file_as_no_lung_series(cli, data, tmp_path, name):
    output = cli(
        "analyze",
        data / "encodings" / name,
        format_at_option((0, 0, 0)),
        "--out",
        tmp_path,
        fails=True,
    )
    assert any(cause in output for cause in ("slices needed", "no chest CT", "not an axial CT"))


@pytest.mark.parametrize("name", SINGLE_FRAME_FILES)
def test_decoder_matches_gdcm_on_published_file(data, tmp_path, name):
    path = data / "encodings" / name
    images = [pydicom.dcmread(path) for _ in range(10)]
    for index, image in enumerate(images):
        image.SOPInstanceUID, image.ImagePositionPatient = uid.generate_uid(), [0, 0, 10 * index]
    expected = sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))[0]
    assert np.abs(load_image(save_datasets(images, tmp_path)).voxels[3] - expected).max() <= 1
