"""A pydicom decoder plugin for imagecodecs, which releases the GIL, unlike pydicom's own."""

import struct
from typing import Any

import imagecodecs
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder  # type: ignore[attr-defined]

_PLUGIN = "imagecodecs"
# In JPEG 2000, the markers SOC and SIZ.
_IMAGE_SIZE = b"\xff\x4f\xff\x51"
_CODECS = {
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "jpeg2k_decode"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "htj2k_decode"),
    uid.RLELossless: "dicomrle_decode",
}


def get_decoding_plugin(dataset: Dataset) -> str:
    """Return the value for pydicom's `decoding_plugin` parameter."""
    return _PLUGIN if is_available(dataset.file_meta.TransferSyntaxUID) else ""


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes the transfer syntax `syntax`. pydicom calls this by name."""
    return syntax in _CODECS


def _decode_frame(source: bytes, runner: Any) -> bytearray:
    codec = _CODECS[runner.transfer_syntax]
    # A few bytes can claim a frame of gigabytes, whatever the header says.
    if codec == "dicomrle_decode":
        dtype = f"<u{runner.bits_allocated // 8}"
        return bytearray(
            imagecodecs.dicomrle_decode(source, dtype, out=bytearray(runner.frame_length()))
        )
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        width, height = struct.unpack_from(">II", source, start := source.index(_IMAGE_SIZE) + 8)
        (components,) = struct.unpack_from(">H", source, start + 32)
        if (
            width * height * components
            > 4 * runner.rows * runner.columns * runner.samples_per_pixel
        ):
            raise ValueError(
                f"the code stream is larger than the image: {width} x {height} x {components} samples "
                f"for Columns={runner.columns}, Rows={runner.rows}"
            )
        frame = getattr(imagecodecs, codec)(source)
    else:
        frame = getattr(imagecodecs, codec)(source, out=bytearray(4 * runner.frame_length()))
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return bytearray(frame)


for _syntax in _CODECS:
    get_decoder(_syntax).add_plugin(_PLUGIN, (__name__, _decode_frame.__name__))
