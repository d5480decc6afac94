"""A baseline from standard libraries, given the masks: plain_script.py SERIES MASKS.nrrd OUT."""

import json
import logging
import statistics
import sys
import time
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.sr.codedict import codes
from radiomics import featureextractor

logging.disable()
series, masks, out = sys.argv[1:]
extractor = featureextractor.RadiomicsFeatureExtractor(binWidth=25, additionalInfo=False)
del extractor.enabledFeatures["gldm"]
UID = hd.UID


def analyze_series():
    """Extract features, write a SEG and an SR, and return the nodule volumes."""
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(series)
    image, labels = sitk.ReadImage(files), sitk.ReadImage(masks)
    labels.CopyInformation(image)
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.ComputePerimeterOff()
    shapes.Execute(labels)
    volumes = {}
    for label in shapes.GetLabels():
        box = np.reshape(shapes.GetBoundingBox(label), (2, 3))
        diameter = 2 * shapes.GetEquivalentSphericalRadius(label)
        margin = np.ceil(diameter / np.array(image.GetSpacing())).astype(int)
        crop = tuple(
            slice(max(0, int(a - m)), int(a + n + m)) for a, n, m in zip(*box, margin, strict=True)
        )
        part, nodule = image[crop], labels[crop] == label
        volumes[label] = float(extractor.execute(part, nodule)["original_shape_VoxelVolume"])
        distance = sitk.SignedMaurerDistanceMap(nodule, squaredDistance=False, useImageSpacing=True)
        for band in range(3):
            extractor.execute(
                part,
                (distance > band * diameter / 4)
                & (distance <= (band + 1) * diameter / 4)
                & (part < -400),
            )
    voxels = sitk.GetArrayViewFromImage(labels)
    used = np.flatnonzero(voxels.any(axis=(1, 2)))
    sources = [pydicom.dcmread(files[n], stop_before_pixels=True) for n in used]
    kinds = codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Nodule
    segments = [hd.seg.SegmentDescription(n, f"Nodule {n}", *kinds, "MANUAL") for n in volumes]
    seg = hd.seg.Segmentation(
        sources, voxels[used], "BINARY", segments, UID(), 1, UID(), 1, "a", "b", "1", "1"
    )
    groups = [
        hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(UID(), f"Nodule {n}"),
            referenced_segment=hd.sr.ReferencedSegment(
                seg.SOPClassUID,
                seg.SOPInstanceUID,
                n,
                source_series=hd.sr.SourceSeriesForSegmentation(sources[0].SeriesInstanceUID),
            ),
            measurements=[hd.sr.Measurement(codes.SCT.Volume, volume, codes.UCUM.CubicMillimeter)],
        )
        for n, volume in volumes.items()
    ]
    observer = hd.sr.ObserverContext(
        codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(UID())
    )
    report = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=observer),
        codes.LN.CTUnspecifiedBodyRegion,
        groups,
    )
    seg.save_as(Path(out, "seg.dcm"))
    hd.sr.Comprehensive3DSR([*sources, seg], report[0], UID(), 2, UID(), 1).save_as(
        Path(out, "sr.dcm")
    )
    return list(volumes.values())


times = []
for _ in range(6):
    start = time.perf_counter()
    values = analyze_series()
    times.append(time.perf_counter() - start)
print(json.dumps({"seconds": statistics.median(times[1:]), "values": values}))
