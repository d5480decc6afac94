"""Copies and variations of CT series, and the position of the default phantom's lesion in one."""

import copy

import numpy as np

from agent.demo.synthetic_dicom import build_ct_series
from agent.dicom.results.source_images import create_uid
from cadcore.imaging.geometry import Grid, Volume
from tests.support.dicom.third_party_annotations import make_viewer_sr
from tests.support.environment import TODAY
from tests.support.factories import UPPER, make_ct_series, make_phantom, make_volume

LESION_POSITION = np.array(make_phantom().to_scan_position(UPPER))
LOCALIZER_TYPE = ["ORIGINAL", "PRIMARY", "LOCALIZER"]


def get_phantom_grid():
    return make_volume(make_phantom()).grid


def get_lesion_slice_index():
    return get_phantom_grid().find_nearest_index(LESION_POSITION)[0]


def make_planar_annotation(images, extra_items=()):
    """Return an SR with a 2-D point on the lesion, which references the lesion's slice."""
    point = (get_phantom_grid().to_index(LESION_POSITION)[:0:-1] + 0.5).tolist()
    return make_viewer_sr(images[get_lesion_slice_index()], "POINT", point, extra_items=extra_items)


def make_blank_series(slice_count, **attributes):
    """Return small uniform slices, for tests that analyze no pixels."""
    grid = Grid.from_centre((0, 0, 0), (2.5, 1, 1), (slice_count, 64, 64))
    return build_ct_series(Volume(np.zeros(grid.shape, np.int16), grid), TODAY, **attributes)


def copy_datasets(datasets, **attributes):
    """Return copies that have `attributes`, and the same SOP Instance UIDs."""
    copies = copy.deepcopy(datasets)
    for dataset in copies:
        dataset.update(attributes)
    return copies


def copy_with_new_uids(datasets, **attributes):
    """Return copies that have `attributes`, and new SOP Instance UIDs."""
    copies = copy_datasets(datasets, **attributes)
    for dataset in copies:
        dataset.SOPInstanceUID = create_uid()
    return copies


def make_series_in_study(images, phantom=None, **attributes):
    """Return another series in the study and the frame of reference of `images`."""
    uids = {name: images[0].get(name) for name in ("StudyInstanceUID", "FrameOfReferenceUID")}
    return make_ct_series(phantom, **uids | attributes)


def make_other_patient_scout(images):
    """Return a localizer of a different patient that has the Study Instance UID of `images`."""
    identity = {"PatientID": "B", "PatientName": "Other^Person", "PatientSex": "M"}
    return make_series_in_study(images, ImageType=LOCALIZER_TYPE, **identity)[0]
