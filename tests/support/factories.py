"""Small phantoms, as volumes and as DICOM."""

import copy
import io
from dataclasses import replace
from datetime import timedelta
from functools import cache

import numpy as np
import pydicom
from pydicom import uid

from agent.demo.phantom import ChestPhantom, Lesion, _draw_capsule
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from agent.dicom.results.source_images import create_uid, format_decimal_strings
from cadcore.imaging.geometry import Grid, Volume
from tests.support.caching import hash_grid, memoize_on_disk
from tests.support.dicom.files import encode_file
from tests.support.environment import TODAY

# In the right upper and the left lower lobe.
UPPER = (-88.0, -18.0, 62.0)
LOWER = (92.0, 40.0, -48.0)
ONE_LESION = (Lesion(UPPER, 10),)
TWO_LESIONS = (Lesion(UPPER, 10), Lesion(LOWER, 7))


def make_phantom(lesions=ONE_LESION, **options):
    return ChestPhantom(tuple(lesions), scale=0.5, **options)


# A point on a vessel of every phantom.
VESSEL = make_phantom().to_scan_position((-22 - 0.6 * 25, 12, 10 + 0.1 * 25))


class CachedBodyChest(ChestPhantom):
    """Gives the voxels of `ChestPhantom`, but draws the body and the vessels once for all lesions."""

    def _draw_body(self, grid):
        chest = replace(ChestPhantom(**vars(self)), lesions=())

        def draw_body_and_vessels():
            hu, lungs = chest._draw_body(grid)
            for start, end, radius in chest._generate_vessels():
                ends = chest.to_scan_position(start), chest.to_scan_position(end)
                _draw_capsule(Volume(hu, grid), *ends, radius * chest.scale**0.5, 20, lungs)
            return hu, lungs

        return memoize_on_disk(draw_body_and_vessels, "phantom body", chest, hash_grid(grid))

    def _generate_vessels(self):
        return ()


def scan_phantom(phantom, *settings, **keywords):
    chest = CachedBodyChest(**vars(phantom))
    return memoize_on_disk(lambda: chest.scan(*settings, **keywords), phantom, settings, keywords)


@cache
def make_volume(phantom, seed=0):
    return scan_phantom(phantom, 2.5, 1.0, seed=seed)


def make_ct_series(phantom=None, days_ago=0, **attributes):
    """Return 62 slices. Priors share one noise seed, which is not that of a scan of today."""
    volume = make_volume(phantom or make_phantom(), 365 if days_ago else 0)
    return convert_to_ct_series(volume, TODAY - timedelta(days_ago), **attributes)


def convert_to_ct_series(volume, day, **attributes):
    """Return what `build_ct_series` does, with the shared elements encoded only once."""
    (template,) = build_ct_series(Volume(volume.voxels[:1], volume.grid), day, **attributes)
    template = pydicom.dcmread(io.BytesIO(encode_file(template)))
    raw_elements = {tag: template.get_item(tag) for tag in template.keys()}  # noqa: SIM118
    images = []
    for index, plane in enumerate(volume.voxels):
        image = pydicom.Dataset(dict(raw_elements))
        image.set_original_encoding(False, True, template.original_character_set)
        image.file_meta = pydicom.FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.add_new("SOPInstanceUID", "UI", create_uid())
        image.add_new("InstanceNumber", "IS", index + 1)
        image.add_new(
            "ImagePositionPatient",
            "DS",
            format_decimal_strings(volume.grid.to_position((index, 0, 0))),
        )
        image.add_new("PixelData", "OW", (np.maximum(plane, -1024) + 1024).astype("<u2").tobytes())
        images.append(image)
    return images


def make_series_without_lungs(days_ago=0, **attributes):
    volume = make_volume(make_phantom())
    solid = Volume(volume.voxels[:12].clip(0), volume.grid)
    return convert_to_ct_series(solid, TODAY - timedelta(days_ago), **attributes)


def make_reoriented_series(rotation, stretch=(1, 1, 1)):
    volume = make_volume(make_phantom())
    steps = volume.grid.steps * np.array(stretch)[:, None] @ np.array(rotation)
    shape = (volume.grid.shape[0], *(int(190 / factor) for factor in stretch[1:]))
    grid = Grid(volume.grid.centre - Grid(np.zeros(3), steps, shape).centre, steps, shape)
    return build_ct_series(
        Volume(volume.resample(grid, fill_value=-1000).astype(np.int16), grid), TODAY
    )


def make_multi_frame(images):
    dataset = copy.deepcopy(images[0])
    dataset.SOPClassUID, dataset.NumberOfFrames = uid.EnhancedCTImageStorage, len(images)
    dataset.PixelData = b"".join(image.PixelData for image in images[::-1])

    def make_group(image, **macros):
        group = pydicom.Dataset()
        for sequence, keywords in macros.items():
            elements = {image[keyword].tag: image[keyword] for keyword in keywords.split()}
            setattr(group, sequence, [pydicom.Dataset(elements)])
        return group

    shared = {
        "PlaneOrientationSequence": "ImageOrientationPatient",
        "PixelMeasuresSequence": "PixelSpacing SliceThickness",
        "PixelValueTransformationSequence": "RescaleSlope RescaleIntercept",
    }
    dataset.SharedFunctionalGroupsSequence = [make_group(images[0], **shared)]
    dataset.PerFrameFunctionalGroupsSequence = [
        make_group(image, PlanePositionSequence="ImagePositionPatient") for image in images[::-1]
    ]
    for keyword in ("ImagePositionPatient", *" ".join(shared.values()).split()):
        delattr(dataset, keyword)
    return dataset


def make_annotation_sr(images, phantom=None, lesions=None):
    """Return a reader's SR with a point on each of `lesions`, by default the phantom's."""
    phantom = phantom or make_phantom()
    positions = [phantom.to_scan_position(lesion.position) for lesion in lesions or phantom.lesions]
    return build_annotation_sr(images, positions)


def make_sphere(diameter_mm, hu=30, slice_mm=1.0, centre=(0.2, -0.3, 0.1), seed=0):
    """Return a sphere in plain lung, with partial volume and noise."""
    width_mm = diameter_mm + 30
    shape = (int(width_mm / slice_mm), *[int(width_mm / 0.7)] * 2)
    grid = Grid.from_centre((0, 0, 0), (slice_mm, 0.7, 0.7), shape)
    layers = (np.arange(5) - 2) / 5 * slice_mm
    distances = [
        np.linalg.norm(grid.compute_positions() + np.array([0, 0, z]) - centre, axis=-1)
        for z in layers
    ]
    fraction = np.mean([np.clip(0.5 + (diameter_mm / 2 - d) / 0.7, 0, 1) for d in distances], 0)
    noise = np.random.default_rng(seed).normal(0, 12, grid.shape)
    return Volume((-850 + (hu + 850) * fraction + noise).astype(np.int16), grid)
