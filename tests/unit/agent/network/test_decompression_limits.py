"""A small compressed input cannot expand beyond the size limits."""

import io
import zipfile

import imagecodecs
import numpy as np
import openpyxl
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import pixel_array

from agent.dicom.encoding.codec import get_decoding_plugin
from agent.dicom.header import read_header
from agent.network.dimse.pynetdicom_patches import encode_file_header
from agent.tabular.reader import read_table
from cadcore.errors import InputError
from tests.support.dicom.files import encode_file
from tests.support.dicom.small_series import make_small_series
from tests.support.peers.dimse import make_deflate_bomb

ENCODER_NAMES = {
    uid.JPEG2000Lossless: "jpeg2k_encode",
    uid.JPEGLSLossless: "jpegls_encode",
    uid.JPEGLossless: "ljpeg_encode",
}


def read_content_header(directory, content):
    (directory / "image.dcm").write_bytes(content)
    return read_header(directory / "image.dcm")


def make_image_with_oversized_frame(syntax):
    (image,) = make_small_series()
    frame = getattr(imagecodecs, ENCODER_NAMES[syntax])(np.zeros((500, 500), np.uint16))
    image.file_meta.TransferSyntaxUID = syntax
    image.PixelData = encapsulate([bytes(frame)])
    image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", True
    return image


def test_read_header_inflates_deflated_file(tmp_path):
    (image,) = make_small_series()
    expected = read_content_header(tmp_path, encode_file(image)).pixel_checksum
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert read_content_header(tmp_path, encode_file(image)).pixel_checksum == expected


def test_read_header_rejects_deflated_file_over_limit(tmp_path):
    meta = encode_file_header("1", "1", uid.DeflatedExplicitVRLittleEndian, "1", "A")
    with pytest.raises(InputError, match="unpacks to over the limit of 128 MiB"):
        read_content_header(tmp_path, meta + make_deflate_bomb())


@pytest.mark.parametrize("syntax", ENCODER_NAMES)
def test_decoder_rejects_frame_larger_than_header_declares(syntax):
    image = make_image_with_oversized_frame(syntax)
    with pytest.raises(RuntimeError, match=r"larger than the image|buffer is smaller"):
        pixel_array(
            dcmread(io.BytesIO(encode_file(image))), decoding_plugin=get_decoding_plugin(image)
        )


@pytest.mark.parametrize("syntax", ENCODER_NAMES)
def test_read_header_rejects_frame_count_over_limit(tmp_path, syntax):
    image = make_image_with_oversized_frame(syntax)
    image.Rows, image.Columns, image.NumberOfFrames = 200, 200, 900_000
    with pytest.raises(InputError, match="pixels unpack to over the limit"):
        read_content_header(tmp_path, encode_file(image))


@pytest.mark.parametrize("member_name", ["xl/sharedStrings.xml", "xl/worksheets/sheet2.xml"])
def test_read_table_rejects_workbook_with_extreme_compression_ratio(member_name):
    openpyxl.Workbook().save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr(member_name, bytes(20 << 20))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_table(buffer.getvalue(), ["patient_id"])
