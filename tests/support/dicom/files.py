"""Datasets to and from DICOM files."""

import io
import struct

import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16

from agent.dicom.pixels import open_volume
from agent.network.dimse.associations import IMPLEMENTATION_UID
from agent.network.dimse.pynetdicom_patches import encode_file_header
from agent.network.dimse.storage_scp import to_incoming_object
from agent.network.interfaces import IncomingObject
from cadcore.imaging.geometry import Volume


def encode_file(dataset):
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def encode_for_inbox(dataset, sender):
    """Return `dataset` as the storage SCP passes it on, from the AE title `sender`."""
    syntax = dataset.file_meta.TransferSyntaxUID
    is_plain = syntax == ExplicitVRLittleEndian and dataset.original_encoding == (False, True)
    if not is_plain or dataset.original_character_set != dataset._character_set:
        return to_incoming_object(sender, io.BytesIO(encode_file(dataset)))
    # pydicom is slow to copy the elements that nothing has decoded.
    buffer = DicomBytesIO()
    buffer.is_implicit_VR, buffer.is_little_endian = False, True
    for tag in sorted(dataset.keys(), key=int):
        element = dataset.get_item(tag)
        if element.is_raw and element.value and element.VR in EXPLICIT_VR_LENGTH_16:
            vr, length = element.VR.encode(), len(element.value)
            buffer.write(struct.pack("<HH2sH", tag >> 16, tag & 0xFFFF, vr, length) + element.value)
        else:
            write_data_element(buffer, element, dataset.original_character_set)
    uids = dataset.SOPClassUID, dataset.SOPInstanceUID, syntax, IMPLEMENTATION_UID
    return IncomingObject(encode_file_header(*uids, sender), io.BytesIO(buffer.getvalue()))


def save_datasets(datasets, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for dataset in datasets:
        (directory / f"{dataset.SOPInstanceUID}.dcm").write_bytes(encode_file(dataset))
    return directory


def load_datasets(directory):
    return [pydicom.dcmread(path) for path in sorted(directory.glob("*.dcm"))]


def read_volume(stack):
    return Volume(open_volume(stack).voxels[:], stack.grid)


def set_raw_decimal_string(dataset, keyword, raw):
    """Give the element the bytes `raw`, which pydicom would refuse or normalize."""
    raw += b" " * (len(raw) % 2)
    dataset[keyword] = RawDataElement(Tag(keyword), "DS", len(raw), raw, 0, False, True)
    return dataset
