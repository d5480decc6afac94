"""Copies of a real series: as new patients, as priors, and in other transfer syntaxes."""

import copy
import os
from datetime import date, timedelta
from functools import cache, partial
from pathlib import Path

import imagecodecs
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from agent.dicom.directory_reader import read_headers
from agent.dicom.encoding.codec import get_decoding_plugin
from agent.dicom.series_selection import partition_study_objects, rank_stacks
from cadcore.parallel import map_parallel
from tests.support.caching import memoize_on_disk
from tests.support.environment import SHARED

SYNTAXES = {
    "plain": uid.ExplicitVRLittleEndian,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000Lossless,
}
DEFAULT_SERIES = Path(os.environ.get("PERINODE_SERIES", SHARED / "series" / "LIDC-IDRI-0010"))
DEFAULT_NODULE_POSITION = (48.0, 56.3, -72.5)


def _convert_file(syntax, path):
    image = pydicom.dcmread(path)
    pixels = pydicom.pixels.pixel_array(image, decoding_plugin=get_decoding_plugin(image))
    del image.PixelData
    if syntax == uid.JPEG2000Lossless:
        frame = imagecodecs.jpeg2k_encode(pixels, reversible=True, codecformat="j2k")
    elif syntax == uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(pixels.view("u2"))
    image.add_new("PixelData", "OW", pixels.tobytes())
    if syntax.is_compressed:
        image.add_new("PixelData", "OB", encapsulate([frame]))
        image["PixelData"].is_undefined_length = True
    image.file_meta.TransferSyntaxUID = syntax
    return image


@cache
def _load_series(directory, syntax):
    stack = rank_stacks(partition_study_objects(read_headers([directory])))[0][0]
    paths = [slice_ref.header.path for slice_ref in reversed(stack.slices)]
    return memoize_on_disk(
        lambda: map_parallel(partial(_convert_file, syntax), paths), directory, syntax
    )


def copy_series(directory, patient_id, syntax="plain", days_ago=0):
    """Return the series in `directory` with new UIDs, from head to feet. A prior is also translated."""
    day = f"{date.today() - timedelta(days_ago):%Y%m%d}"
    shared = {
        **{f"{level}UID": uid.generate_uid() for level in ("StudyInstance", "SeriesInstance")},
        **{f"{level}Date": day for level in ("Study", "Series", "Acquisition", "Content")},
        "PatientID": patient_id,
        "PatientName": "Real^Scan",
        "PatientBirthDate": "19600101",
        "StudyDescription": "CT chest lung screening",
    }
    images = []
    for original in _load_series(directory, SYNTAXES[syntax]):
        image = Dataset({tag: copy.copy(element) for tag, element in original.items()})
        image.set_original_encoding(False, True, original.original_character_set)
        image.file_meta = copy.deepcopy(original.file_meta)
        image.update(shared)
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
        if days_ago:
            x, y, z = image.ImagePositionPatient
            image.ImagePositionPatient = [f"{mm:.3f}" for mm in (x + 6, y - 4, z - 200)]
        images.append(image)
    return images
