"""A stand-in for the pixel work: tiny CT series, and cheap segmentation and rendering.

Only the functions that interpret or draw pixels are replaced. Loading, nodule association,
findings, revisions and every read of an artifact or a cache file are the product's own.
"""

import hashlib
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import numpy as np
import pytest
from pydantic_core import to_json
from pydicom import FileMetaDataset, uid
from sqlalchemy.util import LRUCache

from agent.dicom.results import builder
from agent.dicom.results.source_images import create_uid, make_study_dataset
from agent.pipeline.analysis.loading import anatomy_cache, study_loader
from agent.pipeline.content_hash import compute_signature_digest, get_clinical_content
from agent.runtime import clock
from cadcore.analysis import nodule_measurement, scan, study_measurement
from cadcore.analysis.comparison import MatchResult
from cadcore.anatomy import chest_anatomy
from cadcore.detection.detector import Candidate, DetectionResult
from cadcore.findings import Emphysema, Location
from cadcore.imaging.geometry import Grid, Volume, as_point
from cadcore.models import load_models
from cadcore.risk.model import RiskModel
from cadcore.seeds import PointSeed
from cadcore.tracking.registration import Alignment
from tests.support.caching import memoize_on_disk
from tests.support.factories import convert_to_ct_series, make_sphere
from tests.support.fault_injection import WorkerKilled

GRID = Grid.from_centre((0, 0, 0), (2.5, 20, 20), (10, 2, 4))
# The voxel at each of these indices holds a nodule's diameter in mm, or else `LUNG_HU`.
NODULE_INDICES = ((4, 0, 0), (5, 1, 3))
NODULE_POSITIONS = tuple(as_point(GRID.to_position(index)) for index in NODULE_INDICES)
LUNG_HU = -850
# In the first voxel, this marks a series that exceeds the worker's memory.
OVERSIZED_HU = -1000
NO_FISSURES = {"right": (), "left": ()}
_logits_by_features = LRUCache(2000)


def make_tiny_series(*diameters_mm, days_ago=0, is_oversized=False, **attributes):
    """Return 10 slices with a solid nodule of each of `diameters_mm`, at `NODULE_POSITIONS`.

    A diameter is an integer, and 0 leaves its position empty. `days_ago` counts from the
    simulated clock. Segmenting a series that `is_oversized` kills the worker.
    """
    voxels = np.full(GRID.shape, LUNG_HU, np.int16)
    voxels[0, 0, 0] = OVERSIZED_HU if is_oversized else LUNG_HU
    for index, diameter_mm in zip(NODULE_INDICES, diameters_mm, strict=False):
        voxels[index] = diameter_mm or LUNG_HU
    day = clock.get_datetime().date() - timedelta(days_ago)
    return convert_to_ct_series(Volume(voxels, GRID), day, **attributes)


def describe_findings(findings):
    """Return the category, the signature's digest and a hash of the clinical content, as one text."""
    content_hash = hashlib.sha256(to_json(get_clinical_content(findings))).hexdigest()[:16]
    signed_digest = compute_signature_digest(findings) if findings.signature else None
    category = findings.final_lung_rads or findings.lung_rads
    text = f"category={category} signed={signed_digest} content={content_hash}"
    return f"{text} refused" if findings.refusal else text


def _segment_chest(volume, with_fissures=True):
    voxels = np.array(volume.voxels[:], np.int16)
    if voxels[0, 0, 0] == OVERSIZED_HU:
        raise WorkerKilled
    return chest_anatomy.ChestAnatomy(
        coarse=Volume(voxels, volume.grid),
        samples=voxels,
        sides=np.ones(voxels.shape, np.uint8),
        fissures=NO_FISSURES if with_fissures else {},
        coverage_gaps=(),
    )


def _detect_candidates(_detector, volume, _lungs):
    indices = np.argwhere(volume.voxels[:] > 0)
    return DetectionResult(
        candidates=tuple(
            Candidate(position=as_point(volume.grid.to_position(index)), logit=9.0)
            for index in indices
        )
    )


@cache
def _measure_sphere(diameter_mm, position):
    """Return the product's own measurement of a sphere, translated to `position`."""

    def measure_at_origin():
        models = load_models(None)
        settings = nodule_measurement.MeasurementSettings(models, models.risk.features)
        seed = PointSeed(position=(0, 0, 0))
        return nodule_measurement.measure_seed(make_sphere(diameter_mm), seed, settings)

    nodule = memoize_on_disk(measure_at_origin, "measured sphere", diameter_mm)
    grid = nodule.mask.grid
    return nodule.replace(
        mask=Volume(nodule.mask.voxels, Grid(grid.origin + position, grid.steps, grid.shape)),
        measurement=nodule.measurement.replace(position_mm=position, calipers=None),
    )


