"""Time a peer library on the five regions of each .npz file: features.py PEER FILE...."""

import json
import statistics
import sys
import time

import numpy as np

peer, *files = sys.argv[1:]

if peer == "pyradiomics":
    import logging

    import SimpleITK as sitk
    from radiomics import featureextractor

    logging.disable()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    extractors = []
    for extra in (["shape"], []):
        extractor = featureextractor.RadiomicsFeatureExtractor(
            binWidth=25, weightingNorm="no_weighting", additionalInfo=False
        )
        extractor.disableAllFeatures()
        for family in ["firstorder", "glcm", "glrlm", "glszm", "ngtdm", *extra]:
            extractor.enableFeatureClassByName(family)
        extractors.append(extractor)
    names = [
        "glcm_Contrast",
        "glrlm_ShortRunEmphasis",
        "glszm_SmallAreaEmphasis",
        "ngtdm_Coarseness",
        "firstorder_Variance",
    ]

    def prepare_inputs(hu, masks):
        regions = [sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in masks]
        return sitk.GetImageFromArray(hu + 1024), regions

    def extract_features(image, regions):
        rows = [extractors[n > 0].execute(image, region) for n, region in enumerate(regions)]
        return [[float(row[f"original_{name}"]) for name in names] for row in rows]
else:
    from pictologics import Image
    from pictologics.features import intensity, morphology, texture

    def prepare_inputs(hu, masks):
        return hu.astype(float), masks.astype(np.uint8), masks

    def extract_features(image, regions, masks):
        levels, rows = ((image + 1024) // 25 + 1).astype(np.int32), []
        morphology.calculate_morphology_features(
            Image(regions[0], (1.0, 1.0, 1.0), (0.0, 0.0, 0.0))
        )
        for region, mask in zip(regions, masks, strict=True):
            row = texture.calculate_all_texture_features(
                levels, region, 53, families=["glcm", "glrlm", "glszm", "ngtdm"]
            )
            row |= intensity.calculate_intensity_features(image[mask])
            intensity.calculate_intensity_histogram_features(levels[mask])
            identifiers = ("ACUI", "22OV", "small_zone_emphasis", "QCDE", "ECT3")
            rows.append(
                [float(next(v for k, v in row.items() if part in k)) for part in identifiers]
            )
        return rows


results = []
for arrays in map(np.load, files):
    inputs, times = prepare_inputs(arrays["hu"], arrays["masks"]), []
    for _ in range(16):
        start = time.perf_counter()
        values = extract_features(*inputs)
        times.append(time.perf_counter() - start)
    results.append({"seconds": statistics.median(times[1:]), "values": values})
print(json.dumps(results))
