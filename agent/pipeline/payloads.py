"""Writes result objects durably, as payloads for delivery."""

import io
from pathlib import Path

from pydicom import Dataset

from agent.network.interfaces import HL7_MEDIA_TYPE, Payload
from agent.runtime.atomic_files import make_directory, write_durably


def write_message(name: str, text: str, directory: Path) -> Payload:
    """Write the HL7 message `text` to `directory` as `<name>.hl7`."""
    write_durably(path := make_directory(directory) / f"{name}.hl7", text.encode())
    return Payload(name, path, HL7_MEDIA_TYPE)


def write_dicom(name: str, dataset: Dataset, directory: Path) -> Payload:
    """Write `dataset` to `directory` as `<name>.dcm`."""
    path = make_directory(directory) / f"{name}.dcm"
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    write_durably(path, buffer.getbuffer())
    return Payload(
        name,
        path,
        sop_class=str(dataset.SOPClassUID),
        sop_uid=str(dataset.SOPInstanceUID),
        series_uid=str(dataset.SeriesInstanceUID),
    )