def _find_nodule(volume, position):
    index = tuple(np.rint(volume.grid.to_index(position)).astype(int))
    if not volume.grid.contains(position) or (diameter_mm := int(volume.voxels[:][index])) <= 0:
        return None
    return _measure_sphere(diameter_mm, as_point(volume.grid.to_position(index)))


def _segment_seed(volume, seed, _settings):
    if (nodule := _find_nodule(volume, seed.position)) is None:
        raise nodule_measurement.make_no_nodule_error("lung")
    return nodule


def _match_nodule(_source, nodule, target, *_):
    position = nodule.measurement.position_mm
    match = _find_nodule(target, position)
    presence = "present" if match else "absent"
    return MatchResult(presence=presence, position=position, confidence=1, segmentation=match)


def _locate_nodule(_anatomy, position, _lobe):
    side = "left" if position[0] > 0 else "right"
    return Location(side=side, zone="upper", lobe=f"{side}_upper", upper_lobe=True)


def _measure_emphysema(*_):
    return Emphysema(
        kernel="", slice_mm=2.5, regions={}, lobes_estimated=False, grade=None, ungraded_because=()
    )


def _predict_logits_cached(model, rows, predict_logits=RiskModel.predict_logits):
    if (key := (id(model), repr(rows))) not in _logits_by_features:
        _logits_by_features[key] = predict_logits(model, rows)
    return _logits_by_features[key]


def _build_object(context, sop_class, modality, series_arguments):
    dataset = make_study_dataset(context.series)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class, create_uid()
    dataset.Modality, dataset.Manufacturer = modality, series_arguments["manufacturer"]
    dataset.SeriesInstanceUID = series_arguments["series_instance_uid"]
    dataset.SeriesDescription = series_arguments["series_description"]
    dataset.ImageComments = describe_findings(context.findings)
    return dataset


def _build_sr(context, _seg):
    series_arguments = context.make_series_arguments("report", 1)
    dataset = _build_object(context, uid.Comprehensive3DSRStorage, "SR", series_arguments)
    dataset.VerificationFlag = "VERIFIED" if context.findings.signature else "UNVERIFIED"
    return dataset


def _build_seg(context):
    series_arguments = context.make_series_arguments("outlines", 0)
    return _build_object(context, uid.SegmentationStorage, "SEG", series_arguments)


def _build_capture(context, _image, series_arguments, _instance_number):
    return _build_object(context, uid.SecondaryCaptureImageStorage, "OT", series_arguments)


def _read_nodule_patches(_findings, nodule, _anatomy, read_pixels, _revision):
    for timepoint in nodule.history:
        if timepoint.position_mm:
            read_pixels(timepoint.study_uid, timepoint.position_mm)


@contextmanager
def simulate_pixels():
    """Make this process analyse the series of `make_tiny_series`, and no others.

    The SR, the SEG and the captures keep their patient, study and series attributes, and the SR
    its Verification Flag. Their only content is `describe_findings`, in Image Comments.
    """
    identity = Alignment(grid=GRID, field=np.zeros((3, *GRID.shape), np.float32))
    replacements = (
        (anatomy_cache, "segment_chest", _segment_chest),
        (chest_anatomy, "_trace_fissures", lambda *_: NO_FISSURES),
        (study_loader, "Scan", scan.Scan),
        (type(load_models(None).detector), "detect", _detect_candidates),
        (scan, "segment_seed", _segment_seed),
        (scan, "add_features", lambda _volume, nodule, _settings: nodule),
        (scan, "match_nodule", _match_nodule),
        (scan, "register_lungs", lambda *_: identity),
        (study_measurement, "locate_nodule", _locate_nodule),
        (study_measurement, "add_structure_distances", lambda location, *_: location),
        (study_measurement, "measure_emphysema", _measure_emphysema),
        (RiskModel, "predict_logits", _predict_logits_cached),
        (builder, "build_sr", _build_sr),
        (builder, "build_seg", _build_seg),
        (builder, "build_capture", _build_capture),
        (builder, "render_summary_image", lambda *_: None),
        (builder, "render_nodule_image", _read_nodule_patches),
    )
    with pytest.MonkeyPatch.context() as patch:
        for replacement in replacements:
            patch.setattr(*replacement)
        yield
